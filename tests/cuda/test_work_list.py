"""The planner's promises, checked on the array that the kernels read."""

from collections import defaultdict
from itertools import pairwise

import numpy as np
import pytest

from crosswind_cuda import work_list
from crosswind_cuda.tiles import attention_tiles
from crosswind_cuda.work_list import ENTRY, HEADER, ITEM, AttentionPlanner
from tests.support.cuda import make_layout, make_setup


def plan(sequences, block_size=64, num_sms=132, as_graph=False, **shape):
    spec = make_setup(**shape).spec
    planner = AttentionPlanner(spec, block_size, 2, attention_tiles(spec, block_size, 2, 2), num_sms)
    layout, _ = make_layout(sequences, block_size)
    limit = [planner.prefill_programs(len(layout.slots))] if as_graph else []
    return planner, layout, planner.plan(layout, *limit)


def programs(words, prefill):
    """For each program, its items."""
    count, starts, items = words[2 + 3 * prefill : 5 + 3 * prefill]
    bounds = words[starts : starts + count + 1]
    return [words[items + a * ITEM : items + b * ITEM].reshape(-1, ITEM) for a, b in pairwise(bounds)]


def random_batch(rng, block_size):
    prefixes = [
        [],
        [("a", 300 // block_size + 1)],
        [("a", 300 // block_size + 1), ("b", 9)],
        [("c", 640 // block_size)],
    ]
    sequences = []
    for _ in range(rng.choice([1, 3, 40, 150])):
        shared = prefixes[rng.integers(4)]
        cached = sum(blocks for _, blocks in shared) * block_size + rng.choice([0, rng.integers(900)])
        sequences.append((cached, 1 if rng.random() < 0.9 else rng.integers(2, 200), *shared))
    return sequences


@pytest.mark.parametrize("seed", range(40))
def test_each_token_sees_each_of_its_keys_once(seed, monkeypatch):
    monkeypatch.setattr(work_list, "MIN_SAVED_BYTES", 1)
    rng = np.random.default_rng(seed)
    block_size, as_graph = int(rng.choice([16, 64, 128])), seed % 2
    sequences = random_batch(rng, block_size)
    planner, layout, work = plan(sequences, block_size, int(rng.choice([4, 132])), as_graph)
    words, tokens = work.words, len(layout.slots)
    entries = words[HEADER : HEADER + words[0] * ENTRY].reshape(-1, ENTRY)

    seen = defaultdict(list)
    for first, count, table, start, end, part in np.concatenate(programs(words, 0) + programs(words, 1)):
        blocks = slice(start // block_size, -(-end // block_size))
        for token, position, _, _ in entries[first : first + count]:
            own_table = layout.block_tables[layout.sequence_indices[token]]
            assert position == layout.position_ids[token]
            assert (words[words[1] + table :][blocks] == own_table[blocks]).all()
            seen[token].append((start, end, part))
    assert sorted(entries[:, 0]) == list(range(tokens))
    next_slot = 0
    for token, position, first_slot, parts in entries:
        starts, ends, numbers = zip(*sorted(seen[token]), strict=True)
        assert starts == (0, *ends[:-1])
        assert position < ends[-1] <= layout.input_lengths[layout.sequence_indices[token]]
        assert list(numbers) == (list(range(parts)) or [-1])
        assert first_slot == next_slot
        next_slot += parts
    assert work.has_parts == (next_slot > 0)
    assert next_slot <= planner.max_parts(len(sequences))
    assert work.decode_programs <= planner.decode_programs(tokens)
    if as_graph:
        assert work.prefill_programs <= planner.prefill_programs(tokens)
        assert len(words) - layout.block_tables.size <= planner.max_words(tokens, len(sequences))


def test_one_long_sequence_among_short_ones_is_spread_evenly():
    _, _, work = plan([(30_000, 1)] + [(100, 1)] * 9)
    loads = [(items[:, 4] - items[:, 3]).sum() for items in programs(work.words, 0)]
    assert len(loads) > 100
    assert max(loads) <= np.mean(loads) + 64  # within one tile of keys


def test_a_prefix_of_all_does_not_hide_the_longer_ones_of_groups():
    sequences = [(3100, 1, ("system", 5), (f"text {index % 4}", 43)) for index in range(64)]
    _, _, work = plan(sequences)
    assert np.concatenate(programs(work.words, 0))[:, 3].min() == 48 * 64


def test_groups_share_a_plan_unless_one_of_them_shares_prefixes(monkeypatch):
    monkeypatch.setattr(work_list, "MIN_SAVED_BYTES", 1)
    planner, sharing, _ = plan([(400, 1, ("system", 5))] * 4)
    _, separate, expected = plan([(400, 1)] * 4)
    for layouts in ([separate, sharing], [sharing, separate]):
        for layout, work in zip(layouts, planner.plan_for_graph(layouts, 4), strict=True):
            if layout is separate:
                assert work.words.tolist() == expected.words[: len(work.words)].tolist()
            assert bool(work.prefill_programs) == (layout is sharing is layouts[0])
