"""The tiny random models that the suite runs. It writes them itself, so it needs no download."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from crosswind.backend import DecoderSpec, Family

MAX_POSITIONS = 2304
POISON = 0
"""A token whose embedding is NaN, unless the head is tied. It puts NaN in any cache, whatever the layout."""


def _config(model_type: str, sizes: tuple[int, int, int], heads: tuple[int, int, int], **more: Any) -> dict[str, Any]:
    return {
        "model_type": model_type,
        "architectures": [f"{model_type.capitalize()}ForCausalLM"],
        "num_hidden_layers": 2,
        "max_position_embeddings": MAX_POSITIONS,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        **dict(zip(("vocab_size", "hidden_size", "intermediate_size"), sizes, strict=True)),
        **dict(zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=True)),
        **more,
    }


_GAINS = {"qkv": 1.3, "embedding": 2.5, "head": 2.5}
"""Attention and logits as peaked as a trained model's. Flat ones would average a wrong key or token away."""
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": MAX_POSITIONS // 4}

MODELS = {
    "llama": _config("llama", (1024, 256, 384), (4, 1, 64)),
    "qwen3": _config("qwen3", (1536, 128, 256), (4, 2, 128), rope_theta=1e6, rope_scaling=_YARN),
    "qwen2": _config("qwen2", (33_024, 192, 320), (3, 1, 64), tie_word_embeddings=True),
    "awkward": _config("llama", (1003, 216, 344), (3, 3, 80), attention_bias=True, mlp_bias=True, rms_norm_eps=0.1),
}


def write_checkpoint(folder: Path, config: dict[str, Any], family: Family, dtype: str) -> None:
    """The weights are stored in `dtype`, so the reference, which widens them, has the very same numbers."""
    generator = torch.Generator().manual_seed(0)
    spec = family.describe(config)
    tensors = {}
    for module, shapes, has_bias in _modules(spec):
        for name, shape in zip(family.storage.modules[module], shapes, strict=True):
            for stem in sorted({name.format(layer) for layer in range(spec.num_layers)}):
                noise = torch.randn(shape, generator=generator)
                # Norms are random too: at 1, leaving one out would go unnoticed.
                weight = 1 + 0.2 * noise if len(shape) == 1 else noise * _GAINS.get(module, 1) / shape[1] ** 0.5
                tensors[f"{stem}.weight"] = weight
                if has_bias:
                    tensors[f"{stem}.bias"] = 0.2 * torch.randn(shape[0], generator=generator)
    if not spec.tied_head:
        tensors[f"{family.storage.modules['embedding'][0]}.weight"][POISON] = torch.nan
        tensors[f"{family.storage.modules['head'][0]}.weight"][POISON] = 0  # so that it is all but never drawn
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config | {"torch_dtype": dtype}))
    stored = {name: tensor.to(getattr(torch, dtype)) for name, tensor in tensors.items()}
    save_file(stored, folder / "model.safetensors", metadata={"format": "pt"})


def _modules(spec: DecoderSpec) -> Iterator[tuple[str, list[tuple[int, ...]], bool]]:
    hidden, inner = spec.hidden_size, spec.intermediate_size
    queries, keys = spec.num_heads * spec.head_size, spec.num_kv_heads * spec.head_size
    for name in ("embedding",) if spec.tied_head else ("embedding", "head"):
        yield name, [(spec.vocab_size, hidden)], False
    for name in ("attention_norm", "mlp_norm", "final_norm"):
        yield name, [(hidden,)], False
    for name in ("query_norm", "key_norm") if spec.qk_norm else ():
        yield name, [(spec.head_size,)], False
    yield "qkv", [(queries, hidden), (keys, hidden), (keys, hidden)], spec.qkv_bias
    yield "attention_out", [(hidden, queries)], spec.attention_out_bias
    yield "gate_up", [(inner, hidden)] * 2, spec.mlp_bias
    yield "down", [(hidden, inner)], spec.mlp_bias
