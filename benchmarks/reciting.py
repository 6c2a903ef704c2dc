"""A backend that keeps the row table as real ones do, and then recites a text instead of running a model."""

import argparse
import inspect
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from crosswind.backend import (
    Backend,
    Capabilities,
    Deferred,
    Executor,
    Feature,
    RowTable,
    Sampled,
    Setup,
    Step,
    hookimpl,
)

TEXT = inspect.getsource(argparse) + " 你好🌶" * 500  # prose, code, and characters that span tokens
FEATURES = {Feature.GATED_DELTA, Feature.CACHE_GROUPS, Feature.MIXED_LAYERS, Feature.ATTENTION_GATE}
FEATURES |= {Feature.NORM_OFFSET, Feature.MEDIA}


class RecitingExecutor(Executor[Any]):
    """Each request goes on with the script, from a place that its seed chooses."""

    script = np.zeros(1, np.int64)

    def __init__(self, setup: Setup) -> None:
        self.runner, self.cache = SimpleNamespace(weight_bytes=0), SimpleNamespace(bytes_per_block=1, bytes_per_state=1)
        self._rows = RowTable(setup)
        self._vocab_size = setup.spec.vocab_size

    def cache_budget(self) -> int:
        return 1 << 15

    def load_tower(self) -> int:
        return 0

    def submit(self, step: Step) -> Deferred:
        _, _, sampling = self._rows.apply(step, None)
        token_ids = self.script[(sampling.seeds % len(self.script) + sampling.positions) % len(self.script)]
        places = np.arange(sampling.num_top.max(initial=0))
        sampled = Sampled(
            token_ids,
            np.full(len(token_ids), -0.5),
            ranks=np.ones_like(token_ids),
            top_token_ids=(token_ids[:, None] + places) % self._vocab_size,
            top_logprobs=np.tile(-0.5 - places, (len(token_ids), 1)),
        )
        return Deferred(lambda: sampled.result(sampling.num_top))

    def _nothing(self, *_: Any) -> None:
        pass

    load = allocate = allocate_states = close = to_device = to_host = _nothing


class RecitingBackend(Backend):
    name = "reciting"
    contract_version = 4
    automatic = False

    def probe(self) -> None:
        return None

    def capabilities(self, options: Any) -> Capabilities:
        return Capabilities(steps_in_flight=2, features=frozenset(FEATURES))

    def executor(self, setup: Setup) -> RecitingExecutor:
        return RecitingExecutor(setup)


@hookimpl
def crosswind_backends() -> list[Backend]:
    return [RecitingBackend()]


def install_backend(folder: str) -> None:
    """This module is the plugin."""
    (installed := Path(folder, "reciting-0.dist-info")).mkdir()
    (installed / "METADATA").write_text("Metadata-Version: 2.1\nName: reciting\nVersion: 0\n")
    (installed / "entry_points.txt").write_text(f"[crosswind]\nreciting = {__name__}\n")
    sys.path.append(folder)
