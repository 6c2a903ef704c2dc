"""How one request is sampled, and when it stops."""

import dataclasses
import enum
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from crosswind.checks import (
    HUGE,
    is_among,
    items,
    number,
    positive,
    real,
    rejecting_unknown_keywords,
    switch,
    text,
    truncation,
    whole_number,
    wrong,
)
from crosswind.errors import InputError
from crosswind.structured_outputs import GuidedDecodingParams, StructuredOutputsParams, read_structure

__all__ = ["BeamSearchParams", "GuidedDecodingParams", "RequestOutputKind", "SamplingParams", "StructuredOutputsParams"]

MAX_CHOICES = 16384
MIN_TEMPERATURE = 0.01
MAX_LENGTH_PENALTY = 32  # any length to this power is still a finite float

PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
MODEL_DEFAULTS = {name: name for name in ("temperature", "top_p", "top_k", "min_p", *PENALTIES)}
MODEL_DEFAULTS["max_new_tokens"] = "max_tokens"
"""The fields that a `generation_config.json` may set, by their names there."""


class RequestOutputKind(enum.Enum):
    """What each output of a streamed request holds."""

    CUMULATIVE = 0
    """Everything so far."""
    DELTA = 1
    """What is new since the last."""
    FINAL_ONLY = 2
    """Everything, once, at the end."""


