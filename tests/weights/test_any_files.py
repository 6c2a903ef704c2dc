"""Whatever a checkpoint's or an adapter's files hold, they are read rightly or refused with the cause."""

import json
import math
import pickle
import shutil

import msgspec
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from crosswind.backend.adapter import AdapterTargets, Target
from crosswind.config import EngineConfig
from crosswind.runtime import load_modules
from crosswind.weights import patterns
from crosswind.weights.adapters.files import AdapterFiles
from crosswind.weights.finding import ModelFiles
from crosswind.weights.reading import Checkpoint
from tests.support.any_input import fuzz, spliced
from tests.support.front_end import input_processor
from tests.support.quantised import FOLDER, MODELSLIM, NAMES
from tests.support.reference import decide, edit_config, write_config
from tests.support.spoiling import assert_names_a_cause, changed, spoilt, values

pytestmark = pytest.mark.slow

TENSORS = {"a": torch.arange(6.0).view(2, 3), "b": torch.arange(6, dtype=torch.int32), "c": torch.ones(()).half()}
SAFETENSORS = safetensors.torch.save(TENSORS)
DATA = SAFETENSORS[-50:]
HEADER = json.loads(SAFETENSORS[8:-50])
INDEX = {"metadata": {"total_size": 50}, "weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}
GENERATION = {"eos_token_id": [2, 28], "temperature": 0.7, "top_k": 5, "top_p": 0.9, "min_p": 0.1}
GENERATION |= {"repetition_penalty": 1.1, "max_new_tokens": 9, "do_sample": True}
MODULE = "model.layers.0.self_attn.q_proj"
ADAPTER = {"peft_type": "LORA", "r": 2, "lora_alpha": 6, "use_rslora": False, "bias": "none", "use_dora": False}
ADAPTER |= {"rank_pattern": {"k_proj": 4}, "alpha_pattern": {"v_proj": 3}, "init_lora_weights": True}
BACKTRACKS = r"(\D|.)*\d\d"

expressions = spliced(*"().*+?|[]^$\\", "(?", "{2}", "{999}", "{99999999999}", "q_proj", r"\w", "(?i)")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("model")


def emptied(folder):
    shutil.rmtree(folder)
    folder.mkdir()
    return folder


def all_tensors(folder):
    """None if they are refused."""
    try:
        checkpoint = Checkpoint(folder, "auto")
        return {name: checkpoint.read(name) for name in checkpoint.names()}
    except ValueError as error:
        assert_names_a_cause(error, str(folder))
        return None


def with_header(header):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + DATA


def with_bytes_replaced(content):
    def replace(start, length, other):
        return content[:start] + other + content[start + length :]

    return st.builds(replace, st.integers(0, len(content)), st.integers(0, 8), st.binary(max_size=8))


@settings(fuzz, max_examples=100)
@given(spoilt(HEADER, values | st.integers(-8, 60)).map(with_header) | with_bytes_replaced(SAFETENSORS))
@example(with_header(changed(HEADER, [(("a", "data_offsets"), [-24, 0])])))
@example(with_header(changed(HEADER, [(("a", "data_offsets"), HEADER["b"]["data_offsets"])])))
@example(with_header(changed(HEADER, [(("a", "shape"), [-2, -3])])))
@example(SAFETENSORS[:-30] + b"again" + SAFETENSORS[-30:])
def test_any_safetensors_file_is_read_as_the_library_reads_it_or_refused(folder, content):
    (emptied(folder) / "model.safetensors").write_bytes(content)
    if (ours := all_tensors(folder)) is not None:
        torch.testing.assert_close(ours, safetensors.torch.load(content), atol=0, rtol=0, equal_nan=True)


@fuzz
@given(spoilt(INDEX))
@example({"weight_map": {"a": "a" * 5000}})
def test_any_index(folder, index):
    write_config(emptied(folder))
    safetensors.torch.save_file({"a": TENSORS["a"]}, folder / "1.safetensors")
    safetensors.torch.save_file({"b": TENSORS["b"]}, folder / "2.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    try:
        ModelFiles(EngineConfig(str(folder))).fetch_weights()
    except ValueError as error:
        assert_names_a_cause(error, str(folder))
    else:
        assert all_tensors(folder).keys() == index["weight_map"].keys()


@fuzz
@given(spoilt(GENERATION))
@example({"max_length": 10**30})
def test_any_generation_config(folder, content):
    (write_config(emptied(folder)) / "generation_config.json").write_text(json.dumps(content))
    try:
        read = ModelFiles(EngineConfig(str(folder))).generation_config
    except ValueError as error:
        assert_names_a_cause(error, "in generation_config.json")
    else:
        msgspec.msgpack.encode(read)
        way_in = input_processor(generation_config=read)
        assert all(type(token) is int and 0 <= token < 1000 for token in way_in.eos_ids)
        assert all(math.isfinite(value) for value in way_in.model_defaults.values())


def quantisation_settings(name):
    stored = json.loads((FOLDER / name / "config.json").read_text())["quantization_config"]
    return st.tuples(st.just(name), spoilt(stored))


def load_with(folder, name, quantization_config, **options):
    shutil.copytree(FOLDER / name, folder, dirs_exist_ok=True)
    edit_config(folder, quantization_config=quantization_config)
    setup = pickle.loads(pickle.dumps(decide(folder, **options).setup))  # as a worker is sent it
    return [module.weight.shape for module in load_modules(setup)]


@settings(fuzz, max_examples=100)
@given(
    st.one_of([quantisation_settings(name) for name in NAMES])
    | st.tuples(st.just("gptq-4"), spoilt({"quant_method": "squeezellm", "wbits": 4})),
    st.sampled_from(["auto", "dummy"]),
)
@example(("fp8-block", {"quant_method": "fp8", "weight_block_size": [10**30, 10**30]}), "dummy")
def test_any_quantization_config(folder, case, load_format):
    name, quantization_config = case
    try:
        shapes = load_with(emptied(folder), name, quantization_config, load_format=load_format)
    except ValueError as error:
        assert_names_a_cause(error, str(folder), "quantization settings", "config_groups", "quantization_config")
    else:
        assert shapes == load_with(folder, name, None, load_format="dummy")


def described_apart(path):
    return st.tuples(st.just(path), spoilt(json.loads(path.read_text()), values | st.sampled_from(KINDS)))


KINDS = ["FLOAT", "W8A8", "W8A16", "W8A8_DYNAMIC", "W4A8_DYNAMIC", "FP8", "NVFP4", "MIXED_PRECISION"]
DESCRIPTIONS = sorted([*MODELSLIM.glob("*/*description*"), *FOLDER.glob("*/hf_quant_config.json")])


@settings(fuzz, max_examples=40)
@given(st.one_of(list(map(described_apart, DESCRIPTIONS))), st.sampled_from(["auto", "dummy"]))
def test_any_description_of_modelslim_or_modelopt(folder, case, load_format):
    path, description = case
    shutil.copytree(path.parent, emptied(folder), dirs_exist_ok=True)
    edit_config(folder, quantization_config=None)
    (folder / path.name).write_text(json.dumps(description))
    try:
        shapes = [module.weight.shape for module in load_modules(decide(folder, load_format=load_format).setup)]
    except ValueError as error:
        assert_names_a_cause(error, str(folder), "quantization settings", path.name, "ModelSlim", "scheme")
    else:
        assert shapes == [module.weight.shape for module in load_modules(decide(path.parent).setup)]


def adapter_scale(folder, options):
    shapes = {"A": (2, 4), "B": (6, 2)}
    tensors = {f"{MODULE}.lora_{factor}.weight": np.ones(shape, np.float32) for factor, shape in shapes.items()}
    safetensors.numpy.save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(options))
    return AdapterFiles(folder).weights(AdapterTargets({MODULE: Target(MODULE, 6, 4)})).lora[MODULE].scale


@settings(fuzz, max_examples=100)
@given(spoilt(ADAPTER) | expressions.map(lambda text: ADAPTER | {"alpha_pattern": {text: 6}}))
@example(ADAPTER | {"use_rslora": "false"})
@example(ADAPTER | {"alpha_pattern": {"a{99999999999}": 6}})
@example(ADAPTER | {"alpha_pattern": {"(((a{999}){999}){999}){999}": 6}})
@example(ADAPTER | {"alpha_pattern": {"(" * 5000 + ")" * 5000: 6}})
@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")  # `re` has doubts about "[["
def test_any_adapter_config(folder, options):
    try:
        scale = adapter_scale(folder, options)
    except ValueError as error:
        assert_names_a_cause(error, "adapter_config.json", " for r,", *(name for name in ADAPTER if name != "r"))
    else:
        alpha = 8 if options.get("lora_alpha") is None else options["lora_alpha"]
        exceptions = (options.get("alpha_pattern") or {}).values()
        assert scale in [each / (2**0.5 if options.get("use_rslora") == 1 else 2) for each in (alpha, *exceptions)]


def test_a_pattern_that_backtracks_is_given_up(tmp_path, monkeypatch):
    monkeypatch.setattr(patterns, "TIMEOUT_SECONDS", 0.02)
    with pytest.raises(ValueError, match=r"in rank_pattern, .* takes too long"):
        adapter_scale(tmp_path, ADAPTER | {"rank_pattern": {BACKTRACKS: 2}})
    with pytest.raises(ValueError, match=r"in dynamic, .* takes too long"):
        load_with(tmp_path, "gptq-4", {"quant_method": "gptq", "dynamic": {BACKTRACKS: {}}})
