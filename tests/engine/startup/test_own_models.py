"""A backend that brings model code of its own decides, model by model, what it can do."""

from dataclasses import replace

import pytest

from crosswind.backend import Family, Feature, Storage
from crosswind.conformance import check
from crosswind.families import describe_llama
from crosswind.runtime import FEATURES
from tests.support.reference import ReferenceBackend, decide, write_config


class OwnModels(ReferenceBackend):
    def capabilities_for(self, options, model_config):
        if model_config["model_type"] == "qwen3":
            raise ValueError("There is no code for qwen3.")
        own = Family("own", describe_llama, Storage({}))
        return replace(self._capabilities, paged_prefill=model_config["model_type"] != "novel", own_family=own)


def test_it_runs_a_type_and_a_quantisation_that_the_core_does_not_know(tmp_path):
    model = write_config(tmp_path, model_type="novel", quantization_config={"quant_method": "novel"})
    launch = decide(model, OwnModels(features=frozenset()), load_format="dummy")
    assert (launch.setup.architecture, launch.setup.spec.num_kv_heads, launch.setup.weight_format) == (
        "decoder",
        2,
        None,
    )
    assert not launch.chunked_prefill
    assert decide(write_config(tmp_path), OwnModels(), load_format="dummy").chunked_prefill


def test_its_claims_for_a_model_stay_within_its_contract_version(tmp_path):
    launch = decide(write_config(tmp_path), OwnModels(contract_version=1), load_format="dummy")
    assert Feature.LORA in launch.capabilities.features and Feature.FP4 in FEATURES - launch.capabilities.features


def test_its_refusal_stops_the_start(tmp_path):
    with pytest.raises(ValueError, match="no code for qwen3"):
        decide(write_config(tmp_path, model_type="qwen3"), OwnModels())


def test_the_check_names_a_model_that_it_refuses():
    (result,) = check(OwnModels(), parts=["cache"], models=["qwen3"], dtype="float32", block_size=16).results
    assert result.outcome == "skipped" and "no code for qwen3" in result.detail
