"""Masks near the end of a JSON string that has a `maxLength`.

There llguidance walks most of the vocabulary, only to find which tokens are too long. But within one plain string,
nothing changes except the room that is left. So a later mask is an earlier one without the tokens that no longer fit.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np
from llguidance import LLMatcher, LLTokenizer

from crosswind.text.grammar.bitmask import Mask, compute_mask, is_allowed
from crosswind.text.grammar.json_scalars import string_terminal
from crosswind.text.grammar.lark_syntax import ANY_TEXT
from crosswind.text.grammar.plain_strings import PROBE
from crosswind.text.grammar.to_lark import OPTIONS
from crosswind.text.grammar.token_table import new_matcher, padded

SHORT_TEXT = re.compile(rb'[^"\\\x00-\x1f\x7f-\xff]{1,64}')  # so few tokens are longer that they cost llguidance little


class StringMask(NamedTuple):
    """The mask at a place where a plain string may end, and has `room` for more characters."""

    mask: Mask
    room: int
    num_tokens: int
    """The length of the output there."""


class LengthMasks:
    """Only for grammars of which `probe_finds_limits` holds. Raises `ValueError` if the vocabulary lacks a token."""

    def __init__(self, tokenizer: LLTokenizer, table: Sequence[bytes]) -> None:
        self._table = table = padded(table, tokenizer.vocab_size)  # an ignored EOS may be in the padding
        longest = max(filter(SHORT_TEXT.fullmatch, table), key=len)
        self._longest, self._probe, self._quote = map(table.index, (longest, PROBE.encode(), b'"'))
        self._probes = [self._probe] * len(longest)
        string = string_terminal({"maxLength": len(longest)})
        matcher = new_matcher(tokenizer, f"{OPTIONS}\nstart: TEXT\nTEXT: {string} {ANY_TEXT}")
        matcher.consume_token(self._quote)
        self._fitting: list[Mask] = []  # by the room: the tokens that add no more to a string, whatever follows its end
        while matcher.try_consume_tokens([self._probe]):
            self._fitting.insert(0, compute_mask(matcher))

    def find(self, matcher: LLMatcher, mask: Mask, output: Sequence[int]) -> StringMask | None:
        """None unless a string's limit is near. `mask` is the one that the matcher has just computed."""
        if not is_allowed(mask, self._probe) or not is_allowed(mask, self._quote) or is_allowed(mask, self._longest):
            return None
        if (room := matcher.validate_tokens(self._probes)) == len(self._probes):
            return None
        # llguidance has cached this mask. Asking again reveals a broken lexer, which would have refused a probe too.
        return StringMask(compute_mask(matcher), room, len(output))

    def fill(self, earlier: StringMask, output: Sequence[int], mask: Mask) -> bool:
        """Write the mask that follows `output`. Returns False if the string has ended, or a character is incomplete."""
        text = b"".join(map(self._table.__getitem__, output[earlier.num_tokens :]))
        try:
            room = earlier.room - len(msgspec.json.decode(b'"%b"' % text))
        except (msgspec.DecodeError, UnicodeDecodeError):
            return False
        np.bitwise_and(earlier.mask[: len(mask)], self._fitting[room][: len(mask)], out=mask)
        return True
