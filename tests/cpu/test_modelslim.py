"""ModelSlim's checkpoints on the CPU's kernels, with biases that the model's spec does not have."""

import pytest
import torch
from safetensors.torch import load_file

from crosswind import LLM, SamplingParams
from tests.support.quantised import MODELSLIM, PROMPT


@pytest.mark.slow
@pytest.mark.parametrize("name", ["w8a8-smoothed", "mixed", "w4a8-experts"])
def test_the_kernels_give_the_logprobs_of_the_dequantised_model(name):
    options = {"device": "cpu", "dtype": "float32", "skip_tokenizer_init": True, "num_gpu_blocks_override": 16}
    with LLM(MODELSLIM / name, **options) as llm:
        (output,) = llm.generate([PROMPT], SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
    found = [entry[token].logprob for token, entry in zip(PROMPT[1:], output.prompt_logprobs[1:], strict=True)]
    expected = load_file(MODELSLIM / name / "expected.safetensors")["logprobs"][range(len(found)), PROMPT[1:]]
    torch.testing.assert_close(torch.tensor(found), expected, atol=2e-3, rtol=0)
