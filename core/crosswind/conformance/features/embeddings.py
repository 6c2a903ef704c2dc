"""An engine that pools, against the PyTorch defaults on the CPU in float32, which take one prompt at a time."""

from contextlib import closing
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from crosswind.backend import Admission, Setup, Step
from crosswind.conformance.harness import Harness, expect_close
from crosswind.conformance.requests import run_to_end
from crosswind.engine.messages import NewRequest
from crosswind.runtime import TorchExecutor
from crosswind.sampling_params import SamplingParams

STEP_TOKENS = 300
BATCHES = {"one prompt": (13,), "prompts that take several steps": (5, 1, 200, 33, STEP_TOKENS, 2, 70)}


def check_embeddings(harness: Harness) -> None:
    with harness.launch(max_model_len=STEP_TOKENS, max_num_batched_tokens=STEP_TOKENS) as (engine, launch):
        for name, lengths in BATCHES.items():
            with harness.case(name):
                prompts = [harness.tokens(length, launch.setup).tolist() for length in lengths]
                requests = [NewRequest(index, prompt, SamplingParams(), 0, 1) for index, prompt in enumerate(prompts)]
                vectors = dict(each for step in run_to_end(engine, requests) for each in step.embeddings)
                actual = np.stack([np.frombuffer(vectors[index], np.float32) for index in range(len(prompts))])
                expected = _reference(launch.setup, prompts)
                expect_close(actual, expected, harness.bound, f"the embedding of prompts of {list(lengths)} tokens")


def _reference(setup: Setup, prompts: list[list[int]]) -> NDArray[np.float32]:
    blocks, vectors = list(range(-(-STEP_TOKENS // setup.block_size))), []
    with closing(TorchExecutor(replace(setup, dtype="float32"), "cpu")) as executor:
        executor.load()
        executor.allocate(len(blocks), 0)
        for prompt in prompts:
            admitted = [Admission(0, prompt, len(prompt), SamplingParams(), seed=0)]
            result = executor.submit(Step([0], [0], [len(prompt)], [1], admitted, [(0, 0, blocks)])).result()
            assert result.embeddings is not None
            vectors.append(result.embeddings)
    return np.concatenate(vectors)
