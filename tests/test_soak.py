"""The server passes a minute of the soak test, and each of that test's checks can fail."""

import asyncio
import io
import json
import random
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image, ImageOps

from benchmarks.soak.answers import read_answer
from benchmarks.soak.clients import EVERY_KIND, Client
from benchmarks.soak.evidence import Check, Choice, Evidence, Fault, IdleState, Request
from benchmarks.soak.forms import CHAT_FORMS, FORMS
from benchmarks.soak.images import draw_picture, file_of
from benchmarks.soak.isolation import HeavyRequest, measure
from benchmarks.soak.refusals import CHAT
from benchmarks.soak.server import IMAGE_TOKEN, LOAD, Server
from benchmarks.soak.verdict import COUNTERS, JUDGED, WITH_IMAGES, judge

FAULTY_SERVER = """
import http.server, threading, time

class Handler(http.server.BaseHTTPRequestHandler):
    hoard, lock = [], threading.Lock()

    def do_GET(self):
        if self.path == "/hang":
            time.sleep(60)
        elif self.path == "/hoard":
            self.hoard.append(b"x" * (20 << 20))
        elif self.path == "/work":
            with self.lock:
                end = time.thread_time() + 0.4
                while time.thread_time() < end:
                    pass
            time.sleep(0.3)  # a thread that has ended can no longer be read, and the real server's threads live on
        elif self.path == "/descheduled":
            with self.lock:
                time.sleep(0.4)
        elif self.path == "/hoard-much":
            self.hoard.append(b"x" * (300 << 20))
        elif self.path == "/health":
            with self.lock:
                pass
        elif self.path == "/raise":
            raise RuntimeError("planted")
        self.send_response(500 if self.path == "/fail" else 200)
        self.end_headers()
        for name in ("num_requests_running", "num_requests_waiting", "cpu_cache_usage_perc"):
            self.wfile.write(f"vllm:{name} 0\\n".encode())
        self.wfile.write(b"vllm:kv_cache_usage_perc 0.01\\n")

server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
print(f"Serving at http://127.0.0.1:{server.server_port}", flush=True)
server.serve_forever()
"""


def failed(evidence):
    return {finding.check for finding in judge(evidence) if not finding.passed}


@pytest.fixture
def evidence():
    """That of a run in which all went well."""
    evidence = Evidence()
    evidence.exercised.update([*EVERY_KIND, *JUDGED, *WITH_IMAGES])
    metrics = dict.fromkeys(LOAD, 0) | dict.fromkeys(COUNTERS.values(), 1)
    evidence.idle_states = [IdleState(dict(metrics), {"server": 300, "engine": 400}) for _ in range(9)]
    assert not failed(evidence)
    return evidence


@pytest.fixture
def faulty(tmp_path):
    with Server([sys.executable, "-c", FAULTY_SERVER], tmp_path / "log", patience=30) as server:
        yield server


def ask(server, path, evidence):
    asyncio.run(Client("client", server, None, None, {}, evidence).ask(Request(path)))


@pytest.mark.slow
def test_the_server_holds_for_a_minute():
    command = [sys.executable, "-m", "benchmarks.soak", "--only", "mixed", "--minutes", "1", "--device", "cpu"]
    command += ["--sample", "200"]  # transformers is slow on recurrent layers
    run = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert run.returncode == 0 and "PASSED" in run.stdout, run.stdout + run.stderr


@pytest.mark.parametrize("path", ["/fail", "/raise"])
def test_a_5xx_or_a_broken_connection_fails(faulty, evidence, path):
    ask(faulty, path, evidence)
    assert failed(evidence) == {Check.SERVER_ERRORS}


def test_a_failure_that_no_client_stayed_to_see_fails(evidence):
    evidence.idle_states[-1].metrics["request_success_total:error"] = 1
    assert failed(evidence) == {Check.SERVER_ERRORS}


def test_a_hang_fails(faulty, evidence):
    faulty.patience = 0.05
    ask(faulty, "/hang", evidence)
    assert failed(evidence) == {Check.HANGS}


def test_a_block_that_is_held_when_idle_fails(faulty, evidence):
    evidence.idle_states[0] = asyncio.run(faulty.idle_state(seconds=0))
    assert failed(evidence) == {Check.BLOCKS}


def test_a_server_that_hoards_memory_fails(faulty, evidence):
    for state in evidence.idle_states[3:]:
        ask(faulty, "/hoard", evidence)
        state.memory = asyncio.run(faulty.idle_state(seconds=0)).memory
    assert failed(evidence) == {Check.MEMORY}


@pytest.mark.parametrize(
    ("sizes", "flat"),
    [
        (range(400, 490, 10), False),
        ([100, 200, 300, 400, 400, 400, 400, 400, 400], True),
        ([400, 400, 400, 400, 400, 400, 400, 400, 900], True),
    ],
)
def test_steady_growth_fails_but_a_warm_up_or_one_spike_does_not(evidence, sizes, flat):
    for state, size in zip(evidence.idle_states, sizes, strict=True):
        state.memory["engine"] = size
    assert failed(evidence) == (set() if flat else {Check.MEMORY})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "check", "fails"),
    [
        ("/work", Check.PAUSES, True),
        ("/descheduled", Check.PAUSES, False),
        ("/hoard-much", Check.REQUEST_MEMORY, True),
        ("/hoard", Check.REQUEST_MEMORY, False),
        ("/fail", Check.SERVER_ERRORS, True),
    ],
)
def test_a_heavy_request_fails_by_its_cpu_time_or_memory_and_not_by_wall_time(
    faulty, evidence, monkeypatch, path, check, fails
):
    monkeypatch.setattr("benchmarks.soak.isolation.SETTLE_SECONDS", 0.03)
    asyncio.run(measure(faulty, HeavyRequest("heavy", [Request(path)]), None, evidence))
    assert (check in failed(evidence)) == fails


