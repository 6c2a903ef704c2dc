"""Runs steps on one XLA device. JAX dispatches without waiting, so `submit` returns while the device works."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from crosswind.backend import Deferred, Executor, Future, RowTable, Sampled, Setup, Step, StepResult
from crosswind_jax.cache_engine import JaxCacheEngine
from crosswind_jax.model_runner import JaxModelRunner
from crosswind_jax.padded import Padded, bucket, download, pad, upload

HOST_CACHE_BYTES = 1 << 30  # XLA touches all of an array at once, so the cache is modest
LIVE_ARRAYS = 8  # of a step's largest, float32 each: a generous guess at what XLA holds at one time


class JaxExecutor(Executor[Padded]):
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.rows = RowTable(setup)

    def load(self) -> None:
        setup = self.setup
        self.device = jax.devices(setup.options.jax_platform)[0]
        self.runner = JaxModelRunner(setup, self.device)
        self.cache = JaxCacheEngine(setup, self.device)
        self.history = self.to_device(np.zeros((setup.max_num_seqs, setup.max_model_len), np.int32)).data

    def cache_budget(self) -> int:
        setup, memory = self.setup, self.device.memory_stats()
        if not memory or "bytes_limit" not in memory:
            return HOST_CACHE_BYTES
        largest = max(
            bucket(setup.max_num_batched_tokens) * 2 * setup.spec.intermediate_size,
            bucket(setup.max_logit_rows) * setup.spec.vocab_size,
        )
        allowed = int(memory["bytes_limit"] * setup.config.gpu_memory_utilization)
        return allowed - memory["bytes_in_use"] - LIVE_ARRAYS * 4 * largest

    def allocate_states(self, num_slots: int, num_host_slots: int) -> None:
        with _must_fit("The recurrent state"):
            self.cache.allocate_states(num_slots, num_host_slots)

    def allocate(self, num_blocks: int, num_host_blocks: int) -> None:
        with _must_fit("The KV cache"):
            self.cache.allocate(num_blocks, num_host_blocks)

    def submit(self, step: Step) -> Future:
        self.cache.move_blocks(step)
        for admission in step.admitted:
            token_ids = pad(np.asarray(admission.token_ids, np.int32), self.setup.max_model_len)
            self.history = _set_row(self.history, admission.row, token_ids)
        if step.new_tokens:
            places = [(row, *place) for row, start, tokens in step.new_tokens for place in enumerate(tokens, start)]
            rows, positions, token_ids = np.array(places, np.int32).T
            self.history = _write(self.history, self.to_device(rows), pad(positions), pad(token_ids))
        token_rows, layout, sampling = self.rows.apply(step, Padded(self.history, self.setup.max_num_seqs))
        input_ids = Padded(_read(self.history, pad(token_rows), pad(layout.position_ids)), len(token_rows))
        logits = self.runner.forward_tensor(self.make_batch(input_ids, layout))
        if not logits.length:
            return Deferred(partial(_wait, logits))
        sampled = self.runner.sample(logits, sampling)
        targets = self.to_device(sampling.rows)
        self.history = _write(self.history, targets, pad(sampling.positions), sampled.token_ids.data)
        return Deferred(lambda: Sampled(*map(download, sampled.arrays())).result(sampling.num_top))

    def to_device(self, array: NDArray[Any]) -> Padded:
        return upload(array, self.device)

    def to_host(self, array: Padded) -> NDArray[Any]:
        host = download(array)
        return host.astype(np.float32) if jnp.issubdtype(host.dtype, jnp.floating) else host

    def close(self) -> None:
        for name in ("runner", "cache", "history"):
            vars(self).pop(name, None)


@contextmanager
def _must_fit(what: str) -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, MemoryError) as error:
        raise ValueError(f"{what} does not fit. Lower kv_cache_memory_bytes or swap_space. ({error})") from None


def _wait(logits: Padded) -> StepResult:
    logits.data.block_until_ready()
    return StepResult([], [], {})


@partial(jax.jit, donate_argnums=0)
def _set_row(history: Array, row: int, token_ids: Array) -> Array:
    return history.at[row].set(token_ids)


@jax.jit
def _read(history: Array, rows: Array, positions: Array) -> Array:
    return history[rows, positions]


@partial(jax.jit, donate_argnums=0)
def _write(history: Array, rows: Padded, positions: Array, token_ids: Array) -> Array:
    return history.at[rows.targets(), positions].set(token_ids, mode="drop")
