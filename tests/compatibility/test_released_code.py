"""Legal but unusual things that a plugin written against the first release may do."""

import copy
import inspect
import re
from dataclasses import dataclass, is_dataclass, replace
from pkgutil import resolve_name

import pytest
import torch

from crosswind.backend import Family, Rope, Storage, WeightFormat
from crosswind.backend.registry import Registry, installed
from crosswind.config import EngineConfig
from crosswind.engine.startup import prepare
from crosswind.models.blocks import decoder_modules
from crosswind.models.families import llama
from crosswind.runtime import Module, Norm, Ops, TorchDevice, TorchExecutor, TorchModelRunner
from crosswind.weights.formats.choice import choose_format
from tests.support.frozen import FROZEN
from tests.support.reference import SMALL_CONFIG, ReferenceBackend, decide, generate, running, write_config

RELEASED = (FROZEN / "public.txt").read_text(encoding="utf-8")
PLUGIN_CLASSES = re.findall(r"^class (crosswind\.(?:backend|runtime)\.\w+)", RELEASED, re.MULTILINE)


def backend_with(runner):
    class Executor(TorchExecutor):
        runner_class = runner

    class Backend(ReferenceBackend):
        def executor(self, setup):
            return Executor(setup, "cpu")

    return Backend(contract_version=1)


def setup_with(describe, folder, **options):
    family = Family("llama", describe, Storage(llama.MODULES))
    registry = Registry(backends={"reference": ReferenceBackend(contract_version=1)}, families={"llama": family})
    return prepare(EngineConfig.from_options(model=folder, load_format="dummy", **options), registry).setup


@pytest.mark.parametrize("name", [name for name in PLUGIN_CLASSES if is_dataclass(resolve_name(name))])
def test_later_fields_are_keyword_only_so_that_a_subclass_keeps_its_positional_arguments(name):
    parameters = inspect.signature(resolve_name(name)).parameters.values()
    positional = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    assert positional == re.findall(rf"^{re.escape(name)}\.(\w+).*\[field\]$", RELEASED, re.MULTILINE)


def test_pack_takes_a_module_of_the_backends_own(tmp_path):
    setup = decide(write_config(tmp_path), load_format="dummy").setup
    ops = Ops(setup, torch.device("cpu"), None)
    assert isinstance(ops.pack(Module("own_norm", 0, torch.ones(4), None)), Norm)
    assert not isinstance(ops.pack(Module("gate", 0, torch.ones(4, 4), None)), Norm)


@pytest.mark.parametrize("enable_lora", [False, True])
def test_a_decoder_that_replaces_the_loaded_one_runs(tmp_path, enable_lora):
    class Runner(TorchModelRunner):
        def load(self, setup, device, ops):
            super().load(setup, device, ops)
            self.decoder = copy.copy(self.decoder)
            self.decoder.logits = lambda hidden: torch.eye(100)[[7] * len(hidden)]

    with running(write_config(tmp_path), backend_with(Runner), load_format="dummy", enable_lora=enable_lora) as engine:
        assert [token.token_id for token in generate(engine, [[1, 2]], max_tokens=2)[0]] == [7, 7]


def test_the_runners_attention_plans_even_if_the_ops_wrap_it(tmp_path):
    class Wrapping(Ops):
        def __init__(self, setup, device, attention):
            super().__init__(setup, device, copy.copy(attention))

    class Runner(TorchModelRunner):
        ops_class = Wrapping

    runner = Runner(decide(write_config(tmp_path), load_format="dummy").setup, TorchDevice("cpu", 0))
    assert runner.attention is not runner.decoder.ops.attention


def test_a_family_sees_only_the_config(tmp_path):
    def describe(config):
        assert config == SMALL_CONFIG
        return llama.describe(config)

    assert setup_with(describe, write_config(tmp_path), max_model_len=64).max_model_len == 64


def test_a_family_may_give_a_window_of_0_and_its_frequencies_as_a_list(tmp_path):
    def describe(config):
        return replace(llama.describe(config), window=0, rope=Rope([1.0, 0.1, 0.01, 0.001]))

    assert setup_with(describe, write_config(tmp_path)).spec.window is None


@pytest.mark.parametrize("name", ["embedding_scale", "norm_offset", "logit_scale", "layers"])
def test_a_specs_own_field_is_not_taken_for_a_later_one_of_the_same_name(tmp_path, name):
    """The plugin's backend applies its field. If the core did too, the tokens would be wrong."""

    def describe(config):
        spec = llama.describe(config)
        own = dataclass(frozen=True)(type("OwnSpec", (type(spec),), {"__annotations__": {name: float}, name: 1.0}))
        return own(**{key: getattr(spec, key) for key in list(vars(spec))[:10]}, **{name: 12.0})

    with pytest.raises(ValueError, match=f"OwnSpec declares {name}"):
        setup_with(describe, write_config(tmp_path))


def test_an_outside_formats_alias_wins_over_a_later_built_in_name():
    class Nvfp4(WeightFormat):
        name, aliases = "nvfp4", ("modelopt", "fp8")

        def read(self, stored):
            return None

    config, formats = EngineConfig.from_options(model="any"), installed().weight_formats | {"nvfp4": Nvfp4}
    assert isinstance(choose_format(config, {"quant_method": "modelopt"}, formats), Nvfp4)
    assert choose_format(config, {"quant_method": "fp8"}, formats).name == "fp8"


@pytest.mark.parametrize("names", [None, "model.layers.{}.self_attn.qkv_proj", ("q", "k")])
def test_a_wrong_table_of_names_is_refused_with_the_module(names):
    qkv = next(module for module in decoder_modules(llama.describe(SMALL_CONFIG)) if module.name == "qkv")
    with pytest.raises(ValueError, match=r"Storage\.modules must .* 'qkv'"):
        qkv.stored_names(Storage({"qkv": names} if names else {}))
