"""Builds llguidance's tokenizer from the bytes that the detokenizer uses, so a grammar sees what the caller reads."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

if TYPE_CHECKING:
    from crosswind.text.tokenizer import Tokenizer

SPECIAL = b"\xff"
"""llguidance's prefix for a special token. No text matches it, because UTF-8 never contains this byte."""
SLICES = [rf'[^"\\\x00-\x1F\x7F]{length}' for length in ("{1,3}", "{1,6}", "{1,10}", "{1,30}", "+")]
"""Sets of tokens that llguidance can allow at once. Without the short ones, it would test every token of the
vocabulary near the end of each string that has a `maxLength`."""
LIMITS = LLParserLimits(step_max_items=500_000, verbose_errors=False)
"""Ten times llguidance's parser work for one mask, because an ambiguous grammar is parsed character by character."""
REWORDED_ERRORS = {
    "NoExtensionBias": "no token can come next",
    "Enable 'coerce_one_of' option to approximate oneOf with anyOf": "Its alternatives may overlap, so write anyOf",
}


def token_table(tokenizer: "Tokenizer") -> list[bytes]:
    """The bytes of each token. It may take a second."""
    table = [tokenizer.token_bytes[token_id] for token_id in range(len(tokenizer.hf))]
    table = [b"" if SPECIAL in token else token for token in table]
    for token_id in tokenizer.special_ids:
        if token_id < len(table):
            table[token_id] = SPECIAL + tokenizer.token_bytes[token_id].strip()
    return table


@dataclass
class _TokenList:
    """The interface that `TokenizerWrapper` expects."""

    tokens: list[bytes]
    eos_token_id: int
    bos_token_id = None

    def __call__(self, text: bytes) -> list[int]:
        """llguidance encodes text only when it forces tokens, which is turned off."""
        return []


def padded(table: Sequence[bytes], size: int) -> list[bytes]:
    return [*table[:size], *[b""] * (size - len(table))]


def ll_tokenizer(table: Sequence[bytes], size: int, eos_ids: Sequence[int]) -> LLTokenizer:
    """`size` is the model's vocabulary size. Ids that only pad it have no bytes, and are never allowed."""
    tokens = padded(table, size)
    for token_id in eos_ids:
        tokens[token_id] = SPECIAL + (tokens[token_id].removeprefix(SPECIAL) or b"<eos>")
    return LLTokenizer(TokenizerWrapper(_TokenList(tokens, eos_ids[0])), eos_token=list(eos_ids), slices=SLICES)


def new_matcher(tokenizer: LLTokenizer, source: str) -> LLMatcher:
    """Compiles without the GIL. Raises `ValueError` with llguidance's reason."""
    matcher = LLMatcher(tokenizer, source, log_level=0, limits=LIMITS)
    if matcher.is_error():
        raise ValueError(error_message(matcher))
    return matcher


def error_message(matcher: LLMatcher) -> str:
    """The matcher's error on one line, without the listing of the grammar."""
    lines = []
    for line in matcher.get_error().splitlines():
        if line.startswith("<") or line.partition(" | ")[0].strip().isdigit():
            break
        if line.strip(" ^"):
            lines.append(line.strip()[:300])
    reason = " ".join(lines)
    for theirs, ours in REWORDED_ERRORS.items():
        reason = reason.replace(theirs, ours)
    return reason.rpartition("failed to compile JSON schema: ")[2]
