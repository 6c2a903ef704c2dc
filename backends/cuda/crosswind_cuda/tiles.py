"""The tile sizes of each kernel.

The choices come from sweeps on an H100 over the layer shapes of real models. They depend on a step's size only through
thresholds that are among `static_forward.SIZES`, so compiling for those sizes compiles everything.
"""

import functools
from typing import Literal, NamedTuple

from crosswind.backend import DecoderSpec, Experts, LatentAttentionSpec
from crosswind_cuda import gpu

Epilogue = Literal["store", "add", "gated_silu", "gated_gelu", "clamped_swiglu"]
"""What a linear layer does with its result: store it, add it to the residual, or gate each pair of outputs."""
GATED = ("gated_silu", "gated_gelu", "clamped_swiglu")

MAX_SPLITS = 4
PREFETCH_BYTES = 5 << 20  # what memory delivers between two products. Twice as much delays the kernels in between
MAX_TILED_TOKENS = 2048  # a larger step takes the tiles of this size


class MatvecTile(NamedTuple):
    rows: int
    block: int
    warps: int


class MatmulTile(NamedTuple):
    tokens: int
    outputs: int
    inputs: int
    warps: int
    stages: int
    splits: int = 1
    transposed: bool = False
    """In `matmul`, the weights are the left operand. Only the right one may have fewer than 64 rows."""


class AttentionTile(NamedTuple):
    prefill: bool
    rows: int
    keys: int
    warps: int
    stages: int
    programs_per_sm: int
    tma: bool = False


class AdapterTile(NamedTuple):
    tokens: int
    inputs: int
    splits: int
    outputs: int
    warps: int
    stages: int


