"""What is said of an adapter's files before they reach the engine."""

import dataclasses
import json
import shutil
import time

import numpy as np
import peft
import pytest
from safetensors.numpy import save_file

from crosswind import LoRARequest
from crosswind.backend.adapter import AdapterTargets, Target
from crosswind.config import EngineConfig
from crosswind.weights.adapters import catalogue as adapter_catalogue
from crosswind.weights.adapters.catalogue import AdapterCatalogue
from crosswind.weights.adapters.config import KNOWN

MODULE = "model.layers.0.self_attn.q_proj"
A, B = (f"base_model.model.{MODULE}.lora_{factor}.weight" for factor in "AB")
HEAD = "base_model.model.lm_head.weight"
WEIGHTS = "adapter_model.safetensors"


def catalogue(**options):
    modules = {MODULE: Target(MODULE, 6, 4), "lm_head": Target("lm_head", 9, 4, "head")}
    return AdapterCatalogue(AdapterTargets(modules, "vision_tower"), EngineConfig("test", enable_lora=True, **options))


def write(folder, tensors=None, **options):
    """A tensor given as None is left out."""
    tensors = {A: np.ones((2, 4), np.float32), B: np.ones((6, 2), np.float16)} | (tensors or {})
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, folder / WEIGHTS)
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2} | options))
    return LoRARequest("sql", 1, folder)


@pytest.mark.parametrize(
    "options",
    [
        {"peft_type": "IA3"},
        {"use_dora": True},
        {"modules_to_save": 5},
        {"modules_to_save": ["lm_head"]},
        {"lora_bias": True},
        {"init_lora_weights": "olora"},
        {"layer_replication": [[0, 1]]},
        {"alora_invocation_tokens": [5]},
        {"target_parameters": ["experts.down_proj"]},
        {"lora_alpha": "many"},
        {"rank_pattern": {"(": 2}},
        {"alpha_pattern": [2]},
    ],
    ids=lambda options: next(iter(options)),
)
def test_an_option_that_is_not_honoured_is_refused_by_name(tmp_path, options):
    with pytest.raises(ValueError, match=f"'sql'.* {next(iter(options))}"):
        catalogue().find(write(tmp_path, **options))


def test_options_that_peft_ignores_are_ignored_with_a_warning_if_they_are_on(tmp_path, caplog):
    request = write(tmp_path, unsloth_training_method="qlora", use_next_year=False, next_year_config=None)
    with pytest.warns(UserWarning, match="unsloth_training_method.* are ignored"):
        peft.PeftConfig.from_pretrained(tmp_path)
    adapter = catalogue().find(request)
    assert (adapter.name, adapter.rank) == ("sql", 2)
    assert "unsloth_training_method" in caplog.text and "next_year" not in caplog.text


def test_no_option_of_the_installed_peft_is_taken_for_a_tools_label():
    assert {field.name for field in dataclasses.fields(peft.LoraConfig)} <= KNOWN


def test_options_that_found_nothing_to_train_do_no_harm(tmp_path):
    assert catalogue().find(write(tmp_path, bias="all", modules_to_save=["classifier", "head"])).rank == 2


def test_tensors_for_a_part_that_is_not_loaded_are_ignored(tmp_path):
    vision = {"base_model.model.vision_tower.q_proj.lora_A.weight": np.ones((30, 7))}
    assert catalogue().find(write(tmp_path, vision)).rank == 2
    with pytest.raises(ValueError, match="no tensors"):
        catalogue().find(write(tmp_path, vision | {A: None, B: None}))


@pytest.mark.parametrize(
    ("tensors", "said"),
    [
        ({B: None}, f"lacks the tensor {MODULE}.lora_B"),
        ({A: None, B: None}, "no tensors"),
        ({A: np.ones((2, 5))}, rf"{A} in the shape \[2, 5\].* \[2, 4\]"),
        ({A: np.ones((3, 4)), B: np.ones((6, 3))}, rf"{A} in the shape \[3, 4\]"),
        ({B: np.full((6, 2), np.nan)}, f"not finite in the tensor {B}"),
        ({HEAD: np.ones((11, 4))}, rf"{HEAD} in the shape \[11, 4\].* vocabulary was resized"),
        ({HEAD: np.full((9, 4), np.inf)}, f"not finite in the tensor {HEAD}"),
        ({f"{MODULE}.base_layer.bias": np.ones(6)}, "base_layer.bias, for which there is no"),
        ({f"{MODULE}.weight": np.ones((6, 4))}, "q_proj.weight, for which there is no"),
        ({B: np.ones((6, 2), np.int8)}, f"{B} is I8"),
        ({A.replace(".0.", ".1."): np.ones((2, 4))}, "layers.1.self_attn.q_proj.lora_A.weight, for which there is no"),
    ],
)
def test_a_bad_tensor_is_named(tmp_path, tensors, said):
    with pytest.raises(ValueError, match=said):
        catalogue().find(write(tmp_path, tensors))


def test_missing_and_damaged_files(tmp_path):
    request = LoRARequest("sql", 1, tmp_path)
    with pytest.raises(ValueError, match="has no adapter_config"):
        catalogue().find(request)
    write(tmp_path)
    (tmp_path / WEIGHTS).write_bytes((tmp_path / WEIGHTS).read_bytes()[:-1])
    with pytest.raises(ValueError, match="damaged or incomplete"):
        catalogue().find(request)
    (tmp_path / WEIGHTS).unlink()
    with pytest.raises(ValueError, match="has neither"):
        catalogue().find(request)
    with pytest.raises(ValueError, match="was not found"):
        catalogue().find(LoRARequest("sql", 1, tmp_path / "nowhere"))


def test_a_deleted_adapter_is_remembered_unless_it_has_to_be_there(tmp_path):
    request, find = write(tmp_path), catalogue().find
    adapter = find(request)
    shutil.rmtree(tmp_path)
    assert find(request) == adapter
    with pytest.raises(ValueError, match="cannot be read"):
        find(request, may_be_deleted=False)


def test_the_options_that_an_adapter_needs_are_named(tmp_path):
    with pytest.raises(ValueError, match="rank 2, but max_lora_rank is 1"):
        catalogue(max_lora_rank=1).find(write(tmp_path))
    with pytest.raises(ValueError, match="enable_lora"):
        AdapterCatalogue(None, EngineConfig("test")).find(write(tmp_path))


def test_the_digest_follows_both_files(tmp_path):
    find = catalogue().find
    changes = [{}, {"lora_alpha": 3}, {"tensors": {A: np.zeros((2, 4), np.float32)}}, {}]
    first, *others, again = (find(write(tmp_path, **change)).digest for change in changes)
    assert first == again and len({first, *others}) == 3


def test_files_that_have_settled_are_read_again_only_when_they_change(tmp_path, monkeypatch):
    reads, files, request, find = [], adapter_catalogue.AdapterFiles, write(tmp_path), catalogue().find
    monkeypatch.setattr(adapter_catalogue, "AdapterFiles", lambda folder: reads.append(folder) or files(folder))
    monkeypatch.setattr(adapter_catalogue, "CLOCK_TICK_NS", 0)
    time.sleep(0.02)
    assert find(request) == find(request) != find(write(tmp_path, lora_alpha=3))
    assert len(reads) == 2


@pytest.mark.parametrize("arguments", [("", 1, "a"), ("a", 0, "a"), ("a", "1", "a"), ("a", 1), ("a", 1, 5)])
def test_a_malformed_request(arguments):
    with pytest.raises(ValueError, match="lora_"):
        LoRARequest(*arguments)
