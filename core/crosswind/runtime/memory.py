"""The step by which an executor measures how much memory steps need."""

from crosswind.backend import Admission, Setup, Step
from crosswind.sampling_params import SamplingParams


def largest_step(setup: Setup) -> Step:
    """As many tokens, sequences and rows of logits as a step may have, with every costly option on.

    Its sequences all point at block 0, so it runs on a cache of one block, and its result means nothing.
    """
    params = SamplingParams(top_k=50, top_p=0.9, min_p=0.01, repetition_penalty=1.1, logprobs=setup.config.max_logprobs)
    longest = setup.max_model_len - 1
    tokens = min(setup.max_num_batched_tokens, setup.max_num_seqs * longest)
    logits = min(setup.max_logit_rows, tokens)
    step = Step()
    for row in range(setup.max_num_seqs):
        later_rows = setup.max_num_seqs - 1 - row
        count = min(tokens - later_rows, longest)
        logit_count = min(logits - later_rows, count)
        tokens, logits = tokens - count, logits - logit_count
        step.admitted.append(Admission(row, [0] * count, count - logit_count + 1, params, seed=row))
        step.new_blocks.append((row, 0, [0] * -(-count // setup.block_size)))
        step.rows.append(row)
        step.starts.append(0)
        step.q_lens.append(count)
        step.logit_counts.append(logit_count)
    return step
