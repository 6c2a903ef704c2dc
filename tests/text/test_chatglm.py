"""ChatGLM3's tokenizer, against SentencePiece itself and the way that the model's authors build a prompt with it."""

import json
import random
import shutil

import pytest

from crosswind import LLM, InputError, SamplingParams
from crosswind.config import EngineConfig
from crosswind.text.chat import render_chat
from crosswind.text.detokenizer import Detokenizer
from crosswind.text.tokenizer import Tokenizer
from tests.support.chatglm import write_tokenizer
from tests.support.oracle import Oracle

PIECES = 380
GMASK, SOP, SYSTEM, USER, ASSISTANT, OBSERVATION = (PIECES + offset for offset in (1, 3, 5, 6, 7, 8))
HI = [{"role": "user", "content": "hi"}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chatglm")
    (folder / "config.json").write_text('{"model_type": "chatglm"}')
    return folder


@pytest.fixture(scope="module")
def pieces(folder):
    return write_tokenizer(folder)


@pytest.fixture(scope="module")
def words(folder, pieces):
    return Tokenizer.load(EngineConfig(str(folder), trust_remote_code=True))


def authors_prompt(pieces, *turns):
    """A turn is its role, then its first line and its content, each encoded alone."""
    parts = ([role, *pieces.encode(metadata + "\n"), *pieces.encode(content)] for role, metadata, content in turns)
    return [GMASK, SOP, *(token for part in parts for token in part), ASSISTANT]


def chat_ids(words, messages, **options):
    prompt = render_chat(words, messages, **options)
    return prompt.token_ids or words.encode([prompt.text], prompt.add_special_tokens)[0]


@pytest.mark.parametrize("text", ["", "你好", " two  spaces\n🌶", "people stop philosophy", "sop", "eop"])
def test_a_prompt_is_the_opening_and_sentencepieces_ids(words, pieces, text):
    assert words.encode([text]) == [[GMASK, SOP, *pieces.encode(text)]]
    assert words.hf.decode(words.hf.encode(text), skip_special_tokens=True) == text


def test_a_prompt_in_the_published_templates_form_gets_no_second_opening(words, pieces):
    assert words.encode(["[gMASK]sop<|user|>\n hi<|assistant|>"]) == [authors_prompt(pieces, (USER, "", "hi"))]


@pytest.mark.parametrize("content", ["hi", "", " hi\n\n你好 ", "\nsop"])
def test_a_conversation_has_the_authors_ids(words, pieces, content):
    messages = [
        {"role": "system", "content": content},
        {"role": "user", "content": "what is the weather?"},
        {"role": "assistant", "metadata": "weather", "content": content},
        {"role": "observation", "content": "rain"},
    ]
    turns = (SYSTEM, "", content), (USER, "", "what is the weather?"), (ASSISTANT, "weather", content)
    assert chat_ids(words, messages) == authors_prompt(pieces, *turns, (OBSERVATION, "", "rain"))


def test_openais_tools_and_calls_are_written_as_the_model_knows_them(words, pieces):
    function = {"name": "weather", "description": "天气"}
    call = {"function": {"name": "weather", "arguments": '{"city": "Oslo", "hourly": true}'}}
    messages = [*HI, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "rain"}]
    task = "Answer the following questions as best as you can. You have access to the following tools:\n"
    assert chat_ids(words, messages, tools=[{"type": "function", "function": function}]) == authors_prompt(
        pieces,
        (SYSTEM, "", task + json.dumps([function], indent=4, ensure_ascii=False)),
        (USER, "", "hi"),
        (ASSISTANT, "weather", "```python\ntool_call(city='Oslo', hourly=True)\n```"),
        (OBSERVATION, "", "rain"),
    )


