"""Checkpoints that other people's quantisers wrote, against what their own code makes of them."""

import json
import re
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from crosswind.models.blocks import decoder_modules
from crosswind.runtime import load_modules
from crosswind.weights.packed import Fp4Weight, Fp8Weight, IntWeight, Packed, Stacked, TableWeight, dense
from crosswind.weights.slicing import parts_of
from tests.support.quantised import FOLDER, NAMES, PROMPT, original, sketch, write_original
from tests.support.reference import decide, edit_config, generate, running, write_config

DOWN = "model.layers.0.mlp.down_proj"
PROJECTIONS = ("qkv", "attention_out", "gate_up", "down")


def setup_of(folder, **options):
    return decide(folder, dtype="float32", **options).setup


def first_parts(setup, name):
    module = next(module for module in decoder_modules(setup.whole) if module.name == name)
    return parts_of(module, setup.storage, setup.rank, setup.ranks)


def projections(setup):
    return {module.name: module.weight for module in load_modules(setup) if module.name in PROJECTIONS}


def matrices(folder, **options):
    """The dense matrices that the loader's stand for, under the checkpoint's names."""
    setup, found = setup_of(folder, **options), {}
    for name, weight in projections(setup).items():
        parts = first_parts(setup, name)
        pieces = dense(weight, torch.float32).split([part.height for part in parts])
        found |= {f"{part.module}.weight": piece for part, piece in zip(parts, pieces, strict=True)}
    return found


def copy_of(name, tmp_path, **changes):
    """With these entries of its quantization_config changed."""
    folder = shutil.copytree(FOLDER / name, tmp_path / name)
    edit_config(folder, quantization_config=settings_of(folder) | changes)
    return folder


