"""Each protocol gives the prompt of the same chat, and each field works, is harmless, or is refused by name."""

import json
from types import SimpleNamespace
from typing import get_type_hints

import pytest
from anthropic.types import message_create_params
from anthropic.types.beta import message_create_params as beta_create_params
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.responses import response_create_params

from crosswind.entrypoints.openai.agents import blocks
from crosswind.entrypoints.openai.agents.routes import AGENT_ROUTES
from crosswind.entrypoints.openai.body import parse_body
from crosswind.entrypoints.openai.errors import ApiError
from crosswind.entrypoints.openai.preprocessor import Preprocessor
from crosswind.entrypoints.openai.protocol import ChatRequest
from crosswind.entrypoints.openai.routes import CHAT
from crosswind.entrypoints.openai.settings import Settings
from crosswind.errors import InputError
from crosswind.outputs import CompletionOutput, RequestOutput
from tests.support.any_input import fuzz, json_values
from tests.support.front_end import input_processor, tokenizer
from tests.support.scripted import tool_call
from tests.support.spoiling import spoilt, values

RESPONSES, MESSAGES = AGENT_ROUTES.values()
TEMPLATE = """{% for tool in tools or [] %}{{ tool.function.name }}={{ tool.function.description }};{% endfor %}
{%- for m in messages %}{{ m.role }}({{ m.reasoning_content }}){{ m.tool_call_id }}:{{ m.content }}
{%- for call in m.tool_calls %}{{ call.id }}={{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %};
{%- endfor %}{{ enable_thinking }}{{ reasoning_effort }}{{ '>' if add_generation_prompt }}"""
HI = [{"role": "user", "content": "Hi"}]
LEAST = {RESPONSES: {"input": HI}, MESSAGES: {"messages": HI}, CHAT: {"messages": HI}}
SCHEMA = {"type": "object"}
IMAGE = {"type": "image", "source": {}}


@pytest.fixture(scope="module")
def prepare():
    inputs = input_processor(tokenizer())
    model = SimpleNamespace(info=inputs._info, tokenizer=tokenizer(), input_processor=inputs)
    settings = Settings(served_model_name=["a"], chat_template=TEMPLATE, tool_call_parser="hermes", max_messages=20)
    preprocessor = Preprocessor(model, settings)

    def prepare(route, fields):
        body = parse_body(json.dumps(LEAST[route] | fields).encode(), route.body_type, 64)
        return route.prepare(preprocessor, "1", body)

    yield prepare
    inputs.close()


def text(words, kind="text"):
    return {"type": kind, "text": words}


