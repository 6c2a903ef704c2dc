"""Checkpoints of Huawei's ModelSlim. A description file gives each tensor's scheme, and schemes mix in one model."""

from dataclasses import replace
from typing import Any

from crosswind.backend import StoredLinear, WeightFormat
from crosswind.checks import whole_number
from crosswind.config_readers import Config, read_choice, read_section
from crosswind.weights.formats.common import Grouping
from crosswind.weights.formats.modelslim_files import DESCRIPTION_FILE, METHOD, SCHEMES

_UNSUPPORTED_TENSORS = {
    ".weight_scale_second": "W4A8 with a second scale for each group",
    ".div.mul_scale": "smoothing that is not fused into the weights",
}


class ModelSlim(WeightFormat):
    """`settings` are the description. `crosswind.weights.modelslim` reads the tensors, and finds the biases."""

    name = METHOD
    since = 3
    # Older versions store a smoothed norm twice. `scale_bias` is a sum of the weights, for Huawei's kernel.
    ignored = (".module.weight", ".module.bias", ".scale_bias")

    def __init__(self, settings: Config) -> None:
        super().__init__(settings)
        for tensor, scheme in settings.items():
            if "." in tensor and scheme not in ("FLOAT", *SCHEMES):
                raise ValueError(f"{tensor:.200} has the scheme {scheme!r:.80}. Crosswind reads {', '.join(SCHEMES)}.")
            for ending, meaning in _UNSUPPORTED_TENSORS.items():
                if tensor.endswith(ending):
                    raise ValueError(f"{tensor:.200} belongs to {meaning}, which Crosswind does not read.")
        for key in ("kv_cache_type", "kv_quant_type", "fa_quant_type", "reduce_quant_type"):
            read_choice(settings, key, None)
        if "quarot" in read_section(settings, "metadata"):
            raise ValueError("metadata.quarot asks for rotations while the model runs, which Crosswind does not do.")
        self._group_size = whole_number("group_size", settings.get("group_size") or 0, -1)

    def scheme(self, module: str) -> str:
        return self.settings.get(f"{module}.weight", "FLOAT")

    def read(self, stored: StoredLinear) -> Any:
        from crosswind.weights import modelslim

        scheme = self.scheme(stored.name)
        if scheme == "FLOAT":
            if stored.has("weight", "int8"):
                raise ValueError(
                    f"The tensor {stored.name}.weight is quantized, but {DESCRIPTION_FILE} gives it no scheme. "
                    "Check that the file belongs with these weights."
                )
            return None
        if scheme == "W8A8":
            return modelslim.read_static(stored)
        if scheme == "W8A16":
            return modelslim.read_weight_only(stored, self._group_size)
        return modelslim.read_dynamic(stored, bits=4 if scheme == "W4A8_DYNAMIC" else 8)

    def random(self, outputs: int, inputs: int, generator: Any) -> Any:
        """Always W8A8_DYNAMIC."""
        from crosswind.weights.dummy import random_int
        from crosswind.weights.packed import Int8Inputs

        weight = random_int(outputs, inputs, generator, Grouping(8, -1))
        return replace(weight, zeros=weight.zeros.fill_(128), int8_inputs=Int8Inputs())
