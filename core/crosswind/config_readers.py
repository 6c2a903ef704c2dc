"""Reads one checked value from a model's JSON settings, such as `config.json`. An error names the key.

A key that is absent or null takes the default. Without a default, it is an error.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from crosswind.checks import number, switch, whole_number, wrong
from crosswind.errors import InputError

# These limits are far above any published model's. They stop a wrong number before a table of that size is made.
MAX_SIZE = 1 << 24  # for positions it is a true limit: RoPE's float32 angles cannot tell more of them apart
MAX_LAYERS = 1024
MAX_EXPERTS = 16384
MAX_HEAD_SIZE = 1024

Config = Mapping[str, Any]


@contextmanager
def reading(source: str, remedy: str = "") -> Iterator[None]:
    """Adds to a reader's error which file the value came from."""
    try:
        yield
    except InputError as error:
        raise ValueError(f"In {source}, {error} {remedy}".rstrip()) from None


def read_int(config: Config, key: str, default: int | None = None, low: int = 1, high: int = MAX_SIZE) -> int:
    return whole_number(key, _value(config, key, default), low, high)


def read_float(config: Config, key: str, default: float | None = None, low: float = 1e-30, high: float = 1e30) -> float:
    return number(key, _value(config, key, default), low, high)


def read_bool(config: Config, key: str, default: bool = False) -> bool:
    """As in transformers, null is false whatever the default."""
    return config.get(key, default) is not None and switch(key, config.get(key, default))


def read_section(config: Config, key: str) -> Config:
    """A nested object, which is empty by default."""
    if not isinstance(value := config.get(key) or {}, Mapping):
        raise wrong(key, "an object", value)
    return value


def read_names(config: Config, key: str) -> Sequence[str]:
    """A list of strings, which is empty by default."""
    if not isinstance(value := config.get(key) or [], list | tuple) or not all(isinstance(name, str) for name in value):
        raise wrong(key, "a list of names", value)
    return value


def read_choice(config: Config, key: str, *supported: Any) -> Any:
    """The first of the supported values is the default. Strings match in either case."""
    given = _value(config, key, supported[0])
    if (value := given.lower() if isinstance(given, str) else given) not in supported:
        raise InputError(f"{key} is {given!r:.80}, but Crosswind supports only {' or '.join(map(repr, supported))}.")
    return supported[supported.index(value)]


def require(config: Config, **supported: Sequence[Any]) -> None:
    """Refuse a setting that the model would not reproduce. Each keyword lists the supported values of that key."""
    for key, values in supported.items():
        read_choice(config, key, *values)


def _value(config: Config, key: str, default: Any) -> Any:
    return default if config.get(key) is None else config[key]
