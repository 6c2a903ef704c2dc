import math
import weakref
from array import array
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from crosswind.backend import Admission, Guidance, Masks, Step, StepResult
from crosswind.conformance import check
from crosswind.runtime import TorchDevice, TorchExecutor
from crosswind.runtime.executor import HEADROOM_BYTES
from crosswind.runtime.memory import largest_step
from tests.support.logged import logged_warnings
from tests.support.planted import Planted
from tests.support.reference import GREEDY

GIB = 1 << 30


@pytest.fixture
def executor(make_setup):
    executor = TorchExecutor(make_setup(max_num_seqs=4, max_num_batched_tokens=300), "cpu")
    executor.load()
    executor.allocate(4, 0)
    return executor


def prompt_step(token_ids, logits=1):
    return Step(
        [2], [0], [len(token_ids)], [logits], [Admission(2, token_ids, len(token_ids), GREEDY, 0)], [(2, 0, [3])]
    )


def test_a_step_reads_the_last_ones_token_before_the_host_has(executor):
    first, second = executor.submit(prompt_step([5, 6, 7])), executor.submit(Step([2], [3], [1], [1]))
    drawn, decoded = first.result().token_ids, second.result()
    whole = executor.submit(prompt_step([5, 6, 7, *drawn])).result()
    assert decoded.token_ids == whole.token_ids
    assert decoded.logprobs == pytest.approx(whole.logprobs, abs=1e-5)


def test_a_wrong_draft_is_replaced_by_the_token_that_was_drawn(executor):
    steps = [prompt_step([5, 6]), *(Step([2], [start], [1], [1]) for start in (2, 3, 4))]
    _, second, third, fourth = (executor.submit(step).result().token_ids[0] for step in steps)
    executor.submit(prompt_step([5, 6]))
    verified = executor.submit(Step([2], [2], [3], [3], new_tokens=[(2, 3, [second, (third + 1) % 100])])).result()
    assert verified.token_ids[:2] == [second, third]
    assert executor.submit(Step([2], [4], [1], [1])).result().token_ids == [fourth]


def test_a_guided_step_draws_within_the_mask_that_comes_later(executor):
    step = prompt_step([5, 6])
    step.guided = True
    future = executor.submit(step)
    executor.guide(Guidance(Masks(np.array([0]), np.array([[0, 1 << 9, 0, 0]], np.int32))))
    assert future.result().token_ids == [41] == executor.history[2, 2:3].tolist()


def test_the_tokens_of_many_rows_reach_their_places_together(executor):
    step = prompt_step([5, 6])
    step.new_tokens = [(3, 4, [7, 8]), (0, 0, array("I", [9])), (2, 1, []), (1, 2, array("I", [1, 2, 3]))]
    executor.submit(step).result()
    for row, position, token_ids in [*step.new_tokens, (2, 0, [5, 6])]:
        assert executor.history[row, position : position + len(token_ids)].tolist() == list(token_ids)


def test_a_step_may_have_no_result(executor):
    assert executor.submit(prompt_step([5, 6], logits=0)).result() == StepResult([], [], {})


def test_a_token_whose_embedding_is_nan_spoils_only_its_own_request(executor):
    executor.runner.decoder.embedding.weight[9] = math.nan
    healthy = executor.submit(prompt_step([5, 6])).result()
    assert math.isnan(executor.submit(prompt_step([1, 2, 9, 4])).result().logprobs[0])
    assert executor.submit(prompt_step([5, 6])).result() == healthy


def test_a_cache_that_cannot_be_had_names_the_options_that_size_it(executor):
    with pytest.raises(ValueError, match=r"does not fit\. Lower kv_cache_memory_bytes"):
        executor.allocate(1 << 46, 0)


def test_close_frees_the_weights_and_the_cache_and_may_be_repeated(executor):
    held = [weakref.ref(tensor) for tensor in (executor.runner.decoder.head.weight, executor.cache.kv_cache[0][0])]
    executor.close()
    executor.close()
    assert [reference() for reference in held] == [None, None]


class PretendAccelerator(TorchDevice):
    """10 GiB. Torch held 1 before the model came, and holds 3 after the largest step."""

    def __init__(self, free):
        super().__init__("cpu")
        host = TorchDevice("cpu")
        self.upload, self.upload_into, self.download = host.upload, host.upload_into, host.download
        self.is_host = False
        self.module = SimpleNamespace(
            set_device=lambda index: None,
            empty_cache=lambda: None,
            memory_reserved=iter([GIB, 3 * GIB]).__next__,
            mem_get_info=lambda: (free, 10 * GIB),
        )


def reserve(setup):
    return HEADROOM_BYTES + 2 * setup.max_logit_rows * setup.spec.vocab_size * 4


@pytest.mark.parametrize(("free", "spare"), [(7 * GIB, 3 * GIB), (GIB, GIB)])
def test_the_cache_gets_the_rest_of_its_share_but_no_more_than_is_free(make_setup, free, spare):
    executor = TorchExecutor(make_setup(gpu_memory_utilization=0.5, max_num_batched_tokens=300), "cpu")
    executor.device = PretendAccelerator(free)
    executor.load()
    profiling_cache = largest_step(executor.setup)[1] * executor.cache.bytes_per_block
    assert executor.cache_budget() == spare + profiling_cache - reserve(executor.setup)


def on_a_device_like(module):
    """A backend whose device has only what this one of torch's modules has. It computes on the host."""
    figures = {"driver_allocated_memory": GIB, "recommended_max_memory": 10 * GIB, "current_allocated_memory": 0}
    members = {name: lambda *_, name=name: figures.get(name) for name in module.__all__ if name != "Event"}

    class Executor(TorchExecutor):
        def __init__(self, setup, device):
            super().__init__(setup, device)
            self.device.is_host, self.device.module = False, SimpleNamespace(**members)

    return Planted(Executor, steps_in_flight=2)


@pytest.mark.slow
@pytest.mark.parametrize("module", [torch.mps, SimpleNamespace(__all__=())], ids=["mps", "nothing"])
def test_the_defaults_do_without_what_a_device_lacks(module):
    with logged_warnings() as warnings:
        check(on_a_device_like(module), parts=["cache", "memory"], models=["llama"]).assert_passed()
    assert any("kv_cache_memory_bytes" in warning for warning in warnings) == (module is not torch.mps)


def test_the_cache_gets_its_share_of_the_memory_that_mps_recommends(make_setup):
    executor = on_a_device_like(torch.mps).executor(make_setup(gpu_memory_utilization=0.5, max_num_batched_tokens=300))
    executor.load()
    profiling_cache = largest_step(executor.setup)[1] * executor.cache.bytes_per_block
    assert executor.cache_budget() == 5 * GIB + profiling_cache - reserve(executor.setup)


def test_weights_that_do_not_fit_are_a_plain_error(make_setup):
    class Cramped(TorchExecutor):
        @staticmethod
        def runner_class(setup, device):
            raise torch.OutOfMemoryError

    executor = Cramped(make_setup(), "cpu")
    with pytest.raises(ValueError, match="do not fit in the free memory"):
        executor.load()
    executor.close()
