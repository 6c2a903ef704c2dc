import re

from hypothesis import given, settings
from hypothesis import strategies as st

from crosswind.text.stop_strings import StopStrings
from crosswind.text.tools.reasoning import Reasoning, ReasoningState


def cut_by_definition(text, stops, include_stop, passed_over):
    for end in range(passed_over + 1, len(text) + 1):
        for stop in stops:
            if text[:end].endswith(stop):
                return text[: end if include_stop else end - len(stop)], stop
    return text, None


@settings(max_examples=500, derandomize=True, deadline=None)
@given(
    pieces=st.lists(st.text("abc", max_size=3), max_size=8),
    stops=st.lists(st.text("abc", min_size=1, max_size=4), min_size=1, max_size=3),
    include_stop=st.booleans(),
    disabled=st.integers(0, 3),
)
def test_any_split_of_a_text_is_cut_at_the_stop_that_ends_first(pieces, stops, include_stop, disabled):
    finder, shown, stop = StopStrings(stops, include_stop), "", None
    for index, piece in enumerate(pieces):
        text, stop = finder.feed(piece, enabled=index >= disabled)
        shown += text
        if stop:
            break
        assert len("".join(pieces[: index + 1])) - len(shown) < max(map(len, stops))
    expected = cut_by_definition("".join(pieces), stops, include_stop, len("".join(pieces[:disabled])))
    assert (shown + finder.flush(), stop) == expected


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    text=st.lists(st.sampled_from(["<think>", "</think>", "\n", "a", "<"]), max_size=8).map("".join),
    stops=st.lists(st.sampled_from(["a", "\n", ">a", "<", "a<"]), min_size=1, max_size=2),
    include_stop=st.booleans(),
    state=st.sampled_from([ReasoningState.OPEN, ReasoningState.POSSIBLE]),
    size=st.integers(1, 9),
)
def test_stop_strings_begin_after_the_reasoning_however_it_is_split(text, stops, include_stop, state, size):
    finder, shown, stop = StopStrings(stops, include_stop, Reasoning(state)), "", None
    for start in range(0, len(text), size):
        piece, stop = finder.feed(text[start : start + size], last=start + size >= len(text))
        shown += piece
        if stop:
            break
    opening = "" if state is ReasoningState.OPEN else r"\s*<think>"
    reasoning = re.match(rf"(?s)({opening}.*?(</think>\s*|\Z))?", text)[0]
    answer, expected_stop = cut_by_definition(text.removeprefix(reasoning), stops, include_stop, 0)
    assert (shown + finder.flush(), stop) == (reasoning + answer, expected_stop)
