"""Decides what to try on a backend, from what its capabilities claim, and runs each part on each trial."""

import itertools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from crosswind.backend import Backend
from crosswind.backend.registry import Registry, installed
from crosswind.config import DTYPE_ALIASES, OPTION_NAMES, EngineConfig
from crosswind.conformance.batches import check_forward
from crosswind.conformance.cache import check_cache
from crosswind.conformance.checkpoints import MODELS, write_checkpoint
from crosswind.conformance.generation import check_generation
from crosswind.conformance.memory import check_memory
from crosswind.conformance.ops import check_ops
from crosswind.conformance.report import Report, Result
from crosswind.conformance.sampling import check_sampling
from crosswind.conformance.trial import Trial
from crosswind.engine.devices import choose_backend

PARTS: dict[str, Callable[[Trial], None]] = {
    "ops": check_ops,
    "forward_tensor": check_forward,
    "cache": check_cache,
    "sample": check_sampling,
    "generation": check_generation,
    "memory": check_memory,
}
OPEN_OPTIONS = ("device", "dtype", "block_size", "enforce_eager", "max_seq_len_to_capture", "gpu_memory_utilization")


def check(device: str | Backend, *, parts: Sequence[str] = (), models: Sequence[str] = (), **options: Any) -> Report:
    """Check an installed backend by its name, or any instance of `Backend`.

    `parts` and `models` narrow the run, as do the engine options `dtype` and `block_size`. The backend's own
    options go to every engine that the suite starts.
    """
    registry = installed()
    if isinstance(device, Backend):
        registry = Registry(families=registry.families)
        registry.add_backend(device, "the caller")
        device = device.name
    trials = run_trials(parts or list(PARTS), models or list(MODELS), options | {"device": device}, registry)
    return Report([result for results in trials for result in results])


def run_trials(
    parts: Sequence[str], models: Sequence[str], options: dict[str, Any], registry: Registry | None = None
) -> Iterator[list[Result]]:
    """Yield each trial's results as it ends. A mistake in the arguments, or an unusable device, raises."""
    for kind, chosen, known in (("part", parts, PARTS), ("model", models, MODELS)):
        if unknown := [name for name in chosen if name not in known]:
            raise ValueError(f"There is no {kind} {unknown[0]!r} to check. Choose from: {', '.join(known)}.")
    if fixed := [name for name in options if name in OPTION_NAMES and name not in OPEN_OPTIONS]:
        raise ValueError(
            f"The suite sets {fixed[0]} itself. It takes a backend's options, and: {', '.join(OPEN_OPTIONS)}."
        )
    registry = registry or installed()
    with tempfile.TemporaryDirectory(prefix="crosswind-check-") as root:
        for trial in _trials(registry, models, options | {"model": root}):
            config, folder = MODELS[trial.model], Path(root, f"{trial.model}-{trial.dtype}")
            if not folder.exists():
                write_checkpoint(folder, config, registry.families[config["model_type"]], trial.dtype)
            trial.options["model"] = str(folder)
            trial.prepare().executor.close()  # an option that the backend refuses is the caller's mistake
            for part in parts:
                trial.part = part
                try:
                    PARTS[part](trial)
                except Exception as error:
                    trial.note("starting or closing", error)
            yield trial.results


def _trials(registry: Registry, models: Sequence[str], options: dict[str, Any]) -> Iterator[Trial]:
    """Each model, dtype and block size at least once. Every combination would cost a compiling backend too much."""
    config = EngineConfig.from_options(**options)
    backend, _, capabilities = choose_backend(config, registry, allow_fallback=False)
    registry = replace(registry, rejected=[])  # they have been warned of, and every start would do so again
    asked = DTYPE_ALIASES.get(config.dtype, config.dtype)
    dtypes = capabilities.dtypes if asked == "auto" else (asked,)
    block_sizes = (config.block_size,) if config.block_size else capabilities.block_sizes
    count = max(len(models), len(dtypes), len(block_sizes))
    combinations = zip(range(count), *map(itertools.cycle, (models, dtypes, block_sizes)), strict=False)
    for index, model, dtype, block_size in combinations:
        thorough = index < max(len(dtypes), 2)
        yield Trial(model, dtype, block_size, thorough, capabilities, registry, options | {"device": backend.name})
