"""Has transformers make the model, from its own classes or, if trusted, from the repository's."""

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
from crosswind.models.fallback.interface import IMPLEMENTATION
from crosswind.weights.finding import source_of
from crosswind.weights.reading import Checkpoint
from crosswind.weights.stacking import ROPE_BUFFERS

NO_WEIGHTS = (*ROPE_BUFFERS, ".masked_bias", "attention.bias", "attn.bias")  # buffers that older versions stored


def find_class(options: EngineConfig, model_config: Mapping[str, Any], embeds: bool) -> tuple[Any, Any]:
    """The model's class and its configuration. One that embeds has no head."""
    auto_class = "AutoModel" if embeds else "AutoModelForCausalLM"
    model_type = model_config.get("model_type")
    entries = json.loads(json.dumps(model_config), object_hook=_special_float)
    known = isinstance(model_type, str) and model_type in transformers.CONFIG_MAPPING
    remote = model_config.get("auto_map") or {}
    # Many repositories keep code that transformers has since taken in. Its copy is the one that fits its version.
    taken_in = known and all(hasattr(transformers, name) for name in model_config.get("architectures") or ())
    if auto_class in remote and not taken_in:
        model_class = _remote_class(options, remote[auto_class])
        config_class = _remote_class(options, remote["AutoConfig"]) if "AutoConfig" in remote else None
        return model_class, (config_class or model_class.config_class).from_dict(entries)
    if not known:
        raise ValueError(f"transformers {transformers.__version__} does not know it either")
    config = transformers.CONFIG_MAPPING[model_type].from_dict(entries)
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
        raise ValueError("it is not a causal language model")
    model_class = (transformers.MODEL_MAPPING if embeds else transformers.MODEL_FOR_CAUSAL_LM_MAPPING)[type(config)]
    text_config = config.get_text_config()  # of a model that also sees or hears, the class may be the text's alone
    return model_class, text_config if model_class.config_class is type(text_config) else config


def load_model(setup: Setup, device: torch.device) -> Any:
    model_class, config = find_class(setup.config, setup.model_config, setup.pooling is not None)
    settings = {"dtype": getattr(torch, setup.dtype), "attn_implementation": IMPLEMENTATION}
    load_format = setup.config.load_format
    if load_format == "dummy":
        with device:
            return model_class._from_config(config, **settings).eval()
    checkpoint = Checkpoint(setup.folder, load_format)  # it names a damaged file, as transformers would not
    _check_size(model_class, config, checkpoint)
    try:
        model, report = model_class.from_pretrained(
            setup.folder,
            config=config,
            use_safetensors={"safetensors": True, "pt": False}.get(load_format),
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **settings,
        )
    except (LookupError, TypeError, AttributeError, OSError, SafetensorError) as error:  # it reads more than we do
        raise ValueError(f"transformers could not load the files in {setup.folder}: {error!r:.300}.") from error
    # transformers fills in what is missing or misshapen with random numbers, and carries on.
    ignored = (*NO_WEIGHTS, "lm_head.weight", "lm_head.bias", "embed_out.weight") if setup.pooling else NO_WEIGHTS
    for problem, names in {
        "lacks": report["missing_keys"],
        "has the wrong shape for": [name for name, *_ in report["mismatched_keys"]],
        "has no place in the model for": [name for name in report["unexpected_keys"] if not name.endswith(ignored)],
    }.items():
        if names:
            raise checkpoint.mismatch(problem, names)
    return model.to(device).eval()


def _check_size(model_class: Any, config: Any, checkpoint: Checkpoint) -> None:
    """transformers would first make all the weights that a wrong `config.json` calls for, and only then report it."""
    with torch.device("meta"):
        parameters = model_class._from_config(copy.deepcopy(config), attn_implementation=IMPLEMENTATION).parameters()
    wanted, stored = sum(each.numel() for each in parameters), sum(path.stat().st_size for path in checkpoint.shards)
    if wanted > stored:
        raise ValueError(
            f"config.json calls for {wanted:,} weights, but the checkpoint in {checkpoint.folder} has only "
            f"{stored:,} bytes. Check that config.json belongs with these weights."
        )


def _special_float(entry: dict[str, Any]) -> Any:
    """How transformers writes infinity, which JSON lacks."""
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
