"""Compiles a kernel for the types of its arguments, once for each machine."""

import hashlib
import pickle
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import torch
from numba.core import event
from torch import Tensor

from crosswind.backend import logger
from crosswind_cpu.kernels import target
from crosswind_cpu.kernels.intrinsics import PointerType

Argument = Tensor | int
"""A tensor arrives as a pointer to its first element."""

_OPTIONS = {"error_model": "numpy", "boundscheck": False, "_nrt": False}  # no exceptions, and no heap

helper = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)
"""Marks a function that kernels call."""
inlined = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True, **_OPTIONS)
"""Marks a helper that belongs in its caller's inner loop."""

_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
_compiling = threading.Lock()


class Kernel:
    """Marks a function of integers and pointers that becomes a C function. It returns nothing."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function
        self.variants: dict[tuple[torch.dtype | None, ...], Any] = {}

    def address(self, arguments: Sequence[Argument]) -> int:
        dtypes = tuple([argument.dtype if isinstance(argument, Tensor) else None for argument in arguments])
        if dtypes not in self.variants:
            with _compiling, event.install_listener("numba:run_pass", _notice):
                if dtypes not in self.variants:
                    self.variants[dtypes] = self.compile(dtypes)
        return self.variants[dtypes].address

    def compile(self, dtypes: Sequence[torch.dtype | None], cache: bool = True) -> Any:
        kinds = [PointerType(str(dtype).removeprefix("torch.")) if dtype else numba.int64 for dtype in dtypes]
        # numba's cache watches only the file that defines a function, and would miss a change to a helper.
        # It names its files after the function, so the name takes in all that the code depends on.
        digest = hashlib.sha256(_SOURCES + repr((dtypes, target.PANEL)).encode()).hexdigest()[:16]
        function = FunctionType(self.function.__code__, self.function.__globals__)
        function.__qualname__ = f"{self.function.__name__}_{digest}"
        try:
            return numba.cfunc(numba.void(*kinds), cache=cache, **_OPTIONS)(function)
        except (RuntimeError, OSError, EOFError, pickle.UnpicklingError) as error:
            if not cache:
                raise
            _notice.cannot_cache(error)
            return self.compile(dtypes, cache=False)


class _Notice(event.Listener):  # type: ignore[misc]
    """Tells the user why the start is slow. numba runs no compiler pass for code that it finds in its cache."""

    def __init__(self) -> None:
        self.compiling = self.uncached = False

    def on_start(self, _: Any) -> None:
        if not self.compiling:
            self.compiling = True
            often = "at every start" if self.uncached else "once"
            logger.info("Compiling the CPU kernels for this machine. That takes some seconds, and happens %s.", often)

    def on_end(self, _: Any) -> None:
        pass

    def cannot_cache(self, error: Exception) -> None:
        if not self.uncached:
            self.uncached = True
            logger.warning(
                "The CPU kernels cannot be cached. Set NUMBA_CACHE_DIR to an empty, writable folder. (%s)", error
            )


_notice = _Notice()
