import numpy as np
import pytest
import torch
import torch_npu

from crosswind import LLM, SamplingParams
from crosswind.backend import Layout
from crosswind.entrypoints.cli import main
from crosswind.runtime import Sampler, TorchDevice, noise_keys
from crosswind_ascend.attention import MAX_SEQUENCES, split_calls
from crosswind_ascend.executor import AscendExecutor
from crosswind_ascend.sampler import AscendSampler
from tests.ascend.workload import CRAMPED, assert_follows, count_swaps, crowded_prompts
from tests.support.checkpoints import SMOLLM2, write_tiny
from tests.support.oracle import Oracle

ATTENTION = "npu_fused_infer_attention_score"


@pytest.mark.parametrize(
    ("flags", "skipped"),
    [
        ("--models llama --dtype float16", 6),  # five need two devices, and one needs offloading
        ("--models qwen2 qwen3 awkward --parts ops sample", 0),  # these differ only in what the ops get
    ],
)
def test_crosswind_check_passes(flags, skipped, capsys):
    assert main(["check", "--device", "npu", *flags.split()]) == 0, capsys.readouterr().out
    assert f" 0 failed, {skipped} skipped" in (printed := capsys.readouterr().out)
    assert ("and one is visible.\n" in printed) == bool(skipped)


def test_smollm2_follows_transformers_through_chunks_prefix_hits_and_swaps(smollm2_oracle, fused_calls, monkeypatch):
    swapped = count_swaps(monkeypatch)
    with LLM(
        SMOLLM2, device="npu", dtype="float16", max_num_batched_tokens=100, preemption_mode="swap", **CRAMPED
    ) as llm:
        story = llm.get_tokenizer().encode("The old ferry crossed the river twice a day, whatever the weather. " * 20)
        prompts = [story[:128] + story[shift : shift + 125 - shift] for shift in (1, 2, 3)]
        assert_follows(llm, smollm2_oracle, prompts, tolerance=0.05, max_tokens=9)
        assert llm.stats().prefix_hits == 2 * 128
    assert swapped
    assert set(fused_calls) >= {ATTENTION, "npu_scatter_pa_kv_cache", "npu_rms_norm", "npu_mrope", "npu_swiglu"}
    assert fused_calls[ATTENTION] >= fused_calls["npu_scatter_pa_kv_cache"]


def test_a_head_size_that_the_ops_do_not_take_falls_back_and_says_so(tmp_path, warnings, fused_calls):
    folder = write_tiny(tmp_path, "llama", head_dim=272)
    with LLM(folder, device="npu", skip_tokenizer_init=True, **CRAMPED) as llm:
        assert_follows(llm, Oracle(folder), crowded_prompts(count=2), tolerance=0.05)
    assert ["attention" in line and "272" in line for line in warnings] == [True, False]
    assert "RoPE" in warnings[1]
    assert not fused_calls[ATTENTION]


def test_a_cann_that_refuses_a_documented_head_size_falls_back_too(tiny, warnings, monkeypatch):
    def refuse(*args, **kwargs):
        raise RuntimeError("error code is 561002")

    monkeypatch.setattr(torch_npu, ATTENTION, refuse)
    with LLM(tiny(), device="npu", skip_tokenizer_init=True, **CRAMPED) as llm:
        assert_follows(llm, Oracle(tiny()), crowded_prompts(count=2), tolerance=0.05)
    assert "561002" in warnings[0]


