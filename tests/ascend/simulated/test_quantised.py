"""Quantised weights on the NPU's fused products, against ModelSlim's own layers and the reference."""

import json

import pytest
import torch
import torch_npu
from safetensors.torch import load_file

from crosswind import LLM, SamplingParams
from crosswind.conformance.features.packing import FORMATS
from crosswind.entrypoints.cli import main
from crosswind.runtime import IntWeight, pack_codes
from crosswind_ascend.quantised import FusedMatrix, Packer, layout
from crosswind_ascend.self_check import random
from tests.ascend.launches import assert_steps_are_fast
from tests.ascend.simulator import device, graphs
from tests.ascend.simulator.trace import recording
from tests.support.quantised import FOLDER, MODELSLIM, MODELSLIM_NAMES, PROMPT, write_original

NPU = torch.device("npu")
INT8, WEIGHT_ONLY = "npu_quant_matmul", "npu_weight_quant_batchmatmul"


def start(folder, dtype="float16", enforce_eager=True, **options):
    sizes = {"max_model_len": 128, "max_num_batched_tokens": 100, "num_gpu_blocks_override": 4, "max_logprobs": 32}
    options |= {"dtype": dtype, "enforce_eager": enforce_eager}
    return LLM(folder, device="npu", skip_tokenizer_init=True, **sizes | options)


def logprobs(name, dtype="float16"):
    """Of every token at each position: ours, the dequantised model's, and those with ModelSlim's rounding of inputs."""
    with start(MODELSLIM / name, dtype) as llm:
        (output,) = llm.generate([PROMPT], SamplingParams(max_tokens=1, prompt_logprobs=32), use_tqdm=False)
    found = torch.tensor([[entry[token].logprob for token in range(32)] for entry in output.prompt_logprobs[1:]])
    expected = load_file(MODELSLIM / name / "expected.safetensors")
    return found, expected["logprobs"][:-1], expected["logprobs_with_rounded_inputs"][:-1]


def distance(first, second):
    return (first - second).square().mean().sqrt()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", MODELSLIM_NAMES)
def test_a_modelslim_checkpoint_rounds_its_inputs_as_modelslim_does(name, dtype, fused_calls, warnings):
    found, dequantised, rounded = logprobs(name, dtype)
    assert distance(found, rounded) < 0.05
    assert distance(found, dequantised) < 1.25 * distance(rounded, dequantised) + (
        0.003 if dtype == "float16" else 0.02
    )
    assert (INT8 in fused_calls, WEIGHT_ONLY in fused_calls) == (
        name != "older-w8a16",
        name in ("older-w8a16", "mixed"),
    )
    assert not [warning for warning in warnings if "test call" in warning]


