import math

import numpy as np
import pytest
import torch

from crosswind.backend import Batch, Layout
from crosswind.runtime import TorchAttention, TorchDevice, attention


@pytest.mark.parametrize("max_scores", [1, 300, attention.MAX_SCORES])
def test_paged_attention_equals_dense_attention_and_reads_no_unused_slot(make_setup, monkeypatch, max_scores):
    monkeypatch.setattr(attention, "MAX_SCORES", max_scores)
    torch.manual_seed(0)
    paged = TorchAttention(make_setup(block_size=8), TorchDevice("cpu"))
    cache = tuple(torch.full((2, 12, 8, 2, 8), math.nan))
    tables = torch.randperm(12).view(4, 3).int().numpy()
    query, key, value = (torch.randn(4, 24, heads, 8) for heads in (4, 2, 2))
    scores = torch.einsum("bqhd,bkhd->bhqk", query, key.repeat_interleave(2, 2)) / math.sqrt(8)
    weights = (scores + torch.full((24, 24), -math.inf).triu(1)).softmax(-1)
    dense = torch.einsum("bhqk,bkhd->bqhd", weights, value.repeat_interleave(2, 2))

    starts = np.zeros(4, int)
    for q_lens in np.array([[1, 8, 17, 3], [1, 1, 7, 10], [13, 1, 0, 1]]):
        (live,) = q_lens.nonzero()
        layout = Layout.build(starts[live], q_lens[live], q_lens[live], tables[live], 8)
        batch, new = (
            Batch.build(None, layout, None, torch.from_numpy),
            (live[layout.sequence_indices], layout.position_ids),
        )
        paged.write(key[new], value[new], cache, batch)
        torch.testing.assert_close(paged.attend(query[new], cache, batch), dense[new])
        starts += q_lens
