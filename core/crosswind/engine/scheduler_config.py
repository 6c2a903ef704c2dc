"""The limits and policies that the scheduler works under."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SchedulerConfig:
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    max_logit_rows: int
    max_admitted_tokens: int = 1 << 19
    """A step admits no more requests once those it has admitted have this many tokens.

    Admission takes host time for every token, even a cached one, which `max_num_batched_tokens` does not count.
    """
    max_prefill_tokens_while_streaming: int | None = None
    """A lower budget for prefill, in the steps in which a streamed request decodes."""
    priority_scheduling: bool = False
    prefix_caching: bool = True
    chunked_prefill: bool = True
    mixed_batches: bool = True
    paged_prefill: bool = True
    stages: int = 1
    """Of the pipeline. With more than one, the scheduler must be a `PipelineScheduler`."""
    lockstep: bool = False
    """Engines in other processes must schedule the same steps, so none may depend on how long a grammar takes."""
    watermark: float = 0.01
    """Admission leaves a block free for each higher-priority request, up to this share of the KV cache.

    Those requests can then grow without preempting the new one straight away.
    """
