import pytest

from crosswind.backend import RowTable
from crosswind.runtime.memory import largest_step


@pytest.mark.parametrize("tokens", [1, 40, 900])
@pytest.mark.parametrize("sequences", [1, 400])
@pytest.mark.parametrize("length", [2, 17, 256])
def test_the_largest_step_reaches_every_limit_and_passes_none(make_setup, length, sequences, tokens):
    setup = make_setup(max_model_len=length, max_num_seqs=sequences, max_num_batched_tokens=tokens)
    step, num_blocks = largest_step(setup)
    token_rows, layout, sampling = RowTable(setup).apply(step, None)
    assert len(token_rows) == min(tokens, setup.max_num_seqs * (length - 1))
    assert len(sampling.rows) == min(setup.max_logit_rows, len(token_rows))
    assert token_rows.max() < setup.max_num_seqs
    assert sampling.positions.max() < length
    assert len(set(layout.slots)) == len(token_rows)
    assert layout.slots.max() // setup.block_size == num_blocks - 1
    assert not any(step.starts)  # so that a backend without mixed batches or paged prefill can run it
    assert not sampling.plain and (sampling.positions >= sampling.prompt_lengths).all()
