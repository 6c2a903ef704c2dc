"""Each format gives back the calls that were written in it, however the text is split."""

import json
import random
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from crosswind.backend.registry import installed
from crosswind.text.tools.formats import FORMATS
from crosswind.text.tools.incremental import IncrementalParser
from crosswind.text.tools.reasoning import REASONING_PARSERS, Reasoning, ReasoningState
from tests.support.any_input import fuzz, spliced
from tests.support.tool_formats import WRITERS, parser_of, read

CODE = "\n    if a < b:\n\tprint(\"</p>\", '\\n', {1: [2]})  # 你🌶\n\n"
ARGUMENTS = {"code": CODE, "zip": "0042", "word": "true", "empty": "", "count": 12, "share": -0.5, "is_on": False}
ARGUMENTS |= {"note": None, "edits": [{"old": CODE, "at": [1, None, True]}, {}]}
TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", type(None): ["string", "null"]}
SCHEMAS = {
    "edit": {"properties": {key: {"type": TYPES[type(value)]} for key, value in ARGUMENTS.items()}},
    "ls.a-b": {},
}
CALLS = [("edit", ARGUMENTS), ("ls.a-b", {})]


def decoded(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]


def test_every_format_has_a_writer():
    assert {parser_of(writer).formats for writer in WRITERS} == set(FORMATS.values())


@pytest.mark.parametrize("writer", WRITERS)
def test_the_calls_that_were_written_are_read_back(writer):
    parser, text = parser_of(writer), "One moment.\n\n" + WRITERS[writer](CALLS)
    _, content, calls, are_whole = whole = read(parser, SCHEMAS, [text])
    assert (content, decoded(calls), are_whole) == ("One moment.", CALLS, True)
    assert read(parser, SCHEMAS, [*text, ""]) == whole


@pytest.mark.parametrize("writer", WRITERS)
def test_a_call_may_be_split_or_cut_off_anywhere(writer):
    call = ("edit", {"code": "a\n", "count": 12, "edits": [1]})
    parser, text = parser_of(writer), WRITERS[writer]([call])
    for end in range(1, len(text)):
        _, content, calls, are_whole = whole = read(parser, SCHEMAS, [text[:end]])
        assert read(parser, SCHEMAS, re.findall("(?s).{1,3}", text[:end])) == whole
        assert decoded(read(parser, SCHEMAS, [text[:end], text[end:]])[2]) == [call]
        assert content == ("" if calls else text[:end])
        assert not are_whole or decoded(calls) == [call]


@pytest.mark.parametrize("writer", WRITERS)
def test_a_jumble_of_its_tags_reads_the_same_however_it_is_split(writer):
    parser, draw = parser_of(writer), random.Random(0)
    fragments = re.findall(r"(?s)<[^<>]*>|\w+|.", WRITERS[writer]([("edit", {"code": "a", "edits": [{"b": 1}]})] * 2))
    for _ in range(30):
        changed = list(fragments)
        for _ in range(draw.randint(1, 4)):
            start = draw.randrange(len(changed))
            changed[start : start + draw.randint(0, 2)] = draw.choices([*fragments, "\\", "'"], k=draw.randint(0, 2))
        text = "".join(changed)
        _, content, calls, _ = whole = read(parser, SCHEMAS, [text])
        assert read(parser, SCHEMAS, [*text, ""]) == whole, text
        assert calls or content == text


@pytest.mark.parametrize(
    "tags", {each.opening: each for each in REASONING_PARSERS}.values(), ids=lambda tags: tags.name
)
@settings(fuzz, max_examples=25)
@given(st.sampled_from(sorted(WRITERS)), st.sampled_from(ReasoningState), st.data())
def test_any_jumble_of_reasoning_and_calls_reads_the_same_however_it_is_split(tags, writer, state, data):
    call = WRITERS[writer]([("edit", {"count": 1, "edits": [{"b": "c"}]})])
    pieces = [call, tags.opening, tags.closing, *tags.answer_openings[:2], " ", "\n", "\\", "1e999", "\0"]
    text = data.draw(spliced(*pieces, *re.findall(r"(?s)<[^<>]*>|\w+|.", call)))
    parser, reasoning = parser_of(writer), Reasoning(state, tags)
    assert read(parser, SCHEMAS, [*text, ""], reasoning) == read(parser, SCHEMAS, [text], reasoning)


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("arguments", [{"code": "a long text"}, {"note": "a long text"}, {"edits": ["a long text"]}])
def test_a_value_is_passed_on_before_it_ends(writer, arguments):
    text = WRITERS[writer]([("edit", arguments)])
    pieces = parser_of(writer).reader_with_schemas(SCHEMAS).read(text[: text.index("text")], last=False)
    assert "".join(piece.text for piece in pieces[1:]).endswith('"a long ')


