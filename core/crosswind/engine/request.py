"""One sequence, as the scheduler and the block manager see it."""

from array import array

from crosswind.engine.messages import FinishReason, NewRequest


class Request:
    """A request has `length` tokens, of which `computed` are in the cache. A step closes the gap.

    The counts advance when a step is scheduled, not when it ends, so `length` may include a token that is still on
    the device, and that `token_ids` lacks.
    """

    def __init__(self, new: NewRequest, rank: tuple[int, int], max_model_len: int, salt: bytes | None) -> None:
        self.request_id = new.request_id
        self.params = new.params
        self.seed = new.seed
        self.stop_token_ids = frozenset(new.stop_token_ids)
        self.rank = rank  # lower is more urgent, and no two are equal
        self.token_ids = array("I", new.prompt_token_ids)  # unsigned, which fills three times as fast
        self.prompt_length = self.length = len(self.token_ids)
        self.max_length = min(self.prompt_length + new.max_tokens, max_model_len)
        self.computed = 0

        # The logits at a position give the token after it. Those before these two have been asked for, and have come.
        self.next_logit = self.next_result = self.prompt_length - 1 if new.params.prompt_logprobs is None else 0

        self.started = False
        self.finished = False
        self.row: int | None = None
        self.blocks: list[int] = []
        self.host_blocks: list[int] = []
        self.salt = salt  # starts the hash chain; None keeps the request out of the prefix cache
        self.digests: list[bytes] = []
        self.published = 0  # blocks offered to the prefix cache

    @property
    def awaits_results(self) -> bool:
        return self.next_result < self.next_logit

    def append(self, token_id: int) -> FinishReason | None:
        self.token_ids.append(token_id)
        if token_id in self.stop_token_ids:
            return "stop"
        return "length" if len(self.token_ids) == self.max_length else None

    def forget_results_in_flight(self) -> None:
        self.length, self.next_logit = len(self.token_ids), self.next_result
