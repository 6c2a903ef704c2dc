"""The backend contract's defaults in PyTorch. A new device subclasses them, and then gets faster op by op."""

from crosswind.backend import Feature
from crosswind.models.decoder import Decoder
from crosswind.models.layers import Layer, Linear, Norm
from crosswind.models.ops import Ops
from crosswind.models.rope import rope_table
from crosswind.runtime.attention import TorchAttention
from crosswind.runtime.cache_engine import TorchCacheEngine
from crosswind.runtime.device import TorchDevice
from crosswind.runtime.executor import TorchExecutor
from crosswind.runtime.model_runner import TorchModelRunner
from crosswind.sampler.noise import LARGEST_UNIFORM, TOKEN_MULTIPLIERS, noise_keys
from crosswind.sampler.sampler import Sampler
from crosswind.weights.loader import Module, load_modules

FEATURES = frozenset(Feature)
"""What a backend may claim if it keeps the defaults."""

__all__ = [
    "FEATURES",
    "LARGEST_UNIFORM",
    "TOKEN_MULTIPLIERS",
    "Decoder",
    "Layer",
    "Linear",
    "Module",
    "Norm",
    "Ops",
    "Sampler",
    "TorchAttention",
    "TorchCacheEngine",
    "TorchDevice",
    "TorchExecutor",
    "TorchModelRunner",
    "load_modules",
    "noise_keys",
    "rope_table",
]
