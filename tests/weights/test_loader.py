import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from crosswind.models.blocks import decoder_modules
from crosswind.models.fallback.loading import load_model
from crosswind.runtime import load_modules
from crosswind.weights import loader, reading
from crosswind.weights.dummy import DummyWeights
from crosswind.weights.slicing import parts_of
from tests.support.checkpoints import write_tiny
from tests.support.oracle import Oracle
from tests.support.quantised import original, write_original
from tests.support.reference import assert_greedy, decide, edit_config, generate, random_prompts, running, write_config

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
        assert "head" not in {module.name for module in load(folder)}
    assert "differs" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("trained_rows", [slice(None), slice(-1, None)], ids=["every row", "one added token"])
def test_a_stored_head_that_differs_is_used_though_the_config_ties_it(tmp_path, caplog, trained_rows):
    write_tiny(tmp_path, "qwen2", tie_word_embeddings=True, vocab_size=6000)  # compared in two chunks
    tensors, prompts = load_file(tmp_path / "model.safetensors"), random_prompts(9, 20)
    with running(tmp_path) as engine:
        tied = generate(engine, prompts)
    head = tensors[EMBEDDING].clone()
    head[trained_rows] = head[trained_rows].flip(0) + 3 * head[tied[0][0].token_id]
    store(tmp_path, tensors | {HEAD: head})
    with running(tmp_path) as engine:
        outputs = generate(engine, prompts)
    assert_greedy(Oracle(tmp_path), prompts, outputs)
    assert outputs != tied
    assert "despite tie_word_embeddings" in caplog.text


def write_sparse(path, tensors, hole_bytes):
    """A safetensors file whose first tensor is a hole that takes no room on disk."""
    header, end = (
        {"unused.inv_freq": {"dtype": "U8", "shape": [hole_bytes], "data_offsets": [0, hole_bytes]}},
        hole_bytes,
    )
    for name, tensor in tensors.items():
        header[name] = {"dtype": "F16", "shape": tensor.shape, "data_offsets": [end, end := end + tensor.nbytes]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.seek(hole_bytes, os.SEEK_CUR)
        file.writelines(tensor.numpy().tobytes() for tensor in tensors.values())


def test_a_file_larger_than_memory_loads(tmp_path):
    expected = load(write_original(tmp_path))
    memory = psutil.virtual_memory().total + psutil.swap_memory().total
    path = tmp_path / "model.safetensors"
    write_sparse(path, original(), min(2 * memory, 2**40 - 2))
    try:
        found = load(tmp_path)
    finally:
        path.unlink()
    assert all(torch.equal(ours.weight, theirs.weight) for ours, theirs in zip(found, expected, strict=True))


def test_many_tensors_in_use_hold_few_file_descriptors_and_none_afterwards(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "WINDOW_BYTES", 1 << 20)
    save_file({str(index): torch.full((1000,), index) for index in range(1000)}, tmp_path / "model.safetensors")
    checkpoint, process = reading.Checkpoint(tmp_path, "auto"), psutil.Process()
    before = process.num_fds()
    tensors = [checkpoint.read(str(index)) for index in range(1000)]
    assert all((tensor == index).all() for index, tensor in enumerate(tensors))
    assert process.num_fds() <= before + 10
    del tensors
    assert process.num_fds() <= before


@pytest.mark.slow
def test_stored_rope_buffers_are_passed_over(tiny, folder, tensors):
    buffers = ("inv_freq", "cos_cached", "sin_cached")
    store(folder, tensors | {f"model.layers.0.self_attn.rotary_emb.{name}": torch.ones(32) for name in buffers})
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


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({KEY: Fraction(1, 2)}, "never runs"),
        ([1], "not a table"),
        ({"state_dict": {}}, "not a table"),
        ({1: torch.ones(1)}, "not a table"),
        ({KEY: torch.ones(1, device="meta")}, "not a table"),
    ],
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


def test_dummy_embeddings_are_large_enough_to_send_tokens_to_different_experts(tmp_path):
    write_config(tmp_path)
    weights = DummyWeights([], setup := decide(tmp_path, load_format="dummy").setup, torch.device("cpu"))
    (embedding,) = (module for module in decoder_modules(setup.spec) if module.kind == "embedding")
    assert weights.weight(embedding).float().std().item() == pytest.approx(1, rel=0.05)


