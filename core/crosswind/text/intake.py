"""The way in: prompts and sampling parameters become the engine's requests. The engine trusts what passes here."""

import itertools
import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from crosswind.checks import INT64_MAX, whole_number
from crosswind.config import EngineConfig
from crosswind.engine.messages import EngineInfo, NewRequest
from crosswind.errors import InputError
from crosswind.log import logger
from crosswind.sampling_params import SamplingParams
from crosswind.text.prompts import Prompt, Vocabulary
from crosswind.text.tokenizer import Tokenizer

PROMPTS_AT_ONCE = 1024  # enough for the tokenizer's threads; its encodings take some 100 bytes a token
SEEDS = 2**63
MODEL_DEFAULTS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)


@dataclass(slots=True)
class Job:
    """One prompt, checked and ready to run."""

    request_id: str
    """The name that its outputs carry: a serial number, unless the caller puts another here."""
    prompt: str | None
    prompt_token_ids: list[int]
    params: SamplingParams
    """A copy, which the jobs of one call may share."""
    requests: list[NewRequest]
    """One for each choice."""
    eos_token_id: int | None
    """The stop token that is not given as a `stop_reason`."""
    arrival_time: float


class _Rules(NamedTuple):
    """What follows from one `SamplingParams`, worked out once for all the prompts that share it."""

    params: SamplingParams
    sibling_params: SamplingParams
    stop_token_ids: tuple[int, ...]


class Intake:
    """Several threads may call it at once."""

    def __init__(self, config: EngineConfig, info: EngineInfo, tokenizer: Tokenizer | None) -> None:
        self.model_defaults = _model_defaults(info.generation_config)
        """The fields of `SamplingParams` that the model's `generation_config.json` sets."""
        self._config = config
        self._info = info
        self._tokenizer = tokenizer
        self._vocabulary = Vocabulary(info.vocab_size)
        eos_ids = [tokenizer and tokenizer.eos_token_id, *info.generation_config["eos_token_id"]]
        self._eos_ids = [token for token in eos_ids if isinstance(token, int) and 0 <= token < info.vocab_size]
        self._seeds = random.Random(config.seed)
        self._job_ids = itertools.count()
        self._request_ids = itertools.count()

    def read(
        self,
        prompts: Sequence[Any],
        params: Sequence[SamplingParams],
        priorities: Sequence[int] | None = None,
    ) -> Iterator[Job | InputError]:
        """For each prompt its job, or why it is refused. An `InputError` in place of a prompt is passed along."""
        arrival_time = time.time()
        given: SamplingParams | None = None
        rules: _Rules | None = None
        for index, prompt in enumerate(self._encoded(prompts)):
            try:
                if isinstance(prompt, InputError):
                    raise prompt.copy()
                if rules is None or params[index] is not given:
                    rules, given = self._rules(params[index]), params[index]
                priority = self._priority(priorities[index]) if priorities else 0
                outcome: Job | InputError = self._job(prompt, rules, priority, arrival_time)
            except InputError as error:
                outcome = error.copy(index)
            yield outcome

    def _encoded(self, prompts: Sequence[Any]) -> Iterator[Prompt | InputError]:
        for start in range(0, len(prompts), PROMPTS_AT_ONCE):
            batch = [_read_prompt(given) for given in prompts[start : start + PROMPTS_AT_ONCE]]
            if self._tokenizer:
                _encode([p for p in batch if isinstance(p, Prompt) and p.token_ids is None], self._tokenizer)
            yield from batch

    def _rules(self, given: SamplingParams) -> _Rules:
        if not isinstance(given, SamplingParams):
            raise InputError(f"sampling_params must be a SamplingParams, not {given!r:.80}.", "sampling_params")
        params = sibling_params = given.clone()
        if params.stop and not self._tokenizer:
            raise InputError("stop strings need a tokenizer, but skip_tokenizer_init is set.", "stop")
        if params.logit_bias:
            self._vocabulary.check(list(params.logit_bias), "logit_bias")
        stop_ids = self._vocabulary.check(params.stop_token_ids, "stop_token_ids") if params.stop_token_ids else []
        params.logprobs = self._logprob_count("logprobs", params.logprobs)
        params.prompt_logprobs = self._logprob_count("prompt_logprobs", params.prompt_logprobs)
        if params.prompt_logprobs is not None:
            if not self._info.scores_prompts:
                message = f"The {self._info.device} backend cannot give prompt_logprobs as it is set up."
                raise InputError(message, "prompt_logprobs")
            sibling_params = params.clone()
            sibling_params.prompt_logprobs = None
        return _Rules(params, sibling_params, tuple({*stop_ids, *(() if params.ignore_eos else self._eos_ids)}))

    def _logprob_count(self, name: str, asked: int | None) -> int | None:
        if asked is None:
            return None
        count, limit = self._vocabulary.size if asked == -1 else asked, self._config.max_logprobs
        if count > limit:
            raise InputError(f"{name} asks for {count} tokens, but max_logprobs is {limit}.", name)
        return min(count, self._vocabulary.size)

    def _priority(self, given: int) -> int:
        priority = whole_number("priority", given, -INT64_MAX)
        if priority and self._config.scheduling_policy != "priority":
            raise InputError("priority has no effect unless scheduling_policy is 'priority'.", "priority")
        return priority

    def _job(self, prompt: Prompt, rules: _Rules, priority: int, arrival_time: float) -> Job:
        if prompt.token_ids is None:
            raise InputError("skip_tokenizer_init is set, so a prompt must be token ids and not text.", "prompt")
        params = rules.params
        token_ids = self._fit(self._vocabulary.check(prompt.token_ids, "prompt"), params.truncate_prompt_tokens)
        room = self._info.max_model_len - len(token_ids)
        seed = self._seeds.getrandbits(63) if params.seed is None else params.seed
        job_id = next(self._job_ids)
        requests = [
            NewRequest(
                request_id=next(self._request_ids),
                prompt_token_ids=token_ids,
                params=rules.sibling_params if choice else params,
                seed=(seed + choice) % SEEDS,
                max_tokens=min(params.max_tokens or room, room),
                stop_token_ids=rules.stop_token_ids,
                priority=priority,
                cache_salt=prompt.cache_salt,
                sibling_group=job_id if params.n > 1 else None,
            )
            for choice in range(params.n)
        ]
        eos_token_id = self._eos_ids[0] if self._eos_ids and not params.ignore_eos else None
        return Job(str(job_id), prompt.text, token_ids, params, requests, eos_token_id, arrival_time)

    def _fit(self, token_ids: list[int], truncate: int | None) -> list[int]:
        limit = self._info.max_model_len
        if truncate:
            del token_ids[: -(limit - 1 if truncate == -1 else truncate)]
        if not token_ids:
            raise InputError("The prompt is empty. It needs at least one token.", "prompt")
        if len(token_ids) >= limit:
            raise InputError(
                f"The prompt has {len(token_ids)} tokens, but max_model_len is {limit}, and the output needs at "
                "least 1. Shorten it, set truncate_prompt_tokens, or raise max_model_len.",
                "prompt",
            )
        return token_ids


