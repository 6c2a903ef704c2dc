"""Models that think and call tools have their tags as tokens, which some tokenizers count as special."""

import dataclasses
import json
import shutil
from pathlib import Path

import msgspec
import pydantic
import pytest

from crosswind.entrypoints.openai.preprocessor import Preprocessor
from crosswind.entrypoints.openai.routes import CHAT
from crosswind.entrypoints.openai.settings import Settings
from crosswind.errors import InputError
from crosswind.llm.offline import InternalLLM
from tests.support.front_end import EOS, small_tokenizer
from tests.support.reference import decide

pytestmark = pytest.mark.slow

TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
OPENING, WRONG, RIGHT = '{"name":"f","arguments":', '{"z":0}}', "{}}"
SETTINGS = Settings(served_model_name=["tiny"], tool_call_parser="hermes", reasoning_parser="qwen3")
TOOLS = [{"type": "function", "function": {"name": "f"}}]


@pytest.fixture(scope="module", params=[False, True], ids=["added", "special"])
def llm(request, tiny, tmp_path_factory):
    folder = shutil.copytree(tiny(), tmp_path_factory.mktemp("tags"), dirs_exist_ok=True)
    tokenizer = small_tokenizer("byte-level")
    tokenizer.add_tokens(TAGS, special_tokens=request.param)
    tokenizer.add_tokens([OPENING, WRONG, RIGHT])
    tokenizer.save_pretrained(folder)
    with InternalLLM(decide(folder, dtype="float32", num_gpu_blocks_override=64)) as llm:
        yield llm


def ask(llm, script, **fields):
    """The model says the script's tokens first, if it may: the penalty undoes a token's bias once it is taken."""
    ids = llm.tokenizer.hf.convert_tokens_to_ids(script)
    given = {
        "messages": [{"role": "user", "content": "Hi"}],
        "tools": TOOLS,
        "temperature": 0,
        "max_tokens": 60,
        "logit_bias": {str(token): 100 * (len(ids) - place) for place, token in enumerate(ids)},
        "repetition_penalty": 1000,
    }
    body = msgspec.convert(given | fields, CHAT.body_type)
    builder = CHAT.prepare(Preprocessor(llm, SETTINGS), "1", body)
    answer = builder.full_response(llm.run_in_order(iter([builder.prepared_prompts])))
    message = json.loads(answer)["choices"][0]["message"]
    calls = [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in message["tool_calls"]]
    return message["reasoning"], message["content"], calls


def test_a_forced_call_may_follow_a_thought_or_come_at_once(llm):
    forced = {"tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 150}
    assert ask(llm, ["<think>", "Z", "</think>"], **forced) == ("Z", "", [("f", {})])
    assert ask(llm, ["<tool_call>"], **forced) == (None, "", [("f", {})])


def test_a_strict_tool_holds_the_arguments_of_the_models_own_call(llm):
    strict = [{"type": "function", "function": {"name": "f", "strict": True}}]
    script = ["<think>", "Z", "</think>", "<tool_call>", OPENING, WRONG, RIGHT]
    assert ask(llm, script, tools=strict, max_tokens=6) == ("Z", "", [("f", {})])
    assert ask(llm, script, max_tokens=6) == ("Z", "", [("f", {"z": 0})])


def test_the_parser_sees_the_tags_of_the_models_own_call(llm):
    special = llm.tokenizer.hf.convert_tokens_to_ids(TAGS[2]) in llm.tokenizer.special_ids
    opening, closing = (tag if special else json.dumps(tag) for tag in TAGS[2:])
    call = json.dumps('{"name": "f", "arguments": {"a": 1}}')
    grammar = f"start: {opening} {call} {closing}"
    assert ask(llm, ["<think>", "Z", "</think>"], guided_grammar=grammar) == ("Z", "", [("f", {"a": 1})])


PORT = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
PORT_FORMAT = {"type": "json_schema", "json_schema": {"schema": PORT}}
BERGEN = ("tides", '{"port": "Bergen"}')


def tool(name, parameters=PORT, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def bare(name, arguments):
    return f'{{"name": "{name}", "arguments": {arguments}}}'


def tagged(name, arguments):
    return f"<tool_call>\n{bare(name, arguments)}\n</tool_call>"


def allowed(mode, *names):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [tool(name) for name in names]}}


