import random

import jax
import pytest
import torch
import transformers

from crosswind import LLM, DeviceError, SamplingParams
from crosswind.conformance import check

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMPILED = "/jax/core/compile/backend_compile_duration"


@pytest.fixture(scope="module")
def llm():
    options = {"max_model_len": 256, "max_num_batched_tokens": 16, "num_gpu_blocks_override": 64}
    with LLM(SMOLLM2, device="jax", dtype="float32", **options) as llm:
        yield llm


def test_conforms():
    check("jax").assert_passed()


def test_smollm2_follows_transformers(llm):
    prompts = ["The capital of France is", "1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11,", "def fibonacci(n):"]
    outputs = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=12, ignore_eos=True))
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    for output in outputs:
        (completion,) = output.outputs
        with torch.inference_mode():
            logits = model(torch.tensor([[*output.prompt_token_ids, *completion.token_ids]])).logits[0, -13:-1]
        logprobs, token_ids = logits.log_softmax(-1).max(-1)
        assert list(completion.token_ids) == token_ids.tolist()
        assert completion.cumulative_logprob == pytest.approx(logprobs.sum().item(), abs=1e-3)


def test_new_lengths_compile_nothing_once_their_buckets_have_run(llm):
    draw, compilations = random.Random(0), []

    def generate(*lengths):
        prompts = [{"prompt_token_ids": draw.choices(range(100, 1000), k=length)} for length in lengths]
        llm.generate(prompts, SamplingParams(temperature=0, max_tokens=2))
        return len(compilations)

    jax.clear_caches()
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: compilations.extend({event} & {COMPILED})
    )
    for lengths in ([1], [3], [9], [2, 2], [3, 3], [17]):
        warm = generate(*lengths)
    assert warm > 0
    for lengths in ([2], [7], [13], [4, 1, 6], [37], [150]):
        assert generate(*lengths) == warm, lengths


def test_auto_leaves_it_alone():
    with LLM(SMOLLM2, load_format="dummy", max_model_len=32, num_gpu_blocks_override=4) as llm:
        assert llm.info.device != "jax"


def test_a_missing_platform_is_named():
    with pytest.raises(DeviceError, match=r"jax_platform.*abacus"):
        LLM(SMOLLM2, device="jax", jax_platform="abacus")
