"""Whatever JSON a client sends, a real server answers it or refuses it, and goes on."""

import json

import msgspec.inspect as kinds
import pytest
from hypothesis import given
from hypothesis import strategies as st

from crosswind.entrypoints.openai.protocol import ChatRequest, CompletionRequest, DetokenizeRequest, TokenizeRequest
from tests.support.any_input import fuzz, json_values, numbers, texts
from tests.support.batch_jobs import ENGINE
from tests.support.checkpoints import write_tiny
from tests.support.front_end import small_tokenizer
from tests.support.server import Server, strict_json

HELLO = {"messages": [{"role": "user", "content": "Hi"}]}
TOOLS = {"tools": [{"type": "function", "function": {"name": "f"}}]}
ROUTES = [
    ("/v1/completions", CompletionRequest, {"prompt": "a", "max_tokens": 3}),
    ("/v1/completions", CompletionRequest, {"prompt": ["a", "b"], "echo": True, "logprobs": 1, "stream": True}),
    ("/v1/completions", CompletionRequest, {"prompt": "a", "use_beam_search": True, "n": 2, "max_tokens": 3}),
    ("/v1/chat/completions", ChatRequest, HELLO | {"max_tokens": 3}),
    ("/v1/chat/completions", ChatRequest, HELLO | TOOLS | {"stream": True, "tool_choice": "required"}),
    ("/v1/chat/completions", ChatRequest, HELLO | TOOLS | {"echo": True, "continue_final_message": True}),
    ("/tokenize", TokenizeRequest, HELLO),
    ("/tokenize", TokenizeRequest, {"prompt": "a"}),
    ("/detokenize", DetokenizeRequest, {"tokens": [5]}),
]
KEYS = """role content text type function name parameters arguments strict tool_calls reasoning messages json regex
    choice grammar properties required $ref $defs enum object 5"""
WORDS = st.sampled_from(KEYS.split())
ANYTHING = json_values(WORDS) | WORDS
FUNCTION = st.fixed_dictionaries({"name": st.just("f")}, optional=dict.fromkeys(("parameters", "strict"), ANYTHING))
OBJECTS = st.one_of(
    st.dictionaries(WORDS, ANYTHING, max_size=3),
    st.dictionaries(WORDS, ANYTHING, max_size=2).map(lambda more: {"role": "assistant", "content": "a"} | more),
    st.fixed_dictionaries({"function": FUNCTION}),
)


def values(kind):
    """Of the right type, since the wrong one is refused at once, and so tries little."""
    match kind:
        case kinds.UnionType():
            return st.one_of(*map(values, kind.types))
        case kinds.ListType():
            return st.lists(values(kind.item_type), max_size=3)
        case kinds.DictType(value_type=kinds.FloatType()):
            return st.dictionaries(numbers.map(str), numbers, max_size=2)
        case kinds.StructType():
            return st.fixed_dictionaries({}, optional={field.name: values(field.type) for field in kind.fields})
        case kinds.LiteralType():
            return st.sampled_from(kind.values)
    plain = {kinds.IntType: numbers, kinds.FloatType: numbers, kinds.StrType: texts, kinds.BoolType: st.booleans()}
    return (plain | {kinds.DictType: OBJECTS}).get(type(kind), ANYTHING)


def requests(path, kind, good):
    field = st.one_of(st.tuples(st.just(each.name), values(each.type)) for each in kinds.type_info(kind).fields)
    return st.lists(field, min_size=1, max_size=3).map(lambda fields: (path, good | dict(fields)))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("any-body"), small_tokenizer("byte-level")
    tokenizer.save_pretrained(folder)
    write_tiny(folder, "llama", vocab_size=len(tokenizer), num_hidden_layers=1, max_position_embeddings=48)
    flags = "--tool-call-parser hermes --reasoning-parser qwen3 --scheduling-policy priority"
    with Server(folder, folder, *ENGINE, *flags.split()) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.mark.slow
@fuzz
@given(asked=st.one_of(requests(*route) for route in ROUTES))
def test_any_body_gets_an_answer_or_a_4xx(server, asked):
    answer = server.ask(*asked)
    last = strict_json(answer.data.split(b"\n\n")[-3][6:]) if answer.data.startswith(b"data: ") else answer.json
    assert last.get("error", {}).get("code", answer.status) < 500, json.dumps(last)
