"""Implements the engine's `Grammars`: tracks each request's position in its grammar, and fills the bitmasks."""

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

from llguidance import LLMatcher

from crosswind.engine.grammar import Grammar, Restart
from crosswind.engine.messages import NewRequest
from crosswind.text.grammar.bitmask import BitmaskFiller, Mask, mask_of
from crosswind.text.grammar.compiler import CompiledGrammar, GrammarCompiler
from crosswind.text.grammar.constraint import Constraint
from crosswind.text.grammar.thinking_budget import BudgetTracker
from crosswind.text.grammar.token_filter import TokenFilter
from crosswind.text.grammar.token_table import error_message, ll_tokenizer

MAX_THREADS = 16
NO_ALLOWED_TOKEN = (
    "No token is left to sample: together, the grammar, allowed_token_ids, bad_words and thinking_token_budget forbid "
    "every token."
)


class GrammarMatcher:
    """One request's position in its grammar and its thinking budget, and its token filter. It may lack any of them."""

    def __init__(self, constraint: Constraint, vocab_size: int, eos_ids: frozenset[int]) -> None:
        self.constraint = constraint
        self.vocab_size = vocab_size
        self.eos_ids = eos_ids
        self.output: list[int] = []
        self.filter: TokenFilter | None = None
        self.budget: BudgetTracker | None = None
        self.compiled: CompiledGrammar | None = None
        self.matcher: LLMatcher | None = None
        self.stop_tokens: Mask | None = None
        """The request's own stop tokens, which are allowed wherever EOS is."""

    def use(self, compiled: CompiledGrammar) -> Future[Grammar]:
        """The future gives this object, once it has its own copy of the compiled matcher."""
        ready: Future[Grammar] = Future()
        self.compiled = compiled
        compiled.users.add(self)
        compiled.num_uses += 1
        compiled.matcher.add_done_callback(partial(_on_compiled, [(self, ready)]))
        return ready

    def advance(self, token_id: int) -> bool:
        if self.filter and not self.filter.allows(token_id, self.output):
            return False
        if self.budget and (forced := self.budget.forced_tokens()) and token_id not in forced:
            return False
        if matcher := self.matcher:
            # EOS arrives here only under `ignore_eos`. The matcher must not consume it.
            fits = matcher.is_accepting() if token_id in self.eos_ids else matcher.try_consume_tokens([token_id])
            if not fits:
                matcher.compute_bitmask()  # a broken lexer refuses tokens too, and only a mask reveals that
                if not matcher.is_error():  # `fill` reports an error, with its reason
                    return False
        if self.budget:
            self.budget.advance(token_id)
        self.output.append(token_id)
        return True

    def rollback(self, count: int) -> None:
        consumed = sum(self.output.pop() not in self.eos_ids for _ in range(count))
        if self.matcher and consumed:
            self.matcher.rollback(consumed)
        if self.budget:
            self.budget.rollback(count)

    def finish_mask(self, mask: Mask) -> bool:
        """Apply the stop tokens, the filter and the budget to the grammar's mask. Returns False if no token is left."""
        if self.matcher is None:
            mask.fill(-1)
        elif self.stop_tokens is not None and self.matcher.is_accepting():
            mask |= self.stop_tokens
        if self.filter:
            self.filter.apply(mask, self.output)
        if self.budget and (forced := self.budget.forced_tokens()):
            mask &= mask_of(forced, self.vocab_size)
        return bool(mask.any())


class GrammarMatchers:
    """`table` returns each token's bytes. It is called only for a constraint that `needs_token_table`."""

    def __init__(self, vocab_size: int, eos_ids: Sequence[int], table: Callable[[], Sequence[bytes]]) -> None:
        self._vocab_size = vocab_size
        self._eos_ids = frozenset(eos_ids)
        self._table = table
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        threads = min(max(cores * 3 // 4, 1), MAX_THREADS)
        self._compiler = GrammarCompiler(lambda: ll_tokenizer(table(), vocab_size, eos_ids), max_copies=2 * threads - 1)
        self._filler = BitmaskFiller(threads)
        self._last_filter: TokenFilter | None = None

    def start(self, request: NewRequest) -> Future[Grammar]:
        constraint: Constraint = request.constraint
        state = GrammarMatcher(constraint, self._vocab_size, self._eos_ids)
        state.filter = self._filter(constraint)
        if constraint.thinking_budget:
            state.budget = BudgetTracker(constraint.thinking_budget, self._table())
        if constraint.source is None:
            ready: Future[Grammar] = Future()
            ready.set_result(state)
            return ready
        if not self._eos_ids.issuperset(request.stop_token_ids):
            state.stop_tokens = mask_of(request.stop_token_ids, self._vocab_size)
        return state.use(self._compiler.get(constraint.source))

    def fill(self, grammars: Sequence[Any], masks: Mask) -> Mapping[int, str | Restart]:
        states: Sequence[GrammarMatcher] = grammars
        rows = [(state.matcher, row) for row, state in enumerate(states) if state.matcher]
        rows.sort(key=lambda pair: id(states[pair[1]].compiled))  # matchers that share a lexer go to the same thread
        self._filler.fill(rows, masks)
        failures: dict[int, str | Restart] = {}
        for row, state in enumerate(states):
            if state.matcher and state.compiled and state.matcher.is_error():
                state.compiled.has_failed = True
                if state.compiled.num_uses > 1:  # another request may have broken the lexer
                    failures[row] = partial(self._restart_alone, state)
                else:
                    failures[row] = f"The grammar cannot continue: {error_message(state.matcher)}."
            elif (state.filter or state.budget or state.stop_tokens is not None) and not state.finish_mask(masks[row]):
                failures[row] = NO_ALLOWED_TOKEN
        return failures

    def close(self) -> None:
        self._compiler.close()
        self._filler.close()

    def _restart_alone(self, state: GrammarMatcher) -> Future[Grammar]:
        """Repeat the request's work so far with a lexer of its own. If that fails too, the request is at fault."""
        assert state.constraint.source
        consumed = [token_id for token_id in state.output if token_id not in self._eos_ids]
        return state.use(self._compiler.compile(state.constraint.source, consumed))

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
