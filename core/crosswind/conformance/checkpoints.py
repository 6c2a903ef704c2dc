"""The tiny random models that the suite runs. It writes them itself, so it needs no download."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import save_file
from torch import Tensor

from crosswind.backend import DecoderSpec, Family, Storage
from crosswind.models.blocks import decoder_modules
from crosswind.models.encoder.families import describe_encoder
from crosswind.weights.slicing import parts_of
from crosswind.weights.table import ModuleSpec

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

_PLAIN = (1003, 256, 384), (4, 1, 64)
_GPT2 = {"n_embd": 256, "n_inner": 384, "n_head": 4, "n_layer": 2, "n_positions": MAX_POSITIONS, "vocab_size": 1003}
_WINDOWS: dict[str, Any] = {"num_hidden_layers": 3, "sliding_window": 37}
FEATURE_MODELS = {
    "plain": _config("llama", *_PLAIN),
    "large-values": _config("llama", *_PLAIN),
    "mistral": _config("mistral", *_PLAIN, sliding_window=37),
    "mixtral": _config("mixtral", (1003, 256, 128), (4, 1, 64), num_local_experts=4, num_experts_per_tok=2),
    "qwen3_moe": _config("qwen3_moe", *_PLAIN, moe_intermediate_size=64, num_experts=6, num_experts_per_tok=3),
    "mixed-windows": _config("qwen2", *_PLAIN, **_WINDOWS, use_sliding_window=True, max_window_layers=1),
    "gemma2": _config(
        "gemma2", *_PLAIN, **_WINDOWS, query_pre_attn_scalar=40, attn_logit_softcapping=3.0, final_logit_softcapping=4.0
    ),
    "gemma3": _config(
        "gemma3_text",
        (1003, 256, 384),
        (2, 1, 256),
        **_WINDOWS,
        query_pre_attn_scalar=200,
        sliding_window_pattern=2,
    ),
    "gpt2": {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "tie_word_embeddings": False} | _GPT2,
    "bert": _config("bert", (1003, 128, 256), (2, 2, 64), architectures=["BertModel"]),
}
"""`large-values` is `plain`, but many of its values are too large for FP8."""
_VALUE_GAIN = 1000


def write_checkpoint(folder: Path, model: str, families: Mapping[str, Family], dtype: str) -> None:
    """The weights are stored in `dtype`, so the reference, which widens them, has the very same numbers."""
    config, generator = (MODELS | FEATURE_MODELS)[model], torch.Generator().manual_seed(0)
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config | {"torch_dtype": dtype}))
    if model == "bert":
        encoder = describe_encoder(config)
        tensors = _tensors(encoder.modules(), encoder.sizes, encoder.family.storage, generator)
        _pool_by_mean(folder)
    else:
        family = families[config["model_type"]]
        spec = family.describe(config)
        storage = family.storage_for(spec) if family.storage_for else family.storage
        tensors = _tensors(decoder_modules(spec), spec, storage, generator)
        if not spec.tied_head:
            tensors[f"{storage.modules['embedding'][0]}.weight"][POISON] = torch.nan
            tensors[f"{storage.modules['head'][0]}.weight"][POISON] = 0  # so that it is almost never drawn
    for name, tensor in tensors.items() if model == "large-values" else ():
        tensor *= {"v_proj": _VALUE_GAIN, "o_proj": 2 / _VALUE_GAIN}.get(name.split(".")[-2], 1)
    stored = {name: tensor.to(getattr(torch, dtype)).contiguous() for name, tensor in tensors.items()}
    save_file(stored, folder / "model.safetensors", metadata={"format": "pt"})


def preferences(random: np.random.Generator, tokens: int, experts: int) -> NDArray[np.float64]:
    """For the first columns of a hidden state, which the suite's routers read: each token's order of the experts.

    They are far apart, since at a near tie the least rounding would choose another expert, and change the output.
    """
    return random.permuted(np.tile(np.linspace(-1, 1, experts), (tokens, 1)), axis=1)


def _tensors(
    table: Iterable[ModuleSpec], spec: DecoderSpec, storage: Storage, generator: torch.Generator
) -> dict[str, Tensor]:
    tensors = {}
    for module in table:
        shapes = {part.module: part.shape for part in parts_of(module, storage, rank=0, ranks=1)}
        for name, shape in shapes.items():
            weight = _weight(shape, generator, _GAINS.get(module.name, 1))
            if spec.experts:
                _route_by_token(module.name, weight, spec.experts.count)
            if module.kind == "norm":
                weight -= spec.norm_offset
            tensors[f"{name}.weight"] = weight.T if storage.transposed and module.kind == "projection" else weight
            if module.bias:
                tensors[f"{name}.bias"] = 0.2 * torch.randn(shape[0], generator=generator)
    return tensors


def _route_by_token(module: str, weight: Tensor, experts: int) -> None:
    """The embedding writes `preferences`, no layer adds to them, and the router reads nothing else."""
    if module == "embedding":
        weight[:, :experts] = torch.from_numpy(preferences(np.random.default_rng(0), len(weight), experts))
    elif module in ("attention_out", "down"):
        weight[:experts] = 0
    elif module == "mlp_norm":
        weight[:experts] = 1
    elif module == "router":
        torch.nn.init.eye_(weight)


def _pool_by_mean(folder: Path) -> None:
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in paths.items()]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / paths["Pooling"]).mkdir()
    (folder / paths["Pooling"] / "config.json").write_text(json.dumps({"pooling_mode": "mean"}))


def _weight(shape: tuple[int, ...], generator: torch.Generator, gain: float = 1) -> Tensor:
    """Norms are random too: at 1, leaving one out would go unnoticed."""
    noise = torch.randn(shape, generator=generator)
    return 1 + 0.2 * noise if len(shape) == 1 else noise * gain / shape[1] ** 0.5
