"""The simulator can fail: each call here is right but for one thing, and most would pass torch-npu's own checks."""

import pytest
import torch
import torch_npu

from tests.ascend.simulator import device
from tests.ascend.simulator.fused_ops import CAUSAL_MASK, WrongCall
from tests.ascend.simulator.trace import recording


def noise(*shape, dtype=torch.float16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype).npu()


def integers(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype).npu()


def attention_arguments():
    return {
        "query": noise(5, 4, 64),
        "key": noise(3, 128, 128),
        "value": -noise(3, 128, 128),
        "atten_mask": CAUSAL_MASK.npu(),
        "actual_seq_lengths": [3, 5],
        "actual_seq_lengths_kv": [130, 2],
        "block_table": integers([[2, 0], [1, 0]]),
        "num_heads": 4,
        "num_key_value_heads": 2,
        "scale": 0.125,
        "input_layout": "TND",
        "sparse_mode": 3,
        "block_size": 128,
    }


def test_the_right_attention_call_agrees_with_torch():
    arguments = attention_arguments()
    output, _ = torch_npu.npu_fused_infer_attention_score(**arguments)
    query = arguments["query"].cpu()[:3].transpose(0, 1).float()
    key, value = (
        arguments[name].cpu()[[2, 0]].view(256, 2, 64)[:130].transpose(0, 1).float() for name in ("key", "value")
    )
    visible = torch.arange(130) <= torch.arange(127, 130)[:, None]
    expected = torch.nn.functional.scaled_dot_product_attention(query, key, value, visible, enable_gqa=True)
    torch.testing.assert_close(output.cpu()[:3], expected.transpose(0, 1).half())


@pytest.mark.parametrize(
    ("complaint", "change"),
    [
        ("block table must be int32", lambda: {"block_table": integers([[2, 0], [1, 0]], torch.int64)}),
        ("running sum", lambda: {"actual_seq_lengths": [3, 2]}),
        ("caches must be", lambda: dict.fromkeys(("key", "value"), noise(3, 128, 2, 64))),
        ("agree on B", lambda: {"actual_seq_lengths_kv": [130]}),
        ("sum of the sequences' block counts", lambda: {"actual_seq_lengths_kv": [130, 132]}),
        ("above the diagonal", lambda: {"atten_mask": CAUSAL_MASK.T.contiguous().npu()}),
        ("sparse_mode 3", lambda: {"sparse_mode": 2}),
        ("causal band", lambda: {"sparse_mode": 4, "pre_tokens": 8}),
        ("head size", lambda: {"query": noise(5, 4, 512)}),
        ("16-bit", lambda: {"query": noise(5, 4, 64, dtype=torch.float32)}),
    ],
)
def test_a_wrong_attention_call_fails(complaint, change):
    with pytest.raises(WrongCall, match=complaint):
        torch_npu.npu_fused_infer_attention_score(**attention_arguments() | change())


@pytest.mark.parametrize(
    "change", [{"input_layout": "DNT"}, {"block_tables": None}, {"block_table": torch.zeros(2, 2, dtype=torch.int32)}]
)
def test_the_real_wheel_checks_each_call_too(change):
    with pytest.raises(RuntimeError):
        torch_npu.npu_fused_infer_attention_score(**attention_arguments() | change)


def write(key, slots, **options):
    torch_npu.npu_scatter_pa_kv_cache(key, key, noise(1, 128, 2, 64), noise(1, 128, 2, 64), integers(slots), **options)


@pytest.mark.parametrize(
    ("complaint", "call"),
    [
        ("cache_mode", lambda: write(noise(2, 2, 64), [0, 1])),
        ("twice", lambda: write(noise(2, 2, 64), [1, 1], cache_mode="Norm")),
        ("slots must lie", lambda: write(noise(2, 2, 64), [0, 128], cache_mode="Norm")),
        ("contiguous", lambda: write(noise(2, 6, 64)[:, 2:4], [0, 1], cache_mode="Norm")),
        ("not be empty", lambda: torch_npu.npu_rms_norm(noise(0, 8), noise(8))),
        ("not empty", lambda: torch_npu.npu_swiglu(noise(0, 8))),
        ("from 1 to V", lambda: torch_npu.npu_top_k_top_p(noise(1, 2000), k=integers([2001]))),
        (
            "the table's too",
            lambda: torch_npu.npu_mrope(
                integers([0]), noise(1, 64), noise(1, 64), noise(4, 64).float(), 64, mrope_section=[0, 0, 0]
            ),
        ),
        ("got a tensor on cpu", lambda: noise(3) + torch.ones(3)),
        ("torch.float8_e4m3fn", lambda: noise(3).to(torch.float8_e4m3fn)),
        ("which this NPU lacks", lambda: noise(4).view(torch.uint16) == 0),
        ("not simulated", lambda: torch_npu.npu_fast_gelu(noise(3))),
        ("no kernel", lambda: torch.special.airy_ai(noise(3).float())),
    ],
)
def test_other_wrong_calls_fail(complaint, call):
    with pytest.raises(WrongCall, match=complaint):
        call()


