"""Decides, from a checkpoint's small files, what will run it, and whether it generates or embeds."""

from dataclasses import dataclass

from crosswind.backend import DecoderSpec, Pooling
from crosswind.backend.family import Storage
from crosswind.backend.formats import WeightFormat
from crosswind.backend.registry import Registry
from crosswind.backend.setup import Architecture
from crosswind.config import EngineConfig
from crosswind.weights.hub import ModelFiles


@dataclass(frozen=True)
class Model:
    config: EngineConfig
    files: ModelFiles
    architecture: Architecture
    spec: DecoderSpec
    storage: Storage
    weight_format: WeightFormat | None
    pooling: Pooling | None

    @property
    def default_length(self) -> int:
        return self.spec.max_positions


def choose_model(config: EngineConfig, registry: Registry) -> Model:
    files = ModelFiles(config)
    model_type = files.config.get("model_type")
    if not isinstance(model_type, str) or model_type not in registry.families:
        known = ", ".join(sorted(registry.families))
        raise ValueError(f"{config.model} is of model_type {model_type!r}. Crosswind runs these: {known}.")
    family = registry.families[model_type]
    storage = getattr(family, "storage", None) or family.modules
    weight_format = files.weight_format(registry.weight_formats) if hasattr(files, "weight_format") else None
    return Model(config, files, "decoder", family.describe(files.config), storage, weight_format, None)
