"""Tokenises queries and documents, and joins them into a cross-encoder's prompts.

A text is cut as soon as it is tokenised, so the work for a pair is bounded by the context, however long its query is.
"""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from crosswind.engine.messages import EngineInfo
from crosswind.errors import InputError
from crosswind.text.cancellation import raise_if_cancelled
from crosswind.text.long_text import LONG_TEXT_LENGTH
from crosswind.text.prompts import Prompt, context_exceeded, in_batches
from crosswind.text.score_template import ScoreTemplate
from crosswind.text.tokenizer import Tokenizer


class EncodedText(NamedTuple):
    token_ids: list[int]
    """Without special tokens. Of a very long text, only enough to exceed the context."""
    text: str | None
    """None if `token_ids` may be only a part of it."""


class PairEncoder:
    def __init__(
        self, tokenizer: Tokenizer, info: EngineInfo, truncate: int | None, side: Literal["left", "right"] | None
    ) -> None:
        """`truncate` and `side` are `truncate_prompt_tokens` and `truncation_side`."""
        self._tokenizer = tokenizer
        self._lower_case = bool(info.pooling and info.pooling.lower_case)
        self._limit = info.max_model_len
        self._keep = info.max_model_len if truncate == -1 else truncate
        self._keeps_end = side == "left"

    def encode(self, texts: Iterable[str], max_tokens: int | None) -> Iterator[EncodedText]:
        for batch in in_batches((text.lower() if self._lower_case else text for text in texts), len):
            short = iter(self._tokenizer.encode([text for text in batch if len(text) <= LONG_TEXT_LENGTH], False))
            for text in batch:
                raise_if_cancelled()
                if len(text) <= LONG_TEXT_LENGTH:
                    encoded = EncodedText(next(short), text)
                else:
                    token_ids = self._tokenizer.encode_one_end(text, False, self._limit, self._keeps_end)
                    encoded = EncodedText(token_ids, None)
                yield self._cut(encoded, max_tokens)

    def alone(self, text: EncodedText) -> Prompt:
        """For an embedding model."""
        prefix, suffix = self._tokenizer.prefix_ids, self._tokenizer.suffix_ids
        kept = self._cut(text, self._room(len(prefix) + len(suffix), 1))
        return self._prompt(prefix + kept.token_ids + suffix, "The text has")

    def with_separators(self, query: EncodedText, document: EncodedText, layout: "PairLayout") -> Prompt:
        """As the tokenizer itself joins and truncates two texts."""
        query, document = self._cut_both(query, document, self._room(layout.num_tokens, 2))
        first = layout.prefix + query.token_ids
        prompt = self._prompt(first + layout.middle + document.token_ids + layout.suffix)
        if layout.second_type_offset is not None:
            prompt.second_type_start = len(first) + layout.second_type_offset
        return prompt

    def as_text(
        self, query: EncodedText, document: EncodedText, template: ScoreTemplate | None, add_special_tokens: bool
    ) -> Prompt:
        """Only the query and the document are cut, since the model answers after the template's last words."""
        room = self._keep
        while True:
            query, document = self._cut_both(query, document, room)
            texts = self._text(query), self._text(document)
            joined = template.render(*texts) if template else "".join(texts)
            (token_ids,) = self._tokenizer.encode([joined], add_special_tokens)
            if self._keep is None or len(token_ids) <= self._keep:
                return self._prompt(token_ids)
            # Tokens may merge where two texts meet, so only the whole prompt shows how many the rest takes.
            room = self._room(len(token_ids) - len(query.token_ids) - len(document.token_ids), 2)

    def check_template(self, template: ScoreTemplate) -> None:
        """A very long instruction must not be tokenised again for each pair."""
        if len(next(self.encode([template.render("", "")], None)).token_ids) > self._limit:
            raise InputError(
                f"The template and the instruction alone have more than {self._limit} tokens. "
                f"{context_exceeded(self._limit)} Shorten the instruction, or raise max_model_len.",
                "instruction",
            )

    def _room(self, taken: int, num_texts: int) -> int | None:
        """How many tokens truncation leaves for the texts."""
        if self._keep is not None and self._keep - taken < num_texts:
            raise InputError(
                f"truncate_prompt_tokens leaves {self._keep} tokens, but special tokens or the template take {taken}. "
                "Raise it, or max_model_len.",
                "truncate_prompt_tokens",
            )
        return None if self._keep is None else self._keep - taken

    def _prompt(self, token_ids: list[int], subject: str = "The query and the document together have") -> Prompt:
        if len(token_ids) > self._limit:
            raise InputError(
                f"{subject} at least {len(token_ids)} tokens. {context_exceeded(self._limit)} "
                "Set truncate_prompt_tokens to -1 to keep what fits, or raise max_model_len.",
                "prompt",
            )
        return Prompt(None, token_ids)

    def _cut_both(self, query: EncodedText, document: EncodedText, room: int | None) -> tuple[EncodedText, EncodedText]:
        """transformers' `longest_first`: the longer text is cut, and both only if the shorter needs over half."""
        if room is None:
            return self._cut(query, self._limit + 1), self._cut(document, self._limit + 1)
        query_length, document_length = len(query.token_ids), len(document.token_ids)
        shorter = min(query_length, document_length, room // 2)
        for_query = room - shorter if query_length > document_length else shorter
        return self._cut(query, for_query), self._cut(document, room - for_query)

    def _cut(self, text: EncodedText, count: int | None) -> EncodedText:
        if count is None or (excess := len(text.token_ids) - count) <= 0:
            return text
        return EncodedText(text.token_ids[excess:] if self._keeps_end else text.token_ids[:count], None)

    def _text(self, text: EncodedText) -> str:
        return self._tokenizer.decode(text.token_ids) if text.text is None else text.text


class PairLayout(NamedTuple):
    """The special tokens that a tokenizer puts around and between two texts."""

    prefix: list[int]
    middle: list[int]
    suffix: list[int]
    second_type_offset: int | None
    """How many tokens after the first text the second token type begins. None if there is only one type."""

    @classmethod
    def of(cls, tokenizer: Tokenizer, token_types: bool) -> "PairLayout":
        (word,), pair = tokenizer.encode(["a"], add_special_tokens=False), tokenizer.hf("a", "a")
        token_ids, types = pair["input_ids"], pair.get("token_type_ids", []) if token_types else []
        first_end = (first := token_ids.index(word[0])) + len(word)
        second = token_ids.index(word[0], first_end)
        offset = types.index(1) - first_end if 1 in types else None
        return cls(token_ids[:first], token_ids[first_end:second], token_ids[second + len(word) :], offset)

    @property
    def num_tokens(self) -> int:
        return len(self.prefix) + len(self.middle) + len(self.suffix)
