"""Tokenises a long text piece by piece. In one call, the tokenizer would take up to 300 bytes for each byte of text."""

import re
from collections.abc import Callable, Iterator
from itertools import chain, islice

PIECE_LENGTH = 1 << 16
LONG_TEXT_LENGTH = 2 * PIECE_LENGTH
CONTEXT_LENGTH = 256  # how many characters on each side of a cut may influence the tokens at the cut
WORD_END = re.compile(r"(?<=\w)\W")

Encode = Callable[[list[str]], list[list[int]]]


def encode_in_pieces(encode: Encode, text: str) -> Iterator[list[int]]:
    """Together, the pieces are the ids of the whole text.

    Each piece is encoded after the end of the one before, whose ids are then dropped, so the tokenizer does not treat
    it as the start of a text. Only where `PIECE_LENGTH` characters have no end of a word may the tokens at a cut differ
    from those of one call.
    """
    start = 0
    context_ids: list[int] = []
    while start < len(text):
        end, next_context_ids = _find_cut(encode, text, start + PIECE_LENGTH)
        (token_ids,) = encode([text[max(start - CONTEXT_LENGTH, 0) : end]])
        is_clean_cut = token_ids[: len(context_ids)] == context_ids
        yield token_ids[len(context_ids) :] if is_clean_cut else encode([text[start:end]])[0]
        start, context_ids = end, next_context_ids


def _find_cut(encode: Encode, text: str, earliest: int) -> tuple[int, list[int]]:
    """Looks for a position that no token spans. Returns it, with the ids of the context before it."""
    if earliest + PIECE_LENGTH >= len(text):
        return len(text), []
    word_ends = (match.start() for match in WORD_END.finditer(text, earliest, earliest + PIECE_LENGTH))
    for cut in chain(islice(word_ends, CONTEXT_LENGTH), range(earliest, earliest + CONTEXT_LENGTH)):
        before, around = encode([text[cut - CONTEXT_LENGTH : cut], text[cut - CONTEXT_LENGTH : cut + CONTEXT_LENGTH]])
        if around[: len(before)] == before:
            break
    return cut, before
