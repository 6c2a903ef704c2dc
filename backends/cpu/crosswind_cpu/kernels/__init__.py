"""The kernels: Python that numba compiles for this processor. `intrinsics` is the only file that speaks LLVM."""
