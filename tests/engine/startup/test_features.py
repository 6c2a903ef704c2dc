import json
import re

import pytest

from crosswind.backend import Feature
from crosswind.runtime import FEATURES
from tests.support.reference import ReferenceBackend, decide, write_config

GPT2 = {"model_type": "gpt2", "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 256}
WINDOWED = {"model_type": "mistral", "sliding_window": 64}
MIXTURE = {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}
RELEASED = {
    *("QUANTISATION", "FP8_KV_CACHE", "LORA", "EXPERTS", "SLIDING_WINDOW", "GPT2_LAYERS", "EMBEDDINGS"),
    *("TRANSFORMERS", "GUIDANCE", "LOGITS_PROCESSORS", "DRAFTS", "TENSOR_PARALLELISM"),
}


@pytest.fixture
def model(tmp_path):
    def write(name="model", vocabulary=None, **config):
        (folder := tmp_path / name).mkdir(exist_ok=True)
        if vocabulary:
            (folder / "tokenizer.json").write_text(json.dumps({"name": name, "model": {"vocab": vocabulary}}))
        return write_config(folder, **config)

    return write


@pytest.mark.parametrize(
    ("feature", "config", "options"),
    [
        (Feature.EXPERTS, MIXTURE, {}),
        (Feature.SLIDING_WINDOW, WINDOWED, {}),
        (Feature.GPT2_LAYERS, GPT2, {}),
        (Feature.EMBEDDINGS, {}, {"runner": "pooling"}),
        (Feature.QUANTISATION, {}, {"quantization": "fp8"}),
        (Feature.FP8_KV_CACHE, {}, {"kv_cache_dtype": "fp8_e4m3"}),
        (Feature.LORA, {}, {"enable_lora": True}),
        (Feature.DRAFTS, {}, {"speculative_model": "[ngram]"}),
        (Feature.TENSOR_PARALLELISM, {}, {"tensor_parallel_size": 2}),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_a_backend_is_asked_only_for_what_it_has_claimed(model, feature, config, options):
    with pytest.raises(ValueError, match="reference backend does not support") as error:
        decide(model(**config), ReferenceBackend(features=FEATURES - {feature}), **options)
    assert feature.value in str(error.value)
    decide(model(**config), ReferenceBackend(features=frozenset({feature})), load_format="dummy", **options)


def test_a_window_that_holds_the_whole_context_needs_no_claim(model):
    plain = ReferenceBackend(features=frozenset())
    assert decide(model(**WINDOWED), plain, load_format="dummy", max_model_len=64).setup.spec.window is None
    with pytest.raises(ValueError, match="max_model_len to at most 64"):
        decide(model(**WINDOWED), plain, max_model_len=65)


@pytest.mark.parametrize("feature", sorted(Feature, key=str), ids=lambda feature: feature.name)
def test_a_claim_counts_only_if_the_feature_existed_in_the_backends_version(model, feature):
    backend = ReferenceBackend(contract_version=1, features=frozenset(Feature))
    assert (feature in decide(model(), backend, load_format="dummy").capabilities.features) == (
        feature.name in RELEASED
    )


@pytest.mark.parametrize(
    "feature", [each for each in Feature if each.since == 2 and each.name not in ("MIXED_LAYERS", "LORA_VOCABULARY")]
)
def test_gemma2_needs_each_of_its_features(model, feature):
    backend = ReferenceBackend(features=FEATURES - {feature, Feature.TRANSFORMERS})
    with pytest.raises(ValueError, match=f"does not support {re.escape(feature.value)}"):
        decide(model(model_type="gemma2", query_pre_attn_scalar=5), backend)


def test_mixed_windows_shorten_the_context_on_a_backend_whose_layers_must_be_alike(model):
    folder = model(model_type="qwen2", use_sliding_window=True, sliding_window=64, max_window_layers=1)
    old, new = (decide(folder, ReferenceBackend(contract_version=v), load_format="dummy").setup for v in (1, 2))
    assert (old.architecture, old.max_model_len, old.spec.features) == ("decoder", 64, frozenset())
    assert (new.max_model_len, new.spec.features) == (256, {Feature.SLIDING_WINDOW, Feature.MIXED_LAYERS})
    without_windows = ReferenceBackend(features=FEATURES - {Feature.SLIDING_WINDOW})
    assert decide(folder, without_windows, load_format="dummy").setup.max_model_len == 64


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "settings", "architecture"),
    [
        ({}, {}, "decoder"),
        ({"contract_version": 1}, {}, "transformers"),
        ({"features": FEATURES - {Feature.GATED_GELU}}, {}, "transformers"),
        ({}, {"hidden_activation": "relu"}, "transformers"),
    ],
)
def test_a_model_that_ran_through_transformers_still_does_where_its_family_cannot(
    model, backend, settings, architecture
):
    folder = model(model_type="gemma3_text", head_dim=8, **settings)
    assert decide(folder, ReferenceBackend(**backend), load_format="dummy").setup.architecture == architecture
    if architecture == "transformers":
        with pytest.raises(ValueError, match=r"does not support|hidden_activation"):
            decide(folder, ReferenceBackend(**backend), load_format="dummy", model_impl="native")


def test_drafts_need_a_backend_that_attends_after_cached_tokens(model):
    with pytest.raises(ValueError, match="speculative decoding"):
        decide(model(), ReferenceBackend(paged_prefill=False), speculative_model="[ngram]")


def test_a_draft_shares_the_targets_limits_but_not_the_options_of_its_checkpoint(model):
    draft = model("draft", {"a": 0}, num_hidden_layers=1, max_position_embeddings=100, dtype="float16")
    options = {"quantization": "fp8", "hf_overrides": {"num_hidden_layers": 3}, "enable_lora": True, "block_size": 32}
    launch = decide(model(vocabulary={"a": 0}), speculative_model=draft, load_format="dummy", **options)
    target, draft = launch.setup, launch.draft.setup
    assert (target.spec.num_layers, draft.spec.num_layers) == (3, 1)
    assert draft.weight_format is None and not draft.config.enable_lora
    assert {(setup.dtype, setup.block_size, setup.max_model_len) for setup in (target, draft)} == {("float32", 32, 100)}


@pytest.mark.parametrize(
    ("draft", "options", "error"),
    [
        ({"vocab_size": 101}, {}, "another vocabulary .* 101 tokens, not 100"),
        ({"vocabulary": {"b": 0}}, {}, "another vocabulary .* different tokens"),
        ({"max_position_embeddings": 100}, {"max_model_len": 200}, "draft model reaches at most 100"),
        (MIXTURE, {}, "does not support mixtures of experts"),
    ],
)
def test_a_draft_that_does_not_fit_is_refused(model, draft, options, error):
    backend = ReferenceBackend(features=frozenset({Feature.DRAFTS}))
    with pytest.raises(ValueError, match=error):
        decide(model(vocabulary={"a": 0}), backend, speculative_model=model("draft", **draft), **options)
