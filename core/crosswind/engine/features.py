"""Refuses, by name, what is asked for and what the backend or the kind of model cannot do."""

from collections.abc import Iterator

from crosswind.backend import Feature
from crosswind.engine.devices import Choice
from crosswind.engine.model_choice import Model

DECODER_ONLY = (Feature.QUANTISATION, Feature.LORA, Feature.TENSOR_PARALLELISM)


def check_features(model: Model, choice: Choice) -> None:
    config, device, capabilities = model.config, choice.backend.name, choice.capabilities
    offered = capabilities.features
    if not (capabilities.paged_prefill and capabilities.mixed_batches):  # drafts are several tokens after cached ones
        offered -= {Feature.DRAFTS}
    for feature, remedy in _needs(model):
        if model.architecture != "decoder" and feature in DECODER_ONLY:
            kind = "is an encoder" if model.architecture == "encoder" else "runs through transformers' modules"
            raise ValueError(f"{config.model} {kind}, and so cannot have {feature.value}. {remedy}.")
        if feature not in offered:
            raise ValueError(f"The {device} backend does not support {feature.value}. {remedy}.")
    if config.preemption_mode == "swap" and not capabilities.swap:
        raise ValueError(f"The {device} backend cannot swap. Use preemption_mode='recompute'.")


def _needs(model: Model) -> Iterator[tuple[Feature, str]]:
    """Each feature that the engine would use, and how to do without it."""
    config, spec = model.config, model.spec
    elsewhere = f"Run {config.model} on another device"
    window = min(filter(None, (spec.window, *model.windows)), default=None)
    dense = "Use the model's 16-bit original" if model.files.quantised else "Leave out quantization"
    needs = (
        (model.architecture == "transformers", Feature.TRANSFORMERS, elsewhere),
        (model.pooling, Feature.EMBEDDINGS, elsewhere),
        (spec.experts, Feature.EXPERTS, elsewhere),
        (window, Feature.SLIDING_WINDOW, f"{elsewhere}, or set max_model_len to at most {window}"),
        (spec.layer_norm or spec.learned_positions or spec.activation == "gelu", Feature.GPT2_LAYERS, elsewhere),
        (model.weight_format, Feature.QUANTISATION, dense),
        (config.fp8_kv_cache, Feature.FP8_KV_CACHE, "Leave out kv_cache_dtype"),
        (config.enable_lora, Feature.LORA, "Leave out enable_lora"),
        (config.speculative_model, Feature.DRAFTS, "Leave out speculative_model"),
        (config.tensor_parallel_size > 1, Feature.TENSOR_PARALLELISM, "Leave out tensor_parallel_size"),
    )
    return ((feature, remedy) for needed, feature, remedy in needs if needed)