@functools.cache
def matvec_tile(inputs: int, kind: str, epilogue: Epilogue, summed: int) -> MatvecTile:
    """`summed` is the number of experts whose rows a program adds up, or 1."""
    if summed > 1:
        if kind == "dense" and inputs * summed <= 8192:
            return MatvecTile(4, 256, 4)
        tile = matvec_tile(inputs, kind, epilogue, 1)
        return tile._replace(rows=max(1, tile.rows * 2 >> (summed - 1).bit_length()))
    if kind == "dense":  # small programs, of 32 to 80 weights a thread, so that the next kernels' can start early
        block = next((block for block in (512, 1024, 2048) if inputs <= 4.5 * block), 4096)
        rows = 4 if inputs <= 1024 else 2 if block < 4096 or epilogue in GATED else 1
        return MatvecTile(rows, block, block // 256)
    if kind.endswith("fp4") and 2048 < inputs <= 3072:  # a block of 4,096 would spend a quarter of its work on padding
        return MatvecTile(4, 1024, 1)
    # As many rows as fit in the registers, since they share the cost of preparing the inputs.
    four_bits = kind.endswith("4")
    warp_block = 1024 if four_bits else 512
    warps = next((warps for warps in (1, 2) if inputs <= warps * warp_block), 4)
    blocks = -(-inputs // (warps * warp_block))
    return MatvecTile(8 if four_bits and blocks == 1 else 4 if blocks <= 5 else 2, warps * warp_block, warps)


@functools.cache
def fp8_tile(tokens: int, outputs: int, inputs: int, epilogue: Epilogue) -> MatmulTile | None:
    """For FP8 inputs as well as weights. None where only the weights are to be FP8."""
    info, tokens = gpu.current(), min(tokens, MAX_TILED_TOKENS)
    if not info.hopper or inputs % 16:
        return None
    tiles = [MatmulTile(64, 64, 256, 4, 6), MatmulTile(64, 128, 256, 4, 4), MatmulTile(128, 128, 128, 8, 6)]
    for tile in tiles:  # the smallest that makes one wave
        programs = -(-tokens // tile.tokens) * -(-outputs // tile.outputs)
        if programs <= info.num_sms:
            splits = min(info.num_sms // programs, MAX_SPLITS)
            return tile._replace(splits=splits if epilogue == "add" and inputs > 4096 else 1)
    if tokens <= 128:
        return MatmulTile(64, 128, 128, 4, 4) if tokens <= 64 else MatmulTile(128, 128, 128, 4, 3)
    return MatmulTile(128, 256, 128, 8, 4)


@functools.cache
def block_fp8_tile(tokens: int, outputs: int, inputs: int, epilogue: Epilogue) -> MatmulTile | None:
    """As `fp8_tile`, for weights with a scale for each group of 128 inputs or more."""
    info, tokens = gpu.current(), min(tokens, MAX_TILED_TOKENS)
    if not info.hopper:
        return None
    if tokens <= 64:
        tile = MatmulTile(padded(tokens), 64, 128, 4, 8 if tokens <= 32 else 6)
        return _split(tile, tokens, outputs, inputs, 2 * info.num_sms)
    small, large = MatmulTile(128, 64, 128, 4, 8), MatmulTile(256, 128, 128, 8, 4)
    if (tokens > 896 and epilogue not in GATED) or (tokens > 128 and inputs > 8192):
        return _split(large, tokens, outputs, inputs, info.num_sms)
    if _programs(small, tokens, outputs) <= info.num_sms:
        return _split(small, tokens, outputs, inputs, info.num_sms)
    if _programs(small, tokens, outputs) <= 2 * info.num_sms:
        return small._replace(stages=4)
    return MatmulTile(128, 128, 128, 4, 3)


@functools.cache
def packed_tile(
    tokens: int, outputs: int, inputs: int, epilogue: Epilogue, itemsize: int, kind: str
) -> MatmulTile | None:
    """None where it is faster to dequantise the whole matrix first."""
    info = gpu.current()
    if tokens > 256:
        return None
    if itemsize == 4 or not info.hopper:
        splits = MAX_SPLITS if epilogue == "add" and inputs >= 2048 else 1
        return MatmulTile(16 if tokens <= 16 else 64, 64, 128 // itemsize, 4, 3, splits)
    many_outputs = outputs > 128 * info.num_sms
    if tokens <= 16 and kind == "int4" and (many_outputs or epilogue == "add"):
        tile = MatmulTile(16, 64, 256 if many_outputs else 512, 4, 3)
        return _split(tile, tokens, outputs, inputs, 2 * info.num_sms)
    if tokens <= 64 and many_outputs:
        return MatmulTile(padded(tokens), 128, 256, 8, 3) if tokens <= 32 else MatmulTile(64, 128, 128, 8, 4)
    if tokens <= 64:
        block, stages = (256, 4) if tokens <= 16 else (128, 5) if tokens <= 32 else (128, 3)
        return _split(MatmulTile(padded(tokens), 64, block, 4, stages), tokens, outputs, inputs, 3 * info.num_sms)
    if many_outputs:
        return MatmulTile(64 if 128 < tokens <= 192 else 128, 128, 128, 4, 3)
    tile = MatmulTile(128, 128 if tokens > 128 and inputs > 8192 else 64, 128, 4, 3)
    return _split(tile, tokens, outputs, inputs, 2 * info.num_sms)


@functools.cache
def expert_tile(tokens: int, experts: Experts, itemsize: int, kind: str) -> MatmulTile:
    per_expert = min(1 << (tokens - 1).bit_length(), MAX_TILED_TOKENS) * experts.per_token / experts.count
    if itemsize == 4 or not gpu.current().hopper:
        return MatmulTile(16 if per_expert <= 16 else 64, 64, 128 // itemsize, 4, 3)
    if kind.endswith("4") and per_expert <= 16:
        return MatmulTile(16, 64, 256, 4, 3) if per_expert <= 8 else MatmulTile(32, 128, 128, 4, 4)
    if per_expert <= 16:
        return MatmulTile(16 if per_expert <= 8 else 32, 64, 128, 4, 4)
    if kind.endswith("fp4") and per_expert <= 64:
        return MatmulTile(64, 128, 64, 4, 5)
    if kind.endswith("4"):
        return MatmulTile(64 if per_expert <= 64 else 128, 128, 128, 4, 3)
    if kind == "fp8":
        return MatmulTile(64, 128, 128, 4, 3) if per_expert <= 64 else MatmulTile(128, 128, 64, 4, 4)
    if per_expert <= 64:
        return MatmulTile(64, 128, 64, 4, 4)
    return MatmulTile(128, 256 if kind == "dense" else 128, 64, 8, 4)


@functools.cache
def router_tile(tokens: int, inputs: int, itemsize: int) -> MatmulTile:
    splits = min(max(1, inputs // 512), MAX_SPLITS) if tokens <= 256 else 1
    return MatmulTile(16 if tokens <= 64 else 64, 64, (256 if gpu.current().hopper else 128) // itemsize, 4, 4, splits)


def prefetched_bytes(tokens: int, tile: MatmulTile, programs: int, row_bytes: int) -> int:
    """How much of each of its rows of weights a program fetches into L2, while it waits for its inputs."""
    info = gpu.current()
    if tokens > tile.tokens or not info.hopper or row_bytes % 16:
        return 0
    return PREFETCH_BYTES // (min(programs, 2 * info.num_sms) * tile.outputs) // 128 * 128


def sort_tile(tokens: int) -> tuple[int, int]:
    """The pairs that a program of the experts' sort reads at a time, and warps."""
    return (512, 4) if tokens <= 64 else (2048, 8) if tokens <= 256 else (8192, 16)


def adapter_tile(tokens: int, itemsize: int) -> AdapterTile:
    inputs = (512 if gpu.current().hopper else 128) // itemsize
    if tokens <= 64:
        return AdapterTile(16 if tokens <= 16 else 64, inputs, 8, 64, 4, 3)
    return AdapterTile(64, inputs, 4 if tokens <= 1024 else 1, 128, 4, 3)


@functools.cache
def dense_tile(tokens: int, outputs: int, inputs: int, epilogue: Epilogue, itemsize: int) -> MatmulTile | None:
    """None where cuBLAS is faster. Our kernel gains from PDL and its epilogue, so it wins only on short products."""
    info, weights = gpu.current(), outputs * inputs
    if not info.hopper or itemsize != 2 or inputs % 8:
        return None
    if epilogue in GATED and tokens > 512:
        return MatmulTile(128, 256, 64, 8, 4) if inputs <= 3072 else None
    if epilogue in GATED and 128 < tokens <= 256 and outputs <= 64 * info.num_sms:
        return MatmulTile(128, 128, 64, 8, 6)
    if tokens > (256 if weights <= 4 << 20 else 128 if weights <= 8 << 20 or epilogue in GATED else 64):
        return None
    if tokens <= 16 and weights >= 24 << 20 and epilogue not in GATED:
        return MatmulTile(16, 64, 256, 4, 5, 2 if outputs <= 32 * info.num_sms else 1, transposed=True)
    for width, depth, stages in ((32, 256, 4), (64, 128, 6), (128, 128, 4)):  # the narrowest that makes one wave
        programs = -(-tokens // 64) * -(-outputs // width)
        if programs <= info.num_sms:
            splits = min(info.num_sms // programs, -(-inputs // 1024), MAX_SPLITS)
            is_split = inputs > 2048 and (epilogue == "add" or outputs <= 256)
            return MatmulTile(64, width, depth, 4, stages, splits if is_split else 1)
    if epilogue not in GATED:
        return MatmulTile(64, 64, 128, 4, 3) if tokens <= 64 else MatmulTile(128, 64, 64, 4, 4)
    # Three of these programs share a processor, so that the widest layers still make one wave.
    depth, stages = (128, 3) if tokens <= 32 else (64, 4) if tokens <= 64 else (64, 3)
    return MatmulTile(min(padded(tokens), 128), 64, depth, 4, stages, transposed=True)


def merge_tile(tokens: int) -> tuple[int, int, int]:
    """Parts and heads that a program reads at a time, and warps. With few tokens, each has many parts."""
    return (16, 1, 4) if tokens <= 8 else (4, 4, 4)


def attention_tiles(
    spec: DecoderSpec, block_size: int, itemsize: int, cache_itemsize: int
) -> tuple[AttentionTile, AttentionTile]:
    """The decode tile, for sequences that add one token, and the prefill one, for prompts and shared prefixes."""
    group = 1 << (spec.num_heads // spec.num_kv_heads - 1).bit_length()
    head_bytes = itemsize << (spec.head_size - 1).bit_length()
    # Each of these is rows, keys, warps, stages, and programs per SM.
    hopper = gpu.current().hopper and (head_bytes <= 256 or (head_bytes <= 1024 and itemsize == 2))
    if hopper and head_bytes == 512:
        large = block_size >= 64 and cache_itemsize == 2
        decode, prefill = (16, 32, 4, 3, 3), (128, 64, 8, 2, 1) if large else (64, 32, 4, 2, 2)
    elif hopper and head_bytes == 1024:
        decode, prefill = (16, 32, 4, 3, 1), (64, 32, 8, 2, 1) if cache_itemsize == 2 else (32, 16, 4, 2, 1)
    elif hopper:
        large = block_size >= 128 and itemsize == cache_itemsize == 2
        decode, prefill = (16, 64, 4, 3, 3), (128, 128, 8, 3, 1) if large else (64, 64, 4, 3, 2)
    elif head_bytes > 256:
        keys = 32 if head_bytes == 512 else 16
        decode, prefill = (16, keys, 4, 2, 2), (32, keys, 4, 2, 1)
    else:
        decode, prefill = (16, 32, 4, 3, 3), (64, 32, 4, 3, 2)
    tma = hopper and block_size >= 64 and spec.head_size * cache_itemsize % 16 == 0
    return (
        AttentionTile(False, max(group, decode[0]), *decode[1:], tma),
        AttentionTile(True, max(group, prefill[0]), *prefill[1:], tma),
    )


def latent_tiles(
    spec: LatentAttentionSpec, block_size: int, itemsize: int, cache_itemsize: int
) -> tuple[AttentionTile, AttentionTile]:
    """As `attention_tiles`. The heads are divided into groups that fit the decode tile's rows."""
    if itemsize == 4 or not gpu.current().hopper or spec.latent_size > 512 or spec.rope_size > 64:
        small = AttentionTile(False, 16, 16, 4, 1 if itemsize == 4 else 3, 1)
        return small, small._replace(prefill=True)
    tma = block_size >= 64 and spec.latent_size % 16 == spec.rope_size % 16 == 0
    rows = min(padded(spec.num_heads), 64) if cache_itemsize == 2 else 64
    return AttentionTile(False, rows, 64, 8, 2, 1, tma), AttentionTile(True, 64, 64, 8, 2, 1, tma)


def padded(size: int) -> int:
    """The smallest side of a tile that holds this many, and that tensor cores accept."""
    return max(16, 1 << (size - 1).bit_length())


def _programs(tile: MatmulTile, tokens: int, outputs: int) -> int:
    return -(-tokens // tile.tokens) * -(-outputs // tile.outputs)


def _split(tile: MatmulTile, tokens: int, outputs: int, inputs: int, wave: int) -> MatmulTile:
    """With as many splits as fit in a wave of programs."""
    return tile._replace(splits=max(1, min(wave // _programs(tile, tokens, outputs), inputs // 1024, MAX_SPLITS)))
