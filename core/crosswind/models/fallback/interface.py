"""Crosswind's place in transformers' attention interface."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol

from torch import Tensor
from transformers import AttentionInterface

IMPLEMENTATION = "crosswind"
"""It has no mask function, so transformers builds no masks for it."""


class Attend(Protocol):
    def __call__(self, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, /, **settings: Any) -> Tensor:
        """From [1, heads, T, head size] to [1, T, heads, the values' head size]."""


# The step cannot go as an argument: many models do not hand their keyword arguments down to their layers.
_attend: ContextVar[Attend] = ContextVar("attend")


@contextmanager
def attending(attend: Attend) -> Iterator[None]:
    """Within this block, on this thread, each attention layer calls `attend`."""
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
