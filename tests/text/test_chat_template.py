"""Small templates with the habits of published ones. Whatever the client sent must reach the prompt."""

import json
import re
import threading

import pytest

from crosswind import InputError
from crosswind.text.cancellation import Cancelled, cancel_on
from crosswind.text.chat import render_chat
from crosswind.text.tokenizer import Tokenizer
from tests.support.front_end import small_tokenizer, tokenizer

ARGUMENTS = '{"port": "Tromsø", "days": 2}'
CALL_ID = "chatcmpl-tool-0123456789abcdef"
CALL = {"id": CALL_ID, "type": "function", "function": {"name": "tides", "arguments": ARGUMENTS}}
ROUND = [
    {"role": "user", "content": "When?"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": CALL_ID, "content": "noon"},
]
PARTS = "{% for p in m.content if p.type == 'text' %}{{ p.text }}{% endfor %}"
ONE_SYSTEM = "{% if m.role == 'system' and not loop.first %}{{ raise_exception('only one') }}{% endif %}{{ m.content }}"


def template(body="{{ m.content }}", call="", where="true"):
    calls = "{% for c in m.tool_calls %}" + call + "{% endfor %}"
    return "{% for m in messages if " + where + " %}[{{ m.role }}]" + body + calls + "{% endfor %}"


def render(messages, chat_template, **options):
    return render_chat(tokenizer(), messages, chat_template=chat_template, **options).text


def turns(**texts):
    return [{"role": role.rstrip("_"), "content": text} for role, text in texts.items()]


def test_a_template_that_prints_only_parts_gets_parts():
    assert render(turns(user="Hi"), template(PARTS)) == "[user]Hi"
    options = {"add_generation_prompt": False, "continue_final_message": True}
    assert render(turns(user="Hi", assistant="He"), template(PARTS + "."), **options) == "[user]Hi.[assistant]He"


def test_the_content_format_can_be_forced():
    either = template("{% if m.content is string %}{{ m.content }}{% else %}parts:" + PARTS + "{% endif %}")
    formats = {"auto": "[user]Hi", "string": "[user]Hi", "openai": "[user]parts:Hi"}
    assert {name: render(turns(user="Hi"), either, chat_template_content_format=name) for name in formats} == formats
    with pytest.raises(InputError, match="leaves out message 0"):
        render(turns(user="Hi"), template(PARTS), chat_template_content_format="string")
    with pytest.raises(InputError, match="chat_template_content_format must be"):
        render(turns(user="Hi"), either, chat_template_content_format="parts")


@pytest.mark.parametrize(
    "call",
    [
        "{{ c.function.name + ' ' + c.function.arguments }}",
        "{{ c.function.name }} {{ c.function.arguments }}",
        "{{ c.function.name }} {{ c.function.arguments | tojson }}",
    ],
)
def test_arguments_arrive_as_json_whether_the_template_wants_text_or_an_object(call):
    as_object = json.loads(json.dumps(ROUND))
    as_object[1]["tool_calls"][0]["function"]["arguments"] = json.loads(ARGUMENTS)
    for messages in (ROUND, as_object):
        assert render(messages, template(call=call)) == f"[user]When?[assistant]tides {ARGUMENTS}[tool]noon"


def test_the_servers_own_id_suits_a_template_that_wants_nine_characters():
    nine = "{% if ID | length != 9 %}{{ raise_exception('9 characters') }}{% endif %}<{{ ID }}>"
    body = "{{ m.content }}{% if m.role == 'tool' %}" + nine.replace("ID", "m.tool_call_id") + "{% endif %}"
    mistral = template(body, "{{ c.function | tojson }}" + nine.replace("ID", "c.id"))
    of_call, of_result = re.findall(r"<(\w{9})>", render(ROUND, mistral))
    assert of_call == of_result
    assert render(json.loads(json.dumps(ROUND).replace(CALL_ID, "abcDEF123")), mistral).count("<abcDEF123>") == 2


@pytest.mark.parametrize("strict", [template(ONE_SYSTEM), template(where="m.role != 'system' or m == messages[0]")])
def test_every_instruction_arrives_in_order_where_only_one_system_message_may(strict):
    assert render(turns(system="A", developer="B", user="C"), strict) == "[system]A\n\nB[user]C"
    later = turns(system="A", user="B", assistant="C", developer="D", user_="E")
    assert render(later, strict) == "[system]A[user]B[assistant]C[user]D[user]E"


def test_a_template_that_prints_any_role_does_not_know_the_developer():
    assert render(turns(developer="A", user="B"), template()) == "[system]A[user]B"


def test_a_template_with_no_system_and_no_tools_gets_them_as_text():
    rule = "{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('alternate') }}{% endif %}"
    assert render(turns(system="A") + ROUND, template(rule + "{{ m.content }}")) == (
        f'[user]A\n\nWhen?[assistant]{{"name": "tides", "arguments": {ARGUMENTS}}}[user]Tool result: noon'
    )


def test_parallel_calls_keep_their_own_results_where_a_turn_shows_one_call():
    calls = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in "fg"]
    results = [{"role": "tool", "tool_call_id": name, "content": name.upper()} for name in "gf"]
    messages = [ROUND[0], {"role": "assistant", "tool_calls": calls}, *results]
    first_only = template(call="{{ c.function | tojson if loop.first }}")
    assert re.findall(r"\b[fgFG]\b", render(messages, first_only)) == ["f", "F", "g", "G"]


