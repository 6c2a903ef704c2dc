"""Makes transformers' model without its language model, and reads the weights of what is left: the vision tower."""

import copy
from typing import Any

import torch
import transformers

from crosswind.backend import Setup
from crosswind.errors import UPGRADE_TRANSFORMERS
from crosswind.models.vision.families import tower_tensor_name
from crosswind.weights.reading import Checkpoint

OTHER_PARTS = ("language_model", "text_model", "audio_tower", "embed_audio")


def load_vision_model(setup: Setup, device: torch.device, dtype: torch.dtype) -> Any:
    model_type, version = setup.model_config["model_type"], transformers.__version__
    if int(version.partition(".")[0]) < 5 or model_type not in transformers.CONFIG_MAPPING:
        raise ValueError(f"transformers {version} is too old for it. Run `{UPGRADE_TRANSFORMERS}`.")
    entries = {key: value for key, value in setup.model_config.items() if key != "quantization_config"}
    config = transformers.CONFIG_MAPPING[model_type].from_dict(copy.deepcopy(entries))
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config, dtype=dtype, attn_implementation="sdpa")
    for name in OTHER_PARTS:
        setattr(model, name, None)
    model.to_empty(device=device)
    with torch.no_grad():
        if setup.config.load_format != "dummy":
            _read_weights(model, Checkpoint(setup.folder, setup.config.load_format))
        model.initialize_weights()  # the buffers that no checkpoint holds, such as RoPE's frequencies
    return model.eval().requires_grad_(False)


def _read_weights(model: Any, checkpoint: Checkpoint) -> None:
    stored = {tower_tensor_name(name): name for name in checkpoint.names()}
    for name, tensor in model.state_dict(keep_vars=True).items():
        tensor.copy_(checkpoint.take(stored.pop(tower_tensor_name(name), name), "float", tuple(tensor.shape)))
        tensor._is_hf_initialized = True
    parts = tuple(f"{name}." for name, _ in model.named_children())
    buffers = (".position_ids", ".inv_freq")
    if left := [name for own, name in stored.items() if own.startswith(parts) and not own.endswith(buffers)]:
        raise checkpoint.mismatch("has no place in the tower for", left)
