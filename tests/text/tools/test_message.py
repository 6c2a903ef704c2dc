"""A reply means the same however it is split, and wherever it is cut off."""

import itertools
import json
import random

import pytest

from crosswind.text.tools.forced import ListedCalls, NamedCall
from crosswind.text.tools.message import MessageReader
from crosswind.text.tools.parsers import Hermes, Llama3Json
from crosswind.text.tools.reasoning import Thinking

READERS = {
    "hermes": lambda: Hermes().reader(["f", "g"]),
    "llama": lambda: Llama3Json().reader(["f", "g"]),
    "required": ListedCalls,
    "named": lambda: NamedCall("f"),
    "none": lambda: None,
}
AWKWARD = r'{"s": "</tool_call> } \" \\", "deep": [{"a": {}}, -1.5e3, "你🌶"]}'
F, G = ("f", '{"id":42}'), ("g", "{}")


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
    ("llama", f"<|python_tag|>{bare(*F)}; {bare('g', AWKWARD)}", "", "", [F, ("g", AWKWARD)]),
    ("llama", 'So: {"type": "function", "name": "g", "parameters": {}} Well?', "", "So: Well?", [G]),
    ("llama", '{"name": "Ann", "parameters": {}} {"age": 3} if (a) { b; } <|python_tag|>f()', "", None, []),
    ("required", '[ {"name":"f","arguments":{"id":42}} ,\n{"name": "g", "arguments": {} }]', "", "", [F, G]),
    ("named", f"<think>Hm.</think>\n{AWKWARD}", "Hm.", "", [("f", AWKWARD)]),
    ("none", "\n<think>\n\n</think>\n\nYes. </think> ", "", "Yes. </think> ", []),
    ("none", "<think>a </thin b", "a </thin b", "", []),
    ("none", " <thinker> uses <think> and </think>", "", None, []),
]


def read(kind, pieces, thinking=Thinking.POSSIBLE, parallel=True):
    """Adds the deltas up as a client does."""
    reader, reasoning, content, calls = MessageReader(thinking, READERS[kind](), parallel), "", "", []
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
        reader = MessageReader(Thinking.OVER, READERS["hermes"]())
        reader.read(text[:end], last=True)
        assert reader.has_whole_calls == (end >= opening + len(AWKWARD))


@pytest.mark.parametrize("kind", READERS)
def test_a_jumble_of_fragments_reads_the_same_under_random_splits(kind):
    rng = random.Random(0)
    fragments = [
        *("<tool_call>", "</tool_call>", "<think>", "</think>", "<|python_tag|>", '{"name": "f", "arguments": '),
        *('{"name":"g"', '"parameters":', '"name"', "{}", "word", r"\ud800", *'{}[]",:;\\< \n'),
    ]
    for _ in range(400):
        text, thinking = "".join(rng.choices(fragments, k=rng.randint(1, 14))), rng.choice(list(Thinking))
        cuts = [0, *sorted(rng.choices(range(len(text) + 1), k=rng.randint(1, 12))), len(text)]
        whole = read(kind, [text], thinking)
        assert read(kind, [text[a:b] for a, b in itertools.pairwise(cuts)], thinking) == whole, text
        if not whole[2] and thinking is Thinking.OVER and kind in ("hermes", "llama", "none"):
            assert whole[:2] == ("", text)


def test_text_and_arguments_are_passed_on_as_they_come():
    reader = MessageReader(Thinking.BEGUN, READERS["hermes"]())
    assert reader.read("Well", False).reasoning == "Well"
    assert reader.read("</think>One moment <to", False).content == "One moment"
    (call,) = reader.read('ol_call>{"name": "f", "arguments": {"a": "lo', False).calls
    assert (call.name, call.arguments) == ("f", '{"a": "lo')


def test_without_parallel_calls_only_the_first_is_kept():
    assert read("hermes", [*tagged(*F), tagged(*G)], parallel=False) == ("", "", [F])


def test_half_a_surrogate_pair_stays_an_escape():
    ((_, arguments),) = read("llama", [r'{"parameters": {"a": "\ud800"}, "name": "f"}'])[2]
    assert json.loads(arguments.encode()) == {"a": "\ud800"}
