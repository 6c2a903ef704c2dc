import json

import pytest
import transformers

from crosswind.config import EngineConfig
from crosswind.runtime import load_modules
from crosswind.weights.finding import ModelFiles, weight_entry
from tests.support.architectures import tiny_config
from tests.support.reference import decide, write_config

INDEX = "model.safetensors.index.json"


def files_of(folder):
    return ModelFiles(EngineConfig(str(folder)))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", b'{"model_type": "llama",', "config.json is not valid JSON"),
        ("config.json", b"\xff\xfe\xfd", "config.json is not valid JSON"),
        ("config.json", b"[]", "must hold a JSON object"),
        ("generation_config.json", b"", "generation_config.json is not valid JSON"),
        ("generation_config.json", b'{"eos_token_id": "</s>"}', "eos_token_id"),
        (INDEX, b"{}", "weight_map"),
        (INDEX, b'{"weight_map": {}}', "weight_map"),
        (INDEX, b'{"weight_map": {"a": "../other.safetensors"}}', "in the same folder"),
        (INDEX, b'{"weight_map": {"a": "part.safetensors"}}', "lacks part.safetensors"),
    ],
)
def test_a_broken_file_is_named(tmp_path, name, content, message):
    write_config(tmp_path)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        files_of(tmp_path).fetch_weights()


@pytest.mark.parametrize(
    ("present", "load_format", "taken"),
    [
        ("gptq_model-4bit-128g.safetensors gptq_model-4bit-128g.bin", "auto", "gptq_model-4bit-128g.safetensors"),
        ("gptq_model-4bit-128g.safetensors gptq_model-4bit-128g.bin", "pt", "gptq_model-4bit-128g.bin"),
        ("sq.pt training_args.bin adapter_model.safetensors", "auto", "sq.pt"),
        ("other.safetensors pytorch_model.bin", "auto", "pytorch_model.bin"),
        ("act-order.safetensors no-act-order.safetensors other.pt", "auto", None),
        ("model-00001-of-00002.safetensors", "auto", None),
    ],
)
def test_weights_may_have_any_name_if_no_other_file_could_be_meant(tmp_path, present, load_format, taken):
    for name in present.split():
        (tmp_path / name).touch()
    assert weight_entry(tmp_path, load_format) == (taken and tmp_path / taken)


def test_a_shard_that_holds_only_an_unused_part_is_not_needed(tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(text_config=tiny_config("gemma3_text"), vision_config=vision)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path, max_shard_size="20KB")
    expected = list(load_modules(decide(tmp_path).setup))
    weight_map = json.loads((tmp_path / INDEX).read_text())["weight_map"]
    unused = set(weight_map.values()) - {shard for name, shard in weight_map.items() if "language_model" in name}
    for shard in unused:
        (tmp_path / shard).unlink()
    found = zip(load_modules(decide(tmp_path).setup), expected, strict=True)
    assert unused and all(ours.weight.equal(theirs.weight) for ours, theirs in found)


def test_a_model_is_a_folder_with_a_config_and_not_a_gguf_file(tmp_path):
    (tmp_path / "model.gguf").touch()
    with pytest.raises(ValueError, match=r"has no config\.json.* not GGUF"):
        files_of(tmp_path)
    with pytest.raises(ValueError, match=r"is one file.* not GGUF"):
        files_of(tmp_path / "model.gguf")
    (tmp_path / "config.json").touch()
    with pytest.raises(ValueError, match="is one file"):
        files_of(tmp_path / "config.json")


@pytest.mark.parametrize(
    ("in_config", "in_generation_config", "expected"), [(None, None, []), (0, None, [0]), (2, [28, 2, None], [28, 2])]
)
def test_the_eos_ids_of_both_files_count(tmp_path, in_config, in_generation_config, expected):
    write_config(tmp_path, eos_token_id=in_config)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": in_generation_config, "top_k": 5}))
    assert files_of(tmp_path).generation_config == {"eos_token_id": expected, "top_k": 5}


def test_the_models_sampling_defaults_can_be_turned_down_but_not_its_eos_ids(tmp_path):
    write_config(tmp_path, eos_token_id=2)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": 28, "top_k": 5}))
    files = ModelFiles(EngineConfig.from_options(model=tmp_path, generation_config="vllm"))
    assert files.generation_config == {"eos_token_id": [28, 2]}
