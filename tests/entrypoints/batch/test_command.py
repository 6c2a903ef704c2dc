import fcntl
import os
import pty
import random
import re
import resource
import shutil
import signal
import struct
import subprocess
import sys
import termios
import time
from contextlib import suppress
from pathlib import Path

import pytest

from crosswind import SamplingParams
from crosswind.entrypoints.batch.handler import row_seed
from crosswind.entrypoints.cli import main
from tests.support.batch_jobs import ENGINE, batch, read_rows, words, write_rows
from tests.support.front_end import cpu_llm, greedy
from tests.support.logged import logged_warnings

HI = [{"role": "user", "content": "Hi"}]
pytestmark = pytest.mark.slow


def test_rows_get_what_generate_gives_them_or_their_own_error(model, tmp_path, capsys):
    rows = [
        {"id": "007", "prompt": "你好"},
        '{"prompt": broken',
        {"messages": HI, "max_tokens": 3, "temperature": 0},
        {"prompt": "a " * 100},
        {"prompt": "a", "top_p": 7},
    ]
    source, output = write_rows(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl"
    assert batch(model, source, output, "--seed", 5, "--top-k", 20, "--ignore-eos") == 3

    with cpu_llm(model) as llm:
        (first,) = llm.generate("你好", SamplingParams(seed=row_seed(5, 0), top_k=20, max_tokens=None, ignore_eos=True))
        (chat,) = llm.chat(HI, SamplingParams(temperature=0, max_tokens=3, ignore_eos=True))
    plain, broken, answered, too_long, wrong = read_rows(output)
    assert plain == rows[0] | {
        "completion": first.outputs[0].text,
        "finish_reason": "length",
        "prompt_tokens": 7,
        "completion_tokens": 64 - 7,
    }
    assert answered["completion"] == chat.outputs[0].text
    assert list(broken) == ["error"] and broken["error"].startswith("Line 2: It is not JSON")
    assert too_long["error"].startswith("Line 4: The prompt has") and wrong["error"].startswith("Line 5: top_p")
    assert "5 rows: 3 failed, 2 cut at the length limit" in capsys.readouterr().err


def test_an_overridden_length_is_the_default_but_the_models_own_is_not(model, tmp_path):
    model = Path(shutil.copytree(model, tmp_path / "model"))
    (model / "generation_config.json").write_text('{"max_new_tokens": 2}')
    source = write_rows(tmp_path / "in.jsonl", [{"prompt": "你好"}, {"prompt": "你好", "max_tokens": 5}])
    for name, flags, length in (
        ("own", [], 64 - 7),
        ("set", ["--override-generation-config", '{"max_new_tokens": 3}'], 3),
    ):
        assert batch(model, source, tmp_path / name, "--ignore-eos", *flags) == 0
        assert [row["completion_tokens"] for row in read_rows(tmp_path / name)] == [length, 5]


def test_an_input_column_is_never_overwritten_nor_taken_for_a_failure(model, tmp_path):
    source, output = tmp_path / "in.csv", tmp_path / "out.jsonl"
    source.write_text("Text;completion;error;output_error\nthe dog;gold;none;x\n")
    command = ["run-batch", "--model", model, "-i", str(source), "-o", str(output), *ENGINE, "--template", "a {text}"]
    assert main(command) == 0 and main([*command, "--retry-failed"]) == 0
    (row,) = read_rows(output)
    assert (row["completion"], row["error"], row["output_error"]) == ("gold", "none", "x") and row["output_completion"]


def test_a_column_that_overrides_a_flag_gets_a_warning_and_can_be_kept_as_data(model, tmp_path):
    (source := tmp_path / "in.csv").write_text("prompt,Temperature\nthe dog,1.9\n")
    flags = "--temperature", 0, "--max-tokens", 8, "--ignore-eos"
    with logged_warnings() as warnings:
        assert batch(model, source, tmp_path / "sampled", *flags) == 0
        (warning,) = warnings
        assert batch(model, source, tmp_path / "data", *flags, "--data-columns", "Temperature") == 0
    assert warnings == [warning] and re.search("override --temperature: 'Temperature'.*--data-columns", warning)
    with cpu_llm(model) as llm:
        text = llm.generate("the dog", greedy(max_tokens=8, ignore_eos=True))[0].outputs[0].text
    (sampled,), (data,) = read_rows(tmp_path / "sampled"), read_rows(tmp_path / "data")
    assert sampled["completion"] != data["completion"] == text and data["Temperature"] == "1.9"


def test_a_prompt_that_is_cut_to_fit_leaves_room_for_the_output(model, tmp_path):
    rows = [{"prompt": "a " * 100}, {"prompt": "a " * 100, "max_tokens": 20}, {"prompt": "你好", "max_tokens": 64}]
    source, output = write_rows(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl"
    assert batch(model, source, output, "--truncate-prompt-tokens", -1, "--max-tokens", 10, "--ignore-eos") == 0
    assert [(row["prompt_tokens"], row["completion_tokens"]) for row in read_rows(output)] == [
        (54, 10),
        (44, 20),
        (7, 57),
    ]


def test_numbers_are_copied_as_written_also_by_a_retry(model, tmp_path):
    start = '{"prompt": "a", "top_p": 0.50, "x": [1e999, 0.12345678901234567890123, {"y": -0}], "z": NaN'
    source, output = write_rows(tmp_path / "in.jsonl", [start + "}", "broken"]), tmp_path / "out.jsonl"
    for flags in ([], ["--retry-failed"]):
        assert batch(model, source, output, "--max-tokens", 1, *flags) == 3
        assert output.read_text("utf-8").startswith(start + ', "completion": ')


def test_control_characters_of_a_row_never_reach_the_terminal(model, tmp_path, capsys):
    bad = "\x1b]0;title\x07\x9b2J\u202e"
    source, output = write_rows(tmp_path / "in.jsonl", [bad, {"prompt": "a"}]), tmp_path / "out.jsonl"
    with logged_warnings() as warnings:
        assert batch(model, source, output, "--max-tokens", 1) == 3
    assert batch(model, write_rows(source, [bad]), tmp_path / "refused.jsonl") == 1
    *_, summary, refusal = capsys.readouterr().err.splitlines()
    assert all(text.endswith(r"\x1b]0;title\x07\x9b2J\u202e") for text in (warnings[0], summary, refusal))
    assert read_rows(output)[0]["error"].endswith(bad)


def test_it_resumes_with_other_resources_but_not_as_another_job(model, tmp_path, capsys):
    source, output = write_rows(tmp_path / "in.jsonl", [{"prompt": "a", "text": "b"}] * 4), tmp_path / "out.jsonl"
    assert batch(model, source, output) == 0
    whole = output.read_bytes()
    assert len(set(whole.splitlines())) == 4  # each row has its own seed
    output.write_bytes(half := whole[: len(whole) // 2])

    moved, retrained = (Path(shutil.copytree(model, tmp_path / name)) for name in ("moved", "retrained"))
    weights = (moved / "model.safetensors").read_bytes()
    (retrained / "model.safetensors").write_bytes(weights[:-50_000] + bytes(50_000))
    other = write_rows(tmp_path / "other.jsonl", [{"prompt": "a", "text": "b"}] * 5)
    for cause, arguments in {
        "input": (model, other, output),
        "model": (retrained, source, output),
        "template": (model, source, output, "--template", "{text}"),
        "chat template": (model, source, output, "--chat-template", "chatml"),
        "sampling": (model, source, output, "--temperature", 0.5),
        "generation config": (model, source, output, "--generation-config", "vllm"),
        "data columns": (model, source, output, "--data-columns"),
        "parse json": (model, source, output, "--parse-json"),
        "seed": (model, source, output, "--seed", 1),
    }.items():
        assert batch(*arguments) == 1
        assert f"another {cause}" in capsys.readouterr().err and output.read_bytes() == half

    assert batch(moved, source.rename(tmp_path / "renamed.jsonl"), output, "--max-num-seqs", 1) == 0
    assert output.read_bytes() == whole


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["-i", "missing.jsonl"], "does not exist"),
        (["-o", "in.jsonl"], "overwrite its input"),
        (["-o", "out.csv"], "always JSON Lines"),
        (["-o", "no/out.jsonl"], "folder"),
        (["-o", "."], "regular file"),
        (["--encoding", "klingon"], "no text encoding"),
        (["--prompt-column", "text"], "no 'text'"),
        (["--top-p", "7"], "top_p"),
        (["--guided-json", "schema.json"], "no file 'schema.json'"),
        (["--guided-regex", "a", "--guided-choice", "a"], "exactly one"),
        (["--lora-modules", "a=x", "a=y"], "twice"),
        (["--reasoning-parser", "qwen3"], "only in OpenAI batch files"),
        (["--export", "out.xlsx"], ".csv or a .parquet"),
        (["--export", "no/out.csv"], "folder that exists"),
        (["--enable-prompt-adapter"], "takes no prompt adapters"),
        (["-dp", "0"], "at least 1"),
    ],
)
def test_a_mistake_is_refused_before_the_model_is_sought_and_leaves_nothing(
    tmp_path, monkeypatch, capsys, flags, cause
):
    monkeypatch.chdir(tmp_path)
    source = write_rows(tmp_path / "in.jsonl", [{"prompt": "a"}])
    assert batch("./no/such/model", source, "out.jsonl", *flags) == 1
    assert cause in capsys.readouterr().err and list(tmp_path.iterdir()) == [source]


def test_the_servers_flag_for_prompt_adapters_is_refused_by_name(capsys):
    with pytest.raises(SystemExit):
        batch("model", "in.jsonl", "out.jsonl", "--prompt-adapters", "a=x", "b=y")
    assert "does not support --prompt-adapters. Leave it out, or send the requests to a" in capsys.readouterr().err


def test_a_job_killed_at_random_moments_gives_the_uninterrupted_output(model, tmp_path):
    rng = random.Random(0)
    rows = [
        {"id": i, "prompt": "the dog " * rng.choice([1, 2, 9]), "max_tokens": rng.randint(1, 6)} for i in range(2000)
    ]
    source, output, expected = write_rows(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl", tmp_path / "expected"
    assert batch(model, source, expected) == 0
    size = expected.stat().st_size

    def command(*flags):
        return [sys.executable, "-m", "crosswind", *words(model, source, output, "--cpu-threads", 1, *flags)]

    def kill_once_past(path, share, *flags):
        with subprocess.Popen(command("--max-num-seqs", rng.randint(2, 32), *flags)) as process:
            while not path.exists() or path.stat().st_size < share * size:
                assert process.poll() is None
                time.sleep(0.002)
            process.kill()
        assert process.returncode < 0

    def fill_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (size // 10, size // 10))

    full = subprocess.run(command(), preexec_fn=fill_disk, capture_output=True, text=True)
    assert full.returncode == 1 and f"Writing {output} failed" in full.stderr
    for share in sorted(rng.uniform(0.1, 0.7) for _ in range(2)):
        kill_once_past(output, share, "--max-model-len", 16)  # too short for some rows
    kill_once_past(tmp_path / "out.jsonl.retry", rng.uniform(0.12, 0.2), "--retry-failed")
    assert batch(model, source, output, "--retry-failed") == 0
    assert output.read_bytes() == expected.read_bytes()


def test_on_a_terminal_one_line_is_redrawn_and_ctrl_c_says_how_to_resume(model, tmp_path):
    source, output = write_rows(tmp_path / "in.jsonl", [{"prompt": "a"}] * 50_000), tmp_path / "out.jsonl"
    keyboard, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 50, 0, 0))

    def take_terminal():
        fcntl.ioctl(terminal, termios.TIOCSCTTY, 0)
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell's background job would pass on that it ignores Ctrl-C

    job = subprocess.Popen(
        [sys.executable, "-m", "crosswind", *words(model, source, output, "--max-tokens", 4, "--cpu-threads", 1)],
        stderr=terminal,
        start_new_session=True,
        preexec_fn=take_terminal,
    )
    os.close(terminal)
    screen = b""
    while screen.count(b"\rRows:") < 2:
        screen += os.read(keyboard, 4096)
    os.write(keyboard, b"\x03")
    with suppress(OSError):  # which is how a terminal ends
        while data := os.read(keyboard, 4096):
            screen += data
    os.close(keyboard)

    *_, progress, last, _ = screen.decode().split("\r\n")
    assert job.wait() == 130 and last == "Interrupted. Run the same command to resume."
    frames = [frame.partition("\x1b")[0] for frame in progress.split("\r")[1:]]
    assert len(frames) >= 3 and all(len(frame) < 50 and "tok/s" in frame for frame in frames)
    assert 0 < len(read_rows(output)) < 50_000