def latent_attention(heads=4, **changes):
    latents, rope = noise(3, 1, 128, 512), {"query_rope": noise(5, heads, 64), "key_rope": noise(3, 1, 128, 64)}
    sizes = {"query": noise(5, heads, 512), "key": latents, "value": latents, "num_heads": heads}
    torch_npu.npu_fused_infer_attention_score(
        **attention_arguments() | sizes | rope | {"num_key_value_heads": 1} | changes
    )


def grouped_matmul(counts, inputs=16):
    settings = {"group_list": integers(counts, torch.int64), "split_item": 2, "group_type": 0, "group_list_type": 1}
    torch_npu.npu_grouped_matmul([noise(3, 16)], [noise(2, inputs, 32)], **settings)


def delta_rule(lengths=(1, 2), state=(2, 1, 32, 16), dtype=torch.bfloat16):
    key, value, beta = (noise(3, 1, *size, dtype=torch.bfloat16).sigmoid() for size in ([16], [32], []))
    settings = {"initial_state": noise(*state, dtype=dtype), "actual_seq_lengths": integers(lengths)}
    torch_npu.npu_chunk_gated_delta_rule(key, key, value, beta=beta, scale=1, g=-beta.float(), **settings)


@pytest.mark.parametrize(
    ("complaint", "call"),
    [
        ("power of two", lambda: latent_attention(heads=5)),
        ("key_rope must be", lambda: latent_attention(key_rope=noise(3, 128, 1, 64))),
        ("add up to M", lambda: grouped_matmul([1, 3])),
        (r"the weight \[E, K, N\]", lambda: grouped_matmul([1, 2], inputs=32)),
        ("add up to T", lambda: delta_rule(lengths=(1, 3))),
        (r"\[B, Nv, Dv, Dk\]", lambda: delta_rule(state=(2, 1, 16, 32))),
        ("the state too", lambda: delta_rule(dtype=torch.float32)),
    ],
)
def test_wrong_calls_for_the_other_kinds_of_layer_fail(complaint, call):
    with pytest.raises(WrongCall, match=complaint):
        call()


def test_the_meta_kernel_judges_each_result(monkeypatch):
    monkeypatch.setattr(device, "_infer_results", lambda *call: [torch.empty(3, 8, device="meta")])
    with pytest.raises(AssertionError, match="meta kernel disagree"):
        torch_npu.npu_swiglu(noise(3, 8))


def test_the_trace_has_the_kernels_of_a_current_cann_and_changes_no_result():
    arguments, x = attention_arguments(), integers([1, 2])
    with recording() as trace:
        torch_npu.npu_fused_infer_attention_score(**arguments)
        x += 3
    assert trace.launches == ["aclnnFusedInferAttentionScoreV3", "aclnnInplaceAdds"]
    assert not trace.waits and not trace.on_aicpu
    assert x.tolist() == [4, 5]


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x[0].item(),
        lambda x: x.tolist(),
        lambda x: x.nonzero(),
        lambda x: x[x > 1],
        lambda x: x.copy_(torch.ones(2, dtype=x.dtype)),
        lambda x: torch.npu.synchronize(),
    ],
)
def test_the_trace_sees_a_wait(call):
    x = integers([1, 2])
    with recording() as trace:
        call(x)
    assert trace.waits


@pytest.mark.parametrize(
    ("reason", "call"),
    [
        ("lshift", lambda x: x << 1),
        ("bitwise_and on torch.uint8", lambda x: x.byte() & 1),
        ("cumsum on torch.int64", lambda x: x.cumsum(0)),
        ("index with indices of different shapes", lambda x: x[x[:, :1], x]),
        ("index_put on torch.uint8", lambda x: x.new_zeros(2, 200).byte().index_put_([x[0, :1]], x[0, 0].byte())),
        ("long rows", lambda x: x.new_zeros(2, 200_000).gather(1, x.new_zeros(2, 1001))),
    ],
)
def test_the_trace_sees_an_op_on_aicpu(reason, call):
    x = integers([[0, 1], [1, 0]], torch.int64)
    with recording() as trace:
        call(x)
    assert reason in trace.on_aicpu[0]
