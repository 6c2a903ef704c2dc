"""The one loader. It streams a rank's share of the model, module by module, whatever the family and format."""

import logging
import sys
from collections.abc import Iterator
from typing import NamedTuple

import torch
from tqdm import tqdm

from crosswind.backend import Setup
from crosswind.log import logger
from crosswind.weights.dummy import DummyWeights
from crosswind.weights.packed import Weight
from crosswind.weights.slicing import Wanted, wanted_modules
from crosswind.weights.stacking import StoredWeights

QUIET_SECONDS = 1.0
"""A model that loads within this time shows no progress bar."""


class Module(NamedTuple):
    """One of the decoder's modules, its parts stacked along the outputs."""

    name: str
    layer: int | None
    weight: Weight
    """Only the head and a layer's four projections may be packed."""
    bias: torch.Tensor | None


def load_modules(setup: Setup, device: torch.device | str = "cpu") -> Iterator[Module]:
    """Yield the modules one at a time, on `device` and in the setup's dtype. A tied head is left out."""
    kind = DummyWeights if setup.config.load_format == "dummy" else StoredWeights
    source = kind(setup, torch.device(device), getattr(torch, setup.dtype))
    for wanted in _with_progress(list(wanted_modules(setup.spec)), shown=setup.rank == 0):
        bias = source.bias(wanted) if wanted.has_bias else None
        if setup.rank and wanted.name in ("attention_out", "down"):
            bias = None  # the ranks' outputs are summed
        yield Module(wanted.name, wanted.layer, source.weight(wanted), bias)
    source.finish()


class _Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # the monitor is a thread that would outlive the engine


def _with_progress(modules: list[Wanted], shown: bool) -> Iterator[Wanted]:
    yield from _Bar(
        modules,
        desc="Loading weights",
        unit="module",
        delay=QUIET_SECONDS,
        mininterval=0.1 if sys.stderr and sys.stderr.isatty() else 5 * QUIET_SECONDS,
        miniters=1,
        disable=not (shown and logger.isEnabledFor(logging.INFO)),
    )
