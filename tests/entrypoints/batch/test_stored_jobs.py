"""What earlier releases stored must always resume. Never edit or regenerate a folder in stored/: add one."""

import hashlib
import shutil
from pathlib import Path

from crosswind.entrypoints.batch.digests import adapter_digest, model_digest
from crosswind.entrypoints.batch.handler import row_seed
from tests.support.batch_jobs import batch, read_rows
from tests.support.front_end import small_tokenizer

FLAGS = [
    *("--load-format", "dummy", "--chat-template", "{{ messages[-1].content }}", "--template", "Say {text}"),
    *("--system-prompt", "Be brief.", "--seed", 7, "--max-tokens", 4, "--top-p", 0.9, "--stop", "END"),
]


def test_a_job_of_version_1_resumes_from_within_a_retry(tmp_path):
    """Its output has four whole rows of six, of which the second and fourth failed. The retry has redone the second."""
    job = Path(shutil.copytree(Path(__file__).parent / "stored" / "version-1", tmp_path / "job"))
    small_tokenizer("byte-level").save_pretrained(job / "model")
    old, retried = ((job / name).read_bytes().splitlines() for name in ("out.jsonl", "out.jsonl.retry"))

    assert batch(job / "model", job / "in.csv", job / "out.jsonl", *FLAGS) == 0
    assert (job / "out.jsonl").read_bytes().splitlines()[:3] == [old[0], retried[1], old[2]]
    assert [row["id"] for row in read_rows(job / "out.jsonl")] == ["001", "002", "003", "004", "005", "006"]


def test_the_seeds_and_the_digest_of_weights_are_those_of_version_1(tmp_path):
    assert [row_seed(0, 0), row_seed(7, 1_000_000)] == [3106513572421338672, 1339032444762059419]
    (tmp_path / "config.json").write_bytes(b"{}")
    (tmp_path / "model.safetensors").write_bytes(hashlib.shake_128(b"weights").digest(3_000_001))
    assert model_digest(tmp_path, "auto") == "afc1dac25426d607af00425be1fc88f095598445669b270dc826a0c3f108fb15"


def test_the_digest_of_an_adapter_is_that_of_version_1(tmp_path):
    (tmp_path / "adapter_config.json").write_bytes(b"{}")
    (tmp_path / "adapter_model.safetensors").write_bytes(b"weights")
    assert adapter_digest(tmp_path) == "ac44441e5ccf6afdc98afec8805c4922414dbdaf78a34319b0ef70177f3a51a0"
