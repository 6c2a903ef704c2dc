"""Experts, latent attention and the gated delta net on the fused ops, and in plain PyTorch where a self-check fails."""

from dataclasses import replace

import pytest
import torch
import torch_npu

from crosswind import LLM
from crosswind.config import EngineConfig
from crosswind.engine.startup.launch import prepare
from crosswind.runtime import Fp8Weight, Ops, TorchDevice
from crosswind.runtime.grouped_cache import make_cache
from crosswind_ascend import experts, gated_delta
from crosswind_ascend.cache_engine import AscendCacheEngine
from crosswind_ascend.delta_rule import plain_chunks
from crosswind_ascend.ops import AscendOps
from crosswind_ascend.self_check import random
from tests.ascend.launches import assert_steps_are_fast
from tests.ascend.simulator.trace import recording
from tests.ascend.workload import CRAMPED, assert_follows, count_swaps, crowded_prompts
from tests.support.oracle import Oracle
from tests.support.published import write_published

ATTENTION, GROUPED, DELTA = "npu_fused_infer_attention_score", "npu_grouped_matmul", "npu_chunk_gated_delta_rule"
RECURRENT = "npu_recurrent_gated_delta_rule"
PROMPTS = [list(range(5, 45)), [9, 8, 7], [4]]
MODELS = {
    "experts": ("qwen3_vl_moe", {"num_hidden_layers": 2}),
    # Five heads, which the op takes only when they are padded.
    "latent": (
        "glm4_moe_lite",
        {
            "num_hidden_layers": 2,
            "kv_lora_rank": 512,
            "qk_rope_head_dim": 64,
            "num_attention_heads": 5,
            "num_key_value_heads": 5,
        },
    ),
    "delta": ("qwen3_5", {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}),
}
DTYPES = {"experts": "float16", "latent": "float16", "delta": "bfloat16"}
TOLERANCES = {"float16": 0.05, "bfloat16": 0.2}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folders = {kind: tmp_path_factory.mktemp(kind) for kind in MODELS}
    return {
        kind: (folders[kind], Oracle(write_published(folders[kind], name, **sizes)))
        for kind, (name, sizes) in MODELS.items()
    }


@pytest.fixture
def start(models):
    def start(kind, **options):
        settings = {
            "dtype": DTYPES[kind],
            "skip_tokenizer_init": True,
            "language_model_only": True,
            "max_num_batched_tokens": 100,
            "max_num_seqs": 8,
        }
        return LLM(
            models[kind][0], device="npu", model_impl="native", enforce_eager=True, **CRAMPED | settings | options
        )

    return start


@pytest.mark.parametrize(
    ("kind", "op", "most_launches"), [("experts", GROUPED, 29), ("latent", ATTENTION, 31), ("delta", RECURRENT, 48)]
)
def test_each_kind_of_layer_follows_transformers_and_is_fast(
    kind, op, most_launches, start, models, fused_calls, warnings, monkeypatch
):
    swapped = count_swaps(monkeypatch)
    with start(kind, preemption_mode="swap") as llm:
        fused_calls.clear()
        assert_follows(llm, models[kind][1], [*crowded_prompts(count=3), [4]], TOLERANCES[DTYPES[kind]], max_tokens=8)
        assert swapped and fused_calls[op] and not warnings
        assert bool(fused_calls[DELTA]) == (kind == "delta")
        assert_steps_are_fast(llm, {0: most_launches})


def test_an_fp8_latent_cache_follows_transformers_on_the_vector_cores(start, models):
    with start("latent", kv_cache_dtype="fp8") as llm:
        assert_follows(llm, models["latent"][1], PROMPTS, tolerance=0.6, max_tokens=4)
        assert_steps_are_fast(llm, {})


def test_the_reference_for_experts_fails_the_guard(start, monkeypatch):
    monkeypatch.setattr(AscendOps, "add_experts", Ops.add_experts)
    with start("experts") as llm, pytest.raises(AssertionError, match="waits for the device"):
        assert_steps_are_fast(llm, {0: 1000})


@pytest.mark.parametrize("tokens", [1, 9], ids=["only the chosen experts", "every expert"])
def test_packed_experts_are_unpacked_with_no_wait(tokens, monkeypatch):
    monkeypatch.setattr(experts, "MAX_UNPACKED", 1000)
    weight = Fp8Weight(random(6 * 32, 32).to(torch.float8_e4m3fn).view(torch.uint8), random(6 * 32, 1), 32)
    x, (weights, chosen) = random(tokens, 32), random(tokens, 6).topk(2)
    *inputs, on_device = (each.to("npu") for each in (x, weights, chosen, weight))
    with recording() as trace:
        mixed = experts.mix(*inputs, 6, lambda rows, groups: experts.grouped_product(rows, on_device, groups))
    assert trace.launches and not trace.waits
    matrices = weight.dequantise(torch.float32).view(6, 32, 32)[chosen]
    torch.testing.assert_close(mixed.cpu(), torch.einsum("ti,teoi,te->to", x, matrices, weights))


