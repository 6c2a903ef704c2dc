"""The Huawei Ascend backend."""
