"""The kernels: Python that numba compiles for this processor. Only `intrinsics` contains LLVM IR."""
