"""`allowed_token_ids` and `bad_words`, as bitmasks."""

from collections import defaultdict
from collections.abc import Sequence

from crosswind.text.grammar.bitmask import Mask, is_allowed, mask_of
from crosswind.text.grammar.constraint import Constraint


class TokenFilter:
    """It has no per-request state, so requests with the same constraint share it."""

    def __init__(self, constraint: Constraint, vocab_size: int) -> None:
        self.constraint = constraint
        self._banned_after: dict[tuple[int, ...], list[int]] = defaultdict(list)  # a word's last token, by its prefix
        for *prefix, last in constraint.bad_words:
            self._banned_after[tuple(prefix)].append(last)
        allowed = mask_of(constraint.allowed_token_ids or range(vocab_size), vocab_size)
        self._allowed = allowed & ~mask_of(self._banned_after.pop((), ()), vocab_size)
        self._prefix_lengths = set(map(len, self._banned_after))

    def allows(self, token_id: int, output: Sequence[int]) -> bool:
        return is_allowed(self._allowed, token_id) and token_id not in self._banned(output)

    def apply(self, mask: Mask, output: Sequence[int]) -> None:
        mask &= self._allowed
        for token_id in self._banned(output):
            mask.view("uint8")[token_id >> 3] &= 0xFF ^ (1 << (token_id & 7))

    def _banned(self, output: Sequence[int]) -> list[int]:
        return [last for length in self._prefix_lengths for last in self._banned_after.get(tuple(output[-length:]), ())]