def test_a_result_gets_the_name_that_the_template_needs():
    body = "{{ m.name + '=' if m.role == 'tool' }}{{ m.content }}"
    assert render(ROUND, template(body, "{{ c.function | tojson }}")).endswith("[tool]tides=noon")


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ({"content": None, "refusal": "No."}, "No."),
        ({"content": "Well.", "refusal": "No."}, "Well.\nNo."),
        ({"function_call": {"name": "f", "arguments": '{"a": 1}'}}, 'f{"a": 1}'),
        ({"tool_calls": [{"id": "1", "type": "custom", "custom": {"name": "f", "input": "x"}}]}, 'f{"input": "x"}'),
    ],
)
def test_the_other_fields_of_openais_assistant_message_arrive(message, shown):
    messages = [ROUND[0], {"role": "assistant", **message}]
    calls = template(call="{{ c.function.name }}{{ c.function.arguments | tojson }}")
    assert render(messages, calls) == f"[user]When?[assistant]{shown}"


def test_what_cannot_be_shown_is_refused_with_the_reason():
    with pytest.raises(InputError, match="leaves out message 1, whose role is 'narrator'"):
        render(turns(user="a", narrator="a"), template(where="m.role != 'narrator'"))
    with pytest.raises(InputError, match="does not show documents") as refusal:
        render(turns(user="a"), template(), chat_template_kwargs={"documents": [{"text": "b"}]})
    assert refusal.value.param == "documents"
    for extra, reason in (({"audio": {"id": "1"}}, "has audio"), ({"tool_calls": ["f"]}, "tool_calls of message 0")):
        with pytest.raises(InputError, match=reason):
            render([{"role": "assistant", **extra}], template())


def test_a_structure_is_probed_once(monkeypatch):
    words, renders = Tokenizer(small_tokenizer("byte-level")), []
    render_chat(words, turns(system="A", user="B"))
    apply = words.hf.apply_chat_template
    monkeypatch.setattr(words.hf, "apply_chat_template", lambda *a, **k: renders.append(a) or apply(*a, **k))
    assert render_chat(words, turns(system="C", user="D")).text == "<s>system: C</s>user: D</s>assistant:"
    assert len(renders) == 1


def test_a_long_conversation_has_a_short_probe_that_still_finds_the_one_odd_turn(monkeypatch):
    words, lengths = Tokenizer(small_tokenizer("byte-level")), []
    apply = words.hf.apply_chat_template
    monkeypatch.setattr(words.hf, "apply_chat_template", lambda m, **k: lengths.append(len(m)) or apply(m, **k))
    half = turns(user="A", assistant="B") * 100
    strict = template(ONE_SYSTEM, where="m.role != 'narrator'")
    assert "[user]odd" in render_chat(words, half + turns(system="odd") + half, chat_template=strict).text
    assert sorted(lengths)[-2] < 50
    with pytest.raises(InputError, match="leaves out message 200"):
        render_chat(words, half + turns(narrator="odd") + half, chat_template=strict)


def test_a_slow_template_stops_when_its_client_leaves():
    messages, left = turns(user="a", assistant="b") * 500, threading.Event()
    endless = "{% for a in messages %}{% for b in messages %}{% for c in messages %}{{ c.name }}"
    endless = "{% if messages | length > 900 %}" + endless + "{% endfor %}" * 3 + "{% endif %}" + template()
    with cancel_on(left):
        assert render(messages[:300], endless) == "[user]a[assistant]b" * 150
        threading.Timer(0.05, left.set).start()
        with pytest.raises(Cancelled):
            render(messages, endless)
