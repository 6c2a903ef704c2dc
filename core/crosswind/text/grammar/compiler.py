"""Compiles grammars on other threads, and caches the most recently used ones."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from weakref import WeakSet

from llguidance import LLMatcher, LLTokenizer

from crosswind.text.grammar.checker import CheckedGrammar
from crosswind.text.grammar.token_table import new_matcher

THREADS = 4
CACHED_GRAMMARS = 64
MAX_SECONDS_FOR_COPIES = 0.25  # the compile time that may be spent on further compilations of one grammar
MAX_USES = 512


@dataclass(eq=False)
class CompiledGrammar:
    """Each request copies `matcher`. A copy takes microseconds, and shares the lexer and its cache of states.

    The lexer has a lock, so a grammar that many requests use at once is compiled several times. Its cache only grows,
    so a compilation is replaced after `MAX_USES` requests.
    """

    matcher: Future[LLMatcher]
    users: WeakSet[object] = field(default_factory=WeakSet)
    num_uses: int = 0
    has_failed: bool = False
    """A request that exceeds the lexer's limits leaves it unusable for all."""
    slow_until: float = 0.0
    """Until this `time.monotonic()`, its masks are computed by the `SlowMaskPool`."""


class GrammarCompiler:
    """Not thread-safe. It keeps up to `max_copies` compilations of each grammar."""

    def __init__(self, make_tokenizer: Callable[[], LLTokenizer], max_copies: int) -> None:
        self._threads = ThreadPoolExecutor(THREADS, "crosswind-grammar")
        self._make_tokenizer = make_tokenizer
        self._tokenizer: Future[LLTokenizer] | None = None  # slow to make, so it waits for the first grammar
        self._max_copies = max_copies
        self._cache: OrderedDict[str, list[CompiledGrammar]] = OrderedDict()  # least recently used first

    def get(self, grammar: CheckedGrammar) -> CompiledGrammar:
        """The compilation with the fewest users. Its matcher may not be ready yet."""
        cached = self._cache.pop(grammar.text, ())
        copies = self._cache[grammar.text] = [
            each for each in cached if each.num_uses < MAX_USES and not each.has_failed
        ]
        if len(self._cache) > CACHED_GRAMMARS:
            self._cache.popitem(last=False)
        compiled = min(copies, key=lambda copy: len(copy.users), default=None)
        may_add = len(copies) < self._max_copies and len(copies) * grammar.compile_seconds < MAX_SECONDS_FOR_COPIES
        if compiled is None or (compiled.users and may_add):
            compiled = self.compile(grammar)
            copies.append(compiled)
        return compiled

    def compile(self, grammar: CheckedGrammar, token_ids: Sequence[int] = ()) -> CompiledGrammar:
        """A new compilation outside the cache, whose matcher has consumed `token_ids`."""
        tokenizer = self._tokenizer = self._tokenizer or self._threads.submit(self._make_tokenizer)

        def run() -> LLMatcher:
            matcher = new_matcher(tokenizer.result(), grammar.text)
            for token_id in token_ids:
                matcher.compute_bitmask()  # only a mask renews the lexer's allowance of work
                matcher.consume_token(token_id)
            return matcher

        return CompiledGrammar(self._threads.submit(run))

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
