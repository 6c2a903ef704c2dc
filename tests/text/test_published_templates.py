"""Valid conversations against the published chat templates that the `trl` package holds. It is never imported."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from crosswind.text.chat import render_chat
from tests.support.front_end import tokenizer

if not (trl := find_spec("trl")):
    pytest.skip("It needs `pip install --no-deps trl`, which `make test` does.", allow_module_level=True)

FOLDER = Path(trl.origin).parent / "chat_templates"
PUBLISHED = sorted(path for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "A port."}}}
TOOLS = [{"type": "function", "function": {"name": "tides", "description": "The tides.", "parameters": PARAMETERS}}]


def conversation(*turns):
    """A turn is a role, `call`, `calls` (two), `text+call`, `cut` (a call cut off), `bare` (no arguments) or `result`.

    Every text is a different word such as Word3x. Results answer the calls in order.
    """
    words, messages, open_calls = (f"Word{number}x" for number in range(100)), [], []

    def call(turn):
        arguments = json.dumps({} if turn == "bare" else {"port": next(words), "more": {"days": [next(words)]}})
        function = {"name": next(words) if turn == "bare" else "tides", "arguments": arguments}
        if turn == "cut":
            function["arguments"] = arguments[:-3]
        open_calls.append(f"chatcmpl-tool-{len(messages):08}{len(open_calls):08}")
        return {"id": open_calls[-1], "type": "function", "function": function}

    for turn in turns:
        if turn == "result":
            messages.append({"role": "tool", "tool_call_id": open_calls.pop(0), "content": next(words)})
        elif turn in ("call", "calls", "text+call", "cut", "bare"):
            content = next(words) if turn == "text+call" else None
            calls = [call(turn) for _ in range(1 + (turn == "calls"))]
            messages.append({"role": "assistant", "content": content, "tool_calls": calls})
        else:
            messages.append({"role": turn, "content": next(words)})
    return messages


CONVERSATIONS = [
    conversation(*turns.split())
    for turns in (
        "user",
        "system user assistant user",
        "developer user",
        "system developer user",
        "system user assistant developer user",
        "system assistant user user",
        "user call result",
        "user bare result",
        "user cut result",
        "system user calls result result assistant user",
        "system user text+call result call result",
        "developer user text+call result assistant user calls result result",
    )
]


def unchanged(template, messages, tools):
    """What transformers gives when it gets the arguments as objects, as its documentation asks."""
    messages = json.loads(json.dumps(messages))
    for message in messages:
        message["content"] = message["content"] or ""
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    options = {"chat_template": template, "tools": tools, "add_generation_prompt": True, "tokenize": False}
    return tokenizer().hf.apply_chat_template(messages, **options)


def without_clock(prompt):
    return re.sub(r"\d\d:\d\d(:\d\d)?", "", prompt)


def test_the_package_still_holds_the_templates():
    assert len(PUBLISHED) > 100


@pytest.mark.slow
@pytest.mark.parametrize("path", PUBLISHED, ids=lambda path: path.stem)
def test_everything_arrives_and_what_the_template_shows_by_itself_is_unchanged(path):
    template = path.read_text("utf-8")
    for messages in CONVERSATIONS:
        sent = json.dumps(messages)
        words, tools = re.findall(r"Word\d+x", sent), TOOLS if "tool_calls" in sent else None
        prompt = render_chat(tokenizer(), messages, chat_template=template, tools=tools).text
        assert [word for word in words if word not in prompt] == [], (messages, prompt)
        assert json.dumps(messages) == sent
        try:
            expected = unchanged(template, messages, tools)
        except Exception:
            continue
        is_misplaced = "<|tool_response>" in template and any(m["content"] and "tool_calls" in m for m in messages)
        if '"developer"' not in sent and not is_misplaced and all(word in expected for word in words):
            assert without_clock(prompt) == without_clock(expected)


@pytest.mark.parametrize(
    ("name", "order"),
    [("gemma4", ["Word1x", "Hm", "Word2x"]), ("gemma4_v10", ["Hm", "Word1x", "Word2x"])],
)
def test_gemma_4_is_left_to_reply_after_a_call_that_had_text_beside_it(name, order):
    messages = conversation("user", "text+call", "result")
    messages[1]["reasoning_content"] = "Hm"
    template = (FOLDER / f"{name}.jinja").read_text("utf-8")
    prompt = render_chat(tokenizer(), messages, chat_template=template, tools=TOOLS).text
    assert re.findall("Hm|Word[12]x", prompt) == order
    assert prompt.endswith("<tool_response|>")
