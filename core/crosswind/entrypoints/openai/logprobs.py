"""Formats logprobs for completions, for chat, and for vLLM's `prompt_logprobs`.

One request may have millions of entries. So each position stays packed (see `PreparedPrompt.pack_logprobs`), and the
arrays here are iterators, which `json_parts` consumes a little at a time.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Any

import msgspec

from crosswind.engine.messages import Token
from crosswind.text.tokenizer import Tokenizer

MIN_LOGPROB = -9999.0  # JSON has no infinity
CONTINUATION_BYTES = bytes(range(0x80, 0xC0))

Entry = tuple[int, float, int]
"""A token's id, its logprob, and its rank among all tokens, from 1."""

_unpack = msgspec.msgpack.Decoder(Token).decode


class LogprobFormatter:
    """A position is a packed `Token`, or None for a prompt's first token."""

    def __init__(self, tokenizer: Tokenizer | None, tokens_as_ids: bool, detokenize: bool) -> None:
        self._tokenizer = tokenizer
        text = cache(tokenizer.token_text) if tokenizer else None
        self._token_text = text if text and not tokens_as_ids else "token_id:{}".format
        self._decoded_token = text if text and detokenize else lambda _: None

    def for_completion(self, token_ids: list[int], positions: Sequence[Any], offsets: Iterator[int]) -> dict[str, Any]:
        return {
            "tokens": map(self._token_text, token_ids),
            "token_logprobs": (position and max(MIN_LOGPROB, _unpack(position).logprob) for position in positions),
            "top_logprobs": (position and self._by_token_text(position) for position in positions),
            "text_offset": offsets,
        }

    def for_chat(self, positions: Sequence[Any], count: int | None) -> dict[str, Any]:
        return {"content": (self._chat_position(position, count) for position in positions)}

    def for_prompt(self, positions: Sequence[Any]) -> Iterator[dict[int, Any] | None]:
        return (position and self._by_token_id(position) for position in positions)

    def _by_token_text(self, position: bytes) -> dict[str, float]:
        named: dict[str, float] = {}
        for token_id, logprob, _ in _entries(position):
            named.setdefault(self._token_text(token_id), logprob)  # two ids may have the same text
        return named

    def _by_token_id(self, position: bytes) -> dict[int, Any]:
        return {
            token_id: {"logprob": logprob, "rank": token_rank, "decoded_token": self._decoded_token(token_id)}
            for token_id, logprob, token_rank in _entries(position)
        }

    def _chat_position(self, position: bytes, count: int | None) -> dict[str, Any]:
        sampled, *others = entries = _entries(position)
        top = sorted(others if len(others) == count else entries, key=lambda entry: entry[2])
        return self._chat_entry(sampled) | {"top_logprobs": list(map(self._chat_entry, top))}

    def _chat_entry(self, entry: Entry) -> dict[str, Any]:
        token_id, logprob, _ = entry
        data = list(self._tokenizer.token_bytes[token_id]) if self._tokenizer else None
        return {"token": self._token_text(token_id), "logprob": logprob, "bytes": data}


def count_characters(data: bytes) -> int:
    """Counts the characters that begin in a piece of UTF-8."""
    return len(data.translate(None, CONTINUATION_BYTES))


def text_offsets(pieces: Iterable[bytes], start: int) -> Iterator[int]:
    """The index of the character in which each piece of UTF-8 begins."""
    for piece in pieces:
        yield start - 1 if start and piece and piece[0] in CONTINUATION_BYTES else start
        start += count_characters(piece)


def prompt_pieces(tokenizer: Tokenizer, token_ids: Sequence[int], text: str) -> Iterator[bytes]:
    """Each token's bytes within the text. What the tokenizer added (BOS, SentencePiece's first space) is left out."""
    data, position = text.encode(), 0
    for token_id in token_ids:
        piece = tokenizer.token_bytes[token_id]
        if not data.startswith(piece, position):
            piece = b"" if token_id in tokenizer.special_ids else piece.removeprefix(b" ")
        yield piece
        position += len(piece)


def _entries(position: bytes) -> list[Entry]:
    """The sampled token comes first, and then the other likeliest ones."""
    _, sampled, logprob, top, _ = _unpack(position)
    assert top
    logprobs = [value if value > MIN_LOGPROB else MIN_LOGPROB for value in top.logprobs]
    others = [entry for entry in zip(top.token_ids, logprobs, itertools.count(1)) if entry[0] != sampled]
    return [(sampled, max(MIN_LOGPROB, logprob), top.rank), *others]
