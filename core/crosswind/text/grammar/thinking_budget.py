"""`thinking_token_budget`: once the reasoning has that many tokens, only its closing tag is allowed."""

from codecs import utf_8_decode
from collections.abc import Sequence
from typing import NamedTuple

from crosswind.errors import InputError
from crosswind.text.detokenizer import LONGEST_CHARACTER
from crosswind.text.grammar.token_table import SPECIAL
from crosswind.text.tools.incremental import overlap
from crosswind.text.tools.reasoning import ReasoningState


class ReasoningTags(NamedTuple):
    opening: bytes
    closing: bytes
    closing_tokens: list[int]
    """At index `n`, the token that continues the closing tag after its first `n` bytes."""
    continuation_tokens: list[int]
    """The single bytes that continue a UTF-8 character."""

    @classmethod
    def find(cls, markers: tuple[str, str], table: Sequence[bytes]) -> "ReasoningTags":
        opening, closing = markers[0].encode(), markers[1].encode()
        parts = {token: token_id for token_id, token in enumerate(table) if token and token in SPECIAL + closing}
        if (whole := parts.get(SPECIAL + closing, parts.get(closing))) is not None:
            closing_tokens = [whole] * len(closing)
        else:
            longest = [max(filter(closing[n:].startswith, parts), key=len, default=b"") for n in range(len(closing))]
            if not all(longest):
                raise InputError(f"This model's tokens cannot spell {markers[1]}.", "thinking_token_budget")
            closing_tokens = [parts[token] for token in longest]
        continuations = [token_id for token_id, token in enumerate(table) if len(token) == 1 and token[0] >> 6 == 0b10]
        return cls(opening, closing, closing_tokens, continuations)


class ThinkingBudget(NamedTuple):
    max_tokens: int
    tags: ReasoningTags
    is_open: bool
    """Whether the prompt has opened the reasoning."""


class BudgetTracker:
    """Follows one request's output. Like `ReasoningParser`, it finds reasoning only at the start."""

    def __init__(self, budget: ThinkingBudget, table: Sequence[bytes]) -> None:
        self._budget = budget
        self._table = table
        # Before the first token and after each: the state, the last bytes of the text, and the reasoning's length.
        self._history = [(ReasoningState.OPEN if budget.is_open else ReasoningState.POSSIBLE, b"", 0)]

    def forced_tokens(self) -> list[int] | None:
        """The only tokens that may come next, or None if any may. A character that has begun is completed first."""
        (state, tail, count), tags = self._history[-1], self._budget.tags
        if state is not ReasoningState.OPEN or count < self._budget.max_tokens:
            return None
        if utf_8_decode(tail, "ignore", False)[1] < len(tail):
            return tags.continuation_tokens
        return [tags.closing_tokens[overlap(tail, tags.closing)]]

    def advance(self, token_id: int) -> None:
        (state, tail, count), tags = self._history[-1], self._budget.tags
        if state is not ReasoningState.CLOSED and token_id < len(self._table):
            tail += self._table[token_id].removeprefix(SPECIAL)
        if state is ReasoningState.OPEN:
            count += 1
        elif state is ReasoningState.POSSIBLE:
            tail = tail.lstrip()
            if tail.startswith(tags.opening):
                state, tail = ReasoningState.OPEN, tail.removeprefix(tags.opening)
            elif not tags.opening.startswith(tail):
                state = ReasoningState.CLOSED
        if state is ReasoningState.OPEN:
            state = ReasoningState.CLOSED if tags.closing in tail else state
            tail = tail[-len(tags.closing) - LONGEST_CHARACTER :]
        self._history.append((state, tail, count))

    def rollback(self, count: int) -> None:
        del self._history[len(self._history) - count :]
