"""The small checkpoints in tests/weights/quantised, which other people's quantisers wrote, and their originals."""

import json
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

FOLDER = Path(__file__).parents[1] / "weights" / "quantised"
NAMES = sorted(path.parent.name for path in FOLDER.glob("*/config.json"))
MODELSLIM = FOLDER.with_name("modelslim")
MODELSLIM_NAMES = sorted(path.parent.name for path in MODELSLIM.glob("*/config.json"))
PROMPT = [(7 * index) % 29 + 3 for index in range(24)]

LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 32,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 256,
    "tie_word_embeddings": True,
    "attention_bias": True,
    "dtype": "float16",
}
EXPERTS = LLAMA | {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "attention_bias": False,
    "num_experts": 3,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
}


def original(experts=False):
    """The dense tensors. They need not be stored, as numpy promises never to change what `RandomState` draws."""
    shapes = {"input_layernorm": (128,), "post_attention_layernorm": (128,)}
    shapes |= {f"self_attn.{part}_proj": (64 if part in "kv" else 128, 128) for part in "qkvo"}
    if experts:
        shapes |= {"self_attn.q_norm": (32,), "self_attn.k_norm": (32,), "mlp.gate": (3, 128)}
    for mlp, inner in [(f"mlp.experts.{index}", 64) for index in range(3)] if experts else [("mlp", 192)]:
        shapes |= {f"{mlp}.gate_proj": (inner, 128), f"{mlp}.up_proj": (inner, 128), f"{mlp}.down_proj": (128, inner)}
    shapes = {f"model.layers.0.{name}": shape for name, shape in shapes.items()}
    random, tensors = np.random.RandomState(0), {}
    for name, shape in (shapes | {"model.embed_tokens": (32, 128), "model.norm": (128,)}).items():
        noise = random.standard_normal(shape)
        if name.endswith("_proj"):
            noise[1] = np.abs(noise[1])  # its zero point is 0, which GPTQ's first version cannot simply store
        tensors[f"{name}.weight"] = 1 + 0.2 * noise if len(shape) == 1 else noise / shape[1] ** 0.5
        if "attn" in name and not experts:
            tensors[f"{name}.bias"] = 0.1 * random.standard_normal(shape[0])
    return {name: torch.from_numpy(array).half() for name, array in tensors.items()}


def write_original(folder, experts=False):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(EXPERTS if experts else LLAMA))
    save_file(original(experts), folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def sketch(weight):
    """A number for each row, to which every weight in it contributes. It stands in for the matrix."""
    signs = np.random.RandomState(1).choice([-1.0, 1.0], weight.shape[1]) * np.linspace(1, 2, weight.shape[1])
    return weight.float() @ torch.from_numpy(signs).float()
