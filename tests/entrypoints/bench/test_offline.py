import json

import pytest

from crosswind.entrypoints.cli import main
from tests.support.reference import write_config


def bench(*words):
    return main(["bench", *map(str, words), "--device", "cpu", "--dtype", "float32"])


def test_bench_times_a_folder_that_has_no_weights(tmp_path, capsys):
    write_config(tmp_path, vocab_size=10_001)
    shape = "requests=4,prompt=5,output=3,prefix=16,groups=2"
    assert bench(tmp_path, shape, shape, "--repeats", 2, "--top-p", 0.9) == 0
    first, second = map(json.loads, capsys.readouterr().out.splitlines())
    assert (first["workload"], first["random_weights"], len(first["runs_s"])) == (shape, True, 2)
    assert first["prompt_tok_s"] / first["output_tok_s"] == pytest.approx(21 / 3, rel=0.1)
    assert first["startup_s"] == second["startup_s"] > 0 and first["first_run_output_tok_s"] > 0
    assert bench(tmp_path, "single") == 1
    assert "needs a context of 384 tokens" in capsys.readouterr().err
