"""How each kernel cuts up its work.

The choices come from sweeps on an H100 over the layer shapes of real models. They depend on a
step's size only through thresholds that are among `static_step.SIZES`, so compiling those sizes compiles everything.
"""

import functools
from typing import Literal, NamedTuple

from crosswind.backend import DecoderSpec, Experts
from crosswind_cuda import card

Ending = Literal["store", "add", "gate"]
"""What a linear layer does with its result: store it, add it to the residual, or gate each pair of outputs."""

MOST_SPLITS = 4
MOST_TOKENS = 2048  # a larger step takes the tiles of this size


class MatvecTile(NamedTuple):
    rows: int
    span: int
    warps: int


class MatmulTile(NamedTuple):
    tokens: int
    outputs: int
    inputs: int
    warps: int
    stages: int
    splits: int = 1


class AttentionTile(NamedTuple):
    wide: bool
    rows: int
    keys: int
    warps: int
    stages: int
    resident: int
    """Programs that share a processor."""
    tma: bool = False


class AdapterTile(NamedTuple):
    tokens: int
    inputs: int
    splits: int
    outputs: int
    warps: int
    stages: int


@functools.cache
def matvec_tile(inputs: int, ending: Ending) -> MatvecTile:
    """Small programs, of 32 to 80 weights a thread, so that those of the next layers find room early."""
    span = next((span for span in (512, 1024, 2048) if inputs <= 4.5 * span), 4096)
    rows = 4 if inputs <= 1024 else 2 if span < 4096 or ending == "gate" else 1
    return MatvecTile(rows, span, span // 256)


@functools.cache
def packed_matvec_tile(inputs: int, int4: bool) -> MatvecTile:
    """As many rows as the registers hold well, since they share the cost of preparing the inputs."""
    warp_span = 1024 if int4 else 512
    warps = next((warps for warps in (1, 2) if inputs <= warps * warp_span), 4)
    spans = -(-inputs // (warps * warp_span))
    return MatvecTile(8 if int4 and spans == 1 else 4 if spans <= 5 else 2, warps * warp_span, warps)


@functools.cache
def dense_tile(tokens: int, outputs: int, inputs: int, ending: Ending, itemsize: int) -> MatmulTile | None:
    """None where cuBLAS is faster."""
    usable = card.current().hopper and itemsize == 2 and inputs % 8 == 0
    return _matmul_tile(tokens, outputs, inputs, ending) if usable else None


@functools.cache
def fp8_tile(tokens: int, outputs: int, inputs: int, ending: Ending) -> MatmulTile | None:
    """For FP8 inputs as well as weights. None where only the weights are to be FP8."""
    gpu, tokens = card.current(), min(tokens, MOST_TOKENS)
    if not gpu.hopper or inputs % 16:
        return None
    tiles = [MatmulTile(64, 64, 256, 4, 6), MatmulTile(64, 128, 256, 4, 4), MatmulTile(128, 128, 128, 8, 6)]
    for tile in tiles:  # the smallest that makes one wave
        programs = -(-tokens // tile.tokens) * -(-outputs // tile.outputs)
        if programs <= gpu.processors:
            splits = min(gpu.processors // programs, MOST_SPLITS)
            return tile._replace(splits=splits if ending == "add" and inputs > 4096 else 1)
    if tokens <= 128:
        return MatmulTile(64, 128, 128, 4, 4) if tokens <= 64 else MatmulTile(128, 128, 128, 4, 3)
    return MatmulTile(128, 256, 128, 8, 4)


@functools.cache
def packed_tile(tokens: int, outputs: int, inputs: int, ending: Ending, itemsize: int) -> MatmulTile | None:
    """None where it pays to unpack the whole matrix first. Unpacking is slow to start, so splits pay even more here."""
    gpu, splits = card.current(), MOST_SPLITS if ending == "add" and inputs >= 2048 else 1
    if tokens > 256:
        return None
    if itemsize == 4 or not gpu.hopper:
        return MatmulTile(16 if tokens <= 16 else 64, 64, 128 // itemsize, 4, 3, splits)
    if tokens <= 32:
        return MatmulTile(16 if tokens <= 16 else 32, 64, 256, 4, 4, splits)
    if outputs > 128 * gpu.processors:
        return MatmulTile(64, 128, 128, 8, 4) if tokens <= 64 else MatmulTile(128, 128, 64, 8, 4)
    if splits > 1:
        return MatmulTile(64, 64, 128, 4, 5, splits) if tokens <= 128 else MatmulTile(128, 128, 128, 8, 3, splits)
    return MatmulTile(64, 64, 128, 4, 3)


@functools.cache
def expert_tile(tokens: int, experts: Experts, itemsize: int, packed: bool) -> MatmulTile:
    each = min(1 << (tokens - 1).bit_length(), MOST_TOKENS) * experts.per_token / experts.count
    if itemsize == 4 or not card.current().hopper:
        return MatmulTile(16 if each <= 16 else 64, 64, 128 // itemsize, 4, 3)
    if each <= 16:
        return MatmulTile(16 if each <= 8 else 32, 64, 128, 4, 4)
    return MatmulTile(64, 128, 64, 4, 4) if each <= 64 else MatmulTile(128, 128 if packed else 256, 64, 8, 4)


def adapter_tile(tokens: int, itemsize: int) -> AdapterTile:
    inputs = (512 if card.current().hopper else 128) // itemsize
    if tokens <= 64:
        return AdapterTile(16 if tokens <= 16 else 64, inputs, 8, 64, 4, 3)
    return AdapterTile(64, inputs, 4 if tokens <= 1024 else 1, 128, 4, 3)


def _matmul_tile(tokens: int, outputs: int, inputs: int, ending: Ending) -> MatmulTile | None:
    """Ours beats cuBLAS by starting early and by its endings, and so only where the product is short."""
    gpu, weights = card.current(), outputs * inputs
    if ending == "gate" and tokens > 512:
        return MatmulTile(128, 256, 64, 8, 4) if inputs <= 3072 else None
    if ending == "gate" and 128 < tokens <= 256 and outputs <= 64 * gpu.processors:
        return MatmulTile(128, 128, 64, 8, 6)
    if tokens > (256 if weights <= 4 << 20 else 128 if weights <= 8 << 20 or ending == "gate" else 64):
        return None
    for width, depth, stages in ((32, 256, 4), (64, 128, 6), (128, 128, 4)):  # the narrowest that makes one wave
        programs = -(-tokens // 64) * -(-outputs // width)
        if programs <= gpu.processors:
            splits = min(gpu.processors // programs, -(-inputs // 1024), MOST_SPLITS)
            return MatmulTile(64, width, depth, 4, stages, splits if ending == "add" and inputs > 2048 else 1)
    return MatmulTile(64, 64, 128, 4, 3) if tokens <= 64 else MatmulTile(128, 64, 64, 4, 4)


def shallow(tile: AttentionTile) -> AttentionTile:
    """For one token. Shared memory comes out of L1, and the matvecs that run alongside need that for their loads."""
    return tile._replace(stages=2)


def merge_tile(tokens: int) -> tuple[int, int, int]:
    """Parts at once, heads at once, and warps. The fewer the tokens, the more parts each has."""
    return (16, 1, 4) if tokens <= 8 else (4, 4, 4)


def attention_tiles(
    spec: DecoderSpec, block_size: int, itemsize: int, cache_itemsize: int
) -> tuple[AttentionTile, AttentionTile]:
    """The narrow tile, for sequences that add one token, and the wide one, for prompts and shared prefixes."""
    group = 1 << (spec.num_heads // spec.num_kv_heads - 1).bit_length()
    head_bytes = itemsize << (spec.head_size - 1).bit_length()
    # Each of these is rows, keys, warps, stages, and resident programs.
    if head_bytes > 256:
        keys = 32 if head_bytes == 512 else 16
        narrow, wide = (16, keys, 4, 2, 2), (32, keys, 4, 2, 1)
    elif not card.current().hopper:
        narrow, wide = (16, 32, 4, 3, 3), (64, 32, 4, 3, 2)
    else:
        large = block_size >= 128 and itemsize == cache_itemsize == 2
        narrow, wide = (16, 64, 4, 3, 3), (128, 128, 8, 3, 1) if large else (64, 64, 4, 3, 2)
    tma = card.current().hopper and head_bytes <= 256 and block_size >= 64 and spec.head_size * cache_itemsize % 16 == 0
    return (
        AttentionTile(False, max(group, narrow[0]), *narrow[1:], tma),
        AttentionTile(True, max(group, wide[0]), *wide[1:], tma),
    )
