"""Turns prompts and their parameters into the engine's requests. The engine does not check them again."""

import itertools
import random
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from crosswind.backend.adapter import Adapter
from crosswind.backend.media import MediaItem
from crosswind.checks import INT64_MAX, whole_number
from crosswind.config import EngineConfig
from crosswind.engine.messages import EngineInfo, NewRequest
from crosswind.errors import InputError, without_traceback
from crosswind.lora.request import LoRARequest
from crosswind.pooling_params import PoolingParams
from crosswind.sampling_params import SamplingParams
from crosswind.text.long_text import LONG_TEXT_LENGTH
from crosswind.text.media.embeddings import EmbeddingReader
from crosswind.text.media.images import IMAGE_THREADS, ImageReader, Tokens, check_adapter
from crosswind.text.media.read_ahead import read_ahead
from crosswind.text.params_processor import ParamsProcessor, ProcessedParams, model_defaults
from crosswind.text.pooled import Pooler, VectorReader
from crosswind.text.prompts import Prompt, TokenIdValidator, context_exceeded, in_batches
from crosswind.text.tokenizer import Tokenizer
from crosswind.text.tools.reasoning import NO_REASONING, Reasoning, ReasoningState
from crosswind.weights.adapters.catalogue import AdapterCatalogue

SEED_MODULUS = 2**63

Media = tuple[MediaItem, ...]


