"""FP8 (e4m3), with a scale for each tensor, each output or each block. It can also be made from dense weights."""

from dataclasses import replace
from typing import Any

from crosswind.backend import StoredLinear, WeightFormat
from crosswind.config_readers import Config, read_choice
from crosswind.weights.formats.common import ACTIVATION_SCALES, CACHE_SCALES, read_block_shape


class Fp8(WeightFormat):
    name = "fp8"
    quantises = True
    ignored = ACTIVATION_SCALES + CACHE_SCALES

    def __init__(self, settings: Config) -> None:
        super().__init__(settings)
        read_choice(settings, "fmt", "e4m3", "float8_e4m3fn")
        read_choice(settings, "expert_dtype", "fp8")
        read_choice(settings, "format", "float8_e4m3fn", "e4m3", "fp8")
        # Whatever their name, scales multiply, except those of GPTQModel, which says so here.
        self._scales_divide = read_choice(settings, "weight_scale_semantics", None, "inverse") == "inverse"
        self._block = read_block_shape(settings, "weight_block_size")

    def read(self, stored: StoredLinear) -> Any:
        from crosswind.weights import repacking

        if stored.has("weight", "float"):
            return None
        suffixes = ("weight_scale_inv", "weight_scale", "scale")
        suffix = next(filter(stored.has, suffixes), "weight_scale_inv" if self._block else "weight_scale")
        weight = repacking.fp8_weight(stored, suffix, self._block)
        return replace(weight, scales=1 / weight.scales) if self._scales_divide else weight

    def quantise(self, weight: Any, columns: slice) -> Any:
        from crosswind.weights import repacking

        return repacking.quantise_fp8(weight, columns)

    def random(self, outputs: int, inputs: int, generator: Any) -> Any:
        from crosswind.weights.dummy import random_fp8

        return random_fp8(outputs, inputs, generator, self._block)
