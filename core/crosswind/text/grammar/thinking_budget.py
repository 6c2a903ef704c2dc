"""`thinking_token_budget`: once the reasoning has that many tokens, only its closing tag is allowed."""

from codecs import utf_8_decode
from collections.abc import Sequence
from typing import NamedTuple

from crosswind.backend import ReasoningParser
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
    final: "ReasoningTags | None" = None
    """For a model that may open its reasoning again. These close it and also open the answer, which prevents that."""

    @classmethod
    def find(cls, parser: ReasoningParser, table: Sequence[bytes]) -> "ReasoningTags":
        continuations = [token_id for token_id, token in enumerate(table) if len(token) == 1 and token[0] >> 6 == 0b10]

        def closed_by(closing: str) -> ReasoningTags:
            return cls(parser.opening.encode(), closing.encode(), _spell(closing.encode(), table), continuations)

        final = closed_by(parser.closing + parser.answer_openings[0]) if parser.answer_openings else None
        return closed_by(parser.closing)._replace(final=final)


class ThinkingBudget(NamedTuple):
    max_tokens: int
    tags: ReasoningTags
    is_open: bool
    """Whether the prompt has opened the reasoning."""


class BudgetTracker:
    """Follows one request's output. It finds reasoning at the start, and directly after other reasoning."""

    def __init__(self, budget: ThinkingBudget, table: Sequence[bytes]) -> None:
        self._budget = budget
        self._table = table
        # Before the first token and after each: the state, the text's last bytes, the reasoning's length, and the tags.
        self._history = [(ReasoningState.OPEN if budget.is_open else ReasoningState.POSSIBLE, b"", 0, budget.tags)]

    def forced_tokens(self) -> list[int] | None:
        """The only tokens that may come next, or None if any may. A character that has begun is completed first."""
        state, tail, count, tags = self._history[-1]
        if state is not ReasoningState.OPEN or count < self._budget.max_tokens:
            return None
        if utf_8_decode(tail, "ignore", False)[1] < len(tail):
            return tags.continuation_tokens
        return [tags.closing_tokens[overlap(tail, tags.closing)]]

    def advance(self, token_id: int) -> None:
        state, tail, count, tags = self._history[-1]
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
        if state is ReasoningState.OPEN and tags.closing in tail:
            state, tail = ReasoningState.POSSIBLE if tags.final else ReasoningState.CLOSED, b""
            if tags.final and count >= self._budget.max_tokens:
                tags = tags.final
        elif state is ReasoningState.OPEN:
            tail = tail[-len(tags.closing) - LONGEST_CHARACTER :]
        self._history.append((state, tail, count, tags))

    def rollback(self, count: int) -> None:
        del self._history[len(self._history) - count :]


def _spell(tag: bytes, table: Sequence[bytes]) -> list[int]:
    """For each position in the tag, the longest token that continues it."""
    parts = {token: token_id for token_id, token in enumerate(table) if token and token.removeprefix(SPECIAL) in tag}
    special = {token[1:]: parts.pop(token) for token in list(parts) if token.startswith(SPECIAL)}
    parts |= special
    longest = [max(filter(tag[n:].startswith, parts), key=len, default=b"") for n in range(len(tag))]
    if (first := longest[0]) == tag or first in special:  # text that looks like a part of this token is not a tag
        longest[: len(first)] = [first] * len(first)
    if not all(longest):
        raise InputError(f"This model's tokens cannot spell {tag.decode()}.", "thinking_token_budget")
    return [parts[token] for token in longest]
