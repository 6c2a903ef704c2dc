"""The kernels for packed weights, against the dense matrices that they stand for."""

import random

import pytest
import torch

from crosswind.runtime import Stacked
from crosswind_cpu.kernels.linear import ADD, STORE
from crosswind_cpu.kernels.vectors import GATED_SILU
from crosswind_cpu.linear import LinearOps
from tests.support.packed_products import KINDS, assert_multiplies, integers


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        *((kind, torch.float32) for kind in KINDS),
        *((kind, torch.float16) for kind in KINDS if "bits" in kind or "fp4" in kind),
    ],
)
def test_any_shape_and_group_size_is_right_and_stays_in_bounds(pool, kind, dtype):
    rng, linear_ops = random.Random(0), LinearOps(pool, dtype)
    torch.manual_seed(0)
    for rows in [*range(1, 15), 47, 49, 101] * 2:
        inputs = rng.choice([64, 192, 2 * rng.randint(1, 350)])
        outputs, epilogue = rng.choice([1, 16, 17, 33, rng.randint(1, 200)]), rng.choice([STORE, ADD, GATED_SILU])
        weight = KINDS[kind](outputs * (1 + (epilogue == GATED_SILU)), inputs, rng.choice([8, 12, 32, 128, inputs]))
        assert_multiplies(linear_ops, weight, rows, epilogue)


@pytest.mark.slow
def test_parts_that_are_packed_in_different_ways_fill_their_own_outputs(pool):
    torch.manual_seed(0)
    parts = integers(4, 21, 64, 32, shuffled=True), torch.randn(5, 64), integers(4, 40, 64, 16, shuffled=True)
    for epilogue in (STORE, ADD):
        assert_multiplies(LinearOps(pool, torch.float32), Stacked(parts), 7, epilogue)


@pytest.mark.slow
def test_a_row_gives_the_same_bits_whatever_rows_are_beside_it(pool):
    torch.manual_seed(0)
    linear_ops, x = LinearOps(pool, torch.float16), torch.randn(60, 320)
    matrix = linear_ops.pack(integers(4, 70, 320, 128), None)
    results = [linear_ops.multiply(torch.empty(n, 70), x[:n], matrix, STORE)[0] for n in (1, 2, 3, 5, 6, 60)]
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.parametrize("kind", ["4 bits", "fp8", "mxfp4", "nvfp4"])
def test_weights_stay_packed(pool, kind):
    weight = KINDS[kind](256, 1024, 128)
    (matrix,) = LinearOps(pool, torch.float16).pack(weight, None)
    tensors = [part for part in matrix.arguments if isinstance(part, torch.Tensor) and part is not matrix.bias]
    assert sum(part.nbytes for part in tensors) == weight.nbytes
