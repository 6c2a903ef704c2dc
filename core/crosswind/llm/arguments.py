"""Reads the arguments of `LLM`'s methods that may be either one value or a value for each prompt."""

import copy
import itertools
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from crosswind.checks import is_among, switch, wrong
from crosswind.errors import InputError, without_traceback
from crosswind.inputs import PromptType
from crosswind.lora.request import LoRARequest
from crosswind.pooling_params import PoolingParams
from crosswind.prompt_adapter import PromptAdapterRequest
from crosswind.sampling_params import SamplingParams
from crosswind.text.prompts import Prompt

Prompts = PromptType | Iterable[PromptType] | None
Adapters = LoRARequest | Sequence[LoRARequest | None] | None
PromptAdapters = PromptAdapterRequest | Sequence[PromptAdapterRequest | None] | None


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


def _truncation_length(truncate_prompt_tokens: int | None, tokenization_kwargs: Any) -> int | None:
    """vLLM now takes `truncate_prompt_tokens` within `tokenization_kwargs`, also in transformers' spelling."""
    name = "tokenization_kwargs"
    if not isinstance(tokenization_kwargs, Mapping | None):
        raise wrong(name, "a dict", tokenization_kwargs)
    given = {key: value for key, value in (tokenization_kwargs or {}).items() if value is not None}
    asked = [truncate_prompt_tokens, given.pop("truncate_prompt_tokens", None)]
    if is_among(truncation := given.pop("truncation", False), (True, "longest_first")):
        asked.append(given.pop("max_length", -1))
    elif not is_among(truncation, (False, "do_not_truncate")):
        raise wrong(f"truncation in {name}", "True, False or 'longest_first'", truncation)
    if given:
        raise InputError(
            f"{name} takes truncate_prompt_tokens, or truncation=True and max_length. Leave {next(iter(given))} out.",
            name,
        )
    first, *others = [each for each in asked if each is not None] or [None]
    if any(other != first for other in others):
        raise InputError(f"truncate_prompt_tokens and {name} ask for different lengths. Give only one.", name)
    return first


def with_tokenization(prompts: list[Any], params: list[Any], tokenization_kwargs: Any) -> tuple[list[Any], list[Any]]:
    """Copies of the prompts and their parameters, which ask for what `tokenization_kwargs` asks for."""
    if tokenization_kwargs is None:
        return prompts, params
    given = dict(tokenization_kwargs) if isinstance(tokenization_kwargs, Mapping) else tokenization_kwargs
    if isinstance(given, dict) and (add := given.pop("add_special_tokens", None)) is not None:
        prompts = [_changed(prompt, add_special_tokens=switch("add_special_tokens", add)) for prompt in prompts]
    if _truncation_length(None, given) is not None:
        # Prompts that share their parameters must go on sharing them, so that those are checked only once.
        copies = {key: copy.copy(each) for key, each in {id(each): each for each in params}.items()}
        params = [copies[id(each)] for each in params]
        for each in copies.values():
            if isinstance(each, SamplingParams | PoolingParams):  # anything else is refused with its prompt
                each.truncate_prompt_tokens = _truncation_length(each.truncate_prompt_tokens, given)
    return prompts, params


def with_prompt_adapter(prompts: list[Any], requests: Any) -> list[Any]:
    """Copies of the prompts, each with its `PromptAdapterRequest`."""
    if requests is None:
        return prompts
    pairs = zip(prompts, per_prompt("prompt_adapter_request", requests, prompts), strict=True)
    return [_changed(prompt, prompt_adapter=request) for prompt, request in pairs]


def _changed(given: Any, **changes: Any) -> Prompt | InputError:
    try:
        return given if isinstance(given, InputError) else replace(Prompt.read(given), **changes)
    except InputError as error:
        return without_traceback(error)