def test_a_traceback_and_an_unclean_exit_each_fail(faulty, evidence):
    ask(faulty, "/raise", Evidence())
    faulty.stop(evidence)
    assert failed(evidence) == {Check.PROCESS} and evidence.fault_counts[Check.PROCESS] == 2


def test_whatever_was_never_exercised_fails(evidence):
    for counts, names in (
        (evidence.exercised, [*EVERY_KIND, *JUDGED, *WITH_IMAGES]),
        (evidence.idle_states[-1].metrics, COUNTERS.values()),
    ):
        for name in names:
            counts[name] = 0
            assert failed(evidence) == {Check.COVERAGE}
            counts[name] = 1


def fault_in(request, status=200, tokens=2, finish_reason="stop", **message):
    choice = {"index": 0, "token_ids": [7] * tokens, "logprobs": None, "finish_reason": finish_reason}
    data = json.dumps({"choices": [choice | {"message": message}], "usage": {"completion_tokens": tokens}})
    try:
        read_answer(request, status, data.encode(), None)
    except Fault as fault:
        return fault.check
    return None


@pytest.mark.parametrize("kind", FORMS | CHAT_FORMS)
def test_an_output_without_its_form_fails(kind):
    _, form = (FORMS | CHAT_FORMS)[kind](random.Random(0))
    call = {"id": "1", "function": {"name": "order", "arguments": '{"size": "small", "counts": [100]}'}}
    assert fault_in(Request(CHAT, {"max_tokens": 4}, form=form), content="[]", tool_calls=[call]) is Check.FORMS


@pytest.mark.parametrize(
    ("fields", "answer"),
    [
        ({}, {"status": 400}),
        ({}, {"tokens": 5}),
        ({}, {"finish_reason": "length"}),
        ({}, {"finish_reason": None}),
        ({"n": 2}, {}),
        ({"stream": True}, {}),
        ({"logprobs": True}, {}),
        ({"prompt": [5], "echo": True}, {}),
        ({"stop_token_ids": [7]}, {}),
        ({"allowed_token_ids": [8]}, {}),
    ],
)
def test_an_answer_that_does_not_fit_its_request_fails(fields, answer):
    assert fault_in(Request(CHAT, {"max_tokens": 4})) is None
    assert fault_in(Request(CHAT, {"max_tokens": 4} | fields), **answer) is Check.ANSWERS


def test_an_error_within_a_stream_fails():
    with pytest.raises(Fault) as caught:
        read_answer(Request(CHAT, {"stream": True}), 200, b'data: {"error": {}}\n\ndata: [DONE]\n\n', None)
    assert caught.value.check is Check.SERVER_ERRORS


@pytest.mark.slow
@pytest.mark.parametrize(
    ("results", "check"),
    [([(0, 0.1), (1, 0.9)], Check.ANSWERS), ([(1, 0.9)], Check.ANSWERS), ([(1, 0.9), (0, 0.11)], Check.REFERENCE)],
)
def test_a_ranking_that_is_unsorted_short_or_off_fails(results, check):
    from benchmarks.soak.scoring import check_scores

    answer = {"results": [{"index": index, "relevance_score": score} for index, score in results]}
    with pytest.raises(Fault) as caught:
        check_scores("/rerank", [0.1, 0.9], answer)
    assert caught.value.check is check


@pytest.mark.slow
def test_an_answer_that_strays_from_transformers_fails(tmp_path):
    import torch

    from benchmarks.soak.models import write_hybrid_model
    from benchmarks.soak.reference import Reference

    reference = Reference(write_hybrid_model(tmp_path / "model"), takes_images=True)
    _, picture = draw_picture(random.Random(0), reference.image_processor)
    prompt, output, logprobs = [*range(300, 340), *reference.tokenizer.encode(IMAGE_TOKEN * picture.tokens), 5], [], []
    for _ in range(8):
        best = reference.logits(torch.tensor(prompt + output), "ash", [picture])[-1].log_softmax(-1).max(-1)
        output.append(int(best.indices))
        logprobs.append(float(best.values))

    def strays(adapter="ash", prompt=prompt, output=output, logprobs=(), picture=picture, **body):
        evidence, request = Evidence(), Request(CHAT, body, {"greedy"}, adapter=adapter, pictures=[picture])
        reference.judge(request, Choice(prompt, output, logprobs=list(logprobs)), evidence)
        return Check.REFERENCE in failed(evidence)

    assert not strays(logprobs=logprobs)
    assert strays(logprobs=[*logprobs[:-1], logprobs[-1] - 0.003])
    assert strays(output=[*output[:-1], output[-1] ^ 1])
    assert strays(adapter=None) and strays(adapter="birch")
    assert strays(prompt=[*range(16), *prompt[16:]])  # as after one wrong block
    mirrored = file_of(ImageOps.mirror(Image.open(io.BytesIO(picture.file))), "PNG")
    assert strays(logprobs=logprobs, picture=picture._replace(file=mirrored))
    assert strays(logit_bias={"5": 30}) and strays(frequency_penalty=-20)
