"""AWQ's GEMM layout: 4 bits, stored [inputs, outputs], eight outputs to a word in an order of its own."""

from typing import Any

from crosswind.backend import StoredLinear, WeightFormat
from crosswind.config_readers import Config, read_choice
from crosswind.weights.formats.common import Grouping, read_group_size

_FIELD_OF_OUTPUT = (0, 4, 1, 5, 2, 6, 3, 7)


class Awq(WeightFormat):
    name = "awq"
    aliases = ("awq_marlin", "auto_awq", "moe_wna16")

    def __init__(self, settings: Config) -> None:
        super().__init__(settings)
        for key in ("version", "format"):
            read_choice(settings, key, "gemm")
        if str(settings.get("backend")).lower() == "llm-awq":
            read_choice(settings, "backend", "autoawq")
        bits = read_choice(settings, "w_bit" if "w_bit" in settings else "bits", 4)
        size = read_group_size(settings, "q_group_size" if "q_group_size" in settings else "group_size")
        self._grouping = Grouping(bits, size)

    def read(self, stored: StoredLinear) -> Any:
        from crosswind.weights import repacking

        if stored.has("weight"):
            return None
        grouping = self._grouping
        groups, words = grouping.count(stored.inputs), grouping.words(stored.outputs)

        def by_output(packed: Any) -> Any:
            return repacking.unpack_int32(packed, 4, stored.rows, stored.device, _FIELD_OF_OUTPUT).T

        return repacking.int_weight(
            stored,
            grouping,
            values=by_output(stored.tensor("qweight", "int32", (stored.inputs, words))[stored.columns]),
            scales=stored.tensor("scales", "float", (groups, stored.outputs)).T[stored.rows],
            zeros=by_output(stored.tensor("qzeros", "int32", (groups, words))),
        )

    def random(self, outputs: int, inputs: int, generator: Any) -> Any:
        from crosswind.weights.dummy import random_int

        return random_int(outputs, inputs, generator, self._grouping)
