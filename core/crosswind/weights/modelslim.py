"""Reads ModelSlim's tensors into `IntWeight`s, and finds the biases that it adds to a model which had none.

Smoothing may shift a norm's output, and take the shift out again in the next projection's bias. Both go into that bias
here, so that a backend needs no RMS norm with a bias.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from crosswind.backend import AttentionSpec, MlpSpec, Setup, StoredLinear
from crosswind.weights.formats.common import Grouping
from crosswind.weights.packed import Int8Inputs, IntWeight, Packed, Stacked, Weight, dense, take_rows
from crosswind.weights.repacking import int_weight
from crosswind.weights.slicing import Part
from crosswind.weights.stored import StoredWeights
from crosswind.weights.table import ModuleSpec

ROWS_AT_ONCE = 256  # of a matrix that is widened to 32 bits


def read_weight_only(stored: StoredLinear, group_size: int) -> IntWeight:
    """W8A16. A layer may have one scale for each output even if the description gives a group size."""
    grouping = Grouping(8, group_size or -1)
    shapes = (stored.outputs, 1), (stored.outputs, grouping.count(stored.inputs))
    scales = stored.tensor("weight_scale", "float", *shapes)
    zeros = stored.tensor("weight_offset", "float", scales.shape)[stored.rows].float() + 128
    if not torch.equal(zeros, zeros.round().clamp(0, 255)):
        raise ValueError(
            f"The tensor {stored.name}.weight_offset has values that are not int8, as HQQ gives them. "
            "Use a checkpoint that was quantized with another method."
        )
    grouping = grouping if scales.shape[1] > 1 else Grouping(8, -1)
    return int_weight(stored, grouping, _codes(stored, 8), scales[stored.rows], zeros.byte())


def read_dynamic(stored: StoredLinear, bits: int) -> IntWeight:
    """W8A8_DYNAMIC and W4A8_DYNAMIC."""
    scales = stored.tensor("weight_scale", "float", (stored.outputs, 1))
    return _symmetric(stored, bits, scales, Int8Inputs())


def read_static(stored: StoredLinear) -> IntWeight:
    """W8A8. Older versions also store `weight_scale`, but an NPU never reads it."""
    inputs = _static_inputs(stored)
    if stored.has("weight_scale"):
        stored.tensor("weight_scale", "float", (stored.outputs, 1))
    assert inputs.scale
    return _symmetric(stored, 8, _output_scales(stored)[:, None] / inputs.scale, inputs)


def _symmetric(stored: StoredLinear, bits: int, scales: Tensor, inputs: Int8Inputs) -> IntWeight:
    if stored.has("weight_offset") and stored.tensor("weight_offset", "float", scales.shape).any():
        raise ValueError(
            f"The tensor {stored.name}.weight_offset is not 0, which only W8A16 allows. "
            "Use a checkpoint whose weights were quantized symmetrically."
        )
    scales = scales[stored.rows].float()
    zeros = torch.full(scales.shape, 2 ** (bits - 1), dtype=torch.uint8)
    return replace(int_weight(stored, Grouping(bits, -1), _codes(stored, bits), scales, zeros), int8_inputs=inputs)


def _codes(stored: StoredLinear, bits: int) -> Tensor:
    """This rank's signed values, each plus `2 ** (bits - 1)`. At 4 bits a byte holds two rows, the even one low."""
    octets = stored.tensor("weight", "int8", (stored.outputs * bits // 8, stored.inputs)).view(torch.uint8)
    if bits == 8:
        return octets[stored.rows, stored.columns] ^ 0x80
    start, stop = stored.rows.start, stored.rows.stop
    pairs = octets[start // 2 : -(-stop // 2), stored.columns] ^ 0x88
    return torch.stack([pairs & 15, pairs >> 4], dim=1).flatten(0, 1)[start % 2 :][: stop - start]


def _static_inputs(stored: StoredLinear) -> Int8Inputs:
    scale = stored.tensor("input_scale", "float", (1,), ()).item()
    kind = "integer" if stored.has("input_offset", "integer") else "float"
    offset = stored.tensor("input_offset", kind, (1,), ()).item()
    if not (0 < scale < torch.inf and abs(offset) < torch.inf):
        raise ValueError(f"{stored.name} has the input scale {scale} and offset {offset}. Quantize the model again.")
    return Int8Inputs(scale, offset)


def _output_scales(stored: StoredLinear) -> Tensor:
    """For a model in float16, each is stored as an int64 that holds the bits of a float32."""
    if stored.has("deq_scale", "int64"):
        return stored.tensor("deq_scale", "int64", (stored.outputs,)).int().view(torch.float32)
    return stored.tensor("deq_scale", "float", (stored.outputs,)).float()


def _static_bias(stored: StoredLinear) -> Tensor:
    """`quant_bias` is the bias in units of the output's scale, less what the inputs' offset adds to each sum."""
    weight = stored.tensor("weight", "int8", (stored.outputs, stored.inputs))[stored.rows]
    sums = torch.cat([rows.sum(1, dtype=torch.int32) for rows in weight.split(ROWS_AT_ONCE)])
    correction = sums.float() * _static_inputs(stored).offset  # in float32, as ModelSlim rounds it
    units = stored.tensor("quant_bias", "int32", (stored.outputs,))[stored.rows] + correction.round().long()
    return units * _output_scales(stored)[stored.rows]


class ModelSlimWeights(StoredWeights):
    def __init__(self, table: Sequence[ModuleSpec], setup: Setup, device: torch.device) -> None:
        super().__init__(table, setup, device)
        self._shifts: dict[tuple[int | None, str], Tensor] = {}
        """The bias of a norm, by the layer and the name of the projection that follows it."""

    def load(self, module: ModuleSpec) -> tuple[Weight, Tensor | None]:
        if module.is_plain or (module.kind == "norm" and module.bias):
            return super().load(module)
        weight, parts = self.weight(module), self._parts(module)
        biases = [self._stored_bias(module, part) for part in parts]
        bias = torch.cat(biases)
        if (shift := self._shifts.pop((module.layer, module.name), None)) is not None:
            bias += _product(weight, shift.to(self._device)).cpu()
            weight = _with_shift(weight, tuple(shift.tolist()))
        if not module.bias and not bias.any():
            return weight, None
        if module.kind == "norm" and (reader := self._sole_reader(module)):
            self._shifts[module.layer, reader] = bias
            return weight, None
        if not module.bias and (module.kind != "projection" or module.experts):
            name = next(part.module for part, own in zip(parts, biases, strict=True) if own.any())
            raise ValueError(
                f"ModelSlim has given {name} a bias, which Crosswind cannot add there. "
                "Use a checkpoint that was smoothed symmetrically."
            )
        return weight, self._upload([bias])

    def _read_packed(self, module: ModuleSpec, part: Part) -> Packed | None:
        packed = super()._read_packed(module, part)
        if module.experts and isinstance(packed, IntWeight) and packed.int8_inputs:
            return replace(packed, int8_inputs=Int8Inputs())  # with a fixed scale each, experts would not stack
        return packed

    def _stored_bias(self, module: ModuleSpec, part: Part) -> Tensor:
        """In float32, on the host. Zeros if there is none."""
        if self._checkpoint.has(f"{part.module}.deq_scale"):
            self._checkpoint.discard(f"{part.module}.bias")  # `quant_bias` includes it
            return _static_bias(self._linear(part))[part.row_order()]
        if module.bias or self._checkpoint.has(f"{part.module}.bias"):
            return self._bias_of(module, part).float()
        return torch.zeros(part.height)

    def _sole_reader(self, norm: ModuleSpec) -> str | None:
        """The projection that reads this norm's output, if nothing else does."""
        if norm.layer is None:
            return None
        layer = self._setup.whole.layers[norm.layer]
        if norm.name == "attention_norm" and isinstance(layer.mixer, AttentionSpec):
            return "qkv"
        return "gate_up" if norm.name == "mlp_norm" and isinstance(layer.mlp, MlpSpec) else None


def _product(weight: Weight, vector: Tensor) -> Tensor:
    starts = range(0, weight.shape[0], ROWS_AT_ONCE)
    pieces = (take_rows(weight, slice(start, start + ROWS_AT_ONCE)) for start in starts)
    return torch.cat([(dense(piece, torch.float32) * vector).sum(1) for piece in pieces])


def _with_shift(weight: Weight, shift: tuple[float, ...]) -> Weight:
    if isinstance(weight, Stacked):
        return Stacked(tuple(_with_shift(part, shift) for part in weight.parts))
    if isinstance(weight, IntWeight) and weight.int8_inputs:
        return replace(weight, int8_inputs=replace(weight.int8_inputs, shift=shift))
    return weight
