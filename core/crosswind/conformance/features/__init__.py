"""A check for each feature that a backend may claim: the model and options that need it, and what is then checked."""

from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

from crosswind.backend import Feature
from crosswind.conformance.features.adapters import check_adapters
from crosswind.conformance.features.beams import check_beams
from crosswind.conformance.features.draft_heads import check_draft_head
from crosswind.conformance.features.drafts import check_drafts
from crosswind.conformance.features.embeddings import check_embeddings
from crosswind.conformance.features.guidance import check_masks, check_processors
from crosswind.conformance.features.media import check_media
from crosswind.conformance.features.training import check_processed_logprobs, check_sleep, check_updates
from crosswind.conformance.features.variants import (
    check_fp8_cache,
    check_layers,
    check_ranks,
    check_state,
    check_transformers,
    check_whole_steps,
)
from crosswind.conformance.harness import Harness
from crosswind.conformance.models import FEATURE_MODELS
from crosswind.models.families import crosswind_families

FP8_INPUTS, FP8_CACHE, FP8_SATURATED = 1.4, 1.1, 0.4
"""Extra tolerances, each about twice the largest error of a correct backend.

With FP8 weights that have one scale a row, a product's inputs may be rounded to FP8 as well. In an FP8 cache, the least
difference in a key or a value can round it to the next code.
"""
INT8_INPUTS = 0.3
"""A backend may round the inputs of a weight that has `int8_inputs`."""
GATED_OUTPUT = 0.03
"""A delta net's gate makes a few outputs many times the size of the rest, and their rounding grows with them."""


class FeatureCheck(NamedTuple):
    needs: tuple[Feature, ...]
    run: Callable[[Harness], None]
    model: str = "plain"
    options: Mapping[str, Any] = MappingProxyType({})
    extra_tolerance: float = 0
    """Added to the dtype's bound."""


def _packed(quantization: str, extra_tolerance: float = 0) -> FeatureCheck:
    return FeatureCheck((Feature.QUANTISATION,), check_layers, "plain", {"quantization": quantization}, extra_tolerance)


_INT4, _FP8, _LORA = {"quantization": "int4"}, {"kv_cache_dtype": "fp8"}, {"enable_lora": True, "max_loras": 2}
_check_windows = partial(
    check_layers, batches=("prompts, then decoding", "chunks", "a mixed batch", "a long shared prefix")
)
_check_chunks = partial(check_layers, batches=("prompts, then decoding", "chunks"))
_FAMILIES = {family.model_type: family for family in crosswind_families()}


def _model(name: str, run: Callable[[Harness], None], *also: Feature, **options: Any) -> FeatureCheck:
    """A check that needs whatever features its model does."""
    needs = _FAMILIES[FEATURE_MODELS[name]["model_type"]].describe(FEATURE_MODELS[name]).features | set(also)
    return FeatureCheck(tuple(feature for feature in Feature if feature in needs), run, name, options)


