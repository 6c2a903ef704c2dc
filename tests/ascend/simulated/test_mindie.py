"""The MindIE runner against each stand-in. run.sh runs this file twice: on an Atlas A2, and on a 310P."""

import json
import re
import sys
from contextlib import closing
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest
import torch
import torch_npu
import transformers

from crosswind import LLM, DeviceError, SamplingParams
from crosswind.backend import Feature
from crosswind.config import EngineConfig
from crosswind.conformance import check
from crosswind.engine.startup import prepare
from crosswind.entrypoints.cli import main
from crosswind_ascend.mindie.models import MODELS
from tests.ascend import mindie
from tests.ascend.mindie.checkpoints import edit_config, quantise, write_for_mindie
from tests.ascend.mindie.form_3 import READ_Q_LENS
from tests.ascend.mindie.generator import BaseGenerator, is_310p
from tests.ascend.simulator.device import on_host
from tests.ascend.simulator.fused_ops import WrongCall
from tests.ascend.workload import CRAMPED, assert_follows, count_swaps, crowded_prompts
from tests.support.oracle import Oracle
from tests.support.reference import random_prompts

RUNNER = {} if is_310p() else {"npu_runner": "mindie"}  # on a 310P it is the default
CHECKS_ON_A2 = [("3.0", "--block-size 128"), ("3.0", "--block-size 64 --npu-sampler mindie --parts sample features")]
CHECKS_ON_310P = [
    ("3.0", "--block-size 128 --parts forward_tensor cache sample"),  # its mask, cache and sampler are its own
    ("1.0.0", "--block-size 64 --npu-sampler mindie"),
]
BEYOND_THE_LOGITS = [
    ({"kv_cache_dtype": "fp8"}, Feature.FP8_KV_CACHE),
    ({"enable_lora": True}, Feature.LORA),
    ({"hf_overrides": {"model_type": "mistral", "sliding_window": 21}}, Feature.SLIDING_WINDOW),
    ({"runner": "pooling"}, Feature.EMBEDDINGS),
    ({"model_impl": "transformers"}, Feature.TRANSFORMERS),
    ({"speculative_model": "[ngram]"}, Feature.DRAFTS),
]
QWEN2_MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
QWEN2_MOE |= {"shared_expert_intermediate_size": 64}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_SIZES = {"hidden_size": 4096, "num_attention_heads": 32}
NOT_IN_TRANSFORMERS = {
    "chatglm": _SIZES
    | {"num_layers": 28, "ffn_hidden_size": 13696, "padded_vocab_size": 65024, "seq_length": 8192, "kv_channels": 128}
    | {"multi_query_attention": True, "multi_query_group_num": 2, "add_qkv_bias": True, "layernorm_epsilon": 1e-5},
    "internlm2": _SIZES
    | {"num_hidden_layers": 32, "intermediate_size": 14336, "vocab_size": 92544, "num_key_value_heads": 8}
    | {"bias": False, "max_position_embeddings": 32768, "rope_scaling": {"type": "dynamic", "factor": 2.0}},
}
WRITE_OF_2_9 = (
    "(Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, Tensor slot_mapping, *, "
    "Tensor? compress_lens=None, Tensor? compress_seq_offsets=None, Tensor? seq_lens=None) -> ()"
)
"""The schema of `npu_scatter_pa_kv_cache` in the torch-npu 2.9.0 wheel."""


@pytest.fixture
def model(tmp_path):
    return write_for_mindie(tmp_path / "model")


def start(model, **options):
    return LLM(model, device="npu", skip_tokenizer_init=True, **CRAMPED | RUNNER | options)


@pytest.mark.parametrize(("release", "flags"), CHECKS_ON_310P if is_310p() else CHECKS_ON_A2)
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


def test_what_mindie_would_not_heed_is_refused(model, monkeypatch):
    mindie.install("3.0", monkeypatch)
    with pytest.raises(ValueError, match="load_format='dummy'"):
        start(model, load_format="dummy")
    for name, value in {"rope_theta": 5e5, "hf_overrides": {"rms_norm_eps": 0.1}}.items():
        with pytest.raises(ValueError, match=f"MindIE cannot do {name}"):
            start(model, **{name: value})
    for key in ("dtype", "torch_dtype"):
        with pytest.raises(ValueError, match=f'Set "{key}": "float16"'):
            start(edit_config(model, **{key: "bfloat16"}), dtype="auto" if is_310p() else "float16")


def test_transformers_5_is_refused_with_the_version_to_install(model, monkeypatch):
    mindie.install("3.0", monkeypatch, transformers_version="5.0.0rc1")
    with pytest.raises(DeviceError, match=r'this is 5\.0\.0rc1.*pip install "transformers>=4\.56,<5"'):
        start(model)


@pytest.mark.skipif(is_310p(), reason="a 310P has no native runner")
def test_with_torch_npu_2_9_mindie_runs_by_default_or_the_version_to_install_is_named(model, monkeypatch):
    write = SimpleNamespace(default=SimpleNamespace(_schema=torch._C.parse_schema(f"npu::write{WRITE_OF_2_9}")))
    monkeypatch.setattr(torch.ops.npu, "npu_scatter_pa_kv_cache", write)
    with pytest.raises(DeviceError, match=r"needs torch-npu 2\.10\.0\.post4 or later"):
        start(model, npu_runner="auto")
    calls = mindie.install("3.0", monkeypatch)
    monkeypatch.setitem(sys.modules, "mindie_llm", SimpleNamespace(__spec__=ModuleSpec("mindie_llm", None)))
    with pytest.raises(DeviceError, match=r"needs torch-npu 2\.10\.0\.post4 or later"):
        start(model, npu_runner="native")
    with start(model, npu_runner="auto") as llm:
        assert_follows(llm, Oracle(model), [[5, 6, 7]], tolerance=0.05, max_tokens=2)
    assert calls["decode"]


