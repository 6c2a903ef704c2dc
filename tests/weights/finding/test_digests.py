"""Nodes that hold different versions of a model, as two caches of one ModelScope branch may."""

import json
import random
import shutil

import pytest

from crosswind import LLM
from crosswind.backend.registry import installed
from crosswind.distributed import executor
from crosswind.weights.finding import check_file_digests, file_digests
from tests.support.cards import CardBackend, install_cards
from tests.support.reference import write_config

INDEX = "model.safetensors.index.json"


@pytest.mark.parametrize("changed", ["config.json", INDEX, "2.safetensors"])
def test_a_file_of_the_same_size_that_differs_is_named_and_a_missing_shard_is_not(tmp_path, changed):
    (ours := tmp_path / "ours").mkdir()
    (ours / "config.json").write_text('{"rope_theta": 1}')
    (ours / INDEX).write_text(json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}))
    for seed in (1, 2):
        (ours / f"{seed}.safetensors").write_bytes(random.Random(seed).randbytes(100_000))
    theirs, expected = shutil.copytree(ours, tmp_path / "theirs"), file_digests(ours, "auto")
    (theirs / "1.safetensors").unlink()
    check_file_digests(theirs, expected)

    data = (theirs / changed).read_bytes()
    (theirs / changed).write_bytes(data[: len(data) // 2] + data[len(data) // 2 :][::-1])
    with pytest.raises(ValueError, match=f"{changed} on .* differs"):
        check_file_digests(theirs, expected)


@pytest.mark.slow
def test_a_rank_refuses_files_that_differ_from_the_engines(tmp_path, monkeypatch):
    install_cards(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(installed().backends, "card", CardBackend())
    (older := tmp_path / "older").mkdir()
    write_config(older, vocab_size=301)
    monkeypatch.setattr(executor, "file_digests", lambda _, load_format: file_digests(older, load_format))
    options = {"device": "card", "load_format": "dummy", "skip_tokenizer_init": True, "tensor_parallel_size": 2}
    with pytest.raises(ValueError, match=r"config\.json on .* differs"):
        LLM(write_config(tmp_path, vocab_size=300), **options)
