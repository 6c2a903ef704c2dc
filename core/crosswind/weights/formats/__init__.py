"""The built-in weight formats. They register through the same hook as a plugin's, and import torch only to read."""

from crosswind.backend import WeightFormat, hookimpl
from crosswind.weights.formats.awq import Awq
from crosswind.weights.formats.compressed_tensors import CompressedTensors
from crosswind.weights.formats.fp8 import Fp8
from crosswind.weights.formats.gptq import Gptq
from crosswind.weights.formats.modelopt import ModelOpt
from crosswind.weights.formats.modelslim import ModelSlim
from crosswind.weights.formats.mxfp4 import Mxfp4
from crosswind.weights.formats.squeezellm import SqueezeLlm


@hookimpl
def crosswind_weight_formats() -> list[type[WeightFormat]]:
    return [Awq, CompressedTensors, Fp8, Gptq, ModelOpt, ModelSlim, Mxfp4, SqueezeLlm]
