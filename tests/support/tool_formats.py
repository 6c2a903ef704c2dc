"""Writes tool calls as each model does: by its published chat template, or else as its makers' documents show."""

import functools
import json
import re
from importlib.util import find_spec
from pathlib import Path

from crosswind.backend.registry import installed
from crosswind.text.chat import load_template
from crosswind.text.tools.message import MessageParser
from crosswind.text.tools.reasoning import NO_REASONING
from tests.support.front_end import tokenizer

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"


def published(template, first_tag, end_of_turn):
    source = (TEMPLATES / f"{template}.jinja").read_text("utf-8")

    def write(calls):
        functions = [{"name": name, "arguments": json.dumps(arguments)} for name, arguments in calls]
        reply = {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"type": "function", "function": each} for each in functions],
        }
        conversation = [{"role": "user", "content": "Question"}, reply]
        text = load_template(tokenizer(), source, None).render_without_repairs(conversation, {})
        text = text.partition("Question")[2]
        return text[text.index(first_tag) : text.rindex(end_of_turn) if end_of_turn else None]

    return write


def one_by_one(write, separator=""):
    return lambda calls: separator.join(write([call]) for call in calls)


def as_json(value):
    return json.dumps(value, ensure_ascii=False)


def kimi(calls):
    each = "<|tool_call_begin|>functions.{}:{}<|tool_call_argument_begin|>{}<|tool_call_end|>"
    written = "".join(each.format(name, index, as_json(given)) for index, (name, given) in enumerate(calls, 9))
    return f"<|tool_calls_section_begin|>{written}<|tool_calls_section_end|>"


def invokes(calls, group, prefix=""):
    lines = [f"<{prefix}{group}>"]
    for name, arguments in calls:
        lines.append(f'<{prefix}invoke name="{name}">')
        for key, value in arguments.items():
            is_string = isinstance(value, str)
            flag = f' string="{as_json(is_string)}"' if prefix else ""
            lines.append(
                f'<{prefix}parameter name="{key}"{flag}>{value if is_string else as_json(value)}</{prefix}parameter>'
            )
        lines.append(f"</{prefix}invoke>")
    return "\n".join([*lines, f"</{prefix}{group}>"])


def pythonic(calls):
    def write(value):
        return as_json(value) if isinstance(value, str | list | dict) else repr(value)

    each = [f"{name}({', '.join(f'{key}={write(value)}' for key, value in given.items())})" for name, given in calls]
    return f"[{', '.join(each)}]"


def gpt_oss(calls):
    each = "<|channel|>commentary to=functions.{} <|constrain|>json<|message|>{}"
    return "".join(each.format(name, as_json(arguments)) for name, arguments in calls)


WRITERS = {  # by the parser's name, and after a space by what tells its writers apart
    "hermes": published("qwen3", "<tool_call>", "<|im_end|>"),
    "llama3_json": one_by_one(published("llama3_1", '{"name"', "<|eot_id|>"), "; "),
    "qwen3_coder": published("qwen3_coder", "<tool_call>", "<|im_end|>"),
    "qwen3_xml": published("qwen3_6", "<tool_call>", "<|im_end|>"),
    "glm45": published("glm4moe", "<tool_call>", ""),
    "glm47": published("glm4_7", "<tool_call>", ""),
    "gemma4": published("gemma4", "<|tool_call>", "<|tool_response>"),
    "mistral": published("mistral_medium_3_5", "[TOOL_CALLS]", "</s>"),
    "mistral 2024": lambda calls: (
        "[TOOL_CALLS] " + as_json([{"name": name, "arguments": each} for name, each in calls])
    ),
    "kimi_k2": kimi,
    "minimax_m2": functools.partial(invokes, group="minimax:tool_call"),
    "deepseek_v3": published("deepseekv3_v2", "<｜tool▁calls▁begin｜>", "<｜end▁of▁sentence｜>"),
    "deepseek_v31": published("deepseekv3_v5", "<｜tool▁calls▁begin｜>", "<｜end▁of▁sentence｜>"),
    "deepseek_v32": functools.partial(invokes, group="function_calls", prefix="｜DSML｜"),
    "deepseek_v4": functools.partial(invokes, group="tool_calls", prefix="｜DSML｜"),
    "deepseek_v41": published("deepseekv4_1_flash", "<｜DSML｜ calls>", "<｜end▁of▁sentence｜>"),
    "pythonic": pythonic,
    "lfm2": published("lfm2_v2", "<|tool_call_start|>", "<|im_end|>"),
    "olmo3": published("olmo3_instruct", "<function_calls>", "</s>"),
    "openai": gpt_oss,
    "openai template": one_by_one(published("gptoss", "to=functions.", "<|call|>")),
}
TOKEN = re.compile(
    r"<\|[^<>]*>|<[a-z_]*\|>|<｜[^<>]*｜>|｜DSML｜|\[[A-Z_]+\]|</?(?:minimax:)?(?:tool_call|arg_key|arg_value)>"
)
"""The tags that are one token in a published tokenizer."""


def parser_of(writer):
    return installed().tool_parsers[writer.split()[0]]


def read(parser, schemas, pieces, reasoning=NO_REASONING):
    """Adds the deltas up as a client does. Returns the reasoning, the content, the calls, and if those are whole."""
    reader = MessageParser(reasoning, parser.reader_with_schemas(schemas), markers=parser.markers)
    thought, content, calls = "", "", []
    for index, piece in enumerate(pieces, 1):
        delta = reader.read(piece, last=index == len(pieces))
        thought, content = thought + delta.reasoning, content + delta.content
        for call in delta.calls:
            calls += [(call.name, "")] if call.name is not None else []
            calls[-1] = (calls[-1][0], calls[-1][1] + call.arguments)
    return thought, content, calls, reader.has_complete_calls
