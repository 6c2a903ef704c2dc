"""Tiny checkpoints as MindIE needs them."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import write_tiny


def write_for_mindie(folder, family="llama", **overrides):
    """MindIE divides the hidden size among the heads, and reads `config.json` as transformers 4 wrote it."""
    write_tiny(folder, family, hidden_size=256, num_attention_heads=4, **overrides)
    rope = json.loads((folder / "config.json").read_text()).get("rope_parameters", {})
    theta = {"rope_theta": rope["rope_theta"]} if rope else {}
    return edit_config(folder, torch_dtype="float16", dtype="float16", **theta)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


def quantise(source, folder, **description):
    """Writes W8A16 in ModelSlim's layout to `folder`, and the weights that it stands for back to `source`."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    dense = load_file(source / "model.safetensors")
    stored = dict(dense)
    for name in [name for name in dense if name.endswith("_proj.weight")]:
        scale = dense[name].abs().amax(1, keepdim=True) / 127
        codes = (dense[name] / scale).round().to(torch.int8)
        stored |= {name: codes, f"{name}_scale": scale, f"{name}_offset": torch.zeros_like(scale)}
        dense[name] = codes * scale
    schemes = {name: "W8A16" if "_proj.weight" in name else "FLOAT" for name in stored}
    description = {"model_quant_type": "W8A16"} | schemes | description
    (folder / "quant_model_description.json").write_text(json.dumps(description))
    save_file(stored, folder / "quant_model_weights.safetensors")
    save_file(dense, source / "model.safetensors", metadata={"format": "pt"})
    return folder
