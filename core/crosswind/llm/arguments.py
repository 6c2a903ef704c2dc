"""Reads the arguments of `LLM`'s methods that may be either one value or a value for each prompt."""

import copy
import itertools
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from crosswind.errors import InputError


def is_conversation(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and any(isinstance(item, Mapping) for item in prompt[:1])


def iter_per_prompt(name: str, given: Any) -> Iterator[Any]:
    """A lazy `per_prompt`. `given` may be longer than the prompts, and may keep changing the object it yields."""
    values = map(copy.copy, given) if _is_many(given) else itertools.repeat(given)
    for index in itertools.count():
        try:
            yield next(values)
        except StopIteration:
            raise InputError(f"{name} ran out at prompt {index}.", name, index) from None


def _is_many(given: Any) -> bool:
    return isinstance(given, Iterable) and not isinstance(given, str | Mapping)


def as_prompt_list(prompts: Any) -> list[Any]:
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    items = list(prompts.tolist() if hasattr(prompts, "tolist") else prompts)
    is_token_ids = items and all(issubclass(kind, numbers.Integral) for kind in set(map(type, items)))
    return [items] if is_token_ids else items


def per_prompt(name: str, given: Any, prompts: list[Any], convert: Callable[[Any], Any] = lambda v: v) -> list[Any]:
    """A list with a value for each prompt. A single value is converted once, and repeated."""
    if not _is_many(given):
        return [convert(given)] * len(prompts)
    values = list(map(convert, given))
    if len(values) != len(prompts):
        raise InputError(f"There are {len(prompts)} prompts but {len(values)} values of {name}.", name)
    return values
