import numpy as np
import pytest
import torch

from crosswind.backend import Batch, LatentAttentionSpec, Rope
from crosswind.runtime import TorchDevice
from crosswind.weights.packed import decode_fp8
from crosswind_cuda import gpu, work_list
from crosswind_cuda.latent_attention import LatentAttention, SplitPlan
from tests.support.cuda import DEVICE, DTYPES, assert_near, make_layout
from tests.support.cuda_mixers import make_decoders


def latent_spec(heads, query_latent_size, nope_size, rope_size, value_size, latent_size):
    rope, scale = Rope(tuple(10_000 ** -np.arange(0, 1, 2 / rope_size))), (nope_size + rope_size) ** -0.5
    return LatentAttentionSpec(heads, query_latent_size, nope_size, value_size, rope, scale, latent_size)


SMALL, GLM = latent_spec(3, 40, 48, 32, 64, 64), latent_spec(20, 768, 192, 64, 256, 512)
DEEPSEEK = latent_spec(128, 1536, 128, 64, 128, 512)
MIXED = [(130, 1), (0, 25), (5, 1), (100, 7), (63, 1)]


def check(sequences, dtype="float16", spec=SMALL, block_size=64, **options):
    """Slots that no sequence has written hold NaN. Returns the plan."""
    limits = {"block_size": block_size, "max_model_len": 40_000, "max_num_seqs": 300}
    ours, reference = make_decoders(LatentAttention, spec, dtype, **limits, **options)
    (layout, num_blocks), fp8 = make_layout(sequences, block_size), "kv_cache_dtype" in options
    cache = torch.randn(num_blocks, 1, block_size, spec.head_size, device=DEVICE).to(getattr(torch, dtype))
    for table, length in zip(layout.block_tables, layout.input_lengths, strict=True):
        if length % block_size:
            cache[table[length // block_size], :, length % block_size :] = torch.nan
    cache = cache.to(torch.float8_e4m3fn).view(torch.uint8) if fp8 else cache
    exact = cache.clone() if fp8 else cache.to(torch.float32, copy=True)
    hidden = torch.randn(len(layout.slots), ours.ops.spec.hidden_size, device=DEVICE).to(getattr(torch, dtype))
    batch = Batch.build(None, layout, None, TorchDevice(DEVICE).upload)
    batch.plan = ours.ops.attention.plan(layout)
    expected = reference.ops.attend_latent(hidden.float(), reference.layers[0], [exact.transpose(1, 2)] * 2, batch)
    actual = ours.ops.attend_latent(hidden, ours.layers[0], (cache, cache), batch)
    for result, wanted in ((actual, expected), (decode_fp8(each) if fp8 else each for each in (cache, exact))):
        assert_near(result.nan_to_num(9), wanted.nan_to_num(9), "fp8" if fp8 else dtype)
    return batch.plan


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
def test_absorbed_attention_matches_the_reference(dtype):
    assert check([(300, 1)], dtype).has_parts
    assert check(MIXED, dtype).prefill_programs


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"block_size": 16}, {"kv_cache_dtype": "fp8"}], ids=str)
def test_small_blocks_and_an_fp8_cache_match_the_reference(options):
    check([(130, 1), (70, 3)], spec=latent_spec(2, None, 24, 8, 40, 48), **options)


@pytest.mark.slow
def test_more_heads_than_a_tile_has_rows_are_computed_in_groups():
    check([(70, 1), (30, 2)], spec=latent_spec(65, None, 16, 16, 16, 16))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"kv_cache_dtype": "fp8"}], ids=str)
def test_the_last_prompts_are_expanded(options):
    plan = check([(70, 1), (9, 117)], spec=latent_spec(2, None, 16, 16, 24, 80), **options)
    assert isinstance(plan, SplitPlan) and plan.absorbed_tokens == 1


def test_prompts_are_expanded_only_if_that_saves_work_and_they_fit():
    attention = make_decoders(LatentAttention, GLM, "float16", max_tokens=1024, max_num_seqs=8)[0].ops.attention

    def absorbed_tokens(*sequences):
        return getattr(attention.plan(make_layout(sequences, 64)[0]), "absorbed_tokens", "all")

    assert absorbed_tokens((50, 1), (900, 1), (0, 500), (0, 500)) == 2
    assert absorbed_tokens((0, 3), (0, 5)) == absorbed_tokens((1500, 100)) == absorbed_tokens((1500, 1000)) == "all"


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["glm", "deepseek", "glm on small tiles"])
def test_batches_of_real_size(name, monkeypatch):
    spec = DEEPSEEK if name == "deepseek" else GLM
    if "small" in name:
        monkeypatch.setattr(gpu, "current", lambda now=gpu.current()._replace(hopper=False): now)  # noqa: B008
    decodes = [(cached, 1) for cached in np.random.default_rng(0).integers(0, 2000, 100)]
    check([(32_000, 1)], "bfloat16", spec, 128)
    for options in ({}, {"kv_cache_dtype": "fp8"}):
        assert check([*decodes, (9000, 40), (0, 300)], "bfloat16", spec, 128, max_tokens=32, **options).prefill_programs
        plan = check([*decodes, (0, 1000), (900, 1500)], "bfloat16", spec, 128, max_tokens=4096, **options)
        assert plan.absorbed_tokens == len(decodes)
    monkeypatch.setattr(work_list, "MIN_SAVED_BYTES", 1)
    assert check([(1024 + index, 1, ("system", 8)) for index in range(50)], "bfloat16", spec, 128).prefill_programs
