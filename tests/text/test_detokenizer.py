import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from crosswind import SamplingParams
from crosswind.config import EngineConfig
from crosswind.text.detokenizer import Detokenizer
from crosswind.text.tokenizer import Tokenizer
from tests.support.checkpoints import SMOLLM2
from tests.support.front_end import BOS, EOS, KINDS, small_tokenizer, tokenizer

WORDS = st.sampled_from(["the", " dog", " ", "  ", "\n", "你好", "🌶", "é", "\ufffd", "</s>", ","])


def one_by_one(words, prompt, output, **fields):
    detokenizer = Detokenizer(words, SamplingParams(**fields), prompt)
    return [detokenizer.feed([token]) for token in output] + [detokenizer.feed([], last=True)]


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(WORDS, min_size=1, max_size=8), st.booleans(), st.data())
def test_prompt_and_output_together_read_as_transformers_decodes_them(kind, parts, skip, data):
    words = tokenizer(kind)
    ids = words.hf.encode("".join(parts))
    cut = data.draw(st.integers(1, len(ids)))
    whole = words.hf.decode(ids, skip_special_tokens=skip)
    prompt = "".join(one_by_one(words, [BOS], ids[1:cut], skip_special_tokens=skip)[:-1])
    output = "".join(one_by_one(words, ids[:cut], ids[cut:], skip_special_tokens=skip))
    assert ("" if skip else "<s>") + prompt + output == whole


@pytest.mark.parametrize("kind", KINDS)
def test_a_character_is_held_back_until_it_is_whole(kind):
    words = tokenizer(kind)
    ids = words.hf.encode("the🌶")
    assert one_by_one(words, ids[:-4], ids[-4:]) == ["", "", "", "🌶", ""]
    assert one_by_one(words, ids[:-4], ids[-4:-1]) == ["", "", "", "\ufffd"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_form_gets_nothing_of_a_character_that_the_prompt_cut_off(kind):
    words = tokenizer(kind)
    prompt, output = words.hf.encode("the🌶")[:-1], words.hf.encode("the,")[-1:]
    assert "".join(one_by_one(words, prompt, output, structured_outputs={"regex": ","})) == ","


def test_the_first_word_keeps_its_space_unless_it_opens_the_text():
    words = tokenizer("sentencepiece")
    _, the, dog = words.hf.encode("the dog")
    assert "".join(one_by_one(words, [BOS, the], [dog])) == " dog"
    assert "".join(one_by_one(words, [BOS], [the, dog])) == "the dog"


@pytest.mark.parametrize("kind", KINDS)
def test_ids_past_the_tokenizer_decode_to_nothing(kind):
    words = tokenizer(kind)
    _, the, dog = words.hf.encode("the dog")
    assert "".join(one_by_one(words, [the, 999], [998, dog, 999])) == " dog"
    assert words.token_text(999) == ""


@pytest.mark.parametrize("kind", KINDS)
def test_pieces_of_a_character_have_their_own_bytes_and_names(kind):
    words = tokenizer(kind)
    ids = words.hf.encode("the你")[-3:]
    assert b"".join(words.token_bytes[token] for token in ids) == "你".encode()
    assert [words.token_text(token) for token in ids] == [r"bytes:\xe4", r"bytes:\xbd", r"bytes:\xa0"]


def test_a_tokenizer_that_spaces_out_special_tokens_can_be_told_not_to():
    hf = small_tokenizer("byte-level")
    hf.backend_tokenizer.decoder = None  # tokens are then joined with spaces
    words, shown = Tokenizer(hf), {"skip_special_tokens": False}
    assert "".join(one_by_one(words, [BOS], [EOS, BOS], **shown)) == " </s> <s>"
    assert "".join(one_by_one(words, [BOS], [EOS, BOS], **shown, spaces_between_special_tokens=False)) == "</s><s>"


@pytest.mark.parametrize("kind", KINDS)
def test_a_text_that_starts_with_bos_gets_no_second_one(kind):
    plain, opened = tokenizer(kind).encode(["the dog", "<s>the dog"])
    assert plain.count(BOS) == opened.count(BOS) == 1


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.lists(st.integers(0, 400), max_size=5), max_size=6), st.booleans())
def test_any_ids_in_any_groups_give_the_text_of_all_their_bytes(kind, groups, skip):
    words = tokenizer(kind)
    detokenizer = Detokenizer(words, SamplingParams(skip_special_tokens=skip), words.hf.encode("the"))
    text = "".join([*map(detokenizer.feed, groups), detokenizer.feed([], last=True)])
    ids = [token for group in groups for token in group if not (skip and token <= EOS)]
    assert text == b"".join(words.token_bytes[token] for token in ids).decode(errors="replace")
    if kind == "byte-level":  # the other kind's decoder gives up on a whole run of bytes if one of them is wrong
        assert text == words.hf.decode(ids)


@pytest.mark.slow
def test_a_real_vocabulary_in_any_order_decodes_as_in_transformers():
    words = Tokenizer.load(EngineConfig(SMOLLM2))
    ids = list(range(len(words.hf)))
    random.Random(0).shuffle(ids)
    assert "".join(one_by_one(words, [BOS], ids)) == words.hf.decode(ids, skip_special_tokens=True)


def test_a_folder_with_no_tokenizer_is_refused_with_the_remedy(tiny):
    with pytest.raises(ValueError, match="skip_tokenizer_init"):
        Tokenizer.load(EngineConfig(tiny("qwen3")))