@pytest.mark.parametrize("writer", WRITERS)
def test_an_opening_that_is_repeated_without_end_is_not_read_over_and_over(writer, monkeypatch):
    looks, peek = [], IncrementalParser.peek
    monkeypatch.setattr(IncrementalParser, "peek", lambda parser: looks.append(1) or peek(parser))
    text = WRITERS[writer](CALLS).partition("edit")[0] * 100
    assert read(parser_of(writer), SCHEMAS, [text])[1:3] == (text, [])
    assert len(looks) < 12 * len(text)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, '"quoted"', '"quoted"'),
        ({"type": "string"}, "a\n</parameter>\nb", "a\n</parameter>\nb"),
        ({"type": "integer"}, " 12 ", 12),
        ({"type": "integer"}, "twelve", "twelve"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "object"}, "{'a': (1, None,), 'b': 'it\\'s \\d \\x41'}", {"a": [1, None], "b": "it's \\d A"}),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"type": ["string", "integer"]}, "12", 12),
        ({"type": ["string", "integer"]}, "12 apples", "12 apples"),
        ({"type": ["string", "array"]}, "[a](b)", "[a](b)"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/Code"}, "1", "1"),
        ({"allOf": [{"$ref": "#/$defs/Loop"}]}, "1", 1),
        ({"type": "string", "format": "date"}, "2026-01-01", "2026-01-01"),
        ({"type": "string", "format": "date"}, '"2026-01-01"', "2026-01-01"),
        ({"type": {"no": "type"}, "enum": 5, "anyOf": "a"}, "[1]", [1]),
        ({}, "plain", "plain"),
    ],
)
def test_the_schema_gives_a_value_its_type(schema, text, value):
    definitions = {"Code": {"type": "string"}, "Loop": {"anyOf": [{"$ref": "#/$defs/Loop"}] * 2}}
    schemas = {"f": {"properties": {"a": schema}, "$defs": definitions}}
    call = f"<tool_call><function=f><parameter=a>\n{text}\n</parameter></function></tool_call>"
    assert decoded(read(parser_of("qwen3_coder"), schemas, [call])[2]) == [("f", {"a": value})]


@pytest.mark.parametrize(
    ("parser", "text"),
    [
        (
            "qwen3_coder",
            "<tool_call><function=edit><parameter=code>a</parameter><parameter=count>1</parameter></tool_call>",
        ),
        ("qwen3_coder", "<tool_call>\n<function=edit>\n<parameter=code>\na\n<parameter=count>\n1\n</function>"),
        ("qwen3_coder", '<tool_call><function=edit>{"code": "a", "count": 1}</function></tool_call>'),
        ("mistral", '[TOOL_CALLS]edit[CALL_ID]a1B2c3D4e[ARGS]{"code": "a", "count": 1}'),
        ("mistral", '[TOOL_CALLS][{"name": "edit", "arguments": {"code": "a", "count": 1}, "id": "a1B2c3D4e"}]'),
        ("pythonic", "[ edit(\n  code = '''a''',\n  count=1,\n) ]"),
        ("gemma4", '<|tool_call>call:edit{"code": "a", count: 1}<tool_call|>'),
    ],
)
def test_what_models_write_besides_their_templates_form(parser, text):
    _, content, calls, _ = read(parser_of(parser), SCHEMAS, [text])
    assert (content, decoded(calls)) == ("", [("edit", {"code": "a", "count": 1})])


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.edit <|constrain|>json<|message|>",
        "<|channel|>commentary to=functions.edit<|channel|>commentary json<|message|>",
        "<|channel|>analysis to=functions.edit code<|message|>",
        " to=functions.edit<|channel|>commentary json<|message|>",
        " to=functions.edit<|channel|>commentary<|message|>",
    ],
)
def test_gpt_oss_reasons_speaks_and_calls_in_one_reply(header):
    reasoning = Reasoning(ReasoningState.POSSIBLE, installed().reasoning_parsers["openai_gptoss"])
    messages = ["<|channel|>analysis<|message|>Hm.", "<|channel|>commentary<|message|>Wait.", header + "{}"]
    text = "<|end|><|start|>assistant".join(messages)
    for pieces in ([text], [*text, ""]):
        assert read(parser_of("openai"), SCHEMAS, pieces, reasoning) == ("Hm.", "Wait.", [("edit", "{}")], True)


@pytest.mark.parametrize(
    ("text", "thought", "content"),
    [
        ("<|channel|>final <|constrain|>json<|message|>{}", "", "{}"),
        ("<|channel|>final<|message|>Yes.<|end|>", "", "Yes."),
        ("<|channel|>final<|message|>a <", "", "a <"),
        ("<|channel|>analysis", "", ""),
        ("<|channel|>analysis<|message|>Hm.<|end|><|start|>", "Hm.", ""),
        ("<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final", "Hm.", ""),
    ],
)
def test_the_tags_of_gpt_oss_stay_out_of_the_message_wherever_the_reply_ends(text, thought, content):
    reasoning = Reasoning(ReasoningState.POSSIBLE, installed().reasoning_parsers["openai_gptoss"])
    for pieces in ([text], [*text], [*text, ""]):
        assert read(parser_of("openai"), SCHEMAS, pieces, reasoning) == (thought, content, [], False)


@pytest.mark.parametrize(
    ("parser", "text"),
    [
        ("pythonic", "Use [print(x) for x in xs], or [edit] it, or a[0]."),
        ("glm47", "Calls stand in <tool_call> tags like these."),
        ("qwen3_coder", "Write <tool_call><function=NAME> and then the arguments."),
        ("openai", "The header has to=functions.NAME in it, as in to=functions.edit {}."),
    ],
)
def test_text_that_only_looks_like_a_call_is_content(parser, text):
    assert read(parser_of(parser), SCHEMAS, [text]) == ("", text, [], False)


def test_values_nested_without_end_leave_the_call_unfinished():
    _, _, calls, are_whole = read(parser_of("gemma4"), SCHEMAS, ["<|tool_call>call:edit{a:" + "[" * 5000])
    assert (calls, are_whole) == ([("edit", '{"a": ' + "[" * 5000)], False)
