"""Two simulated NPUs, joined by torch-npu's own process group over a stand-in for HCCL."""

import os
from dataclasses import replace
from pathlib import Path

import pytest

from crosswind import LLM, SamplingParams
from crosswind.config import EngineConfig
from crosswind.engine.startup import prepare
from crosswind.log import logger
from crosswind_ascend import AscendBackend
from crosswind_ascend.chip import Chip
from tests.ascend import mindie
from tests.ascend.mindie.checkpoints import write_for_mindie
from tests.ascend.simulator import build
from tests.ascend.workload import CRAMPED, assert_follows
from tests.support.oracle import Oracle
from tests.support.reference import random_prompts

TWO_RANKS = {"device": "npu", "tensor_parallel_size": 2, "skip_tokenizer_init": True}
MINDIE = TWO_RANKS | CRAMPED | {"npu_runner": "mindie"}
PROMPTS = random_prompts(5, 140, vocab_size=1000)


@pytest.fixture
def two_npus(tmp_path, monkeypatch):
    """For the processes that a test starts. This one has counted its devices already, and is only told."""
    libraries = os.environ["LD_LIBRARY_PATH"]
    source = Path(build.__file__).with_name("hccl.c").read_text()
    build.compile_library(tmp_path, "hccl", source, f"-L{libraries}", "-Wl,--no-as-needed", "-lascendcl", "-lm")
    chip = Chip.detect()._replace(devices=2)
    monkeypatch.setattr(Chip, "detect", lambda: chip)
    monkeypatch.setenv("SIMULATED_DEVICES", "2")
    monkeypatch.setenv("SIMULATED_HCCL_FOLDER", str(tmp_path))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=":")


@pytest.mark.parametrize(
    ("family", "division"),
    [
        ("qwen3_moe", {"enable_expert_parallel": True}),
        ("llama", {"tensor_parallel_size": 1, "pipeline_parallel_size": 2}),
    ],
    ids=["ranks", "stages"],
)
def test_two_ranks_follow_transformers(tiny, two_npus, monkeypatch, caplog, capfd, family, division):
    lines = []
    caplog.set_level("INFO", logger.name)  # the ranks take their level from this process
    monkeypatch.setattr(logger, "info", lambda message, *values: lines.append(message % values))
    options = {"dtype": "float16", "max_model_len": 256, "max_num_batched_tokens": 64, "gpu_memory_utilization": 0.2}
    with LLM(tiny(family), **TWO_RANKS | division, **options) as llm:
        assert_follows(llm, Oracle(tiny(family)), PROMPTS, tolerance=0.05, max_tokens=6)
    assert "2 ranks on 1 node, joined by hccl." in lines
    assert "Decode steps run without graphs, because the model is on several NPUs" in capfd.readouterr().err


@pytest.mark.parametrize(("launcher", "family", "sampler"), [("mp", "llama", "mindie"), ("ray", "qwen3_moe", "native")])
def test_mindie_follows_transformers_on_two_ranks(launcher, family, sampler, two_npus, tmp_path, monkeypatch):
    mindie.install("3.0", monkeypatch)
    (tmp_path / "mindie_llm.py").write_text(mindie.FOR_WORKERS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("RAY_ADDRESS", "local")  # a private Ray, on loopback
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"NPU": 2}')
    model = write_for_mindie(tmp_path / "model", family)
    options = {"distributed_executor_backend": launcher, "npu_sampler": sampler, "max_num_batched_tokens": 100}
    with LLM(model, **MINDIE | options) as llm:
        assert_follows(llm, Oracle(model), PROMPTS, tolerance=0.05, max_tokens=4)
        # Only rank 0 has the mask, so the ranks draw different tokens. The stand-in fails if it is then given them.
        params = SamplingParams(max_tokens=4, allowed_token_ids=[7, 9], seed=0)
        assert set(llm.generate([[5, 6]], params, use_tqdm=False)[0].outputs[0].token_ids) <= {7, 9}


def test_ranks_that_mindie_could_not_join_are_refused(two_npus, tmp_path, monkeypatch):
    mindie.install("3.0", monkeypatch)
    model = write_for_mindie(tmp_path / "model")
    with pytest.raises(ValueError, match="not over gloo"):
        LLM(model, **MINDIE, distributed_collectives="gloo")
    setup = prepare(EngineConfig.from_options(model=model, **MINDIE)).setup
    with pytest.raises(ValueError, match="on 2 nodes"):
        AscendBackend().executor(replace(setup, nodes=2))
    monkeypatch.setenv("RANK_TABLE_FILE", "ranks.json")
    with pytest.raises(ValueError, match="Unset RANK_TABLE_FILE"):
        LLM(model, **MINDIE)


def test_more_ranks_than_npus_are_refused(tiny):
    with pytest.raises(ValueError, match=r"sees 1 npu device\..*ASCEND_RT_VISIBLE_DEVICES"):
        LLM(tiny(), device="npu", tensor_parallel_size=2)
