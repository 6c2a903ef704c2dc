import gc
from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from crosswind.backend import Experts
from crosswind.runtime import Stacked, dense
from crosswind.weights.dummy import random_fp4, random_fp8, random_int, random_table
from crosswind.weights.formats.common import Grouping
from crosswind_cuda import matrices
from crosswind_cuda.kernels.block_fp8_matmul import block_fp8_matmul
from crosswind_cuda.kernels.experts import expert_matmul, sort_pairs
from crosswind_cuda.kernels.rowwise import RowNorm, normalise_to_fp8
from crosswind_cuda.packing import pack_experts, pack_matrix
from crosswind_cuda.tiles import MatmulTile
from tests.support.cuda import DEVICE, DTYPES, ON_GPU, assert_near

OUTPUTS, INPUTS = 44, 352  # neither is a whole number of tiles, and the last group of 128 is short


def integers(generator, bits=4, group=128, outputs=OUTPUTS, inputs=INPUTS):
    weight = random_int(outputs, inputs, generator, Grouping(bits, group))
    zeros = torch.randint(2**bits, weight.zeros.shape, device=DEVICE, dtype=torch.uint8)
    return replace(weight, zeros=zeros, scales=weight.scales * (1 - 2 * (zeros % 2).half()))


def act_order(generator, outputs=OUTPUTS):
    order = torch.randperm(INPUTS, device=DEVICE, dtype=torch.int32)
    return replace(integers(generator, group=32, outputs=outputs), input_order=order)


def fp4(generator, is_mx, group=None, outputs=OUTPUTS, inputs=INPUTS):
    weight = random_fp4(outputs, inputs, generator, is_mx)
    group = group or weight.group_size
    scales = torch.randint(*(118, 123) if is_mx else (0x28, 0x48), (outputs, -(-inputs // group)), device=DEVICE)
    row_scales = weight.row_scales * (1 if is_mx else torch.rand_like(weight.row_scales) + 0.5)
    return replace(weight, scales=scales.byte(), row_scales=row_scales, group_size=group)


WEIGHTS = {
    "int4": integers,
    "int4 in groups of 32": lambda generator: integers(generator, group=32),
    "int4 in one group": lambda generator: integers(generator, group=-1),
    "int4 in groups of 48": lambda generator: integers(generator, group=48),
    "int8": lambda generator: integers(generator, bits=8, group=64),
    "act-order": act_order,
    "two orders": lambda generator: Stacked(tuple(act_order(generator, OUTPUTS // 2) for _ in range(2))),
    "mxfp4": lambda generator: fp4(generator, is_mx=True),
    "mxfp4, a rank's share": lambda generator: fp4(generator, is_mx=True, group=8, inputs=360),
    "nvfp4": lambda generator: fp4(generator, is_mx=False),
    "table": lambda generator: random_table(OUTPUTS, INPUTS, generator),
    "fp8": lambda generator: random_fp8(OUTPUTS, INPUTS, generator, None),
    "fp8 in blocks": lambda generator: random_fp8(OUTPUTS, INPUTS, generator, (128, 128)),
}


def check(weight, dtype, tokens, tolerance):
    def random(*size):
        return torch.randn(size, device=DEVICE).to(getattr(torch, dtype))

    outputs, inputs = weight.shape
    x, gain, bias, residual = random(tokens, inputs), random(inputs), random(outputs) / 4, random(tokens, outputs) / 4
    exact = weight.dequantise(torch.float32)
    gate, up = (functional.rms_norm(x.float(), [inputs], gain.float(), 1e-6) @ exact.T + bias).chunk(2, dim=1)
    alternating = torch.stack(bias.chunk(2), dim=1).flatten()
    gated = pack_matrix(weight, gated=True).multiply(x, RowNorm(gain, None, 1e-6), alternating, "gated_silu")
    assert_near(gated, functional.silu(gate) * up, tolerance)
    added = pack_matrix(weight).multiply(x, None, bias, "add", residual.clone())
    assert_near(added, residual + x.float() @ exact.T + bias, tolerance)
    if tokens > 2048:  # without a bias, cuBLAS may compute it
        added = pack_matrix(weight).multiply(x, None, None, "add", residual.clone())
        assert_near(added, residual + x.float() @ exact.T, tolerance)
        assert_near(pack_matrix(weight).multiply(x, None, None, "store"), x.float() @ exact.T, tolerance)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.slow] * (n != "int4")) for n in WEIGHTS])
def test_a_packed_matrix_multiplies_as_its_dequantised_form(name, dtype, monkeypatch):
    weight = WEIGHTS[name](torch.Generator(DEVICE).manual_seed(0))
    for tokens in [1, 5, *[200] * ON_GPU]:
        check(weight, dtype, tokens, "fp8" if "fp8" in name and tokens > 1 else dtype)
    for chooser in ("fp8_tile", "block_fp8_tile"):  # as on other cards than Hopper
        monkeypatch.setattr(matrices, chooser, lambda *shape: None)
    check(weight, dtype, 5, dtype)
    monkeypatch.setattr(matrices, "packed_tile", lambda *shape: None)  # as for the largest steps
    check(weight, dtype, 5, dtype)


@pytest.mark.parametrize("name", ["int4", "mxfp4", "nvfp4", "fp8 in blocks"])
def test_a_packed_matrix_keeps_one_copy_of_its_codes_also_after_a_product_that_dequantises_it(name, monkeypatch):
    def live_bytes():
        tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor]
        storages = [each.untyped_storage() for each in tensors if each.device.type == DEVICE]
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    for chooser in ("block_fp8_tile", "packed_tile"):
        monkeypatch.setattr(matrices, chooser, lambda *shape: None)
    gc.collect()
    before, weight = live_bytes(), WEIGHTS[name](torch.Generator(DEVICE).manual_seed(0))
    code_bytes, matrix = weight.codes.nbytes, pack_matrix(weight, gated=True)
    del weight
    matrix.multiply(torch.randn(5, INPUTS, device=DEVICE).half(), None, None, "gated_silu")
    gc.collect()
    assert code_bytes <= live_bytes() - before < 1.25 * code_bytes


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 16, 20, 50, 100, 200, 500, 3000])
def test_packed_matrices_of_real_size(tokens):
    generator = torch.Generator(DEVICE).manual_seed(0)
    for outputs, inputs in [(6144, 4096), (28672, 4096), (4096, 14336)]:
        check(integers(generator, outputs=outputs, inputs=inputs), "bfloat16", tokens, "bfloat16")
        check(fp4(generator, False, outputs=outputs, inputs=inputs), "bfloat16", tokens, "bfloat16")
        check(random_fp8(outputs, inputs, generator, None), "bfloat16", tokens, "fp8")
        check(random_fp8(outputs, inputs, generator, (128, 128)), "bfloat16", tokens, "fp8")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("block_rows", [128, 1])
