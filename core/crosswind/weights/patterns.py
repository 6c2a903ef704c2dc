"""The regular expressions by which a checkpoint's or an adapter's settings select modules."""

import math
import re

import regex

MAX_REPEATS = 10_000
TIMEOUT_SECONDS = 1.0
"""A normal pattern takes microseconds on a module's name. One that backtracks can take years."""


class Pattern:
    """A pattern in Python's syntax. It is matched by the `regex` package, which has a timeout.

    A `ValueError` starts with `origin`, the words that lead up to the pattern, such as "config.json has, in targets,".
    """

    def __init__(self, text: str, origin: str) -> None:
        self._description = f"{origin} the pattern {text!r:.80}"
        try:
            re.compile(text)
            # `regex` expands each counted repeat in memory, and nested repeats multiply.
            if math.prod(max(int(count), 1) for count in re.findall(r"\{(\d+)", text)) > MAX_REPEATS:
                raise OverflowError("it repeats too often")
            self._compiled = regex.compile(text)
        except (re.error, regex.error, ValueError, OverflowError, RecursionError) as error:
            raise ValueError(f"{self._description}, which is no valid regular expression ({error}).") from None

    def matches(self, name: str) -> bool:
        """Whether it matches at the start of the name."""
        try:  # keep the GIL: the wait to get it back would count towards the timeout
            return self._compiled.match(name, timeout=TIMEOUT_SECONDS, concurrent=False) is not None
        except TimeoutError:
            raise ValueError(f"{self._description}, which takes too long to match {name}. Simplify it.") from None
