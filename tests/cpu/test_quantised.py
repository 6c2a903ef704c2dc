"""The kernels for packed weights, against the dense matrices that they stand for."""

import random

import pytest
import torch
from torch.nn import functional

from crosswind.runtime import Fp8Weight, IntWeight, Stacked, TableWeight
from crosswind.weights.packed import dense
from crosswind_cpu.kernels.linear import ADD, GATE, STORE
from crosswind_cpu.linear import Products


def random_bytes(*shape, below=256):
    return torch.randint(below, shape, dtype=torch.uint8)


def integers(bits, outputs, inputs, group, shuffled=False):
    groups = -(-inputs // group)
    scales = (torch.randn(outputs, groups) / 2**bits).half()
    order = torch.randperm(inputs).int() if shuffled else None
    zeros = random_bytes(outputs, groups, below=2**bits)
    return IntWeight(random_bytes(outputs, inputs * bits // 8), bits, group, scales, zeros, order)


def fp8(outputs, inputs, group):
    codes = (torch.randn(outputs, inputs) * torch.tensor([0.01, 100]).repeat(inputs // 2)).clamp(-448, 448)
    scales = torch.rand(outputs, -(-inputs // group)) / 100
    return Fp8Weight(codes.to(torch.float8_e4m3fn).view(torch.uint8), scales, group)


KINDS = {
    "4 bits": lambda *shape: integers(4, *shape),
    "4 bits, act-order": lambda *shape: integers(4, *shape, shuffled=True),
    "8 bits": lambda *shape: integers(8, *shape),
    "fp8": fp8,
    "table": lambda outputs, inputs, _: TableWeight(random_bytes(outputs, inputs // 2), torch.randn(outputs, 16)),
}


def assert_multiplies(products, weight, rows, ending):
    outputs, inputs = weight.shape
    width = outputs // 2 if ending == GATE else outputs
    x, bias, out = torch.randn(rows, inputs) + 0.5, torch.randn(outputs), torch.randn(rows + 2, width)
    expected, product = out.clone(), functional.linear(x.double(), dense(weight, torch.float64), bias.double())
    if ending == GATE:
        product = functional.silu(product[:, :width]) * product[:, width:]
    expected[1:-1] = product + (out[1:-1] if ending == ADD else 0)
    products.multiply(out[1:-1], x, products.pack(weight, bias), ending)
    torch.testing.assert_close(out, expected, rtol=0, atol=3e-6 * expected.abs().max())


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_any_shape_and_group_size_is_right_and_stays_in_bounds(team, kind):
    rng, products = random.Random(0), Products(team)
    torch.manual_seed(0)
    for rows in [*range(1, 15), 47, 49, 101] * 2:
        inputs = rng.choice([64, 192, 2 * rng.randint(1, 150)])
        outputs, ending = rng.choice([1, 16, 17, 33, rng.randint(1, 200)]), rng.choice([STORE, ADD, GATE])
        weight = KINDS[kind](outputs * (1 + (ending == GATE)), inputs, rng.choice([8, 12, 32, 128, inputs]))
        assert_multiplies(products, weight, rows, ending)


@pytest.mark.slow
def test_parts_that_are_packed_in_different_ways_fill_their_own_outputs(team):
    torch.manual_seed(0)
    parts = integers(4, 21, 64, 32, shuffled=True), torch.randn(5, 64), integers(4, 40, 64, 16, shuffled=True)
    for ending in (STORE, ADD):
        assert_multiplies(Products(team), Stacked(parts), 7, ending)


@pytest.mark.slow
def test_a_row_gives_the_same_bits_whatever_rows_are_beside_it(team):
    torch.manual_seed(0)
    products, x = Products(team), torch.randn(60, 320)
    matrix = products.pack(integers(4, 70, 320, 128), None)
    results = [products.multiply(torch.empty(n, 70), x[:n], matrix, STORE)[0] for n in (1, 2, 3, 5, 6, 60)]
    assert all(torch.equal(result, results[0]) for result in results)


def test_weights_stay_packed(team):
    weight = integers(4, 256, 1024, 128)
    (panels,) = Products(team).pack(weight, None)
    assert sum(part.nbytes for part in panels.weights if isinstance(part, torch.Tensor)) == weight.nbytes
