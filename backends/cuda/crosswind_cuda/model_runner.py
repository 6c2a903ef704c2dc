"""The decoder and the sampler on the Triton kernels."""

from crosswind.runtime import TorchModelRunner
from crosswind_cuda.attention import CudaAttention
from crosswind_cuda.ops import CudaOps
from crosswind_cuda.sampler import CudaSampler


class CudaModelRunner(TorchModelRunner):
    attention_class = CudaAttention
    ops_class = CudaOps
    sampler_class = CudaSampler

    attention: CudaAttention
