"""How each kernel cuts up its work."""

import functools
from typing import Literal, NamedTuple

from crosswind.backend import DecoderSpec
from crosswind_cuda import card

Ending = Literal["store", "add", "gate"]
"""What a linear layer does with its result: store it, add it to the residual, or gate each pair of outputs."""


class MatmulTile(NamedTuple):
    tokens: int
    outputs: int
    inputs: int
    warps: int
    stages: int
    splits: int = 1
    tma: bool = True
    ahead: int = 0


class AttentionTile(NamedTuple):
    wide: bool
    rows: int
    keys: int
    warps: int
    stages: int
    resident: int
    """Programs that share a processor."""
    tma: bool = False


def matvec_tile(outputs: int, inputs: int, ending: Ending) -> tuple[int, int, int]:
    """Rows to a program, their padded length, and warps."""
    span = 1 << (inputs - 1).bit_length()
    rows = max(8192 // span, 2 if ending == "gate" else 1)
    return rows, span, min(16, max(4, rows * span // 2048))


@functools.cache
def matmul_tile(tokens: int, outputs: int, inputs: int, ending: Ending) -> MatmulTile | None:
    """None where cuBLAS is faster. Ours wins by starting early and by its endings, so where the product is short."""
    gpu, weights = card.current(), outputs * inputs
    if not gpu.hopper or inputs % 8:
        return None
    if ending == "gate" and tokens > 512:
        return MatmulTile(128, 256, 64, 8, 4) if inputs <= 3072 else None
    if tokens > (256 if weights <= 4 << 20 else 128 if weights <= 8 << 20 or ending == "gate" else 64):
        return None
    for width, depth, stages in ((32, 256, 4), (64, 128, 6), (128, 128, 4)):  # the narrowest that makes one wave
        programs = -(-tokens // 64) * -(-outputs // width)
        if programs <= gpu.processors:
            splits = min(gpu.processors // programs, -(-inputs // 1024), 4) if ending == "add" and inputs > 2048 else 1
            return MatmulTile(64, width, depth, 4, stages, splits, ahead=4 << 20)
    return MatmulTile(64, 64, 128, 4, 3) if tokens <= 64 else MatmulTile(128, 64, 64, 4, 4)


def attention_tiles(spec: DecoderSpec, block_size: int, itemsize: int) -> tuple[AttentionTile, AttentionTile]:
    """The narrow tile, for sequences that add a token or two, and the wide one, for prompts and shared prefixes."""
    fewest_rows = max(16, 1 << (spec.num_heads // spec.num_kv_heads - 1).bit_length())
    row_bytes = spec.head_size * itemsize
    if row_bytes > 256:
        keys = 32 if row_bytes <= 512 else 16
        return AttentionTile(False, fewest_rows, keys, 4, 2, 2), AttentionTile(
            True, max(32, fewest_rows), keys, 4, 2, 1
        )
    if not card.current().hopper:
        return AttentionTile(False, fewest_rows, 32, 4, 3, 3), AttentionTile(True, max(64, fewest_rows), 32, 4, 3, 2)
    tma = block_size >= 64 and row_bytes % 16 == 0
    narrow = AttentionTile(False, fewest_rows, 64, 4, 3, 3, tma)
    if block_size >= 128:
        return narrow, AttentionTile(True, 128, 128, 8, 3, 1, tma)
    return narrow, AttentionTile(True, max(64, fewest_rows), 64, 4, 3, 2, tma)
