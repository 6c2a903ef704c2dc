"""The engine's `Grammars`: each constrained request's place in its grammar, and the masks that follow from it."""

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

from llguidance import LLMatcher

from crosswind.engine.grammar import Grammar
from crosswind.engine.messages import NewRequest
from crosswind.text.grammar.compiler import Compiler, Lane
from crosswind.text.grammar.constraint import Constraint
from crosswind.text.grammar.filler import Filler
from crosswind.text.grammar.token_filter import Mask, TokenFilter, mask_of
from crosswind.text.grammar.token_table import complaint, ll_tokenizer

MAX_THREADS = 16
DEAD_END = "No token is left to draw: the grammar, allowed_token_ids and bad_words together rule out every one."


class GrammarMatcher:
    """One request's place."""

    __slots__ = ("__weakref__", "eos_ids", "filter", "lane", "matcher", "other_stops", "output")

    def __init__(self, eos_ids: frozenset[int], token_filter: TokenFilter | None) -> None:
        self.eos_ids = eos_ids
        self.filter = token_filter
        self.output: list[int] = []
        self.lane: Lane | None = None
        self.matcher: LLMatcher | None = None
        self.other_stops: Mask | None = None
        """The request's own stop tokens, which may come wherever EOS may."""

    def advance(self, token_id: int) -> bool:
        if self.filter and not self.filter.allows(token_id, self.output):
            return False
        if matcher := self.matcher:
            # An EOS that does not end the request is being ignored, so the grammar does not hear of it either.
            fits = matcher.is_accepting() if token_id in self.eos_ids else matcher.try_consume_tokens([token_id])
            if not fits:
                return False
        self.output.append(token_id)
        return True

    def rollback(self, count: int) -> None:
        heard = sum(self.output.pop() not in self.eos_ids for _ in range(count))
        if self.matcher and heard:
            self.matcher.rollback(heard)

    def finish_mask(self, mask: Mask) -> bool:
        """Given what the grammar allows, if there is one. False if nothing is left."""
        if self.matcher is None:
            mask.fill(-1)
        elif self.other_stops is not None and self.matcher.is_accepting():
            mask |= self.other_stops
        if self.filter:
            self.filter.narrow(mask, self.output)
        return bool(mask.any())


class GrammarMatchers:
    """`table` gives the bytes of the tokens. It is called once, on another thread, when a grammar first needs it."""

    def __init__(self, vocab_size: int, eos_ids: Sequence[int], table: Callable[[], Sequence[bytes]]) -> None:
        self._vocab_size = vocab_size
        self._eos_ids = frozenset(eos_ids)
        self._make_tokenizer = lambda: ll_tokenizer(table(), vocab_size, eos_ids)
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self._threads = min(max(cores * 3 // 4, 1), MAX_THREADS)
        self._compiler: Compiler | None = None
        self._filler = Filler(self._threads)
        self._last_filter: TokenFilter | None = None

    def start(self, request: NewRequest) -> Future[Grammar]:
        constraint: Constraint = request.constraint
        guide = GrammarMatcher(self._eos_ids, self._filter(constraint))
        ready: Future[Grammar] = Future()
        if constraint.source is None:
            ready.set_result(guide)
            return ready
        if not self._eos_ids.issuperset(request.stop_token_ids):
            guide.other_stops = mask_of(request.stop_token_ids, self._vocab_size)
        self._compiler = self._compiler or Compiler(self._make_tokenizer, max_lanes=2 * self._threads - 1)
        guide.lane = self._compiler.lane(constraint.source)
        guide.lane.users.add(guide)
        guide.lane.matcher.add_done_callback(partial(_begin, [(guide, ready)]))
        return ready

    def fill(self, grammars: Sequence[Any], masks: Mask) -> Mapping[int, str]:
        guides: Sequence[GrammarMatcher] = grammars
        rows = [(guide.matcher, row) for row, guide in enumerate(guides) if guide.matcher]
        rows.sort(key=lambda pair: id(guides[pair[1]].lane))  # so that those that share a lexer share a thread
        self._filler.fill(rows, masks)
        failures = {}
        for row, guide in enumerate(guides):
            if guide.matcher and guide.lane and guide.matcher.is_error():
                guide.lane.uses_left = 0  # the fault may lie in the shared lexer
                failures[row] = f"The grammar cannot go on: {complaint(guide.matcher)}."
            elif (guide.filter or guide.other_stops is not None) and not guide.finish_mask(masks[row]):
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


def _begin(waiting: list[tuple[GrammarMatcher, Future[Grammar]]], compiled: Future[LLMatcher]) -> None:
    guide, ready = waiting.pop()  # a future keeps its callbacks for good, and this one must not keep the guide
    if ready.set_running_or_notify_cancel():
        try:
            guide.matcher = compiled.result().deep_copy()
        except Exception as error:
            ready.set_exception(error)
        else:
            ready.set_result(guide)