def settings_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def edit_tensors(folder, changes):
    tensors = load_file(folder / "model.safetensors") | changes
    kept = {name: tensor.contiguous().clone() for name, tensor in tensors.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors")


def error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


@pytest.fixture
def squeezellm(tmp_path):
    """No quantiser for it can be installed, so this follows the authors' `pack2`, with quantiles for centroids."""
    folder, changes, restored = write_original(tmp_path / "squeezellm"), {}, {}
    for name, weight in original().items():
        if name.endswith("_proj.weight"):
            table = weight.float().quantile((torch.arange(16) + 0.5) / 16, dim=1).T
            codes = (weight[:, :, None] - table[:, None]).abs().argmin(-1)
            words = sum(codes.T[field::8] << 4 * field for field in range(8)).int()
            module = name.removesuffix(".weight")
            changes |= {name: None, f"{module}.qweight": words, f"{module}.lookup_table": table}
            restored[name] = table.gather(1, codes)
    edit_tensors(folder, changes)
    (folder / "quant_config.json").write_text('{"wbits": 4}')
    return folder, restored


@pytest.mark.parametrize("name", NAMES)
def test_weights_are_what_the_quantiser_restores_and_near_the_originals(name):
    expected, originals = load_file(FOLDER / name / "expected.safetensors"), original("experts" in name)
    found = matrices(FOLDER / name)
    assert found.keys() - expected.keys() <= {"model.layers.0.self_attn.k_proj.weight"}  # one recipe leaves it dense
    bound = 0.01 if name in ("gptq-8", "compressed-int8") else 0.03 if "fp8" in name else 0.16
    for key, weight in found.items():
        assert error(weight, originals[key].float()) < bound
        if key in expected:  # quantisers restore in 16 bits, auto-round's FP8 in bfloat16
            torch.testing.assert_close(
                sketch(weight), expected[key], atol=2e-2 if name == "fp8-block" else 3e-3, rtol=0
            )


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_the_model_scores_a_prompt_as_transformers_does_with_the_restored_weights(name):
    expected = load_file(FOLDER / name / "expected.safetensors")["logprobs"]
    with running(FOLDER / name) as engine:
        outputs = generate(engine, [PROMPT[:length] for length in range(1, len(PROMPT) + 1)], max_tokens=1)
    best = expected.max(-1)
    assert [token.token_id for (token,) in outputs] == best.indices.tolist()
    found = torch.tensor([token.logprob for (token,) in outputs])
    torch.testing.assert_close(found, best.values, atol=2e-2 if name == "fp8-block" else 2e-3, rtol=0)


@pytest.mark.parametrize("name", NAMES)
def test_weights_stay_packed(name):
    for weight in projections(setup_of(FOLDER / name)).values():
        bits = 8 * weight.nbytes / (weight.shape[0] * weight.shape[1])
        assert isinstance(weight, Packed)
        assert isinstance(weight, Stacked) or bits <= (9 if "8" in name or "mixed" in name else 5.5)


def test_the_fixtures_have_the_awkward_cases():
    weights = projections(setup_of(FOLDER / "gptq-act-order"))
    assert isinstance(weights["qkv"], IntWeight)  # queries, keys and values share their order, so one matrix does
    assert weights["down"].input_order.tolist() != sorted(weights["down"].input_order.tolist())
    assert (weights["down"].zeros == 0).any()
    assert (projections(setup_of(FOLDER / "gptq-4"))["down"].scales < 0).any()
    assert isinstance(projections(setup_of(FOLDER / "gptq-experts"))["down"], Stacked)
    mixed = projections(setup_of(FOLDER / "gptq-v2-mixed"))
    assert [type(part) for part in mixed["qkv"].parts] == [IntWeight, torch.Tensor, IntWeight]
    assert (mixed["attention_out"].bits, mixed["down"].bits) == (8, 4)


def assert_ranks_hold_their_shares(setup, ranks):
    whole = {name: dense(weight, torch.float32) for name, weight in projections(setup).items()}
    for rank in range(ranks):
        own = replace(setup, rank=rank, ranks=ranks)
        for name, weight in projections(own).items():
            parts = first_parts(own, name)
            pieces = zip(parts, whole[name].split([part.shape[0] for part in parts]), strict=True)
            assert_same(
                dense(weight, torch.float32), torch.cat([piece[part.rows, part.columns] for part, piece in pieces])
            )


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("name", NAMES)
def test_each_rank_has_exactly_its_share_even_of_a_group(name, ranks):
    assert_ranks_hold_their_shares(setup_of(FOLDER / name), ranks)


@pytest.mark.parametrize("ranks", [2, 4])
def test_a_ranks_share_of_act_order_is_padded_to_whole_groups(ranks):
    setup = setup_of(FOLDER / "gptq-act-order")
    for rank in range(ranks):
        down = projections(replace(setup, rank=rank, ranks=ranks))["down"]
        assert down.padding and down.group_size % 32 == 0
        assert len(down.input_order) == down.scales.shape[1] * down.group_size


def test_a_family_that_stores_parts_stacked_and_pairs_dimensions_otherwise_may_be_quantised(tmp_path):
    quantised, plain = copy_of("gptq-4", tmp_path), write_original(tmp_path / "dense")
    edit_tensors(plain, matrices(quantised))
    for folder, axis, suffixes in ((quantised, 1, ("qweight", "qzeros", "scales")), (plain, 0, ("weight",))):
        tensors, mlp = load_file(folder / "model.safetensors"), "model.layers.0.mlp"
        changes = dict.fromkeys(name for name in tensors if re.search("gate_proj|up_proj|o_proj.bias", name))
        for suffix in suffixes:
            halves = [tensors[f"{mlp}.{part}_proj.{suffix}"] for part in ("gate", "up")]
            changes[f"{mlp}.gate_up_proj.{suffix}"] = torch.cat(halves, axis)
        edit_tensors(folder, changes)
        edit_config(folder, model_type="glm")
    found, expected = (projections(replace(setup_of(folder), rank=1, ranks=2)) for folder in (quantised, plain))
    assert_same({name: weight.dequantise(torch.float32) for name, weight in found.items()}, expected)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt2", "glm", "mixtral"])
def test_fp8_can_be_made_from_transposed_stacked_and_expert_weights(tiny, family):
    expected = projections(setup_of(tiny(family)))
    for name, weight in projections(setup_of(tiny(family), quantization="fp8")).items():
        assert 0 < error(weight.dequantise(torch.float32), expected[name]) < 0.03


def test_squeezellm_looks_each_code_up_in_its_rows_table(squeezellm):
    folder, restored = squeezellm
    assert isinstance(projections(setup_of(folder))["qkv"], TableWeight)
    assert_same(matrices(folder, quantization="squeezellm"), restored)
    assert_ranks_hold_their_shares(setup_of(folder), 4)
    edit_tensors(folder, {f"{DOWN}.vals": torch.ones(3)})
    with pytest.raises(ValueError, match="sparse outliers"):
        matrices(folder)


def test_squeezellm_is_published_as_one_pickle_with_the_models_name(squeezellm):
    folder, restored = squeezellm
    torch.save(load_file(folder / "model.safetensors"), folder / "sq-llama-2-7b-w4-s0.pt")
    (folder / "model.safetensors").unlink()
    assert_same(matrices(folder), restored)


def test_fp8_made_while_loading_is_torchs_cast_of_each_scaled_row(tmp_path):
    folder, originals = write_original(tmp_path), original()
    for name, weight in matrices(folder, quantization="fp8").items():
        scales = originals[name].float().abs().amax(1, keepdim=True) / 448
        assert_same(weight, (originals[name] / scales).to(torch.float8_e4m3fn).float() * scales)
    setup = setup_of(folder, quantization="fp8")
    assert {module.name for module in load_modules(setup) if isinstance(module.weight, Fp8Weight)} == set(PROJECTIONS)
    assert_ranks_hold_their_shares(setup, 2)


@pytest.mark.parametrize("name", ["compressed-fp8-tensor", "compressed-fp8-channel"])
def test_the_fp8_method_keeps_the_same_tensors_and_may_add_scales_for_activations(tmp_path, name):
    folder = copy_of(name, tmp_path)
    edit_config(folder, quantization_config={"quant_method": "fp8", "activation_scheme": "static"})
    edit_tensors(folder, {f"{DOWN}.input_scale": torch.ones(()), "model.layers.0.self_attn.k_scale": torch.ones(())})
    assert_same(matrices(folder), matrices(FOLDER / name))


def test_fp8_scales_may_be_named_scale_and_stored_as_exponents(tmp_path):
    floats, exponents = (copy_of("fp8-block", tmp_path / kind) for kind in ("floats", "exponents"))
    name = f"{DOWN}.weight_scale_inv"
    scales = load_file(floats / "model.safetensors")[name].float().log2().ceil().exp2()
    edit_tensors(floats, {name: scales, f"{DOWN}.activation_scale": torch.ones(())})
    edit_tensors(exponents, {name: None, f"{DOWN}.scale": scales.to(torch.float8_e8m0fnu)})
    assert_same(matrices(exponents), matrices(floats))


@pytest.mark.parametrize("name", [name for name in NAMES if name.startswith("modelopt")])
def test_modelopts_settings_may_be_in_either_of_its_files_alone(tmp_path, name):
    older, newer = (shutil.copytree(FOLDER / name, tmp_path / age) for age in ("older", "newer"))
    edit_config(older, "quantization_config")
    (newer / "hf_quant_config.json").unlink()
    assert_same(matrices(older, quantization="modelopt"), matrices(FOLDER / name))
    assert_same(matrices(older), matrices(newer))


@pytest.mark.parametrize("name", ["compressed-mxfp4", "modelopt-nvfp4-mixed"])
def test_fp4_parts_with_different_tensor_scales_become_one_matrix(name):
    assert isinstance(projections(setup_of(FOLDER / name))["gate_up"], Fp4Weight)


def test_a_quantised_head_is_used_though_the_config_ties_it(tmp_path):
    folder = copy_of("compressed-fp8-channel", tmp_path)
    tensors, query = load_file(folder / "model.safetensors"), "model.layers.0.self_attn.q_proj"
    edit_tensors(folder, {f"lm_head.{end}": tensors[f"{query}.{end}"][:32] for end in ("weight", "weight_scale")})
    (head,) = (module.weight for module in load_modules(setup_of(folder)) if module.name == "head")
    assert_same(head.dequantise(torch.float32), matrices(folder)[f"{query}.weight"][:32])


@pytest.mark.parametrize("name", ["compressed-mxfp4", "compressed-nvfp4"])
def test_dummy_fp4_weights_are_of_a_real_models_size(name):
    values = projections(setup_of(FOLDER / name, load_format="dummy"))["gate_up"].dequantise(torch.float32)
    assert abs(values.mean()) < 0.001 and 0.018 < values.std() < 0.024


def test_an_early_gptq_file_has_biases_of_zero_and_no_group_index(tmp_path):
    folder = copy_of("gptq-4", tmp_path)
    edit_tensors(folder, {f"{DOWN}.bias": torch.zeros(128), f"{DOWN}.g_idx": None})
    assert_same(matrices(folder), matrices(FOLDER / "gptq-4"))


def test_other_writers_of_gptq_v1_wrap_each_zero_by_itself(tmp_path):
    folder = copy_of("gptq-v2-mixed", tmp_path, checkpoint_format="gptq", meta=None)
    changes = {}
    for name, words in load_file(folder / "model.safetensors").items():
        if name.endswith(".qzeros"):
            bits = 8 if "o_proj" in name else 4
            changes[name] = sum(((words >> shift) - 1 & 2**bits - 1) << shift for shift in range(0, 32, bits))
    edit_tensors(folder, changes)
    assert_same(matrices(folder), matrices(FOLDER / "gptq-v2-mixed"))


def test_compressed_tensors_may_have_act_order(tmp_path):
    folder, name = copy_of("compressed-int4", tmp_path), f"{DOWN}.weight"
    groups = torch.randperm(192, generator=torch.Generator().manual_seed(0)) // 64
    edit_tensors(folder, {f"{DOWN}.weight_g_idx": groups.int()})
    scales = load_file(folder / "model.safetensors")[f"{DOWN}.weight_scale"].float()
    codes = matrices(FOLDER / "compressed-int4")[name] / scales.repeat_interleave(64, dim=1)
    torch.testing.assert_close(matrices(folder)[name], codes * scales[:, groups])


def test_a_quantised_head_stays_packed_and_is_padded_for_the_last_rank(tmp_path):
    folder = copy_of("compressed-fp8-channel", tmp_path)
    tensors, query = load_file(folder / "model.safetensors"), "model.layers.0.self_attn.q_proj"
    head = {f"lm_head.{suffix}": tensors[f"{query}.{suffix}"][:31] for suffix in ("weight", "weight_scale")}
    edit_tensors(folder, head | {"model.embed_tokens.weight": tensors["model.embed_tokens.weight"][:31]})
    edit_config(folder, tie_word_embeddings=False, vocab_size=31)
    (last,) = (
        module.weight for module in load_modules(replace(setup_of(folder), rank=1, ranks=2)) if module.name == "head"
    )
    expected = matrices(folder)[f"{query}.weight"][16:31]
    assert isinstance(last, Packed)
    assert_same(last.dequantise(torch.float32), torch.cat([expected, torch.zeros(1, 128)]))


@pytest.mark.parametrize(
    "name",
    ["awq", "gptq-act-order", "fp8-block", "compressed-fp8-channel", "compressed-int4-experts", "compressed-nvfp4"],
)
@pytest.mark.slow
def test_any_missing_or_misshapen_tensor_is_named(tmp_path, name):
    folder = copy_of(name, tmp_path)
    tensors = load_file(FOLDER / name / "model.safetensors")
    for key in [key for key in tensors if ".q_proj." in key and not key.endswith("weight_shape")]:
        for broken in (
            None,
            torch.cat([tensors[key]] * 2),
            tensors[key].bool() if "idx" not in key else tensors[key] + 1,
        ):
            edit_tensors(folder, tensors | {key: broken})
            with pytest.raises(ValueError, match=f"tensor {key}[. ]"):
                matrices(folder)


def test_a_bias_that_the_model_has_no_place_for_must_be_zero(tmp_path):
    folder = copy_of("gptq-4", tmp_path)
    edit_tensors(folder, {f"{DOWN}.bias": torch.ones(128)})
    with pytest.raises(ValueError, match=f"no place .* {DOWN}.bias"):
        matrices(folder)


def test_quantised_tensors_without_their_settings_are_told_apart_from_missing_ones(tmp_path):
    folder = copy_of("awq", tmp_path)
    edit_config(folder, "quantization_config")
    with pytest.raises(ValueError, match=r"qweight .* is quantized, but config\.json does not say how"):
        matrices(folder)
    overrides = {"quantization_config": settings_of(FOLDER / "awq")}
    assert_same(matrices(folder, hf_overrides=overrides), matrices(FOLDER / "awq"))


@pytest.mark.parametrize(
    ("method", "kind"),
    [
        ("awq", IntWeight),
        ("gptq", IntWeight),
        ("compressed-tensors", IntWeight),
        ("squeezellm", TableWeight),
        ("fp8", Fp8Weight),
    ],
)
def test_dummy_weights_are_packed_and_of_a_real_models_size(tmp_path, method, kind):
    folder = write_config(tmp_path, hidden_size=256, intermediate_size=320, num_hidden_layers=1)
    for weight in projections(setup_of(folder, load_format="dummy", quantization=method)).values():
        values = weight.dequantise(torch.float32)
        assert type(weight) is kind
        assert abs(values.mean()) < 0.001 and 0.018 < values.std() < 0.022
