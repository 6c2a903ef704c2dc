"""Routes the engine's outputs to the replies that they belong to."""

import time
from collections.abc import Callable

from crosswind.engine.messages import EngineOutputs, Hypothesis, Token
from crosswind.errors import EngineError, NoAllowedTokenError
from crosswind.sampling_params import RequestOutputKind
from crosswind.text.input_processor import PreparedPrompt
from crosswind.text.reply import ChoiceState, Reply
from crosswind.text.tokenizer import Tokenizer


class OutputProcessor:
    """Not thread-safe. When a method returns request ids, the caller must abort them in the engine."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self.tokenizer = tokenizer
        # Both are keyed by the engine's id of a running request. Most tokens need only the first.
        self._choices: dict[int, ChoiceState] = {}
        self._replies: dict[int, Reply] = {}

    @property
    def open_sequences(self) -> int:
        return len(self._choices)

    def add(self, prepared: PreparedPrompt, kind: RequestOutputKind, listener: Callable[[Reply], None]) -> Reply:
        """`listener` is called at most once in each `read`, and for the last time when the reply has finished."""
        reply = Reply(prepared, kind, self.tokenizer, listener)
        for request, choice in zip(prepared.requests, reply.choices, strict=False):  # a beam search is one request
            self._choices[request.request_id] = choice
            self._replies[request.request_id] = reply
        return reply

    def read(self, outputs: EngineOutputs) -> list[int]:
        """Returns the requests to abort: those that reached a stop string, and those whose sibling failed."""
        now = time.time()
        to_abort: list[int] = []
        updated: dict[Reply, None] = {}
        for request_id, scheduled_time, num_cached_tokens in outputs.started:
            if (reply := self._replies.get(request_id)) and reply.metrics.first_scheduled_time is None:
                reply.metrics.first_scheduled_time = scheduled_time
                reply.metrics.time_in_queue = scheduled_time - reply.metrics.arrival_time
                reply.num_cached_tokens = num_cached_tokens

        find = self._choices.get
        for token in outputs.tokens:  # the hot loop: most tokens take the last branch, and call nothing
            choice = find(token.request_id)
            if choice is None:
                continue
            if choice.needs_processing or token.finish_reason:
                if reply := self._process_token(choice, token, now, to_abort):
                    updated[reply] = None
            else:
                choice.token_ids.append(token.token_id)
                choice.cumulative_logprob += token.logprob

        for request_id, hypotheses in outputs.partial_beam_results + outputs.beam_results:
            if reply := self._replies.get(request_id):
                _fill_from_beams(reply, hypotheses)
        for request_id, _ in outputs.beam_results:
            if reply := self._replies.get(request_id):
                reply.choices = [choice for choice in reply.choices if choice.finish_reason]  # it may have found fewer
                updated[self._finish_at_once(request_id, now)] = None
        for request_id, vector in outputs.embeddings:
            if reply := self._replies.get(request_id):
                reply.vector = vector
                reply.choices[0].finish_reason = "stop"
                updated[self._finish_at_once(request_id, now)] = None
        for request_id, reason, no_allowed_token in outputs.failed:
            if reply := self._replies.get(request_id):
                reply.error = NoAllowedTokenError(reason) if no_allowed_token else EngineError(reason)
                to_abort += self._abort_choices(reply)
                updated[reply] = None
        for reply in updated:
            reply.listener(reply)
        return to_abort

    def abort(self, reply: Reply) -> list[int]:
        """End its running choices with the reason `abort`. The listener is called, unless it had finished."""
        request_ids = self._abort_choices(reply)
        if request_ids:
            reply.listener(reply)
        return request_ids

    def fail_all(self, reason: str) -> None:
        """Call it when the engine has died."""
        for reply in dict.fromkeys(self._replies.values()):
            reply.error = EngineError(reason)
            self.abort(reply)

    def _process_token(self, choice: ChoiceState, token: Token, now: float, to_abort: list[int]) -> Reply | None:
        """The slow path for one token. Returns its reply if the listener should be called."""
        reply = self._replies[token.request_id]
        logprobs = reply.logprobs_of(token)
        if reply.prompt_logprobs is not None and choice.index == 0 and not reply.has_prompt_logprobs:
            reply.prompt_logprobs.append(logprobs)
            return None

        choice.append(token, logprobs, check_stop_strings=not token.finish_reason)
        reply.changed[choice.index] = choice
        metrics = reply.metrics
        metrics.last_token_time = now
        if metrics.first_token_time is None:
            metrics.first_token_time = now

        if choice.finish_reason:
            self._finish_request(token.request_id, now)
            if not token.finish_reason:
                to_abort.append(token.request_id)
        elif not (choice.has_stop_strings or logprobs):
            choice.needs_processing = False  # the listener needs no second call until it takes the output
        # A sibling's tokens wait for the prompt's logprobs, so that the first output has them all.
        return reply if not reply.running or (reply.streamed and reply.has_prompt_logprobs) else None

    def _abort_choices(self, reply: Reply) -> list[int]:
        request_ids = [request.request_id for request in reply.prepared.requests if request.request_id in self._choices]
        for choice in reply.choices:
            if not choice.finish_reason:
                choice.end("abort")
        for request_id in request_ids:
            self._finish_request(request_id, time.time())
        return request_ids

    def _finish_at_once(self, request_id: int, now: float) -> Reply:
        """Finish a beam search or an embedding, whose result does not come token by token."""
        reply = self._replies[request_id]
        reply.metrics.first_token_time = reply.metrics.last_token_time = now
        self._finish_request(request_id, now)
        return reply

    def _finish_request(self, request_id: int, now: float) -> None:
        del self._choices[request_id]
        reply = self._replies.pop(request_id)
        reply.running -= 1
        if not reply.running:
            reply.metrics.finished_time = now
            reply.prepared.drop_media()


def _fill_from_beams(reply: Reply, hypotheses: list[Hypothesis]) -> None:
    unfilled = (choice for choice in reply.choices if not choice.finish_reason)
    stop_token_ids = reply.prepared.requests[0].stop_token_ids
    for choice, hypothesis in zip(unfilled, hypotheses, strict=False):
        for token in hypothesis.tokens:
            choice.append(token, reply.logprobs_of(token), token.token_id not in stop_token_ids)
            if choice.finish_reason:
                break
