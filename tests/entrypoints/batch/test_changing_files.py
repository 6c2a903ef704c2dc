"""Another program changes a job's files while the job runs."""

import csv
import gzip
import io
import itertools
import json
import os
import random
from collections import deque
from types import SimpleNamespace

import pyarrow.parquet
import pytest

from crosswind.entrypoints import batch as command
from crosswind.entrypoints.batch import snapshot, store
from crosswind.entrypoints.batch.progress import ProgressLine
from crosswind.entrypoints.parser import Parser
from tests.support.batch_jobs import batch, read_rows, write_rows

FORMATS = ("jsonl", "csv", "txt", "jsonl.gz", "parquet")
PROMPTS = [f"row {number:03} {random.Random(number).getrandbits(128):032x}" for number in range(40)]


def write_input(path, prompts):
    rows = [{"prompt": prompt} for prompt in prompts]
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, row_group_size=8, compression="none")
    elif path.suffix == ".csv":
        csv.writer(text := io.StringIO()).writerows([("id", "prompt"), *enumerate(prompts)])
        path.write_text(text.getvalue())
    else:
        write_rows(path, prompts if path.suffix == ".txt" else rows)
    if path.suffix == ".gz":
        path.write_bytes(gzip.compress(path.read_bytes(), compresslevel=0, mtime=0))
    return path


