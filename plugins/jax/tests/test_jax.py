import random
import re

import jax
import pytest
import torch
import transformers

from crosswind import LLM, DeviceError, SamplingParams
from crosswind.backend import Feature
from crosswind.conformance import check

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMPILED = "/jax/core/compile/backend_compile_duration"


@pytest.fixture(scope="module")
def llm():
    options = {"max_model_len": 256, "max_num_batched_tokens": 16, "num_gpu_blocks_override": 64}
    with LLM(SMOLLM2, device="jax", dtype="float32", **options) as llm:
        yield llm


def test_conforms():
    """One model and one dtype, since compiling for all of them takes minutes."""
    report = check("jax", models=["llama"], features=["beams", "drafts", "qwen3.5"], dtype="float32", block_size=16)
    report.assert_passed()
    tried = {result.trial for result in report.results if result.part == "features" and result.outcome == "passed"}
    assert {trial.partition(",")[0] for trial in tried} == {"beams", "drafts", "qwen3.5"}


def test_qwen3_5_follows_transformers_in_chunks_and_after_a_prefix_hit(tmp_path):
    sizes = {"vocab_size": 50, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 4, "head_dim": 32}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
    config = transformers.Qwen3_5TextConfig(
        **sizes, **heads, linear_key_head_dim=16, linear_value_head_dim=24, initializer_range=0.1
    )
    torch.manual_seed(0)
    model, draw = transformers.Qwen3_5ForCausalLM(config).eval().requires_grad_(False), random.Random(0)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.uniform_(-5, -1)  # a slow decay, so that a wrong state shows
        elif parameter.ndim != 2:
            parameter += 0.3 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path)
    prompts, params = [draw.choices(range(50), k=length) for length in (37, 5)], SamplingParams(temperature=0)
    options = {"max_model_len": 128, "max_num_batched_tokens": 16, "num_gpu_blocks_override": 16, "max_num_seqs": 4}
    with LLM(tmp_path, device="jax", skip_tokenizer_init=True, **options) as llm:
        outputs = llm.generate(prompts, params)
        outputs += llm.generate([[*prompts[0], 1, 2, 3]], params)
    assert outputs[-1].num_cached_tokens == 32
    for output in outputs:
        (completion,) = output.outputs
        logits = model(torch.tensor([[*output.prompt_token_ids, *completion.token_ids]])).logits[0, -17:-1]
        logprobs, token_ids = logits.log_softmax(-1).max(-1)
        assert list(completion.token_ids) == token_ids.tolist()
        assert completion.cumulative_logprob == pytest.approx(logprobs.sum().item(), abs=2e-3)


def test_smollm2_follows_transformers(llm):
    prompts = ["The capital of France is", "1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11,", "def fibonacci(n):"]
    outputs = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=12, ignore_eos=True))
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    for output in outputs:
        (completion,) = output.outputs
        with torch.inference_mode():
            logits = model(torch.tensor([[*output.prompt_token_ids, *completion.token_ids]])).logits[0, -13:-1]
        logprobs, token_ids = logits.log_softmax(-1).max(-1)
        assert list(completion.token_ids) == token_ids.tolist()
        assert completion.cumulative_logprob == pytest.approx(logprobs.sum().item(), abs=1e-3)


def test_glm_with_yarn_scales_only_the_pairs_that_turn(tmp_path):
    sizes = {"vocab_size": 50, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 32}
    rope = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 8, "rope_theta": 1e4}
    config = transformers.GlmConfig(
        **sizes, num_attention_heads=2, pad_token_id=0, eos_token_id=1, initializer_range=0.2, rope_parameters=rope
    )
    torch.manual_seed(0)
    model, prompt = transformers.GlmForCausalLM(config), list(range(2, 14))
    model.save_pretrained(tmp_path)
    with LLM(tmp_path, device="jax", skip_tokenizer_init=True, max_model_len=32, num_gpu_blocks_override=4) as llm:
        (output,) = llm.generate([prompt], SamplingParams(temperature=0, max_tokens=1))
    expected = model(torch.tensor([prompt])).logits[0, -1].log_softmax(-1).max().item()
    assert output.outputs[0].cumulative_logprob == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("options", "feature"),
    [
        ({"quantization": "fp8"}, Feature.QUANTISATION),
        ({"kv_cache_dtype": "fp8"}, Feature.FP8_KV_CACHE),
        ({"enable_lora": True}, Feature.LORA),
        (
            {"hf_overrides": {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}},
            Feature.EXPERTS,
        ),
        ({"hf_overrides": {"model_type": "mistral", "sliding_window": 16}}, Feature.SLIDING_WINDOW),
        ({"model": "openai-community/gpt2"}, Feature.GPT2_LAYERS),
        ({"runner": "pooling"}, Feature.EMBEDDINGS),
        ({"model_impl": "transformers"}, Feature.TRANSFORMERS),
        ({"tensor_parallel_size": 3}, Feature.TENSOR_PARALLELISM),
    ],
)
def test_a_model_or_an_option_that_it_lacks_is_refused_by_name(options, feature):
    with pytest.raises(ValueError, match=f"jax backend does not support {re.escape(feature.value)}"):
        LLM(**{"model": SMOLLM2, "device": "jax"} | options)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("structured_outputs", {"choice": ["yes", "no"]}),
        ("allowed_token_ids", [5]),
        ("bad_words", ["Paris"]),
        ("logits_processors", [lambda output_ids, logits: logits]),
    ],
)
def test_a_request_for_what_it_lacks_is_refused_by_name(llm, name, value):
    with pytest.raises(ValueError, match=f"jax backend does not support {name}"):
        llm.generate("The capital of France is", SamplingParams(**{name: value}))


def test_new_lengths_compile_nothing_once_their_buckets_have_run(llm):
    draw, compilations = random.Random(0), []

    def generate(*lengths):
        prompts = [{"prompt_token_ids": draw.choices(range(100, 1000), k=length)} for length in lengths]
        llm.generate(prompts, SamplingParams(temperature=0, max_tokens=2))
        return len(compilations)

    jax.clear_caches()
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: compilations.extend({event} & {COMPILED})
    )
    for lengths in ([1], [3], [9], [2, 2], [3, 3], [17]):
        warm = generate(*lengths)
    assert warm > 0
    for lengths in ([2], [7], [13], [4, 1, 6], [37], [150]):
        assert generate(*lengths) == warm, lengths


def test_auto_leaves_it_alone():
    with LLM(SMOLLM2, load_format="dummy", max_model_len=32, num_gpu_blocks_override=4) as llm:
        assert llm.info.device != "jax"


def test_a_missing_platform_is_named():
    with pytest.raises(DeviceError, match=r"jax_platform.*abacus"):
        LLM(SMOLLM2, device="jax", jax_platform="abacus")
