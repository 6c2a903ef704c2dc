"""SqueezeLLM's dense form: 4-bit codes, packed as GPTQ's are, and a table of 16 values for each output."""

from typing import Any

from crosswind.backend import StoredLinear, WeightFormat
from crosswind.config_readers import Config, read_choice


class SqueezeLlm(WeightFormat):
    name = "squeezellm"

    def __init__(self, settings: Config) -> None:
        super().__init__(settings)
        read_choice(settings, "wbits", 4)

    def read(self, stored: StoredLinear) -> Any:
        from crosswind.weights.packed import TableWeight, pack_codes
        from crosswind.weights.repacking import unpack_int32

        if stored.has("weight"):
            return None
        if stored.has("vals") or stored.has("full_rows"):
            raise ValueError(
                f"{stored.name} has SqueezeLLM's sparse outliers, which Crosswind does not read. "
                "Use the model's dense-only checkpoint, whose name ends in s0."
            )
        codes = stored.tensor("qweight", "int32", (-(-stored.inputs // 8), stored.outputs))
        values = unpack_int32(codes.T[stored.rows], 4, stored.columns, stored.device)
        if values.shape[1] % 2:
            raise ValueError(f"Each rank needs an even number of {stored.name}'s inputs. Lower tensor_parallel_size.")
        table = stored.tensor("lookup_table", "float", (stored.outputs, 16))
        return TableWeight(pack_codes(values, 4), table[stored.rows])

    def random(self, outputs: int, inputs: int, generator: Any) -> Any:
        from crosswind.weights.dummy import random_table

        return random_table(outputs, inputs, generator)