def test_block_fp8_in_a_large_step(dtype, block_rows):
    check(random_fp8(512, 1024, torch.Generator(DEVICE).manual_seed(0), (block_rows, 128)), dtype, 2101, "fp8")


def test_cublas_gets_only_weights_whose_rows_share_their_scales_in_blocks(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    blocks, rows = (random_fp8(256, 512, torch.Generator(DEVICE), (height, 128)) for height in (128, 1))
    assert pack_matrix(blocks).suits_cublas
    assert not pack_matrix(blocks, gated=True).suits_cublas
    assert not pack_matrix(rows).suits_cublas


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dense", "mxfp4", "fp8"])
def test_an_expert_s_last_pairs_may_take_half_a_tile(name):
    counts, generator = [138, 64, 0, 65, 1], torch.Generator(DEVICE).manual_seed(0)
    experts, shape = Experts(len(counts), 1, False), {"outputs": 64 * len(counts), "inputs": 256}
    weight = {
        "dense": torch.randn(*shape.values(), device=DEVICE).half() / 16,
        "mxfp4": fp4(generator, is_mx=True, **shape),
        "fp8": random_fp8(*shape.values(), generator, (128, 128)),
    }[name]
    chosen = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))[torch.randperm(sum(counts))].to(DEVICE)
    x, factors = torch.randn(len(chosen), 256, device=DEVICE).half(), torch.rand(1, len(chosen), device=DEVICE)
    routing, packed = sort_pairs((chosen[None].int(), factors), experts), pack_experts(weight, False, experts).weight
    out = expert_matmul(x, packed, None, routing, "store", MatmulTile(128, 256 if name == "dense" else 64, 64, 8, 2))
    exact = dense(weight, torch.float32).unflatten(0, (len(counts), -1))
    assert_near(out, torch.einsum("ti,toi->to", x.float(), exact[chosen]) * factors.T, "float16")


@pytest.mark.parametrize("splits", [1, 2])
def test_block_scales_may_be_zero_negative_and_far_apart(splits):
    weight = random_fp8(OUTPUTS, 640, torch.Generator(DEVICE).manual_seed(0), (128, 128))
    factors = torch.tensor([0, -1, 1e-6, 1, 300], device=DEVICE)[torch.randint(5, weight.scales.shape)]
    weight = replace(weight, scales=weight.scales * factors)
    x, x_scales = normalise_to_fp8(torch.randn(7, 640, device=DEVICE), None)
    out, tile = torch.empty(7, OUTPUTS, device=DEVICE), MatmulTile(16, 64, 128, 4, 3, splits)
    block_fp8_matmul(x, x_scales, pack_matrix(weight).weight, None, out, "store", tile)
    expected = x.float() * x_scales[:, None] @ weight.dequantise(torch.float32).T
    assert ((out - expected).abs() <= 0.01 * expected.abs().amax(0) + 1e-12).all()  # each output by its own size


def test_a_row_that_is_not_numbers_stays_so_in_fp8():
    x = torch.randn(2, 64, device=DEVICE)
    x[0, 9] = torch.nan
    assert normalise_to_fp8(x, None)[1].isnan().tolist() == [True, False]


def test_rows_are_rounded_to_fp8_as_torch_rounds_them():
    x = torch.cat([torch.randn(3, 500), torch.zeros(1, 500)]).to(DEVICE) * torch.logspace(-6, 0, 500, device=DEVICE)
    x[:3, 0] = 448 / 64  # so that the scale is exact
    codes, scales = normalise_to_fp8(x, None)
    assert scales[:3].tolist() == pytest.approx([1 / 64] * 3)
    assert (codes.float() != (x * 64).to(torch.float8_e4m3fn).float()).sum() <= 2  # the kernel's division is inexact