FEATURE_CHECKS = {
    "int4": _packed("int4"),
    "int8": _packed("int8"),
    "int8-inputs": _packed("int8-inputs", INT8_INPUTS),
    "act-order": _packed("act-order"),
    "tables": _packed("tables"),
    "fp8-rows": _packed("fp8-rows", FP8_INPUTS),
    "fp8-groups": _packed("fp8-groups", FP8_INPUTS),
    "nvfp4": _packed("nvfp4")._replace(needs=(Feature.QUANTISATION, Feature.FP4)),
    "mxfp4": _packed("mxfp4")._replace(needs=(Feature.QUANTISATION, Feature.FP4)),
    "stacked": _packed("stacked"),
    "experts": FeatureCheck((Feature.EXPERTS,), check_layers, "qwen3_moe"),
    "experts-normalised": FeatureCheck((Feature.EXPERTS,), check_layers, "mixtral"),
    "experts-int4": FeatureCheck((Feature.EXPERTS, Feature.QUANTISATION), check_layers, "mixtral", _INT4),
    "experts-int8-inputs": _packed("int8-inputs", INT8_INPUTS)._replace(
        needs=(Feature.EXPERTS, Feature.QUANTISATION), model="mixtral"
    ),
    "experts-fp8": _packed("fp8-groups", FP8_INPUTS)._replace(
        needs=(Feature.EXPERTS, Feature.QUANTISATION), model="mixtral"
    ),
    "gpt2": FeatureCheck((Feature.GPT2_LAYERS,), check_layers, "gpt2"),
    "window": FeatureCheck((Feature.SLIDING_WINDOW,), _check_windows, "mistral"),
    "mixed-windows": _model("mixed-windows", _check_windows),
    "gemma2": _model("gemma2", _check_windows),
    "gemma3": _model("gemma3", _check_windows),
    "gemma3-int4": _model("gemma3", check_layers, Feature.QUANTISATION, **_INT4),
    "qwen3.5": _model("qwen3.5", check_state)._replace(extra_tolerance=GATED_OUTPUT),
    "qwen3-next": _model("qwen3-next", _check_chunks),
    "deepseek-v3": _model("deepseek-v3", _check_chunks),
    "deepseek-v2": _model("deepseek-v2", _check_chunks),
    "gpt-oss": _model("gpt-oss", _check_chunks),
    "gpt-oss-mxfp4": _model("gpt-oss", check_layers, Feature.QUANTISATION, Feature.FP4, quantization="mxfp4"),
    "gemma4": _model("gemma4", _check_chunks),
    "gemma4-small": _model("gemma4-small", _check_chunks),
    "muse-glimmer": _model("muse-glimmer", check_layers),
    "minimax": _model("minimax", check_layers),
    "ministral": _model("ministral", check_layers),
    "glm5": _model("glm5", _check_chunks),
    "qwen4": _model("qwen4", check_state)._replace(extra_tolerance=GATED_OUTPUT),
    "fp8-cache": FeatureCheck((Feature.FP8_KV_CACHE,), check_fp8_cache, "plain", _FP8, FP8_CACHE),
    "fp8-saturation": FeatureCheck((Feature.FP8_KV_CACHE,), check_layers, "large-values", _FP8, FP8_SATURATED),
    "adapters": FeatureCheck((Feature.LORA,), check_adapters, "plain", _LORA),
    "adapters-int4": FeatureCheck((Feature.LORA, Feature.QUANTISATION), check_adapters, "plain", _LORA | _INT4),
    "adapters-gemma2": _model("gemma2", check_adapters, Feature.LORA, **_LORA),
    "adapters-qwen3-next": _model("qwen3-next", check_adapters, Feature.LORA, **_LORA),
    "adapters-vocabulary": FeatureCheck(
        (Feature.LORA, Feature.LORA_VOCABULARY), partial(check_adapters, vocabulary=True), "plain", _LORA
    ),
    "media": FeatureCheck((Feature.MEDIA,), check_media),
    "media-bidirectional": _model(
        "gemma3", partial(check_media, bidirectional=True), Feature.MEDIA, Feature.BIDIRECTIONAL_IMAGES
    ),
    "masks": FeatureCheck((Feature.GUIDANCE,), check_masks),
    "processors": FeatureCheck((Feature.LOGITS_PROCESSORS,), check_processors),
    "beams": FeatureCheck((), check_beams),
    "drafts": FeatureCheck((Feature.DRAFTS,), check_drafts),
    "mtp": _model("qwen3.5", partial(check_draft_head, method="mtp"), Feature.DRAFTS, Feature.DRAFT_HEADS),
    "eagle3": FeatureCheck((Feature.DRAFTS, Feature.DRAFT_HEADS), partial(check_draft_head, method="eagle3")),
    "pooling": FeatureCheck((Feature.EMBEDDINGS,), check_embeddings, "plain", {"runner": "pooling"}),
    "encoder": FeatureCheck((Feature.EMBEDDINGS,), check_embeddings, "bert"),
    "transformers": FeatureCheck((Feature.TRANSFORMERS,), check_transformers),
    "sleep": FeatureCheck((Feature.SLEEP,), check_sleep),
    "updates": FeatureCheck((Feature.WEIGHT_UPDATES,), check_updates),
    "processed-logprobs": FeatureCheck((Feature.PROCESSED_LOGPROBS,), check_processed_logprobs),
    "ranks": FeatureCheck((Feature.TENSOR_PARALLELISM,), check_ranks),
    "ranks-gemma2": _model("gemma2", check_ranks, Feature.TENSOR_PARALLELISM),
    "ranks-minimax": _model("minimax", check_ranks, Feature.TENSOR_PARALLELISM),
    "ranks-experts": _model(
        "minimax", check_ranks, Feature.TENSOR_PARALLELISM, Feature.EXPERT_PARALLELISM, enable_expert_parallel=True
    ),
    "stages": FeatureCheck((Feature.PIPELINE_PARALLELISM,), partial(check_ranks, option="pipeline_parallel_size")),
    "offloading": _model("mixed-windows", check_whole_steps, Feature.OFFLOADING, cpu_offload_gb=1),
}
