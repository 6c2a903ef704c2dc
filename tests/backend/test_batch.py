import numpy as np
import pytest

from crosswind.backend import Batch, Layout, Sampled

TABLES = np.array([[7, 2, 0], [5, 0, 0], [1, 9, 4]], np.int32)


def layout(starts, q_lens, logit_counts):
    return Layout.build(np.array(starts), np.array(q_lens), np.array(logit_counts), TABLES, block_size=4)


def test_a_layout_places_a_chunk_a_prompt_and_a_decoding_token():
    built = layout(starts=[3, 0, 8], q_lens=[3, 2, 1], logit_counts=[0, 2, 1])
    assert built.input_lengths.tolist() == [6, 2, 9]
    assert built.sequence_indices.tolist() == [0, 0, 0, 1, 1, 2]
    assert built.position_ids.tolist() == [3, 4, 5, 0, 1, 8]
    assert built.slots.tolist() == [31, 8, 9, 20, 21, 16]
    assert built.lm_head_indices.tolist() == [3, 4, 5]


@pytest.mark.parametrize(
    ("starts", "q_lens", "logit_counts", "is_prefill", "lm_head_indices"),
    [
        ([3, 1, 8], [1, 1, 1], [1, 1, 1], False, None),
        ([3, 0, 8], [1, 1, 1], [1, 1, 1], True, None),
        ([3, 1, 7], [1, 1, 2], [1, 1, 1], True, [0, 1, 3]),
        ([3, 1, 8], [1, 1, 1], [0, 0, 0], False, []),
    ],
)
def test_a_batch_has_mindies_fields(starts, q_lens, logit_counts, is_prefill, lm_head_indices):
    batch = Batch.build(np.zeros(sum(q_lens)), layout(starts, q_lens, logit_counts), None, np.copy)
    assert (batch.is_prefill, batch.max_seq_len, batch.q_lens) == (is_prefill, 9, q_lens)
    assert (None if batch.lm_head_indices is None else batch.lm_head_indices.tolist()) == lm_head_indices
    assert batch.position_ids.dtype == batch.slots.dtype == np.int64
    assert batch.block_tables.dtype == batch.input_lengths.dtype == np.int32


def test_each_request_is_told_as_many_top_tokens_as_it_asked_for():
    taken = np.array([4, 5, 6]), np.array([-1.0, -2.0, -3.0])
    report = np.array([1, 2, 3]), np.array([[4, 0], [1, 5], [2, 3]]), np.array([[-1.0, -2.0]] * 3)
    assert Sampled(*taken).result(np.array([-1] * 3)) == ([4, 5, 6], [-1, -2, -3], {}, None)
    assert Sampled(*taken, *report).result(np.array([1, -1, 0])).top == {0: (1, [4], [-1]), 2: (3, [], [])}
