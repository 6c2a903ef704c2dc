"""What the engine makes of the values in published `config.json` files, without their weights."""

import json
import re

import pytest

from crosswind.models.blocks import decoder_modules
from crosswind.models.families import crosswind_families
from tests.support.reference import SMALL_CONFIG, ReferenceBackend, decide

pytestmark = pytest.mark.slow

_QWEN3_5 = {"vocab_size": 248320, "num_attention_heads": 16, "dtype": "bfloat16", "eos_token_id": 248044}
QWEN3_5_9B = _QWEN3_5 | {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 32}
QWEN3_5_35B = _QWEN3_5 | {"hidden_size": 2048, "moe_intermediate_size": 512, "num_hidden_layers": 40}
QWEN3_5_35B |= {"num_experts": 256, "num_experts_per_tok": 8}
GPT_OSS_20B = {"model_type": "gpt_oss", "vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880}
GPT_OSS_20B |= {"num_hidden_layers": 24, "num_attention_heads": 64, "num_local_experts": 32, "num_experts_per_tok": 4}
GLM_FLASH = {"model_type": "glm4_moe_lite", "vocab_size": 154880, "hidden_size": 2048, "intermediate_size": 10240}
GLM_FLASH |= {"num_hidden_layers": 47, "num_attention_heads": 20, "moe_intermediate_size": 1536, "dtype": "bfloat16"}
GLM_FLASH |= {"n_routed_experts": 64, "num_experts_per_tok": 4}
KIB, MIB = 1 << 10, 1 << 20


def launch_of(folder, config, **options):
    (folder / "config.json").write_text(json.dumps(config))
    return decide(folder, ReferenceBackend(accelerator=True), load_format="dummy", **options)


@pytest.mark.parametrize(
    ("config", "billions", "kv_bytes", "state_bytes"),
    [
        ({"model_type": "qwen3_5", "text_config": QWEN3_5_9B}, 8.954, 32 * KIB, 48 * MIB),
        ({"model_type": "qwen3_5_moe", "text_config": QWEN3_5_35B}, 34.661, 20 * KIB, 60 * MIB),
        (GPT_OSS_20B, 20.915, 48 * KIB, 0),
        (GLM_FLASH, 29.943, 52.875 * KIB, 0),
    ],
)
def test_the_real_shapes_have_their_known_sizes_and_run_in_bfloat16(tmp_path, config, billions, kv_bytes, state_bytes):
    """The counts are of the language model alone. Qwen3.5 nests its dtype, and gpt-oss gives none."""
    setup = launch_of(tmp_path, config).setup
    weights = sum(
        sum(rows.size for rows in module.parts) * ((module.inputs or 1) + module.bias) * (module.experts or 1)
        for module in decoder_modules(setup.whole)
    )
    mixers = [layer.mixer for layer in setup.whole.layers]
    recurrent = [each for each in mixers if hasattr(each, "conv_width")]
    vectors = 1 if hasattr(mixers[0], "latent_size") else 2
    assert (round(weights / 1e9, 3), setup.dtype) == (billions, "bfloat16")
    assert sum(2 * vectors * each.num_kv_heads * each.head_size for each in mixers if each not in recurrent) == kv_bytes
    assert sum(4 * each.value_heads * each.key_size * each.value_size for each in recurrent) == state_bytes


def test_eos_ids_count_at_both_levels(tmp_path):
    config = {"model_type": "qwen3_5", "text_config": QWEN3_5_9B, "eos_token_id": [248046]}
    assert launch_of(tmp_path, config).generation_config["eos_token_id"] == [248046, 248044]


def test_scaling_from_an_option_wins_over_a_copy_of_the_stored_one_at_the_top_level(tmp_path):
    stored = SMALL_CONFIG | {"rope_scaling": {"type": "mrope"}}
    config = stored | {"model_type": "qwen2_5_vl", "text_config": stored | {"num_key_value_heads": 2}}
    overrides = {"text_config": {"rope_parameters": {"rope_type": "linear", "factor": 4}}}
    assert launch_of(tmp_path, config, hf_overrides=overrides).setup.max_model_len == 4 * 256


def test_only_the_types_that_first_ran_through_transformers_may_still_do_so():
    since = {family.model_type: family.since for family in crosswind_families() if family.since > 1}
    later = "deepseek_v2 deepseek_v3 gemma4 gemma4_text gemma4_unified_text glm4_moe glm4_moe_lite minimax_m2"
    assert since == dict.fromkeys(["gemma2", "gemma3", "gemma3_text"], 2) | dict.fromkeys(
        [*later.split(), "ministral3", "phi3"], 3
    )


@pytest.mark.parametrize("quantisation", [None, {"quant_method": "modelopt", "quant_algo": "MXFP8"}])
@pytest.mark.parametrize(
    ("model_type", "nearest"),
    [
        ("deepseek_v4", "deepseek_v3"),
        ("glm5_next", "glm_moe_dsa"),
        ("minimax_m3_vl", "minimax_m2"),
        ("kimi_linear", "qwen3_next"),
        ("llama4", "llama"),
        ("nemotron_h", "qwen3_next"),
        ("gpt_oss2", "gpt_oss"),
    ],
)
def test_the_refusal_of_a_type_names_the_nearest_that_run(tmp_path, model_type, nearest, quantisation):
    config = {"model_type": model_type, "quantization_config": quantisation}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=f"'{model_type}'.*nearest types .*{nearest}") as refusal:
        decide(tmp_path)
    assert not re.search("raised|bert|mpnet", str(refusal.value).replace(str(tmp_path), ""))
