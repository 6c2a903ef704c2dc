"""GPTQ: 4 or 8 bits, stored [inputs, outputs] and packed along the inputs, whose groups may be scattered."""

from typing import Any

from crosswind.backend import StoredLinear, WeightFormat
from crosswind.config_readers import Config, read_choice
from crosswind.weights.formats.common import Grouping, module_pattern, read_group_size, read_sections


class Gptq(WeightFormat):
    name = "gptq"
    aliases = ("gptq_marlin", "gptq_bitblas", "auto_gptq", "marlin", "moe_wna16")

    def __init__(self, settings: Config) -> None:
        super().__init__(settings)
        key = "checkpoint_format" if "checkpoint_format" in settings else "format"
        self._version_1 = read_choice(settings, key, "gptq", "gptq_v2") == "gptq"
        read_choice(settings, "is_marlin_format", False)
        read_choice(settings, "pack_dtype", "int32")
        read_choice(settings, "rotation", None)
        self._by_gptqmodel = "gptqmodel" in str(settings.get("meta"))
        static_groups = read_choice(settings, "static_groups", False, True)
        self._act_order = read_choice(settings, "desc_act", False, True) and not static_groups
        self._grouping = _grouping(settings)
        self._exceptions = [
            (module_pattern("dynamic", modules.removeprefix("+:")), _grouping({**settings, **changes}))
            for modules, changes in read_sections(settings, "dynamic").items()
            if not modules.startswith("-:")  # those were left dense, as their tensors show
        ]

    def read(self, stored: StoredLinear) -> Any:
        from crosswind.weights import repacking

        if stored.has("weight"):
            return None
        grouping = next((own for modules, own in self._exceptions if modules.matches(stored.name)), self._grouping)
        groups = grouping.count(stored.inputs)
        codes = stored.tensor("qweight", "int32", (grouping.words(stored.inputs), stored.outputs))
        scattered = stored.has("g_idx") or (self._act_order and groups > 1)
        return repacking.int_weight(
            stored,
            grouping,
            values=repacking.unpack_int32(codes.T[stored.rows], grouping.bits, stored.columns, stored.device),
            scales=stored.tensor("scales", "float", (groups, stored.outputs)).T[stored.rows],
            zeros=self._zeros(stored, grouping).T,
            group_index="g_idx" if scattered else None,
        )

    def _zeros(self, stored: StoredLinear, grouping: Grouping) -> Any:
        """Version 1 stores zero - 1. GPTQModel subtracts from the packed int32, so there a 0 borrows from the next."""
        from crosswind.weights import repacking

        words = stored.tensor("qzeros", "int32", (grouping.count(stored.inputs), grouping.words(stored.outputs)))
        if self._version_1 and self._by_gptqmodel:
            words = words + (0x11111111 if grouping.bits == 4 else 0x01010101)
        zeros = repacking.unpack_int32(words, grouping.bits, stored.rows, stored.device)
        return (zeros + 1) & (2**grouping.bits - 1) if self._version_1 and not self._by_gptqmodel else zeros

    def random(self, outputs: int, inputs: int, generator: Any) -> Any:
        from crosswind.weights.dummy import random_int

        return random_int(outputs, inputs, generator, self._grouping)


def _grouping(settings: Config) -> Grouping:
    return Grouping(read_choice(settings, "bits", 4, 8), read_group_size(settings))
