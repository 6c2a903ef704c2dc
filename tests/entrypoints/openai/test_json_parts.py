import json

from hypothesis import given
from hypothesis import strategies as st

from crosswind.entrypoints.openai.json_parts import PART_BYTES, LazyText, json_parts, object_parts
from tests.support.any_input import fuzz

TEXTS = st.text(st.sampled_from('a\0"\\\n你'), max_size=4)
VALUES = st.recursive(
    st.none() | st.integers(-9, 9) | TEXTS,
    lambda inner: st.lists(inner, max_size=9) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=30,
)


def lazy(value):
    if isinstance(value, dict):
        return {name: lazy(item) for name, item in value.items()}
    if isinstance(value, list):
        return map(lazy, value)
    return LazyText(value) if isinstance(value, str) else value


@fuzz
@given(VALUES)
def test_the_parts_are_the_json_of_the_value(value):
    assert json.loads(b"".join(json_parts(lazy(value)))) == value
    assert json.loads(b"".join(object_parts([("a", lazy(value)), ("b", value)]))) == {"a": value, "b": value}


def test_a_part_is_small_whatever_the_size_of_the_items():
    for item, count in ((7, 100_000), ("x" * 10_000, 1000)):
        assert max(map(len, json_parts({"items": iter([item] * count)}))) < 2 * PART_BYTES
