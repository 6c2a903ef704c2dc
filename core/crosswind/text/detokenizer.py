"""Incremental detokenization."""

from codecs import utf_8_decode
from collections.abc import Sequence

from crosswind.sampling_params import SamplingParams
from crosswind.text.tokenizer import Tokenizer

LONGEST_CHARACTER = 4  # bytes of UTF-8


class Detokenizer:
    """Joins the tokens' bytes, and holds back those of an incomplete character.

    No token is looked at twice, so the time is linear, and the text is the same however the tokens are grouped.
    """

    def __init__(self, tokenizer: Tokenizer, params: SamplingParams, prompt_token_ids: Sequence[int]) -> None:
        self._bytes = tokenizer.visible_bytes if params.skip_special_tokens else tokenizer.token_bytes
        unspaced = not (params.skip_special_tokens or params.spaces_between_special_tokens)
        self._unspaced = tokenizer.added_tokens if unspaced else None
        self._previous = prompt_token_ids[-1]
        self._drop_space = tokenizer.drops_first_space and not any(map(self._bytes.__getitem__, prompt_token_ids))
        self._partial = b""
        # A prompt of token ids may end within a character, which the output completes. A grammar does not.
        if not params.structured_outputs:
            self._decode(b"".join(map(self._bytes.__getitem__, prompt_token_ids[1 - LONGEST_CHARACTER :])), False)

    def feed(self, token_ids: Sequence[int], last: bool = False) -> str:
        """The text that these tokens complete. After the `last`, a character that was cut off becomes U+FFFD."""
        piece = self._unspaced_piece if self._unspaced else self._bytes.__getitem__
        text = self._decode(b"".join(map(piece, token_ids)), last)
        if self._drop_space and text:
            self._drop_space = False
            return text.removeprefix(" ")
        return text

    def _decode(self, data: bytes, last: bool) -> str:
        data = self._partial + data
        text, used = utf_8_decode(data, "replace", last)
        self._partial = data[used:]
        return text

    def _unspaced_piece(self, token_id: int) -> bytes:
        """Some tokenizers put a space between two added tokens. This leaves it out."""
        added, previous, self._previous = self._unspaced or {}, self._previous, token_id
        return added[token_id] if token_id in added and previous in added else self._bytes[token_id]
