"""Adapters on the CPU backend, in float32, with PEFT as the judge."""

import dataclasses
import shutil

import pytest
import torch
from safetensors.torch import save_file

from crosswind import EngineError, LoRARequest
from crosswind.config import EngineConfig
from crosswind.engine.startup import prepare
from crosswind.runtime import load_modules
from crosswind.weights.packed import dense
from tests.support import quantised
from tests.support.adapters import PARAMS, PROMPT, check, lora_llm, save, with_adapter
from tests.support.front_end import greedy
from tests.support.oracle import Oracle

pytestmark = pytest.mark.slow

STYLES = {
    "plain": {},
    "stabilised": {"r": 16, "use_rslora": True},
    "patterns": {"rank_pattern": {"k_proj": 2, r"^model\.layers\.1\..*_proj": 7}, "alpha_pattern": {"v_proj": 20}},
    "partial": {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": [1]},
    "wide": {"r": 40, "lora_alpha": 16},
}


@pytest.fixture(scope="module")
def base(tiny):
    return Oracle(tiny())


@pytest.fixture(scope="module")
def styles(base, tmp_path_factory):
    oracles = {name: with_adapter(base, seed, **options) for seed, (name, options) in enumerate(STYLES.items())}
    return {name: (oracle, save(oracle, tmp_path_factory.mktemp(name))) for name, oracle in oracles.items()}


@pytest.fixture(scope="module")
def llm(tiny):
    with lora_llm(tiny(), max_loras=2, max_cpu_loras=3) as llm:
        yield llm


def test_more_adapters_than_slots_share_batches_with_the_base_model(llm, base, styles):
    """The last is wider than the slots are at first, and they grow while another is in use."""
    for _ in range(2):
        check(llm, [(base, None), *styles.values()] * 2)


def test_cached_blocks_follow_the_weights_and_not_the_name(llm, base, tmp_path):
    first, second = with_adapter(base, 10), with_adapter(base, 11)
    request = save(first, tmp_path / "adapter")
    assert check(llm, [(first, request)])[0].num_cached_tokens == 0
    twin = LoRARequest("another name", 7, shutil.copytree(request.path, tmp_path / "twin"))
    assert check(llm, [(first, twin)])[0].num_cached_tokens >= 32

    assert save(second, tmp_path / "adapter") == request
    assert check(llm, [(second, request)])[0].num_cached_tokens == 0
    namesake = dataclasses.replace(request, lora_path=twin.path)
    check(llm, [(first, namesake), (second, request)])


def test_the_host_keeps_max_cpu_loras_adapters(llm, base, styles, tmp_path):
    oracle = with_adapter(base, 12)
    request = save(oracle, tmp_path / "adapter")
    check(llm, [(oracle, request)])
    shutil.rmtree(request.path)
    for name in ("plain", "partial"):  # these take both slots
        check(llm, [styles[name]])
    check(llm, [(oracle, request)])
    for name in ("plain", "partial", "patterns"):
        check(llm, [styles[name]])
    with pytest.raises(EngineError, match="cannot be read") as failure:
        llm.generate([PROMPT] * 2, PARAMS, lora_request=[request, None], use_tqdm=False)
    assert failure.value.outputs[1].finished


def test_the_older_file_format_and_bfloat16(llm, base, tmp_path):
    oracle = with_adapter(base, 13)
    for name, parameter in oracle.model.named_parameters():
        if "lora_" in name:
            parameter.data = parameter.data.bfloat16()
    requests = [save(oracle, tmp_path / "new"), save(oracle, tmp_path / "old", safe_serialization=False)]
    oracle.model.float()
    check(llm, [(oracle, request) for request in requests])


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["norm"]}, "norm.weight"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices"),
    ],
)
def test_what_would_not_match_is_refused_by_name(llm, base, tmp_path, options, named):
    with pytest.raises(ValueError, match=named):
        llm.generate(PROMPT, PARAMS, lora_request=save(with_adapter(base, **options), tmp_path))


def test_preempted_requests_keep_their_adapters(tiny, base, styles):
    with lora_llm(tiny(), num_gpu_blocks_override=9, max_model_len=80, max_lora_rank=16) as llm:
        cases = [styles["plain"], (base, None), styles["stabilised"], styles["partial"]]
        check(llm, cases, greedy(max_tokens=40, ignore_eos=True, logprobs=0))
        assert llm.stats().preemptions


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("family", "modules"), [("gpt2", "all-linear"), ("glm", "all-linear"), ("qwen3_moe", ["q_proj", "o_proj"])]
)
def test_other_families(tiny, tmp_path, family, modules):
    base = Oracle(tiny(family))
    oracle = with_adapter(base, target_modules=modules)
    with lora_llm(tiny(family)) as llm:
        check(llm, [(oracle, save(oracle, tmp_path)), (base, None)])


def test_chatglm3s_fused_projection_is_cut_for_two_ranks(tiny, tmp_path):
    """Its twin has q, k and v apart. An adapter whose three A's are the same is one on the fused projection."""
    base = Oracle(tiny("chatglm"))
    oracle, tensors = with_adapter(base), {}
    for index, layer in enumerate(oracle.model.base_model.model.model.layers):
        attention, mlp = layer.self_attn, layer.mlp
        for name, parts in {
            "self_attention.query_key_value": [attention.q_proj, attention.k_proj, attention.v_proj],
            "self_attention.dense": [attention.o_proj],
            "mlp.dense_h_to_4h": [mlp.gate_up_proj],
            "mlp.dense_4h_to_h": [mlp.down_proj],
        }.items():
            for part in parts:
                part.lora_A = parts[0].lora_A
            module = f"base_model.model.transformer.encoder.layers.{index}.{name}"
            tensors[f"{module}.lora_A.weight"] = parts[0].lora_A.default.weight.detach()
            tensors[f"{module}.lora_B.weight"] = torch.cat([part.lora_B.default.weight for part in parts]).detach()
    request = save(oracle, tmp_path)
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    with lora_llm(tiny("chatglm"), tensor_parallel_size=2) as llm:
        check(llm, [(oracle, request), (base, None)])


def test_over_weights_quantised_in_another_order_of_inputs(tmp_path):
    """The adapter must see the inputs in their own order."""
    folder, base = quantised.FOLDER / "gptq-act-order", Oracle(quantised.write_original(tmp_path / "model"))
    setup = prepare(EngineConfig(str(folder), device="cpu", dtype="float32")).setup
    for module in load_modules(setup):
        parts = [base.model.get_submodule(name.format(0)) for name in setup.storage.modules[module.name]]
        for name, tensor in {"weight": dense(module.weight, torch.float32), "bias": module.bias}.items():
            if tensor is not None:
                for part, rows in zip(parts, tensor.split([len(part.weight) for part in parts]), strict=True):
                    getattr(part, name).data = rows
    oracle = with_adapter(base)
    with lora_llm(folder) as llm:
        check(llm, [(oracle, save(oracle, tmp_path / "adapter")), (base, None)])
