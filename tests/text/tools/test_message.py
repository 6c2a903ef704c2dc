"""A reply means the same however it is split, and wherever it is cut off."""

import itertools
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from crosswind.text.tools.forced import NAMED_CALL, REQUIRED_CALLS
from crosswind.text.tools.incremental import IncrementalParser
from crosswind.text.tools.message import MessageParser
from crosswind.text.tools.reasoning import Reasoning, ReasoningState
from tests.support.tool_formats import parser_of

HERMES = parser_of("hermes")
READERS = {
    "hermes": lambda: HERMES.reader(["f", "g"]),
    "llama": lambda: parser_of("llama3_json").reader(["f", "g"]),
    "required": lambda: REQUIRED_CALLS.reader(["f", "g"]),
    "named": lambda: NAMED_CALL.reader(["f"]),
    "none": lambda: None,
}
AWKWARD = r'{"s": "</tool_call> } \" \\", "deep": [{"a": {}}, -1.5e3, "你🌶"]}'
F, G = ("f", '{"id":42}'), ("g", "{}")
FRAGMENTS = st.sampled_from(
    [
        *("<tool_call>", "</tool_call>", "<think>", "</think>", "<|python_tag|>", '{"name": "f", "arguments": '),
        *('{"name":"g"', '{"arguments":', '"parameters":', '"name"', "{}", "word" * 70, r"\ud800", *'{}[]",:;\\< \n'),
    ]
)
STRINGS = FRAGMENTS | st.text(max_size=4)
VALUES = st.recursive(
    st.none() | st.integers() | STRINGS, lambda inner: st.lists(inner) | st.dictionaries(STRINGS, inner), max_leaves=5
)
CUTS = st.lists(st.integers(0, 2000), max_size=20)


def tagged(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def bare(name, arguments):
    return f'{{"name": "{name}", "parameters": {arguments}}}'


CASES = [  # the parser, the text, and then its reasoning, content and calls. None stands for the text itself.
    ("hermes", '<tool_call>{"name":"f","arguments":{"id":42}}</tool_call>', "", "", [F]),
    ("hermes", f"Let me see.\n\n{tagged(*F)}\n{tagged(*G)}\n", "", "Let me see.", [F, G]),
    ("hermes", f"{tagged('f', AWKWARD)} Done. ", "", " Done. ", [("f", AWKWARD)]),
    ("hermes", '<tool_call>{"arguments": {"a":"é"}, "name": "f"}</tool_call>', "", "", [("f", '{"a": "é"}')]),
    ("hermes", r'<tool_call>{"name": "f", "arguments": "{\"a\": 1}"}', "", "", [("f", '{"a": 1}')]),
    ("hermes", '<tool_call>{"name": "g"}</tool_call>', "", "", [G]),
    ("hermes", '<tool_call>{"name": "g", "arguments": {}, "id": "1"}</tool_call>', "", "", [G]),
    ("hermes", '<tool_call>{"name": "f", "arguments": {"a": [1}</tool_call>', "", "", [("f", '{"a": [1}')]),
    ("hermes", f"<tool_call>no{tagged(*G)}", "", "<tool_call>no", [G]),
    ("hermes", ' a < b <tool_calls> <tool_call>{"name": 5}</tool_call> <tool_ ', "", None, []),
    ("hermes", f"<think>\nTry {tagged(*F)}?\n</think>\n\n{tagged(*G)}", f"Try {tagged(*F)}?", "", [G]),
    ("hermes", f"<think>I need the table.\n{tagged(*F)}{tagged(*G)}", "I need the table.", "", [F, G]),
    ("hermes", f"<think>Use <tool_call>. {tagged(*F)} Done.", "Use <tool_call>.", " Done.", [F]),
    ("hermes", "<think>Use <tool_call> tags ", "Use <tool_call> tags", "", []),
    ("hermes", tagged("f", '{"a":\n"north\nquay\\"\t\x01"}'), "", "", [("f", '{"a":\n"north\\nquay\\"\\t\\u0001"}')]),
    ("llama", f"<|python_tag|>{bare(*F)}; {bare('g', AWKWARD)}", "", "", [F, ("g", AWKWARD)]),
    ("llama", 'So: {"type": "function", "name": "g", "parameters": {}} Well?', "", "So: Well?", [G]),
    ("llama", '{"name": "Ann", "parameters": {}} {"age": 3} if (a) { b; } <|python_tag|>f()', "", None, []),
    ("required", '[ {"name":"f","arguments":{"id":42}} ,\n{"name": "g", "arguments": {} }]', "", "", [F, G]),
    ("named", f"<think>Hm.</think>\n{AWKWARD}", "Hm.", "", [("f", AWKWARD)]),
    ("none", "\n<think>\n\n</think>\n\nYes. </think> ", "", "Yes. </think> ", []),
    ("none", "<think>a </thin b", "a </thin b", "", []),
    ("none", " <thinker> uses <think> and </think>", "", None, []),
]


def read(kind, pieces, state=ReasoningState.POSSIBLE, parallel=True):
    """Adds the deltas up as a client does."""
    reader = MessageParser(Reasoning(state), READERS[kind](), parallel, HERMES.markers if kind == "hermes" else ())
    reasoning, content, calls = "", "", []
    for index, piece in enumerate(pieces, 1):
        delta = reader.read(piece, last=index == len(pieces))
        reasoning, content = reasoning + delta.reasoning, content + delta.content
        for call in delta.calls:
            if call.name is not None:
                calls.append((call.name, ""))
            assert call.index == len(calls) - 1
            calls[-1] = (calls[-1][0], calls[-1][1] + call.arguments)
    return reasoning, content, calls


@pytest.mark.parametrize(("kind", "text", "reasoning", "content", "calls"), CASES)
def test_every_split_gives_the_same_message(kind, text, reasoning, content, calls):
    expected = (reasoning, text if content is None else content, calls)
    for pieces in ([text], [*text, ""], *([text[:cut], text[cut:]] for cut in range(len(text)))):
        assert read(kind, pieces) == expected, pieces


@pytest.mark.parametrize(("kind", "text"), [case[:2] for case in CASES])
def test_a_reply_cut_off_anywhere_reads_the_same_streamed_and_whole(kind, text):
    for end in range(1, len(text)):
        cut = text[:end]
        assert read(kind, [cut[start : start + 3] for start in range(0, end, 3)]) == read(kind, [cut])


def test_a_call_that_is_cut_off_loses_nothing():
    text = tagged("f", AWKWARD)
    opening = text.index(AWKWARD)
    for end in range(1, len(text)):
        expected = (text[:end], []) if end <= opening else ("", [("f", AWKWARD[: end - opening])])
        assert read("hermes", [text[:end]])[1:] == expected
        reader = MessageParser(Reasoning(), READERS["hermes"]())
        reader.read(text[:end], last=True)
        assert reader.has_complete_calls == (end >= opening + len(AWKWARD))


def split(text, cuts):
    places = sorted(cut % (len(text) + 1) for cut in cuts)
    return [text[start:end] for start, end in itertools.pairwise([0, *places, len(text)])]


@pytest.mark.parametrize("kind", READERS)
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.lists(FRAGMENTS | st.text(max_size=2), max_size=24).map("".join), CUTS, st.sampled_from(ReasoningState))
def test_any_jumble_reads_the_same_however_it_is_split_and_loses_no_text(kind, text, cuts, state):
    reasoning, content, calls = read(kind, [text], state)
    assert read(kind, split(text, cuts), state) == (reasoning, content, calls)
    if not calls and kind in ("hermes", "llama", "none"):
        assert state is not ReasoningState.CLOSED or content == text
        before, after = (re.sub(r"</?think>|\s", "", each) for each in (text, f"{reasoning}</think>{content}"))
        assert before == after


