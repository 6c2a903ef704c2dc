"""Turns prompts and their parameters into the engine's requests. The engine does not check them again."""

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
from crosswind.text.params_processor import ParamsProcessor, ProcessedParams, model_defaults
from crosswind.text.prompts import Prompt, TokenIdValidator
from crosswind.text.tokenizer import Tokenizer
from crosswind.text.tools.reasoning import ReasoningState
from crosswind.weights.adapters.catalogue import AdapterCatalogue

ENCODE_BATCH_SIZE = 1024  # enough for the tokenizer's threads; its encodings take about 100 bytes per token
SEED_MODULUS = 2**63


@dataclass(slots=True)
class PreparedPrompt:
    """One prompt, checked and ready to run."""

    request_id: str
    """The id in its outputs: a serial number, unless the caller replaces it."""
    prompt: str | None
    prompt_token_ids: list[int]
    params: SamplingParams
    """A copy, which the prompts of one call may share."""
    requests: list[NewRequest]
    """One for each sequence to sample. A beam search is a single request."""
    eos_token_id: int | None
    """The stop token that is not reported as a `stop_reason`."""
    arrival_time: float
    lora_request: LoRARequest | None = None
    dimensions: int | None = None
    """How many leading values of an embedding to keep."""
    normalised: bool = False
    """Whether the embedding must have length 1."""
    reasoning: ReasoningState = ReasoningState.CLOSED
    """Unless it is closed, stop strings apply only after the reply's reasoning."""


class InputProcessor:
    """Thread-safe. `in_process` means that the engine runs in the caller's process, and can call its functions."""

    def __init__(
        self, config: EngineConfig, info: EngineInfo, tokenizer: Tokenizer | None, in_process: bool = False
    ) -> None:
        self.model_defaults = model_defaults(info.generation_config, config.override_generation_config)
        self.adapters = AdapterCatalogue(info.adapter_targets, config)
        self._params_processor = ParamsProcessor(config, info, tokenizer, in_process)
        self.eos_ids = self._params_processor.eos_ids
        self.token_table = self._params_processor.token_table
        self._config = config
        self._info = info
        self._tokenizer = tokenizer
        self._token_ids = TokenIdValidator(info.vocab_size)
        self._seeds = random.Random(config.seed)
        self._prompt_ids = itertools.count()
        self._request_ids = itertools.count()

    def read(
        self,
        prompts: Sequence[Any],
        params: Sequence[SamplingParams | PoolingParams],
        priorities: Sequence[int] | None = None,
        lora_requests: Sequence[LoRARequest | None] | None = None,
    ) -> Iterator[PreparedPrompt | InputError]:
        """Yields each prompt prepared, or its error. An `InputError` in place of a prompt is passed through.

        It may block while a grammar is checked, or an adapter is read.
        """
        arrival_time = time.time()
        given: object = None
        processed: ProcessedParams | None = None
        adapters: dict[LoRARequest, Adapter] = {}
        for index, prompt in enumerate(self._tokenize(prompts)):
            try:
                if isinstance(prompt, InputError):
                    raise detached(prompt)
                if processed is None or params[index] is not given:
                    processed, given = self._params_processor.process(params[index]), params[index]
                priority = self._priority(priorities[index]) if priorities else 0
                lora_request = lora_requests[index] if lora_requests else None
                adapter = None if lora_request is None else self._adapter(lora_request, adapters)
                prepared = self._prepare_prompt(prompt, processed, priority, adapter, arrival_time)
                prepared.lora_request = lora_request
                outcome: PreparedPrompt | InputError = prepared
            except InputError as error:
                outcome = detached(error, index)
            yield outcome

    def close(self) -> None:
        """End the processes that check grammars."""
        self._params_processor.close()

    def _tokenize(self, prompts: Sequence[Any]) -> Iterator[Prompt | InputError]:
        lower_case = bool(self._info.pooling and self._info.pooling.lower_case)
        for start in range(0, len(prompts), ENCODE_BATCH_SIZE):
            batch = [_parse_prompt(given) for given in prompts[start : start + ENCODE_BATCH_SIZE]]
            pending = [prompt for prompt in batch if isinstance(prompt, Prompt) and prompt.token_ids is None]
            for add_special_tokens in (False, True):
                group = [prompt for prompt in pending if prompt.add_special_tokens == add_special_tokens]
                if group and self._tokenizer:
                    texts = [(prompt.text or "").lower() if lower_case else prompt.text or "" for prompt in group]
                    for prompt, token_ids in zip(group, self._tokenizer.encode(texts, add_special_tokens), strict=True):
                        prompt.token_ids = token_ids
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
        self, prompt: Prompt, processed: ProcessedParams, priority: int, adapter: Adapter | None, arrival_time: float
    ) -> PreparedPrompt:
        if prompt.token_ids is None:
            raise InputError("skip_tokenizer_init is set, so a prompt must be token ids and not text.", "prompt")
        params = processed.params
        token_ids = self._truncate_and_check(prompt, processed)
        room = max(self._info.max_model_len - len(token_ids), 1)
        constraint = processed.constraint(token_ids) if processed.constraint else None
        seed = self._seeds.getrandbits(63) if params.seed is None else params.seed
        prompt_id, count = next(self._prompt_ids), 1 if processed.beams else params.best_of or params.n
        requests = [
            NewRequest(
                request_id=next(self._request_ids),
                prompt_token_ids=token_ids,
                params=processed.sibling_params if choice else processed.first_params,
                seed=(seed + choice) % SEED_MODULUS,
                max_tokens=min(params.max_tokens or room, room),
                stop_token_ids=processed.stop_token_ids,
                priority=priority,
                cache_salt=prompt.cache_salt,
                sibling_group=prompt_id if count > 1 else None,
                adapter=adapter,
                constraint=constraint,
                beams=processed.beams,
            )
            for choice in range(count)
        ]
        eos_token_id = self.eos_ids[0] if self.eos_ids and not params.ignore_eos else None
        prepared = PreparedPrompt(str(prompt_id), prompt.text, token_ids, params, requests, eos_token_id, arrival_time)
        if processed.pooling and self._info.pooling:
            prepared.dimensions, prepared.normalised = processed.pooling.dimensions, self._info.pooling.normalise
        return prepared

    def _truncate_and_check(self, prompt: Prompt, processed: ProcessedParams) -> list[int]:
        """For generation, keep the prompt's end and leave room for one token. For an embedding, keep its beginning."""
        token_ids, limit = self._token_ids.check(prompt.token_ids, "prompt"), self._info.max_model_len
        longest = limit if processed.pooling else limit - 1
        if keep := (processed.pooling or processed.params).truncate_prompt_tokens:
            keep = longest if keep == -1 else keep
            if processed.pooling:
                has_special_tokens = prompt.text is not None and prompt.add_special_tokens
                suffix = min(self._tokenizer.num_suffix_tokens, keep) if self._tokenizer and has_special_tokens else 0
                del token_ids[keep - suffix : len(token_ids) - suffix]
            else:
                del token_ids[:-keep]
        if not token_ids:
            raise InputError("The prompt is empty. It needs at least one token.", "prompt")
        if len(token_ids) > longest:
            output = "" if processed.pooling else ", and the output needs at least 1"
            raise InputError(
                f"The prompt has {len(token_ids)} tokens, but max_model_len is {limit}{output}. "
                "Shorten it, set truncate_prompt_tokens, or raise max_model_len.",
                "prompt",
            )
        return token_ids


def _parse_prompt(given: Any) -> Prompt | InputError:
    try:
        return given if isinstance(given, InputError) else Prompt.read(given)
    except InputError as error:
        return detached(error)
