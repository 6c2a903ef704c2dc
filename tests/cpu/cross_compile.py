"""Runs the kernels here in another processor's tile shapes, then writes their assembly for that processor.

NUMBA_CACHE_DIR=EMPTY_FOLDER python -m tests.cpu.cross_compile avx512|neon CHECKPOINT OUT_FOLDER
"""

import json
import re
import sys
from pathlib import Path

import torch
from llvmlite import binding, ir

from crosswind import LLM, SamplingParams
from crosswind_cpu.kernels import target

PROCESSORS = {
    "avx512": ("x86_64-unknown-linux-gnu", "skylake-avx512", 6, True),
    "neon": ("aarch64-unknown-linux-gnu", "neoverse-n1", 2, False),
}
PROMPTS = [list(range(5, 5 + length)) for length in (1, 2, 53)]


def pause_module(triple):
    """The one intrinsic that differs by processor."""
    from crosswind_cpu.kernels.intrinsics.threads import pause

    target.IS_ARM = triple.startswith("aarch64")
    module = ir.Module()
    builder = ir.IRBuilder(ir.Function(module, ir.FunctionType(ir.VoidType(), []), "rest").append_basic_block())
    pause.__wrapped__(None)[1](None, builder)
    builder.ret_void()
    return str(module)


def check_packed_weights():
    from crosswind_cpu.kernels.vectors import GATED_SILU
    from crosswind_cpu.linear import LinearOps
    from crosswind_cpu.thread_pool import ThreadPool
    from tests.support.packed_products import KINDS, assert_multiplies

    torch.manual_seed(0)
    for kind in ("4 bits, act-order", "fp8"):
        for rows in (1, 2, 11):
            assert_multiplies(LinearOps(ThreadPool(1), torch.float16), KINDS[kind](150, 200, 64), rows, GATED_SILU)


def main(processor, checkpoint, out):
    triple, cpu, target.PAIRED_ROWS, target.FIXED_POINT = PROCESSORS[processor]
    target.VNNI_LANES = 0  # its inline assembly would not compile for another processor
    from crosswind_cpu.kernels import attention, dispatch, fixed_point, grouped_linear, linear, rowwise, sampling
    from crosswind_cpu.kernels.compiler import Kernel

    answers = {}
    for dtype, cache in (("bfloat16", "auto"), ("float16", "auto"), ("float16", "fp8")):
        with LLM(checkpoint, device="cpu", dtype=dtype, kv_cache_dtype=cache, skip_tokenizer_init=True) as llm:
            outputs = llm.generate(PROMPTS, SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=0))
        if cache == "fp8":  # only its assembly is wanted
            continue
        answers[dtype] = [
            (
                prompt,
                answer.token_ids,
                [top[token].logprob for token, top in zip(answer.token_ids, answer.logprobs, strict=True)],
            )
            for prompt, (answer,) in zip(PROMPTS, (output.outputs for output in outputs), strict=True)
        ]
    (out / "answers.json").write_text(json.dumps(answers))
    check_packed_weights()

    sources = {}
    for module in (attention, dispatch, fixed_point, grouped_linear, linear, rowwise, sampling):
        for name, kernel in vars(module).items():
            for dtypes, variant in kernel.variants.items() if isinstance(kernel, Kernel) else ():
                narrowest = min(filter(None, dtypes), key=lambda dtype: (dtype.itemsize, str(dtype)))
                source = re.sub(r".*@llvm\.(x86\.sse2\.pause|aarch64\.isb).*", "", variant.inspect_llvm())
                sources[f"{name}-{narrowest}".replace("torch.", "")] = source
    sources["pause"] = pause_module(triple)

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(triple).create_target_machine(cpu=cpu, opt=3)
    for name, source in sources.items():
        module = binding.parse_assembly(source)
        module.triple, module.data_layout = triple, str(machine.target_data)
        (out / f"{name}.s").write_text(machine.emit_assembly(module))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