@pytest.mark.parametrize(
    ("folder", "most_launches"),
    [
        (MODELSLIM / "older-w8a8", 19),
        (MODELSLIM / "w8a8-smoothed", 20),
        (MODELSLIM / "w8a8-experts", 30),
        (MODELSLIM / "w4a8-experts", 30),
        (MODELSLIM / "older-w8a16", 15),
        (FOLDER / "awq", 15),
        (FOLDER / "gptq-act-order", 19),
        (FOLDER / "compressed-int4-experts", 32),
        # The rest are dequantised in each step.
        (FOLDER / "fp8-block", 32),
        (FOLDER / "compressed-mxfp4", 43),
        (FOLDER / "compressed-nvfp4", 43),
        (FOLDER / "gptq-experts", 32 + 14 * 3),  # with act-order, each of the three experts is dequantised alone
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_no_step_uses_aicpu_or_waits(folder, most_launches):
    with start(folder) as llm:
        assert_steps_are_fast(llm, {0: most_launches})


@pytest.mark.parametrize(
    ("quantization", "experts", "most_launches"), [("squeezellm", False, 31), ("fp8", True, 53), ("mxfp4", True, 53)]
)
def test_nor_does_one_with_tables_or_with_experts_in_fp8_or_fp4(quantization, experts, most_launches, tmp_path):
    with start(write_original(tmp_path, experts), quantization=quantization, load_format="dummy") as llm:
        assert_steps_are_fast(llm, {0: most_launches})


def test_a_large_matrix_is_dequantised_in_pieces_that_cost_few_launches(monkeypatch):
    params = SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=0)
    monkeypatch.setattr("crosswind_ascend.ops.MAX_UNPACKED", 128 * 128)  # 2, 1, 3 and 2 pieces
    with start(FOLDER / "compressed-fp8-channel") as llm:
        (output,) = llm.generate([PROMPT], params, use_tqdm=False)
        assert_steps_are_fast(llm, {0: 31 + 4 * 5 + 3})  # five launches for a further piece, and one to join them
    expected = load_file(FOLDER / "compressed-fp8-channel" / "expected.safetensors")["logprobs"]
    for row, token, entry in zip(expected, PROMPT[1:], output.prompt_logprobs[1:], strict=False):
        assert entry[token].logprob == pytest.approx(row[token].item(), abs=0.05)


@pytest.mark.parametrize(
    ("op", "name", "successor"),
    [
        ("npu_quant_matmul", "w8a8-smoothed", WEIGHT_ONLY),
        ("npu_dynamic_quant", "w4a8-experts", WEIGHT_ONLY),
        ("npu_weight_quant_batchmatmul", "older-w8a16", None),
    ],
)
def test_an_op_that_gives_wrong_results_is_replaced(op, name, successor, monkeypatch, fused_calls, warnings):
    body = device.BODIES[f"npu::{op}"]
    monkeypatch.setitem(device.BODIES, f"npu::{op}", lambda *a, **k: [each.flip(0) for each in body(*a, **k)])
    found, dequantised, _ = logprobs(name)
    assert distance(found, dequantised) < 0.005
    assert any("failed a test call" in warning for warning in warnings)
    assert successor is None or fused_calls[successor]


@pytest.mark.parametrize("name", ["w8a8-smoothed", "w4a8-experts"])
def test_a_graph_decodes_as_an_eager_step_does(name, warnings):
    params, outputs = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True), []
    graphs.counts.clear()
    for enforce_eager in (True, False):
        with start(MODELSLIM / name, enforce_eager=enforce_eager) as llm:
            outputs.append(llm.generate([PROMPT], params, use_tqdm=False)[0].outputs[0])
    assert outputs[0].token_ids == outputs[1].token_ids and graphs.counts["replays"] and not warnings
    assert outputs[0].cumulative_logprob == pytest.approx(outputs[1].cumulative_logprob, abs=1e-3)


def test_four_bits_are_packed_as_torch_npu_packs_them():
    values = torch.randint(-8, 8, (24, 32), generator=torch.Generator().manual_seed(0), dtype=torch.int8)
    theirs = torch_npu.npu_convert_weight_to_int4pack(values.T.contiguous().int().npu())
    assert layout.by_input(values, 4).equal(theirs.cpu())


@pytest.mark.parametrize("name", FORMATS)
def test_any_layout_is_dequantised_exactly_and_without_aicpu(name):
    weight = FORMATS[name]({}).quantise(random(24, 256), slice(0, 256))
    on_device = Packer(torch.float16, NPU).plain(weight.to(NPU))
    with recording() as trace:
        found = on_device.rows(slice(8, 24)).dequantise(torch.float32)
    assert found.cpu().equal(weight.dequantise(torch.float32)[8:]) and not trace.on_aicpu and not trace.waits


def test_a_head_with_more_outputs_than_the_op_takes_is_cut_into_parts():
    codes = torch.randint(0, 16, (70_000, 32), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    weight = IntWeight(pack_codes(codes, 4), 4, 32, random(70_000, 1).half() / 16, codes[:, :1])
    x, bias = random(2, 32).half(), random(70_000).half()
    parts = Packer(torch.float16, NPU).linear(weight.to(NPU), bias.npu()).weight.linears
    assert all(isinstance(part.weight, FusedMatrix) for part in parts)
    found = torch.cat([part.weight(x.npu()).cpu() for part in parts], dim=1)
    torch.testing.assert_close(found.float(), x.float() @ weight.dequantise(torch.float32).T + bias, atol=0.03, rtol=0)


def test_the_report_names_the_chip_and_an_op_that_failed_its_test_call(tmp_path, monkeypatch):
    monkeypatch.delattr(torch_npu, "npu_quant_matmul")
    flags = [
        "--parts",
        "features",
        "--features",
        "int8-inputs",
        "--enforce-eager",
        "--report",
        tmp_path / "report.json",
    ]
    assert main(["check", "--device", "npu", *map(str, flags)]) == 0
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["backend"].items() >= {"chip": "Ascend910B3", "cann": "9.1.0", "runner": "native"}.items()
    assert report["packages"].keys() & {"torch-npu", "torch_npu"} and report["timing"]["device"] == "Ascend910B3"
    assert any("int8 product" in warning for warning in report["warnings"])
