"""Checks a request's parameters against the model and the backend, and derives what the engine needs from them."""

import copy
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from crosswind.backend import Feature, ReasoningParser
from crosswind.checks import HUGE
from crosswind.config import EngineConfig
from crosswind.engine.messages import BeamSearchConfig, EngineInfo
from crosswind.errors import InputError
from crosswind.log import logger
from crosswind.pooling_params import PoolingParams
from crosswind.sampling_params import MODEL_DEFAULTS, SamplingParams, model_default
from crosswind.text.grammar.constraint import CONSTRAINT_FIELDS, Constraint, ConstraintBuilder
from crosswind.text.pooled import check_pooling_params
from crosswind.text.prompts import TokenIdValidator
from crosswind.text.tokenizer import Tokenizer

MAX_BEAMS = 1024
MAX_COSTLY_BEAMS = 256  # in AsyncLLM, with stop strings or penalties: they check every candidate, while others wait
NOT_WITH_BEAMS = (*CONSTRAINT_FIELDS, "logit_bias", "logits_processors")
NEED_A_TOKENIZER = ("stop", "bad_words", "structured_outputs", "guided_decoding", "thinking_token_budget")
FEATURES = dict.fromkeys(CONSTRAINT_FIELDS, Feature.GUIDANCE) | {"logits_processors": Feature.LOGITS_PROCESSORS}


@dataclass(slots=True)
class ProcessedParams:
    """Computed once for all the prompts that share their parameters."""

    params: SamplingParams
    """A checked copy of what the caller gave, with `guided_decoding` under its newer name."""
    first_params: SamplingParams
    """The part of `params` that the engine needs, for a prompt's first choice."""
    sibling_params: SamplingParams
    stop_token_ids: tuple[int, ...] = ()
    constraint: Callable[[list[int], ReasoningParser], Constraint] | None = None
    """Takes a prompt's token ids, and the tags in which its reply may reason."""
    beams: BeamSearchConfig | None = None
    pooling: PoolingParams | None = None


class ParamsProcessor:
    """Several threads may call it at once. `in_process` says that the engine can call the caller's functions."""

    def __init__(self, config: EngineConfig, info: EngineInfo, tokenizer: Tokenizer | None, in_process: bool) -> None:
        self._config = config
        self._info = info
        self._in_process = in_process
        self._validator = TokenIdValidator(info.vocab_size)
        self._has_tokenizer = tokenizer is not None
        eos_ids = dict.fromkeys(
            [*(tokenizer.eos_token_ids if tokenizer else ()), *info.generation_config["eos_token_id"]]
        )
        self.eos_ids = [token for token in eos_ids if isinstance(token, int) and 0 <= token < info.vocab_size]
        self._constraints = ConstraintBuilder(tokenizer, self._validator, self.eos_ids)
        self.token_table = self._constraints.token_table
        self._suppressed = dict.fromkeys(_suppressed_tokens(info.generation_config, self._validator), -HUGE)

    def process(self, given: Any) -> ProcessedParams:
        if isinstance(given, PoolingParams):
            return self._for_embedding(given.clone())
        if not isinstance(given, SamplingParams):
            raise InputError(f"sampling_params must be a SamplingParams, not {given!r:.80}.", "sampling_params")
        if self._info.classifier:
            raise InputError("This model is a classifier, and cannot generate. Ask it to classify or score.", "model")
        if self._info.pooling:
            remedy = "Ask it for embeddings or, if it is a language model, start it with runner='generate'"
            raise InputError(f"This model is set up to embed, and cannot generate. {remedy}.", "model")
        return self._for_generation(given.clone())

    def close(self) -> None:
        self._constraints.close()

    def _for_embedding(self, pooling: PoolingParams) -> ProcessedParams:
        check_pooling_params(pooling, self._info)
        params = SamplingParams(temperature=0, max_tokens=1, detokenize=False)
        return ProcessedParams(params, params, params, pooling=pooling)

    def _for_generation(self, params: SamplingParams) -> ProcessedParams:
        self._check_support(params)
        if params.logit_bias:
            self._validator.check(list(params.logit_bias), "logit_bias")
        stop_ids = self._validator.check(params.stop_token_ids, "stop_token_ids") if params.stop_token_ids else []
        stops = tuple({*stop_ids, *(() if params.ignore_eos else self.eos_ids)})
        params.logprobs = self._logprob_count("logprobs", params.logprobs)
        params.prompt_logprobs = self._logprob_count("prompt_logprobs", params.prompt_logprobs)
        beams = self._beams(params, len(stops) + len(self._suppressed)) if params.use_beam_search else None
        params.structured_outputs, params.guided_decoding = params.structured_outputs or params.guided_decoding, None
        constraint = self._constraints.build(params)

        first = sibling = params
        if constraint or params.logits_processors:
            first = sibling = copy.copy(params)
            vars(first).update(dict.fromkeys(CONSTRAINT_FIELDS))  # they may be large, and every rank would be sent them
            first.logits_processors = list(map(_with_three_arguments, params.logits_processors or ())) or None
        if self._suppressed:
            first = sibling = copy.copy(first)
            first.logit_bias = self._suppressed | (params.logit_bias or {})
        if params.prompt_logprobs is not None:
            sibling = copy.copy(first)
            sibling.prompt_logprobs = None
        return ProcessedParams(params, first, sibling, stops, constraint, beams)

    def _check_support(self, params: SamplingParams) -> None:
        device = self._info.device
        for name in NEED_A_TOKENIZER:
            if not self._has_tokenizer and _is_set(params, name):
                raise InputError(f"{name} needs a tokenizer, but skip_tokenizer_init is set.", name)
        for name, feature in FEATURES.items():
            if _is_set(params, name) and feature not in self._info.features:
                raise InputError(f"The {device} backend does not support {name}.", name)
        if params.logits_processors and not self._in_process:
            message = "logits_processors need the engine in the caller's process. Use LLM, not AsyncLLM or the server."
            raise InputError(message, "logits_processors")
        if params.prompt_logprobs is not None and not self._info.scores_prompts:
            raise InputError(f"The {device} backend cannot give prompt_logprobs as it is set up.", "prompt_logprobs")

    def _logprob_count(self, name: str, asked: int | None) -> int | None:
        if asked is None:
            return None
        count, limit = self._validator.size if asked == -1 else asked, self._config.max_logprobs
        if count > limit:
            raise InputError(f"{name} asks for {count} tokens, but max_logprobs is {limit}.", name)
        return min(count, self._validator.size)

    def _beams(self, params: SamplingParams, num_excluded_tokens: int) -> BeamSearchConfig:
        for name in NOT_WITH_BEAMS:
            if _is_set(params, name):
                raise InputError(f"Beam search cannot be combined with {name}. Leave one of them out.", name)
        width = params.best_of or params.n
        if width > (limit := min(MAX_BEAMS, self._validator.size - num_excluded_tokens)):
            raise InputError(f"A beam search may be at most {limit} wide, not {width}.", "best_of")
        has_penalties = (params.repetition_penalty, params.presence_penalty, params.frequency_penalty) != (1, 0, 0)
        if (params.stop or has_penalties) and not self._in_process and width > MAX_COSTLY_BEAMS:
            raise InputError(
                f"With stop strings or penalties, a beam search may be at most "
                f"{MAX_COSTLY_BEAMS} wide, not {width}. Narrow it, use stop_token_ids and "
                "repetition_penalty=1 instead, or run it in LLM.",
                "best_of",
            )
        stopping: bool | Literal["never"] = "never" if isinstance(params.early_stopping, str) else params.early_stopping
        return BeamSearchConfig(width, params.length_penalty, stopping, self.token_table() if params.stop else ())


