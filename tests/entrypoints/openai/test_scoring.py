"""The scoring routes of a real server, with sentence-transformers as the judge."""

import base64

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.any_input import json_values
from tests.support.scoring import MS_MARCO
from tests.support.server import Server

pytestmark = pytest.mark.slow

QUERY = "How many people live in Berlin?"
DOCUMENTS = ["Berlin is known for its museums.", "Berlin has 3,520,031 inhabitants.", "", "你好 [SEP] Ünïcode"]
PAIRS = [(QUERY, document) for document in DOCUMENTS]
GOOD = {
    "/rerank": {"query": "a", "documents": ["b"]},
    "/score": {"queries": "a", "documents": ["b"]},
    "/classify": {"input": "a"},
    "/pooling": {"input": "a"},
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("scoring"), MS_MARCO, "--device", "cpu") as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def judge():
    from sentence_transformers import CrossEncoder

    return CrossEncoder(MS_MARCO, device="cpu")


def scores(answer):
    assert [entry["index"] for entry in answer.json["data"]] == list(range(len(answer.json["data"])))
    return [entry["score"] for entry in answer.json["data"]]


@pytest.mark.parametrize("path", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_documents_come_best_first(server, judge, path):
    answer, expected = server.ask(path, {"query": QUERY, "documents": DOCUMENTS}).json, judge.rank(QUERY, DOCUMENTS)
    assert answer["results"] == [
        {
            "index": each["corpus_id"],
            "relevance_score": pytest.approx(each["score"], abs=1e-4),
            "document": {"text": DOCUMENTS[each["corpus_id"]]},
        }
        for each in expected
    ]
    tokens = sum(map(len, judge.tokenizer(PAIRS).input_ids))
    assert (answer["model"], answer["usage"]) == (MS_MARCO, {"prompt_tokens": tokens, "total_tokens": tokens})


def test_coheres_and_jinas_fields(server, judge):
    body = {"query": QUERY, "documents": [{"text": text} for text in DOCUMENTS], "top_n": 1, "return_documents": False}
    expected = pytest.approx(judge.predict([(QUERY, "Berlin has")])[0], abs=1e-4)
    answer = server.ask("/v1/rerank", body | {"documents": [{"text": DOCUMENTS[1]}], "max_tokens_per_doc": 2})
    assert answer.json["results"] == [{"index": 0, "relevance_score": expected}]
    assert [result["index"] for result in server.ask("/v1/rerank", body).json["results"]] == [1]


@pytest.mark.parametrize("names", [("queries", "documents"), ("text_1", "text_2"), ("data_1", "data_2")])
def test_one_query_for_all_or_one_for_each(server, judge, names):
    for path, queries in (("/score", QUERY), ("/v1/score", DOCUMENTS[::-1])):
        answer = server.ask(path, dict(zip(names, (queries, DOCUMENTS), strict=True)))
        pairs = PAIRS if queries is QUERY else list(zip(queries, DOCUMENTS, strict=True))
        np.testing.assert_allclose(scores(answer), judge.predict(pairs), atol=1e-4)


def test_a_long_pair_is_cut_only_on_request(server, judge):
    body = {"queries": QUERY, "documents": ["Berlin is large. " * 200]}
    error = server.ask("/score", body).error
    assert (error["code"], error["param"]) == (400, "documents") and "truncate_prompt_tokens" in error["message"]
    expected = judge.predict([(QUERY, body["documents"][0])])
    np.testing.assert_allclose(scores(server.ask("/score", body | {"truncate_prompt_tokens": -1})), expected, atol=1e-4)


def test_a_single_text_is_classified_or_pooled(server, judge):
    logit = judge.model(**judge.tokenizer([QUERY], return_tensors="pt")).logits.item()
    (entry,) = server.ask("/classify", {"input": [QUERY]}).json["data"]
    assert entry == {"index": 0, "label": "LABEL_0", "probs": [pytest.approx(logit, abs=1e-4)], "num_classes": 1}
    (entry,) = server.ask("/pooling", {"input": QUERY, "encoding_format": "base64"}).json["data"]
    np.testing.assert_allclose(np.frombuffer(base64.b64decode(entry["data"]), "<f4"), [logit], atol=1e-4)


def test_mistakes_name_their_field(server):
    for path, fields, param in [
        ("/rerank", {"documents": []}, "documents"),
        ("/rerank", {"documents": ["a"] * 4097}, "documents"),
        ("/rerank", {"documents": [{"text": "a", "title": "b"}]}, "documents"),
        ("/rerank", {"query": {"content": [{"type": "image_url"}]}}, "query"),
        ("/rerank", {"query": None}, "body.query"),
        ("/rerank", {"top_n": -1}, "top_n"),
        ("/rerank", {"max_tokens_per_doc": -1}, "max_tokens_per_doc"),
        ("/rerank", {"max_chunks_per_doc": 3}, "max_chunks_per_doc"),
        ("/rerank", {"rank_fields": ["title"]}, "rank_fields"),
        ("/rerank", {"instruction": "Find it."}, "instruction"),
        ("/rerank", {"chat_template_kwargs": {"a": 1}}, "chat_template_kwargs"),
        ("/rerank", {"truncate_prompt_tokens": 3}, "truncate_prompt_tokens"),
        ("/rerank", {"add_special_tokens": False}, "add_special_tokens"),
        ("/rerank", {"priority": 1}, "priority"),
        ("/score", {"queries": ["a", "b"]}, "documents"),
        ("/score", {"queries": None}, "queries"),
        ("/score", {"text_2": "a"}, "text_2"),
        ("/classify", {"input": "word " * 600}, "input"),
        ("/classify", {"input": None}, "input"),
        ("/classify", {"input": [30522]}, "input"),
        ("/classify", {"add_generation_prompt": True}, "add_generation_prompt"),
        ("/classify", {"input": None, "messages": [{"role": "user", "content": "a"}]}, "messages"),
        ("/pooling", {"task": "token_classify"}, "task"),
        ("/pooling", {"task": "embed"}, "model"),
        ("/pooling", {"dimensions": 1}, "dimensions"),
        ("/v1/embeddings", {"input": "a"}, "model"),
        ("/v1/completions", {"prompt": "a"}, "model"),
    ]:
        error = server.ask(path, GOOD.get(path, {}) | fields).error
        assert (error["code"], error["param"]) == (400, param), fields


def test_any_body_gets_an_answer_or_a_4xx(server):
    schemas = server.ask("/openapi.json").json["components"]["schemas"]
    names = sorted(
        {name for kind in ("Score", "Rerank", "Pooling") for name in schemas[f"{kind}Request"]["properties"]}
    )

    @settings(max_examples=30, derandomize=True, deadline=None, database=None)
    @given(
        st.sampled_from(list(GOOD)), st.dictionaries(st.sampled_from(names), json_values(st.just("text")), max_size=2)
    )
    def check(path, fields):
        assert server.ask(path, GOOD[path] | fields).status < 500

    check()
