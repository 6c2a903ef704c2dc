"""Reads values out of a `config.json`, naming the key when one is missing or makes no sense."""

import math
from collections.abc import Mapping, Sequence
from typing import Any


def number(config: Mapping[str, Any], key: str, default: float | None = None) -> float:
    value = default if config.get(key) is None else config[key]
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ValueError(f"config.json must give {key} as a positive number, not {value!r}.")
    return value


def section(config: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    value = config.get(key) or {}
    if not isinstance(value, Mapping):
        raise ValueError(f"config.json must give {key} as an object, not {value!r}.")
    return value


def count(config: Mapping[str, Any], key: str, default: int | None = None) -> int:
    value = number(config, key, default)
    if value != int(value):
        raise ValueError(f"config.json must give {key} as a whole number, not {value!r}.")
    return int(value)


def require(config: Mapping[str, Any], **accepted: Sequence[Any]) -> None:
    """Refuse a setting that the decoder would not reproduce. One that is left out, or null, is accepted."""
    for key, values in accepted.items():
        if config.get(key) is not None and config[key] not in values:
            wanted = " or ".join(map(repr, values))
            raise ValueError(f"config.json has {key} {config[key]!r:.80}, and this family runs only with {wanted}.")
