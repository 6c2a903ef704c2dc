"""The state of one prompt's output, from which its `RequestOutput`s are made."""

from collections.abc import Callable
from typing import Any

import msgspec

from crosswind.engine.messages import Token
from crosswind.errors import EngineError
from crosswind.outputs import (
    CompletionOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    Logprob,
    Logprobs,
    RequestMetrics,
    RequestOutput,
)
from crosswind.sampling_params import RequestOutputKind
from crosswind.text.detokenizer import Detokenizer
from crosswind.text.input_processor import PreparedPrompt
from crosswind.text.stop_strings import StopStrings
from crosswind.text.tokenizer import Tokenizer


class Reply:
    """`listener` is called when there is new output. It may `take` that at once, or let more accumulate first."""

    def __init__(
        self,
        prepared: PreparedPrompt,
        kind: RequestOutputKind,
        tokenizer: Tokenizer | None,
        listener: Callable[["Reply"], None],
    ) -> None:
        self.prepared = prepared
        self.kind = kind
        picks_best = prepared.params.use_beam_search or len(prepared.requests) > prepared.params.n
        self.streamed = kind is not RequestOutputKind.FINAL_ONLY and not picks_best
        self.tokenizer = tokenizer if prepared.params.detokenize else None
        self.listener = listener
        self.metrics = RequestMetrics(prepared.arrival_time)
        self.num_cached_tokens = 0
        self.prompt_logprobs: list[Logprobs | None] | None = None if prepared.params.prompt_logprobs is None else [None]
        count = max(len(prepared.requests), prepared.params.n)
        self.choices = [ChoiceState(prepared, index, self.tokenizer) for index in range(count)]
        self.changed: dict[int, ChoiceState] = {}
        """The choices that changed since the last delta, by index. A delta must not scan thousands of idle ones."""
        self.running = len(prepared.requests)
        self.vector: bytes | None = None
        """An embedding or a classifier's logits, as the engine gave it."""
        self.error: EngineError | None = None

    @property
    def finished(self) -> bool:
        return not self.running

    @property
    def has_prompt_logprobs(self) -> bool:
        """All that were asked for."""
        return self.prompt_logprobs is None or len(self.prompt_logprobs) == len(self.prepared.prompt_token_ids)

    def logprobs_of(self, token: Token) -> Any:
        """One position's `Logprobs`, or the packed token under `pack_logprobs`. None if they were not asked for."""
        if token.top and self.prepared.pack_logprobs:
            return msgspec.msgpack.encode(token)
        return position_logprobs(token, self.tokenizer)

    def take(self) -> RequestOutput:
        """The next output. A delta has only the choices that changed, and only the first has `prompt_logprobs`."""
        if self.error:
            raise self.error
        prepared, prompt_logprobs = self.prepared, self.prompt_logprobs
        if len(self.choices) > prepared.params.n:
            outputs = self._best()
        elif self.kind is RequestOutputKind.DELTA:
            changed = map(self.changed.pop, sorted(self.changed)) if self.running else self.choices
            outputs = [choice.take_delta() for choice in changed if choice.has_delta]
            self.prompt_logprobs = None
        else:
            outputs = [choice.take_all() for choice in self.choices]
        return RequestOutput(
            request_id=prepared.request_id,
            prompt=prepared.prompt,
            prompt_token_ids=prepared.prompt_token_ids,
            prompt_logprobs=prompt_logprobs,
            outputs=outputs,
            finished=not self.running,
            metrics=self.metrics,
            num_cached_tokens=self.num_cached_tokens,
            lora_request=prepared.lora_request,
        )

    def take_result(self) -> RequestOutput | EmbeddingRequestOutput | EngineError:
        """Whichever applies: the error, the embedding, or the next output."""
        return self.error or (self.take_embedding() if self.vector else self.take())

    def take_embedding(self) -> EmbeddingRequestOutput:
        """Replaces `take` for a prompt that is embedded or classified."""
        prepared = self.prepared
        if self.error or self.vector is None or prepared.read_vector is None:
            raise self.error or EngineError("The request was aborted.")
        output = EmbeddingOutput(prepared.read_vector(self.vector))
        return EmbeddingRequestOutput(prepared.request_id, output, prepared.prompt_token_ids, self.num_cached_tokens)

    def _best(self) -> list[CompletionOutput]:
        best_first = sorted(self.choices, key=lambda choice: -choice.cumulative_logprob)
        outputs = [choice.take_all() for choice in best_first[: self.prepared.params.n]]
        for index, output in enumerate(outputs):
            output.index = index
        return outputs


