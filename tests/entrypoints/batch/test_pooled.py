"""Jobs that score and classify, against transformers."""

import json

import numpy as np
import pytest
import torch
import transformers

from tests.support.batch_jobs import batch, read_rows, write_rows
from tests.support.embedding import unit_states
from tests.support.scoring import DOCUMENTS, QUERY, SCORE_TEMPLATE, logits_of, write_decoder

pytestmark = pytest.mark.slow

PAIRS = [{"q": QUERY, "d": document} for document in DOCUMENTS]
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hi there"}]


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reranker")
    return folder, *write_decoder(folder, id2label={0: "relevant"})


def expected_logits(reranker, texts, **options):
    _, model, tokenizer = reranker
    return torch.cat(logits_of(model, tokenizer(texts, **options).input_ids))


def test_pairs_are_scored_a_bad_row_costs_only_itself_and_the_job_resumes(reranker, tmp_path):
    source = write_rows(tmp_path / "in.jsonl", [{"q": "a"}, {"q": "a", "d": "dog " * 200}, *PAIRS])
    output, flags = tmp_path / "out.jsonl", ["--pair-columns", "q", "d", "--chat-template", SCORE_TEMPLATE]
    assert batch(reranker[0], source, output, *flags) == 3
    output.write_bytes(b"".join(output.read_bytes().splitlines(keepends=True)[:3]))
    assert batch(reranker[0], source, output, "--pair-columns", "d", "q", *flags[3:]) == 1
    assert batch(reranker[0], source, output, *flags) == 3
    missing, too_long, *rows = read_rows(output)
    assert "has no 'd'" in missing["error"] and "truncate_prompt_tokens" in too_long["error"]
    expected = expected_logits(reranker, [f"Query: {QUERY}\nDocument: {each}</s>Answer:" for each in DOCUMENTS])
    np.testing.assert_allclose([row["score"] for row in rows], expected.sigmoid(), atol=1e-4)


def test_texts_and_conversations_are_classified_and_runner_pooling_embeds_instead(reranker, tmp_path):
    folder, model, tokenizer = reranker
    source = write_rows(tmp_path / "in.jsonl", [{"prompt": QUERY}, {"messages": CHAT}])
    assert batch(folder, source, tmp_path / "out.jsonl") == 0
    chat = tokenizer.apply_chat_template(CHAT, tokenize=False)
    expected = expected_logits(reranker, [f"<s>{QUERY}", chat], add_special_tokens=False)[:, None]
    rows = read_rows(tmp_path / "out.jsonl")
    assert [row["label"] for row in rows] == ["relevant"] * 2
    np.testing.assert_allclose([row["logits"] for row in rows], expected, atol=1e-4)
    np.testing.assert_allclose([row["probs"] for row in rows], expected.sigmoid(), atol=1e-4)

    assert batch(folder, source, tmp_path / "out.jsonl", "--runner", "pooling") == 1
    assert batch(folder, source, tmp_path / "vectors.jsonl", "--runner", "pooling") == 3
    assert json.loads((tmp_path / "vectors.jsonl.job").read_text())["settings"]["runner"] == "pooling"
    vector = read_rows(tmp_path / "vectors.jsonl")[0]["embedding"]
    np.testing.assert_allclose([vector], unit_states(model, [tokenizer.encode(QUERY)], -1), atol=1e-4)


def test_an_embedding_model_scores_by_the_cosine(tmp_path):
    model, tokenizer = write_decoder(tmp_path, auto_class=transformers.AutoModel)
    query, *documents = unit_states(model, tokenizer([QUERY, *DOCUMENTS]).input_ids, -1)
    expected = np.stack(documents) @ query
    source = write_rows(tmp_path / "in.jsonl", [PAIRS[0], {"q": "a", "d": "dog " * 200}, *PAIRS[1:]])
    assert batch(tmp_path, source, tmp_path / "out.jsonl", "--pair-columns", "q", "d") == 1  # it would generate
    assert batch(tmp_path, source, tmp_path / "out.jsonl", "--pair-columns", "q", "d", "--runner", "pooling") == 3
    first, too_long, *rest = read_rows(tmp_path / "out.jsonl")
    assert "maximum context length" in too_long["error"]
    np.testing.assert_allclose([row["score"] for row in (first, *rest)], expected, atol=1e-4)

    bodies = [{"queries": queries, "documents": DOCUMENTS} for queries in (QUERY, [QUERY] * len(DOCUMENTS))]
    source = write_rows(tmp_path / "requests.jsonl", [{"custom_id": 1, "url": "/score", "body": b} for b in bodies])
    assert batch(tmp_path, source, tmp_path / "answers.jsonl", "--runner", "pooling") == 0
    for row in read_rows(tmp_path / "answers.jsonl"):
        np.testing.assert_allclose([each["score"] for each in row["response"]["body"]["data"]], expected, atol=1e-4)


def test_an_openai_batch_file_may_rerank_with_an_instruction(reranker, tmp_path):
    body = {"query": QUERY, "documents": DOCUMENTS, "instruction": "Find it.", "use_activation": False, "top_n": 1}
    source = write_rows(tmp_path / "in.jsonl", [{"custom_id": "a", "url": "/v2/rerank", "body": body}])
    assert batch(reranker[0], source, tmp_path / "out.jsonl", "--chat-template", SCORE_TEMPLATE) == 0
    texts = [f"Task: Find it.\nQuery: {QUERY}\nDocument: {document}</s>Answer:" for document in DOCUMENTS]
    best = expected_logits(reranker, texts).max(0)
    (result,) = read_rows(tmp_path / "out.jsonl")[0]["response"]["body"]["results"]
    assert (result["index"], result["relevance_score"]) == (best.indices, pytest.approx(float(best.values), abs=1e-4))


def test_an_openai_batch_file_may_ask_for_a_conversations_reward(reranker, tmp_path):
    body = {"messages": CHAT, "use_activation": False}
    source = write_rows(tmp_path / "in.jsonl", [{"custom_id": "a", "url": "/pooling", "body": body}])
    assert batch(reranker[0], source, tmp_path / "out.jsonl") == 0
    expected = expected_logits(
        reranker, [reranker[2].apply_chat_template(CHAT, tokenize=False)], add_special_tokens=False
    )
    (entry,) = read_rows(tmp_path / "out.jsonl")[0]["response"]["body"]["data"]
    np.testing.assert_allclose(entry["data"], expected, atol=1e-4)
