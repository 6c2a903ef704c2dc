"""The way in: prompts and their parameters become the engine's requests. The engine trusts what passes here."""

import itertools
import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from crosswind.backend.adapter import Adapter
from crosswind.checks import INT64_MAX, whole_number
from crosswind.config import EngineConfig
from crosswind.engine.messages import EngineInfo, NewRequest
from crosswind.errors import InputError, detached
from crosswind.lora.request import LoRARequest
from crosswind.pooling_params import PoolingParams
from crosswind.sampling_params import SamplingParams
from crosswind.text.prompts import Prompt, TokenIdValidator
from crosswind.text.rules import RuleMaker, Rules, model_defaults
from crosswind.text.tokenizer import Tokenizer
from crosswind.weights.adapters.catalogue import AdapterCatalogue

PROMPTS_AT_ONCE = 1024  # enough for the tokenizer's threads; its encodings take some 100 bytes a token
SEEDS = 2**63


@dataclass(slots=True)
class PreparedPrompt:
    """One prompt, checked and ready to run."""

    request_id: str
    """The name that its outputs carry: a serial number, unless the caller puts another here."""
    prompt: str | None
    prompt_token_ids: list[int]
    params: SamplingParams
    """A copy, which the jobs of one call may share."""
    requests: list[NewRequest]
    """One for each sequence that is drawn. A whole beam search is one."""
    eos_token_id: int | None
    """The stop token that is not given as a `stop_reason`."""
    arrival_time: float
    lora_request: LoRARequest | None = None
    dimensions: int | None = None
    """Where an embedding is cut."""
    normalised: bool = False
    """Whether it must have length 1."""