def rewrite(path, data):
    """In place, and with the same modification time."""
    before = path.stat()
    with path.open("r+b") as file:
        file.write(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def replace(path, data):
    (saved := path.with_name("saved")).write_bytes(data)
    saved.replace(path)


def append(path, data):
    with path.open("ab") as file:
        file.write(data)


def sort_in_place(path):
    rewrite(path, b"".join(sorted(path.read_bytes().splitlines(keepends=True), reverse=True)))


def flip_a_bit(path, rng):
    if data := bytearray(path.read_bytes()):
        data[rng.randrange(len(data))] ^= 1
        rewrite(path, data)


CHANGES = {
    "deleted": lambda path, rng: path.unlink(),
    "saved by an editor": lambda path, rng: replace(path, path.read_bytes()),
    "replaced by a part": lambda path, rng: replace(path, path.read_bytes()[: rng.randint(0, path.stat().st_size)]),
    "truncated": lambda path, rng: os.truncate(path, rng.randint(0, path.stat().st_size)),
    "appended to": lambda path, rng: append(path, rng.choice([b"x", b'{"prompt": "late"}\n'])),
    "sorted": lambda path, rng: sort_in_place(path),
    "one bit flipped": flip_a_bit,
}


class StandInJobs:
    """Runs the real command, with a stand-in for the engine that calls `on_tick` wherever an engine would take time."""

    def __init__(self, monkeypatch):
        self.on_tick, self.failing, self.read_ahead = lambda: None, False, 0
        config = SimpleNamespace(model="model")
        launch = SimpleNamespace(setup=SimpleNamespace(pooling=None, folder=None, config=config), classifier=None)
        monkeypatch.setattr(command, "prepare", lambda *_, **__: self.on_tick() or launch)
        monkeypatch.setattr(command, "model_digest", lambda *_: "digest")
        monkeypatch.setattr(command, "BatchRunner", lambda *_: self.on_tick() or self)
        monkeypatch.setattr(snapshot, "BLOCK_SIZE", 256)
        monkeypatch.setattr(os, "fsync", lambda _: None)
        self.digests, self.close = {}, lambda: None
        self._parser = Parser()
        command.add_arguments(self._parser)

    def process(self, rows):
        waiting = deque()
        for row in itertools.chain(rows, [None] * self.read_ahead):
            waiting.append(row)
            if len(waiting) > self.read_ahead and (row := waiting.popleft()):
                self.on_tick()
                failed = row.error or (self.failing and row.number % 3 == 0)
                yield row.cells | ({"error": "no"} if failed else {"completion": row.cells["prompt"].upper()})
        self.on_tick()

    def run(self, source, output, *words):
        """The exit status, or the error's message."""
        try:
            return command.run(self._parser.parse_args(["model", "-i", str(source), "-o", str(output), *words]))
        except (ValueError, OSError) as error:
            return str(error)


@pytest.fixture
def jobs(monkeypatch):
    return StandInJobs(monkeypatch)


def at_tick(number, action):
    ticks = itertools.count()

    def on_tick():
        if next(ticks) == number:
            action()

    return on_tick


@pytest.mark.slow
@pytest.mark.parametrize("target", ["input", "output", "job", "retry"])
def test_no_change_at_any_moment_costs_a_row_in_silence(jobs, tmp_path, monkeypatch, target):
    expected = {}
    for format in FORMATS:
        assert jobs.run(write_input(tmp_path / f"in.{format}", PROMPTS), tmp_path / f"{format}.out") == 0
        expected[format] = (tmp_path / f"{format}.out").read_bytes()
        assert [row["prompt"] for row in read_rows(tmp_path / f"{format}.out")] == PROMPTS
    results = set()
    for seed, (change, format, _) in enumerate(itertools.product(CHANGES, FORMATS, range(3))):
        rng = random.Random(f"{target} {seed}")
        monkeypatch.setattr(store, "CHECK_INTERVAL", rng.choice([0, 1000]))
        (folder := tmp_path / str(seed)).mkdir()
        results.add(run_with_a_change(jobs, folder, rng, target, change, format, expected[format]) == 0)
    assert results == ({True} if target == "job" else {True, False})


def run_with_a_change(jobs, folder, rng, target, change, format, expected):
    source, output = write_input(folder / f"in.{format}", PROMPTS), folder / "out.jsonl"
    path = {"input": source, "output": output}.get(target, folder / f"out.jsonl.{target}")
    original, case = source.read_bytes(), f"{folder.name}: {format}, {change}"
    earlier_run = "failed" if target == "retry" else rng.choice([None, "interrupted", "failed"])
    words = ["--retry-failed"] + ["--one-at-a-time"] * (rng.random() < 0.2)

    jobs.on_tick, jobs.failing, jobs.read_ahead = lambda: None, earlier_run == "failed", rng.choice([0, 3, 50])
    if earlier_run:
        assert jobs.run(source, output) in (0, 3)
        os.truncate(output, rng.randrange(300, output.stat().st_size - 300))

    def apply():
        if path.exists():
            CHANGES[change](path, rng)

    jobs.on_tick, jobs.failing = at_tick(rng.randrange(6 if target == "retry" else 30), apply), False
    result = jobs.run(source, output, *words)
    jobs.on_tick = lambda: None

    if result == 0:
        assert output.read_bytes() == expected, case
        assert not source.exists() or source.read_bytes() == original, case
    elif target == "input":
        assert "the input changed" in result and str(source) in result, case
        lines = output.read_bytes().split(b"\n")[:-1] if output.exists() else []
        assert all(
            line == right or b'"error"' in line for line, right in zip(lines, expected.splitlines(), strict=False)
        )
        assert not lines or "another input" in jobs.run(source, output, *words), case
    else:
        assert f"{path} was changed" in result, case

    source.write_bytes(original)
    before = output.read_bytes() if output.exists() else b""
    if (second := jobs.run(source, output, *words)) != 0:
        # Only a line that another program wrote stands in the way. The job keeps it, and its advice works.
        assert target == "output" and change in ("appended to", "sorted", "one bit flipped"), case
        assert output.read_bytes() == before and "remove that line and all after it" in second, case
        output.write_bytes(b"".join(before.splitlines(keepends=True)[: int(second.split()[1]) - 1]))
        assert jobs.run(source, output, *words) == 0, case
    if (target, change) == ("output", "one bit flipped"):  # the user was told, and an edited answer is theirs to keep
        assert [row["prompt"] for row in read_rows(output)] == PROMPTS, case
    else:
        assert output.read_bytes() == expected, case
    return result


def test_a_job_stops_at_its_next_check_once_its_output_is_gone(jobs, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "CHECK_INTERVAL", 0)
    source, output, ticks = write_input(tmp_path / "in.jsonl", PROMPTS), tmp_path / "out.jsonl", []
    delete = at_tick(10, output.unlink)
    jobs.on_tick = lambda: ticks.append(delete())
    assert f"{output} was changed" in jobs.run(source, output) and len(ticks) == 11


@pytest.mark.parametrize("tick", [1, 10])
def test_a_job_that_was_started_over_meanwhile_is_left_alone(jobs, tmp_path, tick):
    source, output = write_input(tmp_path / "in.jsonl", PROMPTS), tmp_path / "out.jsonl"

    def start_over():
        for path in tmp_path.glob("out.*"):
            path.unlink()
        assert jobs.run(source, output, "--seed", "7") == 0

    jobs.on_tick = at_tick(tick, start_over)
    assert f"{output} was changed" in jobs.run(source, output)
    assert json.loads((tmp_path / "out.jsonl.job").read_text())["settings"]["seed"] == 7
    assert jobs.run(source, output, "--seed", "7") == 0 and len(read_rows(output)) == len(PROMPTS)


def test_a_job_file_that_was_deleted_is_locked_again(jobs, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "CHECK_INTERVAL", 0)
    source, output, second = write_input(tmp_path / "in.jsonl", PROMPTS), tmp_path / "out.jsonl", []
    delete = at_tick(5, (tmp_path / "out.jsonl.job").unlink)
    start_another = at_tick(10, lambda: second.append(jobs.run(source, output)))
    jobs.on_tick = lambda: delete() or start_another()
    assert jobs.run(source, output) == 0 and second[0].startswith("Another job is writing")


def test_a_parquet_file_that_changes_between_its_row_groups_stops_the_job(jobs, tmp_path):
    prompts = [f"{number:01000}" for number in range(200)]
    source, output = write_input(tmp_path / "in.parquet", prompts), tmp_path / "out.jsonl"
    jobs.on_tick = at_tick(5, lambda: write_input(source, prompts[::-1]))
    assert jobs.run(source, output).startswith("The job stopped because the input changed")
    written = [row["prompt"] for row in read_rows(output)]
    assert written == prompts[: len(written)] and 0 < len(written) < 200


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "name", "change"),
    [
        ("columns", "out.jsonl", lambda path: replace(path, path.read_bytes())),
        ("columns", "out.jsonl", os.unlink),
        ("columns", "in.jsonl", sort_in_place),
        ("columns", "in.jsonl", lambda path: append(path, b'{"prompt": "late"}\n')),
        ("openai", "in.jsonl", sort_in_place),
    ],
    ids=["output replaced", "output deleted", "input sorted", "input appended to", "requests sorted"],
)
def test_with_a_real_engine(model, tmp_path, monkeypatch, capsys, kind, name, change):
    body = {"url": "/v1/completions", "body": {"prompt": "a"}} if kind == "openai" else {"prompt": "a"}
    source = write_rows(tmp_path / "in.jsonl", [{"custom_id": f"{number:03}"} | body for number in range(400)])
    output, original = tmp_path / "out.jsonl", source.read_bytes()
    words = "--max-tokens", 1, "--max-num-seqs", 8
    monkeypatch.setattr(snapshot, "BLOCK_SIZE", 4096)
    with monkeypatch.context() as patch:
        on_row = at_tick(8, lambda: change(tmp_path / name))
        patch.setattr(ProgressLine, "advance", lambda *_: on_row())
        assert batch(model, source, output, *words) == 1
    error = capsys.readouterr().err.splitlines()[-1]
    assert str(tmp_path / name) in error and ("the input changed" in error) == (name == "in.jsonl")

    source.write_bytes(original)
    assert batch(model, source, output, *words) == 0
    assert [row["custom_id"] for row in read_rows(output)] == [f"{number:03}" for number in range(400)]
