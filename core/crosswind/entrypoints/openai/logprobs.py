"""Formats logprobs for completions, for chat, and for vLLM's `prompt_logprobs`."""

from collections.abc import Iterable, Sequence
from typing import Any

from crosswind.outputs import Logprob, Logprobs
from crosswind.text.tokenizer import Tokenizer

MIN_LOGPROB = -9999.0  # JSON has no infinity
CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


class LogprobFormatter:
    """In every position, the first entry is the token that was sampled."""

    def __init__(self, tokenizer: Tokenizer | None, tokens_as_ids: bool) -> None:
        self._tokenizer = tokenizer
        self._tokens_as_ids = tokens_as_ids

    def for_completion(
        self, token_ids: Sequence[int], positions: Sequence[Logprobs | None], offsets: list[int]
    ) -> dict[str, Any]:
        pairs = zip(token_ids, positions, strict=True)
        return {
            "tokens": [self._token_text(token_id) for token_id in token_ids],
            "token_logprobs": [position and _finite(position[token_id]) for token_id, position in pairs],
            "top_logprobs": [position and self._by_token_text(position) for position in positions],
            "text_offset": offsets,
        }

    def for_chat(self, positions: Sequence[Logprobs], count: int | None) -> dict[str, Any]:
        content = []
        for position in positions:
            sampled, *others = entries = list(position.items())
            top = sorted(others if len(others) == count else entries, key=lambda entry: entry[1].rank or 0)
            content.append(self._chat_entry(*sampled) | {"top_logprobs": [self._chat_entry(*entry) for entry in top]})
        return {"content": content}

    def for_prompt(self, positions: Sequence[Logprobs | None]) -> list[dict[int, Any] | None]:
        return [position and {i: _prompt_entry(entry) for i, entry in position.items()} for position in positions]

    def _by_token_text(self, position: Logprobs) -> dict[str, float]:
        named: dict[str, float] = {}
        for token_id, entry in position.items():
            named.setdefault(self._token_text(token_id), _finite(entry))  # two ids may have the same text
        return named

    def _chat_entry(self, token_id: int, entry: Logprob) -> dict[str, Any]:
        data = list(self._tokenizer.token_bytes[token_id]) if self._tokenizer else None
        return {"token": self._token_text(token_id), "logprob": _finite(entry), "bytes": data}

    def _token_text(self, token_id: int) -> str:
        if self._tokens_as_ids or self._tokenizer is None:
            return f"token_id:{token_id}"
        return self._tokenizer.token_text(token_id)


def text_offsets(pieces: Iterable[bytes], start: int) -> tuple[list[int], int]:
    """Returns the index of the character in which each piece of UTF-8 begins, and the text's length after them."""
    offsets = []
    for piece in pieces:
        offsets.append(start - 1 if start and piece and piece[0] in CONTINUATION_BYTES else start)
        start += len(piece.translate(None, CONTINUATION_BYTES))
    return offsets, start


def prompt_pieces(tokenizer: Tokenizer, token_ids: Sequence[int], text: str) -> list[bytes]:
    """Each token's bytes within the text. What the tokenizer added (BOS, SentencePiece's first space) is left out."""
    data, position, pieces = text.encode(), 0, []
    for token_id in token_ids:
        piece = tokenizer.token_bytes[token_id]
        if not data.startswith(piece, position):
            piece = b"" if token_id in tokenizer.special_ids else piece.removeprefix(b" ")
        pieces.append(piece)
        position += len(piece)
    return pieces


def _prompt_entry(entry: Logprob) -> dict[str, Any]:
    return {"logprob": _finite(entry), "rank": entry.rank, "decoded_token": entry.decoded_token}


def _finite(entry: Logprob) -> float:
    return max(MIN_LOGPROB, entry.logprob)
