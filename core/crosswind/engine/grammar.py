"""The engine's interface to grammars. It is implemented in `text/grammar/`, because it needs the tokenizer."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from crosswind.engine.messages import NewRequest
from crosswind.log import logger

REPORTED_TOKENS = 16


class Grammar(Protocol):
    """One request's state in its grammar. It is never given the token that ends the request."""

    @property
    def is_slow(self) -> bool:
        """Whether its next mask should come from `Grammars.prepare`, so that no step waits for it."""

    @property
    def can_roll_back(self) -> bool:
        """If not, its request gets no drafts."""

    def advance(self, token_id: int) -> bool:
        """Consume the token if it is allowed here. Otherwise change nothing, and return False."""

    def rollback(self, count: int) -> None:
        """Take back the last `count` tokens, which were drafts."""


Restart = Callable[[], Future[Grammar]]
"""For a grammar that is late, or failed through no fault of its request. Call it after drafts are rolled back."""


class Grammars(Protocol):
    """Compiles grammars and fills their token masks. Only the engine's thread calls it."""

    def start(self, request: NewRequest) -> Future[Grammar]:
        """Compile `request.constraint`, on another thread if need be. An exception in the future fails the request."""

    def prepare(self, grammar: Grammar, token_ids: Sequence[int]) -> Future[Grammar]:
        """Consume these tokens and compute the next mask on another thread. Until then, only `fill` may be given it."""

    def fill(self, grammars: Sequence[Grammar], masks: NDArray[np.int32]) -> Mapping[int, str | Restart]:
        """Write the tokens that each allows next into its row of `masks`, as in `Masks.bits`. The array is contiguous.

        Returns, by index, the grammars that cannot continue. A message fails the request, and a `Restart` pauses it.
        """


def report_refusal(earlier: Sequence[int], sampled: Sequence[int]) -> str:
    """For one step's tokens that `advance` refused, though they were drawn under masks. Returns the request's error."""
    reason = f"The constraints forbid a sampled token among {list(sampled)}, after {len(earlier)} output tokens."
    cause = "Unless a logits processor left only forbidden tokens, this is a fault in Crosswind."
    logger.error("%s %s", reason, cause)  # the rest of the output is only for the request's owner
    return f"{reason} The last were {list(earlier[-REPORTED_TOKENS:])}. {cause}"
