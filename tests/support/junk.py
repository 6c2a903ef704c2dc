"""Whatever a Python caller might pass by mistake, as a Hypothesis strategy."""

from decimal import Decimal
from fractions import Fraction

import numpy as np
import torch
from hypothesis import strategies as st

ODD = [
    *(np.array(1), np.array([1, 2]), np.array([]), np.array([[1.5]]), np.array(["a"]), np.float16("nan"), np.uint8(3)),
    *(torch.tensor(1), torch.tensor([1, 2]), np.True_, Decimal("0.5"), Fraction(10**400), 1j),
    *(10**400, b"a", range(3), len, dict, ..., "\ud800", "never", "high", "auto", "7"),
]
SCALARS = st.none() | st.booleans() | st.integers(-2, 9) | st.integers() | st.floats() | st.text(max_size=3)
KEYS = st.sampled_from(["json", "regex", "choice", "reasoning", "prompt", "prompt_token_ids", "method", "top_k", "7"])
JUNK = st.recursive(
    SCALARS | st.sampled_from(ODD),
    lambda inner: st.lists(inner, max_size=3) | st.tuples(inner) | st.dictionaries(KEYS | SCALARS, inner, max_size=2),
    max_leaves=4,
)


def keywords(names):
    return st.dictionaries(st.sampled_from(list(names)), JUNK, max_size=2)
