"""How a query and a document become a prompt, against the tokenizer's own pairs."""

import functools
import random
from dataclasses import replace

import pytest
import transformers

from crosswind import InputError, PoolingParams
from crosswind.backend import Pooling
from crosswind.engine.messages import EngineInfo
from crosswind.models.classifier import Classifier, PairFormat
from crosswind.text.long_text import LONG_TEXT_LENGTH
from crosswind.text.scorer import ScoreOptions, Scorer
from crosswind.text.tokenizer import Tokenizer
from tests.support.front_end import KINDS, tokenizer
from tests.support.scoring import MS_MARCO, SCORE_TEMPLATE

LIMIT = 64
WORDS = ["the", "lazy", "dog", "unaffable", "你好", "[SEP]", "é", "1", ",", "🌶"]


@functools.cache
def bert():
    return Tokenizer(transformers.AutoTokenizer.from_pretrained(MS_MARCO))


def scorer(tokenizer, kind="separators", truncate=None, **options):
    classifier = Classifier((), ("label",), "sigmoid", PairFormat(kind, {})) if kind else None
    info = EngineInfo("test", "float32", 40000, LIMIT, 16, 1, 0, False, False, {})
    info = replace(info, pooling=Pooling(8, token_types=True), classifier=classifier, reads_token_types=True)
    return Scorer(tokenizer, info, ScoreOptions(PoolingParams(truncate_prompt_tokens=truncate), **options))


def prompt_of(scorer, query, document):
    (prompt,) = scorer.prompts([query], [document])
    return prompt


def random_pairs(count):
    rng = random.Random(0)
    for _ in range(count):
        yield [" ".join(rng.choices(WORDS, k=rng.choice([0, 1, 5, 20, 30, 60]))) for _ in range(2)]


@pytest.mark.slow
@pytest.mark.parametrize("side", ["right", "left"])
def test_a_pair_has_the_ids_and_types_that_the_tokenizer_gives_it(side):
    hf, rng = transformers.AutoTokenizer.from_pretrained(MS_MARCO, truncation_side=side), random.Random(1)
    for query, document in random_pairs(300):
        keep = rng.randint(5, LIMIT)
        prompt = prompt_of(scorer(bert(), truncate=keep, truncation_side=side), query, document)
        expected = hf([(query, document)], truncation="longest_first", max_length=keep)
        assert prompt.token_ids == expected.input_ids[0]
        assert prompt.second_type_start == expected.token_type_ids[0].index(1)


@pytest.mark.parametrize("kind", KINDS)
def test_truncation_keeps_all_of_a_template_and_changes_no_pair_that_fits(kind):
    hf = tokenizer(kind).hf
    cutting = scorer(tokenizer(kind), "concatenation", -1, chat_template=SCORE_TEMPLATE)
    for query, document in random_pairs(40):
        token_ids = prompt_of(cutting, query, document).token_ids
        whole = hf.encode(f"Query: {query}\nDocument: {document}</s>Answer:")
        assert token_ids == whole if len(whole) <= LIMIT else LIMIT - 12 < len(token_ids) <= LIMIT
        assert "\nDocument: " in hf.decode(token_ids) and hf.decode(token_ids).endswith("</s>Answer:")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["separators", "concatenation", None])
def test_a_long_query_is_tokenised_once_and_only_as_far_as_it_is_needed(kind, monkeypatch):
    own, sizes = Tokenizer(bert().hf), []
    encode = own._encode
    monkeypatch.setattr(
        own, "_encode", lambda texts, *a, **k: sizes.append(len("".join(texts))) or encode(texts, *a, **k)
    )
    prompts = list(scorer(own, kind, -1).prompts(["dog " * 1_000_000], ["a cat"] * 100))
    assert len(prompts) == 100 + (kind is None) and len(prompts[0].token_ids) == LIMIT
    assert sum(sizes) < LONG_TEXT_LENGTH


@pytest.mark.slow
def test_each_text_may_be_cut_by_itself():
    cut = functools.partial(scorer, bert(), max_tokens_per_query=1, max_tokens_per_doc=2)
    assert prompt_of(cut(), "a b c", "d e f").token_ids == bert().hf("a", "d e").input_ids
    embedded = [prompt.token_ids for prompt in cut(None).prompts(["a b", "c d"], ["e f g", "h"])]
    assert embedded == bert().hf(["a", "e f", "c", "h"]).input_ids


@pytest.mark.parametrize(
    ("options", "param", "error"),
    [
        ({}, "prompt", "Pair 1: .* maximum context length is 64 .* Set truncate_prompt_tokens to -1"),
        ({"truncate": 500}, "prompt", "maximum context length"),
        ({"truncate": 20, "chat_template": SCORE_TEMPLATE}, "truncate_prompt_tokens", "the template take"),
        ({"chat_template": "{{ messages[0].content }}"}, "chat_template", "roles 'query' and 'document'"),
        ({"chat_template": "{% if %}"}, "chat_template", "refused"),
        ({"chat_template": "score.jinja"}, "chat_template", "read it first"),
        ({"variables": {"instruction": "Find it."}}, "instruction", "needs a template"),
        ({"kind": None, "variables": {"instruction": "Find it."}}, "instruction", "embedding model"),
        ({"chat_template": SCORE_TEMPLATE, "variables": {"instruction": "x " * 99}}, "instruction", "Shorten"),
        ({"chat_template": SCORE_TEMPLATE, "variables": {"tokenize": True}}, "chat_template_kwargs", "must not set"),
        (
            {
                "chat_template": "{{ messages[-2].content }} {{ messages[-1].content }}",
                "variables": {"instruction": "a"},
            },
            "instruction",
            "no place for an instruction",
        ),
    ],
)
def test_a_refusal_names_its_field_and_the_remedy(options, param, error):
    with pytest.raises(InputError, match=error) as refusal:
        list(scorer(tokenizer(), **{"kind": "concatenation"} | options).prompts(["a"], ["a", "dog " * 100]))
    assert refusal.value.param == param
