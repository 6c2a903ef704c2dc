"""Each of the wide ops against its reference, for a backend that runs Crosswind's decoder."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from crosswind.backend import Layout
from crosswind.conformance.checkpoints import MAX_POSITIONS, preferences
from crosswind.conformance.harness import Harness, Running, Skip, arrays_in, expect, expect_close
from crosswind.conformance.parts.forward_tensor import scenarios
from crosswind.conformance.sequences import Feed, Lockstep, Sequence
from crosswind.runtime import Decoder, TorchModelRunner

TOKEN_COUNTS = (1, 2, 3, 8, 17, 65, 300)
"""On both sides of the sizes at which kernels tend to change their tiling."""
GUARD_ROWS = 16
MASSIVE = 300
"""Trained models have activations of this size and more, and float16 cannot hold their squares."""

Op = Callable[..., Tensor]


def check_ops(trial: Harness) -> None:
    with trial.start() as running, torch.inference_mode():
        if not isinstance(running.executor.runner, TorchModelRunner):
            raise Skip("the runner is not a TorchModelRunner, so it has no ops to call one by one.")
        check_wide_ops(trial, running, scenarios(trial))


def check_wide_ops(trial: Harness, running: Running, batches: Mapping[str, Callable[[Lockstep], None]]) -> None:
    """Those that the model uses. `attend` goes through each of the batches."""
    spec, inputs = running.setup.spec, _Inputs(trial, running)
    hidden, attended = spec.hidden_size, spec.num_heads * spec.head_size
    ops: dict[str, tuple[Op, list[int]]] = {"add_linear (attention_out)": (_attention_out, [hidden, attended])}
    if spec.experts:
        ops["add_experts"] = _experts, [hidden, hidden]
    else:
        ops |= {"mlp_input": (_mlp_input, [hidden]), "add_linear (down)": (_down, [hidden, spec.intermediate_size])}
    if spec.learned_positions:
        ops["add_positions"] = _positions, [hidden]
    ops["head"] = _head, [hidden]
    with trial.case("embed"):
        _check_embed(inputs)
    for name, (op, widths) in ops.items():
        with trial.case(name):
            _check_op(inputs, op, widths)
    for name, scenario in batches.items():
        with trial.case(f"attend, {name}"):
            run = _Attend(inputs)
            with run.no_stray_writes():
                scenario(run)


def _attention_out(decoder: Decoder, hidden: Tensor, x: Tensor) -> Tensor:
    return decoder.ops.add_linear(hidden, x, decoder.layers[0].attention_out)


def _mlp_input(decoder: Decoder, hidden: Tensor) -> Tensor:
    return decoder.ops.mlp_input(hidden, decoder.layers[0].mlp_norm, decoder.layers[0].gate_up)


def _down(decoder: Decoder, hidden: Tensor, x: Tensor) -> Tensor:
    return decoder.ops.add_linear(hidden, x, decoder.layers[0].down)


def _experts(decoder: Decoder, residual: Tensor, hidden: Tensor) -> Tensor:
    return decoder.ops.add_experts(residual, hidden, decoder.layers[0])


def _positions(decoder: Decoder, hidden: Tensor) -> Tensor:
    assert decoder.position_embedding
    positions = MAX_POSITIONS - 1 - 7 * torch.arange(len(hidden))
    return decoder.ops.add_positions(hidden, positions.to(hidden.device), decoder.position_embedding)


def _head(decoder: Decoder, hidden: Tensor) -> Tensor:
    return decoder.ops.head(hidden, decoder.final_norm, decoder.head)


class _Inputs:
    """Makes activations, in the dtype that the backend's `embed` gives them, and puts them on the device."""

    def __init__(self, trial: Harness, running: Running) -> None:
        self.trial, self.running, self.executor = trial, running, running.executor
        self.runner = cast(TorchModelRunner, self.executor.runner)
        self.decoder = self.runner.decoder
        self.dtype = self.decoder.ops.embed(self.executor.to_device(np.ones(1, np.int64)), self.decoder.embedding).dtype

    def random(self, count: int, width: int) -> NDArray[np.float32]:
        """Rows of differing scale, so that a norm that is left out or taken from another row shows."""
        scales = self.trial.random.uniform(0.3, 3, (count, 1))
        scales[1:2] = MASSIVE
        spec, values = self.running.setup.spec, self.trial.random.standard_normal((count, width))
        if spec.layer_norm:
            values += self.trial.random.uniform(-1, 1, (count, 1))  # a mean for it to take away
        if spec.experts:
            values[:, : spec.experts.count] = preferences(self.trial.random, count, spec.experts.count)
        return torch.from_numpy(values * scales).to(self.dtype).float().numpy()

    @contextmanager
    def guarded(self, arrays: list[NDArray[np.float32]], first_may_change: bool = False) -> Iterator[list[Tensor]]:
        """Each array between rows of NaN: reading those spoils the result, and writing them is seen afterwards."""
        padded = [np.pad(array, ((GUARD_ROWS, GUARD_ROWS), (0, 0)), constant_values=np.nan) for array in arrays]
        buffers = [self.executor.to_device(array.copy()).to(self.dtype) for array in padded]
        yield [buffer[GUARD_ROWS:-GUARD_ROWS] for buffer in buffers]
        for index, (buffer, before) in enumerate(zip(buffers, padded, strict=True)):
            changed = _changed(before, self.executor.to_host(buffer))
            inside = changed[GUARD_ROWS:-GUARD_ROWS]
            what = f"argument {index}, of shape {list(inside.shape)}"
            expect(changed.sum() == inside.sum(), f"it writes outside {what}.")
            expect(not inside.any() or (first_may_change and index == 0), f"it overwrites {what}.")


