"""One step as the scheduler builds it: the requests in it so far, and the budgets that are left."""

from collections.abc import Container, Mapping, Sequence

from crosswind.backend.step import Step, StepResult
from crosswind.engine.request import Request
from crosswind.engine.scheduler_config import SchedulerConfig


class SchedulerOutput:
    """The `Step` for the executor, and what the host needs to process its result."""

    def __init__(self, config: SchedulerConfig) -> None:
        self.step = Step()
        self.recipients: list[Request] = []  # the request that each row of logits belongs to
        self.is_prefill: bool | None = None  # None if prefill and decode may share the step
        self.synchronous = False  # whether the next step can only be scheduled after this one's result
        self.draft_token_ids: Mapping[Request, Sequence[int]] = {}  # a request's last rows of logits verify these
        self.token_budget = config.max_num_batched_tokens
        self.logits_budget = config.max_logit_rows
        self.admission_budget = config.max_admitted_tokens
        self.reserved_for_decode = 0  # the part of `token_budget` that prefill may not use
        self._chunked = config.chunked_prefill

    def num_new_tokens(self, request: Request, start: int) -> int:
        """How many of the request's tokens, from `start` on, still fit into this step."""
        count = request.num_tokens - start
        if self.is_prefill is not None and self.is_prefill != (count > 1 or start == 0):
            return 0
        if count > self.token_budget - self.reserved_for_decode:
            if count == 1:
                count = min(self.token_budget, 1)
            else:
                count = max(self.token_budget - self.reserved_for_decode, 0) if self._chunked else 0
        limit = request.next_logit - start + self.logits_budget  # each token from `next_logit` on takes a row of logits
        if count > limit:  # prompt logprobs are chunked even if prefill is not
            count = limit if self._chunked or self.logits_budget else 0
        return self._avoid_cutting_image(request, start, count) if count and request.prompt.media else count

    def add(self, request: Request, num_new_tokens: int) -> None:
        """Schedule more of the request's tokens, and advance its counts as if they were already computed."""
        assert request.row is not None
        step, end = self.step, request.num_computed_tokens + num_new_tokens
        num_logits = end - request.next_logit if end > request.next_logit else 0
        step.rows.append(request.row)
        step.starts.append(request.num_computed_tokens)
        step.q_lens.append(num_new_tokens)
        step.logit_counts.append(num_logits)
        self.recipients += [request] * num_logits
        if request.guided and num_logits:
            step.guided = True
        self.token_budget -= num_new_tokens
        self.logits_budget -= num_logits
        request.num_computed_tokens = end
        request.next_logit += num_logits
        # The token that this step samples is the next one to compute, unless it is the last, whose KV is never needed.
        if end == request.num_tokens and end + 1 < request.max_num_tokens:
            request.num_tokens += 1

    def try_add_decode(self, request: Request) -> bool:
        """A shortcut for most of a step's requests: `add(request, 1)`, if its last token is due and has a slot."""
        start, end, step = request.num_computed_tokens, request.num_tokens, self.step
        is_decode = request.next_logit == start == end - 1 and end <= request.num_writable_tokens
        if not (is_decode and self.token_budget and self.logits_budget and self.is_prefill is None):
            return False
        step.rows.append(request.row)  # type: ignore[arg-type]
        step.starts.append(start)
        step.q_lens.append(1)
        step.logit_counts.append(1)
        self.recipients.append(request)
        if request.guided:
            step.guided = True
        self.token_budget -= 1
        self.logits_budget -= 1
        request.num_computed_tokens = request.next_logit = end
        if end + 1 < request.max_num_tokens:
            request.num_tokens = end + 1
        return True

    def _avoid_cutting_image(self, request: Request, start: int, count: int) -> int:
        """Bidirectional attention needs an image's later keys, so a chunk ends before such an image or after it.

        It may begin inside one. An image may use the tokens that are reserved for decode, or a stream could starve it.
        """
        for item in request.prompt.media:
            if item.bidirectional and item.start < start + count < item.end:
                if item.start > start:
                    return item.start - start
                fits = item.end - start <= self.token_budget and item.end - request.next_logit <= self.logits_budget
                return item.end - start if fits else 0
        return count

    def drop_results(self, result: StepResult, indices: Container[int]) -> StepResult:
        """Remove these rows of logits from `recipients`, and return the result without them."""
        kept = [index for index in range(len(self.recipients)) if index not in indices]
        self.recipients = [self.recipients[index] for index in kept]
        return StepResult(
            [result.token_ids[index] for index in kept],
            [result.logprobs[index] for index in kept],
            {new_index: result.top[index] for new_index, index in enumerate(kept) if index in result.top},
        )
