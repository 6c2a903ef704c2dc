"""How one request is sampled, and when it stops."""

import dataclasses
import difflib
import enum
import functools
import math
import numbers
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from crosswind.errors import InputError

MAX_CHOICES = 16384
MIN_TEMPERATURE = 0.01
INT64_MAX = 2**63 - 1
# The sampler works in float32. Values past these change no draw, but would round to zero or overflow there.
TINY, HUGE = 1e-20, 1e20

UNSUPPORTED_FIELDS: Mapping[str, tuple[Any, ...]] = {
    "allowed_token_ids": (),
    "bad_words": ([],),
    "best_of": (),  # or the same as n
    "early_stopping": (False,),
    "extra_args": ({},),
    "flat_logprobs": (False,),
    "guided_decoding": (),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "structured_outputs": (),
    "use_beam_search": (False,),
}
"""vLLM's fields for features that Crosswind lacks, each with the values besides None that ask for nothing."""

Class = TypeVar("Class", bound=type[Any])


class RequestOutputKind(enum.Enum):
    """What each output of a streamed request holds."""

    CUMULATIVE = 0
    """Everything so far."""
    DELTA = 1
    """What is new since the last."""
    FINAL_ONLY = 2
    """Everything, once, at the end."""


def _screening_keywords(cls: Class) -> Class:
    """Lets a dataclass pass over the `UNSUPPORTED_FIELDS` that ask for nothing, and refuse other strangers by name."""
    fill, known = cls.__init__, {declared.name for declared in dataclasses.fields(cls)}

    @functools.wraps(fill)
    def screen_and_fill(self: Any, *arguments: Any, **given: Any) -> None:
        for name in sorted(given.keys() - known):
            value = given.pop(name)
            if name not in UNSUPPORTED_FIELDS:
                guesses = difflib.get_close_matches(name, known, n=1)
                hint = f" Did you mean {guesses[0]!r}?" if guesses else ""
                raise InputError(f"SamplingParams has no field {name!r}.{hint}", name)
            idle = (arguments or (given.get("n", 1),)) if name == "best_of" else UNSUPPORTED_FIELDS[name]
            if value is not None and value not in idle:
                raise InputError(f"Crosswind does not support {name}={value!r:.80}. Leave it out.", name)
        fill(self, *arguments, **given)

    cls.__init__ = screen_and_fill
    return cls


@_screening_keywords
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

    def __post_init__(self) -> None:
        """Leaves built-in values only, and no list or dict that the caller also holds."""
        self.n = whole_number("n", self.n, 1, MAX_CHOICES)
        self._check_draw()
        self._check_ending()
        self._check_reporting()

    @classmethod
    def from_optional(cls, **fields: Any) -> "SamplingParams":
        """None stands for a field's default, except in `max_tokens`, where it has its own meaning."""
        return cls(**{name: value for name, value in fields.items() if value is not None or name == "max_tokens"})

    def clone(self) -> "SamplingParams":
        """A checked copy that shares nothing with this one. An attribute set under a wrong name is refused here."""
        return type(self)(**vars(self))

    def _check_draw(self) -> None:
        temperature = _number("temperature", self.temperature, 0, 2)
        self.temperature = temperature and max(temperature, MIN_TEMPERATURE)
        self.top_p = _positive("top_p", self.top_p, 1)
        self.top_k = whole_number("top_k", self.top_k, -1)
        self.min_p = _number("min_p", self.min_p, 0, 1)
        if self.seed is not None:
            seed = whole_number("seed", self.seed, -(2**63), 2**64 - 1)
            self.seed = None if seed == -1 else seed
        self.presence_penalty = _number("presence_penalty", self.presence_penalty, -2, 2)
        self.frequency_penalty = _number("frequency_penalty", self.frequency_penalty, -2, 2)
        self.repetition_penalty = _positive("repetition_penalty", self.repetition_penalty, HUGE)
        if self.logit_bias is not None:
            self.logit_bias = _logit_bias(self.logit_bias)

    def _check_ending(self) -> None:
        self.stop = [text("stop", stop) for stop in _items("stop", self.stop)]
        if "" in self.stop:
            raise InputError("stop must not hold an empty string.", "stop")
        # None is what a tokenizer gives for a token that it lacks, and scripts pass that on unseen.
        stop_ids = _items("stop_token_ids", self.stop_token_ids)
        self.stop_token_ids = [whole_number("stop_token_ids", token, 0) for token in stop_ids if token is not None]
        self.ignore_eos = _switch("ignore_eos", self.ignore_eos)
        self.min_tokens = whole_number("min_tokens", self.min_tokens, 0)
        if self.max_tokens is not None:
            self.max_tokens = whole_number("max_tokens", self.max_tokens, 1)
            if self.min_tokens > self.max_tokens:
                message = f"min_tokens ({self.min_tokens}) must be at most max_tokens ({self.max_tokens})."
                raise InputError(message, "min_tokens")
        if self.truncate_prompt_tokens is not None:
            self.truncate_prompt_tokens = whole_number("truncate_prompt_tokens", self.truncate_prompt_tokens, -1)
            if not self.truncate_prompt_tokens:
                raise InputError("truncate_prompt_tokens must be at least 1, or -1.", "truncate_prompt_tokens")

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
            setattr(self, name, _switch(name, getattr(self, name)))
        if self.stop and not self.detokenize:
            raise InputError("stop strings are found in the text, so they need detokenize=True.", "stop")
        if not isinstance(self.output_kind, RequestOutputKind):
            raise _wrong("output_kind", "a RequestOutputKind", self.output_kind)


