"""Today's families against transformers, in float32, through the whole engine."""

import pytest

from tests.support.oracle import Oracle
from tests.support.published import MODELS, write_published
from tests.support.reference import assert_greedy, generate, random_prompts, running

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", MODELS)
def test_ragged_chunked_cached_and_preempted_requests_match(tmp_path, name):
    oracle = Oracle(write_published(tmp_path, name))
    prompts = [[5] * 32 + tail for tail in random_prompts(0, 13, 70, 0, 1, 22)]
    options = {"num_gpu_blocks_override": 10, "max_num_batched_tokens": 75, "async_scheduling": True}
    with running(tmp_path, model_impl="native", max_model_len=160, preemption_mode="swap", **options) as engine:
        assert_greedy(oracle, prompts, generate(engine, prompts, max_tokens=20))
