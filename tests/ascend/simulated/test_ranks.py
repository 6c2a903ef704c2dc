"""Two simulated NPUs, joined by torch-npu's own process group over a stand-in for HCCL."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from crosswind import LLM
from tests.ascend.simulator import build
from tests.support.oracle import Oracle
from tests.support.reference import random_prompts

SCRIPT = """
import json, sys
from crosswind import LLM, SamplingParams

options = {"dtype": "float16", "skip_tokenizer_init": True, "max_model_len": 256, "max_num_batched_tokens": 64}
with LLM(sys.argv[1], device="npu", tensor_parallel_size=2, gpu_memory_utilization=0.2, **options) as llm:
    outputs = llm.generate(json.loads(sys.argv[2]), SamplingParams(temperature=0, max_tokens=6, logprobs=0))
choices = [output.outputs[0] for output in outputs]
print(json.dumps([[(token, each[token].logprob) for token, each in zip(c.token_ids, c.logprobs)] for c in choices]))
"""


def test_two_ranks_follow_transformers(tiny, tmp_path):
    libraries = os.environ["LD_LIBRARY_PATH"]
    source = Path(build.__file__).with_name("hccl.c").read_text()
    build.compile_library(tmp_path, "hccl", source, f"-L{libraries}", "-Wl,--no-as-needed", "-lascendcl", "-lm")
    settings = {"SIMULATED_DEVICES": "2", "SIMULATED_HCCL_FOLDER": str(tmp_path)}
    prompts = random_prompts(5, 140, vocab_size=1000)

    done = subprocess.run(
        [sys.executable, "-c", SCRIPT, tiny(), json.dumps(prompts)],
        env=os.environ | settings | {"LD_LIBRARY_PATH": f"{tmp_path}:{libraries}"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0 and "joined by hccl" in done.stderr, done.stderr
    oracle = Oracle(tiny())
    for prompt, tokens in zip(prompts, json.loads(done.stdout.splitlines()[-1]), strict=True):
        oracle.assert_greedy(prompt, *zip(*tokens, strict=True), tolerance=0.05)


def test_more_ranks_than_npus_are_refused(tiny):
    with pytest.raises(ValueError, match=r"sees 1 npu device\..*ASCEND_RT_VISIBLE_DEVICES"):
        LLM(tiny(), device="npu", tensor_parallel_size=2)
