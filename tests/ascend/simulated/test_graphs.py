"""Engines that decode in graphs, judged by transformers and peft. Each test also counts the simulator's replays."""

import gc

import pytest
import torch
import torch_npu

from crosswind import LLM, SamplingParams
from crosswind_ascend.graphs import decode
from tests.ascend.simulator import device, graphs, trace
from tests.ascend.workload import assert_follows
from tests.support.adapters import save, with_adapter
from tests.support.checkpoints import MIXED_WINDOWS, SMOLLM2, write_tiny
from tests.support.oracle import Oracle
from tests.support.published import write_published
from tests.support.reference import random_prompts

PROMPTS = random_prompts(126, 3, 20, vocab_size=1000)
"""They leave one padding row, and the first enters a new block while it decodes."""
DELTA = "qwen3_5_moe", {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
LATENT = "glm4_moe_lite", {"num_hidden_layers": 2, "kv_lora_rank": 512, "qk_rope_head_dim": 64}


@pytest.fixture
def counts():
    graphs.counts.clear()
    return graphs.counts


def start(model, **options):
    defaults = {"dtype": "float16", "skip_tokenizer_init": True, "max_model_len": 256, "num_gpu_blocks_override": 8}
    return LLM(model, device="npu", **defaults | options)


def greedy(max_tokens, **settings):
    return SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, logprobs=0, **settings)


def generate(llm, prompts, params, **options):
    """Each request's tokens, and their logprobs."""
    choices = [output.outputs[0] for output in llm.generate(prompts, params, use_tqdm=False, **options)]
    return [
        (
            list(choice.token_ids),
            [each[token].logprob for token, each in zip(choice.token_ids, choice.logprobs, strict=True)],
        )
        for choice in choices
    ]


def test_smollm2_follows_transformers_in_graphs(smollm2_oracle, counts, warnings):
    with start(SMOLLM2, skip_tokenizer_init=False) as llm:
        encode = llm.get_tokenizer().encode
        story = encode("The old ferry crossed the river twice a day, whatever the weather. " * 10)
        prompts = [story[:125], encode("The capital of France is"), encode("def add(a, b):")]
        assert_follows(llm, smollm2_oracle, prompts, tolerance=0.05, max_tokens=8)
    # The prompts give one token, and the step that is then captured gives another.
    assert counts == {"captures": 1, "replays": 6}
    assert not warnings


def test_graphs_of_several_sizes_take_turns_and_padding_harms_no_request(tiny, counts):
    """Rows that requests leave become padding, and a later request reads the first one's block from the cache."""
    prompts, oracle = random_prompts(140, 1, 9, 4, 30, 2, vocab_size=1000), Oracle(tiny())
    with start(tiny(), num_gpu_blocks_override=10) as llm:
        for _ in range(2):
            results = generate(llm, prompts, [greedy(length) for length in (9, 7, 6, 5, 4, 3)])
            for prompt, result in zip(prompts, results, strict=True):
                oracle.assert_greedy(prompt, *result, tolerance=0.05)
        assert llm.stats().prefix_hits == 128
    assert counts == {"captures": 4, "replays": 2 * 8 - 4}


def test_a_replayed_step_launches_little_but_its_updates_and_never_waits(tiny, monkeypatch):
    traces, real = [], decode.DecodeGraphs.hidden_states

    def hidden_states(self, batch):
        with trace.recording() as recorded:
            traces.append(recorded)
            return real(self, batch)

    with start(tiny()) as llm:
        generate(llm, PROMPTS, greedy(2))
        monkeypatch.setattr(decode.DecodeGraphs, "hidden_states", hidden_states)
        generate(llm, PROMPTS, greedy(2))
    assert not traces[-1].waits
    assert ["Attention" in name for name in traces[-1].launches] == [False, True, True]  # the tokens, and two layers


