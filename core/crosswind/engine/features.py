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
    for feature, cause in _needs(model):
        if model.architecture != "decoder" and feature in DECODER_ONLY:
            kind = "is an encoder" if model.architecture == "encoder" else "runs through transformers' modules"
            raise ValueError(f"{config.model} {kind}, and so cannot have {feature.value}, which {cause} asks for.")
        if feature not in offered:
            raise ValueError(f"The {device} backend does not support {feature.value}, which {cause} asks for.")
    if config.preemption_mode == "swap" and not capabilities.swap:
        raise ValueError(f"The {device} backend cannot swap. Use preemption_mode='recompute'.")


def _needs(model: Model) -> Iterator[tuple[Feature, str]]:
    """Each feature that the engine would use, and the option or the model that is the cause."""
    config, spec, name = model.config, model.spec, model.config.model
    needs = (
        (model.architecture == "transformers", Feature.TRANSFORMERS, name),
        (model.pooling, Feature.EMBEDDINGS, name),
        (spec.experts, Feature.EXPERTS, name),
        (spec.window or any(model.windows), Feature.SLIDING_WINDOW, name),
        (spec.layer_norm or spec.learned_positions or spec.activation == "gelu", Feature.GPT2_LAYERS, name),
        (model.weight_format, Feature.QUANTISATION, "quantization" if config.quantization else "its checkpoint"),
        (config.fp8_kv_cache, Feature.FP8_KV_CACHE, "kv_cache_dtype"),
        (config.enable_lora, Feature.LORA, "enable_lora"),
        (config.speculative_model, Feature.DRAFTS, "speculative_model"),
        (config.tensor_parallel_size > 1, Feature.TENSOR_PARALLELISM, "tensor_parallel_size"),
    )
    return ((feature, cause) for needed, feature, cause in needs if needed)
