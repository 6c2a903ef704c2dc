"""What has come back for one prompt so far, and the `RequestOutput`s that are made from it."""

from collections.abc import Callable

import numpy as np

from crosswind.backend.step import TopLogprobs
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
    """Its listener is told when there is something to `take`, and may leave it to pile up and take it in one piece."""

    __slots__ = (
        "changed",
        "choices",
        "error",
        "kind",
        "listener",
        "metrics",
        "num_cached_tokens",
        "prepared",
        "prompt_logprobs",
        "running",
        "streamed",
        "tokenizer",
        "vector",
    )  # fmt: skip

    def __init__(
        self,
        prepared: PreparedPrompt,
        kind: RequestOutputKind,
        tokenizer: Tokenizer | None,
        listener: Callable[["Reply"], None],
    ) -> None:
        self.prepared = prepared
        self.kind = kind
        ranked = prepared.params.use_beam_search or len(prepared.requests) > prepared.params.n
        self.streamed = kind is not RequestOutputKind.FINAL_ONLY and not ranked
        self.tokenizer = tokenizer if prepared.params.detokenize else None
        self.listener = listener
        self.metrics = RequestMetrics(prepared.arrival_time)
        self.num_cached_tokens = 0
        self.prompt_logprobs: list[Logprobs | None] | None = None if prepared.params.prompt_logprobs is None else [None]
        self.choices = [
            Choice(prepared, index, self.tokenizer) for index in range(max(len(prepared.requests), prepared.params.n))
        ]
        self.changed: dict[int, Choice] = {}
        """Since the last delta, by index. Of thousands of choices, only those that run have news."""
        self.running = len(prepared.requests)
        self.vector: bytes | None = None
        """An embedding, as the engine gave it."""
        self.error: EngineError | None = None

    @property
    def finished(self) -> bool:
        return not self.running

    @property
    def prompt_is_scored(self) -> bool:
        return self.prompt_logprobs is None or len(self.prompt_logprobs) == len(self.prepared.prompt_token_ids)

    def take(self) -> RequestOutput:
        """The next output. A delta has only the choices with news, and only the first has `prompt_logprobs`."""
        if self.error:
            raise self.error
        prepared, prompt_logprobs = self.prepared, self.prompt_logprobs
        if len(self.choices) > prepared.params.n:
            outputs = self._best()
        elif self.kind is RequestOutputKind.DELTA:
            changed = map(self.changed.pop, sorted(self.changed)) if self.running else self.choices
            outputs = [choice.take_new() for choice in changed if choice.has_news]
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

    def take_embedding(self) -> EmbeddingRequestOutput:
        """In place of `take`, for a job that embeds."""
        if self.error or self.vector is None:
            raise self.error or EngineError("The request was aborted.")
        prepared, vector = self.prepared, np.frombuffer(self.vector, np.float32)
        if prepared.dimensions:
            vector = vector[: prepared.dimensions]
            if prepared.normalised:
                vector = vector / (np.linalg.norm(vector) or 1)
        output = EmbeddingOutput(vector.tolist())
        return EmbeddingRequestOutput(prepared.request_id, output, prepared.prompt_token_ids, self.num_cached_tokens)

    def _best(self) -> list[CompletionOutput]:
        ranked = sorted(self.choices, key=lambda choice: -choice.cumulative_logprob)
        outputs = [choice.take_all() for choice in ranked[: self.prepared.params.n]]
        for index, output in enumerate(outputs):
            output.index = index
        return outputs


class Choice:
    """One sequence. Its text is decoded only when it is taken, unless stop strings need it token by token."""

    __slots__ = (
        "_decoded",
        "_detokenizer",
        "_end_taken",
        "_pieces",
        "_prepared",
        "_taken",
        "_tokenizer",
        "cumulative_logprob",
        "finish_reason",
        "index",
        "logprobs",
        "stop_reason",
        "stops",
        "token_ids",
        "watched",
    )  # fmt: skip

    def __init__(self, prepared: PreparedPrompt, index: int, tokenizer: Tokenizer | None) -> None:
        params = prepared.params
        self.index = index
        self.token_ids: list[int] = []
        self.cumulative_logprob = 0.0
        self.logprobs: list[Logprobs] | None = None if params.logprobs is None else []
        self.finish_reason: str | None = None
        self.stop_reason: int | str | None = None
        self.stops = StopStrings(params.stop, params.include_stop_str_in_output) if params.stop else None
        self.watched = True
        """Whether the next token needs more than to be appended."""
        self._prepared = prepared
        self._tokenizer = tokenizer
        self._detokenizer: Detokenizer | None = None
        self._pieces: list[str] = []  # text that is fit to show
        self._decoded = self._taken = 0  # counts of tokens
        self._end_taken = False

    @property
    def has_news(self) -> bool:
        return self._taken < len(self.token_ids) or (self.finish_reason is not None and not self._end_taken)

    def check_stop_strings(self) -> None:
        """Call it after each token, so that `token_ids` end with the one that completed the string."""
        self._decode(len(self.token_ids))

    def end(self, finish_reason: str) -> None:
        """The engine ended it, or the caller did. A stop string in its last text still comes first."""
        count, stop_token = len(self.token_ids), None
        if finish_reason == "stop":
            stop_token = self.token_ids[-1]
            count -= not self._prepared.params.include_stop_str_in_output
        self._decode(count, last=True)
        self._decoded = len(self.token_ids)
        if self.finish_reason is None:
            self.finish_reason = finish_reason
            self.stop_reason = None if stop_token == self._prepared.eos_token_id else stop_token
            if self.stops:
                self._pieces.append(self.stops.flush())

    def take_all(self) -> CompletionOutput:
        output = self._output(0)
        self._pieces = [output.text]
        return output

    def take_new(self) -> CompletionOutput:
        output = self._output(self._taken)
        self._pieces.clear()
        self._taken, self._end_taken = len(self.token_ids), self.finish_reason is not None
        return output

    def _output(self, start: int) -> CompletionOutput:
        self.watched = True
        if self._decoded < len(self.token_ids):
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
        if self._tokenizer is None:
            return
        if self._detokenizer is None:
            self._detokenizer = Detokenizer(self._tokenizer, self._prepared.params, self._prepared.prompt_token_ids)
        text = self._detokenizer.feed(self.token_ids[self._decoded : count], last)
        self._decoded = count
        if self.stops:
            text, self.stop_reason = self.stops.feed(text, armed=count > self._prepared.params.min_tokens)
            if self.stop_reason:
                self.finish_reason = "stop"
        self._pieces.append(text)


def position_logprobs(token_id: int, logprob: float, top: TopLogprobs, tokenizer: Tokenizer | None) -> Logprobs:
    """The token that was taken comes first, whatever its rank."""
    name = tokenizer.token_text if tokenizer else lambda _: None
    entries = {token_id: Logprob(logprob, top.rank, name(token_id))}
    for rank, (other, value) in enumerate(zip(top.token_ids, top.logprobs, strict=True), 1):
        if other != token_id:
            entries[other] = Logprob(value, rank, name(other))
    return entries
