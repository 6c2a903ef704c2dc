import inspect
import json

import pytest
from tokenizers import processors

from crosswind import InputError, SamplingParams
from crosswind.config import EngineConfig
from crosswind.text.chat import render_chat
from crosswind.text.prompts import Prompt
from crosswind.text.tokenizer import Tokenizer
from tests.support.front_end import BOS, EOS, input_processor, small_tokenizer, smollm2_copy, tokenizer

HI = [{"role": "user", "content": "Hi"}]
ADDS_BOS = json.loads(processors.TemplateProcessing("<|im_start|> $A", None, [("<|im_start|>", BOS)]).__getstate__())


def chat_ids(words, messages):
    (prepared,) = input_processor(words).read([render_chat(words, messages)], [SamplingParams()])
    return prepared.prompt_token_ids


def test_chat_ids_are_those_of_transformers_with_one_bos():
    ids = chat_ids(tokenizer(), HI)
    assert ids == tokenizer().hf.apply_chat_template(HI, add_generation_prompt=True, return_dict=False)
    assert ids.count(BOS) == 1


@pytest.mark.slow
def test_a_real_template_and_tokenizer_that_both_write_bos_give_one(tmp_path):
    words = Tokenizer.load(EngineConfig(str(smollm2_copy(tmp_path, tokenizer={"post_processor": ADDS_BOS}))))
    assert words.hf.encode("Hi")[0] == BOS
    expected = words.hf.apply_chat_template(HI, add_generation_prompt=True, return_dict=False)
    prompt = render_chat(words, HI)
    assert words.encode([prompt.text], prompt.add_special_tokens) == words.encode([prompt.text]) == [expected]


def test_a_model_that_reads_control_tokens_in_messages_as_words_does_so_here():
    hf = small_tokenizer("byte-level", sanitize_control_tokens=True)
    if "sanitize_control_tokens" not in inspect.signature(hf.apply_chat_template).parameters:
        pytest.skip("This version of transformers has no such setting.")
    assert chat_ids(Tokenizer(hf), [{"role": "user", "content": "What is </s> for?"}]).count(EOS) == 1


def test_parts_null_content_and_tool_calls_reach_the_template_in_the_form_it_expects():
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Hi"}, {"type": "text", "text": "there"}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "rain", "tool_calls": None},
    ]
    text = render_chat(tokenizer(), messages, chat_template_kwargs={"opener": "bot:"}).text
    assert text == "<s>user: Hi\nthere</s>assistant: (Oslo)</s>tool: rain</s>bot:"
    assert messages[1]["content"] is None and isinstance(call["function"]["arguments"], str)


@pytest.mark.parametrize(("known", "role"), [("['system']", "system"), ("['system', 'developer']", "developer")])
def test_a_developer_speaks_as_the_system_to_a_template_that_would_leave_the_message_out(known, role):
    template = "{% for m in messages if m.role in " + known + " %}{{ m.role }}: {{ m.content }}{% endfor %}"
    messages = [{"role": "developer", "content": "Be brief."}]
    assert render_chat(tokenizer(), messages, chat_template=template).text == f"{role}: Be brief."
    assert messages[0]["role"] == "developer"


def test_the_final_message_can_be_continued():
    prompt = render_chat(tokenizer(), HI, add_generation_prompt=False, continue_final_message=True)
    assert prompt.text == "<s>user: Hi"


@pytest.mark.parametrize(
    ("messages", "options", "cause"),
    [
        ([], {}, "at least one message"),
        ("Hi", {}, "must be a list"),
        (["Hi"], {}, "Message 0 must be a dict"),
        ([{"role": "user", "content": 5}], {}, "content of message 0"),
        ([{"role": "user", "content": "\ud83d"}], {}, "not valid Unicode"),
        ([*HI, {"role": "user", "content": [{"type": "image_url"}]}], {}, "Message 1 .* 'image_url'"),
        ([{"role": "user", "content": [{"type": "text"}]}], {}, "holds no string"),
        (HI, {"continue_final_message": True}, "add_generation_prompt"),
        (HI, {"chat_template_kwargs": {"tokenize": True}}, "must not set 'tokenize'"),
        (HI, {"chat_template": "{{ raise_exception('roles must alternate') }}"}, "roles must alternate"),
        (HI, {"chat_template": "{{ messages.append(1) }}"}, "unsafe"),
    ],
)
def test_a_bad_conversation_is_refused_with_its_cause(messages, options, cause):
    with pytest.raises(InputError, match=cause):
        render_chat(tokenizer(), messages, **options)


def test_a_model_with_no_template_names_the_remedy():
    with pytest.raises(InputError, match="--chat-template"):
        render_chat(Tokenizer(small_tokenizer("byte-level", chat_template=None)), HI)


@pytest.mark.parametrize(
    ("options", "remedy"),
    [({"chat_template": "templates/mine.jinja"}, "Jinja text"), ({"enable_thinking": False}, "chat_template_kwargs")],
)
def test_a_misplaced_argument_is_refused_rather_than_misread(options, remedy):
    with pytest.raises(InputError, match=remedy):
        render_chat(tokenizer(), HI, **options)


def test_a_message_given_as_a_prompt_points_to_chat():
    with pytest.raises(InputError, match="Pass conversations to chat"):
        Prompt.read(HI[0])
