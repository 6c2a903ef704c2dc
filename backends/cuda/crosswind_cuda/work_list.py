"""Plans a step's attention on the host. Split KV, load balance and shared prefixes are all this one mechanism.

A *job* is a tile of query tokens and a range of keys. Jobs are laid end to end and cut into shares, one for each
program; a piece between two cuts is an *item*. A token that appears in several items is computed in parts, which are
merged afterwards. The kernels find everything in one int32 array, so a graph stays valid whatever the batch:

    header    entries; offset of the tables; for decode, then prefill: programs, offset of starts, offset of items
    entries   for each query token: its index in the batch, its position, its first slot for parts, its number of parts
    starts    for each program, its first item; and then the number of items
    items     first entry, entries, offset of the block table, first key, end key, part (-1 if it is the whole)
    tables    the block tables
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from crosswind.backend import DecoderSpec, Ints, Layout
from crosswind.runtime import TorchDevice
from crosswind_cuda.shared_prefixes import SharedPrefixes, find_shared_prefixes
from crosswind_cuda.tiles import AttentionTile

HEADER, ENTRY, ITEM = 8, 4, 6
TOKEN, POSITION, FIRST_SLOT, PARTS = range(ENTRY)
FIRST_ENTRY, ENTRIES, TABLE, START, END, PART = range(ITEM)

WAVES_TO_BALANCE = 3  # with this many jobs for each resident program, the GPU's own scheduler evens the load
TAPER = (0.82, 0.12, 0.06)
"""SMs get unequal parts of the memory bandwidth. So later waves have smaller shares, and fill whichever SM is free."""
MIN_TAPERED_TOKENS, MIN_TAPERED_KEYS = 16, 1536  # with less work, the extra programs cost more than they even out
MIN_SAVED_BYTES = 16 << 20  # of KV a layer: about what could be read in the time that the prefill kernel adds


class WorkList(NamedTuple):
    """The array, on the host or the device, and the kernels' grids. A program that has no items ends at once."""

    words: Any
    decode_programs: int
    prefill_programs: int
    has_parts: bool

    def uploaded(self, device: TorchDevice) -> "WorkList":
        return self._replace(words=device.upload(self.words))


class GraphPlanner(Protocol):
    """How a group of layers plans a step that a graph replays. Words that are all zero must mean no work."""

    def fits(self, layout: Layout) -> bool:
        """False if the step must run outside a graph."""

    def max_words(self, tokens: int, sequences: int) -> int:
        """A bound on the length of what `plan_for_graph` makes for such a step."""

    def plan_for_graph(self, layouts: Sequence[Layout], tokens: int) -> list[WorkList]:
        """One for each group, without its block tables. The caller writes their offset into word 1."""

    def graph_plan(self, words: Any, tokens: int, has_prefill: bool) -> Any:
        """The `Batch.plan` that a graph is recorded with, around the words on the device."""


class _Schedule(NamedTuple):
    starts: Ints
    items: Ints
    pieces: Ints
    """The number of items that each job was cut into."""


_NO_WORK = _Schedule(np.zeros(0, int), np.zeros((0, ITEM), int), np.zeros(0, int))


