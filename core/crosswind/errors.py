"""What Crosswind raises. Bad input is always a `ValueError`."""

from collections.abc import Sequence
from typing import Any

UPGRADE_TRANSFORMERS = "pip install --upgrade 'transformers<6'"


class InputError(ValueError):
    """A request was refused. `param` names the field at fault, and `index` the prompt, where they are known."""

    def __init__(self, message: str, param: str | None = None, index: int | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.index = index


def without_traceback(error: InputError, index: int | None = None) -> InputError:
    """A copy without the traceback, for an error that is kept. A traceback would keep the caller's `LLM` alive."""
    return InputError(str(error), error.param, index)


class DeviceError(RuntimeError):
    """The device cannot be used. The message says why, and what to do about it."""


class EngineError(RuntimeError):
    """A request was accepted, but the engine could not finish it."""

    outputs: Sequence[Any] = ()
    """From `LLM.generate`: for each prompt its `RequestOutput`, or its own error."""


class NoAllowedTokenError(EngineError):
    """The request's own constraints allow no next token, so the fault is not the engine's."""


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split()) or type(error).__name__
