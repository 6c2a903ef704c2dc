"""A step while it is being filled: what it holds so far, and what still fits."""

from dataclasses import dataclass

from crosswind.backend.step import Step
from crosswind.engine.request import Request


@dataclass(frozen=True)
class Limits:
    max_model_len: int
    max_num_seqs: int
    max_tokens: int
    max_logit_rows: int
    chunked_prefill: bool = True
    mixed_batches: bool = True
    paged_prefill: bool = True


class Plan:
    def __init__(self, limits: Limits) -> None:
        self.step = Step()
        self.recipients: list[Request] = []  # of each row of logits
        self.only_prompts: bool | None = None  # True or False where prompts and decoding cannot mix
        self._chunked = limits.chunked_prefill
        self._tokens_left = limits.max_tokens
        self._logits_left = limits.max_logit_rows

    def room_for(self, request: Request, start: int) -> int:
        """How many tokens the request may compute, from `start` on."""
        gap = request.length - start
        if self.only_prompts is not None and self.only_prompts != (gap > 1 or start == 0):
            return 0
        if gap > self._tokens_left:
            gap = self._tokens_left if self._chunked else 0
        room = request.next_logit - start + self._logits_left  # every token from `next_logit` on takes a row of logits
        if gap <= room:
            return gap
        return room if self._chunked or self._logits_left else 0  # a prompt being scored is cut even without chunking

    def add(self, request: Request, row: int, count: int) -> None:
        """Have the request compute `count` more tokens, and advance its counts as if it had."""
        step, end = self.step, request.computed + count
        logits = end - request.next_logit if end > request.next_logit else 0
        step.rows.append(row)
        step.starts.append(request.computed)
        step.q_lens.append(count)
        step.logit_counts.append(logits)
        self.recipients += [request] * logits
        self._tokens_left -= count
        self._logits_left -= logits
        request.computed = end
        request.next_logit += logits
        if end == request.length and end + 1 < request.max_length:  # nothing needs the very last token's KV
            request.length += 1
