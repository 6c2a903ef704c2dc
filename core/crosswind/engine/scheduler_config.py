"""The limits and policies that the scheduler works under."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SchedulerConfig:
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    max_logit_rows: int
    priority_scheduling: bool = False
    prefix_caching: bool = True
    chunked_prefill: bool = True
    mixed_batches: bool = True
    paged_prefill: bool = True
