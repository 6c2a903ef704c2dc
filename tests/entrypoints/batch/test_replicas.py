"""`--data-parallel-size`, on real Ray."""

import random
import subprocess
import sys
import time

import pytest

from tests.support.batch_jobs import batch, words, write_rows
from tests.support.ranks import assert_only_loopback, descendants, ray_environment, short_folder, wait_until_gone
from tests.support.server import wait_for


@pytest.mark.slow
def test_a_lost_engine_is_restarted_and_a_killed_job_resumes_to_one_engines_output(model, tmp_path):
    rng = random.Random(0)
    rows = [{"id": index, "prompt": "the dog", "max_tokens": rng.randint(1, 12)} for index in range(1500)]
    source = write_rows(tmp_path / "in.jsonl", [*rows[:5], "broken", *rows[5:]])
    output, expected, log = (tmp_path / name for name in ("out.jsonl", "expected.jsonl", "log"))
    assert batch(model, source, expected) == 3

    def engines():
        return [process for process in descendants(job.pid) if process.name().startswith("ray::Replica")]

    def written():
        assert job.poll() is None, log.read_text()
        return output.stat().st_size if output.exists() else 0

    command = [sys.executable, "-m", "crosswind", *words(model, source, output, "-dp", 2, "--max-num-seqs", 8)]
    with short_folder() as folder, log.open("w") as file:
        with subprocess.Popen(command, stdout=file, stderr=file, env=ray_environment(folder)) as job:
            try:
                while not written():
                    time.sleep(0.02)
                lost, other = engines()
                other.suspend()  # so that the job cannot end before the lost one is back
                lost.kill()
                wait_for(lambda: set(engines()) - {lost, other})
                other.resume()
                wait_for(lambda: written() > expected.stat().st_size // 3)
                started = descendants(job.pid)
                assert_only_loopback(started)
            finally:
                job.kill()
        wait_until_gone(started)
    assert "An engine was lost" in log.read_text() and output.stat().st_size < expected.stat().st_size
    assert batch(model, source, output) == 3
    assert output.read_bytes() == expected.read_bytes()