class AttentionPlanner:
    def __init__(
        self,
        spec: DecoderSpec,
        block_size: int,
        itemsize: int,
        tiles: tuple[AttentionTile, ...],
        num_sms: int,
        taper: bool = True,
    ) -> None:
        self._block_size = block_size
        self._window = spec.window
        self._decode_keys, self._prefill_keys = (tile.keys for tile in tiles)
        self._prefill_tokens = tiles[1].rows // (spec.num_heads // spec.num_kv_heads)
        decode, self._prefill_wave = (max(1, num_sms * tile.programs_per_sm // spec.num_kv_heads) for tile in tiles)
        self._prefill_shares, self._even_shares = _shares(self._prefill_wave, (1,)), _shares(decode, (1,))
        self._tapered_shares = _shares(decode, TAPER if taper else (1,))
        self._prefix_unit = max(block_size, self._decode_keys)
        self._min_saved_tokens = MIN_SAVED_BYTES // (2 * spec.num_kv_heads * spec.head_size * itemsize)

    def decode_programs(self, tokens: int) -> int:
        """The grid that a graph for this many tokens needs."""
        return len(self._tapered_shares if tokens >= MIN_TAPERED_TOKENS else self._even_shares)

    def prefill_programs(self, tokens: int) -> int:
        """The grid that a graph for this many tokens needs."""
        return max(self._prefill_wave, tokens // self._prefill_tokens + 8)

    def max_parts(self, sequences: int) -> int:
        """A cut adds at most two parts to each token of a job, and a shared prefix gives two to each sequence."""
        return 2 * (sequences + len(self._tapered_shares) + self._prefill_wave * self._prefill_tokens)

    def fits(self, layout: Layout) -> bool:
        return True

    def max_words(self, tokens: int, sequences: int) -> int:
        items = 2 * sequences + len(self._tapered_shares) + self._prefill_wave + self.prefill_programs(tokens)
        return HEADER + tokens * ENTRY + (items + 2) * (ITEM + 1)

    def plan(self, layout: Layout, max_prefill_programs: int = 1 << 30) -> WorkList:
        work = self._plan(layout, max_prefill_programs)
        return work._replace(words=np.concatenate([work.words, layout.block_tables], axis=None, dtype=np.int32))

    def plan_for_graph(self, layouts: Sequence[Layout], tokens: int) -> list[WorkList]:
        """The groups differ only in their tables. Unless prefixes may be shared, one plan serves them all."""
        first = self._plan(layouts[0], self.prefill_programs(tokens))
        if len(layouts) == 1 or not first.prefill_programs or self._is_sliding(layouts[0]):
            return [first] * len(layouts)
        return [first, *(self._plan(layout, self.prefill_programs(tokens)) for layout in layouts[1:])]

    def graph_plan(self, words: Any, tokens: int, has_prefill: bool) -> WorkList:
        return WorkList(
            words, self.decode_programs(tokens), self.prefill_programs(tokens) * has_prefill, has_parts=True
        )

    def _is_sliding(self, layout: Layout) -> bool:
        return self._window is not None and layout.input_lengths.max() > self._window

    def _plan(self, layout: Layout, max_prefill_programs: int) -> WorkList:
        """Entries are the decoding tokens, those that share a prefix side by side, and then the prompts' tokens."""
        q_lens = layout.q_lens
        (decoding,) = (q_lens == 1).nonzero()
        sliding = self._is_sliding(layout)
        candidates = decoding[:0] if sliding else decoding
        shared = find_shared_prefixes(layout, candidates, self._block_size, self._prefix_unit, self._min_saved_tokens)
        tokens = decoding = shared.order if shared else decoding
        if has_prompts := len(decoding) < len(q_lens):
            tokens = np.concatenate([q_lens.cumsum()[decoding] - 1, *(q_lens > 1).repeat(q_lens).nonzero()])

        entries = np.zeros((len(tokens), ENTRY), int)
        entries[:, TOKEN], entries[:, POSITION] = tokens, layout.position_ids[tokens]
        parts, decode, prefill = entries[:, PARTS], _NO_WORK, _NO_WORK
        if shared or has_prompts:
            jobs = self._prefill_jobs(layout, len(decoding), shared)
            if sliding:
                self._apply_window(jobs, entries, self._prefill_keys)
            balanced = WAVES_TO_BALANCE * self._prefill_wave <= len(jobs) <= max_prefill_programs
            prefill = (
                _one_job_per_program(jobs)
                if balanced
                else _split_evenly(jobs, self._prefill_shares, self._prefill_keys)
            )
            parts[_ranges(jobs[:, FIRST_ENTRY], jobs[:, ENTRIES])] = prefill.pieces.repeat(jobs[:, ENTRIES])
        if len(decoding):
            jobs = self._decode_jobs(layout, decoding, shared, parts)
            if sliding:
                self._apply_window(jobs, entries, self._decode_keys)
            decode = _split_evenly(jobs, self._decode_shares(jobs), self._decode_keys)
            parts[: len(decoding)] += decode.pieces
        parts[parts == 1] = 0  # a token that is computed whole is written straight to the output
        entries[:, FIRST_SLOT] = parts.cumsum() - parts
        return _pack(entries, decode, prefill)

    def _prefill_jobs(self, layout: Layout, num_decoding: int, shared: SharedPrefixes | None) -> Ints:
        width, (prompts,) = layout.block_tables.shape[1], (layout.q_lens > 1).nonzero()
        jobs = []
        if shared:
            jobs.append(self._tiles(shared.firsts, shared.sizes, shared.order[shared.firsts] * width, shared.lengths))
            jobs[0][:, PART] = 0
        if len(prompts):
            counts = layout.q_lens[prompts]
            firsts = num_decoding + counts.cumsum() - counts
            jobs.append(self._tiles(firsts, counts, prompts * width, layout.input_lengths[prompts], causal=True))
        return np.concatenate(jobs)

    def _decode_jobs(self, layout: Layout, decoding: Ints, shared: SharedPrefixes | None, parts: Ints) -> Ints:
        jobs = np.zeros((len(decoding), ITEM), int)
        jobs[:, FIRST_ENTRY], jobs[:, ENTRIES], jobs[:, PART] = np.arange(len(decoding)), 1, -1
        jobs[:, TABLE], jobs[:, END] = decoding * layout.block_tables.shape[1], layout.input_lengths[decoding]
        if shared:  # a sequence's own keys come after its prefix, and so do their parts
            members = _ranges(shared.firsts, shared.sizes)
            jobs[members, START], jobs[members, PART] = shared.lengths.repeat(shared.sizes), parts[members]
        return jobs

    def _apply_window(self, jobs: Ints, entries: Ints, keys: int) -> None:
        """Start each job at the tile of keys in which its first token's window begins."""
        assert self._window
        jobs[:, START] = np.maximum(entries[jobs[:, FIRST_ENTRY], POSITION] + 1 - self._window, 0) // keys * keys

    def _decode_shares(self, jobs: Ints) -> NDArray[np.float64]:
        if len(jobs) < MIN_TAPERED_TOKENS:
            return self._even_shares
        keys_each = (jobs[:, END] - jobs[:, START]).sum() / len(self._even_shares)
        return self._tapered_shares if keys_each >= MIN_TAPERED_KEYS else self._even_shares

    def _tiles(self, firsts: Ints, counts: Ints, tables: Ints, ends: Ints, causal: bool = False) -> Ints:
        """Jobs for runs of entries that read the same keys, as many tokens to a job as a prefill tile has rows for."""
        tiles = -(-counts // self._prefill_tokens)
        run = np.arange(len(tiles)).repeat(tiles)
        offsets = _ranges(np.zeros_like(tiles), tiles) * self._prefill_tokens
        left = counts[run] - offsets
        jobs = np.zeros((len(run), ITEM), int)
        jobs[:, FIRST_ENTRY], jobs[:, ENTRIES] = firsts[run] + offsets, np.minimum(left, self._prefill_tokens)
        jobs[:, TABLE], jobs[:, END], jobs[:, PART] = tables[run], ends[run], -1
        if causal:
            jobs[:, END] -= left - jobs[:, ENTRIES]
        return jobs


def _shares(programs: int, waves: tuple[float, ...]) -> NDArray[np.float64]:
    """Where each program's share begins, as a fraction of the work. Each wave of programs takes its part evenly."""
    sizes = np.repeat(waves, programs) / programs
    return sizes.cumsum() - sizes


def _split_evenly(jobs: Ints, shares: NDArray[np.float64], keys: int) -> _Schedule:
    """Give each program its share of the key tiles. A job's PART, if not -1, numbers its first piece."""
    tiles = (jobs[:, END] - jobs[:, START] + (keys - 1)) // keys
    ends = tiles.cumsum()
    firsts, total = ends - tiles, int(ends[-1])
    bounds = (shares * total).astype(int) if total > len(shares) else np.arange(total)
    begins = np.zeros(total + 1, bool)
    begins[bounds] = begins[firsts] = begins[total] = True
    (cuts,) = begins.nonzero()
    first_items = cuts.searchsorted(firsts)
    pieces = cuts.searchsorted(ends) - first_items
    job = np.arange(len(jobs)).repeat(pieces)
    items = jobs[job]
    origin = items[:, START] - firsts[job] * keys
    items[:, START], items[:, END] = origin + cuts[:-1] * keys, np.minimum(items[:, END], origin + cuts[1:] * keys)
    first_part = np.where(pieces > 1, np.maximum(jobs[:, PART], 0), jobs[:, PART])
    items[:, PART] = np.arange(len(job)) + (first_part - first_items)[job]
    return _Schedule(np.append(cuts.searchsorted(bounds), len(job)), items, pieces)


def _one_job_per_program(jobs: Ints) -> _Schedule:
    """Longest first, so that the short jobs fill the end."""
    order = (jobs[:, START] - jobs[:, END]).argsort(kind="stable")
    return _Schedule(np.arange(len(jobs) + 1), jobs[order], np.ones(len(jobs), int))


def _ranges(firsts: Ints, counts: Ints) -> Ints:
    """`range(first, first + count)` for each pair, concatenated."""
    ends = counts.cumsum()
    return np.arange(ends[-1]) + (firsts + counts - ends).repeat(counts)


def _pack(entries: Ints, decode: _Schedule, prefill: _Schedule) -> WorkList:
    sections = [entries, decode.starts, decode.items, prefill.starts, prefill.items]
    offsets = list(accumulate((section.size for section in sections), initial=HEADER))
    programs = [max(0, len(schedule.starts) - 1) for schedule in (decode, prefill)]
    header = (len(entries), offsets[5], programs[0], *offsets[1:3], programs[1], *offsets[3:5])
    words = np.concatenate([header, *sections], axis=None, dtype=np.int32)
    return WorkList(words, programs[0], programs[1], has_parts=bool(entries[-1, FIRST_SLOT] or entries[-1, PARTS]))