@pytest.mark.slow
def test_dummy_embeddings_are_as_large_in_a_model_that_transformers_runs(tmp_path):
    setup = decide(write_tiny(tmp_path, "llama"), load_format="dummy", model_impl="transformers").setup
    embedding = load_model(setup, torch.device("cpu")).get_input_embeddings()
    assert embedding.weight.float().std().item() == pytest.approx(1, rel=0.05)


def test_a_file_cut_short_names_the_first_tensor_that_it_lacks(tmp_path):
    path = write_original(tmp_path) / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-300])  # the final norm takes the last 256
    with pytest.raises(ValueError, match=r"the tensor model\.layers\.0\.self_attn\.v_proj\.weight is cut short"):
        load(tmp_path)


def test_tensors_need_not_be_aligned_in_their_file(tmp_path):
    path = write_original(tmp_path) / "model.safetensors"
    expected, content = load(tmp_path), path.read_bytes()
    size = int.from_bytes(content[:8], "little")
    path.write_bytes((size + 1).to_bytes(8, "little") + content[8 : 8 + size] + b" " + content[8 + size :])
    assert all(torch.equal(ours.weight, theirs.weight) for ours, theirs in zip(load(tmp_path), expected, strict=True))


@pytest.mark.parametrize("rank", range(4))
def test_a_rank_gets_its_heads_its_kv_head_and_its_rows_of_the_vocabulary(tmp_path, rank):
    folder, tensors = write_original(tmp_path), original()
    tensors[EMBEDDING] = tensors[EMBEDDING][:30]
    store(folder, tensors)
    edit_config(folder, vocab_size=30)
    modules = {module.name: module for module in load_modules(replace(decide(folder).setup, rank=rank, ranks=4))}

    def stored(name):
        return tensors[f"model.layers.0.{name}"]

    for kind in ("weight", "bias"):
        heads = [
            stored(f"self_attn.{part}_proj.{kind}").split(32)[rank if part == "q" else rank // 2] for part in "qkv"
        ]
        assert torch.equal(getattr(modules["qkv"], kind), torch.cat(heads))
    halves = [stored(f"mlp.{part}_proj.weight").chunk(4)[rank] for part in ("gate", "up")]
    assert torch.equal(modules["gate_up"].weight, torch.cat(halves))
    assert torch.equal(modules["down"].weight, stored("mlp.down_proj.weight").chunk(4, dim=1)[rank])
    assert (modules["attention_out"].bias is None) == (rank > 0)
    padded = torch.cat([tensors[EMBEDDING], torch.zeros(2, 128)])
    assert torch.equal(modules["embedding"].weight, padded.chunk(4)[rank])


@pytest.mark.parametrize(
    ("level", "form", "shown"), [("INFO", "text", True), ("WARNING", "text", False), ("INFO", "json", False)]
)
def test_a_long_load_shows_progress_only_in_a_full_text_log(tmp_path, monkeypatch, capsys, caplog, level, form, shown):
    setup = decide(write_original(tmp_path)).setup
    monkeypatch.setenv("CROSSWIND_LOGGING_FORMAT", form)
    monkeypatch.setattr(loader, "QUIET_SECONDS", 0)
    with caplog.at_level(level, "crosswind"):
        list(load_modules(setup))
    assert ("Loading weights: 100%" in capsys.readouterr().err) == shown


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("name", "save"), [("model.safetensors", save_file), ("pytorch_model.bin", torch.save)])
def test_memory_peaks_at_the_weights_and_one_shard(tmp_path, name, save):
    write_config(tmp_path, hidden_size=1024, intermediate_size=4096, num_hidden_layers=6, dtype="bfloat16")
    setup = decide(tmp_path, load_format="dummy").setup
    by_shard = {f"{layer}-{name}": {} for layer in range(6)}
    for module in decoder_modules(setup.spec):
        for part in parts_of(module, setup.storage, rank=0, ranks=1):
            by_shard[f"{module.layer or 0}-{name}"][f"{part.module}.weight"] = torch.ones(
                part.shape, dtype=torch.bfloat16
            )
    for shard, tensors in by_shard.items():
        save(tensors, tmp_path / shard)
    weight_map = {tensor: shard for shard, tensors in by_shard.items() for tensor in tensors}
    (tmp_path / f"{name}.index.json").write_text(json.dumps({"weight_map": weight_map}))
    script = Path(__file__).parents[2] / "benchmarks" / "loading.py"
    figures = json.loads(subprocess.run([sys.executable, script, tmp_path], capture_output=True, check=True).stdout)
    code = 15  # the pages of torch's own that are first touched
    assert figures["weights_mib"] < figures["peak_mib"] < figures["weights_mib"] + figures["largest_shard_mib"] + code
