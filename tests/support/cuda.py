"""The CUDA backend's parts for tests: on the GPU if there is one, and else in Triton's interpreter."""

from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import torch

from crosswind.backend import AttentionSpec, DecoderSpec, Layout, Rope, Setup
from crosswind.backend.registry import installed
from crosswind.config import OPTION_NAMES, EngineConfig
from crosswind.families import with_attention
from crosswind.weights.formats.choice import choose_format

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
DTYPES = ["float16", "bfloat16", "float32"] if ON_GPU else ["float16"]  # the interpreter computes bfloat16 wrongly
TOLERANCE = {"float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2, "fp8": 7e-2}
MIXER_FIELDS = [field.name for field in fields(AttentionSpec) if field.name not in DecoderSpec.__annotations__]


def make_setup(dtype="float16", block_size=64, max_model_len=4096, max_num_seqs=64, max_tokens=512, **given):
    """A decoder of random weights, with no checkpoint. `given` are fields of its specs, and engine options.

    It has a layer for each of `mixers`. `ngrams` are for the first. `quantization_config` is a checkpoint's.
    """
    mixers, ngrams = given.pop("mixers", ()), given.pop("ngrams", None)
    quantization_config = given.pop("quantization_config", {})
    options = {name: given.pop(name) for name in OPTION_NAMES if name in given}
    mixer = {name: given.pop(name) for name in MIXER_FIELDS if name in given}
    moe = {name: given.pop(name) for name in ("shared", "shared_gate") if name in given}
    sizes = {"vocab_size": 100, "hidden_size": 96, "intermediate_size": 160, "num_layers": 1}
    sizes |= {"num_heads": 6, "num_kv_heads": 2, "head_size": 64} | given
    rope = Rope(tuple(10_000 ** (-np.arange(0, sizes["head_size"], 2) / sizes["head_size"])))
    spec = DecoderSpec(**sizes, max_positions=max_model_len, norm_eps=1e-6, rope=rope)
    spec = spec.with_layers(with_attention(layer, **mixer) for layer in spec.layers)
    spec = spec.with_layers(replace(layer, mlp=replace(layer.mlp, **moe)) for layer in spec.layers)
    spec = spec.with_layers([replace(spec.layer, mixer=each) for each in mixers] or spec.layers)
    spec = spec.with_layers([replace(spec.layer, ngrams=ngrams), *spec.layers[1:]])
    config = EngineConfig("random", load_format="dummy", **options)
    storage = installed().families["qwen3_moe" if spec.experts else "gpt2" if spec.layer_norm else "qwen3"].storage
    weight_format = choose_format(config, quantization_config, installed().weight_formats)
    limits = (max_model_len, max_num_seqs, max_tokens, max_num_seqs)
    return Setup(config, None, Path(), spec, storage, dtype, block_size, *limits, weight_format=weight_format)


def make_layout(sequences, block_size, seed=0):
    """From (cached tokens, new tokens, prefixes) for each sequence, where a prefix is (name, blocks) and is shared.

    Returns the layout and the number of blocks.
    """
    names = []
    for index, (cached, new, *prefixes) in enumerate(sequences):
        shared = [(name, block) for name, blocks in prefixes for block in range(blocks)]
        names.append(shared + [(index, block) for block in range(len(shared), -(-(cached + new) // block_size))])
    distinct = list(dict.fromkeys(name for table in names for name in table))
    ids = dict(zip(distinct, np.random.default_rng(seed).permutation(len(distinct)), strict=True))
    tables = np.zeros((len(names), max(map(len, names))), np.int32)
    for row, table in zip(tables, names, strict=True):
        row[: len(table)] = [ids[name] for name in table]
    starts, q_lens = np.array([sequence[:2] for sequence in sequences]).T
    return Layout.build(starts, q_lens, np.ones_like(q_lens), tables, block_size), len(distinct)


def assert_near(actual, expected, dtype):
    """Within the dtype's rounding, relative to the size of the whole result."""
    bound = TOLERANCE[dtype] * expected.abs().max().item()
    torch.testing.assert_close(actual.float(), expected.float().to(actual.device), atol=bound, rtol=0)
