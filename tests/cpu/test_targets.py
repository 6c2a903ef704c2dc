"""The kernels on processors that the tests may not have: right in their tile shapes, and sound as their assembly."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.support.oracle import Oracle

FLOATS_512, INTEGERS_512, FLOATS_NEON = r"vfmadd\d+ps\t.*%zmm", r"vpmaddwd\t.*%zmm", r"fmla\tv\d+\.4s"
AVX512 = {
    "linear-float16": FLOATS_512,
    "grouped_linear-int16": INTEGERS_512,
    "grouped_linear-uint4": INTEGERS_512,
    "grouped_linear-float8_e4m3fn": FLOATS_512,
}
NEON = dict.fromkeys(
    ["linear-float16", "linear-bfloat16", "grouped_linear-uint4", "grouped_linear-float8_e4m3fn"], FLOATS_NEON
)


def loops(assembly):
    """Each run of instructions that ends by jumping back to its own label."""
    return [match[0] for match in re.finditer(r"^(\.LBB\w+):\n(?:\t.*\n)*?\t\S+\t(?:.*, )?\1\n", assembly, re.M)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("processor", "products", "registers", "spill", "rest"),
    [
        ("avx512", AVX512, 12, r"%zmm.*%rsp|%rsp.*%zmm", "pause"),
        ("neon", NEON, 24, r"q\d+, \[sp", "isb"),
    ],
)
def test_another_processor_gets_right_answers_and_a_full_tile_in_registers(
    tiny, tmp_path, processor, products, registers, spill, rest
):
    command = [sys.executable, "-m", "tests.cpu.cross_compile", processor, tiny("qwen3"), tmp_path]
    subprocess.run(command, env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}, check=True)

    oracle = Oracle(tiny("qwen3"))
    for dtype, answers in json.loads((tmp_path / "answers.json").read_text()).items():
        for answer in answers:
            oracle.assert_greedy(*answer, tolerance=0.1 if dtype == "bfloat16" else 0.02)

    assembly = {path.stem: path.read_text() for path in tmp_path.glob("*.s")}
    assert rest in assembly["pause"]
    for kernel, multiply in products.items():
        full_tiles = [loop for loop in loops(assembly[kernel]) if len(re.findall(multiply, loop)) >= registers]
        assert full_tiles, kernel
        if kernel.endswith("16"):  # decoding a code may need a register more than there is
            assert not any(re.search(spill, loop) for loop in full_tiles), kernel
    for dtype in ("bfloat16", "float16"):
        multiply = products["linear-float16"]
        assert any(len(re.findall(multiply, loop)) >= 6 for loop in loops(assembly[f"attend-{dtype}"]))
    # LLVM calls these where a processor cannot convert, and numba does not link them.
    assert not any(re.search(r"__(extend|trunc)\w+2|__gnu_[fh]2[fh]", text) for text in assembly.values())


@pytest.mark.slow
@pytest.mark.skipif(os.uname().machine != "x86_64", reason="names x86 features")
@pytest.mark.parametrize(
    ("features", "expected"),
    [("+avx2,+fma,+f16c", "2 True"), ("+avx2,+fma,+f16c,+avx512f", "6 True"), ("+avx,-avx2", "2 False")],
)
def test_the_processor_decides_the_tile_and_whether_the_kernels_run(features, expected):
    code = "from crosswind_cpu.kernels import target; print(target.PAIRED_ROWS, target.unsupported_reason() is None)"
    environment = os.environ | {"NUMBA_CPU_FEATURES": features}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).strip() == expected


VNNI_SCRIPT = """
import torch
from crosswind_cpu.kernels.compiler import Kernel
from crosswind_cpu.kernels.intrinsics.arithmetic import broadcast
from crosswind_cpu.kernels.intrinsics.pointers import prefetch
from crosswind_cpu.kernels.intrinsics.tiles import add_line
from crosswind_cpu.kernels.target import VNNI_LANES
from crosswind_cpu.kernels.vectors import store_tile

HAS_TWO_PANELS = VNNI_LANES == 16

def full_tile(lines, out, x, weights):
    zero = broadcast(0.0, 16)
    first = second = zero, zero, zero, zero, zero, zero
    for line in range(lines):
        first = add_line(first, x + 2 * line, 2 * lines, weights + 32 * line, 0)
        if HAS_TWO_PANELS:
            prefetch(weights + 32 * line)  # as in the real kernel, where it can make LLVM load the inputs again
            second = add_line(second, x + 2 * line, 2 * lines, weights + 32 * (lines + line), 0)
    store_tile(out, 32, first)
    store_tile(out + 16, 32, second)

print(Kernel(full_tile).compile((None, torch.float32, torch.int16, torch.int16), cache=False)._library.get_asm_str())
"""


@pytest.mark.slow
@pytest.mark.skipif(os.uname().machine != "x86_64", reason="names x86 features")
@pytest.mark.parametrize(
    ("processor", "features", "register"),
    [("sapphirerapids", "+avx512f,+avx512vnni", "zmm"), ("alderlake", "+avxvnni", "ymm")],
)
def test_with_vnni_a_full_tile_updates_each_sum_once_and_loads_each_input_once(tmp_path, processor, features, register):
    (tmp_path / "script.py").write_text(VNNI_SCRIPT)
    environment = os.environ | {"NUMBA_CPU_NAME": processor, "NUMBA_CPU_FEATURES": features}
    assembly = subprocess.check_output([sys.executable, tmp_path / "script.py"], env=environment, text=True)
    loop = next(loop for loop in loops(assembly) if "vpdpwssd" in loop)
    sums = re.findall(rf"vpdpwssd\t.*, (%{register}\d+)$", loop, re.M)
    assert len(sums) == len(set(sums)) == 12
    assert loop.count("broadcast") == 6
    assert "vpmaddwd" not in loop and "%rsp" not in loop
