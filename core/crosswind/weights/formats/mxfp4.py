"""MXFP4 as gpt-oss is published: only the experts are quantised, in blocks of 32 inputs that share a power of two."""

from typing import Any

from crosswind.backend import Feature, StoredLinear, WeightFormat


class Mxfp4(WeightFormat):
    name = "mxfp4"
    aliases = ("gpt_oss_mxfp4",)
    since = 3
    features = frozenset({Feature.FP4})

    def read(self, stored: StoredLinear) -> Any:
        from crosswind.weights import repacking

        if stored.has("weight"):
            return None
        shape = (stored.outputs, -(-stored.inputs // 32))
        codes = stored.tensor("weight_blocks", "uint8", (*shape, 16)).flatten(1)
        return repacking.slice_fp4(stored, codes, stored.tensor("weight_scales", "uint8", shape))

    def random(self, outputs: int, inputs: int, generator: Any) -> Any:
        from crosswind.weights.dummy import random_fp4

        return random_fp4(outputs, inputs, generator, is_mx=True)