class ChoiceState:
    """One sequence. Its text is decoded only when it is taken, unless stop strings need it token by token."""

    def __init__(self, prepared: PreparedPrompt, index: int, tokenizer: Tokenizer | None) -> None:
        params = prepared.params
        self.index = index
        self.token_ids: list[int] = []
        self.cumulative_logprob = 0.0
        self.logprobs: list[Logprobs] | None = None if params.logprobs is None else []
        self.finish_reason: str | None = None
        self.stop_reason: int | str | None = None
        self.has_stop_strings = bool(params.stop)
        self.needs_processing = True
        """False while the next token only has to be appended, which `OutputProcessor` does on a fast path."""
        self._prepared = prepared
        self._tokenizer = tokenizer
        # These two are made for the first token, because one request may have thousands of choices that still wait.
        self._detokenizer: Detokenizer | None = None
        self._stops: StopStrings | None = None
        self._pieces: list[str] = []  # decoded text that cannot be part of a stop string
        self._num_decoded = self._num_taken = 0  # in tokens
        self._end_taken = False

    @property
    def has_delta(self) -> bool:
        return self._num_taken < len(self.token_ids) or (self.finish_reason is not None and not self._end_taken)

    def append(self, token: Token, logprobs: Logprobs | None, check_stop_strings: bool) -> None:
        """Stop strings are checked after each token, so that `token_ids` end with the one that completed the string."""
        self.token_ids.append(token.token_id)
        self.cumulative_logprob += token.logprob
        if logprobs and self.logprobs is not None:
            self.logprobs.append(logprobs)
        if self.has_stop_strings and check_stop_strings:
            self._decode(len(self.token_ids))
        if token.finish_reason and not self.finish_reason:
            self.end(token.finish_reason)

    def end(self, finish_reason: str) -> None:
        """Record that the engine or the caller ended it. A stop string in the remaining text takes precedence."""
        count, stop_token = len(self.token_ids), None
        if finish_reason == "stop":
            stop_token = self.token_ids[-1]
            count -= not self._prepared.params.include_stop_str_in_output
        self._decode(count, last=True)
        self._num_decoded = len(self.token_ids)
        if self.finish_reason is None:
            self.finish_reason = finish_reason
            self.stop_reason = None if stop_token == self._prepared.eos_token_id else stop_token
            if self._stops:
                self._pieces.append(self._stops.flush())

    def take_all(self) -> CompletionOutput:
        output = self._output(0)
        self._pieces = [output.text]
        return output

    def take_delta(self) -> CompletionOutput:
        output = self._output(self._num_taken)
        self._pieces.clear()
        self._num_taken, self._end_taken = len(self.token_ids), self.finish_reason is not None
        return output

    def _output(self, start: int) -> CompletionOutput:
        self.needs_processing = True
        if self._num_decoded < len(self.token_ids):
            self._decode(len(self.token_ids))
        return CompletionOutput(
            self.index,
            "".join(self._pieces),
            self.token_ids[start:],
            self.cumulative_logprob,
            None if self.logprobs is None else self.logprobs[start:],
            self.finish_reason,
            self.stop_reason,
        )

    def _decode(self, count: int, last: bool = False) -> None:
        if self._tokenizer is None or not self.token_ids:
            return
        params = self._prepared.params
        if self._detokenizer is None:
            self._detokenizer = Detokenizer(self._tokenizer, params, self._prepared.prompt_token_ids)
            if params.stop:
                self._stops = StopStrings(params.stop, params.include_stop_str_in_output, self._prepared.reasoning)
        text = self._detokenizer.feed(self.token_ids[self._num_decoded : count], last)
        self._num_decoded = count
        if self._stops:
            text, self.stop_reason = self._stops.feed(text, count > params.min_tokens, last)
            if self.stop_reason:
                self.finish_reason = "stop"
        self._pieces.append(text)


def position_logprobs(token: Token, tokenizer: Tokenizer | None) -> Logprobs | None:
    """The sampled token comes first, even if it is not the likeliest."""
    _, token_id, logprob, top, _ = token
    if top is None:
        return None
    name = tokenizer.token_text if tokenizer else lambda _: None
    entries = {token_id: Logprob(logprob, top.rank, name(token_id))}
    for token_rank, (other, value) in enumerate(zip(top.token_ids, top.logprobs, strict=True), 1):
        if other != token_id:
            entries[other] = Logprob(value, token_rank, name(other))
    return entries
