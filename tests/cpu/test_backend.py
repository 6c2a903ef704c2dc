import json
import random
import subprocess
import sys
import threading
from contextlib import closing

import psutil
import pytest

from crosswind import LLM, SamplingParams
from crosswind.backend import Admission, Step
from crosswind.config import EngineConfig
from crosswind.conformance import check
from crosswind.engine.startup import prepare
from crosswind_cpu.thread_pool import ThreadPool
from tests.support.checkpoints import MIXED_WINDOWS, SMOLLM2, write_tiny
from tests.support.oracle import Oracle

GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)


def start(model, **options):
    return LLM(model, device="cpu", skip_tokenizer_init=True, **options)


def random_prompts(*lengths):
    rng = random.Random(0)
    return [[rng.randrange(3, 1000) for _ in range(length)] for length in lengths]


def assert_matches(oracle, outputs):
    for output in outputs:
        prompt, answer = output.prompt_token_ids, output.outputs[0]
        oracle.assert_greedy(prompt, answer.token_ids)
        expected = oracle.logprobs([*prompt, *answer.token_ids])[
            range(len(prompt) - 1, len(prompt) + 5), answer.token_ids
        ]
        assert answer.cumulative_logprob == pytest.approx(expected.sum().item(), abs=2e-3)


@pytest.mark.slow
def test_it_passes_the_conformance_suite():
    check("cpu").assert_passed()


@pytest.mark.slow
def test_a_real_model_matches_transformers_in_float32(smollm2_oracle):
    with start(SMOLLM2, dtype="float32") as llm:
        assert_matches(smollm2_oracle, llm.generate(random_prompts(3, 70, 280), GREEDY))


@pytest.mark.parametrize(("threads", "block_size"), [(1, 16), (3, 8), (7, 32)])
def test_an_uneven_model_matches_transformers_however_its_contexts_are_split(tmp_path, threads, block_size):
    shape = {"hidden_size": 70, "intermediate_size": 45, "head_dim": 22, "vocab_size": 1001}
    folder = write_tiny(tmp_path, "qwen3", num_attention_heads=14, num_key_value_heads=2, **shape)
    oracle = Oracle(folder)
    with start(folder, dtype="float32", cpu_threads=threads, block_size=block_size) as llm:
        for prompt in random_prompts(1, 30, 254, 900):
            assert_matches(oracle, llm.generate([prompt], GREEDY))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "shape"),
    [
        ("gpt2", {"hidden_size": 84, "n_inner": 45}),
        ("mistral", {"sliding_window": 270, "num_key_value_heads": 1}),
        ("mistral", {"sliding_window": 3}),
        ("qwen3_moe", {"hidden_size": 76, "moe_intermediate_size": 20}),
        ("qwen2", MIXED_WINDOWS),
        ("gemma2", {"hidden_size": 78, "intermediate_size": 45, "head_dim": 22, "sliding_window": 270}),
        ("gemma3_text", {"head_dim": 256}),
    ],
)
def test_the_other_kinds_of_layer_match_transformers_in_uneven_shapes(tmp_path, family, shape):
    folder = write_tiny(tmp_path, family, **shape)
    oracle = Oracle(folder)
    with start(folder, dtype="float32", cpu_threads=3) as llm:
        assert_matches(oracle, llm.generate(random_prompts(1, 30, 600), GREEDY))
        assert_matches(oracle, llm.generate(random_prompts(555), GREEDY))


@pytest.fixture
def calls(monkeypatch):
    """The name of each `flush` and `launch` of any pool."""
    calls = []

    def counted(name, method):
        return lambda *arguments: (calls.append(name), method(*arguments))

    for name in ("flush", "launch"):
        monkeypatch.setattr(ThreadPool, name, counted(name, getattr(ThreadPool, name)))
    return calls


@pytest.mark.parametrize("enforce_eager", [False, True])
def test_a_decode_step_leaves_python_once_and_launches_nothing_for_its_layers(tiny, calls, enforce_eager):
    with start(tiny(), enforce_eager=enforce_eager) as llm:
        llm.generate(random_prompts(5), GREEDY)
    *_, last_step, _ = " ".join(calls).split("flush")
    assert last_step.count("launch") == (24 if enforce_eager else 3)  # the final norm, the head and the draw


@pytest.mark.parametrize(("family", "launches"), [("gemma2", 4), ("gemma3_text", 3)])  # Gemma 2 caps its logits
def test_layers_of_several_kinds_are_replayed_as_one_step(tiny, calls, family, launches):
    with start(tiny(family)) as llm:
        llm.generate(random_prompts(5), GREEDY)
    *_, last_step, _ = " ".join(calls).split("flush")
    assert last_step.split() == ["launch"] * launches


def test_a_run_of_drafts_is_replayed_too_and_draws_what_single_steps_draw(tiny, calls):
    (prompt,) = random_prompts(40)
    with closing(prepare(EngineConfig.from_options(model=tiny(), device="cpu")).executor) as executor:
        executor.load()
        executor.allocate(3, 0)
        admission = Admission(0, prompt, 10, GREEDY, seed=0)
        executor.submit(Step([0], [0], [20], [0], admitted=[admission], new_blocks=[(0, 0, [2, 0, 1])])).result()

        def draws(start, count):
            step = Step([0], [start], [count], [count], new_tokens=[(0, start, prompt[start : start + count])])
            return executor.submit(step).result().logprobs

        draws(20, 5)
        calls.clear()
        together = draws(25, 5)
        assert calls == ["launch"] * 3 + ["flush"]
        assert together == pytest.approx([draws(start, 1)[0] for start in range(25, 30)], abs=1e-5)


@pytest.mark.slow
def test_weights_are_held_once_in_16_bits_and_go_back_to_the_system(tiny):
    start(tiny(), dtype="bfloat16").close()
    process, weights = psutil.Process(), 269e6
    before = process.memory_info().rss
    with start(SMOLLM2) as llm:
        llm.generate(random_prompts(20), GREEDY)
        assert weights * 0.9 < process.memory_info().rss - before < weights + 50e6  # the tied head is 57 MB
    assert process.memory_info().rss - before < 20e6


@pytest.mark.slow
def test_without_numba_the_reference_ops_run_with_a_warning(tiny):
    script = f"""
import sys
sys.modules["numba"] = None
from crosswind import LLM, SamplingParams
llm = LLM({tiny()!r}, device="cpu", skip_tokenizer_init=True)
print(*llm.generate([[5, 6, 7]], SamplingParams(temperature=0, max_tokens=4))[0].outputs[0].token_ids)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "numba does not load" in done.stderr
    Oracle(tiny()).assert_greedy([5, 6, 7], [int(word) for word in done.stdout.split()])


def test_finding_the_backend_imports_neither_torch_nor_numba():
    script = (
        "import sys, crosswind_cpu; crosswind_cpu.CpuBackend().probe(); print({'torch', 'numba'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_no_threads_is_refused(tiny):
    with pytest.raises(ValueError, match="cpu_threads must be at least 1"):
        start(tiny(), cpu_threads=0)


def test_a_load_that_fails_half_way_leaves_no_thread(tmp_path):
    folder = write_tiny(tmp_path, "llama")
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"intermediate_size": 64}))
    before = set(threading.enumerate())
    with pytest.raises(ValueError, match="gate_proj"):
        start(folder, cpu_threads=3)
    assert not [thread for thread in set(threading.enumerate()) - before if "cpu" in thread.name]
