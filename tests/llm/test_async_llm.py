import asyncio
import subprocess
import sys

import psutil
import pytest

from crosswind import AsyncEngineArgs, AsyncLLM, AsyncLLMEngine, EngineError, InputError, RequestOutputKind
from tests.support.front_end import cpu_llm, greedy
from tests.support.paced import environment
from tests.support.server import PATIENCE, is_gone, paced_model

pytestmark = pytest.mark.slow

OPTIONS = {"device": "cpu", "dtype": "float32", "num_gpu_blocks_override": 128, "skip_tokenizer_init": True}
PROMPTS = [[5, 6, 7], [8] * 40]
LONG = greedy(max_tokens=1000, ignore_eos=True)


@pytest.fixture(scope="module")
def engine(tiny):
    with AsyncLLMEngine.from_engine_args(AsyncEngineArgs(model=tiny(), **OPTIONS)) as engine:
        yield engine


async def collect(outputs):
    return [output async for output in outputs]


@pytest.mark.parametrize("kind", RequestOutputKind)
def test_it_gives_what_llm_gives_on_one_event_loop_after_another(engine, tiny, kind):
    params = greedy(max_tokens=12, ignore_eos=True, logit_bias={9: 0.5}, output_kind=kind)

    async def run():
        return await asyncio.gather(*(collect(engine.generate(prompt, params)) for prompt in PROMPTS))

    with cpu_llm(tiny(), skip_tokenizer_init=True) as llm:
        expected = llm.generate(PROMPTS, params, use_tqdm=False)
    for outputs, whole in zip(asyncio.run(run()), expected, strict=True):
        counted = outputs if kind is RequestOutputKind.DELTA else outputs[-1:]
        assert [token for output in counted for token in output.outputs[0].token_ids] == whole.outputs[0].token_ids
        assert [output.finished for output in outputs] == [False] * (len(outputs) - 1) + [True]


def test_abort_ends_a_request_at_any_stage_and_frees_its_id(engine):
    async def run():
        running = engine.generate([5], LONG, "name")
        await anext(running)
        with pytest.raises(InputError, match="still running"):
            await anext(engine.generate([5], LONG, "name"))
        await engine.abort("name")
        assert (await collect(running))[-1].outputs[0].finish_reason == "abort"

        being_read = asyncio.create_task(collect(engine.generate([5], LONG, "name")))
        await asyncio.sleep(0)
        await engine.abort(["name", "unknown"])
        assert (await being_read)[-1].outputs[0].finish_reason == "abort"

    asyncio.run(run())


def test_leaving_the_loop_aborts(engine):
    async def run():
        steps = engine.stats().steps
        async for _ in engine.generate([5], LONG):
            break
        while engine.stats().running:
            await asyncio.sleep(0.01)
        assert engine.stats().used_blocks == 0 and engine.stats().steps - steps < LONG.max_tokens

    asyncio.run(run())


def test_errors_are_those_of_llm(engine, tiny):
    with pytest.raises(InputError, match="token ids run from"):
        asyncio.run(collect(engine.generate([10**6])))
    with pytest.raises(InputError, match="must be a string"):
        asyncio.run(collect(engine.generate([5], LONG, 17)))
    with pytest.raises(ValueError, match="Did you mean 'max_model_len'"):
        AsyncLLM(tiny(), max_model_length=5, **OPTIONS)


@pytest.mark.parametrize("ending", ["shutdown", "del"])
def test_the_process_ends_with_its_owner(tmp_path, monkeypatch, ending):
    environment(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("crosswind.llm.engine_client.installed", lambda: None)  # or this process would keep the plugin
    others = psutil.Process().children()

    async def run():
        engine = AsyncLLM(paced_model(tmp_path)[0], device="paced", load_format="dummy", skip_tokenizer_init=True)
        (process,) = set(psutil.Process().children()) - set(others)
        outputs = engine.generate([200], LONG)
        await anext(outputs)
        if ending == "shutdown":
            engine.shutdown()
            with pytest.raises(EngineError, match="shut down"):
                await collect(outputs)
            with pytest.raises(EngineError):
                await engine.check_health()
        else:
            await outputs.aclose()
            del engine, outputs
        assert is_gone(process)

    asyncio.run(run())


def test_a_script_needs_no_main_guard(tmp_path):
    script = tmp_path / "script.py"
    options = "device='paced', load_format='dummy', skip_tokenizer_init=True"
    script.write_text(
        f"import crosswind\nprint('once')\nllm = crosswind.AsyncLLM({paced_model(tmp_path)[0]!r}, {options})"
    )
    assert subprocess.check_output([sys.executable, script], env=environment(tmp_path), timeout=PATIENCE) == b"once\n"