@rejecting_unknown_keywords(extra_args=({},), flat_logprobs=(False,))
@dataclass
class SamplingParams:
    """vLLM's sampling parameters. They are checked when made, and again when used, in case they were changed."""

    n: int = 1
    """How many choices to draw."""
    _: dataclasses.KW_ONLY
    temperature: float = 1.0
    """0 is greedy, and then `top_p`, `top_k` and `min_p` have no effect."""
    top_p: float = 1.0
    top_k: int = 0
    """0 and -1 both keep every token."""
    min_p: float = 0.0
    seed: int | None = None
    """Choice `i` uses `seed + i`. -1 is the same as None."""
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] | None = None
    stop: str | list[str] | None = field(default_factory=list)
    stop_token_ids: list[int] | None = field(default_factory=list)
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    max_tokens: int | None = 16
    """None runs to the end of the context."""
    min_tokens: int = 0
    logprobs: int | None = None
    """How many of the likeliest tokens to report beside each one taken. -1 is the whole vocabulary."""
    prompt_logprobs: int | None = None
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None
    """Keep only so many of the prompt's last tokens. -1 keeps what fits."""
    detokenize: bool = True
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE

    structured_outputs: StructuredOutputsParams | None = None
    guided_decoding: StructuredOutputsParams | None = None
    """The older name of `structured_outputs`. Give one of the two."""
    allowed_token_ids: list[int] | None = None
    """No other token is drawn, not even the end of the sequence."""
    bad_words: list[str] | None = field(default_factory=list)
    """The token that would complete one of these is never drawn."""
    thinking_token_budget: int | None = None
    """After this many tokens of reasoning, `</think>` is forced. -1 is the same as None."""
    logits_processors: list[Any] | None = None
    """Each is called with `(output_ids, logits)` or `(prompt_ids, output_ids, logits)`, and returns the logits."""

    best_of: int | None = None
    """Draw so many, and keep the `n` with the highest summed logprob. In a beam search, its width."""
    use_beam_search: bool = False
    """Nothing is drawn at random then, so `temperature`, `top_p`, `top_k` and `min_p` have no effect."""
    length_penalty: float = 1.0
    """A beam's score is its summed logprob over its length to this power."""
    early_stopping: bool | str = False
    """Once `best_of` beams have ended: True stops, False stops when no running beam looks better, and "never" stops
    when none can become better."""
    early_terminating: Literal["high", "low"] | None = None
    """Sets `early_stopping`: "high" to True, and "low" to "never"."""

    def __post_init__(self) -> None:
        """Converts every value to a built-in type, and copies every list and dict."""
        self.n = whole_number("n", self.n, 1, MAX_CHOICES)
        self._check_sampling()
        self._check_stopping()
        self._check_reporting()
        self._check_constraints()
        self._check_beam_search()

    @classmethod
    def from_optional(cls, **fields: Any) -> "SamplingParams":
        """None stands for a field's default, except in `max_tokens`, where it has its own meaning."""
        return cls(**{name: value for name, value in fields.items() if value is not None or name == "max_tokens"})

    def clone(self) -> "SamplingParams":
        """A checked copy that shares nothing with this one. A misspelt attribute is refused here."""
        return type(self)(**vars(self))

    def _check_sampling(self) -> None:
        temperature = number("temperature", self.temperature, 0, 2)
        self.temperature = temperature and max(temperature, MIN_TEMPERATURE)
        self.top_p = positive("top_p", self.top_p, 1)
        self.top_k = whole_number("top_k", self.top_k, -1)
        self.min_p = number("min_p", self.min_p, 0, 1)
        if self.seed is not None:
            seed = whole_number("seed", self.seed, -(2**63), 2**64 - 1)
            self.seed = None if seed == -1 else seed
        self.presence_penalty = number("presence_penalty", self.presence_penalty, -2, 2)
        self.frequency_penalty = number("frequency_penalty", self.frequency_penalty, -2, 2)
        self.repetition_penalty = positive("repetition_penalty", self.repetition_penalty, HUGE)
        if self.logit_bias is not None:
            self.logit_bias = _logit_bias(self.logit_bias)

    def _check_stopping(self) -> None:
        self.stop = [text("stop", stop) for stop in items("stop", self.stop)]
        if "" in self.stop:
            raise InputError("stop must not hold an empty string.", "stop")
        # A tokenizer returns None for a token that it lacks, and scripts pass that on without checking.
        stop_ids = items("stop_token_ids", self.stop_token_ids)
        self.stop_token_ids = [whole_number("stop_token_ids", token, 0) for token in stop_ids if token is not None]
        self.ignore_eos = switch("ignore_eos", self.ignore_eos)
        self.min_tokens = whole_number("min_tokens", self.min_tokens, 0)
        if self.max_tokens is not None:
            self.max_tokens = whole_number("max_tokens", self.max_tokens, 1)
            if self.min_tokens > self.max_tokens:
                message = f"min_tokens ({self.min_tokens}) must be at most max_tokens ({self.max_tokens})."
                raise InputError(message, "min_tokens")
        self.truncate_prompt_tokens = truncation(self.truncate_prompt_tokens)

    def _check_reporting(self) -> None:
        for name in ("logprobs", "prompt_logprobs"):
            if (count := getattr(self, name)) is not None:
                setattr(self, name, 1 if count is True else whole_number(name, count, -1))
        for name in (
            "include_stop_str_in_output",
            "skip_special_tokens",
            "spaces_between_special_tokens",
            "detokenize",
        ):
            setattr(self, name, switch(name, getattr(self, name)))
        if self.stop and not self.detokenize:
            raise InputError("stop strings are found in the text, so they need detokenize=True.", "stop")
        if not isinstance(self.output_kind, RequestOutputKind):
            raise wrong("output_kind", "a RequestOutputKind", self.output_kind)

    def _check_constraints(self) -> None:
        for name in ("structured_outputs", "guided_decoding"):
            if (given := getattr(self, name)) is not None:
                setattr(self, name, read_structure(given, name))
        if self.structured_outputs and self.guided_decoding:
            raise InputError("Give either structured_outputs or guided_decoding, its older name.", "guided_decoding")
        if self.allowed_token_ids is not None:
            name = "allowed_token_ids"
            self.allowed_token_ids = [whole_number(name, token, 0) for token in items(name, self.allowed_token_ids)]
            if not self.allowed_token_ids:
                raise InputError("allowed_token_ids must hold at least one token. None allows them all.", name)
        self.bad_words = [text("bad_words", word) for word in items("bad_words", self.bad_words)]
        if not all(map(str.strip, self.bad_words)):
            raise InputError("bad_words must not hold an empty or blank string.", "bad_words")
        if self.thinking_token_budget is not None:
            budget = whole_number("thinking_token_budget", self.thinking_token_budget, -1)
            self.thinking_token_budget = None if budget == -1 else budget
        self.logits_processors = list(items("logits_processors", self.logits_processors)) or None
        for processor in self.logits_processors or ():
            if not callable(processor):
                raise wrong("logits_processors", "a list of functions", processor)

    def _check_beam_search(self) -> None:
        if self.best_of is not None:
            self.best_of = whole_number("best_of", self.best_of, 1, MAX_CHOICES)
            if self.best_of < self.n:
                raise InputError(f"best_of ({self.best_of}) must be at least n ({self.n}).", "best_of")
        self.use_beam_search = switch("use_beam_search", self.use_beam_search)
        if (self.best_of or self.n) > self.n and not (self.temperature or self.use_beam_search):
            raise InputError("best_of needs a temperature above 0, or use_beam_search=True.", "best_of")
        self.length_penalty = number("length_penalty", self.length_penalty, -MAX_LENGTH_PENALTY, MAX_LENGTH_PENALTY)
        self.early_stopping = _early_stopping(self.early_stopping, self.early_terminating)
        if not self.use_beam_search:
            for name, default in (("length_penalty", 1), ("early_terminating", None), ("early_stopping", False)):
                if getattr(self, name) != default:
                    raise InputError(f"{name} has no effect without use_beam_search=True.", name)
        self.early_terminating = None


