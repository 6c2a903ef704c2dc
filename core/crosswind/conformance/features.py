"""A trial for each feature that a backend may claim: the model and options that need it, and what is then checked."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

import torch

from crosswind.backend import Feature
from crosswind.backend.registry import installed
from crosswind.conformance.adapters import check_adapters
from crosswind.conformance.batches import scenarios
from crosswind.conformance.cache import check_moves
from crosswind.conformance.embeddings import check_embeddings
from crosswind.conformance.generation import PLAIN, Generations
from crosswind.conformance.guidance import check_masks, check_processors
from crosswind.conformance.new_tokens import check_beams, check_drafts
from crosswind.conformance.ops import check_wide_ops
from crosswind.conformance.reference import Reference
from crosswind.conformance.sequences import Lockstep
from crosswind.conformance.trial import Running, Skip, Trial, expect
from crosswind.runtime import TorchModelRunner

FP8_INPUTS, FP8_CACHE, FP8_SATURATED = 1.4, 1.1, 0.4
"""Leeways, each about twice the worst that a sound backend reaches.

With FP8 weights that have one scale a row, a product's inputs may be rounded to FP8 as well. In an FP8 cache, the least
difference in a key or a value can round it to the next code.
"""


class FeatureCheck(NamedTuple):
    needs: tuple[Feature, ...]
    run: Callable[[Trial], None]
    model: str = "plain"
    options: Mapping[str, Any] = MappingProxyType({})
    leeway: float = 0
    """Added to the dtype's bound."""


def _check_layers(trial: Trial, batches: Sequence[str] = ("prompts, then decoding",)) -> None:
    with trial.start() as running:
        _layer_cases(trial, running, batches)


def _layer_cases(trial: Trial, running: Running, batches: Sequence[str]) -> None:
    _whole_steps(trial, running)
    chosen = {name: scenarios(trial)[name] for name in batches}
    with torch.inference_mode():
        if isinstance(running.executor.runner, TorchModelRunner):
            check_wide_ops(trial, running, chosen)
        else:
            for name, scenario in chosen.items():
                with trial.case(f"forward_tensor, {name}"):
                    scenario(Lockstep(trial, running))


def _whole_steps(trial: Trial, running: Running) -> None:
    run = Generations(trial, running)
    with trial.case("generation"):
        run.generate(run.asks([13], PLAIN, max_tokens=4))
        run.generate(run.asks([3, 150, 1, 40, 9], PLAIN, max_tokens=4))


def _check_fp8_cache(trial: Trial) -> None:
    with trial.start_with_swap() as running:
        spec, size = running.setup.spec, running.executor.bytes_per_block
        with trial.case("bytes_per_block"):
            numbers = 2 * spec.num_layers * trial.block_size * spec.num_kv_heads * spec.head_size
            expect(size < 2 * numbers, f"a block of {numbers} numbers takes {size} bytes, as if they had 16 bits.")
        _layer_cases(trial, running, ("prompts, then decoding", "chunks"))
        with torch.inference_mode():
            check_moves(trial, running)


def _check_transformers(trial: Trial) -> None:
    native = Reference(trial.prepare().setup)
    with trial.launch(model_impl="transformers") as (engine, launch):
        _whole_steps(trial, Running(engine, launch.executor, launch.setup, native))


def _check_ranks(trial: Trial) -> None:
    if trial.capabilities.devices == 1:
        raise Skip("two ranks need two devices, and one is visible.")
    if trial.options["device"] not in installed().backends:
        raise Skip("a rank's process can find only a backend that is installed.")
    with trial.start(tensor_parallel_size=2) as running:
        _whole_steps(trial, running)


def _packed(quantization: str, leeway: float = 0) -> FeatureCheck:
    return FeatureCheck((Feature.QUANTISATION,), _check_layers, "plain", {"quantization": quantization}, leeway)


_INT4, _FP8, _LORA = {"quantization": "int4"}, {"kv_cache_dtype": "fp8"}, {"enable_lora": True, "max_loras": 2}
_WINDOWED = ("prompts, then decoding", "chunks", "a mixed batch", "a long shared prefix")

FEATURE_CHECKS = {
    "int4": _packed("int4"),
    "int8": _packed("int8"),
    "act-order": _packed("act-order"),
    "tables": _packed("tables"),
    "fp8-rows": _packed("fp8-rows", FP8_INPUTS),
    "fp8-groups": _packed("fp8-groups"),
    "stacked": _packed("stacked"),
    "experts": FeatureCheck((Feature.EXPERTS,), _check_layers, "qwen3_moe"),
    "experts-normalised": FeatureCheck((Feature.EXPERTS,), _check_layers, "mixtral"),
    "experts-int4": FeatureCheck((Feature.EXPERTS, Feature.QUANTISATION), _check_layers, "mixtral", _INT4),
    "gpt2": FeatureCheck((Feature.GPT2_LAYERS,), _check_layers, "gpt2"),
    "window": FeatureCheck((Feature.SLIDING_WINDOW,), partial(_check_layers, batches=_WINDOWED), "mistral"),
    "fp8-cache": FeatureCheck((Feature.FP8_KV_CACHE,), _check_fp8_cache, "plain", _FP8, FP8_CACHE),
    "fp8-saturation": FeatureCheck((Feature.FP8_KV_CACHE,), _check_layers, "loud", _FP8, FP8_SATURATED),
    "adapters": FeatureCheck((Feature.LORA,), check_adapters, "plain", _LORA),
    "adapters-int4": FeatureCheck((Feature.LORA, Feature.QUANTISATION), check_adapters, "plain", _LORA | _INT4),
    "masks": FeatureCheck((Feature.GUIDANCE,), check_masks),
    "processors": FeatureCheck((Feature.LOGITS_PROCESSORS,), check_processors),
    "beams": FeatureCheck((), check_beams),
    "drafts": FeatureCheck((Feature.DRAFTS,), check_drafts),
    "pooling": FeatureCheck((Feature.EMBEDDINGS,), check_embeddings, "plain", {"runner": "pooling"}),
    "encoder": FeatureCheck((Feature.EMBEDDINGS,), check_embeddings, "bert"),
    "transformers": FeatureCheck((Feature.TRANSFORMERS,), _check_transformers),
    "ranks": FeatureCheck((Feature.TENSOR_PARALLELISM,), _check_ranks),
}
