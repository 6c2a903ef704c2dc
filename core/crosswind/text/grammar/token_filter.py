"""`allowed_token_ids` and `bad_words`, as masks."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from crosswind.text.grammar.constraint import Constraint

Mask = NDArray[np.int32]


def mask_of(token_ids: Iterable[int], vocab_size: int) -> Mask:
    allowed = np.zeros(-(-vocab_size // 32) * 32, np.bool_)
    allowed[slice(vocab_size) if token_ids == range(vocab_size) else list(token_ids)] = True
    return np.packbits(allowed, bitorder="little").view(np.int32)


class TokenFilter:
    """It holds no state, so the requests that have one constraint share it."""

    def __init__(self, constraint: Constraint, vocab_size: int) -> None:
        self.constraint = constraint
        self._last_tokens: dict[tuple[int, ...], list[int]] = defaultdict(list)  # of the words that begin so
        for *beginning, last in constraint.bad_words:
            self._last_tokens[tuple(beginning)].append(last)
        allowed = mask_of(constraint.allowed_token_ids or range(vocab_size), vocab_size)
        self._always = allowed & ~mask_of(self._last_tokens.pop((), ()), vocab_size)
        self._lengths = set(map(len, self._last_tokens))

    def allows(self, token_id: int, output: Sequence[int]) -> bool:
        return bool(int(self._always[token_id >> 5]) >> (token_id & 31) & 1) and token_id not in self._banned(output)

    def narrow(self, mask: Mask, output: Sequence[int]) -> None:
        mask &= self._always
        for token_id in self._banned(output):
            mask.view(np.uint8)[token_id >> 3] &= 0xFF ^ (1 << (token_id & 7))

    def _banned(self, output: Sequence[int]) -> list[int]:
        return [last for length in self._lengths for last in self._last_tokens.get(tuple(output[-length:]), ())]