def _is_set(params: SamplingParams, name: str) -> bool:
    """A `thinking_token_budget` of 0 is set."""
    return getattr(params, name) not in (None, [], {})


def _with_three_arguments(processor: Callable[..., Any]) -> Callable[..., Any]:
    """The engine calls every processor with `(prompt_ids, output_ids, logits)`."""
    try:
        signature = inspect.signature(processor)
    except ValueError:  # a native function may have no signature
        return partial(_call_without_prompt, processor)
    if _accepts_arguments(signature, 2):
        return partial(_call_without_prompt, processor)
    if _accepts_arguments(signature, 3):
        return processor
    message = f"logits_processors must take (output_ids, logits) or (prompt_ids, output_ids, logits), not {signature}."
    raise InputError(message, "logits_processors")


def _accepts_arguments(signature: inspect.Signature, count: int) -> bool:
    try:
        signature.bind(*range(count))
    except TypeError:
        return False
    return True


def _call_without_prompt(processor: Callable[..., Any], prompt_ids: Any, output_ids: Any, logits: Any) -> Any:
    return processor(output_ids, logits)


def _suppressed_tokens(generation_config: Mapping[str, Any], validator: TokenIdValidator) -> list[int]:
    """Tokens that the model must not generate. Gemma 4 12B would otherwise put audio markers into its text."""
    try:
        return validator.check(generation_config.get("suppress_tokens") or [], "suppress_tokens")
    except InputError as error:
        logger.warning("A value in the model's generation_config.json is ignored: %s", error)
        return []


def model_defaults(generation_config: Mapping[str, Any], overrides: Mapping[str, Any] | None) -> dict[str, Any]:
    """The fields of `SamplingParams` that the model's `generation_config.json` sets, after the overrides."""
    given, defaults = {**generation_config, **(overrides or {})}, {}
    for name, field in MODEL_DEFAULTS.items():
        if given.get(name) is not None:
            try:
                defaults[field] = model_default(name, given[name])
            except InputError as error:
                logger.warning("A value in the model's generation_config.json is ignored: %s", error)
    if defaults:
        listed = ", ".join(f"{name}={value}" for name, value in defaults.items())
        overridden = " and override_generation_config" if overrides else ""
        logger.info("Sampling defaults from the model's generation_config.json%s: %s.", overridden, listed)
    return defaults
