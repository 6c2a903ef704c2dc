"""The tiny random models that the suite runs. It writes them itself, so it needs no download."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import save_file
from torch import Tensor

from crosswind.backend import DecoderSpec, Family
from crosswind.models.encoder.kinds import BERT
from crosswind.weights.slicing import PROJECTIONS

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
FEATURE_MODELS = {
    "plain": _config("llama", *_PLAIN),
    "loud": _config("llama", *_PLAIN),
    "mistral": _config("mistral", *_PLAIN, sliding_window=37),
    "mixtral": _config("mixtral", (1003, 256, 128), (4, 1, 64), num_local_experts=4, num_experts_per_tok=2),
    "qwen3_moe": _config("qwen3_moe", *_PLAIN, moe_intermediate_size=64, num_experts=6, num_experts_per_tok=3),
    "gpt2": {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "tie_word_embeddings": False} | _GPT2,
    "bert": _config("bert", (1003, 128, 256), (2, 2, 64), architectures=["BertModel"]),
}
"""`loud` is `plain` with values of which many lie beyond the reach of FP8."""
_LOUDNESS = 1000


def write_checkpoint(folder: Path, model: str, families: Mapping[str, Family], dtype: str) -> None:
    """The weights are stored in `dtype`, so the reference, which widens them, has the very same numbers."""
    config, generator = (MODELS | FEATURE_MODELS)[model], torch.Generator().manual_seed(0)
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config | {"torch_dtype": dtype}))
    if model == "bert":
        tensors = _encoder(config, generator)
        _pool_by_mean(folder)
    else:
        family = families[config["model_type"]]
        tensors = _decoder(family.describe(config), family, generator)
    for name, tensor in tensors.items() if model == "loud" else ():
        tensor *= {"v_proj": _LOUDNESS, "o_proj": 2 / _LOUDNESS}.get(name.split(".")[-2], 1)
    stored = {name: tensor.to(getattr(torch, dtype)).contiguous() for name, tensor in tensors.items()}
    save_file(stored, folder / "model.safetensors", metadata={"format": "pt"})


def preferences(random: np.random.Generator, tokens: int, experts: int) -> NDArray[np.float64]:
    """For the first columns of a hidden state, which the suite's routers read: each token's order of the experts.

    They are far apart, since at a near tie the least rounding would choose another expert, and change the output.
    """
    return random.permuted(np.tile(np.linspace(-1, 1, experts), (tokens, 1)), axis=1)


def _decoder(spec: DecoderSpec, family: Family, generator: torch.Generator) -> dict[str, Tensor]:
    storage, tensors = family.storage, {}
    experts = spec.experts.count if spec.experts else 0
    places = [(layer, expert) for layer in range(spec.num_layers) for expert in range(experts or 1)]
    for module, shapes, has_bias in _modules(spec):
        names = storage.modules[module]
        if len(names) < len(shapes):  # stored stacked
            shapes = [(sum(shape[0] for shape in shapes), shapes[0][1])]
        for name, shape in zip(names, shapes, strict=True):
            for stem in sorted({name.format(*place) for place in places}):
                weight = _weight(shape, generator, _GAINS.get(module, 1))
                if experts:
                    _route_by_token(module, weight, experts)
                tensors[f"{stem}.weight"] = weight.T if storage.transposed and module in PROJECTIONS else weight
                if has_bias:
                    tensors[f"{stem}.bias"] = 0.2 * torch.randn(shape[0], generator=generator)
    if not spec.tied_head:
        tensors[f"{storage.modules['embedding'][0]}.weight"][POISON] = torch.nan
        tensors[f"{storage.modules['head'][0]}.weight"][POISON] = 0  # so that it is all but never drawn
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


def _modules(spec: DecoderSpec) -> Iterator[tuple[str, list[tuple[int, ...]], bool]]:
    hidden, inner = spec.hidden_size, spec.intermediate_size
    queries, keys = spec.num_heads * spec.head_size, spec.num_kv_heads * spec.head_size
    for name in ("embedding",) if spec.tied_head else ("embedding", "head"):
        yield name, [(spec.vocab_size, hidden)], False
    if spec.learned_positions:
        yield "position_embedding", [(spec.max_positions, hidden)], False
    for name in ("attention_norm", "mlp_norm", "final_norm"):
        yield name, [(hidden,)], spec.layer_norm
    for name in ("query_norm", "key_norm") if spec.qk_norm else ():
        yield name, [(spec.head_size,)], False
    if spec.experts:
        yield "router", [(spec.experts.count, hidden)], False
    yield "qkv", [(queries, hidden), (keys, hidden), (keys, hidden)], spec.qkv_bias
    yield "attention_out", [(hidden, queries)], spec.attention_out_bias
    yield "gate_up", [(inner, hidden)] * (2 if spec.activation == "gated_silu" else 1), spec.mlp_bias
    yield "down", [(hidden, inner)], spec.mlp_bias


def _encoder(config: dict[str, Any], generator: torch.Generator) -> dict[str, Tensor]:
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    tables = {"word": config["vocab_size"], "position": MAX_POSITIONS, "token_type": 2}
    tensors = {
        f"embeddings.{name}_embeddings.weight": _weight((rows, hidden), generator) for name, rows in tables.items()
    }
    in_layer = [*[(hidden, hidden)] * 4, (hidden,), (inner, hidden), (hidden, inner), (hidden,)]
    shapes: dict[str, tuple[int, ...]] = {"embeddings.LayerNorm": (hidden,)}
    for layer in map(BERT.layer.format, range(config["num_hidden_layers"])):
        shapes |= {f"{layer}.{name}": shape for name, shape in zip(BERT.modules, in_layer, strict=True)}
    for stem, shape in shapes.items():
        tensors[f"{stem}.weight"] = _weight(shape, generator)
        tensors[f"{stem}.bias"] = 0.2 * torch.randn(shape[0], generator=generator)
    return tensors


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
