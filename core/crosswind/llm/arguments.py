"""`LLM`'s methods take one of a thing or many. These tell which."""

import copy
import itertools
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from crosswind.errors import InputError


def is_conversation(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and any(isinstance(item, Mapping) for item in prompt[:1])


def each_of(name: str, given: Any) -> Iterator[Any]:
    """A lazy `one_each`. `given` may outlast the prompts, and may yield one object that it keeps changing."""
    values = map(copy.copy, given) if _is_many(given) else itertools.repeat(given)
    for index in itertools.count():
        try:
            yield next(values)
        except StopIteration:
            raise InputError(f"{name} ran out at prompt {index}.", name, index) from None


def _is_many(given: Any) -> bool:
    return isinstance(given, Iterable) and not isinstance(given, str | Mapping)


def listed(prompts: Any) -> list[Any]:
    """One prompt or many, as a list of prompts."""
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    items = list(prompts.tolist() if hasattr(prompts, "tolist") else prompts)
    is_token_ids = items and all(issubclass(kind, numbers.Integral) for kind in set(map(type, items)))
    return [items] if is_token_ids else items


def one_each(name: str, given: Any, prompts: list[Any], read: Callable[[Any], Any] = lambda value: value) -> list[Any]:
    """One value or one for each prompt, as a list of the latter. A single value is `read` only once."""
    if not _is_many(given):
        return [read(given)] * len(prompts)
    values = list(map(read, given))
    if len(values) != len(prompts):
        raise InputError(f"There are {len(prompts)} prompts but {len(values)} values of {name}.", name)
    return values
