"""Features that change only what the model computes: the usual cases serve, on another model or with other options."""

from collections.abc import Sequence

import torch

from crosswind.backend.registry import installed
from crosswind.conformance.asks import PLAIN, Generations
from crosswind.conformance.harness import Harness, Running, Skip, expect
from crosswind.conformance.parts.cache import check_moves
from crosswind.conformance.parts.forward_tensor import scenarios
from crosswind.conformance.parts.ops import check_wide_ops
from crosswind.conformance.reference import Reference
from crosswind.conformance.sequences import Lockstep
from crosswind.runtime import TorchModelRunner


def check_layers(trial: Harness, batches: Sequence[str] = ("prompts, then decoding",)) -> None:
    with trial.start() as running:
        _layer_cases(trial, running, batches)


def _layer_cases(trial: Harness, running: Running, batches: Sequence[str]) -> None:
    _whole_steps(trial, running)
    chosen = {name: scenarios(trial)[name] for name in batches}
    with torch.inference_mode():
        if isinstance(running.executor.runner, TorchModelRunner):
            check_wide_ops(trial, running, chosen)
        else:
            for name, scenario in chosen.items():
                with trial.case(f"forward_tensor, {name}"):
                    scenario(Lockstep(trial, running))


def _whole_steps(trial: Harness, running: Running) -> None:
    run = Generations(trial, running)
    with trial.case("generation"):
        run.generate(run.asks([13], PLAIN, max_tokens=4))
        run.generate(run.asks([3, 150, 1, 40, 9], PLAIN, max_tokens=4))


def check_fp8_cache(trial: Harness) -> None:
    with trial.start_with_swap() as running:
        spec, size = running.setup.spec, running.executor.bytes_per_block
        with trial.case("bytes_per_block"):
            numbers = 2 * spec.num_layers * trial.block_size * spec.num_kv_heads * spec.head_size
            expect(size < 2 * numbers, f"a block of {numbers} numbers takes {size} bytes, as if they had 16 bits.")
        _layer_cases(trial, running, ("prompts, then decoding", "chunks"))
        with torch.inference_mode():
            check_moves(trial, running)


def check_transformers(trial: Harness) -> None:
    native = Reference(trial.prepare().setup)
    with trial.launch(model_impl="transformers") as (engine, launch):
        _whole_steps(trial, Running(engine, launch.executor, launch.setup, native))


def check_ranks(trial: Harness) -> None:
    if trial.capabilities.devices == 1:
        raise Skip("two ranks need two devices, and one is visible.")
    if trial.options["device"] not in installed().backends:
        raise Skip("a rank's process can find only a backend that is installed.")
    with trial.start(tensor_parallel_size=2) as running:
        _whole_steps(trial, running)
