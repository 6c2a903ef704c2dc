"""The simulator replays what was captured, and each rule of capture can fail."""

import pytest
import torch
import torch_npu

from crosswind_ascend.graphs import capture
from crosswind_ascend.graphs.capture import UpdatableGraph
from tests.ascend.simulator import graphs
from tests.ascend.simulator.fused_ops import CAUSAL_MASK, WrongCall


@pytest.fixture(autouse=True)
def release_the_device():
    yield
    graphs.State.unfinished.clear()


def captured(function):
    return UpdatableGraph(function, torch.npu.graph_pool_handle(), torch.npu.Stream())


@pytest.fixture
def attention():
    """A graph whose output is the mean of the positions that one query sees."""
    keys, mask = torch.zeros(1, 128, 64).half().npu(), CAUSAL_MASK.npu()
    values, table = keys + torch.arange(128).half().npu()[:, None], torch.zeros(1, 1).int().npu()

    def attend():
        return torch_npu.npu_fused_infer_attention_score(
            keys[:, :1].clone(),
            keys,
            values,
            atten_mask=mask,
            actual_seq_lengths=[1],
            actual_seq_lengths_kv=[1],
            block_table=table,
            input_layout="TND",
            sparse_mode=3,
            block_size=128,
        )[0]

    yield captured(attend)


def test_a_capture_computes_nothing_and_a_replay_sees_new_data_but_no_new_host_values():
    total, step, factors = torch.zeros(2).npu(), torch.ones(2).npu(), [2]
    graph = captured(lambda: total.add_(step) * factors[0])
    assert total.tolist() == [0, 0] and graph._output.isnan().all()
    assert graph.replay([]).tolist() == [2, 2]
    step.fill_(10)
    factors[0] = 3
    assert graph.replay([]).tolist() == [22, 22]


def test_each_replay_gets_its_own_lengths(attention):
    means = [attention.replay([[length]]).clone() for length in (5, 9)]
    assert [mean[0, 0, 0].item() for mean in means] == [2, 4]


def on_the_default_stream(x):
    with torch.npu.stream(torch.npu.default_stream()):
        return x + 1


@pytest.mark.parametrize(
    ("function", "rule"),
    [
        (lambda x: x.sum().item(), "may not wait"),
        (lambda x: x.nonzero(), "may not wait"),
        (lambda x: x.copy_(torch.ones(2).pin_memory()), "may not wait"),
        (lambda x: torch.npu.synchronize(), "may not wait"),
        (lambda x: torch.npu.current_stream().synchronize(), "may not wait"),
        (lambda x: torch.npu.current_stream().record_event().synchronize(), "may not wait"),
        (lambda x: torch.npu.current_stream().query(), "may not query"),
        (lambda x: x.tolist(), "not pinned"),
        (lambda x: x.copy_(torch.ones(2), non_blocking=True), "not pinned"),
        (on_the_default_stream, "another stream"),
    ],
)
def test_what_a_capture_may_not_do_fails(function, rule):
    x = torch.ones(2).npu()
    with pytest.raises(WrongCall, match=rule):
        captured(lambda: function(x))
    assert torch.npu.current_stream() == torch.npu.default_stream() and (x + 1).tolist() == [2, 2]


def test_memory_must_outlive_the_graph():
    inputs = [torch.ones(2).npu()]
    graph = captured(lambda: inputs[0] * 2 + 1)
    assert graph.replay([]).tolist() == [3, 3]
    inputs.clear()
    with pytest.raises(WrongCall, match="has been freed"):
        graph.replay([])


def test_a_misspelt_update_key_is_caught(attention, monkeypatch):
    monkeypatch.setattr(capture, "KV_LENGTHS", "actual_seq_length_kv")
    with pytest.raises(WrongCall, match=r"no argument .*actual_seq_length_kv"):
        attention.replay([[5]])


@pytest.mark.parametrize("then", [torch.npu.synchronize, lambda: torch.ones(1, device="npu")])
def test_a_replay_without_an_update_hangs(then, attention):
    attention._graph.replay()
    with pytest.raises(WrongCall, match="hangs for lack of an update"):
        then()


def test_an_update_must_wait_for_the_previous_replay(attention, monkeypatch):
    attention.replay([[5]])
    monkeypatch.setattr(torch.npu.Stream, "wait_stream", lambda stream, other: None)
    with pytest.raises(WrongCall, match="may reach the previous replay"):
        attention.replay([[6]])


def test_an_update_may_change_only_the_lengths(attention):
    attention._graph.replay()
    with pytest.raises(WrongCall, match=r"sparse_mode.* other kernels"):
        attention._graph.update([{"sparse_mode": 4}])
