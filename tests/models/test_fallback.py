"""Models with no family. Each either matches transformers or is refused by name."""

import sys
from types import SimpleNamespace

import pytest
import torch
import transformers

from crosswind import SamplingParams
from crosswind.backend import Feature
from crosswind.backend.registry import installed
from crosswind.models.fallback import inspection
from crosswind.runtime import FEATURES
from tests.support.architectures import VOCAB_SIZE, randomise, tiny_config, write_architecture
from tests.support.reference import ReferenceBackend, decide, edit_config, generate, ids, random_prompts, running

pytestmark = pytest.mark.slow

PROMPTS = random_prompts(5, 61, 19, 1, 70, vocab_size=VOCAB_SIZE)
MIXED_WINDOWS = {"layer_types": ["sliding_attention", "full_attention"]}
LONGROPE = {
    "rope_type": "longrope",
    "original_max_position_embeddings": 80,
    "short_factor": [1.5] * 8,
    "long_factor": [4.0] * 8,
}
RUNS = {
    "gemma": {},
    "gemma2": {"attn_logit_softcapping": None, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 5},
    "gemma3_text": MIXED_WINDOWS,
    "gemma4_text": MIXED_WINDOWS | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "global_head_dim": 32},
    "phi": {},
    "phi3": {"rope_parameters": LONGROPE, "original_max_position_embeddings": 80},
    "opt": {},
    "gpt_neox": {},
    "gpt_bigcode": {},
    "olmo2": {},
    "stablelm": {},
    "granite": {"attention_multiplier": 0.7, "logits_scaling": 3.0},
    "falcon": {},
    "cohere2": MIXED_WINDOWS,
    "deepseek_v3": {},
    "olmoe": {},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8}, "ffn_config": {"ffn_hidden_size": 64}},
    "diffllama": {},
    "llama": {"hidden_act": "gelu", "rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
}
REFUSED = {
    "gemma2": ({}, "soft-capped attention scores"),
    "gpt_oss": ({}, "attention sinks"),
    "falcon": ({"alibi": True}, "ALiBi"),
    "bloom": ({}, "attention in its own code"),
    "gpt_neo": ({}, "attention in its own code"),
    "mamba": ({}, "layers of the type|recurrent state"),
    "jamba": ({}, "layers of the type|recurrent state"),
    "bamba": ({}, "layers of the type|recurrent state"),
    "llama4_text": ({}, "'chunked_attention'"),
    "gemma3_text": ({"use_bidirectional_attention": True}, "not causal"),
    "electra": ({}, "not causal"),
    "marian": ({"is_encoder_decoder": False}, "no position ids"),
    "t5": ({}, "not a causal language model"),
    "qwen2_vl": ({}, "no class for its language model alone"),
}


def assert_matches(model, prompts, outputs, tolerance=1e-3):
    for prompt, tokens in zip(prompts, outputs, strict=True):
        with torch.no_grad():
            logits = model(input_ids=torch.tensor([prompt + ids(tokens)]), use_cache=False).logits
        best = logits[0, len(prompt) - 1 : -1].log_softmax(-1).max(-1).values
        torch.testing.assert_close(torch.tensor([token.logprob for token in tokens]), best, atol=tolerance, rtol=0)


@pytest.mark.parametrize("model_type", RUNS)
def test_a_model_matches_transformers_in_chunks_in_a_batch_and_from_the_prefix_cache(tmp_path, model_type):
    model = write_architecture(tmp_path, model_type, **RUNS[model_type])
    # A step holds more tokens than the model has positions.
    with running(tmp_path, model_impl="transformers", max_num_batched_tokens=140) as engine:
        for _ in range(2):
            assert_matches(model, PROMPTS, generate(engine, PROMPTS, max_tokens=3))
        assert engine.stats().prefix_hits > 0


@pytest.mark.parametrize("model_type", ["gemma3_text", "deepseek_v3"])
def test_it_runs_on_the_cpus_attention_kernels_and_survives_preemption(tmp_path, model_type):
    model = write_architecture(tmp_path, model_type, **RUNS[model_type])
    with running(tmp_path, installed().backends["cpu"], model_impl="transformers", num_gpu_blocks_override=9) as engine:
        assert_matches(model, PROMPTS, generate(engine, PROMPTS, max_tokens=24))
        assert engine.stats().preemptions > 0


def test_the_text_of_a_model_that_also_sees_runs(tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    text = tiny_config("gemma3_text", **MIXED_WINDOWS)
    config = transformers.Gemma3Config(text_config=text, vision_config=vision)
    model = randomise(transformers.AutoModelForCausalLM.from_config(config))
    model.save_pretrained(tmp_path)
    with running(tmp_path, model_impl="transformers") as engine:
        assert_matches(model, PROMPTS, generate(engine, PROMPTS, max_tokens=3))


def test_prompts_are_scored_and_16_bits_come_close(tmp_path):
    model, prompt = write_architecture(tmp_path, "olmoe"), PROMPTS[1]
    with running(tmp_path, dtype="bfloat16", max_num_batched_tokens=32) as engine:
        (tokens,) = generate(engine, [prompt], SamplingParams(prompt_logprobs=0), max_tokens=1)
    with torch.no_grad():
        expected = model(torch.tensor([prompt])).logits[0].log_softmax(-1)[range(len(prompt) - 1), prompt[1:]]
    assert (torch.tensor([token.logprob for token in tokens[:-1]]) - expected).abs().median() < 0.03


def test_random_weights_need_only_a_config(tmp_path):
    tiny_config("opt").save_pretrained(tmp_path)
    with running(tmp_path, load_format="dummy") as engine:
        assert [len(tokens) for tokens in generate(engine, PROMPTS)] == [6] * len(PROMPTS)


def test_it_may_draft_and_verify_drafts(tmp_path):
    model = write_architecture(tmp_path, "phi")
    with running(tmp_path, speculative_model=tmp_path, num_speculative_tokens=3) as engine:
        assert_matches(model, PROMPTS[:2], generate(engine, PROMPTS[:2], max_tokens=12))
        assert engine.stats().steps < 12


@pytest.mark.parametrize("model_type", REFUSED)
def test_attention_or_state_of_another_kind_is_refused_before_any_weights_are_read(tmp_path, model_type):
    settings, reason = REFUSED[model_type]
    transformers.AutoConfig.for_model(model_type, **settings).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"model_type '{model_type}': .*({reason})"):
        decide(tmp_path, ReferenceBackend(contract_version=1))


