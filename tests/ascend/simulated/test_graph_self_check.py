"""The child process that tries a graph before an engine relies on one."""

import json
import os

import pytest
import torch_npu

from crosswind import LLM
from crosswind_ascend.graphs import capture, self_check
from crosswind_ascend.graphs.self_check_main import GraphSelfCheck
from tests.ascend.simulator import graphs
from tests.ascend.workload import CRAMPED, assert_follows
from tests.support.oracle import Oracle

CHILD = """
import os, signal, time
from multiprocessing.connection import Connection

def main(device_index, parent):
    with open({log!r}, "a") as log:
        print(os.getpid(), file=log)
    send = Connection(parent.detach()).send
    {body}
"""


@pytest.fixture
def child(tmp_path, monkeypatch):
    """Puts a few statements in place of the self-check's model. The function returned gives the children's ids."""
    log = tmp_path / "children"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(self_check, "CHILD", "stand_in")

    def install(body):
        (tmp_path / "stand_in.py").write_text(CHILD.format(log=str(log), body=body))
        return lambda: log.read_text().split()

    return install


def test_the_real_self_check_passes():
    assert self_check.why_graphs_fail(0) is None


def test_the_self_check_notices_an_update_that_torch_npu_ignores(monkeypatch):
    comparison = GraphSelfCheck(0)
    assert comparison.why_replays_differ() is None
    monkeypatch.setattr(capture, "KV_LENGTHS", "actual_seq_length_kv")
    monkeypatch.setattr(graphs, "require", lambda condition, rule: None)  # a real card would not object either
    assert "differ from the eager ones" in comparison.why_replays_differ()


def test_the_self_check_notices_a_graph_that_serves_only_contexts_like_those_of_its_capture(monkeypatch):
    real = capture.UpdatableGraph.replay
    monkeypatch.setattr(
        capture.UpdatableGraph,
        "replay",
        lambda graph, calls: real(graph, [[min(length, 4096) for length in lengths] for lengths in calls]),
    )
    assert "differ from the eager ones" in GraphSelfCheck(0).why_replays_differ()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("time.sleep(600)", "did not answer within"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "was ended by signal 9"),
        ("send('got wrong logits.')", "got wrong logits"),
    ],
    ids=["hangs", "crashes", "differs"],
)
def test_after_a_bad_replay_engines_run_eagerly_with_a_warning(body, message, child, tiny, warnings, monkeypatch):
    children = child(f"send(None); {body}")
    if "sleep" in body:
        monkeypatch.setattr(self_check, "REPLAY_SECONDS", 0.1)
    graphs.counts.clear()
    with LLM(tiny(), device="npu", dtype="float16", skip_tokenizer_init=True, **CRAMPED) as llm:
        assert_follows(llm, Oracle(tiny()), [[5, 6, 7]], tolerance=0.05, max_tokens=4)
    assert not graphs.counts
    (warning,) = warnings
    assert message in warning and self_check.why_graphs_fail(0) in warning
    (pid,) = children()
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid), 0)


def test_it_runs_again_only_for_other_versions_or_when_its_file_is_lost(child, tmp_path, monkeypatch):
    children = child("send(None); send(None)")

    def count_after_two_starts():
        assert self_check.why_graphs_fail(0) is self_check.why_graphs_fail(0) is None
        return len(children())

    assert count_after_two_starts() == 1
    (path,) = tmp_path.glob("cache/crosswind/*")
    assert json.loads(path.read_text())["versions"]["CANN"] == "9.1.0"
    path.write_text('{"versions": {')
    assert count_after_two_starts() == 2
    monkeypatch.setattr(torch_npu, "__version__", "2.14.0")
    assert count_after_two_starts() == 3
    monkeypatch.setenv("TASK_QUEUE_ENABLE", "1")
    assert count_after_two_starts() == 4
    monkeypatch.setenv("XDG_CACHE_HOME", str(path))  # no folder can be made in a file
    assert count_after_two_starts() == 6


def test_a_child_that_cannot_start_is_not_held_against_the_versions(child):
    child("send('ran out of memory.')")
    assert "could not start: its process ran out of memory" in self_check.why_graphs_fail(0)
    child("send(None); send(None)")
    assert self_check.why_graphs_fail(0) is None
