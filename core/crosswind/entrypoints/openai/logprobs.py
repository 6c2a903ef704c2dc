"""Logprobs in the three forms that the API has for them."""

from collections.abc import Iterable, Sequence
from typing import Any

from crosswind.outputs import Logprob, Logprobs
from crosswind.text.tokenizer import Tokenizer

FLOOR = -9999.0  # JSON has no infinity
CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


class LogprobWriter:
    """In every position, the first entry is the token that was taken."""

    def __init__(self, tokenizer: Tokenizer | None, ids_as_names: bool) -> None:
        self._tokenizer = tokenizer
        self._ids_as_names = ids_as_names

    def for_completion(
        self, token_ids: Sequence[int], positions: Sequence[Logprobs | None], offsets: list[int]
    ) -> dict[str, Any]:
        pairs = zip(token_ids, positions, strict=True)
        return {
            "tokens": [self._name(token_id) for token_id in token_ids],
            "token_logprobs": [position and _value(position[token_id]) for token_id, position in pairs],
            "top_logprobs": [position and self._by_name(position) for position in positions],
            "text_offset": offsets,
        }

    def for_chat(self, positions: Sequence[Logprobs], count: int | None) -> dict[str, Any]:
        content = []
        for position in positions:
            taken, *others = entries = list(position.items())
            top = sorted(others if len(others) == count else entries, key=lambda entry: entry[1].rank or 0)
            content.append(self._entry(*taken) | {"top_logprobs": [self._entry(*entry) for entry in top]})
        return {"content": content}

    def for_prompt(self, positions: Sequence[Logprobs | None]) -> list[dict[int, Any] | None]:
        return [
            position
            and {
                token_id: {"logprob": _value(entry), "rank": entry.rank, "decoded_token": entry.decoded_token}
                for token_id, entry in position.items()
            }
            for position in positions
        ]

    def _by_name(self, position: Logprobs) -> dict[str, float]:
        named: dict[str, float] = {}
        for token_id, entry in position.items():
            named.setdefault(self._name(token_id), _value(entry))  # two ids may have one text
        return named

    def _entry(self, token_id: int, entry: Logprob) -> dict[str, Any]:
        data = list(self._tokenizer.token_bytes[token_id]) if self._tokenizer else None
        return {"token": self._name(token_id), "logprob": _value(entry), "bytes": data}

    def _name(self, token_id: int) -> str:
        if self._ids_as_names or self._tokenizer is None:
            return f"token_id:{token_id}"
        return self._tokenizer.token_text(token_id)


def text_offsets(pieces: Iterable[bytes], start: int) -> tuple[list[int], int]:
    """The character in which each piece of UTF-8 begins, and where the text then ends."""
    offsets = []
    for piece in pieces:
        offsets.append(start - 1 if start and piece and piece[0] in CONTINUATION_BYTES else start)
        start += len(piece.translate(None, CONTINUATION_BYTES))
    return offsets, start


def prompt_pieces(tokenizer: Tokenizer, token_ids: Sequence[int], text: str) -> list[bytes]:
    """Each token's part of the text, which lacks what the tokenizer added: a BOS, or SentencePiece's first space."""
    data, position, pieces = text.encode(), 0, []
    for token_id in token_ids:
        piece = tokenizer.token_bytes[token_id]
        if not data.startswith(piece, position):
            piece = b"" if token_id in tokenizer.special_ids else piece.removeprefix(b" ")
        pieces.append(piece)
        position += len(piece)
    return pieces


def _value(entry: Logprob) -> float:
    return entry.logprob if entry.logprob > FLOOR else FLOOR