@pytest.mark.parametrize("seed", range(20))
def test_calls_cover_the_batch_and_stay_within_the_limits_of_the_op(seed):
    rng = np.random.default_rng(seed)
    count, num_blocks = rng.choice([1, 7, 9000]), rng.choice([4, 10, 100_000])
    starts, q_lens = rng.integers(0, 500, count), rng.integers(1, 4, count)
    layout = Layout.build(starts, q_lens, q_lens, np.zeros((count, 4), np.int32), 128)
    calls = split_calls(layout, 128, num_blocks)
    assert [length for call in calls for length in call.kv_lengths] == layout.input_lengths.tolist()
    assert [call.tokens.start + end for call in calls for end in call.query_ends] == q_lens.cumsum().tolist()
    for call in calls:
        assert call.kv_lengths == layout.input_lengths[call.sequences].tolist()
        assert call.query_ends[-1] == call.tokens.stop - call.tokens.start
        assert len(call.kv_lengths) <= MAX_SEQUENCES
        assert sum(-(-length // 128) for length in call.kv_lengths) <= num_blocks
    if count * 4 <= num_blocks and count <= MAX_SEQUENCES:
        assert len(calls) == 1


@pytest.mark.parametrize("largest_k", [None, 1024], ids=["CANN 9", "CANN 8.5"])
@pytest.mark.parametrize(
    ("top_k", "top_p", "always_fused"),
    [
        ([1, 40, 1024], [1, 1, 1], True),
        ([0, 0, 0], [1e-9, 0.6, 1], True),
        ([5, 50, 500], [0.9, 1, 0.3], True),
        ([0, 50, 500], [0.9, 1, 0.3], False),
        ([5, 50, 1025], [0.9, 1, 0.3], False),
    ],
)
def test_top_k_and_top_p_keep_what_the_reference_keeps_ties_included(
    top_k, top_p, always_fused, largest_k, fused_calls, warnings, monkeypatch
):
    real = torch_npu.npu_top_k_top_p
    monkeypatch.setattr(
        torch_npu, "npu_top_k_top_p", lambda x, p, k: real(x, p, k if k is None else k.clamp(1, largest_k))
    )
    sampler = AscendSampler(TorchDevice("npu").upload)
    fused_calls.clear()
    logits = (torch.randn(3, 2000, generator=torch.Generator().manual_seed(0)) * 4).round()
    settings = np.array(top_k), np.array(top_p, np.float32)
    assert sampler.keep(logits.npu(), *settings).cpu().equal(Sampler(torch.from_numpy).keep(logits, *settings))
    assert fused_calls["npu_top_k_top_p"] == (always_fused or not largest_k)
    assert bool(warnings) == bool(largest_k)


def test_the_noise_has_the_bits_of_the_reference():
    keys = torch.from_numpy(noise_keys(np.arange(6), np.arange(6)).astype(np.int64))
    keys[0], keys[1] = 0, 2**32 - 1
    token_ids = torch.arange(151_936)[None]
    noise = AscendSampler(TorchDevice("npu").upload).noise(keys.npu(), token_ids.npu())
    assert noise.cpu().equal(Sampler(torch.from_numpy).noise(keys, token_ids))


def test_the_cache_fills_the_share_of_memory_that_it_is_given(tiny, monkeypatch):
    monkeypatch.setenv("SIMULATED_MIB", "4096")
    options = {"gpu_memory_utilization": 0.5, "max_num_seqs": 16, "max_num_batched_tokens": 512}
    with LLM(tiny(), device="npu", skip_tokenizer_init=True, **options) as llm:
        llm.generate([[5] * 600] * 16, SamplingParams(top_p=0.9, max_tokens=2), use_tqdm=False)
        assert 1400 << 20 < torch.npu.memory_reserved() <= 2048 << 20
    assert torch.npu.memory_reserved() < 64 << 20


def test_what_does_not_fit_is_refused_with_the_remedy(tiny, monkeypatch):
    monkeypatch.setenv("SIMULATED_MIB", "128")
    with pytest.raises(ValueError, match="Lower kv_cache_memory_bytes"):
        LLM(tiny(), device="npu", skip_tokenizer_init=True, kv_cache_memory_bytes=1 << 30)
    with pytest.raises(ValueError, match="do not fit in the free memory"):
        LLM(SMOLLM2, device="npu", skip_tokenizer_init=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "float32"}, "Set dtype to one of: float16, bfloat16"),
        ({"block_size": 16}, r"one of \[128\]"),
        ({"npu_runner": "atb"}, "'auto', 'native', 'mindie'"),
        ({"npu_sampler": "mindie"}, "Set npu_runner='mindie'"),
    ],
)
def test_an_option_that_the_chip_cannot_serve_is_refused(tiny, options, message):
    with pytest.raises(ValueError, match=message):
        LLM(tiny(), device="npu", **options)


def test_torch_knows_the_collectives_that_the_executor_names():
    assert AscendExecutor.collectives in torch.distributed.Backend.backend_list
