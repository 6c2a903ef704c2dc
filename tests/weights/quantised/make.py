"""Writes the checkpoints in this folder with other people's quantisers. The tests do not run it.

    python -m tests.weights.quantised.make [NAME ...]

It needs an environment of its own, with auto-round 0.16.1, gptqmodel 7.7.0, llmcompressor 0.15.0 or nvidia-modelopt
0.47.0, and uses nothing of Crosswind's. Beside each checkpoint goes `expected.safetensors`: a sketch of each matrix as
the quantiser's own code restores it, and the logprobs that transformers gives with those matrices.
"""

import copy
import json
import os
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.quantised import FOLDER, PROMPT, original, sketch, write_original

os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")  # it fails with fewer


def auto_round(source, target, layout, **options):
    from auto_round import AutoRound

    quantiser = AutoRound(str(source), iters=0, disable_opt_rtn=True, device_map="cpu", **options)
    quantiser.quantize_and_save(str(target), format=layout)


def gptqmodel(source, target, backend="gptq_torch", **options):
    from gptqmodel import GPTQModel, QuantizeConfig

    if "method" not in options:
        options |= {"desc_act": True, "act_group_aware": False}
    model = GPTQModel.load(
        str(source), QuantizeConfig(device="cpu", offload_to_disk=False, **options), dtype=torch.float16
    )
    rows = torch.randint(3, 32, (16, 64)).tolist()
    model.quantize([{"input_ids": row, "attention_mask": [1] * len(row)} for row in rows], backend=backend)
    model.save(str(target))


def llmcompressor(source, target, inputs=None, **weights):
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from llmcompressor import model_free_ptq

    scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**weights), input_activations=inputs)
    model_free_ptq(
        source, target, scheme=scheme, ignore=["lm_head", "model.embed_tokens", "re:.*mlp.gate$"], device="cpu"
    )


def llmcompressor_preset(source, target, scheme):
    from llmcompressor import model_free_ptq

    model_free_ptq(source, target, scheme=scheme, ignore=["lm_head", "model.embed_tokens"], device="cpu")


def modelopt(source, target, preset, attention_in_fp8=False):
    from modelopt.torch import export, quantization

    config = copy.deepcopy(getattr(quantization, preset))
    if attention_in_fp8:
        config["quant_cfg"].append({"quantizer_name": "*self_attn*_proj*", "cfg": {"num_bits": (4, 3), "axis": None}})
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float16)
    model = quantization.quantize(model, config, lambda model: model(torch.randint(3, 32, (4, 64))))
    export.export_hf_checkpoint(model, export_dir=target)


def restore_modelopt(folder):
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    tensors, restored = load_file(folder / "model.safetensors"), {}
    for module in (name.removesuffix(".weight_scale") for name in tensors if name.endswith(".weight_scale")):
        codes, scale = tensors[f"{module}.weight"], tensors[f"{module}.weight_scale"]
        if codes.dtype == torch.uint8:
            packed = NVFP4QTensor(torch.Size((len(codes), codes.shape[1] * 2)), torch.float32, codes)
            double_scale = tensors[f"{module}.weight_scale_2"]
            restored[module] = packed.dequantize(scale=scale, double_scale=double_scale, block_sizes={-1: 16})
        elif scale.ndim > 1:
            blocks = {"scale": scale.flatten(1), "block_sizes": {-1: 128, -2: 128}}
            restored[module] = FP8QTensor(codes.shape, torch.float32, codes).dequantize(**blocks)
        else:
            restored[module] = FP8QTensor(codes.shape, torch.float32, codes).dequantize(scale=scale.reshape(-1, 1))
    return restored


def restore_gptqmodel(folder, backend="gptq_torch"):
    """GPTQModel's plain PyTorch layers, applied to the identity."""
    from gptqmodel import GPTQModel

    model = GPTQModel.load(str(folder), backend=backend, device="cpu", dtype=torch.float16).model
    layers = {name: layer for name, layer in model.named_modules() if type(layer).__module__.startswith("gptqmodel")}
    for layer in layers.values():
        layer.bias = None
    return {name: layer(torch.eye(layer.in_features, dtype=torch.float16)).T for name, layer in layers.items()}


def restore_compressed(folder):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme

    (group,) = json.loads((folder / "config.json").read_text())["quantization_config"]["config_groups"].values()
    compressor = BaseCompressor.get_value_from_registry(group["format"])
    tensors, restored = load_file(folder / "model.safetensors"), {}
    for module in (name.removesuffix(".weight_scale") for name in tensors if name.endswith(".weight_scale")):
        own = {name.removeprefix(f"{module}."): tensors[name] for name in tensors if name.startswith(f"{module}.")}
        if own["weight_scale"].is_floating_point():
            own["weight_scale"] = own["weight_scale"].float()
        restored[module] = compressor.decompress(own, QuantizationScheme(**group))["weight"]
    return restored


