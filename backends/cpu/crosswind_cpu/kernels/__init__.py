"""The kernels: Python that numba compiles for this processor. Only `intrinsics` speaks LLVM."""
