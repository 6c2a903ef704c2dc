"""Derives the masks near a JSON string's `maxLength`, which llguidance is slow to compute.

There it walks most of the vocabulary, only to find which tokens are too long. But once a string may end, and only its
length constrains it, nothing changes except how many more characters fit. So llguidance computes one mask, and each
later mask in that string is the same one without the tokens that have become too long.

llguidance does not say that it is in such a string, or how many characters fit. We ask how many copies of a rare
character, the probe, it would accept next. `plain_strings.py` decides for which schemas the answer can be trusted.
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

ASCII_TOKEN = re.compile(rb'[^"\\\x00-\x1f\x7f-\xff]{1,64}')
"""A token that needs no escape in a string. So few are longer than this that they cost llguidance little."""


class StringMask(NamedTuple):
    """llguidance's mask at a place inside a string, from which the string's later masks are derived."""

    mask: Mask
    characters_left: int
    output_length: int
    """In tokens, at that place."""


class LengthMasks:
    """Only for a grammar that `can_derive_masks`. Raises `ValueError` if the probe or the quote is not a token."""

    def __init__(self, tokenizer: LLTokenizer, table: Sequence[bytes]) -> None:
        self._table = table = padded(table, tokenizer.vocab_size)  # an ignored EOS may be in the padding
        longest = max(filter(ASCII_TOKEN.fullmatch, table), key=len)
        self._longest_id, self._probe_id, self._quote_id = map(table.index, (longest, PROBE.encode(), b'"'))
        self._probe_ids = [self._probe_id] * len(longest)
        string = string_terminal({"maxLength": len(longest)})
        matcher = new_matcher(tokenizer, f"{OPTIONS}\nstart: TEXT\nTEXT: {string} {ANY_TEXT}")
        matcher.consume_token(self._quote_id)
        self._short_enough: list[Mask] = []
        """At index `n`, the tokens that add at most `n` characters to a string. Any text may follow a closing quote."""
        while matcher.try_consume_tokens([self._probe_id]):
            self._short_enough.insert(0, compute_mask(matcher))

    def find(self, matcher: LLMatcher, mask: Mask, output: Sequence[int]) -> StringMask | None:
        """None unless a string may end here, and is near its limit. The matcher has just computed `mask`."""
        may_end_or_go_on = is_allowed(mask, self._quote_id) and is_allowed(mask, self._probe_id)
        if not may_end_or_go_on or is_allowed(mask, self._longest_id):
            return None
        characters_left = matcher.validate_tokens(self._probe_ids)
        if characters_left == len(self._probe_ids):
            return None
        # A broken lexer refuses probes too, and only a mask reveals that. This one is in llguidance's cache.
        mask = compute_mask(matcher)
        return None if matcher.is_error() else StringMask(mask, characters_left, len(output))

    def fill(self, earlier: StringMask, output: Sequence[int], mask: Mask) -> bool:
        """Write the mask that follows `output`. Returns False if the string has ended, or a character is incomplete."""
        added = b"".join(map(self._table.__getitem__, output[earlier.output_length :]))
        try:
            characters_left = earlier.characters_left - len(msgspec.json.decode(b'"%b"' % added))
        except (msgspec.DecodeError, UnicodeDecodeError):
            return False
        if characters_left < 0:  # a matcher whose lexer is broken lets any draft pass
            return False
        np.bitwise_and(earlier.mask[: len(mask)], self._short_enough[characters_left][: len(mask)], out=mask)
        return True
