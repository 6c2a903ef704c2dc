"""Whole generations on the CUDA backend, against transformers."""

import gc

import pytest
import torch
import triton

from crosswind import LLM, EngineError, SamplingParams
from crosswind_cuda import gpu, ops, sampler
from tests.support.checkpoints import FAMILIES, write_tiny
from tests.support.cuda_engine import SMALL, assert_follows, greedy, interpret, prompts
from tests.support.oracle import Oracle


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-3), ("float16", 5e-2)])
@pytest.mark.parametrize("family", FAMILIES)
def test_generation_follows_transformers(tiny, family, dtype, tolerance):
    if dtype == "float16" and family in ("mixtral", "qwen3_moe"):
        pytest.skip("rounding hands some tokens to another expert")
    oracle = Oracle(tiny(family))
    blocks = 16 if family == "mistral" else 24  # all its layers have a window, so its requests hold fewer blocks
    for eager, mode in ((False, "swap"), (True, "recompute")):
        options = {"enforce_eager": eager, "preemption_mode": mode, "num_gpu_blocks_override": blocks}
        with LLM(tiny(family), device="cuda", dtype=dtype, **SMALL, **options) as llm:
            plain = llm.generate([*prompts(12, 120), prompts(2, 9)[1][:32]], greedy(60), use_tqdm=False)
            scored = llm.generate(prompts(4, 150, 1), greedy(20, logprobs=2, prompt_logprobs=1), use_tqdm=False)
            alone = llm.generate(prompts(1, 50, 2), greedy(30), use_tqdm=False)
            assert llm.stats().preemptions and llm.stats().prefix_hits
        assert_follows(oracle, plain + scored + alone, tolerance)


@pytest.mark.gpu
def test_a_seed_gives_the_cpu_s_tokens_whatever_the_options(tiny):
    options = [{}, {"top_p": 0.7}, {"top_k": 9, "min_p": 0.05}, {"repetition_penalty": 1.4, "frequency_penalty": 0.5}]
    params = [SamplingParams(seed=seed, max_tokens=12 + 9 * (3 - seed), **more) for seed, more in enumerate(options)]
    results = []
    for device in ("cuda", "cpu"):
        with LLM(tiny("llama"), device=device, dtype="float32", num_gpu_blocks_override=64, **SMALL) as llm:
            results.append([out.outputs[0].token_ids for out in llm.generate(prompts(4, 60), params, use_tqdm=False)])
    assert results[0] == results[1]


@pytest.mark.gpu
def test_a_card_without_triton_runs_the_reference_ops(tiny, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (7, 5))
    with LLM(tiny("qwen3"), device="cuda", preemption_mode="swap", num_gpu_blocks_override=16, **SMALL) as llm:
        assert llm.info.dtype == "float16"
        outputs = llm.generate(prompts(6, 100), greedy(40, logprobs=0), use_tqdm=False)
    assert_follows(Oracle(tiny("qwen3")), outputs, 5e-2)


def fail_to_compile(*arguments):
    raise triton.OutOfResources(200_000, 100_000, "shared memory")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("fault", "warning"),
    [
        (None, None),
        ((ops, "add_norm", fail_to_compile), "kernel failed"),
        ((ops, "add_norm", lambda x, *rest: 2 * x.flip(0)), "logits differ"),
        ((sampler, "adjust", lambda logits, *rest: logits), "tokens differ"),
    ],
    ids=["sound", "no compile", "wrong", "wrong sampler"],
)
def test_an_untested_gpu_checks_the_kernels_and_falls_back(tiny, monkeypatch, caplog, fault, warning):
    monkeypatch.setattr(gpu, "current", lambda now=gpu.current()._replace(hopper=False): now)  # noqa: B008
    if fault:
        monkeypatch.setattr(*fault)
    with LLM(tiny("gemma2"), device="cuda", dtype="float16", num_gpu_blocks_override=40, **SMALL) as llm:
        outputs = llm.generate(prompts(6, 100), greedy(20, logprobs=0), use_tqdm=False)
    assert_follows(Oracle(tiny("gemma2")), outputs, 5e-2)
    assert warning in caplog.text if fault else "reference ops" not in caplog.text


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    shape = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16, "num_key_value_heads": 8}
    shape |= {"head_dim": 128, "num_hidden_layers": 4, "max_position_embeddings": 8192, "initializer_range": 0.03}
    return write_tiny(tmp_path_factory.mktemp("wide"), "qwen3", **shape)


