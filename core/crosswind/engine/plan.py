"""A step while it is being filled: what it holds so far, and what still fits."""

from collections.abc import Container, Iterator
from dataclasses import dataclass

from crosswind.backend.step import Step, StepResult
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
    """The host's side of a step: the `Step` for the executor, and who is to get each of its results."""

    def __init__(self, limits: Limits) -> None:
        self.step = Step()
        self.recipients: list[Request] = []  # of each row of logits
        self.only_prompts: bool | None = None  # True or False where prompts and decoding cannot mix
        self.awaited = False  # whether the next step must wait for this one's result
        self.drafts: dict[Request, list[int]] = {}  # each request's last rows of logits verify these
        self._chunked = limits.chunked_prefill
        self._tokens_left = limits.max_tokens
        self._logits_left = limits.max_logit_rows

    @property
    def room_for_drafts(self) -> int:
        return min(self._tokens_left, self._logits_left)

    def room_for(self, request: Request, start: int) -> int:
        """How many tokens the request may compute, from `start` on."""
        gap = request.length - start
        if self.only_prompts is not None and self.only_prompts != (gap > 1 or start == 0):
            return 0  # it is not this step's kind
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
        if request.guided and logits:
            step.guided = True
        self._tokens_left -= count
        self._logits_left -= logits
        request.computed = end
        request.next_logit += logits
        # The token that this step draws is the next to compute, unless it is the last, whose KV nothing needs.
        if end == request.length and end + 1 < request.max_length:
            request.length += 1

    def strike(self, result: StepResult, indices: Container[int]) -> StepResult:
        """The result without these rows of logits, whose recipients are struck off too."""
        kept = [index for index in range(len(self.recipients)) if index not in indices]
        self.recipients = [self.recipients[index] for index in kept]
        return StepResult(
            [result.token_ids[index] for index in kept],
            [result.logprobs[index] for index in kept],
            {place: result.top[index] for place, index in enumerate(kept) if index in result.top},
        )

    def decoding(self) -> Iterator[Request]:
        """The requests that compute one token, and draw one that is not their last."""
        index = 0
        for q_len, logits in zip(self.step.q_lens, self.step.logit_counts, strict=True):
            if q_len == logits == 1:
                request = self.recipients[index]
                if request.prompt_length <= request.computed < request.length:
                    yield request
            index += logits

    def add_drafts(self, drafts: dict[Request, list[int]]) -> None:
        """Have decoding requests verify these guesses at their next tokens. How far that gets them is yet to see."""
        step, earlier = self.step, self.recipients
        self.drafts, self.recipients, self.awaited = drafts, [], True
        for request in earlier:
            self.recipients += [request] * (1 + len(drafts.get(request, ())))
        for request, token_ids in drafts.items():
            assert request.row is not None
            sequence = step.rows.index(request.row)
            step.q_lens[sequence] = step.logit_counts[sequence] = 1 + len(token_ids)
            step.new_tokens.append((request.row, request.computed, token_ids))
            request.stretch(len(token_ids))