def wanting(llm, text, settings=SETTINGS, **fields):
    """The reply of a model that writes `text` wherever it may. If a later token is forced, it goes on from there."""
    script = [*llm.tokenizer.encode([text], False)[0], EOS]

    def follow_script(prompt, output, logits):
        skipped = script[: len(output) - 1]
        if output and output[-1] != script[min(len(output), len(script)) - 1] and output[-1] in script[len(output) :]:
            script[:] = skipped + script[script.index(output[-1], len(output)) :]
        logits[script[min(len(output), len(script) - 1)]] += 1000

    given = {"messages": [{"role": "user", "content": "Hi"}], "tools": [tool("tides")], "temperature": 0}
    body = msgspec.convert(given | {"max_tokens": len(script) + 8} | fields, CHAT.body_type)
    builder = CHAT.prepare(Preprocessor(llm, settings), "1", body)
    builder.prepared_prompts[0].requests[0].params.logits_processors = [follow_script]
    (choice,) = json.loads(builder.full_response(llm.run_in_order(iter([builder.prepared_prompts]))))["choices"]
    message = choice["message"]
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", [])]
    return message["reasoning"], message["content"], calls, choice["finish_reason"]


@pytest.mark.parametrize("strict", [False, True])
def test_with_a_response_format_the_model_calls_tools_or_follows_the_schema(llm, strict):
    fields = {"response_format": PORT_FORMAT, "tools": [tool("tides", strict=strict)]}
    twice = f"<think>Hm</think>\n{tagged(*BERGEN)}\n{tagged(*BERGEN)}"
    assert wanting(llm, twice, **fields) == ("Hm", "", [BERGEN, BERGEN], "tool_calls")
    assert wanting(llm, BERGEN[1], **fields) == (None, BERGEN[1], [], "stop")
    assert not wanting(llm, "Bergen", **fields)[1].startswith("B")
    assert (wanting(llm, tagged("tides", "{}"), **fields)[2] == [("tides", "{}")]) != strict
    llama = dataclasses.replace(SETTINGS, tool_call_parser="llama3_json")
    assert wanting(llm, f"{bare(*BERGEN)}; {bare(*BERGEN)}", llama, **fields)[2] == [BERGEN, BERGEN]
    assert wanting(llm, BERGEN[1], llama, **fields)[1:3] == (BERGEN[1], [])


def test_without_a_described_format_forced_calls_are_plain_json(llm):
    settings = dataclasses.replace(SETTINGS, tool_call_parser=None)
    required = wanting(llm, f"[{bare(*BERGEN)}, {bare(*BERGEN)}]", settings, tool_choice="required")
    assert required == (None, "", [BERGEN, BERGEN], "tool_calls")
    assert wanting(llm, BERGEN[1], settings, tool_choice={"function": {"name": "tides"}}) == (
        None,
        "",
        [BERGEN],
        "stop",
    )


def test_stop_strings_apply_only_to_the_answer(llm):
    text = "<think>The Question: which port?</think>\n\nBergen. Question: and next?"
    assert wanting(llm, text, stop=[" Question:", "\n"]) == ("The Question: which port?", "Bergen.", [], "stop")
    assert wanting(llm, "Bergen. Question: and next?", stop=" Question:") == (None, "Bergen.", [], "stop")


def test_a_call_ends_reasoning_that_the_model_never_closes(llm):
    text = "<think>I need the table." + tagged(*BERGEN)
    assert wanting(llm, text) == ("I need the table.", "", [BERGEN], "tool_calls")
    cut = len(llm.tokenizer.encode([text], False)[0])
    assert wanting(llm, text, max_tokens=cut) == (text.removeprefix("<think>"), "", [], "length")


