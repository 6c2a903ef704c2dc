"""The fields of a request that decide its prompt."""

import json
from types import SimpleNamespace

import msgspec
import pytest

from crosswind.entrypoints.openai.preprocessor import Preprocessor
from crosswind.entrypoints.openai.protocol import ChatRequest, TokenizeRequest
from crosswind.entrypoints.openai.routes import CHAT
from crosswind.entrypoints.openai.settings import Settings
from crosswind.outputs import RequestOutput
from tests.support.front_end import input_processor, tokenizer

TEMPLATE = """{% for d in documents or [] %}({{ d.text }}){% endfor %}
{%- for m in messages %}{{ m.content if m.content is string else 'parts ' + m.content[0].text }};{% endfor %}
{{- enable_thinking }}"""
HI = {"messages": [{"role": "user", "content": "Hi"}]}


def preprocessor(**settings):
    inputs = input_processor(tokenizer())
    model = SimpleNamespace(info=inputs._info, tokenizer=tokenizer(), input_processor=inputs)
    return Preprocessor(model, Settings(served_model_name=["a"], chat_template=TEMPLATE, **settings))


@pytest.mark.parametrize(
    ("settings", "fields", "prompt"),
    [
        ({}, {}, "Hi;"),
        ({}, {"reasoning_effort": "none"}, "Hi;False"),
        ({"default_chat_template_kwargs": {"enable_thinking": False}}, {"reasoning_effort": "low"}, "Hi;True"),
        ({}, {"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": True}}, "Hi;True"),
        ({}, {"documents": [{"text": "tides"}]}, "(tides)Hi;"),
        ({}, {"messages": [*HI["messages"], {"role": "assistant", "refusal": "No"}]}, "Hi;No;"),
        ({"chat_template_content_format": "openai"}, {}, "parts Hi;"),
    ],
)
def test_chat_and_tokenize_give_the_same_prompt_with_nothing_left_out(settings, fields, prompt):
    made = preprocessor(**settings)
    (prepared,) = made.chat(msgspec.convert(HI | fields, ChatRequest))
    assert prepared.prompt == prompt
    assert list(made.tokenize(msgspec.convert(HI | fields, TokenizeRequest))["tokens"]) == prepared.prompt_token_ids


def test_a_chat_can_return_its_prompts_text():
    builder = CHAT.prepare(preprocessor(), "1", msgspec.convert(HI | {"return_prompt_text": True}, ChatRequest))
    output = RequestOutput("1", None, [], None, [], True, None)
    assert json.loads(builder.full_response([output]))["prompt_text"] == "Hi;"


def test_a_long_salt_reaches_the_engine_short_and_still_distinct():
    def salt(given):
        (prepared,) = preprocessor().chat(msgspec.convert(HI | {"cache_salt": given}, ChatRequest))
        return prepared.requests[0].cache_salt

    long = "s" * 10_000
    assert salt(long) == salt(long) and len(salt(long)) < 100
    assert len({salt(long), salt(long + "t"), salt(salt(long))}) == 3