@dataclass(slots=True)
class CheckedPrompt:
    """A prompt that has passed every check that needs no image."""

    prompt: Prompt
    params: ProcessedParams
    priority: int
    lora_request: LoRARequest | None
    adapter: Adapter | None
    virtual_tokens: MediaItem | None
    arrival_time: float
    tokens: Tokens | None = None
    """None if it has images, so that a list of checked prompts holds no pixels."""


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
    pack_logprobs: bool = False
    """Whether its outputs hold each position's logprobs as a `Token` in msgpack, in a tenth of a dict's memory."""
    read_vector: VectorReader | None = None
    """Set if it is embedded or classified."""
    labels: tuple[str, ...] = ()
    """A classifier's."""
    reasoning: Reasoning = NO_REASONING
    """Unless it is closed, stop strings apply only after the reply's reasoning."""

    @property
    def media_bytes(self) -> int:
        return sum(array.nbytes for item in self.requests[0].media for array in item.arrays.values())

    def drop_media(self) -> None:
        """Call it when the prompt has finished, since its output may be kept for long. The engine's requests stay."""
        if self.requests[0].media:
            self.requests = [replace(request, media=()) for request in self.requests]

    def set_reasoning(self, reasoning: Reasoning) -> None:
        """A beam search is told too, because the engine itself ends a beam at a stop string."""
        self.reasoning, (state, tags), request = reasoning, reasoning, self.requests[0]
        if request.beams and state is not ReasoningState.CLOSED:
            opening = tags.opening if state is ReasoningState.POSSIBLE else ""
            request.beams = request.beams._replace(reasoning_tags=(opening.encode(), tags.closing.encode()))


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
        self.images = ImageReader(config, info, tokenizer)
        self.embeddings = EmbeddingReader(config, info, self.adapters, self.eos_ids)
        self._config = config
        self._info = info
        self._tokenizer = tokenizer
        self._token_ids = TokenIdValidator(info.vocab_size)
        self._pooler = Pooler(info)
        self._seeds = random.Random(config.seed)
        self._prompt_ids = itertools.count()
        self._request_ids = itertools.count()

    def read(
        self,
        prompts: Iterable[Any],
        params: Sequence[SamplingParams | PoolingParams],
        priorities: Sequence[int] | None = None,
        lora_requests: Sequence[LoRARequest | None] | None = None,
    ) -> Generator[PreparedPrompt | InputError, None, None]:
        """Yields each prompt prepared, or its error. An `InputError` in place of a prompt is passed through.

        It may block while a grammar is checked, or an adapter or an image is read. Images are read some way ahead.
        """
        return self.prepare(self.check(prompts, params, priorities, lora_requests))

    def check(
        self,
        prompts: Iterable[Any],
        params: Sequence[SamplingParams | PoolingParams],
        priorities: Sequence[int] | None = None,
        lora_requests: Sequence[LoRARequest | None] | None = None,
    ) -> Iterator[CheckedPrompt | InputError]:
        """The first half of `read`. It reads no image."""
        arrival_time = time.time()
        given: object = None
        processed: ProcessedParams | None = None
        adapters: dict[LoRARequest, Adapter] = {}
        virtual_tokens: tuple[object, MediaItem | None] = (None, None)  # a prompt adapter's request, and its embeddings
        for index, prompt in enumerate(self._parse(prompts)):
            try:
                if isinstance(prompt, InputError):
                    raise without_traceback(prompt)
                if processed is None or params[index] is not given:
                    processed, given = self._params_processor.process(params[index]), params[index]
                priority = self._priority(priorities[index]) if priorities else 0
                lora_request = lora_requests[index] if lora_requests else None
                adapter = None if lora_request is None else self._adapter(lora_request, adapters)
                if (asked := prompt.prompt_adapter) is not virtual_tokens[0]:
                    virtual_tokens = asked, None if asked is None else self.embeddings.read_adapter(asked)
                checked = CheckedPrompt(
                    prompt, processed, priority, lora_request, adapter, virtual_tokens[1], arrival_time
                )
                if not prompt.images:
                    checked.tokens = self._truncate_and_check(checked)
                else:
                    may_cut = bool((processed.pooling or processed.params).truncate_prompt_tokens)
                    checked.prompt = self._check_images(prompt, may_cut)
                    if adapter:
                        check_adapter(adapter.name, self.adapters.skipped.get(adapter.digest, ()))
                outcome: CheckedPrompt | InputError = checked
            except InputError as error:
                outcome = without_traceback(error, index)
            yield outcome

    def prepare(
        self, prompts: Iterable[CheckedPrompt | InputError]
    ) -> Generator[PreparedPrompt | InputError, None, None]:
        """The second half of `read`."""
        started: deque[CheckedPrompt | InputError] = deque()  # in the order of the results that are still to come

        def start(each: CheckedPrompt | InputError) -> Tokens | InputError | Future[Tokens | InputError]:
            started.append(each)
            return each if isinstance(each, InputError) else each.tokens or self.images.start(each.prompt)

        results: Generator[Tokens | InputError, None, None]
        with closing(results := read_ahead(map(start, prompts), IMAGE_THREADS)):
            for index, result in enumerate(results):
                checked = started.popleft()
                try:
                    if isinstance(checked, InputError):
                        raise without_traceback(checked)
                    if isinstance(result, InputError):
                        raise without_traceback(result)
                    tokens = checked.tokens or self._truncate_and_check(checked, result)
                    outcome: PreparedPrompt | InputError = self._prepare_prompt(checked, *tokens)
                except InputError as error:
                    outcome = without_traceback(error, index)
                yield outcome

    def close(self) -> None:
        """End the processes that check grammars, and the threads that read images."""
        self._params_processor.close()
        self.images.close()

    def tokenize_with_images(self, prompt: Prompt) -> list[int]:
        return self.images.read(self._check_images(prompt, may_cut=True))[0]

    def _parse(self, prompts: Iterable[Any]) -> Iterator[Prompt | InputError]:
        """Also encodes the short texts, in batches. A long one waits until it is known how much of it is needed."""
        for batch in in_batches(map(_parse_prompt, prompts), _size):
            parsed = [each for each in batch if isinstance(each, Prompt)]
            pending = [each for each in parsed if each.token_ids is None and _is_short_text(each.text)]
            for add_special_tokens in (False, True):
                group = [prompt for prompt in pending if prompt.add_special_tokens == add_special_tokens]
                if group and self._tokenizer:
                    encoded = self._tokenizer.encode(list(map(self._text_to_encode, group)), add_special_tokens)
                    for prompt, token_ids in zip(group, encoded, strict=True):
                        prompt.token_ids = token_ids
            yield from batch

    def _check_images(self, prompt: Prompt, may_cut: bool) -> Prompt:
        """Returns a copy with its token ids. A long text is never cut, since the part left out may hold an image."""
        given = self._encode_long(prompt, keeps_end=False) if prompt.token_ids is None else prompt.token_ids
        token_ids = self._token_ids.check(given, "prompt")
        if len(token_ids) > (limit := self._info.max_model_len) and (prompt.token_ids is None or not may_cut):
            raise InputError(f"{context_exceeded(limit)} Shorten it, or raise max_model_len.", "prompt")
        self.images.check(prompt := replace(prompt, token_ids=token_ids))
        return prompt

    def _text_to_encode(self, prompt: Prompt) -> str:
        text = prompt.text or ""
        return text.lower() if self._info.pooling and self._info.pooling.lower_case else text

    def _encode_long(self, prompt: Prompt, keeps_end: bool) -> list[int]:
        if self._tokenizer is None:
            raise InputError("skip_tokenizer_init is set, so a prompt must be token ids and not text.", "prompt")
        text, limit = self._text_to_encode(prompt), self._info.max_model_len
        return self._tokenizer.encode_one_end(text, prompt.add_special_tokens, limit, keeps_end)

    def _priority(self, given: int) -> int:
        priority = whole_number("priority", given, -INT64_MAX)
        if priority and self._config.scheduling_policy != "priority":
            raise InputError("priority has no effect unless scheduling_policy is 'priority'.", "priority")
        return priority

    def _adapter(self, request: LoRARequest, found: dict[LoRARequest, Adapter]) -> Adapter:
        if not (isinstance(request, LoRARequest) and request in found):
            found[request] = self.adapters.find(request)
        return found[request]

    def _prepare_prompt(self, checked: CheckedPrompt, token_ids: list[int], media: Media) -> PreparedPrompt:
        prompt, processed = checked.prompt, checked.params
        params = processed.params
        model_ids = self._pooler.model_input(token_ids, prompt)
        room = max(self._info.max_model_len - len(token_ids), 1)
        constraint = processed.constraint(token_ids, prompt.reasoning.tags) if processed.constraint else None
        seed = self._seeds.getrandbits(63) if params.seed is None else params.seed
        prompt_id, count = next(self._prompt_ids), 1 if processed.beams else params.best_of or params.n
        requests = [
            NewRequest(
                request_id=next(self._request_ids),
                prompt_token_ids=model_ids,
                params=processed.sibling_params if choice else processed.first_params,
                seed=(seed + choice) % SEED_MODULUS,
                max_tokens=min(params.max_tokens or room, room),
                stop_token_ids=processed.stop_token_ids,
                priority=checked.priority,
                cache_salt=prompt.cache_salt,
                sibling_group=prompt_id if count > 1 else None,
                adapter=checked.adapter,
                constraint=constraint,
                beams=processed.beams,
                media=media,
            )
            for choice in range(count)
        ]
        eos_token_id = self.eos_ids[0] if self.eos_ids and not params.ignore_eos else None
        prepared = PreparedPrompt(
            str(prompt_id), prompt.text, token_ids, params, requests, eos_token_id, checked.arrival_time
        )
        prepared.lora_request = checked.lora_request
        prepared.set_reasoning(prompt.reasoning)
        if processed.pooling:
            prepared.read_vector = partial(self._pooler.read_vector, processed.pooling)
            prepared.labels = self._info.classifier.labels if self._info.classifier else ()
        return prepared

    def _tokens_and_media(self, checked: CheckedPrompt, with_images: Tokens | None, keeps_end: bool) -> Tokens:
        prompt, virtual_tokens = checked.prompt, checked.virtual_tokens
        wants_logprobs = checked.params.params.prompt_logprobs is not None
        if wants_logprobs and (virtual_tokens or prompt.embeds is not None):
            message = "prompt_logprobs needs tokens, but prompt_embeds and a prompt adapter's virtual tokens are none."
            raise InputError(f"{message} Leave it out.", "prompt_logprobs")
        media: Media = ()
        if with_images:
            token_ids, media = with_images
        elif prompt.embeds is not None:
            token_ids, media = self.embeddings.prepend(self.embeddings.read_prompt(prompt.embeds), [], ())
        else:
            given = self._encode_long(prompt, keeps_end) if prompt.token_ids is None else prompt.token_ids
            token_ids = self._token_ids.check(given, "prompt")
            if prompt.images is not None:
                self.images.check_placeholders(token_ids, 0)
        return self.embeddings.prepend(virtual_tokens, token_ids, media) if virtual_tokens else (token_ids, media)

    def _truncate_and_check(self, checked: CheckedPrompt, with_images: Tokens | None = None) -> Tokens:
        """Truncation keeps virtual tokens and what the tokenizer added, except that generation may lose its BOS."""
        prompt, processed, virtual_tokens = checked.prompt, checked.params, checked.virtual_tokens
        limit, keep = self._info.max_model_len, (processed.pooling or processed.params).truncate_prompt_tokens
        longest = limit if processed.pooling else limit - 1
        keeps_end = (prompt.truncation_side or ("right" if processed.pooling else "left")) == "left"
        token_ids, media = self._tokens_and_media(checked, with_images, keeps_end and bool(keep))
        if keep and len(token_ids) > (keep := longest if keep == -1 else keep):
            prefix = suffix = 0
            if self._tokenizer and prompt.text is not None and prompt.add_special_tokens:
                prefix = len(self._tokenizer.prefix_ids) if processed.pooling else 0
                suffix = len(self._tokenizer.suffix_ids)
            prefix += virtual_tokens.length if virtual_tokens else 0
            start = min(prefix, keep) if keeps_end else max(keep - suffix, 0)
            media = _after_cut(media, start, len(token_ids) - keep)
            del token_ids[start : start + len(token_ids) - keep]
        if not token_ids:
            raise InputError("The prompt is empty. It needs at least one token.", "prompt")
        if len(token_ids) > longest:
            count = f"at least {len(token_ids)}" if prompt.text and prompt.token_ids is None else len(token_ids)
            output = "" if processed.pooling else ", and the output needs at least 1"
            raise InputError(
                f"The prompt has {count} tokens, but max_model_len is {limit}{output}. {context_exceeded(limit)} "
                "Shorten it, set truncate_prompt_tokens, or raise max_model_len.",
                "prompt",
            )
        if processed.pooling and not media:
            token_ids = self._pooler.without_padding(token_ids, processed.pooling)
        return token_ids, media


def _after_cut(media: Media, start: int, count: int) -> Media:
    """The items, once `count` tokens from `start` on are removed."""
    if any(item.start < start + count and start < item.end for item in media):
        message = "truncate_prompt_tokens would cut an image or embeddings. Shorten the prompt, or send smaller images."
        raise InputError(message, "truncate_prompt_tokens")
    return tuple(replace(item, start=item.start - count) if item.start > start else item for item in media)


def _is_short_text(text: str | None) -> bool:
    return text is not None and len(text) <= LONG_TEXT_LENGTH


def _size(prompt: Prompt | InputError) -> int:
    """Token ids count too, since they may be made lazily, and the caller may stop at a limit."""
    if isinstance(prompt, InputError):
        return 0
    return len(prompt.token_ids) if isinstance(prompt.token_ids, list) else len(prompt.text or "")


def _parse_prompt(given: Any) -> Prompt | InputError:
    try:
        return given if isinstance(given, InputError) else Prompt.read(given)
    except InputError as error:
        return without_traceback(error)
