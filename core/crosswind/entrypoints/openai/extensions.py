"""Loads the user's own code that the server's flags name: middleware, and files with parsers."""

import functools
import importlib.util
import inspect
import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path

from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware

from crosswind.backend.registry import installed

PARSER_HOOKS = ("crosswind_tool_parsers", "crosswind_reasoning_parsers")


def load_middleware(name: str) -> Middleware:
    """As in vLLM, it is an ASGI class, or an async function of `request` and `call_next`."""
    try:
        found = pkgutil.resolve_name(name)
    except Exception as error:
        raise ValueError(
            f"--middleware {name} did not load ({type(error).__name__}: {error}). "
            "Give it as module.name, with the module installed or on PYTHONPATH."
        ) from None
    if inspect.isclass(found) and _takes(found, "app") and "__call__" in dir(found):
        return Middleware(found)  # type: ignore[arg-type]
    if inspect.iscoroutinefunction(found) and _takes(found, "request", "call_next"):
        return Middleware(BaseHTTPMiddleware, dispatch=found)
    raise ValueError(
        f"--middleware {name} must be an ASGI class that is made from the app alone, "
        "or an async function of request and call_next."
    )


def _takes(function: Callable[..., object], *arguments: str) -> bool:
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        return False
    except ValueError:  # a class written in C may have no signature
        pass
    return True


@functools.cache  # one file may be given for both kinds of parser
def load_parser_plugin(path: str) -> None:
    """The file is a plugin like any other, but need not be installed."""
    advice = (
        f"It must be a Python file with the hook {' or '.join(PARSER_HOOKS)}. "
        "vLLM's parser classes do not work: rewrite such a file as docs/tools.md shows."
    )
    spec = importlib.util.spec_from_file_location(f"crosswind_parsers_{Path(path).stem}", path)
    try:
        if not (spec and spec.loader):
            raise ImportError("its name does not end in .py")
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        if not any(hasattr(module, hook) for hook in PARSER_HOOKS):
            raise ImportError("it has no such hook")
        installed().add_plugin(module, path)
    except Exception as error:
        raise ValueError(f"The parser plugin {path} did not load ({type(error).__name__}: {error}). {advice}") from None
