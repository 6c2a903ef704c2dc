"""All that the engine knows of grammars. Whoever has the tokenizer implements it."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from crosswind.engine.messages import NewRequest


class Grammar(Protocol):
    """One request's place in its grammar. It never hears of the token that ends the request."""

    def advance(self, token_id: int) -> bool:
        """Move past a token if it is allowed here, and otherwise change nothing."""

    def rollback(self, count: int) -> None:
        """Take back the last `count` tokens, which were drafts."""


class Grammars(Protocol):
    """The engine's thread makes every call."""

    def start(self, request: NewRequest) -> Future[Grammar]:
        """Compile `request.constraint`, on another thread if need be. An exception in the future fails the request."""

    def fill(self, grammars: Sequence[Grammar], masks: NDArray[np.int32]) -> Mapping[int, str]:
        """Write what each allows next into its row of `masks`, as in `Masks.bits`. The array is contiguous.

        Returns, by place in `grammars`, why any cannot go on. That fails its request.
        """
