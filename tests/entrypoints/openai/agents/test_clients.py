"""Responses and Messages on a real server, through OpenAI's and Anthropic's own packages, streamed and whole."""

import json
import re
from unittest.mock import ANY

import anthropic
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.support.scripted import FAIL, WAIT, script, scripted_server, tool_call

pytestmark = pytest.mark.slow

CONTEXT = 4096
RESPONSES, MESSAGES, CHAT = "/v1/responses", "/v1/messages", "/v1/chat/completions"
PORT = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
ONLY_BERGEN = PORT | {"properties": {"port": {"const": "Bergen"}}, "additionalProperties": False}
TIDES = {"type": "function", "name": "tides", "parameters": PORT, "strict": False}
ANTHROPIC_TIDES = {"name": "tides", "input_schema": PORT}
THOUGHT = "<think>\nAsk the table.\n</think>\n\n"
TWO_CALLS = f"{THOUGHT}Let me see.\n{tool_call('tides', port='Bergen')}\n{tool_call('tides', port='Bodø')}"


class Port(pydantic.BaseModel):
    port: str


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with scripted_server(tmp_path_factory.mktemp("agents"), "--root-path", "/llm", context=CONTEXT) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def client(server):
    return server.openai()


@pytest.fixture(scope="module")
def claude(server):
    return anthropic.Anthropic(base_url=server.url, api_key=server.key, max_retries=0, timeout=60)


def user(*replies):
    return [{"role": "user", "content": script(*replies)}]


def without(value, *keys):
    if isinstance(value, dict):
        return {key: without(each, *keys) for key, each in value.items() if key not in keys and each is not None}
    return [without(each, *keys) for each in value] if isinstance(value, list) else value


def respond(client, **fields):
    """The whole response. A stream must add up to the same, and both must fit the package's types exactly."""
    whole = Response.model_validate(
        client.responses.with_raw_response.create(model="local", **fields).http_response.json()
    )
    with client.responses.stream(model="local", **fields) as stream:  # it checks the order of events, and their ids
        list(stream)
    events = [event.to_dict() for event in client.responses.create(model="local", stream=True, **fields)]
    pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    last = events[-1]["response"]
    assert events[-1]["type"] == f"response.{whole.status}"
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == last["output"]
    for item in last["output"]:
        deltas = [event["delta"] for event in events if "delta" in event and event["item_id"] == item["id"]]
        assert "".join(deltas) == (item.get("arguments") or item.get("input") or item["content"][0]["text"])
    varying = ("id", "call_id", "created_at", "cached_tokens")
    assert without(last, *varying) == without(whole.to_dict(), *varying)
    return whole


def converse(claude, **fields):
    """As `respond`, for Messages."""
    fields = {"model": "local", "max_tokens": 500} | fields
    whole = anthropic.types.Message.model_validate(claude.messages.create(**fields).to_dict())
    with claude.messages.stream(**fields) as stream:
        streamed = stream.get_final_message()
    varying = ("id", "input_tokens", "cache_read_input_tokens")
    assert without(streamed.to_dict(), *varying) == without(whole.to_dict(), *varying)
    return whole


def named_events(server, path, body):
    *events, end = server.ask(path, body | {"stream": True}).data.decode().split("\n\n")
    pairs = [re.fullmatch("event: (.*)\ndata: (.*)", event).groups() for event in events]
    assert not end and all(name == json.loads(data)["type"] for name, data in pairs)
    return [json.loads(data) for _, data in pairs]


def count(server, text):
    return server.ask("/tokenize", {"prompt": text, "add_special_tokens": False}).json["count"]


def test_a_tool_loop_in_responses(server, client):
    asked = user(TWO_CALLS, "", "High at noon.")
    first = respond(client, input=asked, tools=[TIDES], instructions="Be brief.")
    reasoning, message, *calls = first.output
    assert (reasoning.content[0].text, message.content[0].text) == ("Ask the table.", "Let me see.")
    assert [(call.name, json.loads(call.arguments)["port"]) for call in calls] == [
        ("tides", "Bergen"),
        ("tides", "Bodø"),
    ]
    assert first.usage.output_tokens == count(server, TWO_CALLS) + 1
    assert first.usage.output_tokens_details.reasoning_tokens == count(server, THOUGHT)

    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "12:00"} for call in calls]
    history = [*asked, *(item.to_dict() for item in first.output), *results]
    second = respond(client, input=history, tools=[TIDES], instructions="Be brief.")
    assert (second.output_text, second.status) == ("High at noon.", "completed")
    assert second.usage.input_tokens_details.cached_tokens > first.usage.input_tokens - 16


