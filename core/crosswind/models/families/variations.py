"""What several families add to Llama: types of layer, experts, and a language model within a larger model."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from crosswind.backend import DecoderSpec, Experts, LayerSpec, MlpSpec, MoeSpec, Storage
from crosswind.checks import wrong
from crosswind.config_readers import MAX_EXPERTS, Config, read_int, read_names, read_section

Names = Mapping[str, tuple[str, ...]]

MAX_DRAFT_LAYERS = 4
EXPERTS: Names = {
    "router": ("model.layers.{}.mlp.gate",),
    "expert_gate_up": ("model.layers.{}.mlp.experts.{}.gate_proj", "model.layers.{}.mlp.experts.{}.up_proj"),
    "expert_down": ("model.layers.{}.mlp.experts.{}.down_proj",),
}
STACKED_EXPERTS: Names = {
    "router": ("model.layers.{}.mlp.gate",),
    "expert_gate_up": ("model.layers.{}.mlp.experts.gate_up_proj",),
    "expert_down": ("model.layers.{}.mlp.experts.down_proj",),
}
"""transformers 5 holds all of a layer's experts in one tensor, and some checkpoints store them that way."""
_OTHER_PARTS = (
    r"(model\.)?(mtp|visual|vision_\w+|audio_tower|embed_vision|embed_audio|multi_modal_projector|mm_projector)\."
)


def language_model(modules: Names, alternatives: Names | None = None, **more: Any) -> Storage:
    """For a checkpoint that may hold a vision tower or a draft head too, with the language model under a prefix."""
    return Storage(
        modules,
        {"head": ("language_model.lm_head",), **(alternatives or {})},
        optional_prefix="model.",
        other_prefixes=("model.language_model.", "language_model.model.", "language_model."),
        skipped=_OTHER_PARTS,
        **more,
    )


def skipping_layers(storage: Storage, layers: range, modules: str = "") -> Storage:
    """Also skips the tensors of these layers, or those that match `modules` within them."""
    numbers = "|".join(map(str, layers)) or "none"
    return replace(storage, skipped=rf"{storage.skipped}|(\w+\.)*layers\.({numbers})\.{modules}")


def without_draft_layers(storage: Storage, spec: DecoderSpec) -> Storage:
    """For a draft head that is stored as further layers, after the model's own."""
    return skipping_layers(storage, range(spec.num_layers, spec.num_layers + MAX_DRAFT_LAYERS))


def text_config(config: Config) -> Config:
    """The language model's settings, from a config that may nest them.

    The top level supplies `max_model_len`, and RoPE settings that a user added there and that the nested level lacks.
    """
    if not (nested := read_section(config, "text_config")):
        return config
    keys = [key for key in ("rope_scaling", "rope_theta", "max_model_len") if nested.get(key) is None]
    outer = {key: config[key] for key in keys if config.get(key) is not None}
    # Either level may tie the head. A head that is stored apart is used in any case.
    tied = [level["tie_word_embeddings"] for level in (config, nested) if level.get("tie_word_embeddings") is not None]
    return {**nested, **outer, **({"tie_word_embeddings": tied[0] or tied[-1]} if tied else {})}


def with_default_scaling(config: Config, scaling: Config) -> Config:
    """A config that mentions RoPE scaling replaces the family's default whole, and inherits none of its keys."""
    return config if "rope_scaling" in config or "rope_parameters" in config else {**config, "rope_scaling": scaling}


def with_attention(layer: LayerSpec, **changes: Any) -> LayerSpec:
    return replace(layer, mixer=replace(layer.mixer, **changes))


def layers_of_type(config: Config, count: int, name: str, by_default: Callable[[int], object]) -> list[bool]:
    """For each layer, whether `layer_types` gives it this type and not "full_attention"."""
    if not (types := read_names(config, "layer_types")):
        return [bool(by_default(number)) for number in range(count)]
    if len(types) < count or not set(types) <= {"full_attention", name}:
        raise wrong("layer_types", f"'full_attention' or {name!r} for each layer", types)
    return [each == name for each in types[:count]]


def with_windows(spec: DecoderSpec, config: Config, is_sliding: Callable[[int], bool], **changes: Any) -> DecoderSpec:
    """Gives `sliding_window`, and any other changes to their attention, to the layers that `layer_types` marks.

    If the config has no `layer_types`, `is_sliding` decides by the layer's number.
    """
    sliding = layers_of_type(config, spec.num_layers, "sliding_attention", is_sliding)
    window = read_int(config, "sliding_window", 0, low=0, high=sys.maxsize)
    changes["window"] = window if 0 < window < spec.max_positions else None
    layers = zip(spec.layers, sliding, strict=True)
    return spec.with_layers(with_attention(layer, **changes) if slides else layer for layer, slides in layers)


def read_experts(config: Config, normalise: bool, **more: Any) -> Experts:
    """Families spell the number of experts in three ways."""
    key = next((key for key in ("n_routed_experts", "num_experts") if key in config), "num_local_experts")
    count = read_int(config, key, high=MAX_EXPERTS)
    return Experts(count, read_int(config, "num_experts_per_tok", high=count), normalise, **more)


def with_experts(spec: DecoderSpec, moe: MoeSpec, is_sparse: Callable[[int], bool]) -> DecoderSpec:
    return spec.with_layers(replace(each, mlp=moe) if is_sparse(n) else each for n, each in enumerate(spec.layers))


def expert_mlp(config: Config, key: str = "moe_intermediate_size") -> MlpSpec:
    return MlpSpec(read_int(config, key))
