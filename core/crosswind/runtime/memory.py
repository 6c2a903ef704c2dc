"""How an executor measures the memory that steps need: the device's figures, and the largest step."""

import itertools

from crosswind.backend import Admission, Setup, Step
from crosswind.heap import trim_heap
from crosswind.runtime.device import TorchDevice
from crosswind.sampling_params import SamplingParams


def empty_cache(device: TorchDevice) -> None:
    """Give back the freed memory that the device's allocator keeps."""
    if device.is_host:
        trim_heap()
    elif hasattr(device.module, "empty_cache"):
        device.module.empty_cache()


def reserved_bytes(device: TorchDevice) -> int:
    """What torch's allocator holds, or 0 if it does not say. The second name is that of `torch.mps`."""
    read = getattr(device.module, "memory_reserved", None) or getattr(device.module, "driver_allocated_memory", None)
    return read() if read else 0


def free_and_total_bytes(device: TorchDevice) -> tuple[int, int] | None:
    """None if the device does not say."""
    if hasattr(device.module, "mem_get_info"):
        return device.module.mem_get_info()
    if hasattr(device.module, "recommended_max_memory"):
        total = device.module.recommended_max_memory()
        return total - reserved_bytes(device), total
    return None


def largest_step(setup: Setup) -> tuple[Step, int]:
    """As many tokens and rows of logits as a step may have, with every costly option on; and the blocks it needs.

    Activations do not depend on how the tokens are divided, so it has the fewest sequences, and so the fewest blocks.
    Each sequence's slot of recurrent state is its row.
    """
    params = SamplingParams(top_k=50, top_p=0.9, min_p=0.01, repetition_penalty=1.1, logprobs=setup.config.max_logprobs)
    step, blocks = Step(), itertools.count()
    tokens, logits = setup.max_num_batched_tokens, setup.max_logit_rows
    for row in range(setup.max_num_seqs):
        count = min(tokens, setup.max_model_len if setup.pooling else setup.max_model_len - 1)
        if not count:
            break
        logit_count = min(logits, 1 if setup.pooling else count)
        tokens, logits = tokens - count, logits - logit_count
        token_ids = [0] * min(count + 1, setup.max_model_len)  # a draft head reads one token ahead
        step.admitted.append(Admission(row, token_ids, count - logit_count + 1, params, seed=row))
        step.new_blocks.append((row, 0, [next(blocks) for _ in range(0, count, setup.block_size)]))
        for index, group in enumerate(setup.cache_groups[1:], 1):
            if group.kind == "state":
                step.group_blocks.append((index, row, 0, [row]))
            elif setup.split_cache:
                step.group_blocks.append((index, row, 0, [next(blocks) for _ in range(0, count, setup.block_size)]))
        step.rows.append(row)
        step.starts.append(0)
        step.q_lens.append(count)
        step.logit_counts.append(logit_count)
    return step, next(blocks)