def run_every_size(llm):
    """Batches that shrink from 300 to 1, a long prompt, a shared prefix, and every way to sample."""
    many = [SamplingParams(seed=index, top_p=0.9, max_tokens=1 + index // 2, ignore_eos=True) for index in range(300)]
    outputs = llm.generate(prompts(300, 40), many, use_tqdm=False)
    outputs += llm.generate([[7] * 5000 + prompt for prompt in prompts(40, 30)], greedy(8), use_tqdm=False)
    outputs += llm.generate(prompts(3, 900), greedy(3, prompt_logprobs=2, presence_penalty=1), use_tqdm=False)
    outputs += llm.generate(prompts(1, 20), greedy(300), use_tqdm=False)
    return [(output.outputs[0].token_ids, output.outputs[0].cumulative_logprob) for output in outputs]


@pytest.mark.gpu
@pytest.mark.parametrize("eager", [False, True])
def test_pdl_gives_the_bits_of_serial_launches_and_nothing_compiles_in_service(wide_model, eager, monkeypatch):
    results, compiled = [], []
    for pdl in (gpu.current().has_pdl, False):
        monkeypatch.setattr(gpu, "current", lambda now=gpu.current()._replace(has_pdl=pdl): now)  # noqa: B008
        options = {"dtype": "bfloat16", "kv_cache_memory_bytes": 1 << 30, "enforce_eager": eager}
        with LLM(wide_model, device="cuda", skip_tokenizer_init=True, **options) as llm, monkeypatch.context() as patch:
            patch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"]))
            results.append(run_every_size(llm))
    assert results[0] == results[1]
    assert compiled == []


@pytest.mark.gpu
def test_closing_gives_the_memory_back(wide_model):
    blocks = []
    for _ in range(2):
        llm = LLM(wide_model, device="cuda", dtype="bfloat16", skip_tokenizer_init=True, gpu_memory_utilization=0.3)
        llm.generate(prompts(8, 100), greedy(4, logprobs=20), use_tqdm=False)
        blocks.append(llm.info.num_blocks)
        assert torch.cuda.memory_reserved() > 0.25 * torch.cuda.mem_get_info()[1]
        llm.close()
        gc.collect()
        assert torch.cuda.memory_reserved() < 100 << 20
    assert blocks[0] == blocks[1]


@pytest.mark.gpu
def test_a_step_that_runs_out_of_memory_fails_with_the_remedy_and_the_engine_goes_on(wide_model):
    with LLM(
        wide_model, device="cuda", dtype="bfloat16", skip_tokenizer_init=True, kv_cache_memory_bytes=1 << 30
    ) as llm:
        (before,) = llm.generate([[7] * 8000], greedy(4), use_tqdm=False)
        llm.reset_prefix_cache()
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(torch.cuda.memory_reserved() / torch.cuda.mem_get_info()[1])
        try:
            with pytest.raises(EngineError, match=r"(?s)OutOfMemoryError.*gpu_memory_utilization"):
                llm.generate([[7] * 8000], greedy(4), use_tqdm=False)
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        (after,) = llm.generate([[7] * 8000], greedy(4), use_tqdm=False)
    assert after.outputs[0].token_ids == before.outputs[0].token_ids


@pytest.mark.gpu
@pytest.mark.parametrize("eager", [False, True])
def test_launching_a_step_never_waits_for_the_device(tiny, eager):
    options = {"enforce_eager": eager, "preemption_mode": "swap", "num_gpu_blocks_override": 24}
    costly = SamplingParams(
        top_k=9, repetition_penalty=1.2, min_tokens=30, max_tokens=30, logprobs=2, prompt_logprobs=1
    )
    with LLM(tiny("llama"), device="cuda", **SMALL, **options) as llm:
        torch.cuda.set_sync_debug_mode("error")  # a step that waits now fails, and `generate` raises
        try:
            llm.generate(prompts(12, 120), [costly] * 2 + [greedy(60)] * 10, use_tqdm=False)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert llm.stats().preemptions


@pytest.mark.gpu
@pytest.mark.parametrize("model", ["qwen3-0.6b", "llama3-8b"])
def test_the_largest_steps_stay_within_the_share_of_memory(model, request):
    """It needs the whole of an 80 GB card."""
    free, total = torch.cuda.mem_get_info()
    if free < 75 << 30:
        pytest.skip("needs 75 GiB of free device memory")
    folder, share = request.config.rootpath / "benchmarks" / "models" / model, 0.95
    costly = {"top_p": 0.9, "repetition_penalty": 1.1, "logprobs": 20, "max_tokens": 3, "ignore_eos": True}
    torch.cuda.reset_peak_memory_stats()
    with LLM(folder, device="cuda", load_format="dummy", skip_tokenizer_init=True, gpu_memory_utilization=share) as llm:
        llm.generate([*prompts(1100, 4), [7] * 8000, [8] * 8000], SamplingParams(**costly), use_tqdm=False)
        llm.generate([[9] * 7000, [10] * 3000], [greedy(1), SamplingParams(prompt_logprobs=20)], use_tqdm=False)
    assert 0.9 * share * total < torch.cuda.max_memory_reserved() <= share * total


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the tests above do more")
@pytest.mark.parametrize("model_impl", ["auto", "transformers"])
def test_the_step_that_graphs_record_follows_transformers_in_the_interpreter(tmp_path, monkeypatch, model_impl):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "head_dim": 16}
    sizes |= {"attn_logit_softcapping": None, "sliding_window": 5} if model_impl == "transformers" else {}
    folder = write_tiny(tmp_path, "gemma2", **sizes)
    interpret(monkeypatch)
    options = SMALL | {"max_num_batched_tokens": 30, "model_impl": model_impl}
    with LLM(folder, device="cuda", async_scheduling=True, **options) as llm:
        params = [greedy(7), greedy(3, logprobs=1), greedy(1, prompt_logprobs=0)]  # the last steps are plain
        params += [greedy(5, logit_bias=dict.fromkeys(range(1000), 7), allowed_token_ids=list(range(1000)))]
        outputs = llm.generate(prompts(4, 8), params, use_tqdm=False)
    assert_follows(Oracle(folder), outputs, 5e-2)
