"""Which configs the MindIE runner takes. Each refusal stands for a place in MindIE 3.0's source."""

import pytest

from crosswind_ascend.mindie.models import check_model

LLAMA = {"model_type": "llama", "hidden_size": 4096, "num_attention_heads": 32}
QWEN3 = LLAMA | {"model_type": "qwen3", "transformers_version": "4.51.0"}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (LLAMA | {"model_type": "gemma2"}, "does not run the model_type 'gemma2'. It runs chatglm, "),
        (LLAMA | {"model_type": ["llama"]}, "does not run the model_type"),
        (LLAMA | {"mlp_bias": True}, "wrongly: it has mlp_bias"),
        (LLAMA | {"model_type": "mistral", "hidden_size": 5120, "head_dim": 128}, "wrongly: it has a head_dim"),
        (LLAMA | {"rope_scaling": YARN}, "RoPE scaling of type 'yarn'"),
        (LLAMA | {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}, '"rope_theta": 500000'),
        (QWEN3 | {"rope_theta": 1e6, "rope_parameters": YARN | {"rope_theta": 1e6}}, "does not read rope_parameters"),
        (QWEN3 | {"rope_scaling": YARN | {"attn_factor": 0.88}}, "attn_factor in rope_scaling"),
        (QWEN3 | {"attention_bias": True}, "wrongly: it has attention_bias"),
        (QWEN3 | {"transformers_version": None}, "needs transformers_version"),
        (QWEN3 | {"model_type": "qwen3_moe"}, "needs norm_topk_prob"),
    ],
)
def test_what_mindie_would_run_wrongly_is_refused_by_name(config, message):
    with pytest.raises(ValueError, match=message):
        check_model(config)


def test_qwen3_may_have_any_head_size_and_yarn():
    assert check_model(QWEN3 | {"head_dim": 64, "rope_scaling": YARN}).paged_prefill