def test_custom_and_namespace_tools(client):
    patch = '*** Begin\n  "é"\\\n'
    tools = [
        {"type": "custom", "name": "patch"},
        {"type": "namespace", "name": "sea", "description": "", "tools": [TIDES]},
    ]
    reply = tool_call("patch", input=patch) + tool_call("sea__tides", port="Bergen")
    custom, function = respond(client, input=script(reply), tools=tools).output
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", patch)
    assert (function.type, function.namespace, function.name) == ("function_call", "sea", "tides")


@pytest.mark.parametrize("choice", ["required", {"type": "function", "name": "tides"}])
def test_a_forced_call_in_responses(client, choice):
    tools = [TIDES | {"parameters": ONLY_BERGEN}]
    fields = {"tool_choice": choice, "parallel_tool_calls": False, "reasoning": {"effort": "none"}}
    (call,) = respond(client, input=script("No."), tools=tools, **fields).output
    assert (call.name, json.loads(call.arguments)) == ("tides", {"port": "Bergen"})


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "tides"}])
def test_a_forced_call_in_messages(claude, choice):
    tools, choice = [{"name": "tides", "input_schema": ONLY_BERGEN}], choice | {"disable_parallel_tool_use": True}
    answer = converse(claude, messages=user("No."), tools=tools, tool_choice=choice, thinking={"type": "disabled"})
    assert ([block.input for block in answer.content], answer.stop_reason) == ([{"port": "Bergen"}], "tool_use")


def test_a_schema_holds_after_the_reasoning(client, claude):
    asked = user(f'{THOUGHT}{{"port": "Oslo"}} and more')
    assert client.responses.parse(model="local", input=asked, text_format=Port).output_parsed == Port(port="Oslo")
    answer = claude.messages.parse(model="local", max_tokens=99, messages=asked, output_format=Port)
    assert (answer.content[0].thinking, answer.parsed_output) == ("Ask the table.", Port(port="Oslo"))


def test_a_tool_loop_in_messages_hits_the_prefix_cache_despite_the_billing_header(server, claude):
    def fields(turn):
        texts = (f"x-anthropic-billing-header: cc_version=2; cch={turn};", "Be brief.")
        return {"system": [{"type": "text", "text": text} for text in texts], "tools": [ANTHROPIC_TIDES]}

    asked = user(TWO_CALLS, "", "Low at six.")
    first = converse(claude, messages=asked, **fields(1))
    thinking, text, *calls = first.content
    assert (thinking.thinking, text.text, first.stop_reason) == ("Ask the table.", "Let me see.", "tool_use")
    assert [call.input for call in calls] == [{"port": "Bergen"}, {"port": "Bodø"}]
    assert first.usage.output_tokens_details.thinking_tokens == count(server, THOUGHT)

    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "6:00"} for call in calls]
    history = [*asked, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    second = converse(claude, messages=history, **fields(2))
    assert ([block.text for block in second.content], second.stop_reason) == (["Low at six."], "end_turn")
    assert second.usage.cache_read_input_tokens > first.usage.input_tokens + first.usage.cache_read_input_tokens - 16
    counted = claude.messages.count_tokens(model="local", messages=history, **fields(3)).input_tokens
    assert counted == second.usage.input_tokens + second.usage.cache_read_input_tokens


def test_thinking_can_be_limited_or_hidden(claude):
    asked = user("<think>WXYZ</think>Yes")
    limited = converse(claude, messages=asked, thinking={"type": "enabled", "budget_tokens": 2})
    assert limited.content[0].thinking == "WX"

    def prompt_tokens(display):
        fields = {"tools": [ANTHROPIC_TIDES], "thinking": {"type": "adaptive", "display": display}}
        asked = user(THOUGHT + tool_call("tides", port="Oslo"))
        thinking, call = converse(claude, messages=asked, **fields).content
        assert bool(thinking.thinking) == (display != "omitted")
        result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id}]}
        history = [*asked, {"role": "assistant", "content": [thinking, call]}, result]
        return claude.messages.count_tokens(model="local", messages=history, **fields).input_tokens

    assert prompt_tokens("omitted") == prompt_tokens("summarized")


