import math
import random
from functools import partial

import pytest
import torch
from torch.nn import functional

from crosswind.runtime import Adapters
from crosswind_cpu.kernels import linear, rowwise, vectors
from crosswind_cpu.kernels.compiler import Kernel
from crosswind_cpu.kernels.intrinsics.pointers import load, store
from crosswind_cpu.kernels.target import LANES
from crosswind_cpu.kernels.vectors import exp
from crosswind_cpu.linear import LinearOps

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
GATES = {vectors.GATED_SILU: functional.silu, vectors.GATED_GELU: partial(functional.gelu, approximate="tanh")}


@Kernel
def convert(index, out, x):
    out[index] = x[index]


@Kernel
def exponentials(index, out, x):
    store(out + index * LANES, exp(load(x + index * LANES, LANES)))


def apply(pool, x, weight, bias, epilogue, out):
    linear_ops = LinearOps(pool, weight.dtype)
    return linear_ops.multiply(out, x, linear_ops.pack(weight, bias), epilogue)


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_16_bit_floats_are_read_and_rounded_as_torch_does(pool, dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    halfway = ((every[1:].double() + every[:-1].double()) / 2).float()
    noise = torch.randint(-(2**31), 2**31, (50_000,), generator=torch.manual_seed(0)).int().view(torch.float32)
    for x, to in ((every, torch.float32), (torch.cat([halfway, noise]), dtype)):
        out = torch.empty_like(x, dtype=to)
        pool.launch(convert, len(x), out, x)
        torch.testing.assert_close(out, x.to(to), rtol=0, atol=0, equal_nan=True)


def test_fp8_is_read_and_rounded_as_torch_does_and_saturates(pool):
    every = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn)
    values = every.float()[~every.float().isnan()].sort().values
    halfway, noise = (values[1:] + values[:-1]) / 2, torch.randn(5000) * torch.logspace(-4, 3, 5000)
    x = torch.cat([values, halfway, halfway.nextafter(values[1:]), noise, torch.tensor([-math.inf, 465, math.inf])])
    codes, back = torch.empty_like(x, dtype=torch.float8_e4m3fn), torch.empty_like(x)
    pool.launch(convert, len(x), codes, x)
    pool.launch(convert, len(x), back, codes)
    assert torch.equal(back, x.clamp(-448, 448).to(torch.float8_e4m3fn).float())


def test_exp_is_close_over_its_range_and_keeps_nan(pool):
    x = torch.cat([torch.tensor([-math.inf, -70, math.nan, 0]), torch.linspace(-69, 88, 1000 * LANES - 4)])
    out = torch.empty_like(x)
    pool.launch(exponentials, len(x) // LANES, out, x)
    assert out[[0, 1, 3]].tolist() == [0, 0, 1]
    torch.testing.assert_close(out[2:].double(), x[2:].double().exp(), rtol=3e-7, atol=0, equal_nan=True)


@pytest.mark.parametrize("cap", [0.5, 30.0])
def test_the_soft_cap_is_close_over_its_range_and_keeps_nan(pool, cap):
    x = torch.cat([torch.tensor([-math.inf, math.inf, math.nan, 0, 1e30]), torch.linspace(-20, 20, 997) * cap])
    expected = (x.double() / cap).tanh() * cap
    pool.launch(rowwise.cap_logits, 2, x, 501, torch.tensor([cap]))
    torch.testing.assert_close(x.double(), expected, rtol=0, atol=2.5e-7 * cap, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("epilogue", [linear.STORE, linear.ADD, *GATES])
def test_a_linear_layer_of_any_shape_is_right_and_stays_in_bounds(pool, dtype, epilogue):
    rng = random.Random(0)
    torch.manual_seed(0)
    for rows in [*range(1, 15), 47, 48, 49, 101]:
        inputs = rng.randint(1, rng.choice([40, 600]))
        outputs = rng.choice([1, 15, 16, 17, 31, 32, 33, 64, rng.randint(1, 200)])
        weight = torch.randn(outputs * (2 if epilogue in GATES else 1), inputs).div(inputs**0.5).to(dtype)
        x, bias, before = torch.randn(rows, inputs), torch.randn(len(weight)), torch.randn(rows + 2, outputs)
        expected, product = before.clone(), functional.linear(x.double(), weight.double(), bias.double())
        if epilogue in GATES:
            product = GATES[epilogue](product[:, :outputs]) * product[:, outputs:]
        expected[1:-1] = product + (before[1:-1] if epilogue == linear.ADD else 0)
        apply(pool, x, weight, bias, epilogue, before[1:-1])
        tolerance = 1e-3 if dtype == torch.bfloat16 else 1e-5
        torch.testing.assert_close(before, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("inputs", [1, 2, 256, 1000])
def test_bfloat16_weights_keep_their_precision_at_any_scale_and_beside_outliers(pool, inputs):
    """Rows that are parallel to a weight's are the worst case for the integer sums."""
    torch.manual_seed(0)
    spike, rows = torch.eye(1, inputs), [torch.ones(1, inputs), torch.randn(3, inputs)]
    shapes = torch.cat([*rows, spike, 1000 * spike + rows[1], torch.zeros(1, inputs)])
    weight = torch.cat([shapes * size for size in torch.cat([torch.linspace(1, 2, 40), torch.tensor([-1e-8, 1e6])])])
    weight, x = weight.bfloat16(), torch.cat([shapes * size for size in (1, -3, 1e-9, 1e9)])
    out = apply(pool, x, weight, None, linear.STORE, torch.empty(len(x), len(weight)))
    lengths = x.double().norm(dim=1).outer(weight.double().norm(dim=1))
    assert ((out - x.double() @ weight.double().T).abs() <= 2**-11 * lengths).all()


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_value_that_is_not_finite_spoils_its_own_row_or_output_and_no_other(pool, bad):
    x, weight = torch.ones(7, 300), torch.ones(40, 300).bfloat16()
    expected = torch.ones(7, 40, dtype=torch.bool)
    x[2, 290], expected[2] = bad, False
    assert torch.equal(apply(pool, x, weight, None, linear.STORE, torch.empty(7, 40)).isfinite(), expected)
    weight[33, 5], expected[:, 33] = bad, False
    assert torch.equal(apply(pool, x, weight, None, linear.STORE, torch.empty(7, 40)).isfinite(), expected)


def test_a_row_gives_the_same_bits_whatever_rows_are_beside_it(pool):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(60, 300), torch.randn(70, 300).bfloat16(), torch.randn(70)
    results = [apply(pool, x[:n], weight, bias, linear.STORE, torch.empty(n, 70))[0] for n in (1, 2, 3, 5, 6, 60)]
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.parametrize(("lora_rank", "inputs", "ends"), [(8, 5, (3,)), (32, 70, (300, 310, 600))])
def test_each_token_gets_the_term_of_its_own_adapter(pool, lora_rank, inputs, ends):
    torch.manual_seed(0)
    adapters = Adapters(torch.randn(3, len(ends) * lora_rank, inputs), torch.randn(3, ends[-1], lora_rank), ends)
    slots = torch.tensor([2, -1, 0, 0, 1, -1], dtype=torch.int32)
    x, out = torch.randn(6, inputs), torch.randn(6, ends[-1])
    expected = out + adapters.term(x, slots)
    LinearOps(pool, torch.float32).add_lora(out, x, adapters, slots)
    torch.testing.assert_close(out, expected, rtol=1e-5, atol=1e-4)
