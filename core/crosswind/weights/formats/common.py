"""What several formats share: how weights are grouped under scales, and the stored scales that are not used."""

from typing import NamedTuple

from crosswind.checks import whole_number, wrong
from crosswind.config_readers import Config, read_section
from crosswind.weights.patterns import Pattern

ACTIVATION_SCALES = (".input_scale", ".act_scale", "activation_scale", ".input_zero_point", ".output_scale")
CACHE_SCALES = (".k_scale", ".v_scale", ".kv_scale", ".q_scale", ".prob_scale", ".k_zero_point", ".v_zero_point")
"""These formats quantise only weights, and the FP8 KV cache has a scale of 1."""


class Grouping(NamedTuple):
    """Integer codes, with a scale for each group of inputs."""

    bits: int
    group_size: int
    """-1 for one group."""

    def size(self, inputs: int) -> int:
        return inputs if self.group_size == -1 else min(self.group_size, inputs)

    def count(self, inputs: int) -> int:
        return -(-inputs // self.size(inputs))

    def words(self, codes: int) -> int:
        """The number of int32 that hold this many codes."""
        return -(-codes * self.bits // 32)


def read_group_size(settings: Config, key: str = "group_size") -> int:
    if not (size := whole_number(key, settings.get(key, 128), -1)):
        raise wrong(key, "a positive whole number, or -1", size)
    return size


def read_block_shape(settings: Config, key: str) -> tuple[int, int] | None:
    match settings.get(key):
        case None:
            return None
        case [height, width]:
            return whole_number(key, height, 1, 2**31 - 1), whole_number(key, width, 1, 2**31 - 1)
    raise wrong(key, "two positive whole numbers", settings[key])


def read_sections(settings: Config, key: str) -> dict[str, Config]:
    """An object whose values are objects."""
    sections = read_section(settings, key)
    if not all(isinstance(section, dict) for section in sections.values()):
        raise wrong(key, "an object whose values are objects", sections)
    return dict(sections)


def module_pattern(key: str, text: str) -> Pattern:
    return Pattern(text, f"The checkpoint's quantization settings have, in {key},")
