"""Describes each type of vision-language model, from its `config.json` and its image processor's settings."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from crosswind.backend import DecoderSpec
from crosswind.backend.media import Vision
from crosswind.checks import items, whole_number, wrong
from crosswind.config_readers import Config, read_int, read_section
from crosswind.errors import InputError
from crosswind.models.families.variations import text_config
from crosswind.models.rope import rope_settings

Kind = Literal["idefics3", "qwen", "gemma3", "gemma4", "mistral3"]
TOWER_TENSORS = r"(model\.)?(visual|vision_tower|vision_model|connector|embed_vision|multi_modal_projector)\."
ALL_BUT_THE_TOWER = f"(?!{TOWER_TENSORS})"
MAX_PIXELS = 1 << 28
MAX_TILES_A_SIDE = 6  # SmolVLM has a token for each row and column up to this
MAX_CROPS = 16


class VisionFamily(NamedTuple):
    kind: Kind
    """Families of one kind have the same processor, and towers that are called alike."""
    describe: Callable[[Config, Config, DecoderSpec], Vision]
    """From `config.json`, the processor's settings, and the language model with all its windows."""
    options: tuple[str, ...]
    """The processor's settings that `mm_processor_kwargs` may change."""


@dataclass(frozen=True)
class VisionInfo:
    """What a front end needs in order to prepare a model's images."""

    folder: Path
    model_config: Config
    settings: Config
    """The image processor's, with the engine's `mm_processor_kwargs`."""


def tower_tensor_name(name: str) -> str:
    """Without the levels that some versions of transformers have and others lack."""
    return re.sub(r"^model\.|(?<=vision_tower\.)vision_model\.", "", name)


def with_options(model_type: str, settings: Config, options: Config | None) -> Config:
    """The processor's settings, changed by `mm_processor_kwargs`. Qwen's two spellings of its limits become `size`."""
    family = VISION_FAMILIES[model_type]
    if unknown := [name for name in options or () if name not in family.options]:
        raise InputError(
            f"For this model, mm_processor_kwargs takes {', '.join(family.options)}; not {unknown[0]!r:.80}.",
            "mm_processor_kwargs",
        )
    edges = {"shortest_edge", "longest_edge"} if family.kind == "qwen" else {"longest_edge"}
    if options and "size" in options and not (set() < read_section(options, "size").keys() <= edges):
        # The processors know other keys, such as height and width, which would escape the limits below.
        raise wrong("size", f"an object with {' or '.join(sorted(edges))}", options["size"])
    merged = {**settings, **(options or {})}
    if family.kind == "qwen":
        size = {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280}
        for level in (settings, options or {}):
            for key, alias in (("shortest_edge", "min_pixels"), ("longest_edge", "max_pixels")):
                given = read_int(read_section(level, "size"), key, size[key], high=MAX_PIXELS)
                size[key] = read_int(level, alias, given, high=MAX_PIXELS)
                merged.pop(alias, None)
        merged["size"] = size | {"shortest_edge": min(size.values())}
    elif family.kind == "idefics3":
        tile = read_int(read_section(merged, "max_image_size"), "longest_edge", 364)
        read_int(read_section(merged, "size"), "longest_edge", 4 * tile, high=MAX_TILES_A_SIDE * tile)
    elif family.kind == "gemma3":
        crops = {"min_crop_size": 256, "max_num_crops": 4, "min_ratio_to_activate": 1.2}  # Gemma3Processor's defaults
        merged |= {key: value for name, value in crops.items() if merged.get(key := f"pan_and_scan_{name}") is None}
        read_int(merged, "pan_and_scan_max_num_crops", high=MAX_CROPS)
    return merged


def size_limit(model_type: str, settings: Config) -> int:
    """The setting that bounds the size of an item, and so the tower's memory. 0 if all items have one size."""
    kind = VISION_FAMILIES[model_type].kind
    if kind == "gemma4":
        return read_int(settings, "max_soft_tokens", 280)
    if kind in ("qwen", "mistral3"):
        return read_int(read_section(settings, "size"), "longest_edge", 1024, high=MAX_PIXELS)
    return 0