def _read_prompt(given: Any) -> Prompt | InputError:
    try:
        return given if isinstance(given, InputError) else Prompt.read(given)
    except InputError as error:
        return error.copy()


def _encode(prompts: list[Prompt], tokenizer: Tokenizer) -> None:
    for add_special_tokens in {prompt.add_special_tokens for prompt in prompts}:
        alike = [prompt for prompt in prompts if prompt.add_special_tokens == add_special_tokens]
        encoded = tokenizer.encode([prompt.text or "" for prompt in alike], add_special_tokens)
        for prompt, token_ids in zip(alike, encoded, strict=True):
            prompt.token_ids = token_ids


def _model_defaults(generation_config: dict[str, Any]) -> dict[str, Any]:
    offered = {name: generation_config.get(name) for name in MODEL_DEFAULTS}
    offered["max_tokens"] = generation_config.get("max_new_tokens")
    defaults = {}
    for name, value in offered.items():
        if value is not None:
            try:
                defaults[name] = getattr(SamplingParams(**{name: value}), name)
            except InputError as error:
                logger.warning("A value in the model's generation_config.json is passed over: %s", error)
    if defaults:
        listed = ", ".join(f"{name}={value}" for name, value in defaults.items())
        logger.info("Sampling defaults from the model's generation_config.json: %s.", listed)
    return defaults


def refuse_adapter(lora_request: object) -> None:
    if lora_request is not None:
        raise InputError("Crosswind does not support LoRA adapters. Leave lora_request out.", "lora_request")