def one_chat_in_each_protocol():
    calls = [{"id": id, "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}} for id in "12"]
    chat = [
        {"role": "system", "content": "S\nT"},
        *HI,
        {"role": "assistant", "reasoning": "R", "content": "A", "tool_calls": calls},
        *(
            {"role": "tool", "tool_call_id": id, "content": result}
            for id, result in zip("12", ("O", "Error: E"), strict=True)
        ),
        {"role": "user", "content": "U"},
        {"role": "system", "content": "L"},
    ]
    items = [
        {"role": "user", "content": [text("Hi", "input_text")]},
        {"type": "reasoning", "summary": [], "content": [text("R", "reasoning_text")], "encrypted_content": None},
        {"type": "message", "role": "assistant", "content": [text("A", "output_text")]},
        *({"type": "function_call", "call_id": id, "name": "f", "arguments": '{"x": 1}'} for id in "12"),
        {"type": "function_call_output", "call_id": "1", "output": [text("O", "input_text")]},
        {"type": "function_call_output", "call_id": "2", "output": "Error: E"},
        {"role": "user", "content": "U"},
        {"role": "developer", "content": "L"},
    ]
    turn = [
        {"type": "redacted_thinking", "data": "?"},
        {"type": "thinking", "thinking": "R", "signature": "?"},
        text("A"),
    ]
    turn += [{"type": "tool_use", "id": id, "name": "f", "input": {"x": 1}} for id in "12"]
    results = [
        {"type": "tool_result", "tool_use_id": "1", "content": [text("O")]},
        text("U"),
        {"type": "tool_result", "tool_use_id": "2", "content": "E", "is_error": True},
    ]
    messages = [*HI, {"role": "assistant", "content": turn}, {"role": "user", "content": results}, chat[-1]]
    tool = {"name": "f", "description": "D"}
    bodies = {
        CHAT: {"messages": chat, "tools": [{"function": tool}], "reasoning_effort": "low"},
        RESPONSES: {"instructions": "S\nT", "input": items, "tools": [tool | {"type": "function"}]},
        MESSAGES: {"messages": messages, "tools": [tool | {"input_schema": SCHEMA}]},
    }
    bodies[RESPONSES] |= {"reasoning": {"effort": "low", "summary": "auto"}}
    bodies[MESSAGES] |= {
        "system": [text("x-anthropic-billing-header: 1\nS"), text("T")],
        "output_config": {"effort": "low"},
    }
    return bodies


WHOLE_BODIES = one_chat_in_each_protocol()


def test_the_three_protocols_give_one_prompt(prepare):
    (prompt,) = {prepare(route, body).prepared_prompts[0].prompt for route, body in WHOLE_BODIES.items()}
    assert prompt.startswith('f=D;system():S\nT;user():Hi;assistant(R):A1=f{"x": 1}2=f{"x": 1};tool()1:O;')


CUSTOM = {"type": "custom", "name": "p", "format": {"type": "grammar", "syntax": "regex", "definition": "a+"}}
CUSTOM_CALL = {"type": "custom_tool_call", "call_id": "1", "namespace": "n", "name": "p", "input": "a"}


@pytest.mark.parametrize(
    ("route", "fields", "shown"),
    [
        (RESPONSES, {"tools": [{"type": "namespace", "name": "n", "description": "N", "tools": [CUSTOM]}]}, "n__p=N\n"),
        (RESPONSES, {"tools": [CUSTOM]}, "regex grammar:\na+;"),
        (RESPONSES, {"input": [*HI, CUSTOM_CALL]}, '1=n__p{"input": "a"};'),
        (RESPONSES, {"reasoning": {"effort": "none"}}, "Falsenone>"),
        (MESSAGES, {"thinking": {"type": "disabled"}, "output_config": {"effort": "low"}}, "Falselow>"),
        (MESSAGES, {"thinking": {"type": "adaptive"}}, "True>"),
        (MESSAGES, {"tools": [{"name": "f", "input_schema": SCHEMA, "input_examples": [{"x": 7}]}]}, '[{"x": 7}];'),
        (MESSAGES, {"messages": [*HI, {"role": "assistant", "content": "Once"}]}, "assistant():Once$"),
        (MESSAGES, {"messages": [*HI, {"role": "assistant", "content": []}]}, "user():Hi;>$"),
    ],
)
def test_what_reaches_the_prompt(prepare, route, fields, shown):
    assert shown in prepare(route, fields).prepared_prompts[0].prompt + "$"


@pytest.mark.parametrize(
    ("route", "fields", "words"),
    [
        (RESPONSES, {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, r"content\[0\].*input_image"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "1"}]}, r"input\[0\].*item_reference"),
        (RESPONSES, {"input": [{"type": "function_call"}]}, r"input\[0\].*call_id"),
        (RESPONSES, {"input": HI * 21}, "input: .*--max-messages"),
        (RESPONSES, {"input": [{"arguments": "[" + "0," * 300_001 + "0]"}]}, "300,000 values"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "web_search"),
        (RESPONSES, {"tool_choice": {"type": "mcp"}}, "tool_choice.*mcp"),
        (RESPONSES, {"include": ["message.output_text.logprobs"]}, "include"),
        (RESPONSES, {"reasoning": {"mode": "pro"}}, "reasoning.mode"),
        (RESPONSES, {"text": {"format": {"type": "json_schema"}}}, "text.format"),
        (RESPONSES, {"max_output_tokens": -1}, "max_output_tokens"),
        (MESSAGES, {"messages": [{"role": "user", "content": [IMAGE]}]}, r"messages\[0\].content\[0\].*source"),
        (MESSAGES, {"system": [IMAGE]}, r"system\[0\].*image"),
        (MESSAGES, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "bash_20250124"),
        (MESSAGES, {"output_config": {"task_budget": {}}}, "task_budget"),
        (MESSAGES, {"stop_sequences": [""]}, "stop_sequences"),
        (MESSAGES, {"system": "S", "messages": []}, "messages"),
    ],
)
def test_what_is_refused_is_named(prepare, route, fields, words):
    with pytest.raises((InputError, ApiError), match=words):
        prepare(route, fields)


def test_the_number_of_tools_is_limited(prepare, monkeypatch):
    monkeypatch.setattr("crosswind.entrypoints.openai.tool_use.MAX_TOOLS", 1)
    tools = [{"type": "custom", "name": name} for name in "ab"]
    for offered in (tools, [{"type": "namespace", "name": "n", "tools": tools}]):
        with pytest.raises(InputError, match="at most 1 tools"):
            prepare(RESPONSES, {"tools": offered})


