"""Interrupts, failures and the end of an `LLM`."""

import contextlib
import gc
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import safetensors.torch

from crosswind import DeviceError, EngineError, RequestOutput
from crosswind.engine.engine import Engine
from crosswind.text.reply import Reply
from crosswind.text.tokenizer import Tokenizer
from tests.support.checkpoints import write_tiny
from tests.support.front_end import cpu_llm, greedy

SHORT, LONG = greedy(max_tokens=2), greedy(max_tokens=2000, ignore_eos=True)


def engine_threads():
    return [thread for thread in threading.enumerate() if thread.name == "crosswind-engine"]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def assert_idle(llm):
    stats = llm.stats()
    assert (stats.running, stats.waiting, stats.used_blocks) == (0, 0, 0)
    assert stats.steps < LONG.max_tokens


def raising(error):
    def fail(*_):
        raise error

    return fail


@pytest.fixture(autouse=True)
def no_engine_outlives_a_test():
    before = engine_threads()
    yield
    assert engine_threads() == before


@pytest.mark.parametrize("use_tqdm", [True, False])
def test_ctrl_c_aborts_that_call_and_no_other(talking, use_tqdm):
    def interrupt():
        wait_until(lambda: llm.stats().running == 3)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with cpu_llm(talking) as llm, ThreadPoolExecutor(1) as pool:
        bystander = llm.stream("the", LONG)
        next(bystander)
        pool.submit(interrupt)
        with pytest.raises(KeyboardInterrupt):
            llm.generate(["the", "dog"], LONG, use_tqdm)
        assert llm.stats().running == 1
        bystander.close()
        assert_idle(llm)
        assert len(llm.generate(["the"], SHORT)) == 1


def test_ctrl_c_during_construction_leaves_nothing(talking, monkeypatch):
    monkeypatch.setattr(Tokenizer, "load", raising(KeyboardInterrupt()))
    before = engine_threads()
    with pytest.raises(KeyboardInterrupt):
        cpu_llm(talking)
    assert engine_threads() == before


def test_a_failure_to_start_reaches_the_caller(talking):
    with pytest.raises(ValueError, match="the KV cache holds"):
        cpu_llm(talking, num_gpu_blocks_override=1, max_model_len=1000)


def test_the_engine_is_told_which_requests_are_streamed(talking, monkeypatch):
    add, streamed = Engine.add, []
    monkeypatch.setattr(Engine, "add", lambda engine, new: streamed.append(new.streamed) or add(engine, new))
    with cpu_llm(talking) as llm:
        llm.generate("the", SHORT)
        list(llm.generate_iter(["the"], SHORT))
        list(llm.stream("the", SHORT))
    assert streamed == [False, False, True]


def test_a_dropped_stream_is_aborted(talking):
    with cpu_llm(talking) as llm:
        llm.stream("never started", LONG)
        for _ in llm.stream("the", LONG):
            break
        assert_idle(llm)


def test_closing_fails_a_running_call_but_keeps_what_it_had_finished(talking):
    llm = cpu_llm(talking)
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(llm.generate, ["the", "dog"], [SHORT, LONG], False)
        wait_until(lambda: llm.stats().steps > 3)
        llm.close()
        with pytest.raises(EngineError, match="Prompt 1 failed: This LLM is closed") as failure:
            call.result()
    assert [type(outcome) for outcome in failure.value.outputs] == [RequestOutput, EngineError]
    llm.close()
    for use in (lambda: llm.generate("the"), lambda: llm.stream("the"), llm.reset_prefix_cache):
        with pytest.raises(EngineError, match="closed"):
            use()


def test_a_request_whose_logits_are_not_numbers_costs_only_itself(tmp_path):
    write_tiny(tmp_path, "llama", tie_word_embeddings=False, num_key_value_heads=3)
    weights = safetensors.torch.load((tmp_path / "model.safetensors").read_bytes())
    weights["model.embed_tokens.weight"][7] = float("nan")
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    with cpu_llm(tmp_path, skip_tokenizer_init=True) as llm:
        with pytest.raises(EngineError, match=r"Prompt 1 failed: .*not numbers") as failure:
            llm.generate([[5], [7], [6]], SHORT)
        by_row = llm.generate([[5], [7], [6]], SHORT, return_exceptions=True)
        block = list(range(10, 26))
        (sick,) = llm.generate([[*block, 7, 5]], SHORT, return_exceptions=True)
        (later,) = llm.generate([[*block, 6, 5]], SHORT, return_exceptions=True)
    assert (type(sick), type(later)) == (EngineError, RequestOutput)
    for outcomes in (failure.value.outputs, by_row):
        assert [type(outcome) for outcome in outcomes] == [RequestOutput, EngineError, RequestOutput]


