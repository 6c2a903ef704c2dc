"""Adapters, forms, tools and reasoning, through the official client and on real weights."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pydantic
import pytest
import torch

from tests.support.adapters import save, with_adapter
from tests.support.checkpoints import SMOLLM2
from tests.support.server import Server

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated")]

CHAT, LOAD, UNLOAD = "/v1/chat/completions", "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
CAP = "The capital of France is"
ASK = [{"role": "user", "content": "Is it warm in Oslo?"}]
TEMPLATE = r"""
{%- for tool in tools or [] %}{{ 'Call in <tool_call> tags: ' + tool.function.name + '\n' }}{% endfor %}
{%- for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}
{{- '<|im_start|>assistant\n' + opening }}"""
OK = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"], "additionalProperties": False}
OK_FORMAT = {"type": "json_schema", "json_schema": {"name": "ok", "schema": OK}}
PARAMETERS = {  # both define Unit, each in its own way
    name: {
        "type": "object",
        "properties": {"unit": {"$ref": "#/$defs/Unit"}},
        "required": ["unit"],
        "$defs": {"Unit": {"enum": units}},
    }
    for name, units in {"f": ["C", "F"], "g": [1, 2]}.items()
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": schema}} for name, schema in PARAMETERS.items()]
CALL = '<tool_call>{"name":"f","arguments":{"id":42}}</tool_call>'


@pytest.fixture(scope="module")
def adapted(smollm2_oracle):
    return with_adapter(smollm2_oracle, target_modules=["q_proj", "v_proj", "down_proj"], use_rslora=True)


@pytest.fixture(scope="module")
def adapter_path(adapted, tmp_path_factory):
    return save(adapted, tmp_path_factory.mktemp("adapter")).path


@pytest.fixture(scope="module")
def server(tmp_path_factory, adapter_path):
    flags = """--device cpu --dtype float32 --served-model-name smol --num-gpu-blocks-override 256 --max-model-len 256
        --enable-auto-tool-choice --reasoning-parser qwen3 --allow-runtime-lora-updating
        --speculative-model [ngram] --num-speculative-tokens 3""".split()  # noqa: SIM905
    flags += ["--default-chat-template-kwargs", '{"opening": ""}']
    flags += ["--chat-template", TEMPLATE, "--lora-modules", f"tuned={adapter_path}"]
    with Server(tmp_path_factory.mktemp("features"), SMOLLM2, *flags) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def client(server):
    return server.openai()


def complete(client, extra=None, **fields):
    fields = {"model": "smol", "prompt": CAP, "temperature": 0, "max_tokens": 5} | fields
    return client.completions.create(extra_body=extra, **fields)


def chat(client, extra=None, **fields):
    fields = {"model": "smol", "messages": ASK, "temperature": 0, "max_tokens": 64} | fields
    return client.chat.completions.create(extra_body=extra, **fields)


def both_ways(client, extra=None, **fields):
    """The reasoning, content, calls and finish reason, which a stream must give just as a whole answer does."""
    (whole,) = chat(client, extra, **fields).choices
    calls = [(call.function.name, call.function.arguments) for call in whole.message.tool_calls or []]
    said = (whole.message.reasoning or "", whole.message.content, calls, whole.finish_reason)

    choices = [chunk.choices[0] for chunk in chat(client, extra, stream=True, **fields)]
    streamed = []
    for call in (call for choice in choices for call in choice.delta.tool_calls or []):
        assert bool(call.id) == bool(call.function.name) == (call.index == len(streamed))
        if call.id:
            streamed.append((call.function.name, ""))
        streamed[call.index] = (streamed[call.index][0], streamed[call.index][1] + call.function.arguments)
    texts = ("".join(getattr(each.delta, name, "") or "" for each in choices) for name in ("reasoning", "content"))
    assert (*texts, streamed, choices[-1].finish_reason) == said
    return said


def saying(text):
    return {"guided_regex": re.escape(text)}


def test_an_adapter_is_chosen_by_model_or_by_lora_name(client, adapted, smollm2_oracle):
    cases = [("tuned", {}, adapted), ("smol", {"lora_name": "tuned"}, adapted), ("smol", {}, smollm2_oracle)]
    with ThreadPoolExecutor(3) as pool:
        answers = list(
            pool.map(lambda c: complete(client, c[1] | {"return_token_ids": True}, model=c[0], logprobs=0), cases)
        )
    assert [answer.model for answer in answers] == ["tuned", "tuned", "smol"]
    for answer, (_, _, oracle) in zip(answers, cases, strict=True):
        (choice,) = answer.choices
        oracle.assert_greedy(choice.prompt_token_ids, choice.token_ids, choice.logprobs.token_logprobs)
    assert answers[0].choices[0].text != answers[2].choices[0].text


def test_adapters_come_and_go(server, client, adapter_path, tmp_path):
    extra = {"lora_name": "extra", "lora_path": adapter_path}
    assert server.ask(LOAD, extra).status == 200
    assert [(card.id, card.parent) for card in client.models.list()] == [
        ("smol", None),
        ("tuned", "smol"),
        ("extra", "smol"),
    ]
    assert complete(client, model="extra").choices[0].text == complete(client, model="tuned").choices[0].text
    for mistake in (extra, extra | {"lora_name": "smol"}, {"lora_name": "empty", "lora_path": str(tmp_path)}):
        assert server.ask(LOAD, mistake).error["code"] == 400
    assert server.ask(LOAD, extra | {"load_inplace": True}).status == 200
    assert server.complete(prompt=CAP, model="tuned", lora_name="extra").error["code"] == 400

    assert [server.ask(UNLOAD, {"lora_name": "extra"}).status for _ in range(2)] == [200, 404]
    for fields in ({"model": "extra"}, {"extra": {"lora_name": "extra"}}):
        with pytest.raises(openai.NotFoundError, match="tuned"):
            complete(client, **fields)
    assert server.metric("vllm:lora_requests_info", max_lora="4", running_lora_adapters="")


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"guided_choice": ["yes", "no"]}, "yes|no"),
        ({"guided_regex": r"\d{3}", "guided_decoding_backend": "outlines"}, r"\d{3}"),
        ({"guided_grammar": 'root ::= "a" [0-9]'}, r"a\d"),
        ({"guided_json": json.dumps(OK), "guided_whitespace_pattern": " "}, r'\{ *"ok" *: *(true|false) *\}'),
        ({"structured_outputs": {"choice": ["maybe"], "json": None}}, "maybe"),
        ({"response_format": {"type": "json_object"}, "logit_bias": {"109": 30}}, r"\{\s*\}"),
    ],
)
def test_every_spelling_of_a_form(client, fields, pattern):
    (choice,) = complete(client, fields, max_tokens=24).choices
    assert re.fullmatch(pattern, choice.text) and choice.finish_reason == "stop"


def test_a_format_leaves_a_text_that_has_it_as_it_is(client):
    city, note = r'{"city": "Troms\u00f8"}', "Note: calm sea END yes"
    schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    assert complete(client, {"guided_json": schema}, prompt=f"{city}\n" * 3, max_tokens=24).choices[0].text == city
    grammar = 'root ::= "Note: " text " END" verdict\ntext ::= [^\\n]+\nverdict ::= " yes" | " no"'
    fields = {"prompt": f"{note}\n" * 3, "logit_bias": {"2": 20}, "max_tokens": 24}
    (choice,) = complete(client, {"guided_grammar": grammar}, **fields).choices
    assert (choice.text, choice.finish_reason) == (note, "stop")


def test_a_request_that_exceeds_the_lexers_limits_fails_alone(server):
    def status(max_tokens):
        fields = {"guided_regex": r"(\w+ ?){1,200}", "temperature": 0, "min_tokens": max_tokens}
        return server.complete(prompt=CAP, max_tokens=max_tokens, **fields).status

    with ThreadPoolExecutor(2) as pool:
        long = pool.submit(status, 200)
        while not long.done():
            assert status(8) == 200
    assert long.result() == 400


def test_a_budget_and_stop_strings_treat_streamed_reasoning_alike(client):
    extra = {"chat_template_kwargs": {"opening": "<think>\n"}, "thinking_token_budget": 4}
    reasoning, content, _, reason = both_ways(client, extra, stop=" ", max_tokens=24)
    assert " " in reasoning and " " not in content and reason == "stop"


def test_the_client_parses_an_answer_into_its_class(client):
    class Verdict(pydantic.BaseModel):
        warm: bool

    answer = client.chat.completions.parse(model="smol", messages=ASK, response_format=Verdict, temperature=0)
    assert isinstance(answer.choices[0].message.parsed, Verdict)


def test_white_space_under_a_schema_is_bounded(client):
    fields = {"response_format": OK_FORMAT, "logit_bias": {"198": 20, "216": 20}}
    for choice in chat(client, **fields).choices + chat(client, n=3, temperature=1, seed=1, **fields).choices:
        jsonschema.validate(json.loads(choice.message.content), OK)
        assert choice.finish_reason == "stop"
    assert chat(client, max_tokens=3, **fields).choices[0].finish_reason == "length"


def test_logprobs_under_a_schema_are_strict_json(server):
    chunks = server.stream(prompt=CAP, echo=True, logprobs=5, top_k=1, response_format=OK_FORMAT, max_tokens=8)
    tops = [top for chunk in chunks for top in chunk["choices"][0]["logprobs"]["top_logprobs"]]
    assert len(tops) > 5 and all(-9999 <= value <= 0 for top in tops[1:] for value in top.values())


@pytest.mark.parametrize("arguments", ['{"id":42}', "{}"])
def test_the_models_own_calls_are_read_by_the_templates_parser(client, arguments):
    text = CALL.replace('{"id":42}', arguments)
    assert both_ways(client, saying(text), tools=TOOLS) == ("", "", [("f", arguments)], "tool_calls")


def test_several_calls_and_what_turns_them_off(client):
    text, call = saying(f"So:{CALL}{CALL}"), ("f", '{"id":42}')
    assert both_ways(client, text, tools=TOOLS) == ("", "So:", [call, call], "tool_calls")
    assert len(chat(client, text, tools=TOOLS, parallel_tool_calls=False).choices[0].message.tool_calls) == 1
    (choice,) = chat(client, saying(CALL), tools=TOOLS, tool_choice="none").choices
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == (CALL, None, "stop")


@pytest.mark.parametrize("limit", [3, 12])
def test_a_call_that_is_cut_off_early_stays_text(client, limit):
    text = chat(client, saying(CALL), tools=TOOLS, tool_choice="none", max_tokens=limit).choices[0].message.content
    assert both_ways(client, saying(CALL), tools=TOOLS, max_tokens=limit) == ("", text, [], "length")


def test_a_call_that_a_stop_string_cuts_is_not_said_to_be_whole(client):
    assert both_ways(client, saying(CALL), tools=TOOLS, stop="2") == ("", "", [("f", '{"id":4')], "stop")


def test_required_calls_obey_their_own_tools_schemas(client):
    fields = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    choices = chat(client, n=8, temperature=2, seed=3, max_tokens=120, **fields).choices
    for choice in choices:
        (call,) = choice.message.tool_calls
        jsonschema.validate(json.loads(call.function.arguments), PARAMETERS[call.function.name])
        assert choice.finish_reason == "tool_calls"
    assert {choice.message.tool_calls[0].function.name for choice in choices} == {"f", "g"}


def test_required_calls_may_be_several(client):
    """The bias is against the token that would end the reply."""
    calls = both_ways(client, tools=TOOLS, tool_choice="required", logit_bias={"2": -100}, max_tokens=100)[2]
    assert len(calls) > 1


def test_a_named_call_obeys_its_schema(client):
    named = {"type": "function", "function": {"name": "g"}}
    _, content, ((name, arguments),), reason = both_ways(client, tools=TOOLS, tool_choice=named)
    jsonschema.validate(json.loads(arguments), PARAMETERS["g"])
    assert (content, name, reason) == ("", "g", "stop")
    bare = [{"type": "function", "function": {"name": "g"}}]
    assert json.loads(both_ways(client, tools=bare, tool_choice=named)[2][0][1]) == {}


def test_reasoning_is_set_apart(client):
    assert both_ways(client, saying("<think>\nHm.\n</think>\n\nNo.")) == ("Hm.", "No.", [], "stop")
    begun = {"chat_template_kwargs": {"opening": "<think>\n"}}
    reasoning, content, _, reason = both_ways(client, begun, max_tokens=5)
    assert reasoning and (content, reason) == ("", "length")
    assert chat(client, begun | {"include_reasoning": False}, max_tokens=2).choices[0].message.reasoning is None


def test_a_form_holds_only_after_the_reasoning(server, client):
    """Each biased token is taken once, and then penalised. The last is in the prompt, and so penalised already."""
    script = {"Well": 500, "</": 400, "th": 300, "ink": 200, ">": 100_000}
    bias = {server.ask("/tokenize", {"prompt": word}).json["tokens"][0]: value for word, value in script.items()}
    extra = {"chat_template_kwargs": {"opening": "<think>\n"}, "repetition_penalty": 1000}
    reasoning, content, _, reason = both_ways(client, extra, response_format=OK_FORMAT, logit_bias=bias)
    jsonschema.validate(json.loads(content), OK)
    assert (reasoning, reason) == ("Well", "stop")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "h"}}}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": "always"}, "body.tool_choice"),
        ({"tools": TOOLS * 2}, "tools"),
        ({"tools": [{"type": "web_search"}]}, "tools"),
        ({"tools": [{"function": {"name": "f", "parameters": {"type": "string"}}}]}, "tools"),
        ({"tools": [{"function": {"name": "f", "parameters": {"$ref": "#/no"}}}], "tool_choice": "required"}, "tools"),
        ({"tools": TOOLS, "tool_choice": "required", "guided_regex": "a"}, "tools"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 5}}}}, "response_format"),
        ({"guided_regex": "("}, "guided_regex"),
        ({"allowed_token_ids": [10**6]}, "allowed_token_ids"),
    ],
)
def test_a_mistake_is_a_400_before_the_stream_begins(server, fields, param):
    error = server.ask(CHAT, {"messages": ASK, "stream": True} | fields).error
    assert (error["code"], error["param"]) == (400, param)


def test_allowed_tokens_and_bad_words(client):
    assert complete(client, {"allowed_token_ids": [28]}).choices[0].text == ",,,,,"
    assert "Paris" in complete(client).choices[0].text
    assert "Paris" not in complete(client, {"bad_words": ["Paris"]}).choices[0].text


def test_best_of_keeps_the_likeliest(client):
    fields = {"temperature": 1.5, "seed": 5, "logprobs": 0}
    drawn = sorted(complete(client, n=4, **fields).choices, key=lambda choice: -sum(choice.logprobs.token_logprobs))
    best = [choice.text for choice in drawn[:2]]
    assert [choice.text for choice in complete(client, n=2, best_of=4, **fields).choices] == best
    assert [chunk.choices[0].text for chunk in complete(client, n=2, best_of=4, stream=True, **fields)] == best


def test_beams_are_those_of_transformers(client, smollm2_oracle):
    choices = complete(client, {"use_beam_search": True, "return_token_ids": True}, n=2, best_of=3).choices
    prompt = torch.tensor([choices[0].prompt_token_ids])
    beams = smollm2_oracle.model.generate(prompt, num_beams=3, num_return_sequences=2, max_new_tokens=5)
    assert [choice.token_ids for choice in choices] == beams[:, prompt.shape[1] :].tolist()


def test_acceptance_shows_in_the_metrics(server, client):
    complete(client, prompt="one two three four " * 6, max_tokens=16)
    drafts, drafted, accepted = (
        server.metric(f"vllm:spec_decode_num_{name}_total") for name in ("drafts", "draft_tokens", "accepted_tokens")
    )
    assert 0 < drafts <= drafted and 0 < accepted <= drafted


def test_a_model_that_generates_gives_no_embeddings(client):
    with pytest.raises(openai.BadRequestError, match="--runner pooling"):
        client.embeddings.create(model="smol", input="a")


def test_constraints_that_leave_no_token_are_the_mistake_of_the_client(server):
    body = {"prompt": CAP, "guided_choice": ["yes"], "allowed_token_ids": [500]}
    answer = server.complete(**body)
    assert answer.status == 400 and "No token is left" in answer.error["message"]
    assert server.stream(**body)[-1]["error"]["code"] == 400