@pytest.mark.parametrize(("name", "sizes"), [("windows", MIXED_WINDOWS), ("gemma4:small", {}), DELTA, LATENT])
def test_windows_experts_and_latent_and_recurrent_layers_run_in_graphs(name, sizes, tmp_path, counts):
    folder = write_tiny(tmp_path, "qwen2", **sizes) if name == "windows" else write_published(tmp_path, name, **sizes)
    oracle = Oracle(folder)
    with start(tmp_path, model_impl="native") as llm:
        # The first window leaves its first block behind.
        assert_follows(llm, oracle, PROMPTS, tolerance=0.1, max_tokens=14 if name == "windows" else 5)
    assert counts["replays"] >= 3


def test_a_delta_net_decodes_on_the_fused_op_in_a_graph_with_more_rows_than_states(tmp_path, counts, fused_calls):
    oracle = Oracle(write_published(tmp_path, "qwen3_5", **DELTA[1]))
    prompts = random_prompts(9, 3, 20, 1, 5, vocab_size=1000)
    with start(tmp_path, model_impl="native", dtype="bfloat16", max_num_seqs=5, enable_prefix_caching=False) as llm:
        fused_calls.clear()
        assert_follows(llm, oracle, prompts, tolerance=0.2, max_tokens=5)
    assert counts == {"captures": 1, "replays": 3}
    assert fused_calls["npu_recurrent_gated_delta_rule"] == 2 * 5  # eight rows and six slots make two calls a step


def test_a_graph_that_was_captured_within_the_window_slides_it_later(tmp_path, counts):
    oracle = Oracle(write_tiny(tmp_path, "qwen2", **MIXED_WINDOWS))
    with start(tmp_path) as llm:
        for prompt in ([5, 6, 7], PROMPTS[0][:100]):
            assert_follows(llm, oracle, [prompt], tolerance=0.05, max_tokens=4)
    assert counts == {"captures": 1, "replays": 5}


@pytest.mark.parametrize(
    ("quantization", "model"), [("awq", None), ("squeezellm", None), ("fp8", None), ("awq", DELTA), ("ascend", LATENT)]
)
def test_quantised_weights_give_what_they_give_under_enforce_eager(quantization, model, tiny, tmp_path, counts):
    if model:
        write_published(tmp_path, model[0], **model[1])
    folder, results = tmp_path if model else tiny(), {}
    for eager in (True, False):
        device._host_generator.cache_clear()  # so that both draw the same weights
        with start(folder, load_format="dummy", quantization=quantization, enforce_eager=eager) as llm:
            results[eager] = generate(llm, PROMPTS[1:], greedy(4))
        assert counts == ({} if eager else {"captures": 1, "replays": 2})
    assert results[False] == results[True]


def test_adapters_follow_peft_in_graphs_also_after_the_slots_have_grown(tiny, tmp_path, counts):
    base = Oracle(tiny())
    with start(tiny(), enable_lora=True) as llm:
        for lora_rank in (4, 24):
            adapted = with_adapter(base, seed=lora_rank, r=lora_rank)
            request = save(adapted, tmp_path / str(lora_rank))
            results = generate(llm, PROMPTS, [greedy(4), greedy(4), greedy(7)], lora_request=[request, request, None])
            for oracle, prompt, result in zip([adapted, adapted, base], PROMPTS, results, strict=True):
                oracle.assert_greedy(prompt, *result, tolerance=0.05)
    assert counts["captures"] == 4 and counts["replays"] >= 6


def test_a_draft_model_proposes_in_graphs(tiny, counts):
    with start(tiny(), speculative_model=tiny()) as llm:
        assert_follows(llm, Oracle(tiny()), PROMPTS[1:], tolerance=0.05, max_tokens=8)
        assert llm.stats().accepted_tokens
    assert counts["replays"]


def test_a_context_past_max_seq_len_to_capture_runs_eagerly(tiny, counts):
    with start(tiny(), max_seq_len_to_capture=6) as llm:
        assert_follows(llm, Oracle(tiny()), [[5, 6, 7]], tolerance=0.05, max_tokens=7)
    assert counts == {"captures": 1, "replays": 2}


