"""Decides from a backend's capabilities what to check, and runs each part on each model."""

import itertools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from crosswind.backend import Backend
from crosswind.backend.registry import Registry, installed
from crosswind.config import DTYPE_ALIASES, OPTION_NAMES, EngineConfig
from crosswind.conformance.checkpoints import write_checkpoint
from crosswind.conformance.features import FEATURE_CHECKS, FeatureCheck
from crosswind.conformance.features.packing import FORMATS
from crosswind.conformance.harness import Harness, Skip
from crosswind.conformance.models import FEATURE_MODELS, MODELS
from crosswind.conformance.parts.cache import check_cache
from crosswind.conformance.parts.forward_tensor import check_forward
from crosswind.conformance.parts.generation import check_generation
from crosswind.conformance.parts.memory import check_memory
from crosswind.conformance.parts.ops import check_ops
from crosswind.conformance.parts.sample import check_sampling
from crosswind.conformance.report import Report, Result
from crosswind.conformance.timing import time_steps
from crosswind.engine.startup.devices import choose_backend

MODEL_PARTS: dict[str, Callable[[Harness], None]] = {
    "ops": check_ops,
    "forward_tensor": check_forward,
    "cache": check_cache,
    "sample": check_sampling,
    "generation": check_generation,
    "memory": check_memory,
}
"""These run on each model. The last part, "features", has its own model for each feature."""
PARTS = (*MODEL_PARTS, "features")
USER_OPTIONS = ("device", "dtype", "block_size", "enforce_eager", "max_seq_len_to_capture", "gpu_memory_utilization")


def check(
    device: str | Backend,
    *,
    parts: Sequence[str] = (),
    models: Sequence[str] = (),
    features: Sequence[str] = (),
    **options: Any,
) -> Report:
    """Check an installed backend by its name, or any instance of `Backend`.

    `parts`, `models` and `features` narrow the run, as do the engine options `dtype` and `block_size`. The backend's
    own options go to every engine that the suite starts.
    """
    registry = installed()
    if isinstance(device, Backend):
        registry = Registry(families=registry.families)
        registry.add_backend(device, "the caller")
        device = device.name
    chosen = (parts or PARTS, models or list(MODELS), features or list(FEATURE_CHECKS))
    runs = run_checks(*chosen, options | {"device": device}, registry)
    return Report([result for results in runs for result in results])


def run_checks(
    parts: Sequence[str],
    models: Sequence[str],
    features: Sequence[str],
    options: dict[str, Any],
    registry: Registry | None = None,
) -> Iterator[list[Result]]:
    """Yield the results of each model or feature as it ends. A wrong argument or an unusable device raises."""
    for kind, chosen, known in (
        ("part", parts, PARTS),
        ("model", models, MODELS),
        ("feature", features, FEATURE_CHECKS),
    ):
        if unknown := [name for name in chosen if name not in known]:
            raise ValueError(f"There is no {kind} {unknown[0]!r} to check. Choose from: {', '.join(known)}.")
    if fixed := [name for name in options if name in OPTION_NAMES and name not in USER_OPTIONS]:
        raise ValueError(
            f"The suite sets {fixed[0]} itself. It takes a backend's options, and: {', '.join(USER_OPTIONS)}."
        )
    with tempfile.TemporaryDirectory(prefix="crosswind-check-") as root:
        factory = _HarnessFactory(Path(root), registry or installed(), options)
        if model_parts := [part for part in parts if part in MODEL_PARTS]:
            for harness in factory.of_models(models):
                for part in model_parts:
                    _run(harness, part, partial(factory.run_part, MODEL_PARTS[part]))
                yield harness.results
        for name in features if "features" in parts else ():
            if any(feature.since > factory.contract_version for feature in FEATURE_CHECKS[name].needs):
                continue  # the backend was written before the feature existed
            harness = factory.of_feature(name)
            _run(harness, "features", partial(factory.run_feature, FEATURE_CHECKS[name]))
            yield harness.results


