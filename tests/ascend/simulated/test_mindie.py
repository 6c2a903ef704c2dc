"""The MindIE runner against each stand-in. run.sh runs this file twice: on an Atlas A2, and on a 310P."""

import json
import re
import shutil
from contextlib import closing

import pytest
import torch
import torch_npu

from crosswind import LLM, DeviceError, SamplingParams
from crosswind.backend import Feature
from crosswind.config import EngineConfig
from crosswind.conformance import check
from crosswind.engine.startup import prepare
from crosswind.entrypoints.cli import main
from tests.ascend import mindie
from tests.ascend.mindie.generator import BaseGenerator, is_310p
from tests.ascend.simulator.device import on_host
from tests.ascend.simulator.fused_ops import WrongCall
from tests.ascend.workload import CRAMPED, assert_follows, count_swaps, crowded_prompts
from tests.support.oracle import Oracle

RUNNER = {} if is_310p() else {"npu_runner": "mindie"}  # on a 310P it is the default
BEYOND_THE_LOGITS = [
    ("llama", {"quantization": "fp8"}, Feature.QUANTISATION),
    ("llama", {"kv_cache_dtype": "fp8"}, Feature.FP8_KV_CACHE),
    ("llama", {"enable_lora": True}, Feature.LORA),
    ("mixtral", {}, Feature.EXPERTS),
    ("mistral", {}, Feature.SLIDING_WINDOW),
    ("gpt2", {}, Feature.GPT2_LAYERS),
    ("llama", {"runner": "pooling"}, Feature.EMBEDDINGS),
    ("llama", {"model_impl": "transformers"}, Feature.TRANSFORMERS),
    ("llama", {"speculative_model": "[ngram]"}, Feature.DRAFTS),
    ("llama", {"tensor_parallel_size": 2}, Feature.TENSOR_PARALLELISM),
]


def with_torch_dtype(source, folder, dtype):
    shutil.copytree(source, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"torch_dtype": dtype, "dtype": dtype}))
    return folder


@pytest.fixture
def model(tiny, tmp_path):
    return with_torch_dtype(tiny(), tmp_path / "model", "float16")


def start(model, **options):
    return LLM(model, device="npu", skip_tokenizer_init=True, **CRAMPED | RUNNER | options)


@pytest.mark.parametrize(
    ("release", "flags"),
    [
        ("3.0", "--block-size 128"),
        ("3.0", "--block-size 128 --npu-sampler mindie --parts sample features"),
        ("1.0.0", "--block-size 64 --npu-sampler mindie"),
    ],
)
def test_crosswind_check_passes(release, flags, monkeypatch, capsys):
    calls = mindie.install(release, monkeypatch)
    command = f"check --device npu --npu-runner mindie --models llama --dtype float16 {flags}"
    assert main(command.split()) == 0, capsys.readouterr().out
    assert bool(calls["sample"]) == ("--npu-sampler" in flags)


@pytest.mark.parametrize("mode", ["swap", "recompute"])
@pytest.mark.parametrize("release", ["1.0.RC", "3.0"])
def test_it_follows_transformers_under_preemption(release, mode, model, monkeypatch):
    calls, swapped = mindie.install(release, monkeypatch), count_swaps(monkeypatch)
    chunks = {"max_num_batched_tokens": 100} if release == "3.0" else {}
    with start(model, preemption_mode=mode, **chunks) as llm:
        assert_follows(llm, Oracle(model), crowded_prompts(), tolerance=0.05)
        stats = llm.stats()
    assert stats.preemptions
    assert bool(swapped) == (mode == "swap")
    assert calls["decode"]
    assert not calls["sample"]
    assert bool(calls["mixed"]) == bool(stats.prefix_hits) == (release == "3.0")


@pytest.mark.parametrize("release", mindie.RELEASES)
def test_mindie_samples_unless_the_batch_needs_what_it_lacks(release, model, monkeypatch):
    calls = mindie.install(release, monkeypatch)
    with start(model, npu_sampler="mindie") as llm:

        def generate(*settings):
            params = [SamplingParams(max_tokens=6, ignore_eos=True, **each) for each in settings]
            before = calls["sample"]
            outputs = llm.generate([[5, 6, 7]] * len(params), params, use_tqdm=False)
            return [output.outputs[0].token_ids for output in outputs], calls["sample"] - before

        seeded, greedy = {"seed": 1, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.2}, {"temperature": 0}
        ([drawn], steps), ([best], greedy_steps) = generate(seeded), generate(greedy)
        assert steps == greedy_steps == 6
        Oracle(model).assert_greedy([5, 6, 7], best, tolerance=0.05)
        together, _ = generate(greedy, seeded | {"seed": 2}, seeded)
        assert together[::2] == [best, drawn]
        assert together[1] != drawn
        assert generate({"min_p": 1.0}) == ([best], 0)
        assert generate({"logit_bias": {9: 100}}) == ([[9] * 6], 0)


