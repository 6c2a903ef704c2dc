"""Small random models. Their weights are large enough for one wrong block or state to change what they say."""

from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from benchmarks.soak.server import CONTEXT, IMAGE_END, IMAGE_START, IMAGE_TOKEN
from benchmarks.synthetic_tokenizer import write_tokenizer

WORDS = 1000
WEIGHT_SIZE = 0.12
EMBEDDING_SIZE = 4  # about that of the layers' outputs, so that the last token gives a draft head a clue


def write_dense_model(
    folder: Path,
    context: int = CONTEXT,
    width: int = 128,
    layers: int = 2,
    model_class: type = transformers.LlamaForCausalLM,
) -> str:
    settings = _settings(_write_tokenizer(folder, WORDS), context, width)
    torch.manual_seed(0)
    model_class(transformers.LlamaConfig(**settings, num_hidden_layers=layers, num_labels=1)).save_pretrained(folder)
    return str(folder)


def write_hybrid_model(
    folder: Path, words: int = WORDS, context: int = CONTEXT, width: int = 128, patch_size: int = 4
) -> str:
    """Qwen3.5 with one layer of each kind, a vision tower and an MTP head. An image has 1 to 64 tokens."""
    tokenizer = _write_tokenizer(folder, words)
    text = _settings(tokenizer, context, width) | {
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 64,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
        "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]},
    }
    tower = {"depth": 1, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "num_position_embeddings": 36}
    tower |= {"patch_size": patch_size, "out_hidden_size": width, "initializer_range": WEIGHT_SIZE}
    image_id = tokenizer.convert_tokens_to_ids(IMAGE_TOKEN)
    config = transformers.Qwen3_5Config(text_config=text, vision_config=tower, image_token_id=image_id)
    torch.manual_seed(0)
    model = transformers.Qwen3_5ForConditionalGeneration(config)
    model.get_input_embeddings().weight.data.normal_(std=EMBEDDING_SIZE)
    recurrent, attending = model.get_decoder().layers
    recurrent.linear_attn.A_log.data.uniform_(-5, -1)  # so that the state remembers for long
    attending.self_attn.q_norm.weight.data += 2  # or attention would be so even that no one block mattered
    attending.self_attn.o_proj.weight.data *= 3
    model.save_pretrained(folder)

    token_pixels = (2 * patch_size) ** 2
    size = {"shortest_edge": token_pixels, "longest_edge": 64 * token_pixels}
    Qwen2VLImageProcessorPil(patch_size=patch_size, size=size).save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors") | _mtp_head(attending, width)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return str(folder)


def _mtp_head(layer: torch.nn.Module, width: int) -> dict[str, torch.Tensor]:
    """The model's last layer, applied mostly to the token's embedding. So it is often right, and often wrong."""
    tensors = {f"layers.0.{name}": tensor.clone() for name, tensor in layer.state_dict().items()}
    tensors["fc.weight"] = torch.cat([EMBEDDING_SIZE * torch.eye(width), WEIGHT_SIZE * torch.randn(width, width)], 1)
    tensors |= {
        f"{name}.weight": torch.zeros(width) for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    }
    return {f"mtp.{name}": tensor for name, tensor in tensors.items()}


def _write_tokenizer(folder: Path, words: int) -> Any:
    folder.mkdir()
    write_tokenizer(folder, words)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.add_tokens([IMAGE_START, IMAGE_TOKEN, IMAGE_END], special_tokens=True)
    tokenizer.save_pretrained(folder)
    return tokenizer


def _settings(tokenizer: Any, context: int, width: int) -> dict[str, Any]:
    return {
        "vocab_size": len(tokenizer),
        "hidden_size": width,
        "intermediate_size": 256,
        "num_attention_heads": width // 64,
        "num_key_value_heads": 1,
        "max_position_embeddings": context,
        "initializer_range": WEIGHT_SIZE,
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
    }
