"""A model as start-up knows it before the device is touched."""

from dataclasses import dataclass, field, replace

from crosswind.backend import DecoderSpec, Pooling, Storage, WeightFormat
from crosswind.backend.setup import Architecture
from crosswind.config import EngineConfig
from crosswind.models.classifier import Classifier
from crosswind.models.families.variations import with_attention
from crosswind.weights.finding import ModelFiles

MAX_DEFAULT_LENGTH = 1 << 20  # rows and rotary tables are made for max_model_len before the cache is sized


@dataclass(frozen=True)
class ChosenModel:
    """Most fields are `Setup`'s."""

    config: EngineConfig
    files: ModelFiles
    architecture: Architecture
    spec: DecoderSpec
    storage: Storage = field(default_factory=lambda: Storage({}))
    windows: tuple[int | None, ...] = ()
    weight_format: WeightFormat | None = None
    pooling: Pooling | None = None
    classifier: Classifier | None = None
    max_length: int | None = None
    """The most tokens that an embedding model or a classifier is meant to see."""

    @property
    def default_length(self) -> int:
        return min(self.max_length or MAX_DEFAULT_LENGTH, self.spec.max_positions)

    def within(self, length: int) -> "ChosenModel":
        """Without the windows that hold the whole context, which need no support from the backend."""
        windows = tuple(size if size and size < length else None for size in self.windows)
        return replace(self, spec=without_windows(self.spec, at_least=length), windows=windows)


def without_windows(spec: DecoderSpec, at_least: int) -> DecoderSpec:
    """A window of 0 means none, too."""
    return spec.with_layers(
        layer if layer.mixer.window is None or 0 < layer.mixer.window < at_least else with_attention(layer, window=None)
        for layer in spec.layers
    )
