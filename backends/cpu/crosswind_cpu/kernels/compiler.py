"""Compiles a kernel for the types of its arguments, and caches the machine code on disk."""

import ast
import contextlib
import functools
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
from numba.misc.appdirs import user_cache_dir
from torch import Tensor

from crosswind.backend import logger
from crosswind_cpu.kernels import target
from crosswind_cpu.kernels.intrinsics.pointers import PointerType

Argument = Tensor | int
"""A tensor arrives as a pointer to its first element."""

_OPTIONS = {"error_model": "numpy", "boundscheck": False, "_nrt": False}  # no exceptions, and no heap

helper = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)
"""Marks a function that kernels call."""
inlined = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True, **_OPTIONS)
"""Marks a helper that is inlined into its caller."""

_compile_lock = threading.Lock()


class Kernel:
    """Marks a function of integers and pointers that becomes a C function. It returns nothing."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function
        self.variants: dict[tuple[torch.dtype | None, ...], Any] = {}
        self._source_digest = _source_digest(Path(function.__code__.co_filename))

    def address(self, arguments: Sequence[Argument]) -> int:
        dtypes = tuple([argument.dtype if isinstance(argument, Tensor) else None for argument in arguments])
        if dtypes not in self.variants:
            with _compile_lock, event.install_listener("numba:run_pass", _compile_log):
                if dtypes not in self.variants:
                    self.variants[dtypes] = self.compile(dtypes)
        return self.variants[dtypes].address

    def compile(self, dtypes: Sequence[torch.dtype | None], cache: bool = True) -> Any:
        kinds = [PointerType(str(dtype).removeprefix("torch.")) if dtype else numba.int64 for dtype in dtypes]
        # numba's cache would miss a change to a helper in another file. It names its files after the function,
        # so the function is renamed to include a digest of everything that the machine code depends on.
        # The digest includes the module's name, because numba imports that module when it loads the code.
        key = (self.function.__module__, self._source_digest, dtypes, numba.__version__, sorted(target.FEATURES))
        code = self.function.__code__
        with contextlib.suppress(OSError):  # then numba caches beside the real source file, if it can
            code = code.replace(co_filename=_cache_anchor())
        function = FunctionType(code, self.function.__globals__)
        function.__qualname__ = f"{self.function.__name__}_{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}"
        try:
            return numba.cfunc(numba.void(*kinds), cache=cache, **_OPTIONS)(function)
        except (RuntimeError, OSError, EOFError, pickle.UnpicklingError) as error:
            if not cache:
                raise
            _compile_log.cannot_cache(error)
            return self.compile(dtypes, cache=False)


@functools.cache
def _source_digest(path: Path) -> str:
    """A hash of a source file and of every module of this package that it imports, directly or not."""
    source, root = path.read_bytes(), Path(__file__).parents[2]
    digest = hashlib.sha256(source)
    for node in ast.parse(source).body:
        if isinstance(node, ast.ImportFrom) and node.module and node.module.startswith(__package__):
            module = root.joinpath(*node.module.split("."))
            submodules = [module / f"{alias.name}.py" for alias in node.names]
            for file in filter(Path.exists, [module.with_suffix(".py"), module / "__init__.py", *submodules]):
                digest.update(_source_digest(file).encode())
    return digest.hexdigest()


def _cache_anchor() -> str:
    """An empty file in the user's cache folder, which is given to numba as every kernel's source file.

    numba chooses the cache's place from the source file's path, so all installations then share one cache.
    """
    path = Path(numba.config.CACHE_DIR or user_cache_dir("numba")) / "crosswind" / "kernels.py"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.open("a").close()
    return str(path)


class _CompileLog(event.Listener):  # type: ignore[misc]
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


_compile_log = _CompileLog()
