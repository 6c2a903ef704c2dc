"""The regular expressions by which a checkpoint's or an adapter's settings pick out modules."""

import math
import re

import regex

MOST_REPEATS = 10_000
SECONDS = 1.0
"""A sound pattern takes microseconds on a module's name. One that backtracks can take years."""


class Pattern:
    """Python's syntax, run by `regex`, which can give up.

    A `ValueError` starts with `origin`, the words that lead up to the pattern, such as "config.json has, in targets,".
    """

    def __init__(self, text: str, origin: str) -> None:
        self._named = f"{origin} the pattern {text!r:.80}"
        try:
            re.compile(text)
            # `regex` writes out each counted repeat, and nested ones multiply.
            if math.prod(max(int(count), 1) for count in re.findall(r"\{(\d+)", text)) > MOST_REPEATS:
                raise OverflowError("it repeats too often")
            self._compiled = regex.compile(text)
        except (re.error, regex.error, ValueError, OverflowError, RecursionError) as error:
            raise ValueError(f"{self._named}, which is no valid regular expression ({error}).") from None

    def matches(self, name: str) -> bool:
        """From the start of the name."""
        try:  # holding the GIL, or a wait to get it back would count against the pattern
            return self._compiled.match(name, timeout=SECONDS, concurrent=False) is not None
        except TimeoutError:
            raise ValueError(f"{self._named}, which takes too long to match {name}. Simplify it.") from None
