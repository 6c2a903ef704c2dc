import numpy as np
import pytest

from crosswind import StructuredOutputsParams
from crosswind.text.grammar.to_lark import GrammarWriter
from crosswind.text.grammar.token_table import ll_tokenizer, new_matcher

EOS = 255
BYTES = ll_tokenizer([bytes([byte]) for byte in range(EOS)] + [b""], EOS + 1, [EOS])


class Language:
    """The texts that a format allows, over a vocabulary of single bytes."""

    def __init__(self, **fields):
        self.source = GrammarWriter(BYTES, {}).write(StructuredOutputsParams(**fields), False)
        self._matcher = new_matcher(BYTES, self.source)

    def __contains__(self, text):
        matcher = self._matcher.deep_copy()
        for byte in [*text.encode(), EOS]:
            allowed = matcher.compute_bitmask()[byte >> 3] >> (byte & 7) & 1
            assert not matcher.is_error(), matcher.get_error()
            if not allowed:
                return False
            matcher.consume_token(byte)
        return True

    def sample(self, rng, favoured=b'"]},\\u'):
        """A random walk through the masks, which must never meet a dead end. None if it gets too long."""
        matcher, text = self._matcher.deep_copy(), b""
        while len(text) < 300:
            mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            assert not matcher.is_error(), (text, matcher.get_error())
            allowed = np.flatnonzero(mask).tolist()
            byte = rng.choice((rng.random() < 0.4 and [each for each in favoured if mask[each]]) or allowed)
            if byte == EOS:
                return text.decode()
            matcher.consume_token(byte)
            text += bytes([byte])
        return None


@pytest.fixture(scope="session")
def language():
    return Language
