"""Models whose tags are special tokens, served with no parser flags. All three protocols must read one reply alike."""

import json
from typing import NamedTuple

import anthropic
import pytest

from tests.support.scripted import script, scripted_server

pytestmark = pytest.mark.slow

ARGUMENTS = {"port": "Bergen\n  East"}
SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
FUNCTION = {"name": "tides", "description": "The tides.", "strict": True}


class Model(NamedTuple):
    tags: str
    thought: str
    call: str
    before_answer: str = ""


MODELS = {
    "gptoss": Model(
        "<|start|> <|end|> <|message|> <|channel|> <|constrain|>",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
        f"<|channel|>commentary to=functions.tides <|constrain|>json<|message|>{json.dumps(ARGUMENTS)}",
        "<|channel|>final<|message|>",
    ),
    "gemma4_v10": Model(
        '<|channel> <channel|> <|tool_call> <tool_call|> <|"|>',
        "<|channel>thought\nHm.\n<channel|>",
        '<|tool_call>call:tides{port:<|"|>Bergen\n  East<|"|>}<tool_call|>',
    ),
}


@pytest.fixture(scope="module", params=MODELS)
def served(request, tmp_path_factory):
    model, folder = MODELS[request.param], tmp_path_factory.mktemp("model")
    with scripted_server(folder, template=request.param, special_tags=model.tags.split()) as server:
        yield server, model


def chat(server, messages, choice, schema):
    options = {"tools": [{"type": "function", "function": FUNCTION | {"parameters": SCHEMA}}], "tool_choice": choice}
    if schema:
        options["response_format"] = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    reply = server.openai().chat.completions.create(
        model="local", messages=messages, max_tokens=200, reasoning_effort="high", **options
    )
    message = reply.choices[0].message
    return (
        message.reasoning,
        message.content,
        [json.loads(each.function.arguments) for each in message.tool_calls or ()],
    )


def responses(server, messages, choice, schema):
    options = {"tools": [FUNCTION | {"type": "function", "parameters": SCHEMA}], "tool_choice": choice}
    if schema:
        options["text"] = {"format": {"type": "json_schema", "name": "a", "schema": schema}}
    reply = server.openai().responses.create(
        model="local", input=messages, max_output_tokens=200, reasoning={"effort": "high"}, **options
    )
    calls = [json.loads(item.arguments) for item in reply.output if item.type == "function_call"]
    return reply.output[0].content[0].text, reply.output_text, calls


def streamed_messages(server, messages, choice, schema):
    options = {
        "tools": [FUNCTION | {"input_schema": SCHEMA}],
        "tool_choice": {"type": choice.replace("required", "any")},
    }
    if schema:
        options["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
    client = anthropic.Anthropic(base_url=server.url, api_key=server.key, max_retries=0)
    with client.messages.stream(
        model="local", messages=messages, max_tokens=200, thinking={"type": "adaptive"}, **options
    ) as stream:
        blocks = stream.get_final_message().content
    text = "".join(block.text for block in blocks if block.type == "text")
    return blocks[0].thinking, text, [block.input for block in blocks if block.type == "tool_use"]


@pytest.mark.parametrize("ask", [chat, responses, streamed_messages])
def test_reasoning_calls_and_structured_output_are_read_without_flags(served, ask):
    server, model = served

    def saying(reply):
        return [{"role": "user", "content": script(model.thought + reply)}]

    for choice in ("auto", "required"):
        assert ask(server, saying(model.call), choice, None) == ("Hm.", "", [ARGUMENTS])
    answer = json.dumps(ARGUMENTS)
    assert ask(server, saying(model.before_answer + answer), "auto", SCHEMA) == ("Hm.", answer, [])
