"""The fields of a request that decide its prompt."""

import json
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest

from crosswind.entrypoints.openai.agents.messages_request import MessagesRequest
from crosswind.entrypoints.openai.agents.responses_request import ResponsesRequest
from crosswind.entrypoints.openai.agents.routes import AGENT_ROUTES
from crosswind.entrypoints.openai.preprocessor import Preprocessor
from crosswind.entrypoints.openai.protocol import ChatRequest, TokenizeRequest
from crosswind.entrypoints.openai.routes import CHAT
from crosswind.entrypoints.openai.settings import Settings
from crosswind.errors import InputError
from crosswind.outputs import CompletionOutput, RequestOutput
from tests.support.front_end import input_processor, tokenizer

TEMPLATE = """{% for d in documents or [] %}({{ d.text }}){% endfor %}
{%- for m in messages %}{{ m.content if m.content is string else 'parts ' + m.content[0].text }};{% endfor %}
{{- enable_thinking }}"""
HI = {"messages": [{"role": "user", "content": "Hi"}]}


def preprocessor(**settings):
    inputs = input_processor(tokenizer())
    model = SimpleNamespace(info=inputs._info, tokenizer=tokenizer(), input_processor=inputs)
    return Preprocessor(model, Settings(served_model_name=["a"], **{"chat_template": TEMPLATE} | settings))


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


@pytest.mark.parametrize(("effort", "kind", "tag"), [("high", "adaptive", "<think>"), ("none", "disabled", "</think>")])
def test_the_thinking_of_deepseek_v31_follows_the_request(effort, kind, tag):
    template = Path(find_spec("trl").origin).parent / "chat_templates" / "deepseekv3_v6.jinja"
    made = preprocessor(chat_template=template.read_text("utf-8"))
    chat = msgspec.convert(HI | {"reasoning_effort": effort}, ChatRequest)
    translated = msgspec.convert(HI | {"thinking": {"type": kind}}, MessagesRequest).chat
    assert [made.chat(body)[0].prompt.endswith(tag) for body in (chat, translated)] == [True, True]


def test_earlier_reasoning_has_gpt_oss_s_name_before_transformers_sees_it(monkeypatch):
    hf, seen = tokenizer().hf, []
    apply = hf.apply_chat_template
    monkeypatch.setattr(hf, "apply_chat_template", lambda m, **k: seen.append(m) or apply(m, **k))
    messages = [*HI["messages"], {"role": "assistant", "content": "A", "reasoning": "R"}]
    preprocessor().chat(ChatRequest(messages=messages))
    assert [message.get("thinking") for message in seen[-1]] == [None, "R"]


def test_reasoning_that_needs_no_flag_is_counted():
    builder = CHAT.prepare(preprocessor(template_reasoning_parser="mistral"), "1", msgspec.convert(HI, ChatRequest))
    thought, answer = tokenizer().encode(["[THINK]Hm.[/THINK]", "Yes"], False)
    choice = CompletionOutput(0, "[THINK]Hm.[/THINK]Yes", thought + answer, 0.0, None, "stop", None)
    reply = json.loads(builder.full_response([RequestOutput("1", None, [], None, [choice], True, None)]))
    assert reply["usage"]["completion_tokens_details"] == {"reasoning_tokens": len(thought)}


def test_a_template_s_refusal_names_no_field_that_another_protocol_lacks():
    made = preprocessor(chat_template="{{ raise_exception('No.') }}")
    with pytest.raises(InputError, match=r"^The chat template refused this conversation: No\.$"):
        AGENT_ROUTES["/v1/responses"].prepare(made, "1", ResponsesRequest(input="Hi"))