class InputProcessor:
    """Several threads may call it at once. `in_process` says that the engine can call the caller's functions."""

    def __init__(
        self, config: EngineConfig, info: EngineInfo, tokenizer: Tokenizer | None, in_process: bool = False
    ) -> None:
        self.model_defaults = model_defaults(info.generation_config, config.override_generation_config)
        self.adapters = AdapterCatalogue(info.adapter_targets, config)
        self._rule_maker = RuleMaker(config, info, tokenizer, in_process)
        self.eos_ids = self._rule_maker.eos_ids
        self.token_table = self._rule_maker.token_table
        self._config = config
        self._info = info
        self._tokenizer = tokenizer
        self._vocabulary = TokenIdValidator(info.vocab_size)
        self._closing_tokens = _closing_tokens(tokenizer) if tokenizer and info.pooling else 0
        self._seeds = random.Random(config.seed)
        self._job_ids = itertools.count()
        self._request_ids = itertools.count()

    def read(
        self,
        prompts: Sequence[Any],
        params: Sequence[SamplingParams | PoolingParams],
        priorities: Sequence[int] | None = None,
        lora_requests: Sequence[LoRARequest | None] | None = None,
    ) -> Iterator[PreparedPrompt | InputError]:
        """For each prompt its job, or why it is refused. An `InputError` in place of a prompt is passed along.

        It may have to wait for a grammar to be checked, or for an adapter to be read.
        """
        arrival_time = time.time()
        given: object = None
        rules: Rules | None = None
        adapters: dict[LoRARequest, Adapter] = {}
        for index, prompt in enumerate(self._encoded(prompts)):
            try:
                if isinstance(prompt, InputError):
                    raise detached(prompt)
                if rules is None or params[index] is not given:
                    rules, given = self._rule_maker.make(params[index]), params[index]
                priority = self._priority(priorities[index]) if priorities else 0
                lora_request = lora_requests[index] if lora_requests else None
                adapter = None if lora_request is None else self._adapter(lora_request, adapters)
                prepared = self._prepare_prompt(prompt, rules, priority, adapter, arrival_time)
                prepared.lora_request = lora_request
                outcome: PreparedPrompt | InputError = prepared
            except InputError as error:
                outcome = detached(error, index)
            yield outcome

    def close(self) -> None:
        """End the processes that check grammars."""
        self._rule_maker.close()

    def _encoded(self, prompts: Sequence[Any]) -> Iterator[Prompt | InputError]:
        lower_case = bool(self._info.pooling and self._info.pooling.lower_case)
        for start in range(0, len(prompts), PROMPTS_AT_ONCE):
            batch = [_read_prompt(given) for given in prompts[start : start + PROMPTS_AT_ONCE]]
            if self._tokenizer:
                texts = [prompt for prompt in batch if isinstance(prompt, Prompt) and prompt.token_ids is None]
                _encode(texts, self._tokenizer, lower_case)
            yield from batch

    def _priority(self, given: int) -> int:
        priority = whole_number("priority", given, -INT64_MAX)
        if priority and self._config.scheduling_policy != "priority":
            raise InputError("priority has no effect unless scheduling_policy is 'priority'.", "priority")
        return priority

    def _adapter(self, request: LoRARequest, found: dict[LoRARequest, Adapter]) -> Adapter:
        if not (isinstance(request, LoRARequest) and request in found):
            found[request] = self.adapters.find(request)
        return found[request]

    def _prepare_prompt(
        self, prompt: Prompt, rules: Rules, priority: int, adapter: Adapter | None, arrival_time: float
    ) -> PreparedPrompt:
        if prompt.token_ids is None:
            raise InputError("skip_tokenizer_init is set, so a prompt must be token ids and not text.", "prompt")
        params = rules.params
        token_ids = self._fit(prompt, rules)
        room = max(self._info.max_model_len - len(token_ids), 1)
        constraint = rules.constraint(token_ids) if rules.constraint else None
        seed = self._seeds.getrandbits(63) if params.seed is None else params.seed
        job_id, count = next(self._job_ids), 1 if rules.beams else params.best_of or params.n
        requests = [
            NewRequest(
                request_id=next(self._request_ids),
                prompt_token_ids=token_ids,
                params=rules.sibling_params if choice else rules.first_params,
                seed=(seed + choice) % SEEDS,
                max_tokens=min(params.max_tokens or room, room),
                stop_token_ids=rules.stop_token_ids,
                priority=priority,
                cache_salt=prompt.cache_salt,
                sibling_group=job_id if count > 1 else None,
                adapter=adapter,
                constraint=constraint,
                beams=rules.beams,
            )
            for choice in range(count)
        ]
        eos_token_id = self.eos_ids[0] if self.eos_ids and not params.ignore_eos else None
        prepared = PreparedPrompt(str(job_id), prompt.text, token_ids, params, requests, eos_token_id, arrival_time)
        if rules.pooling and self._info.pooling:
            prepared.dimensions, prepared.normalised = rules.pooling.dimensions, self._info.pooling.normalise
        return prepared

    def _fit(self, prompt: Prompt, rules: Rules) -> list[int]:
        """Generation goes on from a prompt's end, and needs room. An embedding needs none, and keeps the beginning."""
        token_ids, limit = self._vocabulary.check(prompt.token_ids, "prompt"), self._info.max_model_len
        longest = limit if rules.pooling else limit - 1
        if keep := (rules.pooling or rules.params).truncate_prompt_tokens:
            keep = longest if keep == -1 else keep
            if rules.pooling:
                is_dressed = prompt.text is not None and prompt.add_special_tokens
                closing = min(self._closing_tokens, keep) if is_dressed else 0
                del token_ids[keep - closing : len(token_ids) - closing]
            else:
                del token_ids[:-keep]
        if not token_ids:
            raise InputError("The prompt is empty. It needs at least one token.", "prompt")
        if len(token_ids) > longest:
            output = "" if rules.pooling else ", and the output needs at least 1"
            raise InputError(
                f"The prompt has {len(token_ids)} tokens, but max_model_len is {limit}{output}. "
                "Shorten it, set truncate_prompt_tokens, or raise max_model_len.",
                "prompt",
            )
        return token_ids


def _read_prompt(given: Any) -> Prompt | InputError:
    try:
        return given if isinstance(given, InputError) else Prompt.read(given)
    except InputError as error:
        return detached(error)


def _encode(prompts: list[Prompt], tokenizer: Tokenizer, lower_case: bool) -> None:
    for add_special_tokens in {prompt.add_special_tokens for prompt in prompts}:
        alike = [prompt for prompt in prompts if prompt.add_special_tokens == add_special_tokens]
        texts = [prompt.text or "" for prompt in alike]
        encoded = tokenizer.encode(list(map(str.lower, texts)) if lower_case else texts, add_special_tokens)
        for prompt, token_ids in zip(alike, encoded, strict=True):
            prompt.token_ids = token_ids


def _closing_tokens(tokenizer: Tokenizer) -> int:
    """How many the tokenizer puts after a text, such as BERT's [SEP]."""
    (plain,), (dressed,) = (tokenizer.encode(["a"], special) for special in (False, True))
    return dressed[::-1].index(plain[-1])
