"""`LLM` on a folder in which one file is damaged or missing."""

import json
import random
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support.architectures import write_architecture
from tests.support.front_end import cpu_llm, small_tokenizer
from tests.support.quantised import write_original

pytestmark = pytest.mark.slow

INDEX = "model.safetensors.index.json"
SETTINGS = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"
DAMAGE = {
    "garbage": (lambda content: random.Random(0).randbytes(len(content)), "Download it again"),
    "zeros": (lambda content: bytes(len(content)), "Download it again"),
    "half": (lambda content: content[: len(content) // 2], "Download it again"),
    "empty": (lambda content: b"", "Download it again"),
    "a pointer": (lambda content: LFS_POINTER, "git lfs pull"),
}


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """It has its weights twice: as a safetensors shard with an index, and pickled."""
    folder = write_original(tmp_path_factory.mktemp("sound"))
    tensors = load_file((folder / "model.safetensors").rename(folder / "part.safetensors"))
    (folder / INDEX).write_text(json.dumps({"weight_map": dict.fromkeys(tensors, "part.safetensors")}))
    torch.save(tensors, folder / "pytorch_model.bin")
    (folder / "generation_config.json").write_text('{"eos_token_id": 2}')
    small_tokenizer("byte-level").save_pretrained(folder)
    for load_format in ("safetensors", "pt"):
        cpu_llm(folder, load_format=load_format).close()
    return folder


@pytest.fixture
def folder(sound, tmp_path):
    return Path(shutil.copytree(sound, tmp_path / "model"))


@pytest.mark.parametrize("name", ["part.safetensors", "pytorch_model.bin", INDEX, *SETTINGS])
def test_a_damaged_file_is_named_with_its_remedy(folder, name):
    content = (folder / name).read_bytes()
    for damage, remedy in DAMAGE.values():
        (folder / name).write_bytes(damage(content))
        with pytest.raises(ValueError, match=f"{re.escape(str(folder / name))} .*{remedy}"):
            cpu_llm(folder, load_format="pt" if name.endswith(".bin") else "auto")


@pytest.mark.parametrize("name", ["part.safetensors", INDEX, *SETTINGS])
def test_a_link_that_leads_nowhere_is_not_taken_for_a_file_that_the_model_does_without(folder, name):
    (folder / name).unlink()
    (folder / name).symlink_to("../../blobs/0")
    with pytest.raises(ValueError, match=f"{name} is a link to ../../blobs/0, which is missing"):
        cpu_llm(folder)


def test_a_missing_shard_is_named(folder):
    (folder / "part.safetensors").unlink()
    with pytest.raises(ValueError, match=rf"lacks part\.safetensors, which {INDEX} lists\. Download it again"):
        cpu_llm(folder)


def test_so_is_damage_in_a_model_that_runs_through_transformers(tmp_path):
    write_architecture(tmp_path, "phi")
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1])
    with pytest.raises(ValueError, match=r"model\.safetensors is damaged or incomplete \(the tensor \S+ is cut short"):
        cpu_llm(tmp_path, skip_tokenizer_init=True)
