"""Implements the engine's `Grammars`: tracks each request's position in its grammar, and fills the bitmasks."""

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

from llguidance import LLMatcher

from crosswind.engine.grammar import Grammar
from crosswind.engine.messages import NewRequest
from crosswind.text.grammar.bitmask import BitmaskFiller, Mask, mask_of
from crosswind.text.grammar.compiler import CompiledGrammar, GrammarCompiler
from crosswind.text.grammar.constraint import Constraint
from crosswind.text.grammar.token_filter import TokenFilter
from crosswind.text.grammar.token_table import error_message, ll_tokenizer

MAX_THREADS = 16
DEAD_END = "No token is left to sample: the grammar, allowed_token_ids and bad_words together forbid every token."


class GrammarMatcher:
    """One request's position in its grammar, and its token filter. It may lack either one."""

    def __init__(self, eos_ids: frozenset[int], token_filter: TokenFilter | None) -> None:
        self.eos_ids = eos_ids
        self.filter = token_filter
        self.output: list[int] = []
        self.compiled: CompiledGrammar | None = None
        self.matcher: LLMatcher | None = None
        self.stop_tokens: Mask | None = None
        """The request's own stop tokens, which are allowed wherever EOS is."""

    def advance(self, token_id: int) -> bool:
        if self.filter and not self.filter.allows(token_id, self.output):
            return False
        if matcher := self.matcher:
            # EOS arrives here only under `ignore_eos`. The matcher must not consume it.
            fits = matcher.is_accepting() if token_id in self.eos_ids else matcher.try_consume_tokens([token_id])
            if not fits:
                return False
        self.output.append(token_id)
        return True

    def rollback(self, count: int) -> None:
        consumed = sum(self.output.pop() not in self.eos_ids for _ in range(count))
        if self.matcher and consumed:
            self.matcher.rollback(consumed)

    def finish_mask(self, mask: Mask) -> bool:
        """Apply the stop tokens and the filter to the grammar's mask. Returns False if no token is left."""
        if self.matcher is None:
            mask.fill(-1)
        elif self.stop_tokens is not None and self.matcher.is_accepting():
            mask |= self.stop_tokens
        if self.filter:
            self.filter.apply(mask, self.output)
        return bool(mask.any())


class GrammarMatchers:
    """`table` returns each token's bytes. It is called once, on another thread, when the first grammar arrives."""

    def __init__(self, vocab_size: int, eos_ids: Sequence[int], table: Callable[[], Sequence[bytes]]) -> None:
        self._vocab_size = vocab_size
        self._eos_ids = frozenset(eos_ids)
        self._make_tokenizer = lambda: ll_tokenizer(table(), vocab_size, eos_ids)
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self._threads = min(max(cores * 3 // 4, 1), MAX_THREADS)
        self._compiler: GrammarCompiler | None = None
        self._filler = BitmaskFiller(self._threads)
        self._last_filter: TokenFilter | None = None

    def start(self, request: NewRequest) -> Future[Grammar]:
        constraint: Constraint = request.constraint
        state = GrammarMatcher(self._eos_ids, self._filter(constraint))
        ready: Future[Grammar] = Future()
        if constraint.source is None:
            ready.set_result(state)
            return ready
        if not self._eos_ids.issuperset(request.stop_token_ids):
            state.stop_tokens = mask_of(request.stop_token_ids, self._vocab_size)
        self._compiler = self._compiler or GrammarCompiler(self._make_tokenizer, max_copies=2 * self._threads - 1)
        state.compiled = self._compiler.get(constraint.source)
        state.compiled.users.add(state)
        state.compiled.matcher.add_done_callback(partial(_on_compiled, [(state, ready)]))
        return ready

    def fill(self, grammars: Sequence[Any], masks: Mask) -> Mapping[int, str]:
        states: Sequence[GrammarMatcher] = grammars
        rows = [(state.matcher, row) for row, state in enumerate(states) if state.matcher]
        rows.sort(key=lambda pair: id(states[pair[1]].compiled))  # matchers that share a lexer go to the same thread
        self._filler.fill(rows, masks)
        failures = {}
        for row, state in enumerate(states):
            if state.matcher and state.compiled and state.matcher.is_error():
                state.compiled.uses_left = 0  # the error may be in the shared lexer
                failures[row] = f"The grammar cannot continue: {error_message(state.matcher)}."
            elif (state.filter or state.stop_tokens is not None) and not state.finish_mask(masks[row]):
                failures[row] = DEAD_END
        return failures

    def close(self) -> None:
        if self._compiler:
            self._compiler.close()
        self._compiler = None
        self._filler.close()

    def _filter(self, constraint: Constraint) -> TokenFilter | None:
        if not (constraint.allowed_token_ids or constraint.bad_words):
            return None
        if self._last_filter is None or self._last_filter.constraint is not constraint:
            self._last_filter = TokenFilter(constraint, self._vocab_size)
        return self._last_filter


def _on_compiled(waiting: list[tuple[GrammarMatcher, Future[Grammar]]], compiled: Future[LLMatcher]) -> None:
    state, ready = waiting.pop()  # a future never drops its callbacks, so this one must release the request's state
    if ready.set_running_or_notify_cancel():
        try:
            state.matcher = compiled.result().deep_copy()
        except Exception as error:
            ready.set_exception(error)
        else:
            ready.set_result(state)
