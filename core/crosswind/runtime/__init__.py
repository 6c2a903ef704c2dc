"""The backend contract's defaults in PyTorch. A new device subclasses them, and then gets faster op by op."""

from crosswind.backend import Feature
from crosswind.models.adapters import Adapters
from crosswind.models.decoder import Decoder
from crosswind.models.decoder_loading import load_modules
from crosswind.models.layers import NO_NORM, Layer, Linear, Norm
from crosswind.models.ops import Ops
from crosswind.models.rope import rope_table
from crosswind.runtime.attention import TorchAttention
from crosswind.runtime.cache_engine import TorchCacheEngine
from crosswind.runtime.device import TorchDevice
from crosswind.runtime.executor import TorchExecutor
from crosswind.runtime.head_runner import Drawn, HeadPass, HeadRunner
from crosswind.runtime.model_runner import TorchModelRunner
from crosswind.runtime.sparse_attention import SparseAttention
from crosswind.sampler.noise import LARGEST_UNIFORM, TOKEN_MULTIPLIERS, noise_keys
from crosswind.sampler.penalties import LARGEST_REPETITION
from crosswind.sampler.sampler import Sampler
from crosswind.weights.loader import Module
from crosswind.weights.packed import (
    Fp4Weight,
    Fp8Weight,
    Int8Inputs,
    IntWeight,
    Packed,
    Stacked,
    TableWeight,
    Weight,
    dense,
    pack_codes,
    take_rows,
    unpack_codes,
)
from crosswind.weights.table import ModuleSpec

FEATURES = frozenset(Feature)
"""What a backend may claim if it keeps the defaults. Only the features of its `contract_version` count."""

__all__ = [
    "FEATURES",
    "LARGEST_REPETITION",
    "LARGEST_UNIFORM",
    "NO_NORM",
    "TOKEN_MULTIPLIERS",
    "Adapters",
    "Decoder",
    "Drawn",
    "Fp4Weight",
    "Fp8Weight",
    "HeadPass",
    "HeadRunner",
    "Int8Inputs",
    "IntWeight",
    "Layer",
    "Linear",
    "Module",
    "ModuleSpec",
    "Norm",
    "Ops",
    "Packed",
    "Sampler",
    "SparseAttention",
    "Stacked",
    "TableWeight",
    "TorchAttention",
    "TorchCacheEngine",
    "TorchDevice",
    "TorchExecutor",
    "TorchModelRunner",
    "Weight",
    "dense",
    "load_modules",
    "noise_keys",
    "pack_codes",
    "rope_table",
    "take_rows",
    "unpack_codes",
]
