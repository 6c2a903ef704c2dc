"""Checkpoints that Huawei's ModelSlim wrote, against what its own layers make of them."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from crosswind.runtime import load_modules
from crosswind.weights.packed import Int8Inputs, IntWeight
from tests.support.quantised import MODELSLIM, MODELSLIM_NAMES, PROMPT, sketch, write_original
from tests.support.reference import edit_config, generate, running
from tests.weights.formats.test_formats import assert_ranks_hold_their_shares, matrices, projections, setup_of

BFLOAT16 = "w8a8-experts"
"""ModelSlim rounds its `deq_scale` to bfloat16 as it saves, so the file differs a little from the layers."""
LAYER = "model.layers.0"
QUERY, DOWN = f"{LAYER}.self_attn.q_proj", f"{LAYER}.mlp.down_proj"


def edited(name, tmp_path, description=None, tensors=None):
    """A copy with these entries changed. None removes one."""
    folder = shutil.copytree(MODELSLIM / name, tmp_path / name)
    (described,), (weights,) = folder.glob("*description*"), folder.glob("quant*.safetensors")
    entries = json.loads(described.read_text()) | (description or {})
    described.write_text(json.dumps({key: value for key, value in entries.items() if value is not None}))
    changed = load_file(weights) | (tensors or {})
    save_file({key: value.clone() for key, value in changed.items() if value is not None}, weights)
    return folder


def biases(setup):
    return {module.name: module.bias for module in load_modules(setup) if module.bias is not None}


@pytest.mark.parametrize("name", MODELSLIM_NAMES)
def test_weights_are_what_modelslim_restores(name):
    expected, found = load_file(MODELSLIM / name / "expected.safetensors"), matrices(MODELSLIM / name)
    assert found.keys() == {key for key in expected if key.endswith(".weight")}
    for key, weight in found.items():
        torch.testing.assert_close(sketch(weight), expected[key], atol=3e-3, rtol=4e-3 if name == BFLOAT16 else 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELSLIM_NAMES)
def test_the_model_scores_a_prompt_as_transformers_does_with_the_restored_weights(name):
    best = load_file(MODELSLIM / name / "expected.safetensors")["logprobs"].max(-1)
    with running(MODELSLIM / name) as engine:
        outputs = generate(engine, [PROMPT[:length] for length in range(1, len(PROMPT) + 1)], max_tokens=1)
    assert [token.token_id for (token,) in outputs] == best.indices.tolist()
    found = torch.tensor([token.logprob for (token,) in outputs])
    torch.testing.assert_close(found, best.values, atol=1e-2 if name == BFLOAT16 else 2e-3, rtol=0)


@pytest.mark.parametrize("name", MODELSLIM_NAMES)
def test_each_rank_has_exactly_its_share(name):
    assert_ranks_hold_their_shares(setup_of(MODELSLIM / name), 2)


def test_only_one_rank_adds_the_bias_of_a_sum():
    setup = setup_of(MODELSLIM / "w8a8-smoothed")
    whole, first, second = (biases(replace(setup, rank=rank, ranks=ranks)) for rank, ranks in ((0, 1), (0, 2), (1, 2)))
    assert first["attention_out"].equal(whole["attention_out"]) and "attention_out" not in second
    halves = zip(first["gate_up"].chunk(2), second["gate_up"].chunk(2), strict=True)
    torch.testing.assert_close(torch.cat([half for pair in halves for half in pair]), whole["gate_up"])


def test_a_backend_learns_how_inputs_may_be_rounded_and_gets_no_norm_with_a_bias():
    setup = setup_of(MODELSLIM / "w8a8-smoothed")
    weights, stored = projections(setup), load_file(next(setup.folder.glob("quant*.safetensors")))
    shift = tuple(stored[f"{LAYER}.input_layernorm.bias"].tolist())
    scale, offset = (stored[f"{QUERY}.input_{each}"].item() for each in ("scale", "offset"))
    assert any(shift) and weights["qkv"].int8_inputs == Int8Inputs(scale, offset, shift)
    assert weights["gate_up"].int8_inputs.scale is None
    assert biases(setup).keys() == {"qkv", "attention_out", "gate_up"}
    experts = projections(setup_of(MODELSLIM / "w4a8-experts"))["down"]
    assert (experts.bits, experts.int8_inputs) == (4, Int8Inputs())
    assert projections(setup_of(MODELSLIM / "older-w8a16"))["down"].int8_inputs is None


def test_a_bias_that_is_stored_only_in_quant_bias_is_found(tmp_path):
    folder = edited("w8a8-smoothed", tmp_path, tensors={f"{LAYER}.self_attn.o_proj.bias": None})
    stored = load_file(next((MODELSLIM / "w8a8-smoothed").glob("quant*.safetensors")))
    found = biases(setup_of(folder))["attention_out"]
    torch.testing.assert_close(found, stored[f"{LAYER}.self_attn.o_proj.bias"], atol=1e-4, rtol=0)


def test_it_is_preferred_to_a_dense_original_in_the_same_folder_and_to_settings_for_mindie(tmp_path):
    folder = write_original(edited("older-w8a8", tmp_path))
    edit_config(folder, quantize="w8a8", quantization_config={"w_bit": 8, "a_bit": 8})
    assert isinstance(projections(setup_of(folder, quantization="ascend"))["down"], IntWeight)


def test_dummy_weights_are_for_int8_products(tmp_path):
    weights = projections(setup_of(write_original(tmp_path), quantization="ascend", load_format="dummy"))
    assert {(weight.bits, weight.int8_inputs) for weight in weights.values()} == {(8, Int8Inputs())}


@pytest.mark.parametrize(
    ("description", "message"),
    [
        ({f"{QUERY}.weight": "W8A8_MIX"}, "q_proj.weight has the scheme 'W8A8_MIX'. Crosswind reads W8A8"),
        ({f"{QUERY}.weight": ["W4A4"]}, "q_proj.weight has the scheme"),
        ({f"{QUERY}.weight_scale_second": "W4A8_DYNAMIC"}, "a second scale for each group"),
        ({"kv_cache_type": "C8"}, "kv_cache_type"),
        ({"metadata": {"quarot": {}}}, "rotations while the model runs"),
        ({"group_size": "all"}, "group_size"),
    ],
)
def test_what_cannot_be_read_is_refused_from_the_description(tmp_path, description, message):
    with pytest.raises(ValueError, match=message):
        setup_of(edited("w8a8-smoothed", tmp_path, description))


@pytest.mark.parametrize(
    ("name", "description", "tensors", "message"),
    [
        ("older-w8a8", {f"{DOWN}.weight": None}, {}, "down_proj.weight is quantized, but .* gives it no scheme"),
        ("older-w8a8", {f"{DOWN}.weight": "W4A8_DYNAMIC"}, {}, r"down_proj.weight .* shape \[64, 192\]"),
        ("older-w8a8", {}, {f"{DOWN}.input_scale": torch.zeros(1)}, "down_proj has the input scale 0"),
        ("older-w8a8", {}, {f"{DOWN}.weight_offset": torch.ones(128, 1)}, "weight_offset is not 0"),
        ("older-w8a8", {}, {f"{DOWN}.quant_bias": None}, "lacks the tensor .*down_proj.quant_bias"),
        ("older-w8a8", {}, {"model.norm.bias": torch.ones(128)}, "model.norm a bias"),
        ("older-w8a16", {}, {f"{DOWN}.weight_offset": torch.full((128, 1), 0.5)}, "values that are not int8"),
        ("w8a8-experts", {}, {f"{LAYER}.post_attention_layernorm.bias": torch.ones(128)}, "layernorm a bias"),
        ("w8a8-experts", {}, {f"{LAYER}.mlp.experts.1.up_proj.bias": torch.ones(64)}, "experts.1.up_proj a bias"),
    ],
)
def test_tensors_that_would_be_misread_are_named(tmp_path, name, description, tensors, message):
    with pytest.raises(ValueError, match=message):
        projections(setup_of(edited(name, tmp_path, description, tensors)))


def test_a_lost_description_is_named(tmp_path):
    folder = edited("older-w8a8", tmp_path)
    next(folder.glob("*description*")).unlink()
    with pytest.raises(ValueError, match=r"quant_model_description\.json"):
        projections(setup_of(folder))