def restore_compressed_nvfp4(folder):
    """The two steps of its `decompress`, which would round to bfloat16."""
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import dequantize, preset_name_to_scheme

    tensors, restored = load_file(folder / "model.safetensors"), {}
    arguments = preset_name_to_scheme("NVFP4A16", ["Linear"]).weights
    for module in (name.removesuffix(".weight_scale") for name in tensors if name.endswith(".weight_scale")):
        packed, scale, global_scale = (tensors[f"{module}.weight_{end}"] for end in ("packed", "scale", "global_scale"))
        values = unpack_fp4_from_uint8(packed, len(packed), 2 * packed.shape[1], dtype=torch.float32)
        restored[module] = dequantize(values, scale.float(), args=arguments, global_scale=global_scale)
    return restored


def restore_fp8(folder):
    from auto_round.utils.weight_handler import _dequant_fp8_linear_weight

    tensors = load_file(folder / "model.safetensors")
    modules = [name.removesuffix(".weight_scale_inv") for name in tensors if name.endswith(".weight_scale_inv")]
    return {
        module: _dequant_fp8_linear_weight(
            tensors[f"{module}.weight"], tensors[f"{module}.weight_scale_inv"], [128, 128]
        )
        for module in modules
    }


MIXED = {r"+:.*o_proj": {"bits": 8, "group_size": 32}, r"-:.*k_proj": {}}
RECIPES = {
    "awq": (
        partial(auto_round, layout="auto_awq", scheme="W4A16", group_size=64, sym=False),
        partial(restore_gptqmodel, backend="awq_torch"),
    ),
    "gptq-4": (partial(auto_round, layout="auto_gptq", scheme="W4A16", group_size=32, sym=True), restore_gptqmodel),
    "gptq-8": (partial(auto_round, layout="auto_gptq", scheme="W8A16", group_size=-1, sym=True), restore_gptqmodel),
    "gptq-act-order": (partial(gptqmodel, bits=4, group_size=64, sym=False), restore_gptqmodel),
    "gptq-v2-mixed": (
        partial(gptqmodel, group_size=128, sym=False, format="gptq_v2", dynamic=MIXED),
        restore_gptqmodel,
    ),
    "gptq-experts": (partial(gptqmodel, bits=4, group_size=32, sym=True), restore_gptqmodel),
    "fp8-block": (partial(auto_round, layout="fp8", scheme="FP8_BLOCK"), restore_fp8),
    "fp8-inverse": (
        partial(gptqmodel, backend="fp8_torch", method="fp8"),
        partial(restore_gptqmodel, backend="fp8_torch"),
    ),
    "compressed-fp8-tensor": (partial(llmcompressor, type="float", strategy="tensor"), restore_compressed),
    "compressed-fp8-channel": (partial(llmcompressor, type="float", strategy="channel"), restore_compressed),
    "compressed-fp8-block": (
        partial(llmcompressor, type="float", strategy="block", block_structure=[32, 64]),
        restore_compressed,
    ),
    "compressed-int8": (
        partial(llmcompressor, inputs={"strategy": "token", "dynamic": True}, strategy="channel"),
        restore_compressed,
    ),
    "compressed-int4": (partial(llmcompressor, num_bits=4, group_size=64), restore_compressed),
    "compressed-int4-experts": (partial(llmcompressor, num_bits=4, group_size=32, symmetric=False), restore_compressed),
    "compressed-nvfp4": (partial(llmcompressor_preset, scheme="NVFP4A16"), restore_compressed_nvfp4),
    "compressed-mxfp4": (partial(llmcompressor_preset, scheme="MXFP4A16"), restore_compressed),
    "modelopt-fp8": (partial(modelopt, preset="FP8_DEFAULT_CFG"), restore_modelopt),
    "modelopt-fp8-channel": (partial(modelopt, preset="FP8_PER_CHANNEL_PER_TOKEN_CFG"), restore_modelopt),
    "modelopt-fp8-block": (partial(modelopt, preset="FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"), restore_modelopt),
    "modelopt-nvfp4-mixed": (partial(modelopt, preset="W4A16_NVFP4_CFG", attention_in_fp8=True), restore_modelopt),
}


def write_tokenizer(folder):
    """The quantisers insist on one."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{index}": index for index in range(32)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    special = {"pad_token": "w0", "bos_token": "w1", "eos_token": "w2"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)


@torch.no_grad()
def make(name, scratch):
    quantise, restore = RECIPES[name]
    experts = "experts" in name
    source = write_original(scratch / "dense", experts)
    write_tokenizer(source)
    torch.manual_seed(0)
    quantise(source, scratch / "quantised")
    written = next((scratch / "quantised").rglob("model.safetensors")).parent

    restored = {f"{module}.weight": weight.float().contiguous() for module, weight in restore(written).items()}
    save_file(original(experts) | restored, source / "model.safetensors", metadata={"format": "pt"})
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    expected = {key: sketch(weight) for key, weight in restored.items()}
    expected["logprobs"] = model(torch.tensor([PROMPT])).logits[0].log_softmax(-1)

    (FOLDER / name).mkdir(exist_ok=True)
    for file in ("config.json", "hf_quant_config.json", "model.safetensors"):
        if (written / file).exists():
            shutil.copyfile(written / file, FOLDER / name / file)
    save_file(expected, FOLDER / name / "expected.safetensors")


if __name__ == "__main__":
    for name in sys.argv[1:] or RECIPES:
        with tempfile.TemporaryDirectory() as scratch:
            make(name, Path(scratch))
