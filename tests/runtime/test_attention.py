import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from crosswind.backend import Batch, Layout
from crosswind.runtime import TorchAttention, TorchDevice, attention
from crosswind.weights.packed import decode_fp8, encode_fp8


@pytest.mark.parametrize("max_scores", [1, 300, attention.MAX_SCORES])
@pytest.mark.parametrize(("window", "kv_cache_dtype"), [(None, "auto"), (1, "auto"), (8, "auto"), (5, "fp8")])
def test_paged_attention_equals_dense_attention_and_reads_no_unused_slot(
    make_setup, monkeypatch, max_scores, window, kv_cache_dtype
):
    monkeypatch.setattr(attention, "MAX_SCORES", max_scores)
    torch.manual_seed(0)
    setup = make_setup(block_size=8, kv_cache_dtype=kv_cache_dtype)
    paged = TorchAttention(replace(setup, whole=replace(setup.whole, window=window)), TorchDevice("cpu"))
    stored = torch.float8_e4m3fn if kv_cache_dtype == "fp8" else torch.float32
    cache = torch.full((2, 12, 8, 2, 8), math.nan).to(stored)
    cache = tuple(cache.view(torch.uint8) if kv_cache_dtype == "fp8" else cache)
    tables = torch.randperm(12).view(4, 3).int().numpy()
    query, key, value = (torch.randn(4, 24, heads, 8) for heads in (4, 2, 2))
    keys, values = (heads.to(stored).float().repeat_interleave(2, 2) for heads in (key, value))
    scores = torch.einsum("bqhd,bkhd->bhqk", query, keys) / math.sqrt(8)
    hidden = torch.full((24, 24), -math.inf)
    weights = (scores + hidden.triu(1) + hidden.tril(-(window or 24))).softmax(-1)
    dense = torch.einsum("bhqk,bkhd->bqhd", weights, values)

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


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_value_rounds_to_fp8_as_in_torch_and_saturates(dtype):
    values = torch.arange(-(1 << 15), 1 << 15).short().view(dtype)
    values = values[~values.isnan()].float()
    values = torch.cat([values, values.nextafter(values * 2), values.nextafter(values / 2)])
    assert torch.equal(decode_fp8(encode_fp8(values)), values.clamp(-448, 448).to(torch.float8_e4m3fn).float())
