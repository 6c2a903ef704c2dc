"""What the tests of the commands feed to their readers."""

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

fuzz = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))

numbers = st.integers(-2, 70) | st.sampled_from(
    [0.5, 1e-30, 1e-320, 1e38, 1e308, -1e308, 2**31, 2**63, -(2**63), 10**30]
)
texts = st.sampled_from(["", "a", "1", "nan", "<s>", "<think>", "\0", "{", "é\u2028🌶", "a\ud800"]) | st.text(max_size=5)
scalars = st.none() | st.booleans() | numbers | texts


def json_values(keys=texts):
    return st.recursive(
        scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3), max_leaves=6
    )


def spliced(*pieces):
    """Texts, or bytes, that are made of a format's own pieces."""
    return st.lists(st.sampled_from(pieces), max_size=24).map(pieces[0][:0].join)
