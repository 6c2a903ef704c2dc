import pytest
import torch

from crosswind.backend import Batch
from crosswind.runtime import Decoder, Linear, Module, Ops, TorchAttention, TorchDevice, load_modules
from crosswind_cuda.attention import CudaAttention
from crosswind_cuda.kernels.matmul import matmul
from crosswind_cuda.ops import CudaOps
from crosswind_cuda.tiles import MatmulTile
from tests.support.cuda import DEVICE, DTYPES, ON_GPU, assert_near, make_layout, make_setup

AWKWARD = {"hidden_size": 200, "intermediate_size": 328, "vocab_size": 501, "head_size": 48}
EVERYTHING = {"qk_norm": True, "qkv_bias": True, "attention_out_bias": True, "mlp_bias": True}
REAL = {"hidden_size": 1536, "intermediate_size": 8960, "vocab_size": 151_936, "num_heads": 12, "head_size": 128}


def check(dtype, tokens, shape):
    setup, device = make_setup(dtype, **shape), TorchDevice(DEVICE)
    modules = [
        module._replace(weight=module.weight * 3 if module.weight.ndim == 2 else module.weight.normal_(1, 0.3))
        for module in load_modules(setup, DEVICE)
    ]
    exact = [Module(name, layer, w.float(), None if b is None else b.float()) for name, layer, w, b in modules]
    ours = Decoder(CudaOps(setup, device.torch, CudaAttention(setup, device)), modules)
    reference = Decoder(Ops(setup, device.torch, TorchAttention(setup, device)), exact)
    layout, num_blocks = make_layout([(70, tokens)], setup.block_size)
    ids = torch.randint(setup.spec.vocab_size, (tokens,), device=DEVICE)
    batch = Batch.build(ids, layout, None, device.upload)
    batch.plan = ours.ops.attention.plan(layout)

    def random(*size):
        return torch.randn(size, device=DEVICE).to(getattr(torch, dtype))

    spec = setup.spec
    cache = random(2, num_blocks, spec.num_kv_heads, setup.block_size, spec.head_size)
    hidden, inner = random(tokens, spec.hidden_size), random(tokens, spec.intermediate_size)

    def run(decoder, hidden, inner, cache):
        ops, layer = decoder.ops, decoder.layers[0]
        return [
            ops.embed(ids, decoder.embedding),
            ops.attend(hidden, layer, tuple(cache), batch),
            ops.gated(hidden, layer.mlp_norm, layer.gate_up),
            ops.add_linear(hidden.clone(), inner, layer.down),
            decoder.logits(hidden),
        ]

    exact_cache = cache.to(torch.float32, copy=True)
    expected = run(reference, hidden.float(), inner.float(), exact_cache.transpose(2, 3))
    for actual, wanted in zip([*run(ours, hidden, inner, cache), cache], [*expected, exact_cache], strict=True):
        assert_near(actual, wanted, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tokens", [1, 3, *[17, 70, 300, 2100] * ON_GPU])
@pytest.mark.parametrize("shape", [{}, AWKWARD | EVERYTHING], ids=["plain", "awkward"])
def test_the_wide_ops_match_the_reference(dtype, tokens, shape):
    check(dtype, tokens, shape)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 2, 20, 50, 100, 200, 500, 3000])
def test_the_wide_ops_match_at_real_size(tokens):
    check("bfloat16", tokens, REAL | {"qkv_bias": True})


@pytest.mark.parametrize("splits", [1, 3])
def test_a_product_writes_nothing_outside_its_output(splits):
    x, weight, bias = (torch.randn(shape, device=DEVICE).half() for shape in [(70, 200), (72, 200), (72,)])
    buffer = torch.randn(74, 72, device=DEVICE).half()
    expected = buffer.float()
    expected[2:-2] += x.float() @ weight.float().T + bias
    matmul(x, Linear(weight, bias), buffer[2:-2], "add", MatmulTile(64, 32, 64, 4, 2, splits))
    assert_near(buffer, expected, "float16")
