"""Random weights, made on the device, for measuring speed without a checkpoint."""

from collections.abc import Sequence

import torch
from torch import Tensor

from crosswind.backend import Setup
from crosswind.weights.formats.common import Grouping
from crosswind.weights.formats.mxfp4 import Mxfp4
from crosswind.weights.packed import Fp4Weight, Fp8Weight, IntWeight, TableWeight, Weight
from crosswind.weights.slicing import parts_of
from crosswind.weights.table import ModuleSpec

DEVIATION = 0.02
"""It gives activations of a real model's size: a device runs faster on zeros than it would in service."""
PARAMETERS = {"conv": (0, 0.5), "decay_log": (-2, 1), "expert_scales": (1, DEVIATION), "output_scale": (1, DEVIATION)}
"""The mean and deviation of those that are not small in a real model."""


class DummyWeights:
    """Every rank draws the same numbers, so a module that is not sharded is the same on each."""

    def __init__(self, table: Sequence[ModuleSpec], setup: Setup, device: torch.device) -> None:
        self.table = list(table)
        self._setup, self._dtype = setup, getattr(torch, setup.dtype)
        self._generator = torch.Generator(device).manual_seed(0)

    def load(self, module: ModuleSpec) -> tuple[Weight, Tensor | None]:
        bias = self.bias(module) if module.bias else None
        return self.weight(module), bias

    def weight(self, module: ModuleSpec) -> Weight:
        shape, weight_format = self._shape(module), self._setup.weight_format
        if weight_format and module.quantisable and (module.experts or not isinstance(weight_format, Mxfp4)):
            return weight_format.random(shape[0], shape[1], self._generator)
        if module.kind == "integers":
            return torch.randint(1, 1 << 24, shape, generator=self._generator, device=self._generator.device)
        if module.kind == "parameter":
            return self._random(shape, *PARAMETERS.get(module.name, (0, DEVIATION))).float()
        if module.kind == "norm":
            weight = self._random(shape, mean=module.factor, deviation=module.factor * DEVIATION)
            return weight.float() if self._setup.whole.norm_offset else weight
        # Smaller embeddings would be drowned by the layers' outputs, and all tokens would go to the same few experts.
        return self._random(shape, deviation=1 if module.kind == "embedding" else DEVIATION)

    def bias(self, module: ModuleSpec) -> Tensor:
        return self._random(self._shape(module)[:1])

    def finish(self, elsewhere: Sequence[ModuleSpec] = ()) -> None:
        pass

    def _shape(self, module: ModuleSpec) -> tuple[int, ...]:
        parts = parts_of(module, None, self._setup.rank, self._setup.ranks)
        return (sum(part.height for part in parts), parts[0].width)[: len(parts[0].shape)]

    def _random(self, shape: tuple[int, ...], mean: float = 0, deviation: float = DEVIATION) -> Tensor:
        empty = torch.empty(shape, dtype=self._dtype, device=self._generator.device)
        return empty.normal_(mean, deviation, generator=self._generator)


def random_int(outputs: int, inputs: int, generator: torch.Generator, grouping: Grouping) -> IntWeight:
    bits, groups = grouping.bits, grouping.count(inputs)
    codes = _integers(0, 256, (outputs, inputs * bits // 8), generator)
    # The codes' mean lies between these two zeros, so the weights have no drift.
    zeros = _integers(2 ** (bits - 1) - 1, 2 ** (bits - 1) + 1, (outputs, groups), generator)
    scales = _around(DEVIATION * 12**0.5 / 2**bits, (outputs, groups), generator).half()
    return IntWeight(codes, bits, grouping.size(inputs), scales, zeros)


def random_table(outputs: int, inputs: int, generator: torch.Generator) -> TableWeight:
    table = torch.linspace(-1.6, 1.6, 16, device=generator.device) * _around(DEVIATION, (outputs, 1), generator)
    return TableWeight(_integers(0, 256, (outputs, inputs // 2), generator), table.half())


def random_fp8(outputs: int, inputs: int, generator: torch.Generator, block: tuple[int, int] | None) -> Fp8Weight:
    """Magnitudes from 15 to 448, where nine in ten of a real model's are, with either sign."""
    codes = _integers(0x57, 0x7F, (outputs, inputs), generator) | _integers(0, 2, (outputs, inputs), generator) << 7
    rows, size = block or (1, inputs)
    scales = _around(DEVIATION / 175, (-(-outputs // rows), -(-inputs // size)), generator)
    return Fp8Weight(codes, scales.repeat_interleave(rows, dim=0)[:outputs], size)


def random_fp4(outputs: int, inputs: int, generator: torch.Generator, is_mx: bool) -> Fp4Weight:
    """The codes have a deviation of 2.9. Scales are 2 ** -7 in MXFP4, and from 1 to 2 in NVFP4."""
    codes, size = _integers(0, 256, (outputs, inputs // 2), generator), 32 if is_mx else 16
    scales = _integers(*(120, 121) if is_mx else (0x38, 0x40), (outputs, -(-inputs // size)), generator)
    row_scales = torch.full((outputs, 1), 1 if is_mx else DEVIATION / 2.9 / 1.47, device=generator.device)
    return Fp4Weight(codes, scales, row_scales.float(), size, "e8m0" if is_mx else "e4m3")


def _integers(low: int, high: int, shape: tuple[int, int], generator: torch.Generator) -> Tensor:
    return torch.randint(low, high, shape, generator=generator, device=generator.device, dtype=torch.uint8)


def _around(middle: float, shape: tuple[int, int], generator: torch.Generator) -> Tensor:
    return torch.empty(shape, device=generator.device).uniform_(0.75 * middle, 1.25 * middle, generator=generator)
