"""How kernels start: chained to the one before, and compiled ahead of their first use.

With `CHAINED`, a kernel starts while its predecessors still run, which hides its launch and lets it fetch weights
early. Each kernel calls `let_next_start` first and `wait_for_previous` later. Before the wait it may read only weights
and what the host uploaded, and write nothing: anything else is a silent race. At least one program of every kernel
must wait, so that waiting for one kernel means waiting for all before it.
"""

import contextlib
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl

from crosswind_cuda import card

_rehearsed: ContextVar[list[Any] | None] = ContextVar("rehearsed", default=None)

_PREFETCH = tl.constexpr("""{
    .reg .pred first;
    mov.u32 $0, %tid.x;
    setp.eq.u32 first, $0, 0;
    @first cp.async.bulk.prefetch.L2.global [$1], $2;
}""")


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    chained, rehearsed = card.current().chains_launches, _rehearsed.get()
    compiled = kernel.run(
        *arguments,
        grid=grid,
        warmup=rehearsed is not None,
        CHAINED=chained,
        launch_pdl=chained,
        enable_fp_fusion=True,
        **options,
    )
    if rehearsed is not None:
        rehearsed.append(compiled)


@contextlib.contextmanager
def rehearsal() -> Iterator[list[Any]]:
    """Inside, kernels are compiled, side by side, and not run. On leaving, the list holds the compiled kernels."""
    kernels: list[Any] = []
    token = _rehearsed.set(kernels)
    try:
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool, triton.AsyncCompileMode(pool):
            yield kernels
    finally:
        _rehearsed.reset(token)
    kernels[:] = {kernel.result() if isinstance(kernel, triton.FutureKernel) else kernel for kernel in kernels}


def load(kernels: list[Any]) -> None:
    """Triton builds a launcher with the C compiler when a kernel is first used. This does them all at once."""
    on_this_card = partial(torch.cuda.set_device, torch.cuda.current_device())  # a new thread is on the first
    with ThreadPoolExecutor(len(os.sched_getaffinity(0)), initializer=on_this_card) as pool:
        list(pool.map(lambda kernel: kernel.run, kernels))


@triton.jit
def let_next_start(CHAINED: tl.constexpr) -> None:
    if CHAINED:
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def wait_for_previous(CHAINED: tl.constexpr) -> None:
    if CHAINED:
        tl.extra.cuda.gdc_wait()


@triton.jit
def prefetch(start: tl.tensor, count: tl.tensor, CHAINED: tl.constexpr) -> None:
    """Start fetching `count` elements, in whole 16 bytes, into L2. It reads nothing, so it may come before the wait."""
    if CHAINED:
        size = count * (start.dtype.element_ty.primitive_bitwidth // 8)
        tl.inline_asm_elementwise(_PREFETCH, "=&r,l,r", [start, size], tl.int32, is_pure=False, pack=1)
