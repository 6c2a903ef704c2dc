"""The way out: the engine's tokens reach the replies that they belong to."""

import time
from collections.abc import Callable

from crosswind.engine.messages import EngineOutputs, Hypothesis, Token
from crosswind.errors import DeadEnd, EngineError
from crosswind.sampling_params import RequestOutputKind
from crosswind.text.input_processor import PreparedPrompt
from crosswind.text.reply import Choice, Reply, position_logprobs
from crosswind.text.tokenizer import Tokenizer


class OutputProcessor:
    """One thread makes every call. Where request ids are returned, the caller must abort them in the engine."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self.tokenizer = tokenizer
        # Both by the engine's request id, for as long as that request runs. Most tokens need only the first.
        self._choices: dict[int, Choice] = {}
        self._replies: dict[int, Reply] = {}

    @property
    def open_sequences(self) -> int:
        return len(self._choices)

    def add(self, prepared: PreparedPrompt, kind: RequestOutputKind, listener: Callable[[Reply], None]) -> Reply:
        """`listener` hears of news at most once for each `read`, and for the last time when the reply has finished."""
        reply = Reply(prepared, kind, self.tokenizer, listener)
        for request, choice in zip(prepared.requests, reply.choices, strict=False):  # a beam search is one request
            self._choices[request.request_id] = choice
            self._replies[request.request_id] = reply
        return reply

    def read(self, progress: EngineOutputs) -> list[int]:
        """Returns the requests that the engine still runs in vain: after a stop string, or a sibling's failure."""
        now = time.time()
        unwanted: list[int] = []
        news: dict[Reply, None] = {}
        for request_id, scheduled_time, num_cached_tokens in progress.started:
            if (reply := self._replies.get(request_id)) and reply.metrics.first_scheduled_time is None:
                reply.metrics.first_scheduled_time = scheduled_time
                reply.metrics.time_in_queue = scheduled_time - reply.metrics.arrival_time
                reply.num_cached_tokens = num_cached_tokens

        find = self._choices.get
        for token in progress.tokens:  # the hot loop: most tokens take the last branch, and call nothing
            choice = find(token.request_id)
            if choice is None:
                continue
            if choice.watched or token.finish_reason:
                if reply := self._attend(choice, token, now, unwanted):
                    news[reply] = None
            else:
                choice.token_ids.append(token.token_id)
                choice.cumulative_logprob += token.logprob

        for request_id, hypotheses in progress.searched:
            if reply := self._replies.get(request_id):
                _fill_from_beams(reply, hypotheses)
                news[self._retire_whole(request_id, now)] = None
        for request_id, vector in progress.embedded:
            if reply := self._replies.get(request_id):
                reply.vector = vector
                reply.choices[0].finish_reason = "stop"
                news[self._retire_whole(request_id, now)] = None
        for request_id, reason, dead_end in progress.failed:
            if reply := self._replies.get(request_id):
                reply.error = DeadEnd(reason) if dead_end else EngineError(reason)
                unwanted += self._withdraw(reply)
                news[reply] = None
        for reply in news:
            reply.listener(reply)
        return unwanted

    def abort(self, reply: Reply) -> list[int]:
        """End its running choices with the reason `abort`. The listener hears of that, unless it had finished."""
        request_ids = self._withdraw(reply)
        if request_ids:
            reply.listener(reply)
        return request_ids

    def fail_all(self, reason: str) -> None:
        """The engine is gone."""
        for reply in dict.fromkeys(self._replies.values()):
            reply.error = EngineError(reason)
            self.abort(reply)

    def _attend(self, choice: Choice, token: Token, now: float, unwanted: list[int]) -> Reply | None:
        """Take in a token that needs more than appending. Returns its reply if the listener should hear."""
        request_id, token_id, logprob, top, finish_reason = token
        reply = self._replies[request_id]
        entries = top and position_logprobs(token_id, logprob, top, reply.tokenizer)
        if reply.prompt_logprobs is not None and choice.index == 0 and not reply.prompt_is_scored:
            reply.prompt_logprobs.append(entries)
            return None

        choice.token_ids.append(token_id)
        choice.cumulative_logprob += logprob
        if entries and choice.logprobs is not None:
            choice.logprobs.append(entries)
        reply.changed[choice.index] = choice
        metrics = reply.metrics
        metrics.last_token_time = now
        if metrics.first_token_time is None:
            metrics.first_token_time = now

        if finish_reason:
            choice.end(finish_reason)
        elif choice.stops:
            choice.check_stop_strings()
        if choice.finish_reason:
            self._retire(request_id, now)
            if not finish_reason:
                unwanted.append(request_id)
        elif not (choice.stops or entries):
            choice.watched = False  # until it is taken: a listener that has heard need not hear again
        # A sibling's tokens wait for the prompt's scores, so that the first output has them all.
        return reply if not reply.running or (reply.streamed and reply.prompt_is_scored) else None

    def _withdraw(self, reply: Reply) -> list[int]:
        request_ids = [request.request_id for request in reply.prepared.requests if request.request_id in self._choices]
        for choice in reply.choices:
            if not choice.finish_reason:
                choice.end("abort")
        for request_id in request_ids:
            self._retire(request_id, time.time())
        return request_ids

    def _retire_whole(self, request_id: int, now: float) -> Reply:
        """A request whose result came in one piece."""
        reply = self._replies[request_id]
        reply.metrics.first_token_time = reply.metrics.last_token_time = now
        self._retire(request_id, now)
        return reply

    def _retire(self, request_id: int, now: float) -> None:
        del self._choices[request_id]
        reply = self._replies.pop(request_id)
        reply.running -= 1
        if not reply.running:
            reply.metrics.finished_time = now


def _fill_from_beams(reply: Reply, hypotheses: list[Hypothesis]) -> None:
    del reply.choices[len(hypotheses) :]
    stop_token_ids = reply.prepared.requests[0].stop_token_ids
    for choice, hypothesis in zip(reply.choices, hypotheses, strict=False):
        for _, token_id, logprob, top, finish_reason in hypothesis.tokens:
            choice.token_ids.append(token_id)
            choice.cumulative_logprob += logprob
            if top and choice.logprobs is not None:
                choice.logprobs.append(position_logprobs(token_id, logprob, top, reply.tokenizer))
            if choice.stops and token_id not in stop_token_ids:
                choice.check_stop_strings()
            if finish_reason and not choice.finish_reason:
                choice.end(finish_reason)
            if choice.finish_reason:
                break
