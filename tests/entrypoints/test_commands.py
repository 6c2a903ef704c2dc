import io
import subprocess
import sys

import pytest

from crosswind.entrypoints.cli import main
from tests.support.checkpoints import SMOLLM2

EXACT = ["--device", "cpu", "--dtype", "float32", "--temperature", "0"]
TWO_BY_DEFAULT = ["--override-generation-config", '{"max_new_tokens": 2}']


def crosswind(*words):
    try:
        return main([str(word) for word in words])
    except SystemExit as exit:
        return exit.code


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("generate ./no/such/folder hi", "neither a folder nor"),
        ("generate m hi --temperature 9", "temperature must be"),
        ("generate m hi --temprature 1", "Did you mean --temperature?"),
        ("generate m hi --device tpu", "There is no device 'tpu'"),
        ("generate m hi --max-num-seqs 0", "max_num_seqs must be at least 1"),
        ("generate m hi --max-num-seqs many", "--max-num-seqs"),
        ("generate m hi --config no-such-file.yaml", "no-such-file.yaml cannot be read"),
        ("generate m", "PROMPT"),
        ("chat m --chat-template no-such-file.jinja", "no-such-file.jinja"),
        ("bench m mixd", "There is no workload 'mixd'"),
        ("bench m mixed --repeats 0", "--repeats must be at least 1"),
    ],
)
def test_a_mistake_is_one_line_and_a_failing_status(words, cause, capsys):
    assert crosswind(*words.split()) in (1, 2)
    shown = capsys.readouterr()
    assert not shown.out and shown.err.count("\n") == 1 and cause in shown.err


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("max-model-length: 5", "Did you mean --max-model-len?"),
        ("max model len: 5", "Did you mean --max-model-len?"),
        ("config: other.yaml", "cannot be given in"),
        ("enforce-eager: 3", "true or false"),
        ("- a list", "must hold lines"),
        ("a: [", "cannot be read"),
    ],
)
def test_a_bad_config_file_is_refused(content, cause, tmp_path, capsys):
    (tmp_path / "config.yaml").write_text(content)
    assert crosswind("generate", "m", "hi", "--config", tmp_path / "config.yaml") in (1, 2)
    assert cause in capsys.readouterr().err


@pytest.mark.slow
def test_generate_prints_each_prompt_with_its_completion(capsys, monkeypatch):
    assert crosswind("generate", SMOLLM2, "The capital of France is", "1, 2, 3,", *TWO_BY_DEFAULT, *EXACT) == 0
    assert capsys.readouterr().out == "The capital of France is Paris.\n\n1, 2, 3, 4\n"
    monkeypatch.setattr(sys, "stdin", io.StringIO("1, 2, 3, 4,"))
    assert crosswind("generate", SMOLLM2, "-", "--stop", ",", *EXACT) == 0
    assert capsys.readouterr().out == "1, 2, 3, 4, 5\n"


@pytest.mark.slow
def test_chat_remembers_until_it_is_cleared_and_survives_a_turn_that_is_too_long(capsys, monkeypatch, tmp_path):
    (tmp_path / "template").write_text("{% for message in messages %}{{ message.content }}{% endfor %}")
    lines = ["1, 2, 3, 4,", "word " * 100, ", 6,", "/clear", "The capital of France is", "/exit", "unread"]
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(lines)))
    limits = [*TWO_BY_DEFAULT, "--max-model-len", 64]
    assert crosswind("chat", SMOLLM2, "--chat-template", tmp_path / "template", *limits, *EXACT) == 0
    shown = capsys.readouterr()
    assert shown.out == " 5\n 7\n Paris.\n"
    assert "max_model_len is 64" in shown.err


def test_the_module_runs_as_the_command_does():
    result = subprocess.run([sys.executable, "-m", "crosswind", "--help"], capture_output=True, text=True, check=True)
    assert "Complete prompts." in result.stdout
