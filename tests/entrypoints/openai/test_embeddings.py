"""`/v1/embeddings` through the official client, with sentence-transformers as the judge."""

import base64

import numpy as np
import openai
import pytest

from tests.support.server import Server

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated")]

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["Paris is in France.", "你好", *(f"Sentence number {number}." for number in range(10))]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("embeddings"), MINILM, "--device", "cpu", "--dtype", "float32") as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def judge():
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(MINILM, device="cpu")


def embed(server, given, **fields):
    answer = server.openai().embeddings.create(model=MINILM, input=given, **fields)
    assert [entry.index for entry in answer.data] == list(range(len(answer.data)))
    return np.array([entry.embedding for entry in answer.data]), answer.usage


@pytest.mark.parametrize("fields", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_vectors_in_either_encoding(server, judge, fields):
    vectors, usage = embed(server, TEXTS, **fields)
    np.testing.assert_allclose(vectors, judge.encode(TEXTS), atol=1e-4)
    assert usage.prompt_tokens == usage.total_tokens == sum(map(len, judge.tokenizer(TEXTS).input_ids))


def test_token_ids_fewer_dimensions_and_truncation(server, judge):
    np.testing.assert_allclose(
        embed(server, judge.tokenizer(TEXTS[0]).input_ids)[0], judge.encode(TEXTS[:1]), atol=1e-4
    )
    short = judge.encode(TEXTS[:1], truncate_dim=8, normalize_embeddings=True)
    np.testing.assert_allclose(embed(server, TEXTS[0], dimensions=8)[0], short, atol=1e-4)
    long, limit = ["word " * 600], {"truncate_prompt_tokens": judge.max_seq_length}
    np.testing.assert_allclose(embed(server, long, extra_body=limit)[0], judge.encode(long), atol=1e-4)


def test_base64_of_another_type_and_byte_order(server, judge):
    body = {"input": TEXTS[0], "encoding_format": "base64", "embed_dtype": "float16", "endianness": "big"}
    data = base64.b64decode(server.ask("/v1/embeddings", body).json["data"][0]["embedding"])
    np.testing.assert_allclose(np.frombuffer(data, ">f2"), judge.encode(TEXTS[0]), atol=1e-3)


@pytest.mark.parametrize(("side", "kept"), [("left", "in France."), ("right", "Paris is in")])
def test_truncation_from_either_side_keeps_the_special_tokens(server, judge, side, kept):
    vectors, _ = embed(server, TEXTS[0], extra_body={"truncate_prompt_tokens": 5, "truncation_side": side})
    np.testing.assert_allclose(vectors, judge.encode([kept]), atol=1e-4)


def test_mistakes_name_their_field(server):
    for fields, param in [
        ({"input": []}, "input"),
        ({"input": ["a", "word " * 600]}, "input"),
        ({"input": [10**6]}, "input"),
        ({"input": None}, "body.input"),
        ({"dimensions": 385}, "dimensions"),
        ({"encoding_format": "bytes"}, "body.encoding_format"),
        ({"embed_dtype": "float16"}, "embed_dtype"),
    ]:
        error = server.ask("/v1/embeddings", {"input": "a"} | fields).error
        assert (error["code"], error["param"]) == (400, param)
    assert server.metric("vllm:request_success_total", finished_reason="error") == 0


def test_a_model_that_embeds_generates_nothing(server):
    with pytest.raises(openai.BadRequestError, match="/v1/embeddings"):
        server.openai().completions.create(model=MINILM, prompt="a")
    with pytest.raises(openai.BadRequestError, match="/v1/embeddings"):
        server.openai().chat.completions.create(model=MINILM, messages=[{"role": "user", "content": "a"}])


def test_without_the_flag_there_is_no_way_to_load_an_adapter(server):
    assert server.ask("/v1/load_lora_adapter", {"lora_name": "a", "lora_path": "b"}).status == 404
