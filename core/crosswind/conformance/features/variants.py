"""Features that change only what the model computes: the usual cases serve, on another model or with other options."""

from collections.abc import Sequence

import torch

from crosswind.backend import Feature
from crosswind.backend.registry import installed
from crosswind.conformance.harness import Harness, RunningEngine, Skip, expect
from crosswind.conformance.parts.cache import check_moves
from crosswind.conformance.parts.forward_tensor import scenarios
from crosswind.conformance.parts.generation import check_chunks_and_hits, check_preemption
from crosswind.conformance.parts.ops import check_wide_ops
from crosswind.conformance.reference import Reference
from crosswind.conformance.requests import PLAIN, GenerationChecker
from crosswind.conformance.sequences import ForwardChecker
from crosswind.runtime import TorchModelRunner
from crosswind.vllm_options import NGRAM


def check_layers(harness: Harness, batches: Sequence[str] = ("prompts, then decoding",)) -> None:
    with harness.start() as running:
        _layer_cases(harness, running, batches)


def _layer_cases(harness: Harness, running: RunningEngine, batches: Sequence[str]) -> None:
    _whole_steps(harness, running)
    chosen = {name: scenarios(harness)[name] for name in batches}
    with torch.inference_mode():
        if isinstance(running.executor.runner, TorchModelRunner):
            check_wide_ops(harness, running, chosen)
        else:
            for name, scenario in chosen.items():
                with harness.case(f"forward_tensor, {name}"):
                    scenario(ForwardChecker(harness, running))


def _whole_steps(harness: Harness, running: RunningEngine) -> None:
    run = GenerationChecker(harness, running)
    with harness.case("generation"):
        for length in (13, 45):  # a graph that was recorded within a window must still serve past it
            run.generate(run.requests([length], PLAIN, max_tokens=4))
        run.generate(run.requests([3, 150, 1, 40, 9], PLAIN, max_tokens=4))


def check_fp8_cache(harness: Harness) -> None:
    with harness.start_with_swap() as running:
        spec, size = running.setup.spec, running.executor.bytes_per_block
        with harness.case("bytes_per_block"):
            numbers = 2 * spec.num_layers * harness.block_size * spec.num_kv_heads * spec.head_size
            expect(size < 2 * numbers, f"a block of {numbers} numbers takes {size} bytes, as if they had 16 bits.")
        _layer_cases(harness, running, ("prompts, then decoding", "chunks"))
        with torch.inference_mode():
            check_moves(harness, running)


def check_transformers(harness: Harness) -> None:
    native = Reference(harness.prepare().setup)
    with harness.launch(model_impl="transformers") as (engine, launch):
        _whole_steps(harness, RunningEngine(engine, launch.executor, launch.setup, native))


def check_whole_steps(harness: Harness) -> None:
    with harness.start() as running:
        _whole_steps(harness, running)


def check_ranks(harness: Harness, option: str = "tensor_parallel_size") -> None:
    if harness.capabilities.devices == 1:
        raise Skip("two ranks need two devices, and one is visible.")
    if harness.options["device"] not in installed().backends:
        raise Skip("a rank's process can find only a backend that is installed.")
    with harness.start(**{option: 2}) as running:
        _whole_steps(harness, running)


def check_state(harness: Harness) -> None:
    """Recurrent layers, and everything that moves their state or leaves it unchanged."""
    check_layers(harness, ("prompts, then decoding", "chunks", "a mixed batch"))
    with harness.case("snapshots for the prefix cache"):
        check_chunks_and_hits(harness)
    with harness.case("preemption by swap"):
        check_preemption(harness, "swap")
    with harness.case("drafts that leave the state unchanged"):
        harness.require_features(Feature.DRAFTS)
        with harness.start(speculative_model=NGRAM, ngram_prompt_lookup_min=1) as running:
            run = GenerationChecker(harness, running)
            two_tokens = {"logit_bias": {7: 40.0, 9: 39.0}, "temperature": 2, "top_k": 2}  # so some guesses are right
            run.generate(run.requests([5, 70, 17], [two_tokens], max_tokens=24))
            stats = running.engine.stats()
            expect(0 < stats.accepted_tokens < stats.draft_tokens, "drafts were not both accepted and rejected.")