def test_how_a_reply_ends(server, client, claude):
    stopped = converse(claude, messages=user("<think>A; B</think>One; two"), stop_sequences=[";"])
    assert (stopped.content[1].text, stopped.stop_reason, stopped.stop_sequence) == ("One", "stop_sequence", ";")
    assert converse(claude, messages=user("WXYZ"), max_tokens=2).stop_reason == "max_tokens"
    assert converse(claude, messages=user("WXYZ"), max_tokens=32_000).stop_reason == "end_turn"
    full = converse(claude, messages=user("Z" * (CONTEXT - 60)), max_tokens=32_000)
    assert full.stop_reason == "model_context_window_exceeded"

    call = tool_call("tides", port="Bergen")
    limit = count(server, call.partition("gen")[0])
    cut = respond(client, input=script(call), tools=[TIDES], max_output_tokens=limit)
    assert (cut.incomplete_details.reason, cut.output[0].status) == ("max_output_tokens", "incomplete")
    cut = claude.messages.create(model="local", messages=user(call), tools=[ANTHROPIC_TIDES], max_tokens=limit)
    assert (cut.stop_reason, cut.content[0].input) == ("max_tokens", {"arguments": '{"port": "Ber'})


def test_a_full_context_is_reported_as_each_client_expects(server, client, claude):
    long = user("Z" * CONTEXT)
    for stream in (False, True):
        with pytest.raises(openai.APIError, match="maximum context length") as refusal:
            list(client.responses.create(model="local", input=long, stream=stream))
        assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", "input")
    last = named_events(server, RESPONSES, {"input": long})[-1]
    assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", "context_length_exceeded")

    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        claude.messages.create(model="local", max_tokens=1, messages=long)
    assert claude.messages.count_tokens(model="local", messages=long).input_tokens > CONTEXT


def test_every_silent_stream_is_kept_alive(server):
    asked = user(f"A{WAIT}B")
    types = [event["type"] for event in named_events(server, RESPONSES, {"input": asked})]
    assert "response.in_progress" in types[types.index("response.output_text.delta") :]
    types = [event["type"] for event in named_events(server, MESSAGES, {"messages": user(f"{WAIT}A")})]
    assert types[:2] == ["message_start", "ping"]
    assert b"\n\n: keep-alive\n\n" in server.ask(CHAT, {"messages": asked, "stream": True}).data
    chunks = server.openai().chat.completions.create(model="local", messages=asked, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "AB"


def test_a_failure_within_a_stream_reaches_the_client_and_completes_no_call(server, client, claude):
    asked = user(tool_call("tides", port=FAIL))
    with pytest.raises(openai.APIError) as failure:
        list(client.responses.create(model="local", input=asked, tools=[TIDES], stream=True))
    assert failure.value.code == "server_error"
    types = [event["type"] for event in named_events(server, RESPONSES, {"input": asked, "tools": [TIDES]})]
    assert types[-1] == "response.failed" and "response.output_item.done" not in types
    with pytest.raises(anthropic.APIStatusError, match="api_error"):
        list(claude.messages.create(model="local", max_tokens=99, messages=asked, stream=True))


def test_a_key_comes_in_either_header(server):
    def status(**headers):
        return server.ask(f"{MESSAGES}/count_tokens", {"messages": user("")}, **headers).status

    assert status() == status(authorization="", x_api_key="key") == status(x_api_key="other") == 200
    assert status(authorization="") == status(authorization="Bearer other", x_api_key="other") == 401


@pytest.mark.parametrize(
    ("path", "body", "headers", "kind"),
    [
        (MESSAGES, {}, {"authorization": ""}, "authentication_error"),
        (f"/llm{MESSAGES}?beta=true", b"{", {}, "invalid_request_error"),
        (MESSAGES, {"model": "other", "messages": user("")}, {}, "not_found_error"),
        (f"{MESSAGES}/batches", {}, {}, "not_found_error"),
        (MESSAGES, b"", {"content_length": str(1 << 30)}, "request_too_large"),
    ],
)
def test_errors_of_messages_are_anthropics(server, path, body, headers, kind):
    assert server.ask(path, body, **headers).json == {"type": "error", "error": {"type": kind, "message": ANY}}


def test_chat_leaves_the_reasoning_in_its_content_without_the_flag(client):
    answer = client.chat.completions.create(model="local", messages=user(f"{THOUGHT}Yes"))
    assert (answer.choices[0].message.content, answer.usage.completion_tokens_details) == (f"{THOUGHT}Yes", None)
