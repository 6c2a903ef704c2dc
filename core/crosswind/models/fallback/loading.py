"""Loads a model with transformers' classes, or with the classes in its repository if they are trusted."""

import copy
import json
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from crosswind.backend import Setup
from crosswind.config import EngineConfig
from crosswind.errors import UPGRADE_TRANSFORMERS
from crosswind.models.fallback.interface import IMPLEMENTATION
from crosswind.weights.finding import source_of
from crosswind.weights.reading import Checkpoint
from crosswind.weights.stored import ROPE_BUFFERS

STORED_BUFFERS = (*ROPE_BUFFERS, ".masked_bias", "attention.bias", "attn.bias")  # saved by older versions
HEAD_TENSORS = ("lm_head.weight", "lm_head.bias", "embed_out.weight")


def find_class(options: EngineConfig, model_config: Mapping[str, Any], embeds: bool) -> tuple[Any, Any]:
    """The model's class and its configuration. An embedding model has no head."""
    auto_class = "AutoModel" if embeds else "AutoModelForCausalLM"
    model_type = model_config.get("model_type")
    entries = json.loads(json.dumps(model_config), object_hook=_decode_infinity)
    known = isinstance(model_type, str) and model_type in transformers.CONFIG_MAPPING
    remote = model_config.get("auto_map") or {}
    # Many repositories hold code that transformers now includes. Only its own copy is sure to fit its version.
    is_built_in = known and all(hasattr(transformers, name) for name in model_config.get("architectures") or ())
    if auto_class in remote and not is_built_in:
        model_class = _remote_class(options, remote[auto_class])
        config_class = _remote_class(options, remote["AutoConfig"]) if "AutoConfig" in remote else None
        return model_class, (config_class or model_class.config_class).from_dict(entries)
    if not known:
        raise ValueError(
            f"transformers {transformers.__version__} does not know it either. Try `{UPGRADE_TRANSFORMERS}`"
        )
    config = transformers.CONFIG_MAPPING[model_type].from_dict(entries)
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
        if hasattr(config, "vision_config"):
            raise ValueError("transformers has no class for its language model alone")
        raise ValueError("it is not a causal language model")
    model_class = (transformers.MODEL_MAPPING if embeds else transformers.MODEL_FOR_CAUSAL_LM_MAPPING)[type(config)]
    text_config = config.get_text_config()  # the class of a multimodal model may cover only its text part
    return model_class, text_config if model_class.config_class is type(text_config) else config


def load_model(setup: Setup, device: torch.device) -> Any:
    model_class, config = find_class(setup.config, setup.model_config, setup.pooling is not None)
    settings = {"dtype": getattr(torch, setup.dtype), "attn_implementation": IMPLEMENTATION}
    load_format = setup.config.load_format
    if load_format == "dummy":
        with device:
            model = model_class._from_config(config, **settings).eval()
        torch.nn.init.normal_(model.get_input_embeddings().weight)  # a deviation of 1 spreads tokens over all experts
        return model
    checkpoint = Checkpoint(setup.folder, load_format)  # this names a damaged file, and transformers does not
    _check_size(model_class, config, checkpoint)
    try:
        model, report = model_class.from_pretrained(
            setup.folder,
            config=config,
            use_safetensors={"safetensors": True, "pt": False}.get(load_format),
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            use_kernels=False,  # or transformers would download compiled code from the hub
            **settings,
        )
    except (LookupError, TypeError, AttributeError, OSError, SafetensorError) as error:  # from files we never read
        raise ValueError(f"transformers could not load the files in {setup.folder}: {error!r:.300}.") from error
    # transformers replaces a missing or misshapen tensor with random numbers, and raises no error.
    ignored = (*STORED_BUFFERS, *setup.storage.ignored, *(HEAD_TENSORS if setup.pooling else ()))
    for problem, names in {
        "lacks": report["missing_keys"],
        "has the wrong shape for": [name for name, *_ in report["mismatched_keys"]],
        "has no place in the model for": [name for name in report["unexpected_keys"] if not name.endswith(ignored)],
    }.items():
        if names:
            raise checkpoint.mismatch(problem, names)
    return model.to(device).eval()


def _check_size(model_class: Any, config: Any, checkpoint: Checkpoint) -> None:
    """Given a wrong `config.json`, transformers would allocate all of its weights before it reports the mismatch."""
    with torch.device("meta"):
        parameters = model_class._from_config(copy.deepcopy(config), attn_implementation=IMPLEMENTATION).parameters()
    wanted, stored = sum(each.numel() for each in parameters), sum(path.stat().st_size for path in checkpoint.shards)
    if wanted > stored:
        raise ValueError(
            f"config.json calls for {wanted:,} weights, but the checkpoint in {checkpoint.folder} has only "
            f"{stored:,} bytes. Check that config.json belongs with these weights."
        )


def _decode_infinity(entry: dict[str, Any]) -> Any:
    """JSON has no infinity, so transformers writes it as an object."""
    return float(entry["__float__"]) if entry.keys() == {"__float__"} else entry


def _remote_class(options: EngineConfig, reference: str) -> Any:
    if not options.trust_remote_code:
        raise ValueError("it needs code from its repository. If you trust that code, pass trust_remote_code=True")
    return get_class_from_dynamic_module(
        reference,
        source_of(options.model, options.revision, options.download_dir).location(),
        cache_dir=options.download_dir,
        revision=options.revision,
        code_revision=options.code_revision,
    )