def tile_tokens(config: Config) -> int:
    """How many embeddings each of SmolVLM's tiles has."""
    tower = read_section(config, "vision_config")
    side = read_int(tower, "image_size", 224) // read_int(tower, "patch_size", 32)
    return side**2 // read_int(config, "scale_factor", 2) ** 2


def token_pixels(config: Config) -> int:
    """The side of the square of pixels that becomes one token, for Qwen and Mistral."""
    tower = read_section(config, "vision_config")
    patch_size = read_int(tower, "patch_size", 14 if config["model_type"] in ("qwen2_5_vl", "mistral3") else 16)
    return patch_size * read_int(config if config["model_type"] == "mistral3" else tower, "spatial_merge_size", 2)


def _idefics3(config: Config, settings: Config, spec: DecoderSpec) -> Vision:
    return Vision(tile_tokens(config))


def _qwen(config: Config, settings: Config, spec: DecoderSpec) -> Vision:
    model_type, count = config["model_type"], len(spec.rope.frequencies)
    default = {"qwen2_5_vl": (16, 24, 24), "qwen3_5": (11, 11, 10)}.get(model_type.removesuffix("_moe"), (24, 20, 20))
    given = rope_settings(text_config(config)).get("mrope_section") or default
    sections = [whole_number("mrope_section", each, 0, 1024) for each in items("mrope_section", given)]
    if len(sections) != 3 or (model_type == "qwen2_5_vl" and sum(sections) != count):
        raise wrong("mrope_section", f"three numbers that add up to {count}", given)
    if model_type == "qwen2_5_vl":
        axes = tuple(axis for axis, size in enumerate(sections) for _ in range(size))
    else:  # interleaved
        axes = tuple(index % 3 if index < 3 * sections[index % 3] else 0 for index in range(count))
    indexes = read_section(config, "vision_config").get("deepstack_visual_indexes", (8, 16, 24))
    deepstack_layers = len(list(items("deepstack_visual_indexes", indexes))) if model_type.startswith("qwen3_vl") else 0
    if deepstack_layers >= spec.num_layers:
        raise wrong("deepstack_visual_indexes", "fewer than the language model's layers", indexes)
    max_tokens = max(size_limit(model_type, settings) // token_pixels(config) ** 2, 1)
    return Vision(max_tokens, axes, deepstack_layers=deepstack_layers)


def _gemma3(config: Config, settings: Config, spec: DecoderSpec) -> Vision:
    return Vision(read_int(config, "mm_tokens_per_image", 256), bidirectional_layers=frozenset(range(spec.num_layers)))


def _gemma4(config: Config, settings: Config, spec: DecoderSpec) -> Vision:
    text = text_config(config)
    sliding = frozenset(number for number, layer in enumerate(spec.layers) if layer.mixer.window)
    return Vision(
        size_limit("gemma4", settings),
        bidirectional_layers=sliding if text.get("use_bidirectional_attention") == "vision" else frozenset(),
        pad_token_id=read_int(text, "pad_token_id", 0, low=0, high=spec.vocab_size - 1),
    )


def _mistral3(config: Config, settings: Config, spec: DecoderSpec) -> Vision:
    return Vision((-(-size_limit("mistral3", settings) // token_pixels(config))) ** 2)


_QWEN = VisionFamily("qwen", _qwen, ("min_pixels", "max_pixels", "size"))
_CROP_OPTIONS = ("pan_and_scan_min_crop_size", "pan_and_scan_max_num_crops", "pan_and_scan_min_ratio_to_activate")
VISION_FAMILIES = {
    "idefics3": VisionFamily("idefics3", _idefics3, ("size", "do_image_splitting")),
    **dict.fromkeys(("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _QWEN),
    "gemma3": VisionFamily("gemma3", _gemma3, ("do_pan_and_scan", *_CROP_OPTIONS)),
    "gemma4": VisionFamily("gemma4", _gemma4, ("max_soft_tokens",)),
    "mistral3": VisionFamily("mistral3", _mistral3, ("size",)),
}
