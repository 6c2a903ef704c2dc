"""Reads a checkpoint's quantisation settings, naming the key when one cannot be honoured."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from crosswind.weights.patterns import Pattern

ACTIVATION_SCALES = (".input_scale", ".act_scale", ".input_zero_point", ".output_scale")
CACHE_SCALES = (".k_scale", ".v_scale", ".kv_scale", ".q_scale", ".prob_scale", ".k_zero_point", ".v_zero_point")
"""Formats here quantise weights alone, and the FP8 KV cache has a scale of 1."""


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
        """The number of int32 that hold so many codes."""
        return -(-codes * self.bits // 32)


def refusal(key: str, value: object, wanted: str) -> ValueError:
    return ValueError(
        f"The checkpoint's quantisation settings have {key} {value!r:.80}, and Crosswind reads only {wanted}. "
        "Use another quantisation of the model."
    )


def choice(settings: Mapping[str, Any], key: str, *allowed: Any) -> Any:
    """The first that is allowed is the default."""
    value = allowed[0] if settings.get(key) is None else settings[key]
    if (value := value.lower() if isinstance(value, str) else value) not in allowed:
        raise refusal(key, value, " or ".join(map(repr, allowed)))
    return allowed[allowed.index(value)]


def group_size(settings: Mapping[str, Any], key: str = "group_size") -> int:
    value = settings.get(key, 128)
    if type(value) is not int or (value < 1 and value != -1):
        raise refusal(key, value, "a positive whole number, or -1")
    return value


def block_shape(settings: Mapping[str, Any], key: str) -> tuple[int, int] | None:
    match settings.get(key):
        case None:
            return None
        case [height, width] if all(type(size) is int and 0 < size < 2**31 for size in (height, width)):
            return height, width
    raise refusal(key, settings[key], "two positive whole numbers")


def tables(settings: Mapping[str, Any], key: str) -> Mapping[str, Mapping[str, Any]]:
    value = settings.get(key) or {}
    if not isinstance(value, Mapping) or not all(isinstance(entry, Mapping) for entry in value.values()):
        raise refusal(key, value, "a table of tables")
    return value


def pattern(key: str, text: str) -> Pattern:
    return Pattern(text, f"The checkpoint's quantisation settings have, in {key},")
