"""The reference ops on packed weights, against the same ops on the dense matrices."""

from dataclasses import replace

import pytest
import torch

from crosswind.models import ops as ops_module
from crosswind.runtime import Layer, Linear, Norm, Ops
from crosswind.weights.packed import Fp8Weight, IntWeight, Stacked, TableWeight
from tests.support.reference import decide, write_config


@pytest.fixture
def ops(tmp_path):
    torch.manual_seed(0)
    write_config(tmp_path, model_type="mixtral", num_local_experts=3, num_experts_per_tok=2)
    return Ops(decide(tmp_path, load_format="dummy").setup, torch.device("cpu"), None)


def of_every_kind(outputs, inputs):
    def codes(columns, limit=256):
        return torch.randint(limit, (rows, columns), dtype=torch.uint8)

    rows, groups = outputs // 4, inputs // 16
    order, scales = torch.randperm(inputs).int(), torch.rand(rows, groups) / 20
    parts = (
        IntWeight(codes(inputs // 2), 4, 16, scales, codes(groups, 16), order),
        TableWeight(codes(inputs // 2), torch.randn(rows, 16) / 4),
        Fp8Weight(codes(inputs, 0x50), scales, 16),
        torch.randn(rows, inputs) / 4,
    )
    return Stacked(parts)


@pytest.mark.parametrize("tokens", [0, 5])
def test_a_packed_weight_is_multiplied_a_few_rows_at_a_time(ops, monkeypatch, tokens):
    weight, bias, x = of_every_kind(40, 32), torch.randn(40), torch.randn(tokens, 32)
    expected, sizes, dense = x @ weight.dequantise(torch.float32).T + bias, [], ops_module.dense
    monkeypatch.setattr(ops_module, "MAX_UNPACKED", 7 * 32)
    monkeypatch.setattr(ops_module, "dense", lambda rows, dtype: sizes.append(rows.shape[0]) or dense(rows, dtype))
    torch.testing.assert_close(ops.product(x, weight, bias), expected)
    assert max(sizes) == 7


@pytest.mark.parametrize("tokens", [0, 1, 9])
def test_packed_experts_add_to_the_residual_what_dense_ones_do(ops, tokens):
    gate_up, down = of_every_kind(3 * 2 * 48, 32), of_every_kind(3 * 32, 48)
    norm, router = Norm(torch.rand(32)), Linear(torch.randn(3, 32), None)
    packed = Layer(None, None, None, norm, Linear(gate_up, None), Linear(down, None), router=router)
    gate_up, down = (Linear(weight.dequantise(torch.float32), None) for weight in (gate_up, down))
    hidden = torch.randn(tokens, 32)
    expected = hidden + ops.add_experts(torch.zeros_like(hidden), hidden, replace(packed, gate_up=gate_up, down=down))
    torch.testing.assert_close(ops.add_experts(hidden, hidden, packed), expected)
