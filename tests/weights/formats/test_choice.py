"""Which format a model gets. These folders hold no weights, so what is refused here is refused before a download."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from crosswind.backend import WeightFormat, hookimpl
from crosswind.backend.registry import Registry, installed
from crosswind.config import EngineConfig
from crosswind.runtime import load_modules
from crosswind.weights.finding import ModelFiles
from crosswind.weights.packed import IntWeight
from tests.support.quantised import FOLDER, original, write_original
from tests.support.reference import ReferenceBackend, decide, edit_config, write_config

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "GEMM"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}


def compressed(layout="pack-quantized", targets=("Linear",), **weights):
    group = {"targets": targets, "weights": {"num_bits": 4, "type": "int", "strategy": "channel"} | weights}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"group_0": group}}


def format_of(folder, formats=None, **options):
    files = ModelFiles(EngineConfig.from_options(model=folder, **options))
    return files.weight_format(formats or installed().weight_formats)


@pytest.mark.parametrize(
    ("settings", "asked", "name"),
    [
        (AWQ, None, "awq"),
        (AWQ, "AWQ", "awq"),
        (AWQ, "awq_marlin", "awq"),
        (AWQ, "moe_wna16", "awq"),
        (GPTQ, "moe_wna16", "gptq"),
        (GPTQ, "gptq_marlin", "gptq"),
        ({"bits": 4}, "gptq", "gptq"),
        (compressed(), None, "compressed-tensors"),
        (None, "fp8", "fp8"),
        ({"quant_method": "fp8", "fmt": "float8_e4m3fn", "scale_fmt": "ue8m0"}, None, "fp8"),
        ({"quant_method": "mxfp4"}, "gpt_oss_mxfp4", "mxfp4"),
    ],
)
def test_the_format_is_the_checkpoints_under_any_of_its_names(tmp_path, settings, asked, name):
    assert format_of(write_config(tmp_path, quantization_config=settings), quantization=asked).name == name


def test_the_settings_may_be_in_the_language_models_config_as_kimis_are(tmp_path):
    nested = {"quantization_config": compressed(strategy="group", group_size=32)}
    assert format_of(write_config(tmp_path, text_config=nested)).name == "compressed-tensors"


@pytest.mark.parametrize(
    ("file", "settings", "name"),
    [
        ("quantize_config.json", {"bits": 4, "group_size": -1, "desc_act": False}, "gptq"),
        ("quant_config.json", {"zero_point": True, "q_group_size": 128, "w_bit": 4}, "awq"),
        ("quant_config.json", {"wbits": 4}, "squeezellm"),
    ],
)
def test_older_checkpoints_have_their_settings_in_a_file_apart(tmp_path, file, settings, name):
    assert format_of(write_config(tmp_path)) is None
    (tmp_path / file).write_text(json.dumps(settings))
    assert format_of(tmp_path).name == name


@pytest.mark.parametrize(
    ("settings", "asked", "message"),
    [
        (None, "awq", "are not quantized. Leave the option out, .* or pass 'fp8'"),
        (None, "aqw", "one of ascend, awq, compressed-tensors, fp8, gptq, modelopt, mxfp4, squeezellm, not 'aqw'"),
        (GPTQ, "awq", "quantized with 'gptq'. Leave the option out, or set it to 'gptq'"),
        (AWQ, "fp8", "set it to 'awq'"),
        ({"quant_method": "bitsandbytes"}, None, "with 'bitsandbytes'. Crosswind reads ascend, awq, "),
        ({"bits": 4}, None, "does not say how. Set quantization"),
        ("gptq", None, "quantization_config as an object"),
        (AWQ | {"version": "gemv"}, None, "version is 'gemv', but Crosswind supports only 'gemm'"),
        (AWQ | {"bits": 8}, None, "bits is 8"),
        (GPTQ | {"bits": 3}, None, "bits is 3, but Crosswind supports only 4 or 8"),
        (GPTQ | {"dynamic": {"+:.*": {"bits": 2}}}, None, "bits is 2"),
        (GPTQ | {"dynamic": {"+:(": {}}}, None, "in dynamic, the pattern .* no valid regular expression"),
        (GPTQ | {"group_size": 0}, None, "group_size must .* not 0"),
        (GPTQ | {"checkpoint_format": "marlin"}, None, "checkpoint_format is 'marlin'"),
        (GPTQ | {"rotation": "hadamard"}, None, "rotation is 'hadamard'"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, None, "fmt is 'e5m2'"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, None, "weight_block_size"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, None, "expert_dtype is 'fp4'"),
        (compressed("int-quantized", num_bits=4), None, "num_bits is 4"),
        (compressed("nvfp4-pack-quantized", type="float", group_size=32), None, "group_size is 32"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 32}, None, "group_size is 32"),
        (compressed("nvfp4-pack-quantized", type="float", num_bits=8), None, "format is 'nvfp4-pack-quantized'"),
        (compressed(targets="Linear"), None, "targets must .* not 'Linear'"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, None, "sparse-24"),
        (compressed() | {"transform_config": {"config_groups": {}}}, None, "transform_config"),
    ],
)
def test_what_cannot_be_honoured_is_refused_before_the_weights_are_looked_for(tmp_path, settings, asked, message):
    with pytest.raises(ValueError, match=message):
        decide(write_config(tmp_path, quantization_config=settings), quantization=asked)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_algo": "W4A16_AWQ"}, "W4A16_AWQ"),
        ({"quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"lm_head": {"quant_algo": "MXFP8"}}}, "MXFP8"),
    ],
)
def test_modelopts_other_kinds_are_refused_by_name_before_the_weights_are_looked_for(tmp_path, settings, named):
    (write_config(tmp_path) / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    with pytest.raises(ValueError, match=f"quant_algo is '{named}'"):
        decide(tmp_path)


@pytest.mark.parametrize("name", ["compressed-mxfp4", "compressed-nvfp4", "modelopt-nvfp4-mixed"])
def test_a_backend_of_the_first_release_never_gets_fp4(name):
    with pytest.raises(ValueError, match="backend does not support weights in FP4"):
        decide(FOLDER / name, ReferenceBackend(contract_version=1))
    assert decide(FOLDER / "modelopt-fp8", ReferenceBackend(contract_version=1)).setup.weight_format


class Int8(WeightFormat):
    """The example of docs/quantisation.md."""

    name = "int8"

    def read(self, stored):
        if not stored.has("scale"):
            return None
        signed = stored.tensor("weight", "int8", (stored.outputs, stored.inputs))[stored.rows, stored.columns]
        scales = stored.tensor("scale", "float", (stored.outputs, 1))[stored.rows]
        zeros = torch.full(scales.shape, 128, dtype=torch.uint8)
        return IntWeight((signed.int() + 128).byte(), 8, signed.shape[1], scales, zeros)


def test_a_plugin_adds_a_format(tmp_path):
    plugin = type("Plugin", (), {"crosswind_weight_formats": hookimpl(lambda self: [Int8])})()
    registry = Registry.load([SimpleNamespace(name="int8", dist=None, load=lambda: plugin)])
    folder, down = write_original(tmp_path), "model.layers.0.mlp.down_proj"
    setup = decide(folder, dtype="float32").setup
    signed = torch.arange(128 * 192).view(128, 192).to(torch.int8)
    tensors = original() | {f"{down}.weight": signed, f"{down}.scale": torch.full((128, 1), 0.5)}
    save_file(tensors, folder / "model.safetensors")
    edit_config(folder, quantization_config={"quant_method": "int8"})
    setup = replace(setup, weight_format=format_of(folder, registry.weight_formats), rank=1, ranks=2)
    (weight,) = (module.weight for module in load_modules(setup) if module.name == "down")
    assert torch.equal(weight.dequantise(torch.float32), signed[:, 96:] * 0.5)
