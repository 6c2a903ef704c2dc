"""Compiles grammars on other threads, and keeps those that were used last."""

from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from weakref import WeakSet

from llguidance import LLMatcher, LLTokenizer

from crosswind.text.grammar.checker import Source
from crosswind.text.grammar.token_table import new_matcher

THREADS = 4
KEPT_GRAMMARS = 64
SECONDS_FOR_LANES = 0.25
USES_OF_A_LANE = 512


class Lane:
    """One compilation of a grammar. Its copies cost microseconds, but share its lexer.

    They gain from the states that the lexer builds as it goes, but take turns at its lock. So a grammar that many
    requests use at once is compiled several times. The states only grow, so after a while a lane is replaced.
    """

    def __init__(self, matcher: Future[LLMatcher]) -> None:
        self.matcher = matcher
        self.users: WeakSet[object] = WeakSet()
        self.uses_left = USES_OF_A_LANE


class Compiler:
    """One thread makes every call."""

    def __init__(self, make_tokenizer: Callable[[], LLTokenizer], max_lanes: int) -> None:
        self._threads = ThreadPoolExecutor(THREADS, "crosswind-grammar")
        self._tokenizer = self._threads.submit(make_tokenizer)
        self._max_lanes = max_lanes
        self._lanes: OrderedDict[str, list[Lane]] = OrderedDict()  # least recently used first

    def lane(self, source: Source) -> Lane:
        """The one with the fewest users. Its matcher may not be ready yet."""
        lanes = self._lanes[source.text] = [lane for lane in self._lanes.pop(source.text, ()) if lane.uses_left > 0]
        if len(self._lanes) > KEPT_GRAMMARS:
            self._lanes.popitem(last=False)
        lane = min(lanes, key=lambda lane: len(lane.users), default=None)
        worth_another = len(lanes) < self._max_lanes and len(lanes) * source.seconds < SECONDS_FOR_LANES
        if lane is None or (lane.users and worth_another):
            lane = Lane(self._threads.submit(self._compile, source.text))
            lanes.append(lane)
        lane.uses_left -= 1
        return lane

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _compile(self, text: str) -> LLMatcher:
        return new_matcher(self._tokenizer.result(), text)
