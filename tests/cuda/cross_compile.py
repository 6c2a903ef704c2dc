"""Compiles every kernel of an engine for a card that is not here: `cross_compile.py CAPABILITY DTYPE VARIANT`.

Prints each kernel's name and shared memory. It is a process of its own because the tests put Triton in its interpreter.
The variants `sparse-latent` and `qwen4` take too long for `make test`, so run them after a change to their kernels.
"""

import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from triton.backends.compiler import GPUTarget

from crosswind.backend import (
    AttentionSpec,
    Experts,
    GatedDeltaSpec,
    Indexer,
    LatentAttentionSpec,
    Ngrams,
    Rope,
    Streams,
)
from crosswind_cuda import gpu
from crosswind_cuda.executor import CudaExecutor
from crosswind_cuda.kernels import launch
from tests.support.cuda import make_setup

MIXERS = GatedDeltaSpec(16, 32, 128, 128, 4), LatentAttentionSpec(20, 768, 192, 256, Rope((1.0,) * 32), 0.06, 512)
SPARSE_LATENT = replace(MIXERS[1], num_heads=64, indexer=Indexer(64, 128, 32, 2048))
SPARSE_GROUPED = AttentionSpec(16, 2, 256, Rope((1.0,) * 128), output_gate=True, indexer=Indexer(4, 256, 32, 2048, 4))
BLOCK_FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
VARIANTS = {
    "plain": {},
    "int4": {"quantization": "awq", "enable_lora": True, "window": 100, "max_tokens": 128},
    "block-fp8": BLOCK_FP8 | {"soft_cap": 50.0, "logit_soft_cap": 30.0, "head_size": 256, "max_tokens": 2},
    "fp8": {"quantization": "fp8", "kv_cache_dtype": "fp8", "experts": Experts(4, 2, True), "max_tokens": 128},
    "mixers": {"mixers": MIXERS, "max_tokens": 128, "max_num_seqs": 1, "vocab_size": 100},
    "sparse-latent": {"mixers": [SPARSE_LATENT], "max_tokens": 512, "max_num_seqs": 1, "vocab_size": 100},
    "qwen4": {"mixers": [MIXERS[0], SPARSE_GROUPED], "max_tokens": 512, "max_num_seqs": 1, "vocab_size": 100}
    | {"streams": Streams(4, 320), "ngrams": Ngrams(3, 16, 64, 1000, 1, 2, 4), "experts": Experts(4, 2, True)},
}


class NoProducts(TorchDispatchMode):
    """cuBLAS's share of the warm-up would take a CPU minutes."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        if name in ("mm", "addmm"):
            return args[-2].new_empty(len(args[-2]), args[-1].shape[1])
        if name == "bmm":
            return kwargs["out"]
        return args[0] if name == "addmm_" else function(*args, **kwargs or {})


def pretend(capability):
    target = GPUTarget("cuda", capability, 32)
    driver = SimpleNamespace(
        get_current_device=lambda: 0, get_current_stream=lambda device: 0, get_current_target=lambda: target
    )
    triton.runtime.driver.set_active(driver)
    gpu.current = lambda: gpu.GpuInfo(capability // 10 == 9, capability >= 90, 132)


def compile_engine(dtype, **shape):
    kernels = []
    launch.load = kernels.extend
    with torch.no_grad(), NoProducts():
        CudaExecutor(make_setup(dtype, **{"max_tokens": 4096} | shape), "cpu").load()
    return kernels


if __name__ == "__main__":
    pretend(int(sys.argv[1]))
    shape = {"hidden_size": 1024, "intermediate_size": 3072, "vocab_size": 32_000, "num_heads": 12, "head_size": 128}
    kernels = compile_engine(sys.argv[2], block_size=128, qk_norm=True, qkv_bias=True, **shape | VARIANTS[sys.argv[3]])
    print(json.dumps([(kernel.name, kernel.metadata.shared) for kernel in kernels]))
