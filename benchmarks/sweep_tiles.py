"""Times the GPU's products under many tiles, for choosing those of `crosswind_cuda.tiles`.

`python benchmarks/sweep_tiles.py int4 fp8 fp8-block experts adapters` prints, for each shape and number of tokens,
the time of the present choice and the best few, in microseconds. Each is a graph of launches, over more weights than
L2 holds.
"""

import argparse
import contextlib
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import triton

from crosswind.backend import Experts
from crosswind.runtime import Adapters
from crosswind.weights.dummy import random_fp8, random_int
from crosswind.weights.formats.common import Grouping
from crosswind_cuda import experts, matrices
from crosswind_cuda.graphs import capture
from crosswind_cuda.kernels import adapters, launch, matvec
from crosswind_cuda.kernels.experts import choose_experts, sort_pairs
from crosswind_cuda.kernels.rowwise import RowNorm, empty_padded
from crosswind_cuda.packing import pack_experts, pack_matrix
from crosswind_cuda.tiles import AdapterTile, MatmulTile, MatvecTile

LAYERS = [
    *[(6144, 4096, "store"), (4096, 4096, "add"), (28672, 4096, "gated_silu"), (4096, 14336, "add")],
    *[(2048, 1536, "store"), (17920, 1536, "gated_silu"), (1536, 8960, "add")],
]
MIXTURES = [(Experts(128, 8, True), 2048, 768), (Experts(8, 2, True), 4096, 14336)]
PRESENT = "present"


class Case(NamedTuple):
    name: str
    launches: list[Callable[[], Any]]
    chooser: tuple[Any, str]
    """The module and the name of the function that chooses the tile."""
    tiles: list[Any]


def random(rows: int, *shape: int) -> torch.Tensor:
    return empty_padded(torch.empty(0, dtype=torch.bfloat16, device="cuda"), rows, *shape).normal_()


