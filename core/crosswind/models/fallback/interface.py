"""Registers Crosswind's attention with transformers' `AttentionInterface`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor
from transformers import AttentionInterface

IMPLEMENTATION = "crosswind"
"""It has no mask function, so transformers builds no masks for it."""

# A context variable, because many models do not pass their keyword arguments down to their layers.
_attend: ContextVar[Callable[..., Tensor]] = ContextVar("attend")


@contextmanager
def use_attention(attend: Callable[..., Tensor]) -> Iterator[None]:
    """Within this block, each attention layer calls `attend`, from [1, heads, T, size] to [1, T, heads, size]."""
    token = _attend.set(attend)
    try:
        yield
    finally:
        _attend.reset(token)


def attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **settings: Any
) -> tuple[Tensor, None]:
    return _attend.get()(module, query, key, value, attention_mask, **settings), None


AttentionInterface.register(IMPLEMENTATION, attention)
