"""A backend with no model, whose steps take a set time, as an accelerator's do. Some prompts make it misbehave."""

import math
import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

from crosswind.backend import Backend, Capabilities, Executor, Feature, hookimpl, option
from crosswind.backend.contract import Deferred
from crosswind.backend.step import StepResult, TopLogprobs

HANG, NOT_A_NUMBER, IMPOSSIBLE, FATAL = 3, 4, 5, 6
"""A prompt that starts with one hangs its step, gets NaN logits or logprobs of minus infinity, or kills the process."""
FIRST_ORDINARY = 100


def install(folder, name):
    """Makes the module of this name in tests.support a plugin, for a process that has `folder` on its path."""
    installed = Path(folder, f"{name}-0.dist-info")
    installed.mkdir(exist_ok=True)
    (installed / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 0\n")
    (installed / "entry_points.txt").write_text(f"[crosswind]\n{name} = tests.support.{name}\n")


def environment(folder):
    """In which a process finds the device `paced`."""
    install(folder, "paced")
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), str(Path(__file__).parents[2])])}


@dataclass(frozen=True)
class PacedOptions:
    paced_step_ms: float = option(2.0, "What every step takes.")
    paced_token_us: float = option(0.0, "What each of its tokens adds.")


class ExecutorWithoutModel(Executor):
    runner, cache = SimpleNamespace(weight_bytes=0), SimpleNamespace(bytes_per_block=1)

    def cache_budget(self):
        return 1 << 16

    def _nothing(self, *_):
        pass

    load = allocate = close = to_device = to_host = _nothing


class PacedExecutor(ExecutorWithoutModel):
    def __init__(self, setup):
        self._options = setup.options
        self._ordinary = setup.spec.vocab_size - FIRST_ORDINARY
        self._rows = {}
        self._free_at = 0.0

    def submit(self, step):
        self._rows |= {admission.row: admission for admission in step.admitted}
        seconds = self._options.paced_step_ms / 1e3 + sum(step.q_lens) * self._options.paced_token_us / 1e6
        done_at = self._free_at = max(self._free_at, time.monotonic()) + seconds
        result = StepResult([], [], {})
        for row, start, new, count in zip(step.rows, step.starts, step.q_lens, step.logit_counts, strict=True):
            request = self._rows[row]
            opening = request.token_ids[0]
            if opening == FATAL:
                signal.raise_signal(signal.SIGKILL)
            done_at += 3600 * (opening == HANG)
            logprob = math.nan if opening == NOT_A_NUMBER else -math.inf if opening == IMPOSSIBLE else -1.0
            for position in range(start + new - count + 1, start + new + 1):
                given = position < request.prompt_length
                drawn = FIRST_ORDINARY + (opening * 7919 + position * 104729) % self._ordinary
                if given or request.params.logprobs is not None:
                    top = range((request.params.prompt_logprobs if given else request.params.logprobs) or 0)
                    result.top[len(result.token_ids)] = TopLogprobs(len(top) + 1, list(top), [-0.5] * len(top))
                result.token_ids.append(request.token_ids[position] if given else drawn)
                result.logprobs.append(logprob)
        return Deferred(lambda: time.sleep(max(done_at - time.monotonic(), 0)) or result)


class PacedBackend(Backend):
    name = "paced"
    contract_version = 1
    automatic = False
    options = PacedOptions

    def probe(self):
        return None

    def capabilities(self, options):
        return Capabilities(steps_in_flight=2, features=frozenset({Feature.LORA}))  # for the server's adapter routes

    def executor(self, setup):
        return PacedExecutor(setup)


@hookimpl
def crosswind_backends():
    return [PacedBackend()]
