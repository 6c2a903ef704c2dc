"""Structured output, adapters and embeddings, in ordinary files and in OpenAI batch files."""

import re

import pytest
from openai.types import CreateEmbeddingResponse

from tests.support.adapters import save, with_adapter
from tests.support.batch_jobs import batch, read_rows, write_rows
from tests.support.front_end import cpu_llm, greedy
from tests.support.oracle import Oracle

pytestmark = pytest.mark.slow


def requests(url, *bodies):
    return [{"custom_id": str(index), "url": url, "body": body} for index, body in enumerate(bodies)]


def test_a_rows_form_replaces_the_jobs_and_a_bad_one_costs_only_its_row(model, tmp_path, capsys):
    rows = [{"prompt": "a"}, {"prompt": "a", "guided_regex": "[0-9]{3}"}, {"prompt": "a", "guided_regex": "("}]
    source, output = write_rows(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl"
    assert batch(model, source, output, "--guided-regex", "(") == 1 and not output.exists()
    assert batch(model, source, output, "--guided-choice", "yes", "no") == 3
    chosen, digits, bad = read_rows(output)
    assert chosen["completion"] in ("yes", "no") and re.fullmatch("[0-9]{3}", digits["completion"])
    assert bad["error"].startswith("Line 3:")
    assert batch(model, source, output, "--guided-choice", "yes") == 1 and "another sampling" in capsys.readouterr().err

    (schema := tmp_path / "schema.json").write_text('{"enum": [7]}')
    source, output = write_rows(source, requests("/v1/completions", *rows[:2])), tmp_path / "openai.jsonl"
    assert batch(model, source, output, "--guided-json", schema) == 0
    seven, digits = (record["response"]["body"]["choices"][0]["text"] for record in read_rows(output))
    assert seven.strip() == "7" and re.fullmatch("[0-9]{3}", digits)


def test_rows_run_under_the_jobs_adapter_or_the_one_that_they_name(model, tmp_path, capsys):
    oracle = Oracle(model)
    usual, named = (save(with_adapter(oracle, seed), tmp_path / f"adapter-{seed}") for seed in (0, 1))
    with cpu_llm(model, enable_lora=True) as llm:
        outputs = llm.generate(["the dog"] * 3, greedy(max_tokens=8), lora_request=[None, usual, named])
    base, *expected = (output.outputs[0].text for output in outputs)
    assert len({base, *expected}) == 3

    flags = "--temperature", 0, "--max-tokens", 8, "--lora", usual.path, "--lora-modules", f"legal={named.path}"
    rows = [{"prompt": "the dog", "lora": name} for name in ("", "legal", "other")]
    source, output = write_rows(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl"
    assert batch(model, source, output, *flags) == 3
    *good, unknown = read_rows(output)
    assert [row["completion"] for row in good] == expected and "no adapter 'other'" in unknown["error"]

    bodies = [{"prompt": "the dog", "model": name} for name in ("gpt-4o", "legal")]
    openai_source = write_rows(tmp_path / "openai-in.jsonl", requests("/v1/completions", *bodies))
    assert batch(model, openai_source, tmp_path / "openai.jsonl", *flags) == 0
    assert [row["response"]["body"]["choices"][0]["text"] for row in read_rows(tmp_path / "openai.jsonl")] == expected

    save(with_adapter(oracle, seed=2), tmp_path / "adapter-0")
    assert batch(model, source, output, *flags, "--retry-failed") == 1 and "another adapter" in capsys.readouterr().err


def test_an_embedding_model_gives_each_row_a_vector(model, tmp_path, capsys):
    with cpu_llm(model, runner="pooling") as llm:
        first, second = (pytest.approx(each.outputs.embedding, abs=1e-5) for each in llm.embed(["a", "the dog"]))
    rows = [{"prompt": "a"}, {"prompt": "a " * 100}, "broken", {"messages": [{"role": "user", "content": "Hi"}]}]
    source, output = write_rows(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl"
    assert batch(model, source, output, "--runner", "pooling", "--max-tokens", 3) == 1
    assert "no use for max_tokens" in capsys.readouterr().err
    assert batch(model, source, output, "--runner", "pooling") == 3
    embedded, *failed = read_rows(output)
    assert embedded == {"prompt": "a", "embedding": first, "prompt_tokens": 2} and all(row["error"] for row in failed)
    assert batch(model, source, output) == 1 and "another runner" in capsys.readouterr().err

    rows = requests("/v1/embeddings", {"input": ["a", "the dog"]}) + requests("/v1/completions", {"prompt": "a"})
    assert batch(model, write_rows(source, rows), tmp_path / "openai.jsonl", "--runner", "pooling") == 3
    answered, refused = (record["response"] for record in read_rows(tmp_path / "openai.jsonl"))
    assert [each.embedding for each in CreateEmbeddingResponse.model_validate(answered["body"]).data] == [first, second]
    assert refused["status_code"] == 400
