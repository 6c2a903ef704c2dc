"""The contract between the core and a device. Everything a plugin needs from this package is named here."""

from crosswind.backend.adapter import NO_ADAPTER, Adapter
from crosswind.backend.batch import Batch, Ints, Layout, Sampled, Sampling
from crosswind.backend.contract import (
    Attention,
    Backend,
    CacheEngine,
    Capabilities,
    Deferred,
    Executor,
    Feature,
    Future,
    ModelRunner,
    Unusable,
)
from crosswind.backend.family import Family, Storage
from crosswind.backend.formats import StoredLinear, WeightFormat
from crosswind.backend.hooks import hookimpl
from crosswind.backend.model import DecoderSpec, Experts, Rope
from crosswind.backend.pooling import Dense, Pooling
from crosswind.backend.rows import RowTable
from crosswind.backend.setup import Setup
from crosswind.backend.step import Admission, BlockPairs, Guidance, Masks, Step, StepResult, TopLogprobs
from crosswind.backend.tool_parser import Arguments, CallReader, CallStart, ToolParser
from crosswind.errors import DeviceError
from crosswind.log import logger
from crosswind.options import option
from crosswind.sampling_params import SamplingParams

__all__ = [
    "NO_ADAPTER",
    "Adapter",
    "Admission",
    "Arguments",
    "Attention",
    "Backend",
    "Batch",
    "BlockPairs",
    "CacheEngine",
    "CallReader",
    "CallStart",
    "Capabilities",
    "DecoderSpec",
    "Deferred",
    "Dense",
    "DeviceError",
    "Executor",
    "Experts",
    "Family",
    "Feature",
    "Future",
    "Guidance",
    "Ints",
    "Layout",
    "Masks",
    "ModelRunner",
    "Pooling",
    "Rope",
    "RowTable",
    "Sampled",
    "Sampling",
    "SamplingParams",
    "Setup",
    "Step",
    "StepResult",
    "Storage",
    "StoredLinear",
    "ToolParser",
    "TopLogprobs",
    "Unusable",
    "WeightFormat",
    "hookimpl",
    "logger",
    "option",
]
