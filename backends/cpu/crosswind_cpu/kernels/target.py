"""What the kernels need to know about the processor that numba compiles for."""

import os
import platform

from numba import config
from numba.core.codegen import get_host_cpu_features

FEATURES = set((get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(","))

IS_ARM = platform.machine() in ("aarch64", "arm64")

LANES = 16
"""Floats in a vector. LLVM uses one register for it with AVX-512, two with AVX2, and four on Arm."""
TILE_ROWS = 6
"""Rows of inputs that share one read of the weights. Their sums take 12 registers on x86, and 24 on Arm."""
PAIRED_ROWS = TILE_ROWS if "+avx512f" in FEATURES else 2
"""A tile of up to this many rows has enough registers to multiply two vectors of weights at once."""
FIXED_POINT = not IS_ARM
"""Whether one instruction multiplies twice as many int16 values as float32 values."""
VNNI_LANES = 16 if {"+avx512f", "+avx512vnni"} <= FEATURES else 8 if "+avxvnni" in FEATURES else 0
"""The width of the instruction that multiplies int16 values and adds them to int32 sums, or 0 without one."""


def unsupported_reason() -> str | None:
    """Why the kernels cannot run here, or None if they can."""
    if config.DISABLE_JIT:
        return "NUMBA_DISABLE_JIT is set"
    if os.name != "posix":
        return "the kernels need Linux or macOS"
    if not IS_ARM and not {"+avx2", "+fma", "+f16c"} <= FEATURES:
        return "the kernels need a 64-bit Arm processor, or an x86 one with AVX2"
    return None