@rejecting_unknown_keywords()
@dataclass
class BeamSearchParams:
    """For `LLM.beam_search`. The fields mean what they do in `SamplingParams`."""

    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0.0
    length_penalty: float = 1.0
    include_stop_str_in_output: bool = False
    early_stopping: bool | Literal["never"] = False
    early_terminating: Literal["high", "low"] | None = None

    def __post_init__(self) -> None:
        from_beam_params(self)


def from_beam_params(given: Any) -> SamplingParams:
    """The `SamplingParams` that a `BeamSearchParams` stands for. A beam always reports its tokens' logprobs."""
    if not isinstance(given, BeamSearchParams):
        raise wrong("params", "a BeamSearchParams", given)
    fields = dict(vars(given))
    width = whole_number("beam_width", fields.pop("beam_width"), 1, MAX_CHOICES)
    return SamplingParams(width, use_beam_search=True, logprobs=0, **fields)


def model_default(name: str, value: Any) -> Any:
    """An entry of a `generation_config.json`, checked as the field that it sets."""
    return getattr(SamplingParams(**{MODEL_DEFAULTS[name]: value}), MODEL_DEFAULTS[name])


def _early_stopping(given: Any, early_terminating: Any) -> bool | Literal["never"]:
    if isinstance(given, str) and given != "never":
        raise wrong("early_stopping", 'True, False or "never"', given)
    stopping: bool | Literal["never"] = "never" if isinstance(given, str) else switch("early_stopping", given)
    if early_terminating is None:
        return stopping
    if not is_among(early_terminating, ("high", "low")):
        raise wrong("early_terminating", '"high" or "low"', early_terminating)
    implied: bool | Literal["never"] = True if early_terminating == "high" else "never"
    if stopping not in (False, implied):
        message = f"early_terminating={early_terminating!r} contradicts early_stopping={stopping!r}. Give one of them."
        raise InputError(message, "early_terminating")
    return implied


def _logit_bias(given: Any) -> dict[int, float]:
    if not isinstance(given, Mapping):
        raise wrong("logit_bias", "a dict from token ids to numbers", given)
    biases = {}
    for key, bias in given.items():
        if isinstance(key, str):  # JSON keys are strings
            if not (key.isdecimal() and len(key) < 19):
                raise wrong("logit_bias", "keyed by token ids", key)
            key = int(key)
        if not real(bias) < math.inf:
            raise wrong("logit_bias", "a number for each token", bias)
        biases[whole_number("logit_bias", key, 0)] = float(min(max(real(bias), -HUGE), HUGE))
    return biases