@pytest.mark.parametrize("option", ["enable_chunked_prefill", "enable_prefix_caching"])
def test_the_first_form_refuses_what_needs_paged_prefill(option, model, monkeypatch):
    mindie.install("1.0.0", monkeypatch)
    with pytest.raises(ValueError, match=option):
        start(model, **{option: True})


def test_a_missing_mindie_is_named(model):
    with pytest.raises(DeviceError, match=r"MindIE does not load.*mindie_llm.*set_env\.sh"):
        start(model)


def test_what_mindie_would_not_heed_is_refused(tiny, model, tmp_path, monkeypatch):
    mindie.install("3.0", monkeypatch)
    with pytest.raises(ValueError, match='Set "torch_dtype": "float16"'):
        start(with_torch_dtype(tiny(), tmp_path / "other", "bfloat16"), dtype="auto" if is_310p() else "float16")
    with pytest.raises(ValueError, match="load_format='dummy'"):
        start(model, load_format="dummy")
    for name, value in {"rope_theta": 5e5, "hf_overrides": {"rms_norm_eps": 0.1}}.items():
        with pytest.raises(ValueError, match=f"MindIE cannot do {name}"):
            start(model, **{name: value})


@pytest.mark.parametrize(("family", "options", "feature"), BEYOND_THE_LOGITS)
def test_a_feature_that_would_reach_into_mindies_model_is_refused_by_name(family, options, feature, tiny, monkeypatch):
    mindie.install("3.0", monkeypatch)
    with pytest.raises(ValueError, match=f"npu backend does not support {re.escape(feature.value)}"):
        start(tiny(family), **options)


def test_a_failure_to_load_gives_mindies_reason(model, monkeypatch):
    mindie.install("3.0", monkeypatch)
    (model / "model.safetensors").write_bytes(b"torn")
    with pytest.raises(DeviceError, match=r"MindIE could not load.*header"):
        start(model)


def test_a_cache_that_mindie_would_overrun_is_refused(model, monkeypatch):
    mindie.install("1.0.0", monkeypatch)
    construct = BaseGenerator.__init__

    def with_padded_heads(self, config):
        construct(self, config)
        self.runner.num_kv_heads += 1

    monkeypatch.setattr(BaseGenerator, "__init__", with_padded_heads)
    with pytest.raises(ValueError, match=r"num_kv_heads 3, but config\.json implies 2"):
        start(model)


def test_the_callers_default_dtype_neither_reaches_mindie_nor_is_lost(model, monkeypatch):
    mindie.install("3.0", monkeypatch)
    torch.set_default_dtype(torch.float16)
    try:
        start(model).close()
        assert torch.get_default_dtype() == torch.float16
    finally:
        torch.set_default_dtype(torch.float32)


def test_the_stand_in_fails_a_chunk_that_comes_without_its_mask(monkeypatch):
    mindie.install("3.0", monkeypatch)
    monkeypatch.setattr("crosswind_ascend.mindie.model_runner.MindIEModelRunner._mask", lambda self, batch: None)
    report = check("npu", parts=["forward_tensor"], models=["llama"], dtype="float16", block_size=128, **RUNNER)
    assert any(failure.case == "chunks" and WrongCall.__name__ in failure.detail for failure in report.failures)


def test_a_new_cache_holds_no_nan_whatever_the_memory_held(model, monkeypatch):
    mindie.install("3.0", monkeypatch)
    torch.npu.config.allow_internal_format = (
        False  # as in a new process, where a 310P must allow it before MindIE loads
    )
    allocate = torch_npu.empty_with_format
    monkeypatch.setattr(torch_npu, "empty_with_format", lambda **shape: allocate(**shape).fill_(torch.nan))
    launch = prepare(EngineConfig.from_options(model=str(model), device="npu", **CRAMPED | RUNNER))
    with closing(launch.executor) as executor:
        executor.load()
        executor.allocate(4, 0)
        assert not any(on_host(blocks).any() for layer in executor.cache.kv_cache for blocks in layer)


@pytest.mark.skipif(not is_310p(), reason="about the 310P alone")
@pytest.mark.parametrize(
    ("options", "message"),
    [({"dtype": "bfloat16"}, "Set dtype to one of: float16"), ({"npu_runner": "native"}, "use npu_runner='mindie'")],
)
def test_a_310p_refuses_what_it_lacks(options, message, model, monkeypatch):
    mindie.install("3.0", monkeypatch)
    with pytest.raises(ValueError, match=message):
        start(model, **options)
