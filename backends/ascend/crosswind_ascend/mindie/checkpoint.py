"""MindIE reads the folder and joins the ranks by itself. This refuses what it would then miss, or get wrong."""

import os
from collections.abc import Mapping
from typing import Any

import torch

from crosswind.backend import Setup
from crosswind.families import read_int, read_section
from crosswind_ascend.mindie.models import NATIVE_REMEDY, scaling_kind

SCHEMES = ("w8a8", "w8a8s", "w8a8_dynamic", "w8a8_mix", "w8a8_pdmix", "w8a16", "w4a16", "w4a8_dynamic", "w16a16s")
"""ModelSlim's schemes that MindIE loads, but for the compressed ones, which are stored as a folder for each rank."""
CACHE_QUANTISATION = ("kv_quant_type", "kv_cache_type", "fa_quant_type")


def check_setup(setup: Setup) -> None:
    _check_loader_options(setup)
    _check_quantisation(setup)
    _check_context(setup)
    if setup.ranks > 1:
        _check_ranks(setup)


def check_loaded(setup: Setup, model: Any) -> None:
    """`model` is MindIE's `ModelRunner`. Where it has read the folder otherwise, its kernels would not say so."""
    expected = {name: getattr(setup.spec, name) for name in ("num_layers", "num_kv_heads", "head_size")}
    expected["kv_cache_dtype"] = getattr(torch, setup.dtype)
    for name, ours in expected.items():
        if (theirs := getattr(model, name, ours)) != ours:
            raise ValueError(
                f"MindIE runs this model with {name} {theirs}, but config.json implies {ours}. "
                "Use another release of MindIE, or npu_runner='native' on an Atlas A2 or A3."
            )
    if (limit := getattr(model, "max_position_embeddings", setup.max_model_len)) < setup.max_model_len:
        raise ValueError(
            f"MindIE has prepared {limit} positions. Set max_model_len to at most that, or raise "
            "max_position_embeddings in config.json."
        )
    if (scheme := _scheme(setup)) and not getattr(model, "quantize", scheme):
        raise ValueError(f'MindIE has taken these weights for dense. Add "quantize": "{scheme}" to config.json.')


def _check_loader_options(setup: Setup) -> None:
    if setup.config.load_format not in ("auto", "safetensors"):
        raise ValueError(f"MindIE cannot do load_format={setup.config.load_format!r}. Leave the option out.")
    for name in ("hf_overrides", "rope_scaling", "rope_theta"):
        if getattr(setup.config, name):
            raise ValueError(f"MindIE cannot do {name}. Make the change in config.json, in a copy of {setup.folder}.")
    stored = setup.model_config.get("torch_dtype")
    for key, value in {"torch_dtype": stored, "dtype": setup.model_config.get("dtype") or stored}.items():
        if value != setup.dtype:
            raise ValueError(
                f"The model is to run in {setup.dtype}, but MindIE takes its dtype from {key} in config.json, which "
                f'is {value!r}. Set "{key}": "{setup.dtype}" there, in a copy of {setup.folder}.'
            )


def _check_quantisation(setup: Setup) -> None:
    asked, settings = setup.config.quantization, read_section(setup.model_config, "quantization_config")
    description, scheme = _description(setup), _scheme(setup)
    other = (asked if asked != "ascend" else None) or (None if scheme else settings.get("quant_method"))
    if other:
        raise ValueError(f"MindIE runs only ModelSlim's quantized checkpoints, not {other!r:.80}. {NATIVE_REMEDY}")
    if asked and not (scheme or description):
        raise ValueError(f"quantization is 'ascend', but {setup.folder} has no quant_model_description.json.")
    if (scheme or description) and scheme not in SCHEMES:
        raise ValueError(
            f"The MindIE runner does not run the quantization {scheme!r:.80}. As model_quant_type in "
            f"quant_model_description.json, or as quantize in config.json, it takes {', '.join(SCHEMES)}."
        )
    if found := [key for key in CACHE_QUANTISATION if settings.get(key) or description.get(key)]:
        raise ValueError(f"This checkpoint has {found[0]}, and the MindIE runner has no quantized KV cache.")


def _scheme(setup: Setup) -> str:
    named = setup.model_config.get("quantize") or _description(setup).get("model_quant_type")
    return str(named or "").lower()


def _description(setup: Setup) -> Mapping[str, Any]:
    return setup.quantisation if setup.quantisation.get("quant_method") == "ascend" else {}


def _check_context(setup: Setup) -> None:
    scaling = read_section(setup.model_config, "rope_scaling")
    if scaling_kind(scaling) == "llama3":
        trained = read_int(scaling, "original_max_position_embeddings", setup.max_model_len)
        if setup.max_model_len > trained:
            raise ValueError(
                f"For a context above {trained} tokens, MindIE replaces Llama 3's RoPE scaling with dynamic NTK, which "
                f"changes every result. Set max_model_len to at most {trained}. {NATIVE_REMEDY}"
            )


def _check_ranks(setup: Setup) -> None:
    if setup.config.distributed_collectives == "gloo":
        raise ValueError("MindIE joins its ranks by itself, and not over gloo. Leave out distributed_collectives.")
    if setup.nodes > 1:
        raise ValueError(
            f"Ray has placed the ranks on {setup.nodes} nodes, and the MindIE runner needs them on one. "
            f"Lower tensor_parallel_size, or free one node's NPUs. {NATIVE_REMEDY}"
        )
    if os.environ.get("RANK_TABLE_FILE"):
        raise ValueError("Unset RANK_TABLE_FILE. MindIE would open the devices in that table, and not Crosswind's.")