def test_a_lost_device_fails_the_call_and_every_later_one(talking, monkeypatch):
    with cpu_llm(talking) as llm:
        monkeypatch.setattr(Engine, "step", raising(DeviceError("It fell off the bus.")))
        with pytest.raises(EngineError, match="fell off the bus"):
            llm.generate("the", SHORT)
        with pytest.raises(DeviceError, match="fell off the bus"):
            llm.generate("the", SHORT)


def test_a_bug_on_the_engines_thread_is_an_error_and_not_a_hang(talking, monkeypatch):
    monkeypatch.setattr(Reply, "take", raising(KeyError("oops")))
    with cpu_llm(talking) as llm, pytest.raises(EngineError, match="KeyError"):
        llm.generate("the", SHORT)


def test_an_llm_that_is_collected_on_its_own_thread_closes(talking, monkeypatch):
    before, step = engine_threads(), Engine.step
    owner = [cpu_llm(talking)]
    (thread,) = set(engine_threads()) - set(before)
    owner.append(owner[0].stream("the", LONG))
    next(owner[1])
    monkeypatch.setattr(Engine, "step", lambda engine: owner.clear() or step(engine))
    thread.join(60)
    assert not thread.is_alive()


def test_del_closes_at_once_even_after_errors_were_caught_or_kept(talking):
    llm = cpu_llm(talking)
    gone = weakref.ref(llm)
    gc.collect()
    gc.disable()
    try:
        for method, bad in [
            ("generate", None),
            ("generate", [[-1]]),
            ("generate", [None]),
            ("chat", []),
            ("stream", 5),
        ]:
            with contextlib.suppress(ValueError):
                getattr(llm, method)(bad)
        kept = llm.chat([[], [{"role": "user", "content": "Hi"}]], SHORT, return_exceptions=True)
        del llm
        assert gone() is None and len(kept) == 2
    finally:
        gc.enable()


def test_an_error_that_a_library_keeps_from_loading_does_not_keep_the_llm(talking, monkeypatch):
    load, kept = Tokenizer.load, []

    def load_and_keep(config):
        try:
            raise ImportError("an optional package")
        except ImportError as error:
            kept.append(error)
        return load(config)

    monkeypatch.setattr(Tokenizer, "load", load_and_keep)
    gone = weakref.ref(cpu_llm(talking))
    assert kept and gone() is None


def test_an_llm_dropped_within_a_cycle_is_closed_before_the_next_one_loads(talking):
    cycle = [cpu_llm(talking)]
    cycle.append(cycle)
    threads = len(engine_threads())
    del cycle
    with cpu_llm(talking):
        assert len(engine_threads()) == threads


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_is_told_to_make_its_own(talking):
    with cpu_llm(talking) as llm:
        if not (child := os.fork()):
            try:
                llm.generate("the", SHORT)
            except EngineError as error:
                llm.close()
                os._exit(0 if "fork" in str(error) else 1)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        assert len(llm.generate("the", SHORT)) == 1


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["close", "del"])
def test_model_after_model_gives_everything_back(tmp_path, ending):
    write_tiny(tmp_path, "llama", vocab_size=50_000)  # 77 MB of weights
    process, kept, levels = psutil.Process(), [], []
    for _ in range(5):
        llm = cpu_llm(tmp_path, skip_tokenizer_init=True, load_format="dummy")
        kept.append(llm.generate([[5, 6]], SHORT))
        if ending == "close":
            llm.close()
            kept.append(llm)
        else:
            gone = weakref.ref(llm)
            del llm
            assert gone() is None
        gc.collect()
        levels.append((process.memory_info().rss, threading.active_count(), process.num_fds(), process.children()))
    assert levels[-1][1:] == levels[0][1:]
    assert levels[-1][0] - levels[0][0] < 50e6


@pytest.mark.slow
def test_a_bare_script_imports_only_what_it_needs_and_exits_in_the_middle_of_a_request(talking):
    script = f"""
import sys
from crosswind import LLM, SamplingParams
assert "torch" not in sys.modules
llm = LLM({talking!r}, device="cpu", skip_tokenizer_init=True)
print(len(llm.generate([5, 6], SamplingParams(max_tokens=3, ignore_eos=True))[0].outputs[0].token_ids))
assert "transformers" not in sys.modules

import threading
def work():
    llm.generate([[5]] * 8, SamplingParams(max_tokens=2000, ignore_eos=True), False, return_exceptions=True)
threading.Thread(target=work, daemon=True).start()
while not llm.stats().running:
    pass
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stdout) == (0, "3\n"), result.stderr
    assert "Traceback" not in result.stderr