def whole_number(name: str, value: Any, low: int, high: int = INT64_MAX) -> int:
    if type(value) is not int:
        if _real(value) % 1 != 0:
            raise _wrong(name, "a whole number", value)
        value = int(value)
    if not low <= value <= high:
        raise _wrong(name, f"at least {low}" if value < low else f"at most {high}", value)
    return value


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise _wrong(name, "a string", value)
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            message = f"{name} is not valid Unicode: character {error.start} is half of a surrogate pair."
            raise InputError(message, name) from None
    return str.__str__(value)  # a subclass, such as numpy's, becomes a plain string


def _number(name: str, value: Any, low: float, high: float) -> float:
    if not low <= _real(value) <= high:
        raise _wrong(name, f"a number from {low} to {high}", value)
    return float(value)


def _positive(name: str, value: Any, high: float) -> float:
    if not 0 < _real(value) <= high:
        raise _wrong(name, f"a number above 0 and at most {high}", value)
    return max(float(value), TINY)


def _switch(name: str, value: Any) -> bool:
    if getattr(value, "ndim", 0) or value not in (True, False):
        raise _wrong(name, "True or False", value)
    return bool(value)


def _items(name: str, value: Any) -> Iterable[Any]:
    """One item may stand for a list of one."""
    if type(value) is list:
        return value
    if value is None:
        return ()
    if isinstance(value, Mapping | bytes):
        raise _wrong(name, "a list", value)
    return value if isinstance(value, Iterable) and not isinstance(value, str) else (value,)


def _logit_bias(given: Any) -> dict[int, float]:
    if not isinstance(given, Mapping):
        raise _wrong("logit_bias", "a dict from token ids to numbers", given)
    biases = {}
    for key, bias in given.items():
        if isinstance(key, str):  # as JSON has it
            if not (key.isdecimal() and len(key) < 19):
                raise _wrong("logit_bias", "keyed by token ids", key)
            key = int(key)
        if not _real(bias) < math.inf:
            raise _wrong("logit_bias", "a number for each token", bias)
        biases[whole_number("logit_bias", key, 0)] = float(min(max(_real(bias), -HUGE), HUGE))
    return biases


def _real(value: Any) -> float:
    """A built-in number. What is no number becomes NaN, which fails every comparison."""
    if type(value) in (float, int):
        return value
    return float(value) if isinstance(value, numbers.Real) and not isinstance(value, bool) else math.nan


def _wrong(name: str, wanted: str, value: Any) -> InputError:
    shown = "a number so large" if isinstance(value, int) and value.bit_length() > 256 else f"{value!r:.80}"
    return InputError(f"{name} must be {wanted}, not {shown}.", name)
