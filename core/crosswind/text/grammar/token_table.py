"""A vocabulary as llguidance needs it.

It is made from the same bytes as the output's text, so what a grammar accepts is what the caller reads, with any kind
of tokenizer.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

if TYPE_CHECKING:
    from crosswind.text.tokenizer import Tokenizer

SPECIAL = b"\xff"
"""Starts a token that no text matches. UTF-8 never holds this byte."""
SLICES = [rf'[^"\\\x00-\x1F\x7F]{length}' for length in ("{1,3}", "{1,6}", "{1,10}", "{1,30}", "+")]
"""Sets of tokens that llguidance allows whole where it can. Without the short ones, it would walk the whole vocabulary
near the end of every string that has a greatest length."""
PLAIN_WORDS = {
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


class _Tokens:
    """What `TokenizerWrapper` reads."""

    bos_token_id = None

    def __init__(self, tokens: list[bytes], eos_token_id: int) -> None:
        self.tokens = tokens
        self.eos_token_id = eos_token_id

    def __call__(self, text: bytes) -> list[int]:
        """Only forcing would encode, and that is off."""
        return []


def ll_tokenizer(table: Sequence[bytes], size: int, eos_ids: Sequence[int]) -> LLTokenizer:
    """`size` is the model's. Ids that only pad its vocabulary have no bytes, and are never allowed."""
    tokens = [*table[:size], *[b""] * (size - len(table))]
    for token_id in eos_ids:
        tokens[token_id] = SPECIAL + (tokens[token_id].removeprefix(SPECIAL) or b"<eos>")
    return LLTokenizer(TokenizerWrapper(_Tokens(tokens, eos_ids[0])), eos_token=list(eos_ids), slices=SLICES)


def new_matcher(tokenizer: LLTokenizer, source: str) -> LLMatcher:
    """Compiles without the GIL. Raises `ValueError` with llguidance's reason."""
    matcher = LLMatcher(tokenizer, source, log_level=0, limits=LLParserLimits(verbose_errors=False))
    if matcher.is_error():
        raise ValueError(complaint(matcher))
    return matcher


def complaint(matcher: LLMatcher) -> str:
    """Its error, on one line, without the listing of the grammar."""
    lines = []
    for line in matcher.get_error().splitlines():
        if line.startswith("<") or line.partition(" | ")[0].strip().isdigit():
            break
        if line.strip(" ^"):
            lines.append(line.strip()[:300])
    reason = " ".join(lines)
    for theirs, ours in PLAIN_WORDS.items():
        reason = reason.replace(theirs, ours)
    return reason.rpartition("failed to compile JSON schema: ")[2]
