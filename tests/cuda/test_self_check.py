"""The start-up comparison itself. `test_engine.py` tests what an engine does with its result."""

import pytest

from crosswind.runtime import TorchExecutor
from crosswind_cuda import sampler
from crosswind_cuda.executor import _UncheckedExecutor
from crosswind_cuda.self_check import why_kernels_fail
from tests.support.cuda import DEVICE, ON_GPU, make_setup
from tests.support.cuda_engine import interpret


@pytest.mark.slow
@pytest.mark.parametrize("has_penalties", [True, False])
def test_it_finds_a_sampler_that_leaves_out_the_penalties(monkeypatch, has_penalties):
    if not ON_GPU:
        interpret(monkeypatch)
    if not has_penalties:
        monkeypatch.setattr(sampler, "adjust", lambda logits, *rest: logits)
    setup = make_setup(max_num_seqs=4, max_tokens=64, vocab_size=1000)
    reason = why_kernels_fail(
        setup, lambda each: _UncheckedExecutor(each, DEVICE), lambda each: TorchExecutor(each, DEVICE)
    )
    assert reason is None if has_penalties else "sampler's tokens differ" in reason