def matmul_tiles(tokens: int, shapes: list[tuple[int, ...]], splits: tuple[int, ...]) -> list[Any]:
    least = min(shape[0] for shape in shapes)
    fitting = [shape for shape in shapes if min(tokens // 4, 128) <= shape[0] <= max(tokens, least)]
    return [MatmulTile(*shape, split) for shape in fitting for split in splits]


def linear_cases(kind: str) -> Iterator[Case]:
    generator, warp_block = torch.Generator("cuda"), 1024 if kind == "int4" else 512
    block = (128, 128) if kind == "fp8-block" else None
    for outputs, inputs, epilogue in LAYERS:
        make = partial(random_int, grouping=Grouping(4, 128)) if kind == "int4" else partial(random_fp8, block=block)
        copies = min(max(3, (300 << 20) // (outputs * inputs)), 24)
        weights = [pack_matrix(make(outputs, inputs, generator)) for _ in range(copies)]
        norm = None if epilogue == "add" else RowNorm(random(1, inputs)[0], None, 1e-6)
        for tokens in (1, 8, 32, 64, 128, 192, 256, 512, 1024, 2048, 8192):
            x, residual = random(tokens, inputs), random(tokens, outputs) if epilogue == "add" else None
            launches = [partial(weight.multiply, x, norm, None, epilogue, residual) for weight in weights]
            splits = (1, 2, 4) if tokens <= 256 else (1,)
            if tokens == 1:
                chooser = matvec, "matvec_tile"
                tiles = [
                    MatvecTile(rows, warps * warp_block, warps)
                    for rows, warps in itertools.product((2, 4, 8, 16), (1, 2, 4, 8, 16))
                    if rows * inputs <= 20 * warps * warp_block and warps * warp_block < 2 * inputs
                ]
            elif kind == "int4":
                shapes = [(16, 32, 256, 2, 4), (16, 32, 256, 4, 4), (16, 64, 128, 4, 6), (16, 64, 256, 4, 4)]
                shapes += [(32, 64, 128, 4, 4), (32, 64, 256, 4, 4), (64, 64, 128, 4, 3), (64, 64, 128, 4, 5)]
                shapes += [(64, 128, 128, 8, 4), (64, 128, 64, 4, 4), (128, 64, 64, 4, 4), (128, 128, 64, 8, 4)]
                shapes += [(128, 128, 128, 8, 3), (128, 128, 64, 4, 4), (128, 256, 64, 16, 4), (256, 128, 64, 8, 4)]
                chooser, tiles = (matrices, "packed_tile"), [None, *matmul_tiles(tokens, shapes, splits)]
            elif block:
                shapes = [(rows, 64, 128, 4, stages) for rows in (16, 32, 64, 128) for stages in (4, 6, 8)]
                shapes += [(16, 128, 128, 4, 5), (128, 128, 128, 4, 3), (256, 128, 128, 8, 4)]
                chooser, tiles = (matrices, "block_fp8_tile"), matmul_tiles(tokens, shapes, splits)
            else:
                shapes = [(64, 32, 256, 4, 4), (64, 32, 256, 4, 8), (64, 64, 256, 4, 3), (64, 64, 256, 4, 6)]
                shapes += [(64, 128, 256, 4, 4), (64, 128, 128, 4, 4), (64, 256, 128, 4, 5), (128, 64, 128, 4, 4)]
                shapes += [(128, 64, 256, 8, 4), (128, 128, 128, 8, 6), (128, 128, 128, 4, 3), (128, 256, 128, 8, 4)]
                shapes += [(256, 128, 128, 8, 4)]
                chooser, tiles = (
                    (matrices, "fp8_tile"),
                    [*[None] * (tokens <= 32), *matmul_tiles(tokens, shapes, splits)],
                )
            name = f"{kind} {outputs}x{inputs} {epilogue}, {tokens} tokens"
            yield Case(name, launches[: 3 if tokens > 1024 else None], chooser, tiles)


def expert_cases() -> Iterator[Case]:
    shapes = [(16, 32, 256, 4, 4), (16, 64, 128, 4, 4), (16, 64, 256, 4, 3), (32, 64, 128, 4, 4), (32, 128, 64, 4, 4)]
    shapes += [
        (64, 128, 64, 4, 4),
        (64, 128, 64, 8, 4),
        (128, 128, 64, 8, 3),
        (128, 128, 64, 4, 3),
        (128, 256, 64, 8, 4),
    ]
    for mixture, hidden, inner in MIXTURES:
        gate_up = pack_experts(random(mixture.count * 2 * inner, hidden), False, mixture)
        down = pack_experts(random(mixture.count * hidden, inner), False, mixture)

        def layer(x: torch.Tensor, logits: torch.Tensor, gate_up: Any = gate_up, down: Any = down) -> None:
            routing = sort_pairs(choose_experts(logits, gate_up.experts), gate_up.experts)
            down.multiply(gate_up.multiply(x, routing, "gated_silu"), routing, "store")

        for tokens in (1, 8, 64, 256, 1024, 8192):
            launches = [partial(layer, random(tokens, hidden), random(tokens, mixture.count)) for _ in range(4)]
            each = tokens * mixture.per_token // mixture.count
            tiles = matmul_tiles(max(2 * each, 1), shapes, (1,))
            yield Case(f"{mixture.count} experts, {tokens} tokens", launches, (experts, "expert_tile"), tiles)


def adapter_cases() -> Iterator[Case]:
    """Eight adapters of rank 16, on the four linear layers of the first model."""
    stores = []
    for (outputs, inputs, epilogue), ends in zip(LAYERS, [(4096, 5120), (), (14336,), ()], strict=False):
        store = Adapters(random(8, 16 * (len(ends) + 1), inputs), random(8, outputs, 16), (*ends, outputs))
        stores.append((store, epilogue))
    for tokens in (1, 64, 256, 8192):
        slots = torch.arange(tokens, dtype=torch.int32, device="cuda") // (512 if tokens > 256 else 1) % 8
        launches = [
            partial(adapters.add_adapters, random(tokens, s.b.shape[1]), random(tokens, s.a.shape[2]), s, slots, end)
            for s, end in stores
        ]
        options = itertools.product(
            (16,) if tokens == 1 else (32, 64), (4, 8) if tokens <= 256 else (1,), (64, 128, 256)
        )
        tiles = [AdapterTile(rows, 256, splits, outputs, 4, 3) for rows, splits, outputs in options]
        yield Case(f"adapters, {tokens} tokens", launches, (adapters, "adapter_tile"), tiles)


def run(case: Case, tile: Any) -> None:
    with contextlib.nullcontext() if tile is PRESENT else patch.object(*case.chooser, lambda *shape: tile):
        for function in case.launches:
            function()


def microseconds(case: Case, tile: Any) -> float:
    replay, times = capture({0: partial(run, case, tile)})[0], []
    for _ in range(5):
        times.append((torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)))
        times[-1][0].record()
        replay()
        times[-1][1].record()
    torch.cuda.synchronize()
    return min(start.elapsed_time(end) for start, end in times) * 1000 / len(case.launches)


def main() -> None:
    suites = {"experts": expert_cases, "adapters": adapter_cases} | {
        k: partial(linear_cases, k) for k in ("int4", "fp8", "fp8-block")
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="+", choices=suites)
    parser.add_argument("--best", type=int, default=4)
    args = parser.parse_args()
    for suite in args.suites:
        cases = list(suites[suite]())
        with launch.compile_only() as kernels:
            for case in cases:
                for tile in (PRESENT, *case.tiles):
                    run(case._replace(launches=case.launches[:4]), tile)
        with contextlib.suppress(triton.OutOfResources):
            launch.load(kernels)
        for case in cases:
            times = {}
            for tile in case.tiles:
                with contextlib.suppress(triton.OutOfResources):
                    times[tile and tuple(tile)] = microseconds(case, tile)
            best = ", ".join(f"{times[tile]:.1f} {tile}" for tile in sorted(times, key=times.__getitem__)[: args.best])
            print(f"{case.name}: {microseconds(case, PRESENT):.1f} | {best}", flush=True)


if __name__ == "__main__":
    main()