def test_a_roles_marker_within_a_message_is_plain_text(words, pieces):
    content = "what is <|system|> or [gMASK]sop for?"
    call = {"function": {"name": "f", "arguments": '{"a": "<|user|>"}'}}
    messages = [{"role": "user", "content": content}, {"role": "assistant", "tool_calls": [call]}]
    turns = (USER, "", content), (ASSISTANT, "f", "```python\ntool_call(a='<|user|>')\n```")
    assert chat_ids(words, messages) == authors_prompt(pieces, *turns)
    assert content in render_chat(words, messages).text


def test_an_unknown_role_is_refused(words):
    with pytest.raises(InputError, match="no role narrator"):
        render_chat(words, [{"role": "narrator", "content": "hi"}])


def test_streamed_text_is_sentencepieces_and_padding_ids_add_nothing(words, pieces):
    rng, text = random.Random(0), "the 🌶 of 世界,  philosophy\nstop"
    token_ids = pieces.encode(text)
    for extra in (PIECES + 9, 999, USER, 2):
        token_ids.insert(rng.randrange(len(token_ids)), extra)
    detokenizer = Detokenizer(words, SamplingParams(), [GMASK, SOP])
    assert "".join(detokenizer.feed([token]) for token in token_ids) == text
    assert words.token_text(999) == ""


def test_damaged_settings_do_not_let_the_checkpoints_code_run(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "tokenizer_config.json").write_text("{")
    with pytest.raises(ValueError, match=r"tokenizer_config\.json is not valid JSON"):
        Tokenizer.load(EngineConfig(str(tmp_path), trust_remote_code=True))


def test_a_saved_tokenizer_loads_again(words, tmp_path):
    words.hf.save_pretrained(tmp_path)
    assert chat_ids(Tokenizer.load(EngineConfig(str(tmp_path))), HI) == chat_ids(words, HI)


def test_a_template_of_the_checkpoints_own_is_kept(folder, pieces, tmp_path):
    shutil.copy(folder / "tokenizer.model", tmp_path)
    settings = {"tokenizer_class": "ChatGLMTokenizer", "chat_template": "Q: {{ messages[0].content }}"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    assert render_chat(Tokenizer.load(EngineConfig(str(tmp_path))), HI).text == "Q: hi"


def test_version_2_is_not_given_roles_that_it_never_saw(folder, pieces, tmp_path):
    shutil.copy(folder / "tokenizer.model", tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "chatglm", "_name_or_path": "THUDM/chatglm2-6b"}')
    with pytest.raises(InputError, match="no chat template"):
        render_chat(Tokenizer.load(EngineConfig(str(tmp_path))), HI)


@pytest.mark.parametrize("content", [None, b"not a model"])
def test_a_missing_or_damaged_file_is_named(tmp_path, content):
    (tmp_path / "config.json").write_text('{"model_type": "chatglm"}')
    if content:
        (tmp_path / "tokenizer.model").write_bytes(content)
    with pytest.raises(ValueError, match=r"did not load .*tokenizer\.model"):
        Tokenizer.load(EngineConfig(str(tmp_path), trust_remote_code=True))


@pytest.mark.slow
def test_the_model_chats_as_transformers_glm_does_and_stops_at_the_next_turn(tiny, tmp_path):
    folder = shutil.copytree(tiny("chatglm"), tmp_path, dirs_exist_ok=True)
    pieces = write_tokenizer(folder)
    with LLM(folder, device="cpu", trust_remote_code=True, num_gpu_blocks_override=64) as llm:
        (result,) = llm.chat(HI, SamplingParams(temperature=0, max_tokens=8))
        assert result.prompt_token_ids == authors_prompt(pieces, (USER, "", "hi"))
        Oracle(folder).assert_greedy(result.prompt_token_ids, result.outputs[0].token_ids)
        for stop_id, length in ((2, 1), (USER, 1), (OBSERVATION, 1), (ASSISTANT, 3)):
            (result,) = llm.chat(HI, SamplingParams(temperature=0, max_tokens=3, logit_bias={stop_id: 100}))
            assert list(result.outputs[0].token_ids) == [stop_id] * length