def test_an_older_transformers_is_told_to_upgrade(tmp_path, monkeypatch):
    tiny_config("phi").save_pretrained(tmp_path)
    monkeypatch.setattr(inspection.transformers, "__version__", "4.57.1")
    with pytest.raises(ValueError, match=r"needs transformers 5\.6 or later, and this is 4\.57\.1\. Run `pip install"):
        decide(tmp_path)


def test_the_context_ends_where_longrope_would_change(tmp_path):
    tiny_config("phi3", **RUNS["phi3"]).save_pretrained(tmp_path)
    options = {"load_format": "dummy", "model_impl": "transformers"}
    assert decide(tmp_path, **options).setup.max_model_len == 80
    with pytest.raises(ValueError, match="at most 80 tokens"):
        decide(tmp_path, max_model_len=81, **options)


@pytest.mark.parametrize(
    ("options", "lacking", "error"),
    [
        ({"enable_lora": True}, None, "cannot have LoRA"),
        ({"quantization": "fp8"}, None, "cannot have quantised"),
        ({"tensor_parallel_size": 2}, None, "cannot have tensor parallelism"),
        ({"model_impl": "native"}, None, "has no family"),
        ({}, Feature.TRANSFORMERS, "backend does not support models that run through"),
        ({}, Feature.SLIDING_WINDOW, "backend does not support sliding-window"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(tmp_path, options, lacking, error):
    tiny_config("cohere2").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=error):
        decide(tmp_path, ReferenceBackend(features=FEATURES - {lacking}), **options)


@pytest.mark.parametrize(
    ("changed", "error"),
    [
        ({"num_hidden_layers": 3}, r"lacks the tensor model\.layers\.2"),
        ({"num_hidden_layers": 1}, r"no place in the model for the tensor model\.layers\.1"),
        ({"intermediate_size": 40}, r"wrong shape for the tensor model\.layers\.0\.mlp"),
        ({}, r"model\.safetensors is damaged"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(tmp_path, changed, error):
    write_architecture(tmp_path, "olmo")
    edit_config(tmp_path, **changed)
    if not changed:
        weights = tmp_path / "model.safetensors"
        weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(ValueError, match=error):
        running(tmp_path)


OWN_CODE = """
from pathlib import Path
from transformers import OlmoConfig, OlmoForCausalLM

Path({marker!r}).touch()

class OwnConfig(OlmoConfig):
    model_type = "own"

class OwnForCausalLM(OlmoForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.model.norm.register_forward_hook(lambda module, inputs, states: {states})
"""


@pytest.fixture
def with_own_code(tmp_path, monkeypatch):
    """Writes a checkpoint whose own code changes the last hidden states. That code leaves `ran` in the folder."""
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")

    def write(states):
        model = write_architecture(tmp_path, "olmo")
        (tmp_path / "own.py").write_text(OWN_CODE.format(marker=str(tmp_path / "ran"), states=states))
        auto_map = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
        edit_config(tmp_path, model_type="own", architectures=["OwnForCausalLM"], auto_map=auto_map)
        return model

    return write


def test_the_code_of_a_model_from_modelscope_comes_from_there_too(tmp_path, with_own_code, monkeypatch):
    with_own_code("states")
    cache = SimpleNamespace(snapshot_download=lambda *_, **__: str(tmp_path))
    monkeypatch.setitem(sys.modules, "modelscope.hub.snapshot_download", cache)
    monkeypatch.setenv("CROSSWIND_USE_MODELSCOPE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    decide("team/model", trust_remote_code=True)
    assert (tmp_path / "ran").exists()


def test_trusted_code_still_runs_for_a_type_that_has_since_gained_a_family(tmp_path, with_own_code):
    with_own_code("-states")
    edit_config(tmp_path, model_type="phi3")
    assert decide(tmp_path, trust_remote_code=True).setup.architecture == "transformers"
    edit_config(tmp_path, architectures=["Phi3ForCausalLM"])
    assert decide(tmp_path, trust_remote_code=True).setup.architecture == "decoder"


def test_a_repositorys_code_runs_only_if_it_is_trusted(tmp_path, with_own_code):
    model = with_own_code("-states")
    with pytest.raises(ValueError, match="trust_remote_code=True"):
        decide(tmp_path)
    assert not (tmp_path / "ran").exists()
    model.model.norm.register_forward_hook(lambda module, inputs, states: -states)
    with running(tmp_path, trust_remote_code=True) as engine:
        assert_matches(model, PROMPTS, generate(engine, PROMPTS, max_tokens=3))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_model_that_mixes_tokens_outside_attention_fails_verification(tmp_path, with_own_code, dtype):
    with_own_code("states + 0.3 * states.roll(1, dims=1)")
    with pytest.raises(ValueError, match="relates tokens in some way other than causal attention"):
        running(tmp_path, trust_remote_code=True, dtype=dtype)
