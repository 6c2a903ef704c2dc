"""Finds out whether a grammar can be used, before the engine sees it.

The compiler is native code. Some grammars overflow its stack and others keep it busy for minutes, and a thread could
neither survive the one nor be stopped in the other. So each new grammar is first tried in a small process.
"""

import contextlib
import functools
import json
import os
import signal
import subprocess
import threading
import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from crosswind.errors import InputError
from crosswind.structured_outputs import StructuredOutputsParams, kinds_of
from crosswind.text.interpreter import fresh_interpreter

MAX_CHARACTERS = 1 << 20
MAX_SECONDS = 3.0
REMEMBERED = 128
IDLE_PROCESSES = 2
NAMES = {"json": "JSON schema", "json_object": "JSON layout"}


class Source(NamedTuple):
    """A grammar that is known to compile."""

    text: str
    """As llguidance reads it."""
    seconds: float
    """How long that takes."""


@dataclass
class _Verdict:
    lock: threading.Lock = field(default_factory=threading.Lock)
    outcome: Source | str | None = None


class Checker:
    """Several threads may call it at once. None waits for another, unless they bring the same grammar."""

    def __init__(self, vocab_size: int, special_tokens: dict[str, int]) -> None:
        self._greeting = json.dumps([vocab_size, special_tokens, MAX_SECONDS])
        self._verdict = functools.lru_cache(REMEMBERED)(lambda question: _Verdict())
        self._idle: list[_Trial] = []

    def check(self, params: StructuredOutputsParams, is_reasoning: bool) -> Source:
        question = json.dumps([vars(params), is_reasoning], ensure_ascii=False)
        outcome: Source | str = f"it has {len(question):,} characters, and the limit is {MAX_CHARACTERS:,}"
        if len(question) <= MAX_CHARACTERS:
            verdict = self._verdict(question)
            with verdict.lock:
                outcome = verdict.outcome = verdict.outcome or self._try(question)
        if isinstance(outcome, str):
            (kind,) = kinds_of(params)
            message = f"The {NAMES.get(kind, kind)} cannot be used: {outcome.rstrip('.'):.600}."
            raise InputError(message, "structured_outputs")
        return outcome

    def close(self) -> None:
        self._idle.clear()

    def _try(self, question: str) -> Source | str:
        trial = self._take_trial()
        try:
            answer = trial.ask(question)
        except BaseException:
            trial.end()
            raise
        if answer is None:
            return _cause_of_death(trial.end())
        if len(self._idle) < IDLE_PROCESSES:
            self._idle.append(trial)
        return answer if isinstance(answer, str) else Source(*answer)

    def _take_trial(self) -> "_Trial":
        with contextlib.suppress(IndexError):
            while not (trial := self._idle.pop()).alive:
                pass
            return trial
        return _Trial(self._greeting)


class _Trial:
    """The process ends when this is dropped."""

    def __init__(self, greeting: str) -> None:
        # In a session of its own, so that Ctrl-C does not reach it.
        self._process = fresh_interpreter(
            "crosswind.text.grammar.trial", stdout=subprocess.PIPE, start_new_session=True
        )
        self.end = weakref.finalize(self, _end, self._process, os.getpid())
        self._tell(greeting)

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, question: str) -> Any:
        """None if it died of it."""
        assert self._process.stdout
        self._tell(question)
        line = self._process.stdout.readline()
        return json.loads(line) if line.endswith(b"\n") else None

    def _tell(self, line: str) -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(line.encode() + b"\n")
            self._process.stdin.flush()


def _end(process: subprocess.Popen[bytes], owner: int) -> int | None:
    if os.getpid() != owner:  # a fork of the owner is exiting
        return None
    with contextlib.suppress(BrokenPipeError), process:
        process.kill()
    return process.wait()


def _cause_of_death(status: int | None) -> str:
    if status == -signal.SIGPROF:
        return f"it is too large or too intricate to compile within {MAX_SECONDS:g} s"
    if status in (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT):
        return "its definitions are nested too deeply"
    # This says nothing about the grammar, so it must not be remembered as a verdict.
    raise InputError(f"The process that checks grammars ended with status {status}. Try again.", "structured_outputs")
