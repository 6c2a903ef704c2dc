import json
import re
from contextlib import closing
from pathlib import Path

import pytest

from crosswind.config import EngineConfig
from crosswind.engine.startup import prepare, start
from crosswind.entrypoints import info as command
from crosswind.entrypoints.cli import main
from crosswind.weights.finding import ModelFiles
from tests.support.reference import SMALL_CONFIG

MODELS = Path(__file__).parents[2] / "benchmarks" / "models"
GIB = 2**30


@pytest.fixture
def info(capsys, monkeypatch):
    """Gives the text of each line by its label, on a machine with 100 GiB."""
    monkeypatch.setattr(command, "_host_memory", lambda: 100 * GIB)

    def run(model, flags=""):
        status = main(["info", str(model), "--device", "cpu", *flags.split()])
        text = re.sub(r"\n +", " ", capsys.readouterr().out)
        lines = dict(re.split(r"  +", line, maxsplit=1) for line in text.splitlines())
        assert status == (0 if lines["Runs"].startswith("yes") else 1)
        return lines

    return run


def gib(text):
    return float(re.match(r"([\d.]+) GiB", text)[1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "published_gb", "per_token"),
    [
        ("llama3-8b", 16.06, "128.00 KiB per token"),
        ("llama3-8b-awq", 5.73, "128.00 KiB per token"),
        ("llama3-8b-fp8block", 9.08, "128.00 KiB per token"),
        ("gpt-oss-20b", 13.76, "48.00 KiB per token (24.00 KiB once outside the sliding window of 128)"),
        ("qwen3-30b-a3b", 61.06, "96.00 KiB per token"),
    ],
)
def test_the_sizes_of_published_checkpoints(name, published_gb, per_token, info):
    """The engine keeps a scale for each row of an FP8 block, and so a little more than the checkpoint."""
    lines = info(MODELS / name)
    assert lines["Runs"] == "yes, natively"
    assert gib(lines["Weights"]) * GIB == pytest.approx(published_gb * 1e9, rel=0.03)
    assert lines["KV cache"].endswith(per_token)


@pytest.mark.slow
def test_the_cache_that_was_measured_on_an_h100(info, monkeypatch):
    def on_h100(*arguments):
        executor = dry_run(*arguments)
        executor.on_host, executor.memory = False, (free, int(79.2 * GIB))
        return executor

    dry_run, defaults = command._dry_run, "--max-num-seqs 1024 --max-num-batched-tokens 8192 --block-size 128"
    monkeypatch.setattr(command, "_dry_run", on_h100)
    free = 78 * GIB
    lines = info(MODELS / "llama3-8b", defaults)
    assert gib(lines["KV cache"]) == pytest.approx(53.5, rel=0.01) and "Start-up measures" in lines["Estimates"]
    half = info(MODELS / "llama3-8b", f"{defaults} --gpu-memory-utilization 0.45")
    assert gib(lines["KV cache"]) - gib(half["KV cache"]) == pytest.approx(0.45 * 79.2, abs=0.03)
    free = 15 * GIB
    lines = info(MODELS / "llama3-8b", defaults)
    assert "no room for a KV cache" in lines["Runs"] and lines["Weights"] == "14.96 GiB in bfloat16"
    lines = info(MODELS / "llama3-8b", f"{defaults} --kv-cache-memory-bytes 4G")
    assert lines["Runs"].startswith("no. The cache takes 4.00 GiB, and the weights leave")
    free = 14 * GIB
    for flags in (defaults, f"{defaults} --kv-cache-memory-bytes 4G"):
        assert "The weights take 14.96 GiB, and the device has 14.00 GiB" in info(MODELS / "llama3-8b", flags)["Runs"]


@pytest.mark.slow
def test_the_context_that_it_gives_is_the_longest_that_starts(info, tiny):
    flags = "--kv-cache-memory-bytes 200000"
    longest = int(info(tiny("llama"), flags)["Context"].split()[0])
    assert info(tiny("llama"), f"{flags} --max-model-len {longest}")["Concurrency"].startswith("1 request of")
    assert f"at most {longest}" in info(tiny("llama"), f"{flags} --max-model-len {longest + 1}")["Runs"]
    config = EngineConfig(str(tiny("llama")), device="cpu", kv_cache_memory_bytes=200_000)
    with closing(start(prepare(config))) as engine:
        assert engine.info.max_model_len == longest


@pytest.mark.slow
def test_workers_divide_the_weights_and_the_cache(info):
    lines = info(MODELS / "llama3-8b", "-tp 2 -pp 2 --kv-cache-dtype fp8")
    assert (lines["Weights"], lines["KV cache"]) == ("3.74 GiB in bfloat16", "4.00 GiB, at 16.00 KiB per token")
    assert lines["Concurrency"].startswith("32 requests of 8,192 tokens, 64 of 4,096, 256 of 1,024 (max_num_seqs")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags", "answer"),
    [
        ("qwen3-0.6b", "--model-impl transformers", "yes, through transformers"),
        ("qwen3-0.6b", "--quantization awq", "no. quantization is 'awq', but the weights"),
        ("llama3-8b", "-tp 3", "no. tensor_parallel_size=3 does not divide"),
        ("qwen3-30b-a3b", "--dtype float32", "no. The weights take 113.74 GiB, and this machine has 100.00 GiB"),
        ("qwen3-30b-a3b", "--dtype float32 --max-model-len 32K", "no. The weights take"),  # the cache is too small too
    ],
)
def test_whether_it_runs(name, flags, answer, info):
    assert info(MODELS / name, flags)["Runs"].startswith(answer)


@pytest.mark.slow
def test_no_weights_are_fetched(info, monkeypatch, tmp_path):
    """Every download of weights goes through `fetch_weights`: a tower's, a draft's and a classifier's too."""
    monkeypatch.delattr(ModelFiles, "fetch_weights")
    lines = info(MODELS / "qwen3.5-9b", "--speculative-model [mtp]")
    assert lines["Task"].endswith("image input") and lines["Weights"].endswith("draft head") and "State" in lines
    assert "Draft model" in info(MODELS / "qwen3-30b-a3b", f"--speculative-model {MODELS / 'qwen3-0.6b'}")
    classifier = {"architectures": ["LlamaForSequenceClassification"], "pad_token_id": 0}
    (tmp_path / "config.json").write_text(json.dumps(SMALL_CONFIG | classifier))
    assert info(tmp_path)["Task"] == "classification"