SDK_FIELDS = {
    RESPONSES: [response_create_params.ResponseCreateParamsStreaming],
    MESSAGES: [message_create_params.MessageCreateParamsStreaming, beta_create_params.MessageCreateParamsStreaming],
}
NO_EFFECT = {
    "a label, or storage at the provider": "user safety_identifier metadata store storage_routing diagnostics",
    "speed or price": """service_tier speed inference_geo cache_control prompt_cache_key prompt_cache_options
        prompt_cache_retention billing_policy server_timeout_minutes stream_options""",
    "for hosted tools and refusals": "image max_tool_calls access_programs fallbacks fallback_credit_token",
    "sent as headers": "betas user_profile_id workspace_id",
}


@pytest.mark.parametrize("route", SDK_FIELDS, ids=lambda route: route.body_type.__name__)
def test_every_field_of_the_packages_and_of_chat_is_read_harmless_or_refused(prepare, route):
    names = {name for fields in SDK_FIELDS[route] for name in get_type_hints(fields)} | {*ChatRequest.__struct_fields__}
    harmless = set(" ".join(NO_EFFECT.values()).split())
    prepare(route, {name: {"any": "value"} for name in harmless})
    for name in names - harmless - set(route.body_type.__struct_fields__):
        with pytest.raises(ApiError, match=name) as refusal:
            prepare(route, {name: {"any": "value"}})
        assert (refusal.value.status, refusal.value.param) == (400, name)


WORDS = st.sampled_from(
    """type role content text name input output arguments call_id id tool_use_id tools summary thinking signature user
    assistant system message reasoning function_call function_call_output custom function namespace tool_use tool_result
    input_schema parameters format crosswind:? allowed_tools json_schema""".split()  # noqa: SIM905
)
OBJECT = st.recursive(WORDS | json_values(WORDS), lambda each: st.lists(st.dictionaries(WORDS, each), max_size=2))
TYPED = st.builds(lambda kind, more: {"type": kind} | more, WORDS, st.dictionaries(WORDS, OBJECT, max_size=3))
FORMAT = {"type": "json_schema", "name": "a", "schema": SCHEMA, "strict": True}
NAMESPACE = {"type": "namespace", "name": "n", "description": "N", "tools": [CUSTOM]}
ALLOWED = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "f"}]}
SOURCES = [{"type": "base64", "media_type": "image/png", "data": "AA=="}, {"type": "url", "url": "data:,"}]
OPTIONAL = [
    (RESPONSES, {"text": {"format": FORMAT}, "tool_choice": ALLOWED, "include": ["a"], "max_output_tokens": 5}),
    (RESPONSES, {"input": [*HI, CUSTOM_CALL], "tools": [NAMESPACE, CUSTOM], "tool_choice": CUSTOM}),
    (RESPONSES, {"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}]}),
    (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 3}, "tool_choice": {"type": "tool", "name": "f"}}),
    (MESSAGES, {"output_config": {"format": FORMAT}, "stop_sequences": ["a"], "max_tokens": 5}),
    (MESSAGES, {"messages": [{"role": "user", "content": [IMAGE | {"source": source} for source in SOURCES]}]}),
]
BODIES = st.one_of(
    *(st.tuples(st.just(route), spoilt(WHOLE_BODIES[route] | fields, values | WORDS)) for route, fields in OPTIONAL),
    st.tuples(st.just(RESPONSES), st.dictionaries(st.sampled_from(["input", "tools"]), st.lists(TYPED, max_size=2))),
    st.tuples(st.just(RESPONSES), TYPED.map(lambda each: {"tool_choice": each})),
    st.tuples(st.just(MESSAGES), st.dictionaries(st.sampled_from(["system", "tools"]), st.lists(TYPED, max_size=2))),
    st.tuples(st.just(MESSAGES), TYPED.map(lambda each: {"messages": [{"role": "assistant", "content": [each]}]})),
)


@pytest.mark.slow
@settings(fuzz, max_examples=60)
@given(asked=BODIES)
def test_any_body_is_translated_or_refused(prepare, asked):
    try:
        assert prepare(*asked).prompt_tokens
    except (InputError, ApiError) as refusal:
        assert getattr(refusal, "status", 400) == 400


@pytest.mark.parametrize("size", [1, 3, 7, 1000])
def test_text_between_calls_never_divides_a_call(prepare, monkeypatch, size):
    monkeypatch.setattr(blocks, "SLICE_LENGTH", size)
    reply = f"<think>R</think>{tool_call('f', x=1)}B{tool_call('f', x=2)}"
    builder = prepare(MESSAGES, {"tools": [{"name": "f", "input_schema": SCHEMA}]})
    choice = CompletionOutput(0, reply, tokenizer().encode([reply], False)[0], 0, None, "stop")
    content = json.loads(builder.full_response([RequestOutput("1", None, [], None, [choice], True, None)]))["content"]
    said = [block.get("thinking") or block.get("text") or block["input"] for block in content]
    assert said in (["R", "B", {"x": 1}, {"x": 2}], ["R", {"x": 1}, {"x": 2}, "B"])