def test_the_two_parts_of_a_latent_cache_keep_their_shapes_beside_recurrent_layers(models):
    options = {"device": "npu", "model_impl": "native", "skip_tokenizer_init": True}
    latent, delta = (
        prepare(EngineConfig.from_options(model=models[kind][0], **options)).setup for kind in ("latent", "delta")
    )
    hybrid = replace(latent, whole=latent.whole.with_layers([delta.whole.layer, latent.whole.layer]))
    cache = make_cache(hybrid, TorchDevice("npu"), AscendCacheEngine)
    cache.allocate(3, 0)
    assert [part.shape for part in cache.kv_cache[1]] == [(3, 128, 1, 512), (3, 128, 1, 64)]


def refuse(real, *args, **kwargs):
    raise RuntimeError("error code is 561002")


def with_rows_reversed(real, *args, **kwargs):
    return [each.flip(0) for each in real(*args, **kwargs)]


def with_few_new_tokens(real, query, *args, **kwargs):
    return (refuse if len(query) > 16 else type(real).__call__)(real, query, *args, **kwargs)


def with_overflow_in_strong_decays(real, *args, g, **kwargs):
    return real(*args, g=g.masked_fill(g < -5, torch.nan), **kwargs)


def with_a_copy_of_the_pool(real, query, key, value, pool, **kwargs):
    return real(query, key, value, pool.contiguous(), **kwargs)


def with_gaps_ignored(real, query, key, value, pool, **kwargs):
    return real(query, key, value, pool.as_strided(pool.shape, pool.contiguous().stride()), **kwargs)


@pytest.mark.parametrize(
    ("kind", "op", "fault", "warning"),
    [
        ("experts", GROUPED, with_rows_reversed, "experts failed a test call (its results differ"),
        ("latent", "npu_scatter_pa_kv_cache", refuse, "latent attention failed a test call (error code is 561002"),
        ("latent", ATTENTION, with_few_new_tokens, "latent attention for prompts failed"),
        ("delta", DELTA, with_overflow_in_strong_decays, "gated delta rule for prompts failed"),
        ("delta", DELTA, None, "has no attribute"),
        ("delta", RECURRENT, refuse, "gated delta rule for decodes failed a test call (error code is 561002"),
        ("delta", RECURRENT, with_a_copy_of_the_pool, "for decodes failed a test call (its results differ"),
        ("delta", RECURRENT, with_gaps_ignored, "for decodes failed a test call (its results differ"),
    ],
)
def test_an_op_that_fails_its_self_check_is_not_used(kind, op, fault, warning, start, models, warnings, monkeypatch):
    real = getattr(torch_npu, op)
    if fault:
        monkeypatch.setattr(torch_npu, op, lambda *args, **kwargs: fault(real, *args, **kwargs))
    else:
        monkeypatch.delattr(torch_npu, op)
    with start(kind, max_num_batched_tokens=30) as llm:
        assert_follows(llm, models[kind][1], PROMPTS, TOLERANCES[DTYPES[kind]], max_tokens=4)
    assert [warning in line for line in warnings] == [True]


def test_a_large_batch_of_states_is_taken_in_pieces(start, models, monkeypatch):
    monkeypatch.setattr(gated_delta, "MAX_STATE_VALUES", 2 * 4 * 32 * 48)  # two sequences
    monkeypatch.delattr(torch_npu, RECURRENT)  # which copies no state
    with start("delta", num_gpu_blocks_override=8, max_num_batched_tokens=45) as llm:
        assert_follows(llm, models["delta"][1], PROMPTS * 2, TOLERANCES["bfloat16"], max_tokens=4)


def test_a_delta_net_in_float16_stays_on_the_vector_cores(start, fused_calls, warnings):
    with start("delta", dtype="float16") as llm:
        assert_steps_are_fast(llm, {0: 49})
    assert not fused_calls[DELTA] and not fused_calls[RECURRENT] and "needs bfloat16" in warnings[0]


def test_the_plain_delta_rule_is_exact_for_a_repeated_token():
    """Its triangular system is then all ones, and a series in powers of that matrix would lose every digit."""
    key, value = torch.nn.functional.normalize(random(1, 1, 16), dim=2).expand(70, 1, 16), random(70, 1, 8)
    output, _ = plain_chunks(key, key, value, torch.zeros(70, 1), torch.ones(70, 1), random(1, 1, 8, 16), [70])
    torch.testing.assert_close(output, value / 4)  # each token overwrites what the key recalls
