"""Compiles grammars on other threads, and caches the most recently used ones."""

from collections import OrderedDict
from collections.abc import Callable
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


@dataclass
class CompiledGrammar:
    """Each request copies `matcher`. A copy takes microseconds, and shares the lexer and its cache of states.

    The lexer has a lock, so a grammar that many requests use at once is compiled several times. Its cache only grows,
    so a compilation is replaced after `MAX_USES` requests.
    """

    matcher: Future[LLMatcher]
    users: WeakSet[object] = field(default_factory=WeakSet)
    uses_left: int = MAX_USES


class GrammarCompiler:
    """Not thread-safe. It keeps up to `max_copies` compilations of each grammar."""

    def __init__(self, make_tokenizer: Callable[[], LLTokenizer], max_copies: int) -> None:
        self._threads = ThreadPoolExecutor(THREADS, "crosswind-grammar")
        self._tokenizer = self._threads.submit(make_tokenizer)
        self._max_copies = max_copies
        self._cache: OrderedDict[str, list[CompiledGrammar]] = OrderedDict()  # least recently used first

    def get(self, grammar: CheckedGrammar) -> CompiledGrammar:
        """The compilation with the fewest users. Its matcher may not be ready yet."""
        copies = self._cache[grammar.text] = [copy for copy in self._cache.pop(grammar.text, ()) if copy.uses_left > 0]
        if len(self._cache) > CACHED_GRAMMARS:
            self._cache.popitem(last=False)
        compiled = min(copies, key=lambda copy: len(copy.users), default=None)
        may_add = len(copies) < self._max_copies and len(copies) * grammar.compile_seconds < MAX_SECONDS_FOR_COPIES
        if compiled is None or (compiled.users and may_add):
            compiled = CompiledGrammar(self._threads.submit(self._compile, grammar.text))
            copies.append(compiled)
        compiled.uses_left -= 1
        return compiled

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _compile(self, text: str) -> LLMatcher:
        return new_matcher(self._tokenizer.result(), text)