def test_a_step_that_names_more_blocks_than_the_cache_has_runs_eagerly(tiny, counts):
    prefix = random_prompts(128, vocab_size=1000)[0]
    with start(tiny(), num_gpu_blocks_override=5) as llm:
        assert_follows(llm, Oracle(tiny()), [[*prefix, token] for token in range(4)], tolerance=0.05, max_tokens=3)
        assert not llm.stats().preemptions
    assert not counts


@pytest.mark.parametrize(
    ("family", "options", "environment", "reason"),
    [
        ("gemma2", {}, {}, "attention in plain PyTorch"),
        ("llama", {"kv_cache_dtype": "fp8"}, {}, "attention in plain PyTorch"),
        ("llama", {"model_impl": "transformers"}, {}, "transformers' modules"),
        ("llama", {}, {"ASCEND_LAUNCH_BLOCKING": "1"}, "ASCEND_LAUNCH_BLOCKING"),
        ("llama", {}, {"TASK_QUEUE_ENABLE": "2"}, "TASK_QUEUE_ENABLE=2"),
    ],
)
def test_what_cannot_be_captured_runs_eagerly_and_says_why(
    family, options, environment, reason, tiny, counts, monkeypatch
):
    lines = []
    torch.ones(1, device="npu").sum()  # torch-npu reads these variables once, and must keep the simulator's values
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(decode.logger, "info", lambda message, *values: lines.append(message % values))
    with start(tiny(family), **options) as llm:
        generate(llm, PROMPTS[1:], greedy(3))
    assert not counts and any("without graphs" in line and reason in line for line in lines)


def test_a_capture_that_fails_costs_no_request(tiny, counts, warnings, monkeypatch):
    def no_more_streams(*args, **kwargs):
        raise RuntimeError("error code is 207008")

    with start(tiny()) as llm:
        generate(llm, PROMPTS[1:], greedy(2))
        monkeypatch.setattr(torch_npu.npu.graphs, "graph_task_group_end", no_more_streams)
        assert_follows(llm, Oracle(tiny()), PROMPTS, tolerance=0.05, max_tokens=4)
        assert not counts["replays"]
        assert_follows(llm, Oracle(tiny()), PROMPTS[1:], tolerance=0.05, max_tokens=4)
    assert counts["replays"] == 3
    assert ["207008" in line for line in warnings] == [True]


def test_an_update_that_fails_does_not_leave_the_device_hanging(tiny, warnings, monkeypatch):
    def refuse(*args):
        raise RuntimeError("error code is 561002")

    monkeypatch.setattr(torch_npu.npu.graphs, "graph_task_update_begin", refuse)
    with start(tiny()) as llm:
        with pytest.raises(RuntimeError, match="561002"):
            generate(llm, PROMPTS, greedy(4))
        assert_follows(llm, Oracle(tiny()), PROMPTS, tolerance=0.05, max_tokens=4)
    assert "A replay failed" in warnings[0]


def test_the_cache_leaves_room_for_graphs_and_they_stay_within_it(tiny, counts, warnings, monkeypatch):
    gc.collect()  # or what earlier tests have left would count as the memory of other programs
    monkeypatch.setenv("SIMULATED_MIB", "1024")
    monkeypatch.setattr(decode, "MEMORY_SHARE", 1 / 512)  # 2 MiB, which the first graph takes
    options = {"gpu_memory_utilization": 0.6, "max_num_batched_tokens": 64, "num_gpu_blocks_override": None}
    with start(tiny(), enforce_eager=True, **options) as llm:
        eager_blocks = llm.info.num_blocks
    before = torch.npu.memory_reserved()
    with start(tiny(), **options) as llm:
        assert eager_blocks - llm.info.num_blocks == 16 + 1  # a block takes 128 KiB, and one is for padding
        generate(llm, PROMPTS[1:], [greedy(4), greedy(8)])
    assert counts == {"captures": 1, "replays": 2}
    assert ["used up their 2 MiB" in line for line in warnings] == [True]
    assert torch.npu.memory_reserved() == before
