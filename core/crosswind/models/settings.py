"""Reads values out of a `config.json`, naming the key when one is missing or makes no sense.

The limits are far above any published model's. They stop a wrong number before lists and tables of its size are made.
"""

from collections.abc import Mapping, Sequence
from typing import Any

MOST = 1 << 24
"""Of any size. For positions it is a true limit: RoPE's angles are float32, which tells no more of them apart."""
MOST_LAYERS = 1024
MOST_EXPERTS = 16384
LARGEST_HEAD = 1024


def number(
    config: Mapping[str, Any], key: str, default: float | None = None, least: float = 1e-30, most: float = 1e30
) -> float:
    value: Any = default if config.get(key) is None else config[key]
    if not _is_within(value, least, most):
        raise _wrong(key, f"a number from {least:g} to {most:g}", value)
    return float(value)


def count(config: Mapping[str, Any], key: str, default: int | None = None, least: int = 1, most: int = MOST) -> int:
    value: Any = default if config.get(key) is None else config[key]
    if not _is_within(value, least, most) or value % 1:
        raise _wrong(key, f"a whole number from {least} to {most}", value)
    return int(value)


def flag(config: Mapping[str, Any], key: str, default: bool = False) -> bool:
    """As in transformers, null is false whatever the default."""
    value = config.get(key, default)
    if value not in (True, False, None):
        raise _wrong(key, "true or false", value)
    return bool(value)


def section(config: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    value = config.get(key) or {}
    if not isinstance(value, Mapping):
        raise _wrong(key, "an object", value)
    return value


def names(config: Mapping[str, Any], key: str) -> Sequence[str]:
    value = config.get(key) or []
    if not isinstance(value, list | tuple) or not all(isinstance(name, str) for name in value):
        raise _wrong(key, "a list of names", value)
    return value


def require(config: Mapping[str, Any], **accepted: Sequence[Any]) -> None:
    """Refuse a setting that the model would not reproduce. One that is left out, or null, is accepted."""
    for key, values in accepted.items():
        if config.get(key) is not None and config[key] not in values:
            wanted = " or ".join(map(repr, values))
            raise ValueError(f"config.json has {key} {config[key]!r:.80}, and this family runs only with {wanted}.")


def _is_within(value: object, least: float, most: float) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and least <= value <= most


def _wrong(key: str, wanted: str, value: object) -> ValueError:
    return ValueError(f"config.json must give {key} as {wanted}, not {value!r:.80}.")
