"""Implements the engine's `Grammars`: tracks each request's position in its grammar, and fills the bitmasks."""

import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from crosswind.engine.grammar import Grammar, Restart, report_refusal
from crosswind.engine.messages import NewRequest
from crosswind.text.grammar.bitmask import BitmaskFiller, Mask, Row, compute_mask, mask_of
from crosswind.text.grammar.compiler import CompiledGrammar, GrammarCompiler
from crosswind.text.grammar.constraint import Constraint
from crosswind.text.grammar.length_masks import LengthMasks, StringMask
from crosswind.text.grammar.slow_masks import SlowMaskPool
from crosswind.text.grammar.thinking_budget import BudgetTracker
from crosswind.text.grammar.token_filter import TokenFilter
from crosswind.text.grammar.token_table import error_message, ll_tokenizer

MAX_THREADS = 16
MAX_FILL_SECONDS = 0.04  # in an engine that several clients share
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
        self.num_submitted = self.num_prepared = 0
        """Calls of `prepare_mask`. While they differ, the object belongs to another thread."""
        self.prepared_mask: Mask | None = None
        self.can_derive_masks = bool(constraint.source and constraint.source.can_derive_masks)
        self.can_roll_back = not constraint.source or constraint.source.can_roll_back
        self.string_mask: StringMask | None = None
        """Near a string's `maxLength`, the mask from which the next ones are derived."""
        self.refusal: str | None = None
        """The request's error, if `prepare_mask` was given a forbidden token."""

    @property
    def is_slow(self) -> bool:
        return self.compiled is not None and time.monotonic() < self.compiled.slow_until

    def use(self, compiled: CompiledGrammar) -> Future[Grammar]:
        """The future gives this object, once it has its own copy of the compiled matcher."""
        ready: Future[Grammar] = Future()
        self.compiled, self.prepared_mask = compiled, None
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
        self.prepared_mask = None
        return True

    def prepare_mask(self, token_ids: Sequence[int]) -> Grammar:
        assert self.matcher
        start = len(self.output)
        if not all(map(self.advance, token_ids)):
            self.refusal = report_refusal(self.output[:start], token_ids)
        self.prepared_mask = compute_mask(self.matcher)
        self.num_prepared += 1
        return self

    def rollback(self, count: int) -> None:
        consumed = sum(self.output.pop() not in self.eos_ids for _ in range(count))
        if self.budget:
            self.budget.rollback(count)
        if self.string_mask and self.string_mask.output_length > len(self.output):
            self.string_mask = None
        if self.matcher and consumed:
            self.matcher.rollback(consumed)
            # llguidance keeps its last mask through a rollback. It reuses that mask in the same lexer state after the
            # same number of terminals, even if those terminals differ. So replace the draft's mask with this place's.
            if not self.string_mask:  # otherwise the drafts' masks were derived, and all lie in this string
                self.matcher.compute_bitmask()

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
    """`table` returns each token's bytes. It is called only for a constraint that `needs_token_table`.

    If `is_shared`, the engine serves several clients, and one's masks must not delay the steps of the others.
    """

    def __init__(
        self, vocab_size: int, eos_ids: Sequence[int], table: Callable[[], Sequence[bytes]], is_shared: bool = False
    ) -> None:
        self._max_fill_seconds = MAX_FILL_SECONDS if is_shared else math.inf
        self._vocab_size = vocab_size
        self._eos_ids = frozenset(eos_ids)
        self._table = table
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        threads = min(max(cores * 3 // 4, 1), MAX_THREADS)
        self._compiler = GrammarCompiler(partial(self._make_tokenizer, eos_ids), max_copies=2 * threads - 1)
        self._filler = BitmaskFiller(threads)
        self._slow_masks = SlowMaskPool(threads)
        self._length_masks: LengthMasks | None = None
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

    def prepare(self, grammar: Any, token_ids: Sequence[int]) -> Future[Grammar]:
        state: GrammarMatcher = grammar
        assert state.compiled
        state.num_submitted += 1
        return self._slow_masks.submit(state.compiled, partial(state.prepare_mask, token_ids))

    def fill(self, grammars: Sequence[Any], masks: Mask) -> Mapping[int, str | Restart]:
        states: Sequence[GrammarMatcher] = grammars
        late = self._fill_in_time(states, masks)
        failures: dict[int, str | Restart] = {}
        for row, state in enumerate(states):
            if row in late:
                masks[row] = -1  # the token that is sampled here will be dropped
                failures[row] = partial(self.prepare, state, ())
            elif state.refusal:
                failures[row] = state.refusal
            elif state.matcher and state.compiled and state.matcher.is_error():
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
        self._slow_masks.close()

    def _make_tokenizer(self, eos_ids: Sequence[int]) -> LLTokenizer:
        """It runs on the compiler's thread, before the first grammar is ready."""
        tokenizer = ll_tokenizer(table := self._table(), self._vocab_size, eos_ids)
        with suppress(ValueError):  # the vocabulary lacks a token, so llguidance computes every mask
            self._length_masks = LengthMasks(tokenizer, table)
        return tokenizer

    def _fill_in_time(self, states: Sequence[GrammarMatcher], masks: Mask) -> set[int]:
        """Write the grammars' own masks. Returns the rows whose masks are not ready, or for which no time was left."""
        late: set[int] = set()
        by_grammar: dict[CompiledGrammar, list[Row]] = {}
        length_masks = self._length_masks
        for row, state in enumerate(states):
            if state.num_prepared < state.num_submitted:
                late.add(row)
            elif state.prepared_mask is not None:
                masks[row] = state.prepared_mask[: masks.shape[1]]
            elif length_masks and state.string_mask and length_masks.fill(state.string_mask, state.output, masks[row]):
                continue
            elif state.matcher and state.compiled:
                by_grammar.setdefault(state.compiled, []).append((state.matcher, row))
        # Matchers that share a lexer go to the same thread. A grammar with many rows comes last, so that it is late.
        rows = [row for group in sorted(by_grammar.values(), key=len) for row in group]
        deadline = time.perf_counter() + self._max_fill_seconds
        left_over = self._filler.fill(rows, masks, deadline)
        if rows and time.perf_counter() > deadline:
            self._slow_masks.mark_slow(by_grammar, self._max_fill_seconds / len(rows))
        late.update(row for _, row in left_over)
        for matcher, row in rows:
            if length_masks and (state := states[row]).can_derive_masks and row not in late:
                state.string_mask = length_masks.find(matcher, masks[row], state.output)
        return late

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
