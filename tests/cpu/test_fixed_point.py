"""Fixed point against bfloat16 arithmetic in PyTorch, where inputs and weights differ widely in size."""

import random

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from crosswind import LLM, SamplingParams
from crosswind.weights.packed import IntWeight, dense, pack_codes
from crosswind_cpu.kernels import target
from crosswind_cpu.kernels.linear import STORE
from crosswind_cpu.linear import LinearOps
from crosswind_cpu.matrices import CpuFixedPointMatrix
from tests.support.checkpoints import write_tiny

pytestmark = pytest.mark.skipif(not target.FIXED_POINT, reason="this processor multiplies in float32")

OUTPUTS, INPUTS = 150, 600
CHANNELS = [3, 40, 41, 300, 599]
FACTORS = [30.0, 100.0, 300.0, 1000.0, 8192.0, 1e6]


def quantise(weight, bits, group_size=40):
    groups = weight.unflatten(1, (-1, group_size))
    scales = (groups.abs().amax(2) / (2 ** (bits - 1) - 1)).bfloat16()
    codes = ((groups / scales.unsqueeze(2)).round().flatten(1) + 2 ** (bits - 1)).clamp(0, 2**bits - 1).byte()
    return IntWeight(
        pack_codes(codes, bits), bits, group_size, scales, torch.full(scales.shape, 2 ** (bits - 1)).byte()
    )


def multiply(pool, x, weight):
    linear_ops = LinearOps(pool, torch.bfloat16)
    parts = linear_ops.pack(weight, None)
    return linear_ops.multiply(torch.empty(len(x), weight.shape[0]), x, parts, STORE), type(parts[0])


def assert_beats_bfloat16(pool, x, weight, blocks=(slice(None),)):
    """In each block of outputs, so that large outputs cannot hide the errors of small ones."""
    exact = x.double() @ dense(weight, torch.float64).T
    theirs = (x.bfloat16() @ dense(weight, torch.bfloat16).T - exact).abs()
    ours = (multiply(pool, x, weight)[0] - exact).abs()
    for block in blocks:
        assert ours[:, block].norm() < theirs[:, block].norm()
        assert ours[:, block].median() < theirs[:, block].median()


@pytest.mark.parametrize("bits", [16, 8, 4])
@pytest.mark.parametrize("small_rows", [slice(0), slice(None), slice(120, None), slice(1, None, 2), slice(1, None)])
def test_large_inputs_whose_weights_are_small_in_no_row_some_rows_or_all(pool, bits, small_rows):
    torch.manual_seed(0)
    for factor in FACTORS:
        x, weight = torch.randn(50, INPUTS), torch.randn(OUTPUTS, INPUTS)
        x[:, CHANNELS] *= factor
        weight[small_rows, CHANNELS] /= factor
        blocks = [slice(None), small_rows] if len(weight[small_rows]) else [slice(None)]
        assert_beats_bfloat16(pool, x, weight.bfloat16() if bits == 16 else quantise(weight, bits), blocks)


@pytest.mark.parametrize("large_rows", [slice(None), slice(30), slice(7, 8)])
def test_large_weights_whose_inputs_are_small(pool, large_rows):
    torch.manual_seed(0)
    for factor in FACTORS:
        x, weight = torch.randn(50, INPUTS), torch.randn(OUTPUTS, INPUTS)
        x[:, CHANNELS] /= factor
        weight[large_rows, CHANNELS] *= factor
        assert_beats_bfloat16(pool, x, weight.bfloat16(), [slice(None), large_rows])


@pytest.mark.parametrize("bits", [16, 4])
def test_each_row_has_its_own_outliers_and_gives_the_same_bits_in_any_batch(pool, bits):
    rng, x, weight = random.Random(0), torch.randn(55, INPUTS, generator=torch.manual_seed(0)), torch.randn(70, INPUTS)
    weight[:, ::6] = 0
    weight = weight.bfloat16() if bits == 16 else quantise(weight, bits)
    for row in x:
        for column in rng.sample(range(0, INPUTS, 6), rng.choice([0, 1, 5, 100])):
            row[column] *= 10 ** rng.uniform(2, 8)
    together, _ = multiply(pool, x, weight)
    for row, result in zip(x.split(1), together.split(1), strict=True):
        assert_beats_bfloat16(pool, row, weight)
        assert torch.equal(multiply(pool, row, weight)[0], result)


def test_columns_and_rows_of_any_size_stay_in_fixed_point_and_can_be_looked_up(pool):
    torch.manual_seed(0)
    sizes = torch.logspace(-6, 6, INPUTS)[torch.randperm(INPUTS)] * torch.logspace(-2, 2, OUTPUTS).unsqueeze(1)
    weight, linear_ops = (torch.randn(OUTPUTS, INPUTS) * sizes).bfloat16(), LinearOps(pool, torch.bfloat16)
    parts = linear_ops.pack(weight, None)
    assert isinstance(parts[0], CpuFixedPointMatrix)
    rows = linear_ops.embed(torch.empty(OUTPUTS, INPUTS), torch.arange(OUTPUTS), parts, STORE)
    assert ((rows - weight).abs() < 2**-9 * sizes).all()


@pytest.mark.slow
def test_a_model_with_outlier_channels_at_every_matrix_beats_transformers_in_bfloat16(tmp_path):
    """Norms, values and up projections make three channels large, and the columns that read them are small."""
    folder = write_tiny(tmp_path, "llama", tie_word_embeddings=True, num_attention_heads=6, num_key_value_heads=6)
    weights = {name: tensor.bfloat16() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    channels, factor = [1, 20, 50], 8192
    for name, tensor in weights.items():
        if any(part in name for part in ("norm", "v_proj", "up_proj")):
            tensor[channels] *= factor
        if tensor.ndim == 2:
            tensor[:, channels] /= factor
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    ids = torch.randint(3, 1000, (200,), generator=torch.manual_seed(0))

    @torch.inference_mode()
    def by_transformers(dtype):
        logits = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)(ids.unsqueeze(0)).logits[0, :-1]
        return logits.float().log_softmax(-1)[range(len(logits)), ids[1:]]

    with LLM(folder, device="cpu", dtype="bfloat16", skip_tokenizer_init=True) as llm:
        (output,) = llm.generate([ids.tolist()], SamplingParams(max_tokens=1, prompt_logprobs=0))
    scored = zip(output.prompt_logprobs[1:], ids[1:].tolist(), strict=True)
    ours, exact = torch.tensor([logprobs[token].logprob for logprobs, token in scored]), by_transformers("float32")
    assert (ours - exact).abs().mean() < (by_transformers("bfloat16") - exact).abs().mean()
