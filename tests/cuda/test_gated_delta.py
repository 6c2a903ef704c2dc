import math

import numpy as np
import pytest
import torch

from crosswind.backend import Batch, GatedDeltaSpec
from crosswind.models.blocks.gated_delta import GatedDeltaBlock
from crosswind.runtime import TorchDevice
from crosswind_cuda.delta_segments import BEFORE, CHUNK, COUNT, FIRST, HEADER, KEPT, SEGMENT, DeltaPlanner
from crosswind_cuda.gated_delta import GatedDeltaAttention
from tests.support.cuda import DEVICE, DTYPES, assert_near, make_layout
from tests.support.cuda_mixers import make_decoders

ODD, REAL = GatedDeltaSpec(1, 2, 32, 48, 4), GatedDeltaSpec(16, 32, 128, 128, 4)
BATCHES = {  # each sequence's cached tokens, new tokens, and drafts among those
    "decodes": [(9, 1, 0), (0, 1, 0), (1, 1, 0)],
    "drafts": [(9, 4, 3), (0, 3, 1), (5, 2, 0)],
    "prompts": [(0, 64, 0), (2, 75, 0)],
    "mixed": [(7, 1, 0), (3, 9, 0), (0, 68, 2), (40, 2, 1)],
}


def state_layout(sequences):
    """Each sequence has a slot, and as many slots are unused. Slot 0, which a zeroed plan names, is one of them."""
    layout, _ = make_layout([sequence[:2] for sequence in sequences], 1 << 20)
    layout.block_tables = 2 * layout.block_tables + 1
    layout.draft_counts = np.array([drafts for *_, drafts in sequences])
    return layout


def check(sequences, dtype, spec=ODD, padding=None, alike=False):
    """With `padding`, the step has that many more tokens, and a graph's grid. `alike` makes all tokens nearly equal."""
    (ours, reference), layout = make_decoders(GatedDeltaAttention, spec, dtype), state_layout(sequences)
    tokens, shapes = len(layout.slots), GatedDeltaBlock(spec).cache_shapes
    batch = Batch.build(None, layout, None, TorchDevice(DEVICE).upload)
    batch.plan = ours.ops.attention.plan(layout)
    hidden = torch.randn(tokens + (padding or 0), ours.ops.spec.hidden_size, device=DEVICE)
    hidden = (hidden[0] + hidden / 50 if alike else hidden).to(getattr(torch, dtype))
    if padding is not None:
        hidden[tokens:] = torch.nan
        batch.plan = ours.ops.attention.planner.graph_plan(batch.plan.words, len(hidden), True)
    slots = torch.randn(2 * len(sequences), sum(map(math.prod, shapes)), device=DEVICE) / 2
    slots[layout.block_tables[layout.input_lengths == layout.q_lens, 0]] = torch.nan

    def run(decoder, hidden):
        parts = slots.clone().split(list(map(math.prod, shapes)), dim=1)
        cache = [part.unflatten(1, shape) for part, shape in zip(parts, shapes, strict=True)]
        return decoder.ops.gated_delta(hidden, decoder.layers[0], cache, batch)[:tokens], *cache

    actual, expected = run(ours, hidden), run(reference, hidden[:tokens].float())
    for result, wanted in zip(actual, expected, strict=True):
        assert_near(result, wanted, dtype)
    assert all(torch.equal(part[::2], wanted[::2]) for part, wanted in zip(actual[1:], expected[1:], strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", BATCHES)
def test_outputs_and_states_match_the_reference(name, dtype):
    check(BATCHES[name], dtype)


@pytest.mark.slow
def test_a_graph_s_grid_serves_more_segments_than_it_has_programs_and_ignores_padding():
    check([(3, 9, 0), (0, 10, 1), (5, 1, 0), (0, 11, 0)], "float16", GatedDeltaSpec(1, 1, 24, 80, 3), padding=1)


def test_segments_cover_each_token_once_and_fit_a_graph_s_buffer():
    rng, planner = np.random.default_rng(0), DeltaPlanner(ODD, chunked=True)
    for _ in range(100):
        counts = rng.choice([1, 3, 9, 12, 64, 65, 200], rng.integers(1, 13))
        layout = state_layout([(rng.integers(3), count, rng.integers(min(count, 5))) for count in counts])
        words = planner.plan(layout).words
        assert len(words) <= planner.max_words(counts.sum(), 12)
        segments = words[HEADER:].reshape(-1, SEGMENT)
        assert segments[:, COUNT].max() <= CHUNK
        segments = segments[segments[:, FIRST].argsort()]
        assert [*segments[:, FIRST], counts.sum()] == [0, *segments[:, COUNT].cumsum()]
        assert segments[segments[:, BEFORE] == 0, KEPT].tolist() == (counts - layout.draft_counts).tolist()
        assert not segments[segments[:, BEFORE] > 0, KEPT].any()


@pytest.mark.gpu
def test_batches_of_real_size():
    check([(100, 1, 0)] * 300 + [(0, 700, 0), (9, 5, 4), *[(50, 30, 3)] * 20], "bfloat16", REAL, padding=20)
    check([(0, 4096, 0), (2000, 3000, 0)], "bfloat16", REAL)
    check([(0, 1000, 0)], "bfloat16", REAL, alike=True)
