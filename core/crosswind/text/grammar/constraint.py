"""Turns a request's parameters into a `Constraint`: plain data that tells the engine which tokens are allowed."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

from crosswind.backend import ReasoningParser
from crosswind.errors import InputError
from crosswind.sampling_params import SamplingParams
from crosswind.text.grammar.checker import CheckedGrammar, GrammarChecker
from crosswind.text.grammar.thinking_budget import ReasoningTags, ThinkingBudget
from crosswind.text.grammar.token_table import token_table
from crosswind.text.prompts import TokenIdValidator
from crosswind.text.tokenizer import Tokenizer

CONSTRAINT_FIELDS = ("structured_outputs", "guided_decoding", "allowed_token_ids", "bad_words", "thinking_token_budget")
MAX_BAD_WORDS = 10_000
MAX_BAD_WORD_LENGTH = 200
TRAILING_SPACE_TOKENS = 4  # how many may follow the marker that opens the reasoning at the end of a prompt


class Constraint(NamedTuple):
    source: CheckedGrammar | None
    allowed_token_ids: list[int] | None
    bad_words: list[list[int]]
    """Each word's token ids."""
    thinking_budget: ThinkingBudget | None = None

    @property
    def needs_token_table(self) -> bool:
        return bool(self.source or self.thinking_budget)


class ConstraintBuilder:
    """Thread-safe."""

    def __init__(self, tokenizer: Tokenizer | None, vocabulary: TokenIdValidator, eos_ids: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._eos_ids = eos_ids
        self._table: list[bytes] = []
        self._table_lock = threading.Lock()
        self._tags = functools.lru_cache(8)(lambda parser: ReasoningTags.find(parser, self.token_table()))
        special = {tokenizer.token_text(i).strip(): i for i in sorted(tokenizer.special_ids)} if tokenizer else {}
        self._checker = GrammarChecker(vocabulary.size, {name: i for name, i in special.items() if i < vocabulary.size})

    def build(self, params: SamplingParams) -> Callable[[list[int], ReasoningParser], Constraint] | None:
        """A function from a prompt and its reasoning tags to its constraint, or None if nothing is constrained."""
        structured, allowed = params.structured_outputs, params.allowed_token_ids
        max_thinking = params.thinking_token_budget
        if not (structured or allowed or params.bad_words or max_thinking is not None):
            return None
        if structured and not self._eos_ids:
            raise InputError("Structured output needs an EOS token, and this model names none.", "structured_outputs")
        if allowed:  # at its end a grammar allows only EOS, so that must stay allowed
            allowed = [*self._vocabulary.check(allowed, "allowed_token_ids"), *(self._eos_ids if structured else ())]
        bad_words = self._encode_bad_words(params.bad_words) if params.bad_words else []

        markers = structured.reasoning if structured else None

        @functools.cache
        def constraint(is_reasoning: bool, tags: ReasoningParser) -> Constraint:
            source = None
            if structured:
                source = self._checker.check(structured, is_reasoning)
                self.token_table()  # build it on this thread, so that neither an event loop nor the engine waits for it
            budget = None if max_thinking is None else ThinkingBudget(max_thinking, self._tags(tags), is_reasoning)
            return Constraint(source, allowed, bad_words, budget)

        def for_prompt(prompt: list[int], tags: ReasoningParser) -> Constraint:
            if markers and not (markers[0] == tags.opening and markers[1].startswith(tags.closing)):
                tags = ReasoningParser("", *markers)  # the request has its own
            may_reason = max_thinking is not None or bool(markers)
            return constraint(may_reason and self._ends_with(prompt, tags.opening.encode()), tags)

        return for_prompt

    def token_table(self) -> list[bytes]:
        """The bytes of every token. It is built on first use, because that is slow and most programs never need it."""
        with self._table_lock:
            if self._tokenizer and not self._table:
                self._table = token_table(self._tokenizer)
        return self._table

    def close(self) -> None:
        self._checker.close()

    def _encode_bad_words(self, words: list[str]) -> list[list[int]]:
        """Each word is encoded with and without a leading space, since the tokens differ."""
        assert self._tokenizer
        if len(words) > MAX_BAD_WORDS or max(map(len, words)) > MAX_BAD_WORD_LENGTH:
            message = f"bad_words may hold at most {MAX_BAD_WORDS:,} words of {MAX_BAD_WORD_LENGTH} characters each."
            raise InputError(message, "bad_words")
        encoded = self._tokenizer.encode([space + word.lstrip() for word in words for space in ("", " ")], False)
        return [tokens for tokens in encoded if tokens and max(tokens) < self._vocabulary.size]

    def _ends_with(self, prompt: list[int], marker: bytes) -> bool:
        assert self._tokenizer
        tail = prompt[-len(marker) - TRAILING_SPACE_TOKENS :]
        return b"".join(map(self._tokenizer.token_bytes.__getitem__, tail)).rstrip().endswith(marker)
