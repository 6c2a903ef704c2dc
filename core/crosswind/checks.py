"""Checks of what a caller passes. Each returns a plain built-in value, or raises an `InputError` naming the field."""

import dataclasses
import difflib
import functools
import math
import numbers
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, TypeVar

from crosswind.errors import InputError

INT64_MAX = 2**63 - 1
# The sampler works in float32. Values past these change no draw, but would round to zero or overflow there.
TINY, HUGE = 1e-20, 1e20

Class = TypeVar("Class", bound=type[Any])


def rejecting_unknown_keywords(**unsupported: tuple[Any, ...]) -> Callable[[Class], Class]:
    """Makes a dataclass refuse unknown keywords by name.

    `unsupported` lists vLLM's fields that it lacks, each with the values, besides None, that are safe to ignore.
    """

    def decorate(cls: Class) -> Class:
        init, known = cls.__init__, {declared.name for declared in dataclasses.fields(cls)}

        @functools.wraps(init)
        def checked_init(self: Any, *arguments: Any, **given: Any) -> None:
            for name in sorted(given.keys() - known):
                value = given.pop(name)
                if name not in unsupported:
                    guesses = difflib.get_close_matches(name, known, n=1)
                    hint = f" Did you mean {guesses[0]!r}?" if guesses else ""
                    raise InputError(f"{cls.__name__} has no field {name!r}.{hint}", name)
                if value is not None and not is_among(value, unsupported[name]):
                    raise InputError(f"Crosswind does not support {name}={value!r:.80}. Leave it out.", name)
            init(self, *arguments, **given)

        cls.__init__ = checked_init
        return cls

    return decorate


def whole_number(name: str, value: Any, low: int, high: int = INT64_MAX) -> int:
    if type(value) is not int:
        if real(value) % 1 != 0:
            raise wrong(name, "a whole number", value)
        value = int(value)
    if not low <= value <= high:
        raise wrong(name, f"at least {low}" if value < low else f"at most {high}", value)
    return value


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise wrong(name, "a string", value)
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            message = f"{name} is not valid Unicode: character {error.start} is half of a surrogate pair."
            raise InputError(message, name) from None
    return str.__str__(value)  # a subclass, such as numpy's, becomes a plain string


def number(name: str, value: Any, low: float, high: float) -> float:
    if not low <= real(value) <= high:
        raise wrong(name, f"a number from {low} to {high}", value)
    return float(value)


def positive(name: str, value: Any, high: float) -> float:
    if not 0 < real(value) <= high:
        raise wrong(name, f"a number above 0 and at most {high}", value)
    return max(float(value), TINY)


def switch(name: str, value: Any) -> bool:
    if not is_among(value, (True, False)):
        raise wrong(name, "True or False", value)
    return bool(value)


def is_among(value: Any, choices: Collection[Any]) -> bool:
    """`in`, even for an array, which would compare itself item by item."""
    return (value.tolist() if hasattr(value, "tolist") else value) in choices


def items(name: str, value: Any) -> Iterable[Any]:
    """One item may stand for a list of one."""
    if type(value) is list:
        return value
    if value is None:
        return ()
    if isinstance(value, Mapping | bytes):
        raise wrong(name, "a list", value)
    if hasattr(value, "tolist"):  # an array, perhaps of no dimensions
        value = value.tolist()
    return value if isinstance(value, Iterable) and not isinstance(value, str) else (value,)


def real(value: Any) -> float:
    """As a built-in number. Any other value becomes NaN, which fails every comparison."""
    if type(value) in (float, int):
        return value
    try:
        return float(value) if isinstance(value, numbers.Real) and not isinstance(value, bool) else math.nan
    except OverflowError:
        return math.nan


def wrong(name: str, wanted: str, value: Any) -> InputError:
    shown = "a number so large" if isinstance(value, int) and value.bit_length() > 256 else f"{value!r:.80}"
    return InputError(f"{name} must be {wanted}, not {shown}.", name)


def truncation(value: Any) -> int | None:
    name = "truncate_prompt_tokens"
    if value is not None and not (value := whole_number(name, value, -1)):
        raise InputError(f"{name} must be at least 1, or -1.", name)
    return value
