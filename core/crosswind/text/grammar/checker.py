"""Finds out whether a grammar can be used, before the engine sees it.

The compiler is native code. Some grammars overflow its stack, which would crash this process. Others keep it busy for
minutes, and a thread cannot be stopped. So each new grammar is first compiled in a child process.
"""

import contextlib
import functools
import json
import os
import signal
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import NamedTuple

from crosswind.child_process import KILL_SECONDS, ChildProcess
from crosswind.errors import InputError
from crosswind.structured_outputs import StructuredOutputsParams, kinds_of
from crosswind.text.cancellation import POLL_SECONDS, raise_if_cancelled

MAX_CHARACTERS = 1 << 20
MAX_SECONDS = 3.0
CACHED_GRAMMARS = 128
IDLE_PROCESSES = 2
NAMES = {"json": "JSON schema", "json_object": "JSON layout"}


class CheckedGrammar(NamedTuple):
    """A grammar that is known to compile."""

    text: str
    """In llguidance's syntax."""
    compile_seconds: float
    can_derive_masks: bool
    """Whether `length_masks.py` may be used for it."""
    can_roll_back: bool = True


class Refusal(NamedTuple):
    reason: str
    subject: str | None = None
    """What cannot be used, if it is a part of the grammar."""
    param: str = "structured_outputs"


@dataclass
class _CachedCheck:
    lock: threading.Lock = field(default_factory=threading.Lock)
    result: CheckedGrammar | Refusal | None = None


class GrammarChecker:
    """Several threads may call it at once. A thread waits for another only if both check the same grammar."""

    def __init__(self, vocab_size: int, special_tokens: dict[str, int]) -> None:
        self._start_process = functools.partial(_CheckerProcess, vocab_size, special_tokens)
        self._cached_check = functools.lru_cache(CACHED_GRAMMARS)(lambda request: _CachedCheck())
        self._idle: list[_CheckerProcess] = []

    def check(self, params: StructuredOutputsParams, is_reasoning: bool) -> CheckedGrammar:
        request = json.dumps([vars(params), is_reasoning], ensure_ascii=False)
        result: CheckedGrammar | Refusal
        result = Refusal(f"it has {len(request):,} characters, and the limit is {MAX_CHARACTERS:,}")
        if len(request) <= MAX_CHARACTERS:
            cached = self._cached_check(request)
            _wait(lambda seconds: cached.lock.acquire(timeout=seconds))
            try:
                result = cached.result = cached.result or self._compile(request)
            finally:
                cached.lock.release()
        if isinstance(result, Refusal):
            (kind,) = kinds_of(params)
            subject = result.subject or NAMES.get(kind, kind)
            raise InputError(f"The {subject} cannot be used: {result.reason.rstrip('.'):.600}.", result.param)
        return result

    def close(self) -> None:
        self._idle.clear()

    def _compile(self, request: str) -> CheckedGrammar | Refusal:
        process = self._take_process()
        try:
            process.connection.send(request)
            _wait(process.connection.poll)
            result: CheckedGrammar | Refusal = process.connection.recv()
        except (EOFError, OSError):
            return Refusal(_reason_for_crash(process.child.exit_status(KILL_SECONDS)))
        except BaseException:
            process.close()
            raise
        if len(self._idle) < IDLE_PROCESSES:
            self._idle.append(process)
        return result

    def _take_process(self) -> "_CheckerProcess":
        with contextlib.suppress(IndexError):
            while (process := self._idle.pop()).child.exit_status() is not None:
                pass
            return process
        return self._start_process()


class _CheckerProcess:
    """The process ends when this object is dropped."""

    def __init__(self, vocab_size: int, special_tokens: dict[str, int]) -> None:
        module = "crosswind.text.grammar.checker_process"
        self.child = ChildProcess(module, vocab_size, special_tokens, MAX_SECONDS, num_sockets=1)
        self.close = weakref.finalize(self, self.child.close)
        self.connection = Connection(os.dup(self.child.sockets[0].fileno()))


def _wait(attempt: Callable[[float], bool]) -> None:
    """Call `attempt` with a timeout until it succeeds."""
    raise_if_cancelled()
    while not attempt(POLL_SECONDS):
        raise_if_cancelled()


def _reason_for_crash(status: int | None) -> str:
    if status == -signal.SIGPROF:
        return f"it is too large or too intricate to compile within {MAX_SECONDS:g} s"
    if status in (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT):
        return "its definitions are nested too deeply"
    # Any other status says nothing about the grammar, so it must not be cached as the result.
    raise InputError(f"The process that checks grammars ended with status {status}. Try again.", "structured_outputs")