@pytest.mark.parametrize(("kind", "write"), [("hermes", tagged), ("llama", bare)])
@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(st.lists(st.dictionaries(STRINGS, VALUES, max_size=3), min_size=1, max_size=3), st.booleans(), CUTS)
def test_any_arguments_arrive_as_they_were_written(kind, write, objects, ensure_ascii, cuts):
    calls = [("f", json.dumps(arguments, ensure_ascii=ensure_ascii)) for arguments in objects]
    text = "Well.\n" + "\n".join(write(*call) for call in calls)
    assert read(kind, split(text, cuts)) == ("", "Well.", calls)


@pytest.mark.parametrize(("kind", "opening"), [("llama", '{"type":'), ("hermes", '<tool_call>{"id":{"\\"')])
def test_an_opening_that_is_repeated_without_end_is_not_read_over_and_over(kind, opening, monkeypatch):
    looks, peek = itertools.count(), IncrementalParser.peek
    monkeypatch.setattr(IncrementalParser, "peek", lambda scanner: (next(looks), peek(scanner))[1])
    text = opening * 300
    assert read(kind, [text]) == ("", text, [])
    assert next(looks) < 3 * len(text)


def test_text_and_arguments_are_passed_on_as_they_come():
    reader = MessageParser(Reasoning(ReasoningState.OPEN), READERS["hermes"]())
    assert reader.read("Well", False).reasoning == "Well"
    assert reader.read("</think>One moment <to", False).content == "One moment"
    (call,) = reader.read('ol_call>{"name": "f", "arguments": {"a": "lo', False).calls
    assert (call.name, call.arguments) == ("f", '{"a": "lo')


def test_without_parallel_calls_only_the_first_is_kept():
    assert read("hermes", [*tagged(*F), tagged(*G)], parallel=False) == ("", "", [F])


def test_half_a_surrogate_pair_stays_an_escape():
    ((_, arguments),) = read("llama", [r'{"parameters": {"a": "\ud800"}, "name": "f"}'])[2]
    assert json.loads(arguments.encode()) == {"a": "\ud800"}


@pytest.mark.parametrize("arguments", ['{"a": NaN}', r'{"a": "\d"}'])
def test_arguments_that_are_not_strict_json_do_not_count_as_complete(arguments):
    reader = MessageParser(Reasoning(), READERS["hermes"]())
    assert reader.read(tagged("f", arguments), last=True).calls and not reader.has_complete_calls


def test_a_call_of_a_tool_that_is_not_allowed_is_dropped():
    reader = MessageParser(Reasoning(), READERS["hermes"](), allowed=["g"])
    (call,) = reader.read(tagged(*F) + tagged(*G), last=True).calls
    assert (call.index, call.name, call.arguments) == (0, *G)
