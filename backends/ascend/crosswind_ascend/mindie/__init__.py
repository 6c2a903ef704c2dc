"""The runner that hands the model to Huawei's MindIE."""
