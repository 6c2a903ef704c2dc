"""Checkpoints of NVIDIA's Model Optimizer: FP8, NVFP4, or a mixture of the two."""

from typing import Any

from crosswind.backend import Feature, StoredLinear, WeightFormat
from crosswind.config_readers import Config, read_choice, read_section
from crosswind.weights.formats.common import ACTIVATION_SCALES, CACHE_SCALES, read_sections

FP8_ALGORITHMS = ("fp8", "fp8_per_channel_per_token", "fp8_pb_wo")
FP4_ALGORITHMS = ("nvfp4", "w4a16_nvfp4")
BLOCK = (128, 128)
"""The block of "fp8_pb_wo". The settings do not give it."""


class ModelOpt(WeightFormat):
    name = "modelopt"
    aliases = ("modelopt_fp4", "modelopt_mixed")
    since = 3
    ignored = ACTIVATION_SCALES + CACHE_SCALES

    def __init__(self, settings: Config) -> None:
        super().__init__(settings)
        settings = read_section(settings, "quantization") or settings  # hf_quant_config.json nests them
        self._algorithm = _read_algorithm(settings, "mixed_precision")
        layers = read_sections(settings, "quantized_layers")
        self._by_module = {module: _read_algorithm(layer) for module, layer in layers.items()}
        if not {self._algorithm, *self._by_module.values()}.isdisjoint(FP4_ALGORITHMS):
            self.features = frozenset({Feature.FP4})

    def read(self, stored: StoredLinear) -> Any:
        from crosswind.weights import repacking

        if stored.has("weight", "float"):
            return None
        # `quantized_layers` may name fused modules, or all of a layer's experts at once, so the tensor's dtype decides.
        if Feature.FP4 in self.features and stored.has("weight", "uint8"):
            return repacking.fp4_weight(stored, "weight", stored.tensor("weight_scale_2", "float", (), (1,)))
        in_blocks = self._by_module.get(stored.name, self._algorithm) == "fp8_pb_wo"
        return repacking.fp8_weight(stored, "weight_scale", BLOCK if in_blocks else None)

    def random(self, outputs: int, inputs: int, generator: Any) -> Any:
        from crosswind.weights.dummy import random_fp4, random_fp8

        if Feature.FP4 in self.features:
            return random_fp4(outputs, inputs, generator, is_mx=False)
        return random_fp8(outputs, inputs, generator, BLOCK if self._algorithm == "fp8_pb_wo" else None)


def _read_algorithm(settings: Config, *also_supported: str) -> str:
    algorithm = read_choice(settings, "quant_algo", *FP8_ALGORITHMS, *FP4_ALGORITHMS, *also_supported)
    if algorithm in FP4_ALGORITHMS:
        read_choice(settings, "group_size", 16)
    return algorithm
