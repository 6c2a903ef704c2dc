"""Models that think and call tools have their tags as tokens, which some tokenizers count as special."""

import json
import shutil

import msgspec
import pytest

from crosswind.entrypoints.openai.preprocessor import Preprocessor
from crosswind.entrypoints.openai.routes import CHAT
from crosswind.entrypoints.openai.settings import Settings
from crosswind.llm.offline import InternalLLM
from tests.support.front_end import small_tokenizer
from tests.support.reference import decide

pytestmark = pytest.mark.slow

TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
OPENING, WRONG, RIGHT = '{"name":"f","arguments":', '{"z":0}}', "{}}"
SETTINGS = Settings(served_model_name=["tiny"], tool_call_parser="hermes", reasoning_parser="qwen3")
TOOLS = [{"type": "function", "function": {"name": "f"}}]


@pytest.fixture(scope="module", params=[False, True], ids=["added", "special"])
def llm(request, tiny, tmp_path_factory):
    folder = shutil.copytree(tiny(), tmp_path_factory.mktemp("tags"), dirs_exist_ok=True)
    tokenizer = small_tokenizer("byte-level")
    tokenizer.add_tokens(TAGS, special_tokens=request.param)
    tokenizer.add_tokens([OPENING, WRONG, RIGHT])
    tokenizer.save_pretrained(folder)
    with InternalLLM(decide(folder, dtype="float32", num_gpu_blocks_override=64)) as llm:
        yield llm


def ask(llm, script, **fields):
    """The model says the script's tokens first, if it may: the penalty undoes a token's bias once it is taken."""
    ids = llm.tokenizer.hf.convert_tokens_to_ids(script)
    given = {
        "messages": [{"role": "user", "content": "Hi"}],
        "tools": TOOLS,
        "temperature": 0,
        "max_tokens": 60,
        "logit_bias": {str(token): 100 * (len(ids) - place) for place, token in enumerate(ids)},
        "repetition_penalty": 1000,
    }
    body = msgspec.convert(given | fields, CHAT.body_type)
    builder = CHAT.prepare(Preprocessor(llm, SETTINGS), "1", body)
    answer = builder.full_response(llm.run_in_order(iter([builder.prepared_prompts])))
    message = json.loads(answer)["choices"][0]["message"]
    calls = [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in message["tool_calls"]]
    return message["reasoning"], message["content"], calls


def test_a_forced_call_may_follow_a_thought_or_come_at_once(llm):
    forced = {"tool_choice": "required", "parallel_tool_calls": False}
    assert ask(llm, ["<think>", "Z", "</think>"], **forced) == ("Z", "", [("f", {})])
    assert ask(llm, ["["], **forced) == (None, "", [("f", {})])


def test_a_strict_tool_holds_the_arguments_of_the_models_own_call(llm):
    strict = [{"type": "function", "function": {"name": "f", "strict": True}}]
    script = ["<think>", "Z", "</think>", "<tool_call>", OPENING, WRONG, RIGHT]
    assert ask(llm, script, tools=strict, max_tokens=6) == ("Z", "", [("f", {})])
    assert ask(llm, script, max_tokens=6) == ("Z", "", [("f", {"z": 0})])


def test_the_parser_sees_the_tags_of_the_models_own_call(llm):
    special = llm.tokenizer.hf.convert_tokens_to_ids(TAGS[2]) in llm.tokenizer.special_ids
    opening, closing = (tag if special else json.dumps(tag) for tag in TAGS[2:])
    call = json.dumps('{"name": "f", "arguments": {"a": 1}}')
    grammar = f"start: {opening} {call} {closing}"
    assert ask(llm, ["<think>", "Z", "</think>"], guided_grammar=grammar) == ("Z", "", [("f", {"a": 1})])
