"""Quantised experts that share one tensor. They must equal the dense ones that transformers restores."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from crosswind.runtime import Fp4Weight, Fp8Weight, dense, load_modules
from tests.support.quantised import original, write_original
from tests.support.reference import decide, edit_config

SHAPES = {
    "model.layers.0.mlp.experts.gate_up_proj": (3, 128, 128),
    "model.layers.0.mlp.experts.down_proj": (3, 128, 64),
}
MXFP4, FP8 = {"quant_method": "mxfp4"}, {"quant_method": "fp8", "weight_block_size": [32, 32]}


def mxfp4(name, shape, transposed):
    """The stored tensors, and the dense one."""
    blocks = torch.randint(256, (*shape[:2], shape[2] // 32, 16), dtype=torch.uint8)
    scales = torch.randint(116, 124, blocks.shape[:3], dtype=torch.uint8)
    restored = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, restored if transposed else restored.mT.contiguous()


def fp8(name, shape, transposed):
    shape = (shape[0], shape[2], shape[1]) if transposed else shape
    codes, scales = torch.randn(shape).to(torch.float8_e4m3fn), torch.rand(shape[0], shape[1] // 32, shape[2] // 32)
    stored = {name: codes, f"{name}_scale_inv": scales, f"{name}_activation_scale": torch.ones(shape[0])}
    return stored, Fp8Dequantize(None)._dequantize_one(codes, scales)


def write(folder, experts, settings=None):
    write_original(folder, experts=True)
    others = {name: tensor for name, tensor in original(experts=True).items() if ".experts." not in name}
    save_file(others | experts, folder / "model.safetensors")
    edit_config(folder, quantization_config=settings)
    return folder


def weights(folder, rank=0, ranks=1, options=None, **storage):
    setup = decide(folder, dtype="float32", **options or {}).setup
    setup = replace(setup, rank=rank, ranks=ranks, storage=replace(setup.storage, **storage))
    return {module.name: module.weight for module in load_modules(setup)}


@pytest.mark.parametrize(("rank", "ranks"), [(0, 1), (1, 4)], ids=["whole", "half of a block"])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("quantise", "settings", "layout"), [(mxfp4, MXFP4, Fp4Weight), (fp8, FP8, Fp8Weight)])
def test_they_stay_packed_and_equal_the_restored_ones(tmp_path, quantise, settings, layout, transposed, rank, ranks):
    torch.manual_seed(0)
    stored, restored = {}, {}
    for name, shape in SHAPES.items():
        tensors, restored[name] = quantise(name, shape, transposed)
        stored |= tensors
    storage = {"transposed_experts": True, "interleaved": ("gate_up",)} if transposed else {}  # as gpt-oss's are
    found = weights(write(tmp_path / "packed", stored, settings), rank, ranks, **storage)
    expected = weights(write(tmp_path / "dense", restored), rank, ranks, **storage)
    assert {name for name, weight in found.items() if isinstance(weight, layout)} == {"gate_up", "down"}
    torch.testing.assert_close(
        {name: dense(each, torch.float32) for name, each in found.items()}, expected, atol=0, rtol=0
    )


def test_a_family_whose_experts_are_transposed_also_takes_them_the_other_way_round(tmp_path):
    """gate_up is square here, so only down's shape can tell."""
    stored = {name: torch.randn(shape) for name, shape in SHAPES.items()}
    expected = weights(write(tmp_path, stored))
    for tensors in (stored, {name: tensor.mT.contiguous() for name, tensor in stored.items()}):
        torch.testing.assert_close(weights(write(tmp_path, tensors), transposed_experts=True), expected, atol=0, rtol=0)


def test_a_fault_in_their_tensors_is_named(tmp_path):
    stored = {key: tensor for name, shape in SHAPES.items() for key, tensor in mxfp4(name, shape, True)[0].items()}
    with pytest.raises(ValueError, match=r"_blocks .* is quantized, but config\.json does not say how"):
        weights(write(tmp_path, stored))
    scales = "model.layers.0.mlp.experts.down_proj_scales"
    with pytest.raises(ValueError, match=rf"{scales} .* \[2, 128, 2\]"):
        weights(write(tmp_path, stored | {scales: stored[scales][:2].clone()}, MXFP4))


def test_dummy_mxfp4_packs_only_the_experts(tmp_path):
    found = weights(write(tmp_path, {}, MXFP4), options={"load_format": "dummy"})
    assert {name for name, weight in found.items() if isinstance(weight, Fp4Weight)} == {"gate_up", "down"}