@pytest.mark.parametrize("fields", [{}, {"response_format": PORT_FORMAT}])
def test_the_thinking_budget_closes_the_reasoning(llm, fields):
    text = "<think>WXYZ</think>" + BERGEN[1]
    for budget, reasoning in [(0, None), (2, "WX"), (4, "WXYZ"), (-1, "WXYZ")]:
        assert wanting(llm, text, thinking_token_budget=budget, **fields) == (reasoning, BERGEN[1], [], "stop")
    assert wanting(llm, BERGEN[1], thinking_token_budget=0, **fields) == (None, BERGEN[1], [], "stop")


def test_only_allowed_tools_are_called(llm):
    tools, other = [tool("tides", strict=True), tool("winds"), tool("other")], ("other", BERGEN[1])
    for mode in ("auto", "required"):
        fields = {"tools": tools, "tool_choice": allowed(mode, "tides", "winds")}
        for call in (BERGEN, ("winds", BERGEN[1])):
            assert wanting(llm, tagged(*call), **fields)[2] == [call]
        assert wanting(llm, tagged("tides", "{}"), **fields)[2] != [("tides", "{}")]
        assert {name for name, _ in wanting(llm, tagged(*other), **fields)[2]} <= {"tides", "winds"}
    assert wanting(llm, "No.", tools=tools, tool_choice=allowed("auto", "winds")) == (None, "No.", [], "stop")
    for choice in (allowed("auto", "absent"), allowed("required"), {"type": "allowed_tools"}, {}):
        with pytest.raises(InputError, match="tool_choice"):
            wanting(llm, "", tool_choice=choice)


class Generated(pydantic.BaseModel):
    port: str
    tags: set[str] = set()
    path: Path = Path()
    data: bytes = b""
    id: pydantic.UUID4 | None = None
    secret: pydantic.SecretStr | None = None


def with_field(schema):
    return PORT | {"properties": PORT["properties"] | {"field": schema}}


UNENFORCEABLE = {
    "propertyNames": with_field({"type": "object", "propertyNames": {"type": "string"}}),
    "uniqueItems": with_field({"type": "array", "uniqueItems": False}),
    "minimum": with_field({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}),
    "pattern": with_field({"type": "string", "pattern": "^(?!a)"}),
    "oneOf": with_field({"oneOf": [{"type": "string"}, {"maxLength": 3}]}),
    "type": with_field({"type": "float"}),
    r"\$ref": with_field({"$ref": "#/$defs/absent"}),
    "format": Generated.model_json_schema(),
}


@pytest.mark.parametrize("keyword", UNENFORCEABLE)
def test_what_cannot_be_enforced_is_relaxed_unless_the_tool_is_strict(llm, keyword):
    call, tools = ("odd", BERGEN[1]), [tool("tides", strict=True), tool("odd", UNENFORCEABLE[keyword])]
    assert wanting(llm, tagged(*call), tools=tools, tool_choice="required")[2] == [call]
    assert wanting(llm, tagged("odd", "{}"), tools=tools, tool_choice={"function": {"name": "odd"}})[2] != [
        ("odd", "{}")
    ]
    tools[1]["function"]["strict"] = True
    with pytest.raises(InputError, match=f"tool 'odd'.*{keyword}.* cannot be enforced") as refusal:
        wanting(llm, "", tools=tools, tool_choice="required")
    assert refusal.value.param == "tools"


DRAFT = "http://json-schema.org/draft-0{}/schema#"


@pytest.mark.parametrize(
    "parameters",
    [
        {"$schema": DRAFT.format(7), "$ref": "#/definitions/Ask", "definitions": {"Ask": PORT}},
        {"$schema": DRAFT.format(4), "allOf": [{"$ref": "#/definitions/Ask"}], "definitions": {"Ask": PORT}},
        {"$id": "urn:example:ask", "$ref": "urn:example:ask#/$defs/Ask", "$defs": {"Ask": PORT}},
        {"$ref": "#ask", "$defs": {"Ask": PORT | {"$anchor": "ask"}}},
    ],
)
def test_a_tools_references_stay_within_its_own_schema(llm, parameters):
    fields = {"tools": [tool("other"), tool("tides", parameters, strict=True)], "tool_choice": "required"}
    assert wanting(llm, tagged(*BERGEN), **fields)[2] == [BERGEN]
    assert wanting(llm, tagged("tides", "{}"), **fields)[2] != [("tides", "{}")]
