"""The cases of scaling.py that are the server's own work: reading a conversation, and streaming a tool call.

Each function takes a size, and returns a run. A run returns its number of tokens.
"""

import json
from collections.abc import Callable
from typing import Any

from reciting import TEXT

from crosswind.entrypoints.openai.agents.routes import AGENT_ROUTES
from crosswind.entrypoints.openai.body import parse_body
from crosswind.entrypoints.openai.preprocessor import LoadedModel, Preprocessor
from crosswind.entrypoints.openai.routes import CHAT, Route
from crosswind.entrypoints.openai.settings import Settings
from crosswind.outputs import CompletionOutput, RequestOutput

RESPONSES, MESSAGES = AGENT_ROUTES.values()
TEMPLATE = """{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}
{%- for m in messages %}{{ m.role }} {{ m.tool_call_id }}: {{ m.content }}
{%- for call in m.tool_calls %}{{ call | tojson }}{% endfor %}{% endfor %}"""
QUESTION = {"role": "user", "content": "Write the file."}
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}}
TOOLS = {
    CHAT: {"type": "function", "function": {"name": "write", "parameters": SCHEMA}},
    RESPONSES: {"type": "function", "name": "write", "parameters": SCHEMA},
    MESSAGES: {"name": "write", "input_schema": SCHEMA},
}
XML_CALL = "<tool_call>\n<function=write>\n<parameter=text>\n{}\n</parameter>\n</function>\n</tool_call>"
CALLS: dict[str, Callable[[str], str]] = {
    "hermes": lambda text: f"<tool_call>{json.dumps({'name': 'write', 'arguments': {'text': text}})}</tool_call>",
    "qwen3_coder": XML_CALL.format,
}


def conversation(model: LoadedModel, route: Route, num_calls: int) -> Callable[[], int]:
    messages: list[dict[str, Any]] = [QUESTION]
    for number in range(num_calls):
        call, arguments, result = f"call{number}", {"text": TEXT[number:][:40]}, TEXT[number:][:100]
        if route is RESPONSES:
            messages.append(
                {"type": "function_call", "call_id": call, "name": "write", "arguments": json.dumps(arguments)}
            )
            messages.append({"type": "function_call_output", "call_id": call, "output": result})
        else:
            use = {"type": "tool_use", "id": call, "name": "write", "input": arguments}
            answer = {"type": "tool_result", "tool_use_id": call, "content": result}
            messages += [{"role": "assistant", "content": [use]}, {"role": "user", "content": [answer]}]
    prepare = _request(model, route, "hermes", messages)
    return lambda: prepare().prompt_tokens


def streamed_call(model: LoadedModel, route: Route, parser: str, length: int) -> Callable[[], int]:
    """A token has four characters."""
    prepare, reply = _request(model, route, parser, [QUESTION]), CALLS[parser](TEXT[: 4 * length])
    pieces = [reply[start : start + 4] for start in range(0, len(reply), 4)]

    def run() -> int:
        builder, num_deltas = prepare(), 0
        for number, piece in enumerate(pieces, 1):
            is_last = number == len(pieces)
            choice = CompletionOutput(0, piece, [100], 0, None, "stop" if is_last else None)
            chunks = b"".join(builder.stream_chunks(0, RequestOutput("1", None, [], None, [choice], is_last, None)))
            num_deltas += b"arguments" in chunks or b"partial_json" in chunks
        assert list(builder.final_chunks(None)) and num_deltas > length / 2
        return len(pieces)

    return run


def _request(model: LoadedModel, route: Route, parser: str, messages: list[dict[str, Any]]) -> Callable[[], Any]:
    preprocessor = Preprocessor(
        model, Settings(served_model_name=["a"], chat_template=TEMPLATE, tool_call_parser=parser)
    )
    body = {"input" if route is RESPONSES else "messages": messages, "tools": [TOOLS[route]], "stream": True}
    data = json.dumps(body).encode()
    return lambda: route.prepare(preprocessor, "1", parse_body(data, route.body_type, 64))