@pytest.mark.parametrize(
    ("family", "sizes", "chunks"), [("qwen3_moe", {}, True), ("qwen2_moe", QWEN2_MOE, True), ("mixtral", {}, False)]
)
def test_experts_follow_transformers_and_come_in_chunks_only_if_mindie_can(
    family, sizes, chunks, tmp_path, monkeypatch
):
    """Crosswind has no family for qwen2_moe."""
    calls, model = mindie.install("3.0", monkeypatch), write_for_mindie(tmp_path, family, **sizes)
    with start(model, max_model_len=64, max_num_batched_tokens=64) as llm:
        assert_follows(llm, Oracle(model), random_prompts(40, 41, vocab_size=1000), tolerance=0.05, max_tokens=3)
    assert bool(calls["mixed"]) == chunks


@pytest.mark.parametrize("model_type", MODELS)
def test_each_type_at_its_full_size_gets_the_cache_that_its_config_describes(model_type, tmp_path, monkeypatch):
    mindie.install("3.0", monkeypatch)
    config = NOT_IN_TRANSFORMERS.get(model_type) or transformers.AutoConfig.for_model(model_type).to_dict()
    config = config | ({"head_dim": 128} if model_type == "glm4_moe" else {})  # as published; the default is odd
    older = {"rope_theta": config.get("rope_parameters", {}).get("rope_theta", 1e4), "torch_dtype": "float16"}
    (tmp_path / "config.json").write_text(json.dumps(config | older | {"model_type": model_type}))
    (tmp_path / "model.safetensors").touch()
    launch = prepare(EngineConfig.from_options(model=tmp_path, device="npu", **CRAMPED | RUNNER))
    spec = launch.setup.spec
    assert spec.num_layers == config.get("num_hidden_layers", config.get("num_layers"))
    assert spec.num_kv_heads == config.get("num_key_value_heads", config.get("multi_query_group_num"))
    assert spec.head_size == (config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])
    assert launch.chunked_prefill == (model_type in READ_Q_LENS)


@pytest.mark.parametrize("options", [{}, {"quantization": "ascend"}])
def test_a_modelslim_checkpoint_follows_its_dequantised_model(options, model, tmp_path, monkeypatch):
    mindie.install("3.0", monkeypatch)
    with start(quantise(model, tmp_path / "w8a16"), **options) as llm:
        assert_follows(llm, Oracle(model), [[5, 6, 7]], tolerance=0.05, max_tokens=3)


def test_quantisation_that_mindie_would_get_wrong_is_refused(model, tmp_path, monkeypatch):
    mindie.install("3.0", monkeypatch)
    for folder, options, message in [
        (model, {"quantization": "fp8"}, "only ModelSlim's quantized checkpoints, not 'fp8'"),
        (model, {"quantization": "ascend"}, "has no quant_model_description"),
        (quantise(model, tmp_path / "sparse", model_quant_type="W8A8SC"), {}, "quantization 'w8a8sc'"),
        (quantise(model, tmp_path / "cache", kv_quant_type="C8"), {}, "has kv_quant_type"),
        (quantise(write_for_mindie(tmp_path / "a", "qwen3_moe"), tmp_path / "b"), {}, 'Add "quantize": "w8a16"'),
    ]:
        with pytest.raises(ValueError, match=message):
            start(folder, **options)
    with pytest.raises(ValueError, match="only ModelSlim's quantized checkpoints, not 'awq'"):
        start(edit_config(model, quantization_config={"quant_method": "awq", "bits": 4}))


def test_a_context_that_mindie_would_get_wrong_is_refused(model, tmp_path, monkeypatch):
    mindie.install("3.0", monkeypatch)
    edit_config(model, rope_scaling=LLAMA3 | {"original_max_position_embeddings": 256})
    with pytest.raises(ValueError, match=r"dynamic NTK.*max_model_len to at most 256"):
        start(model)
    start(model, max_model_len=256).close()
    stretched = edit_config(write_for_mindie(tmp_path / "moe", "qwen3_moe"), rope_scaling=YARN)
    with pytest.raises(ValueError, match="MindIE has prepared 1024 positions"):
        start(stretched, max_model_len=2048)


def test_running_out_of_memory_inside_mindie_is_explained(model, monkeypatch):
    mindie.install("3.0", monkeypatch)

    def construct(self, config):
        raise RuntimeError("Device out of memory") from torch.OutOfMemoryError()

    monkeypatch.setattr(BaseGenerator, "__init__", construct)
    with pytest.raises(ValueError, match="do not fit in the free memory"):
        start(model)


def test_the_check_skips_a_model_that_mindie_would_run_wrongly(monkeypatch):
    mindie.install("3.0", monkeypatch)
    (result,) = check("npu", parts=["cache"], models=["awkward"], dtype="float16", block_size=128, **RUNNER).results
    assert result.outcome == "skipped" and "attention_bias" in result.detail


@pytest.mark.parametrize(("options", "feature"), BEYOND_THE_LOGITS)
def test_a_feature_that_would_reach_into_mindies_model_is_refused_by_name(options, feature, model, monkeypatch):
    mindie.install("3.0", monkeypatch)
    with pytest.raises(ValueError, match=f"npu backend does not support {re.escape(feature.value)}"):
        start(model, **options)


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