def _check_embed(inputs: _Inputs) -> None:
    ours, theirs, executor = inputs.decoder, inputs.running.reference.decoder, inputs.executor
    for count in TOKEN_COUNTS:
        token_ids = inputs.trial.tokens(count, inputs.running.setup)
        token_ids[-1] = inputs.running.setup.spec.vocab_size - 1
        actual = executor.to_host(ours.ops.embed(executor.to_device(token_ids), ours.embedding))
        expected = theirs.ops.embed(torch.from_numpy(token_ids), theirs.embedding).numpy()
        expect_close(actual, expected, inputs.trial.bound, f"the output for {count} tokens")


def _check_op(inputs: _Inputs, op: Op, widths: list[int]) -> None:
    for count in TOKEN_COUNTS:
        arguments = [inputs.random(count, width) for width in widths]
        expected = op(inputs.running.reference.decoder, *map(torch.tensor, arguments)).numpy()
        with inputs.guarded(arguments, first_may_change=op not in (_mlp_input, _head)) as tensors:
            actual = inputs.executor.to_host(op(inputs.decoder, *tensors))
        expect_close(actual, expected, inputs.trial.bound, f"the output for {count} tokens")


class _Attend(Lockstep):
    """Compares the first layer's `attend` in place of the whole model."""

    def __init__(self, inputs: _Inputs) -> None:
        self.inputs = inputs
        super().__init__(inputs.trial, inputs.running)

    def poison(self, block: int) -> None:
        hidden = np.full((self.block_size, self.setup.spec.hidden_size), np.nan, np.float32)
        self._attend(hidden, self.layout((Feed(Sequence([block]), self.block_size),), [0]))

    def compare(self, feeds: tuple[Feed, ...], layout: Layout, inputs: str) -> None:
        hidden = [self.inputs.random(feed.q_len, self.setup.spec.hidden_size) for feed in feeds]
        expected = [self.reference.attend(feed.sequence.context, x) for feed, x in zip(feeds, hidden, strict=True)]
        output = self._attend(np.concatenate(hidden), layout)
        self.expect_rows(output, expected, f"attend {inputs}")

    @contextmanager
    def no_stray_writes(self) -> Iterator[None]:
        """In any layout, a token's key and value are so many numbers, and no more may change."""
        before = self._snapshot()
        yield
        changed = sum(_changed(old, new).sum() for old, new in zip(before, self._snapshot(), strict=True))
        allowed = self.tokens_written * 2 * self.setup.spec.num_kv_heads * self.setup.spec.head_size
        expect(
            changed <= allowed, f"{self.tokens_written} tokens change {changed} numbers in the cache, not {allowed}."
        )

    def _snapshot(self) -> list[NDArray[Any]]:
        arrays = arrays_in(self.executor.cache.kv_cache[0])
        return [np.array(self._on_host(array) if isinstance(array, Tensor) else array) for array in arrays]

    def _on_host(self, cache: Tensor) -> NDArray[Any]:
        return self.executor.to_host(cache.view(torch.uint8) if cache.itemsize == 1 else cache)  # numpy has no FP8

    def _attend(self, hidden: NDArray[np.float32], layout: Layout) -> Tensor:
        decoder = self.inputs.decoder
        batch = self.batch(np.ones(len(hidden), np.int64), layout)
        batch.plan = self.inputs.runner.attention.plan(layout)
        with self.inputs.guarded([hidden]) as (tensor,):
            return decoder.ops.attend(tensor, decoder.layers[0], batch.kv_cache[0], batch)


def _changed(before: NDArray[Any], after: NDArray[Any]) -> NDArray[np.bool_]:
    return (before != after) & ((before == before) | (after == after))  # NaN for NaN is no change
