"""Sound settings with a few values spoilt, as the tests of a model's files feed them to their readers."""

import copy
import math

from hypothesis import strategies as st

from tests.support.any_input import json_values

MISSING = "<missing>"
AWKWARD = [MISSING, None, True, False, "false", "32", [], {}, -1, 0, 1, 2, 3, 0.5, 1e-29, 1e29, math.inf, math.nan]
HUGE = [1024, 2**24, 2**31, 2**63, 10**30, 10**400]
values = st.sampled_from(AWKWARD) | st.sampled_from(HUGE) | json_values()


def paths(settings, path=()):
    """The way to each value, however deep."""
    entries = settings.items() if isinstance(settings, dict) else enumerate(settings) if type(settings) is list else ()
    for key, value in entries:
        yield (*path, key)
        yield from paths(value, (*path, key))


def changed(settings, changes):
    settings = copy.deepcopy(settings)
    for path, value in changes:
        if path in set(paths(settings)):  # an earlier change may have taken it away
            table = settings
            for key in path[:-1]:
                table = table[key]
            if value == MISSING:
                del table[path[-1]]
            else:
                table[path[-1]] = copy.deepcopy(value)
    return settings


def spoilt(settings, values=values):
    """Only keys that are there get spoilt, so give an optional one as None."""
    changes = st.lists(st.tuples(st.sampled_from(list(paths(settings))), values), min_size=1, max_size=3)
    return changes.map(lambda changes: changed(settings, changes))


def assert_names_a_cause(error, *words):
    """A `ValueError` that escapes from numpy or `int()` has none of our words."""
    assert any(word in str(error) for word in words), error
