"""Sleep and weight updates: which parts are on the device, and whether the engine may run. It must be idle for each."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from crosswind.backend import Executor, Feature, Setup
from crosswind.engine.messages import EngineInfo

TAGS = ("weights", "kv_cache")


class SleepManager:
    def __init__(
        self, info: EngineInfo, setup: Setup, executors: Sequence[Executor[Any]], allocate: Callable[[], None]
    ) -> None:
        """`executors` are the model's and then any draft model's. `allocate` gives them all their caches."""
        self._executors, self._allocate = executors, allocate
        self._why_no_sleep = _why_not(Feature.SLEEP, info)
        self._why_no_updates = _why_not(Feature.WEIGHT_UPDATES, info) or _why_fixed(setup)
        self._missing: str | None = None
        self.asleep: set[str] = set()

    @property
    def refusal(self) -> str | None:
        if self.asleep:
            return f"The engine is asleep ({', '.join(sorted(self.asleep, reverse=True))}). Call wake_up() first."
        if self._missing:
            return (
                f"sleep(level=2) dropped the weights, and {self._missing} has not been sent since. "
                "Send them all with update_weights, or sleep at level 1, which keeps them."
            )
        return None

    def sleep(self, level: int) -> None:
        """Weights that no update could bring back are kept, even at level 2."""
        if self._why_no_sleep:
            raise ValueError(self._why_no_sleep)
        if "weights" in self.asleep:
            return
        self.asleep = set(TAGS)
        target, *drafts = self._executors
        drops_weights = level == 2 and not self._why_no_updates
        try:
            target.sleep(drops_weights)
        finally:  # a sleep that fails may already have dropped some
            if drops_weights:
                self._missing = target.missing_weight()
        for draft in drafts:
            draft.sleep(False)

    def wake_up(self, tags: Collection[str]) -> None:
        """Graphs point into the weights and the cache, so the cache is allocated only once both are asked for."""
        if "weights" in self.asleep and "weights" in tags:
            for executor in self._executors:
                executor.wake_up()
        if self.asleep and self.asleep <= set(tags):
            self.asleep = {"kv_cache"}  # as it stays if the cache does not fit
            self._allocate()
            self.asleep.clear()
        self.asleep -= set(tags)

    def check_weights(self, shapes: Sequence[tuple[str, tuple[int, ...]]]) -> None:
        if self._why_no_updates:
            raise ValueError(self._why_no_updates)
        if "weights" in self.asleep:
            raise ValueError("The weights are asleep. Call wake_up(tags=['weights']) first.")
        self._executors[0].check_weights(shapes)

    def update_weight(self, name: str, tensor: Any) -> None:
        """It must have passed `check_weights`."""
        self._executors[0].update_weight(name, tensor)
        self._missing = self._missing and self._executors[0].missing_weight()


def _why_not(feature: Feature, info: EngineInfo) -> str | None:
    if feature in info.features:
        return None
    return f"The {info.device} backend does not support {feature.value}. Close the engine and start another instead."


def _why_fixed(setup: Setup) -> str | None:
    if setup.weight_format:
        return "Quantized weights cannot be updated. Start the engine on the model's 16-bit original."
    if setup.config.cpu_offload_gb:
        return "Offloaded weights cannot be updated. Start the engine without cpu_offload_gb."
    if setup.pooling:
        return "Only the weights of a model that generates can be updated. Start another engine on the new ones."
    return None
