"""Runs a draft head before and after the model's steps. Nothing here waits for the device.

After a step has sampled, the head reads all its tokens, and draws a first draft for each row of logits. That does not
depend on which drafts were accepted, so the device does it while the host reads the result and plans the next step.
That step picks the first draft that follows its last token, draws the others, and verifies them all.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from crosswind.backend import Batch, CacheEngine, Ints, Layout, Sampling, Setup, Step
from crosswind.runtime.device import TorchDevice
from crosswind.runtime.model_runner import TorchModelRunner
from crosswind.sampler.parts import take_arrays


class HeadPass(NamedTuple):
    """One run of the head. At each position it reads the row's next token."""

    token_rows: Ints
    layout: Layout
    sampling: Sampling[Tensor]


class Drawn(NamedTuple):
    """A row for each of a pass's rows of logits, and perhaps padding. The next pass may overwrite them."""

    hidden: Tensor
    token_ids: Tensor


class HeadRunner:
    """The head's cache is written in every step, with or without drafts, so that drafting can start at any time."""

    def __init__(
        self, setup: Setup, device: TorchDevice, runner: TorchModelRunner, cache: CacheEngine, history: Tensor
    ) -> None:
        assert runner.draft_head
        self.model, self.cache, self.history = runner.draft_head, cache, history
        self._device, self._runner = device, runner
        self._block_size, self._stride = setup.block_size, setup.cache_groups[0].stride
        self._first_drafts: Drawn | None = None
        self._first_draft_after: dict[tuple[int, int], int] = {}  # its index, by the row and position of a token
        self._wait_for_drafts: Callable[[], Sequence[Tensor]] | None = None

    def before_forward(self, step: Step, token_rows: Ints, layout: Layout, sampling: Sampling[Tensor]) -> None:
        """Write the step's drafts into the rows."""
        if step.head_draft_counts:
            self._draft(step, layout, sampling)
        self._step = step, token_rows, layout, sampling

    def after_sample(self) -> None:
        step, token_rows, layout, sampling = self._step
        del self._step  # it leads to the user's logits processors, whose tensors sleep must not move
        drafting = np.isin(step.rows, step.head_rows) if step.head_rows else np.zeros(len(step.rows), bool)
        logit_counts = np.where(drafting, step.logit_counts, 0)
        own = self._layout(layout.block_tables, np.array(step.starts), layout.q_lens, logit_counts)
        (indices,) = drafting.repeat(step.logit_counts).nonzero()
        self._first_drafts = self.run(HeadPass(token_rows, own, _for_drafts(sampling, indices, offset=1)), None)
        tokens = zip(sampling.rows[indices].tolist(), sampling.positions[indices].tolist(), strict=True)
        self._first_draft_after = {token: index for index, token in enumerate(tokens)}

    def read_drafts(self) -> list[int]:
        assert self._wait_for_drafts
        return self._wait_for_drafts()[0].tolist()

    def run(self, head_pass: HeadPass, previous: Tensor | None) -> Drawn | None:
        """On the head's `previous` output, or else on the model's hidden states. None if no logits are wanted."""
        (token_rows, layout, sampling), model, upload = head_pass, self.model, self._device.upload
        input_ids = self.history.view(-1)[self._places(token_rows, layout.position_ids + 1)].long()
        batch = Batch.build(input_ids, layout, self.cache.kv_cache, upload)
        batch.plan = model.ops.attention.plan(layout)
        states = model.states_from_target(len(token_rows)) if previous is None else model.states_from_output(previous)
        if not len(sampling.rows):
            model.attend(states, batch)
            return None
        hidden = model.hidden_states(states, batch)
        return Drawn(hidden, self._runner.sample(model.logits(hidden), sampling).token_ids)

    def _draft(self, step: Step, layout: Layout, sampling: Sampling[Tensor]) -> None:
        """The head's cache has room for these passes, since the step itself computes the same positions."""
        history, drawn, all_counts = self.history.view(-1), self._first_drafts, np.array(step.head_draft_counts)
        (sequences,) = all_counts.nonzero()
        counts, rows = all_counts[sequences], np.array(step.rows)[sequences]
        last_tokens = layout.input_lengths[sequences] - counts - 1
        first_logits = np.cumsum(step.logit_counts)[sequences] - counts - 1
        sources = np.array([self._first_draft_after[each] for each in zip(rows, last_tokens, strict=True)])
        active = np.arange(len(sequences))
        for depth in range(1, counts.max() + 1):
            assert drawn
            positions = last_tokens[active] + depth
            history[self._places(rows[active], positions)] = drawn.token_ids[self._index(sources)].int()
            if (continues := counts[active] > depth).any():
                previous = drawn.hidden[self._index(sources[continues])]
                active, starts = active[continues], positions[continues] - 1
                ones = np.ones_like(active)
                own = self._layout(layout.block_tables[sequences[active]], starts, ones, ones)
                following = _for_drafts(sampling, first_logits[active] + depth, offset=0)
                drawn, sources = self.run(HeadPass(rows[active], own, following), previous), np.arange(len(active))
        within = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
        places = self._places(rows.repeat(counts), last_tokens.repeat(counts) + 1 + within)
        self._wait_for_drafts = self._device.download([history[places]])

    def _layout(self, block_tables: Ints, starts: Ints, q_lens: Ints, logit_counts: Ints) -> Layout:
        width = -(-(starts + q_lens).max() // self._block_size)
        return Layout.build(starts, q_lens, logit_counts, block_tables[:, :width] // self._stride, self._block_size)

    def _places(self, rows: Ints, positions: Ints) -> Tensor | slice:
        return self._index(rows * self.history.shape[1] + positions)

    def _index(self, indices: Ints) -> Tensor | slice:
        """One request's indices are consecutive, and a slice needs neither an upload nor a gather."""
        if len(indices) and (np.diff(indices) == 1).all():
            return slice(int(indices[0]), int(indices[-1]) + 1)
        return self._device.upload(indices)


def _for_drafts(sampling: Sampling[Tensor], indices: Ints, offset: int) -> Sampling[Tensor]:
    """These rows, `offset` positions later. A draft has the model's noise and filters, but no penalties or masks."""
    arrays = take_arrays(sampling, indices)
    arrays["positions"] += offset
    arrays["num_top"][:] = -1
    return Sampling(history=sampling.history, **arrays)
