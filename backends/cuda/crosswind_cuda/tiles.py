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
    tma: bool = False
    ahead: int = 16 << 20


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
    """None where cuBLAS is faster."""
    if tokens <= 16:
        return MatmulTile(16, 32, 128, 4, 4)
    return None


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
    return AttentionTile(False, fewest_rows, 64, 4, 3, 3), AttentionTile(True, 128, 64, 8, 3, 1, tma)
