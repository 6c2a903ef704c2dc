"""What numba lacks, written in LLVM IR: typed pointers, vectors, tiles of vectors, and atomics."""
