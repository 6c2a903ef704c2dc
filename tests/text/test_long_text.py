"""A long text is tokenised in pieces, and must get the ids that transformers gives for the whole of it."""

import random

import pytest

from crosswind import InputError, SamplingParams
from crosswind.config import EngineConfig
from crosswind.text import input_processor as input_module
from crosswind.text import long_text
from crosswind.text import tokenizer as tokenizer_module
from crosswind.text.prompts import Prompt
from crosswind.text.tokenizer import Tokenizer
from tests.support.chatglm import write_tokenizer
from tests.support.checkpoints import SMOLLM2
from tests.support.front_end import KINDS, input_processor, tokenizer

PARTS = [
    "the",
    " dog",
    "don't",
    " ",
    "   ",
    "\n\n",
    ".",
    ",",
    "12345",
    "你好。",
    "🌶",
    "e\u0301",
    "<s>",
    "<|im_end|>",
    "sop",
]
PUBLISHED = [SMOLLM2, "sentence-transformers/all-MiniLM-L6-v2"]


@pytest.fixture(
    scope="module", params=[*KINDS, *(pytest.param(n, marks=pytest.mark.slow) for n in [*PUBLISHED, "glm"])]
)
def words(request, tmp_path_factory):
    if request.param == "glm":
        write_tokenizer(folder := tmp_path_factory.mktemp("glm"))
        return Tokenizer.load(EngineConfig(str(folder)))
    return tokenizer(request.param) if request.param in KINDS else Tokenizer.load(EngineConfig(request.param))


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(long_text, "PIECE_LENGTH", 300)
    monkeypatch.setattr(tokenizer_module, "DECODE_PIECE_TOKENS", 7)
    for module in (tokenizer_module, input_module):
        monkeypatch.setattr(module, "LONG_TEXT_LENGTH", 600)


def random_text(seed):
    return "a " + "".join(random.Random(seed).choices(PARTS, k=2000))


@pytest.mark.parametrize("special", [True, False])
def test_the_pieces_are_the_ids_of_the_whole_text(words, small_pieces, special):
    for seed in range(3):
        pieces = list(words.encode_pieces(random_text(seed), special))
        assert len(pieces) > 10
        assert sum(pieces, []) == words.hf.encode(random_text(seed), add_special_tokens=special)  # noqa: RUF017


@pytest.mark.parametrize("run", ["a", "the", " ", "🌶", "7"])
def test_a_run_with_no_end_of_a_word_is_cut_too_and_loses_nothing(words, small_pieces, run):
    text = f"dog {run * 3000} dog"
    assert len(list(words.encode_pieces(text, False))) > 5
    ours, whole = (words.decode(token_ids) for token_ids in (words.encode([text])[0], words.hf.encode(text)))
    assert ours == whole if run.isspace() else ours.replace(" ", "") == whole.replace(" ", "")


def test_decoding_in_pieces_gives_the_whole_text(words, small_pieces):
    token_ids = words.hf.encode(random_text(0), add_special_tokens=False)
    assert "".join(words.decode_pieces(token_ids)) == words.decode(token_ids)


@pytest.mark.parametrize("side", [None, "left", "right"])
@pytest.mark.parametrize("text", ["the dog " * 20, random_text(0)], ids=["short", "long"])
def test_either_end_of_a_prompt_can_be_truncated(small_pieces, text, side):
    prompt, params = Prompt(text, truncation_side=side), SamplingParams(truncate_prompt_tokens=9)
    (prepared,) = input_processor(tokenizer()).read([prompt], [params])
    whole = tokenizer().hf.encode(text)
    assert prepared.prompt_token_ids == (whole[:9] if side == "right" else whole[-9:])


@pytest.mark.parametrize("unit", ["lazy dog ", "a"])
def test_a_text_that_cannot_fit_is_refused_after_its_first_piece(monkeypatch, unit):
    words, lengths = tokenizer(), []
    encode = words._encode
    monkeypatch.setattr(words, "_encode", lambda texts, **k: lengths.extend(map(len, texts)) or encode(texts, **k))
    (error,) = input_processor(words).read([unit * (2**23 // len(unit))], [SamplingParams()])
    assert isinstance(error, InputError) and "has at least" in str(error)
    assert sum(lengths) < long_text.LONG_TEXT_LENGTH
