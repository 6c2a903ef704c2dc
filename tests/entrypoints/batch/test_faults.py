"""A job whose engine or worker really dies."""

import signal
import subprocess
import sys

import pytest

from crosswind.entrypoints.batch.job import CRASHED
from tests.support import paced
from tests.support.batch_jobs import batch, read_rows, words, write_rows
from tests.support.front_end import small_tokenizer
from tests.support.ranks import descendants, wait_until_gone, workers
from tests.support.server import PATIENCE, paced_model, wait_for

pytestmark = pytest.mark.slow
CROSSWIND = (sys.executable, "-m", "crosswind")


def test_a_row_that_always_kills_the_engine_costs_only_itself(tmp_path):
    tokenizer = small_tokenizer("byte-level")
    tokenizer.save_pretrained(tmp_path)
    rows = [{"prompt": prompt} for prompt in ("a", "b", tokenizer.decode([paced.FATAL]), "c")]
    source, output = write_rows(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl"
    command = [*CROSSWIND, "batch", *paced_model(tmp_path), "-i", source, "-o", output, "--max-tokens", "2"]
    command += ["--chat", "--chat-template", "{{ messages[0].content }}"]

    def run(*flags):
        return subprocess.run([*command, *flags], env=paced.environment(tmp_path), timeout=PATIENCE).returncode

    assert [run("--one-at-a-time"), run()] == [-signal.SIGKILL, 3]
    assert [row.get("error") for row in read_rows(output)] == [None, None, f"Line 3: {CRASHED}", None]


def test_a_killed_worker_stops_the_job_which_then_resumes_with_each_request_once(model, tmp_path):
    body = {"prompt": "a", "max_tokens": 20, "ignore_eos": True}
    rows = [{"custom_id": number, "url": "/v1/completions", "body": body} for number in range(200)]
    source, output = write_rows(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl"
    command = [*CROSSWIND, *words(model, source, output, "-tp", 2, "--max-num-seqs", 1, "--cpu-threads", 1)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as job:
        try:
            wait_for(lambda: job.poll() is not None or (output.exists() and len(output.read_bytes().splitlines()) > 2))
            started = descendants(job.pid)
            workers(job.pid)[-1].kill()
            _, log = job.communicate(timeout=PATIENCE)
        finally:
            job.kill()
    wait_until_gone(started)
    assert job.returncode == 1 and "same command to resume" in log.splitlines()[-1] and "signal 9" in log

    *finished, _ = output.read_bytes().splitlines()
    output.write_bytes(output.read_bytes()[:-10])
    assert batch(model, source, output) == 0
    assert [record["custom_id"] for record in read_rows(output)] == list(range(200))
    assert output.read_bytes().splitlines()[: len(finished)] == finished  # a redone one would have another time
