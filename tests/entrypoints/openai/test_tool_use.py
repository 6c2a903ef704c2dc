"""Which parser a server takes, and where a reply's reasoning starts."""

from types import SimpleNamespace

import pytest

from crosswind.backend import Arguments, CallStart, ToolParser, hookimpl
from crosswind.backend.registry import Registry
from crosswind.entrypoints.openai import parser_choice, tool_use
from crosswind.entrypoints.openai.parser_choice import choose_tool_parser
from crosswind.entrypoints.openai.protocol import ChatRequest
from crosswind.entrypoints.openai.settings import Settings
from crosswind.entrypoints.openai.tool_use import ToolUse
from crosswind.errors import InputError
from crosswind.text import tools
from crosswind.text.tokenizer import Tokenizer
from crosswind.text.tools.reasoning import NO_REASONING, ReasoningState
from tests.support.front_end import small_tokenizer

HELLO = [{"role": "user", "content": "Hi"}]
WITH_A_TOOL = ChatRequest(messages=HELLO, tools=[{"type": "function", "function": {"name": "f"}}])


def chosen(template, **settings):
    tokenizer = Tokenizer(small_tokenizer("byte-level", chat_template=template))
    return choose_tool_parser(Settings(**settings), tokenizer).tool_call_parser


@pytest.mark.parametrize(
    ("template", "parser"),
    [
        ("{{ tools }} within <tool_call></tool_call> XML tags", "hermes"),
        ({"default": "{{ messages }}", "tool_use": "{{ tools }} <tool_call>"}, "hermes"),
        ('Environment: ipython {{ tools }} {"name": function name, "parameters": ...}', "llama3_json"),
        ("{{ tools }} <tool_call><function=example>", None),
        ("{{ messages }}", None),
        (None, None),
    ],
)
def test_the_parser_comes_from_the_template_unless_it_is_named(template, parser):
    assert chosen(template) == parser
    assert chosen(template, tool_call_parser="llama3_json") == "llama3_json"


def test_without_a_parser_the_flags_are_named():
    with pytest.raises(ValueError, match=r"--tool-call-parser with one of .* hermes, "):
        chosen("{{ messages }}", enable_auto_tool_choice=True)
    with pytest.raises(InputError, match="--tool-call-parser"):
        ToolUse(WITH_A_TOOL, Settings())


def test_a_plugin_adds_a_parser(monkeypatch):
    class Bang(ToolParser):
        name = "bang"

        def suits(self, chat_template):
            return "!" in chat_template

        def reader(self, tool_names):
            return SimpleNamespace(read=lambda text, last: [CallStart(*tool_names), Arguments(text)])

    class Plugin:
        @hookimpl
        def crosswind_tool_parsers(self):
            return [Bang()]

    registry = Registry.load(
        SimpleNamespace(name=name, dist=None, load=lambda plugin=plugin: plugin)
        for name, plugin in {"a": tools, "b": Plugin()}.items()
    )
    for module in (parser_choice, tool_use):
        monkeypatch.setattr(module, "installed", lambda: registry)
    assert chosen("<tool_call>!") == "bang"
    (reader,) = ToolUse(WITH_A_TOOL, Settings(tool_call_parser="bang")).message_parsers(NO_REASONING, 1)
    (call,) = reader.read("{}", last=True).calls
    assert (call.name, call.arguments) == ("f", "{}")


@pytest.mark.parametrize(
    ("prompt", "thinking"),
    [
        ("What is <think>?\nassistant\n", ReasoningState.POSSIBLE),
        ("assistant\n<think>\n", ReasoningState.OPEN),
        ("assistant\n<think>\n\n</think>\n\n", ReasoningState.CLOSED),
    ],
)
def test_the_end_of_the_prompt_says_whether_the_model_is_thinking(prompt, thinking):
    body = ChatRequest(messages=HELLO)
    assert ToolUse(body, Settings(reasoning_parser="qwen3")).reasoning(prompt).state is thinking
    assert ToolUse(body, Settings()).reasoning(prompt).state is ReasoningState.CLOSED