def describe_backend(options: dict[str, Any]) -> dict[str, Any]:
    """The backend that these options choose, and what it says of the device and its software."""
    config = EngineConfig.from_options(**options, model="none")
    backend, own_options, capabilities = choose_backend(config, replace(installed(), rejected=[]), allow_fallback=False)
    return {
        "name": backend.name,
        "package": installed().packages[backend.name],
        "devices": capabilities.devices,
        **backend.device_details(own_options),
    }


def time_backend(options: dict[str, Any]) -> dict[str, Any]:
    """An error is returned and not raised, so that the cases alone decide whether the check passes."""
    registry = replace(installed(), rejected=[])  # the check itself has warned of them
    with tempfile.TemporaryDirectory(prefix="crosswind-check-") as root:
        try:
            return time_steps(_HarnessFactory(Path(root), registry, options).of_feature("plain"))
        except Exception as error:
            return {"error": f"{type(error).__name__}: {error}"}


def _run(harness: Harness, part: str, run: Callable[[Harness], None]) -> None:
    harness.part = part
    try:
        run(harness)
    except Exception as error:
        harness.record_error("starting or closing", error)


class _HarnessFactory:
    def __init__(self, root: Path, registry: Registry, options: dict[str, Any]) -> None:
        config = EngineConfig.from_options(**options, model=str(root))
        self.choice = choose_backend(config, registry, allow_fallback=False)
        backend, _, self.capabilities = self.choice
        self.contract_version = backend.contract_version
        self.root, self.options = root, options | {"device": backend.name}
        # Rejected plugins have been warned of, and every start would do so again.
        self.registry = replace(registry, rejected=[], weight_formats=FORMATS)
        asked = DTYPE_ALIASES.get(config.dtype, config.dtype)
        self.dtypes = self.capabilities.dtypes if asked == "auto" else (asked,)
        self.block_sizes = (config.block_size,) if config.block_size else self.capabilities.block_sizes

    def of_models(self, models: Sequence[str]) -> Iterator[Harness]:
        """Each model, dtype and block size at least once. All combinations would cost a compiling backend too much."""
        choices = (models, self.dtypes, self.block_sizes)
        combinations = zip(range(max(map(len, choices))), *map(itertools.cycle, choices), strict=False)
        for index, model, dtype, block_size in combinations:
            yield self._harness(model, dtype, block_size, thorough=index < max(len(self.dtypes), 2))

    def of_feature(self, name: str) -> Harness:
        """In float16 if it can be: that reaches a backend's 16-bit kernels, under the tighter of their two bounds."""
        dtype = "float16" if "float16" in self.dtypes else self.dtypes[0]
        return self._harness(name, dtype, self.block_sizes[0], thorough=True)

    def run_part(self, run: Callable[[Harness], None], harness: Harness) -> None:
        self._use_model(harness, harness.name)
        run(harness)

    def run_feature(self, feature: FeatureCheck, harness: Harness) -> None:
        harness.require_features(*feature.needs)
        self._use_model(harness, feature.model)
        harness.options |= feature.options
        harness.extra_tolerance = feature.extra_tolerance
        feature.run(harness)

    def _use_model(self, harness: Harness, model: str) -> None:
        try:
            harness.capabilities = self.choice.for_model((MODELS | FEATURE_MODELS)[model]).capabilities
        except ValueError as error:
            raise Skip(f"the backend refuses the model {model}. {error}") from None
        if harness.dtype not in harness.capabilities.dtypes:
            raise Skip(f"the backend does not run the model {model} in {harness.dtype}.")
        harness.options["model"] = self._folder(model, harness.dtype)

    def _harness(self, name: str, dtype: str, block_size: int, thorough: bool) -> Harness:
        options = self.options | {"model": self._folder("plain", dtype)}
        harness = Harness(name, dtype, block_size, thorough, self.capabilities, self.registry, options)
        harness.prepare().executor.close()  # an option that the backend refuses is the caller's mistake
        return harness

    def _folder(self, model: str, dtype: str) -> str:
        folder = self.root / f"{model}-{dtype}"
        if not folder.exists():
            write_checkpoint(folder, model, self.registry.families, dtype)
        return str(folder)
