import copy

import numpy as np
import pytest

from crosswind.backend import Admission, RowTable, Step, group_bias
from crosswind.backend.rows import BANNED_BIAS
from crosswind.sampling_params import SamplingParams
from tests.support.reference import decide, write_config


@pytest.fixture
def table(tmp_path):
    return RowTable(decide(write_config(tmp_path), load_format="dummy", block_size=8, max_num_seqs=4).setup)


def admit(table, row=0, logits=1, seed=0, stop_token_ids=(), **params):
    """Compute a prompt of three tokens."""
    admission = Admission(row, [1, 2, 3], 3, SamplingParams(**params), seed, stop_token_ids)
    return table.apply(Step([row], [0], [3], [logits], [admission], [(row, 0, [10 + row])]), None)[2]


def decode(table, start, row=0):
    return table.apply(Step([row], [start], [1], [1]), None)[2]


def test_rows_keep_their_blocks_and_parameters_in_any_order(table):
    admit(table, 0, temperature=0.5, top_k=4, top_p=0.25, min_p=0.125, seed=2**63 - 1)
    admit(table, 3, repetition_penalty=2, presence_penalty=1, frequency_penalty=-1, seed=5)
    token_rows, layout, sampling = table.apply(Step([3, 0], [7, 3], [2, 1], [1, 1], new_blocks=[(3, 1, [6])]), None)
    assert token_rows.tolist() == [3, 3, 0]
    assert layout.slots.tolist() == [13 * 8 + 7, 6 * 8, 10 * 8 + 3]
    assert layout.block_tables.shape == (2, 2)
    expected = {
        "rows": [3, 0],
        "positions": [9, 4],
        "prompt_lengths": [3, 3],
        "seeds": [5, 2**63 - 1],
        "temperature": [1, 0.5],
        "top_k": [0, 4],
        "top_p": [1, 0.25],
        "min_p": [0, 0.125],
        "repetition_penalty": [2, 1],
        "presence_penalty": [1, 0],
        "frequency_penalty": [-1, 0],
    }
    assert {name: getattr(sampling, name).tolist() for name in expected} == expected


@pytest.mark.parametrize(
    "params", [{"top_k": -1}, {"top_k": 100}, {"top_k": 10**12}, {"temperature": 0, "top_k": 3, "top_p": 0.5}], ids=str
)
def test_a_filter_that_does_nothing_is_turned_off(table, params):
    sampling = admit(table, **params)
    assert (sampling.top_k[0], sampling.top_p[0]) == (0, 1)


@pytest.mark.parametrize(
    "params",
    [
        {"repetition_penalty": 1.1},
        {"presence_penalty": 0.1},
        {"frequency_penalty": 0.1},
        {"logprobs": 0},
        {"prompt_logprobs": 0},
        {"logit_bias": {1: 1.0}},
        {"min_tokens": 1},
    ],
    ids=str,
)
def test_a_batch_is_plain_unless_one_of_its_own_rows_asks_for_more(table, params):
    assert not admit(table, 0, **params).plain
    assert admit(table, 1, top_k=3, top_p=0.5).plain
    assert admit(table, 0).plain


def test_the_prompt_and_the_output_each_have_their_own_report_and_only_the_output_is_biased(table):
    sampling = admit(table, logits=3, prompt_logprobs=2, logit_bias={9: 1.0})
    assert sampling.num_top.tolist() == [2, 2, -1]
    assert sampling.bias == [(2, 9, 1.0)]


def test_min_tokens_overrides_a_bias_until_it_is_reached(table):
    first = admit(table, stop_token_ids=(7, 8), min_tokens=2, logit_bias={7: 5.0})
    assert first.bias == decode(table, 3).bias == [(0, 7, BANNED_BIAS), (0, 8, BANNED_BIAS)]
    assert decode(table, 4).bias == [(0, 7, 5.0)]


def test_choices_share_one_converted_bias_even_when_each_is_sent_its_own_copy(table):
    bias = dict.fromkeys(range(90), 0.5)
    for row in range(3):
        admit(table, row, logit_bias=bias)
    admit(table, 3, logit_bias={1: 2.0})
    steps = [table.apply(Step([0, 3, 1, 2], [start] * 4, [1] * 4, [1] * 4), None)[2] for start in (3, 4)]
    assert len(steps[0].bias) == 3 * 90 + 1
    (shared, own), (again, _) = (group_bias(sampling.bias) for sampling in steps)
    assert (shared.indices, own.indices) == ([0, 2, 3], [1])
    assert shared.token_ids is again.token_ids and shared.token_ids.tolist() == list(bias)


def test_a_backend_may_still_read_and_change_the_bias_as_a_list(table):
    admit(table, 0, logit_bias={4: 0.1, 5: -1.0})
    admit(table, 1, logit_bias={6: 2.0})
    bias = table.apply(Step([1, 0], [3, 3], [1, 1], [1, 1]), None)[2].bias
    entries = [(0, 6, 2.0), (1, 4, 0.1), (1, 5, -1.0)]
    assert copy.copy(bias) == list(bias) == entries and bias[1:] == entries[1:]
    assert np.array(bias).shape == (3, 3) and list(zip(*bias, strict=True))[1] == (6, 4, 5)
    bias.append((0, 7, 3.0))
    assert [(group.indices, group.token_ids.tolist()) for group in group_bias(bias)] == [([0], [6, 7]), ([1], [4, 5])]


def test_a_chunk_may_want_no_logits(table):
    assert not len(admit(table, logits=0).rows)
