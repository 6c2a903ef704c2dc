"""The layouts in memory, and the regrouping that cuts them for ranks."""

import random
from types import SimpleNamespace

import pytest
import torch

from crosswind.weights.formats.common import Grouping
from crosswind.weights.packed import Fp8Weight, Stacked, decode_fp8, dense, encode_fp8, stack
from crosswind.weights.repacking import int_weight


def regrouped(bits, group_size, inputs, columns, scattered, seed=0):
    """A random matrix's columns as the loader would pack them, and by the definition."""
    generator, grouping = torch.Generator().manual_seed(seed), Grouping(bits, group_size)
    values, zeros = (
        torch.randint(2**bits, (3, width), generator=generator, dtype=torch.uint8)
        for width in (inputs, grouping.count(inputs))
    )
    scales = torch.randn(zeros.shape, generator=generator)
    groups = (torch.randperm(inputs, generator=generator) if scattered else torch.arange(inputs)) // grouping.size(
        inputs
    )
    stored = SimpleNamespace(inputs=inputs, columns=columns, tensor=lambda *_: groups)
    weight = int_weight(stored, grouping, values[:, columns], scales, zeros, "g_idx")
    return weight, ((values.float() - zeros[:, groups]) * scales[:, groups])[:, columns]


def test_any_range_of_columns_keeps_its_values():
    rng = random.Random(0)
    for seed in range(200):
        inputs = rng.randrange(1, 600)
        columns = slice(*sorted(rng.sample(range(inputs + 1), 2)))
        group_size = rng.choice([-1, 7, 16, 32, 96, 128])
        weight, expected = regrouped(rng.choice([4, 8]), group_size, inputs, columns, rng.random() < 0.5, seed)
        assert torch.equal(weight.dequantise(torch.float32), expected)
        assert weight.scales.shape[1] == -(-(weight.shape[1] + weight.padding) // weight.group_size)


@pytest.mark.parametrize(("ranks", "group_size"), [(1, 128), (2, 64), (4, 32)])
def test_a_rank_that_starts_within_a_group_gets_smaller_groups_and_no_order(ranks, group_size):
    weight, _ = regrouped(4, 128, 13696, slice(13696 - 13696 // ranks, 13696), scattered=False)  # ChatGLM3's MLP
    assert (weight.group_size, weight.input_order) == (group_size, None)


def test_act_order_over_two_ranks_pads_by_less_than_a_third():
    weight, _ = regrouped(4, 128, 4096, slice(2048, 4096), scattered=True)
    assert 0 < weight.padding < 2048 / 3


def test_fp8_bits_mean_what_they_do_in_torch():
    codes = torch.tensor([code for code in range(256) if code & 127 != 127], dtype=torch.uint8)  # all but NaN
    values = codes.view(torch.float8_e4m3fn).float()
    assert torch.equal(decode_fp8(codes), values)
    ties = (values[:126] + values[1:127]) / 2
    tried = torch.cat([values, ties, -ties, ties * 1.0001, ties * 0.9999, torch.tensor([1e-9, 500, -1e9])])
    assert torch.equal(decode_fp8(encode_fp8(tried)), tried.clamp(-448, 448).to(torch.float8_e4m3fn).float())


@pytest.mark.parametrize(
    "index", [slice(None), slice(3, 6), slice(5, 10), slice(1, 12, 3), torch.tensor([11, 0, 1, 7])]
)
def test_unlike_parts_stack_and_give_their_rows(index):
    alike, _ = regrouped(4, 32, 80, slice(0, 80), scattered=True)
    fp8 = Fp8Weight(torch.arange(240, dtype=torch.uint8).view(3, 80) // 2, torch.rand(3, 2), 64)
    parts = [alike, alike, torch.randn(3, 80), fp8]
    stacked = stack(parts)
    assert isinstance(stacked, Stacked) and stacked.ends == [6, 9, 12]
    expected = torch.cat([dense(part, torch.float32) for part in parts])
    assert torch.equal(dense(stacked.rows(index), torch.float32), expected[index])
