"""A checkpoint in ChatGLM3's published form, made from one of transformers' `glm`, which is the same model."""

import io
import json
import random
from pathlib import Path

import sentencepiece
import torch
from safetensors.torch import save_file

TWIN = "as_glm"
"""The subfolder with the `glm` checkpoint, which transformers can judge."""
WORDS = "a hi the people of philosophy stop sop eop what is weather in Oslo quick brown fox 你好 世界 , . ?".split()  # noqa: SIM905


def write_chatglm(folder, glm):
    folder, ours = Path(folder), glm.config
    glm.save_pretrained(folder / TWIN)
    config = {
        "model_type": "chatglm",
        "architectures": ["ChatGLMModel"],
        "auto_map": {"AutoConfig": "configuration_chatglm.ChatGLMConfig"},
        "add_bias_linear": False,
        "add_qkv_bias": True,
        "apply_residual_connection_post_layernorm": False,
        "ffn_hidden_size": ours.intermediate_size,
        "hidden_size": ours.hidden_size,
        "kv_channels": ours.head_dim,
        "layernorm_epsilon": ours.rms_norm_eps,
        "multi_query_attention": True,
        "multi_query_group_num": ours.num_key_value_heads,
        "num_attention_heads": ours.num_attention_heads,
        "num_layers": ours.num_hidden_layers,
        "original_rope": True,
        "padded_vocab_size": ours.vocab_size,
        "post_layer_norm": True,
        "rmsnorm": True,
        "rope_ratio": ours.rope_parameters["rope_theta"] / 10_000,
        "seq_length": ours.max_position_embeddings,
        "tie_word_embeddings": False,
        "torch_dtype": "float32",
        "eos_token_id": 2,
        "pad_token_id": 0,
    }
    (folder / "config.json").write_text(json.dumps(config))
    save_file(_renamed(glm), folder / "model.safetensors")


def _renamed(glm):
    tensors = {
        "embedding.word_embeddings.weight": glm.model.embed_tokens.weight,
        "rotary_pos_emb.inv_freq": glm.model.rotary_emb.inv_freq,
        "encoder.final_layernorm.weight": glm.model.norm.weight,
        "output_layer.weight": glm.lm_head.weight,
    }
    for index, layer in enumerate(glm.model.layers):
        qkv = [layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj]
        own = {
            "input_layernorm.weight": layer.input_layernorm.weight,
            "self_attention.query_key_value.weight": torch.cat([part.weight for part in qkv]),
            "self_attention.query_key_value.bias": torch.cat([part.bias for part in qkv]),
            "self_attention.dense.weight": layer.self_attn.o_proj.weight,
            "post_attention_layernorm.weight": layer.post_attention_layernorm.weight,
            "mlp.dense_h_to_4h.weight": layer.mlp.gate_up_proj.weight,
            "mlp.dense_4h_to_h.weight": layer.mlp.down_proj.weight,
        }
        tensors |= {f"encoder.layers.{index}.{name}": tensor for name, tensor in own.items()}
    return {f"transformer.{name}": tensor.detach() for name, tensor in tensors.items()}


def write_tokenizer(folder):
    """Train a SentencePiece model with ChatGLM3's settings, and return it. The code beside it fails if it is run."""
    folder, rng, model = Path(folder), random.Random(0), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(rng.choice([" ", " ", ""]).join(rng.choices(WORDS, k=8)) for _ in range(300)),
        model_writer=model,
        model_type="bpe",
        vocab_size=380,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        num_threads=1,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    settings = {
        "tokenizer_class": "ChatGLMTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_chatglm.ChatGLMTokenizer", None]},
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    for name in ("configuration_chatglm.py", "tokenization_chatglm.py"):
        (folder / name).write_text("raise SystemExit('Remote code has run.')\n")
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
