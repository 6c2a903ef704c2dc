"""An Ascend NPU without the hardware: the real torch-npu wheel, over host memory and kernels written in PyTorch."""
