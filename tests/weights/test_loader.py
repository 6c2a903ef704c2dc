import json
import shutil
from fractions import Fraction
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from crosswind.weights.loader import load_modules
from tests.support.checkpoints import write_tiny
from tests.support.reference import decide, edit_config, generate, random_prompts, running, write_config

HEAD, EMBEDDING, KEY = "lm_head.weight", "model.embed_tokens.weight", "model.layers.1.self_attn.k_proj.weight"


@pytest.fixture
def folder(tiny, tmp_path):
    return Path(shutil.copytree(tiny(), tmp_path / "model"))


@pytest.fixture
def tensors(tiny):
    return load_file(Path(tiny()) / "model.safetensors")


def output(folder, **options):
    with running(folder, **options) as engine:
        return generate(engine, random_prompts(9), max_tokens=3)


def load(folder):
    return list(load_modules(decide(folder).setup))


def store(folder, tensors):
    save_file(
        {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}, folder / "model.safetensors"
    )


def store_bin(folder, content, **options):
    (folder / "model.safetensors").unlink()
    torch.save(content, folder / "pytorch_model.bin", **options)


@pytest.mark.slow
def test_sharded_safetensors_give_the_same_model(tiny, tmp_path):
    write_tiny(tmp_path, "llama", max_shard_size="300KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 3
    assert output(tmp_path) == output(tiny())


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.slow
def test_a_bin_file_gives_the_same_model(tiny, folder, tensors, zipped):
    store_bin(folder, tensors, _use_new_zipfile_serialization=zipped)
    assert output(folder) == output(tiny())


@pytest.mark.slow
def test_sharded_bin_files_give_the_same_model(tiny, folder, tensors):
    (folder / "model.safetensors").unlink()
    weight_map = {name: f"part{index % 2}.bin" for index, name in enumerate(tensors)}
    for file in set(weight_map.values()):
        torch.save({name: tensors[name] for name in tensors if weight_map[name] == file}, folder / file)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert output(folder) == output(tiny())


@pytest.mark.slow
def test_safetensors_are_preferred_unless_load_format_says_otherwise(tiny, folder, tensors):
    torch.save(tensors | {HEAD: -tensors[HEAD]}, folder / "pytorch_model.bin")
    assert output(folder) == output(tiny()) != output(folder, load_format="pt")


@pytest.mark.slow
def test_a_tied_weight_may_be_stored_under_either_name_or_both(folder, tensors, caplog):
    both = tensors | {HEAD: tensors[EMBEDDING]}
    store(folder, both)
    expected = output(folder)
    edit_config(folder, tie_word_embeddings=True)
    for stored in (both, both | {HEAD: None}, both | {EMBEDDING: None}):
        store(folder, stored)
        assert output(folder) == expected
    assert "differs" not in caplog.text

    store(folder, tensors)
    assert output(folder) == expected
    assert "set tie_word_embeddings to false" in caplog.text


@pytest.mark.slow
def test_stored_rope_frequencies_are_passed_over(tiny, folder, tensors):
    store(folder, tensors | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(32)})
    assert output(folder) == output(tiny())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({HEAD: None}, f"lacks the tensor {HEAD}"),
        ({KEY: None, HEAD: None}, f"lacks the tensor {HEAD} and 1 more"),
        ({"model.layers.0.mlp.up_proj.bias": torch.ones(320)}, "no place .* model.layers.0.mlp.up_proj.bias"),
        ({KEY: torch.ones(192, 128)}, rf"{KEY} .* \[192, 128\], .* \[128, 192\]"),
        ({KEY: torch.ones(1, 192)}, rf"{KEY} .* \[1, 192\]"),
        ({KEY: torch.ones(128, 192, dtype=torch.int32)}, f"{KEY} .* torch.int32"),
        ({KEY: torch.ones(128, 192).to(torch.float8_e4m3fn)}, f"{KEY} .* torch.float8"),
    ],
    ids=["untied with no head", "missing", "extra", "transposed", "would broadcast", "integers", "8 bits"],
)
def test_a_tensor_that_does_not_fit_is_named(folder, tensors, changes, message):
    store(folder, tensors | changes)
    with pytest.raises(ValueError, match=message):
        load(folder)


@pytest.mark.parametrize("kept", [0, 0.0001, 0.5, 0.9999])
@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_a_truncated_file_is_named(folder, tensors, name, kept):
    if name.endswith(".bin"):
        store_bin(folder, tensors)
    content = (folder / name).read_bytes()
    (folder / name).write_bytes(content[: int(kept * len(content))])
    with pytest.raises(ValueError, match=f"{name} is damaged"):
        load(folder)


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_a_clone_made_without_git_lfs_is_told_so(folder, name):
    (folder / "model.safetensors").unlink()
    (folder / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")
    with pytest.raises(ValueError, match="git lfs pull"):
        load(folder)


@pytest.mark.parametrize(
    ("content", "message"),
    [({KEY: Fraction(1, 2)}, "never runs"), ([1], "not a table"), ({"state_dict": {}}, "not a table")],
)
def test_a_bin_file_may_hold_only_tensors(folder, content, message):
    store_bin(folder, content)
    with pytest.raises(ValueError, match=message):
        load(folder)


@pytest.mark.slow
def test_dummy_weights_need_no_file_and_are_the_same_each_time(tmp_path):
    write_config(tmp_path, attention_bias=True)
    assert output(tmp_path, load_format="dummy") == output(tmp_path, load_format="dummy")
    with pytest.raises(ValueError, match=r"has none of these: model\.safetensors"):
        load(tmp_path)
