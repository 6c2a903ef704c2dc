import json
import os
import subprocess
import sys

import pytest

SHARED_MEMORY = {
    80: 163 << 10,
    89: 99 << 10,
    90: 227 << 10,
    100: 227 << 10,
    120: 99 << 10,
}  # the most that one program may have
KERNELS = {
    "plain": {
        "_adjust",
        "_attend",
        "_select_token",
        "_matvec",
        "_merge",
        "_normalise",
        "_rotate_and_write",
        "_reduce_tiles",
    },
    "int4": {"_matvec", "_packed_matmul", "_shrink", "_expand"},
    "block-fp8": {"_attend", "_packed_matmul", "_rescale", "_top_logprobs"},
    "fp8": {"_matvec", "_choose_experts", "_sort_pairs", "_expert_matmul"},
    "mixers": {"_recurrent_delta", "_scan_chunks", "_attend_latent", "_expand_latents", "_multiply_heads"},
}
CASES = [(80, "bfloat16", "fp8"), (89, "float16", "int4"), (89, "float32", "plain"), (90, "bfloat16", "plain")]
CASES += [(100, "bfloat16", "block-fp8"), (120, "bfloat16", "mixers")]


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "dtype", "variant"), CASES, ids=str)
def test_every_kernel_compiles_for_each_generation_and_fits_its_shared_memory(capability, dtype, variant):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.cuda.cross_compile", str(capability), dtype, variant]
    finished = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    names, shared_memory = zip(*json.loads(finished.stdout), strict=True)
    assert set(names) >= KERNELS[variant] | ({"_matmul", "_sum_parts"} if capability == 90 else set())
    assert max(shared_memory) <= SHARED_MEMORY[capability]
