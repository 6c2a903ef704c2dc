"""Every published template that can render a call gets the parser that reads it back."""

import json
import re

import pytest

from crosswind.backend.registry import installed
from crosswind.text.chat import render_chat
from crosswind.text.tools.detection import find_parser
from tests.support.front_end import tokenizer
from tests.support.tool_formats import TEMPLATES

PUBLISHED = sorted(path for path in TEMPLATES.glob("*.jinja") if not path.stem.endswith("_training"))
EXPECTED = {  # any other template shows no calls, or has a format that no parser reads
    "hermes": r"qwen2_5(_base|_v2)?|qwen3(_v2|_vl|_instruct.*|_thinking.*)?",
    "llama3_json": r"llama3_[12]",
    "qwen3_coder": r"qwen3_(\d|coder).*|nemotron.*",
    "glm47": r"glm.*|laguna.*",
    "gemma4": r"gemma4.*|diffusion_gemma",
    "mistral": r"mistral_(large|medium).*",
    "deepseek_v3": r"deepseekv3(_v2|_v4)?",
    "deepseek_v31": r"deepseekv3_v[56]",
    "deepseek_v41": r"deepseekv4_1.*",
    "lfm2": r"lfm2_(v2|2_5.*)",
    "olmo3": r"olmo3_instruct.*",
    "openai": r"gptoss",
}


def found(template):
    return find_parser(installed().tool_parsers, tokenizer(), template)


@pytest.mark.slow
@pytest.mark.parametrize("path", PUBLISHED, ids=lambda path: path.stem)
def test_a_published_template_gets_its_parser(path):
    expected = next((name for name, stems in EXPECTED.items() if re.fullmatch(stems, path.stem)), None)
    assert found(path.read_text("utf-8")) == expected


def template_of(call):
    calls = "{% for call in m.tool_calls %}{% set f = call.function %}" + call + "{% endfor %}"
    return "{% for m in messages %}[{{ m.role }}{{ m.tool_call_id }}]{{ m.content }}" + calls + "{% endfor %}"


def test_a_format_is_not_taken_for_the_json_inside_it():
    call = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'
    prompt = "{% if add_generation_prompt %}[assistant]{% endif %}"
    assert found(template_of(call) + prompt) == "llama3_json"
    assert found(template_of(f"<invented>{call}</invented>") + prompt) is None


def test_kimi_sees_the_ids_that_it_writes_itself():
    call = "<|tool_call_begin|>{{ call.id }}<|tool_call_argument_begin|>{{ f.arguments | tojson }}<|tool_call_end|>"
    template = template_of(f"<|tool_calls_section_begin|>{call}<|tool_calls_section_end|>")
    assert found(template) == "kimi_k2"
    calls = [{"id": name * 2, "function": {"name": name, "arguments": json.dumps({"a": 1})}} for name in "fg"]
    results = [{"role": "tool", "tool_call_id": name * 2, "content": "text"} for name in "gf"]
    messages = [{"role": "user", "content": "Hi"}, *[{"role": "assistant", "tool_calls": calls}, *results] * 2]
    prompt = render_chat(tokenizer(), messages, chat_template=template).text
    assert re.findall(r"functions\.(\w:\d)", prompt) == ["f:0", "g:1", "g:1", "f:0", "f:2", "g:3", "g:3", "f:2"]
