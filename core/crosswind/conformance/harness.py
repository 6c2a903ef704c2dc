"""One model in one dtype and block size on the backend under test, and the bounds on its errors."""

import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from crosswind.backend import Capabilities, Executor, Feature, Ints, Setup
from crosswind.backend.registry import Registry
from crosswind.config import EngineConfig
from crosswind.conformance.checkpoints import POISON
from crosswind.conformance.models import MAX_POSITIONS
from crosswind.conformance.reference import Reference
from crosswind.conformance.report import Outcome, Result
from crosswind.engine.engine import Engine
from crosswind.engine.startup import Launch, prepare, start

MAX_SEQUENCES = 40
BOUNDS = {"float32": 2e-4, "float16": 0.03, "bfloat16": 0.24}
"""The largest error allowed in any one number, as a share of the root mean square of its row.

In 16 bits that is two to three times the worst that the reference ops themselves reach in the suite.
"""


class Mismatch(Exception):
    """The backend gave a wrong answer."""


class Skip(Exception):
    """The case does not apply to this backend."""


class RunningEngine(NamedTuple):
    engine: Engine
    executor: Executor[Any]
    setup: Setup
    reference: Reference


@dataclass
class Harness:
    name: str
    """Of the model, or of the feature."""
    dtype: str
    block_size: int
    thorough: bool
    """Whether to run the costly cases too."""
    capabilities: Capabilities
    registry: Registry
    options: dict[str, Any]
    extra_tolerance: float = 0
    part: str = ""
    results: list[Result] = field(default_factory=list)
    random: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    def __str__(self) -> str:
        return f"{self.name}, {self.dtype}, blocks of {self.block_size}"

    @property
    def bound(self) -> float:
        return BOUNDS[self.dtype] + self.extra_tolerance

    def tolerance(self, logits: NDArray[Any]) -> float:
        """How far from the reference's row the backend's own logits may be."""
        return self.bound * _root_mean_square(logits).item()

    def prepare(self, **options: Any) -> Launch:
        defaults = {
            "dtype": self.dtype,
            "block_size": self.block_size,
            "max_model_len": MAX_POSITIONS,
            "max_num_batched_tokens": MAX_POSITIONS,
            "max_num_seqs": MAX_SEQUENCES,
            "num_gpu_blocks_override": -(-MAX_POSITIONS // self.block_size) + 2 * MAX_SEQUENCES,
        }
        return prepare(EngineConfig.from_options(**self.options | defaults | options), self.registry)

    @contextmanager
    def launch(self, **options: Any) -> Iterator[tuple[Engine, Launch]]:
        launch = self.prepare(**options)
        with closing(start(launch)) as engine:
            yield engine, launch

    @contextmanager
    def start(self, **options: Any) -> Iterator[RunningEngine]:
        with self.launch(**options) as (engine, launch):
            yield RunningEngine(engine, launch.executor, launch.setup, Reference(launch.setup))

    def start_with_swap(self) -> AbstractContextManager[RunningEngine]:
        """If the backend can swap."""
        return self.start(preemption_mode="swap" if self.capabilities.swap else "recompute", swap_space=1 / 16)

    @contextmanager
    def case(self, name: str) -> Iterator[None]:
        """Record whether the body passes, and go on. Each case draws the same inputs, whatever ran before it."""
        self.random = np.random.default_rng(list(name.encode()))
        try:
            yield
        except Exception as error:
            self.record_error(name, error)
        else:
            self._record(name, "passed")

    def record_error(self, case: str, error: Exception) -> None:
        detail = str(error)
        if not isinstance(error, Mismatch | Skip):
            place = traceback.extract_tb(error.__traceback__)[-1]
            detail = f"{type(error).__name__} at {Path(place.filename).name}:{place.lineno}: {error}"
        self._record(case, "skipped" if isinstance(error, Skip) else "failed", detail)

    def require(self, *capabilities: str) -> None:
        for name in capabilities:
            if not getattr(self.capabilities, name):
                raise Skip(f"the backend does not claim {name}.")

    def require_features(self, *features: Feature) -> None:
        if lacking := [feature.value for feature in features if feature not in self.capabilities.features]:
            raise Skip(f"the backend does not claim {'; '.join(lacking)}.")

    def tokens(self, count: int, setup: Setup) -> Ints:
        return self.random.integers(POISON + 1, setup.spec.vocab_size, count)

    def _record(self, case: str, outcome: Outcome, detail: str = "") -> None:
        self.results.append(Result(self.options["device"], self.part, str(self), case, outcome, detail))


def expect(condition: object, message: str) -> None:
    if not condition:
        raise Mismatch(message)


def expect_close(actual: NDArray[Any], expected: NDArray[Any], bound: float, what: str, min_rms: float = 0) -> None:
    """Both are [rows, columns]. An error is relative to its row's root mean square, or to `min_rms` if that is more."""
    expect(actual.shape == expected.shape, f"{what} has shape {actual.shape}, not {expected.shape}.")
    errors = np.abs(actual - expected) / np.maximum(_root_mean_square(expected), min_rms)
    if not (errors <= bound).all():
        row, column = np.unravel_index(errors.argmax(), errors.shape)  # a NaN counts as the largest
        raise Mismatch(
            f"{what} has {actual[row, column]:.5g} at [{row}, {column}], where the reference has "
            f"{expected[row, column]:.5g}: an error of {errors[row, column]:.2g} against a bound of {bound:g}."
        )


def _root_mean_square(rows: NDArray[Any]) -> NDArray[Any]:
    return np.sqrt(np.square(rows).mean(-1, keepdims=True))


def arrays_in(cache: Any) -> list[Any]:
    """The arrays of any tensor library in a nest of lists and tuples. Empty if the cache is built otherwise."""
    if isinstance(cache, list | tuple):
        return [array for member in cache for array in arrays_in(member)]
    return [cache] if hasattr(cache, "shape") and hasattr(cache, "nbytes") else []
