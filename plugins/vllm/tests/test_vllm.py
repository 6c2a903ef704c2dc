"""Scripts written for vLLM, with no library between them and this package."""

import asyncio
import dataclasses
import gc
import importlib
import subprocess
import sys
import threading
from importlib import metadata
from pathlib import Path

import psutil
import pytest
import vllm
from vllm.modules import NAMES

import crosswind
from crosswind.config import EngineConfig

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OPTIONS = {"device": "cpu", "max_model_len": 128}


def engines_running():
    return sum(thread.name == "crosswind-engine" for thread in threading.enumerate())


def test_every_path_imports_and_no_class_has_a_second_copy():
    assert metadata.version("vllm") == vllm.__version__
    for path in filter(None, NAMES):
        module = importlib.import_module(f"vllm.{path}")
        for name in set(module.__all__) & set(crosswind.__all__):
            found, own = getattr(module, name), getattr(crosswind, name)
            assert found is getattr(vllm, name) and (found is own or issubclass(found, own))
    assert "temperature" in vllm.SamplingParams.__annotations__
    assert dataclasses.replace(vllm.SamplingParams(), top_k=3).top_k == 3


@pytest.mark.parametrize(
    "code", ["import vllm.attention.ops", "from vllm import ModelRegistry", "from vllm.utils import X"]
)
def test_a_name_that_is_missing_says_whose_package_this_is(code):
    with pytest.raises(ImportError, match="Crosswind's, and has no vllm"):
        exec(code)
    assert not hasattr(vllm, "ModelRegistry")


@pytest.mark.parametrize(
    "command",
    [[Path(sys.executable).parent / "vllm", "serve"], [sys.executable, "-m", "vllm.entrypoints.openai.api_server"]],
)
def test_the_commands_are_crosswinds(command):
    done = subprocess.run([*command, "--help"], capture_output=True, text=True, check=True)
    assert "crosswind serve" in done.stdout and "is Crosswind" in done.stderr


def test_the_command_reports_the_packages_version():
    done = subprocess.run([Path(sys.executable).parent / "vllm", "--version"], capture_output=True, text=True)
    assert done.stdout.strip() == vllm.__version__ and f"is Crosswind {crosswind.__version__}" in done.stderr


@pytest.mark.parametrize(
    "clean_up",
    ["del llm.llm_engine.model_executor", "del llm.llm_engine.model_executor.driver_worker", "llm.llm_engine; del llm"],
)
def test_a_script_runs_and_its_clean_up_frees_the_engine(clean_up):
    from vllm.model_executor.parallel_utils.parallel_state import destroy_model_parallel
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = vllm.EngineArgs.add_cli_args(FlexibleArgumentParser(description="A script."))
    parser.set_defaults(model=MODEL)
    args = parser.parse_args(
        ["--device", "cpu", "--max_model_len", "64", "--override-generation-config.temperature", "0"]
    )
    script = {"llm": vllm.LLM(**vars(args))}
    assert "Paris" in script["llm"].generate("The capital of France is")[0].outputs[0].text
    assert (script["llm"].llm_engine.model_config.max_model_len, engines_running()) == (64, 1)
    destroy_model_parallel()
    gc.disable()
    try:
        exec(clean_up, script)
        assert engines_running() == 0
    finally:
        gc.enable()


@pytest.mark.parametrize("clean_up", ["del llm.llm_engine", "llm.llm_engine.engine_core.shutdown()"])
def test_other_clean_ups_close_the_engine_too(clean_up):
    llm = vllm.LLM(
        MODEL, load_format="dummy", skip_tokenizer_init=True, hf_overrides={"num_hidden_layers": 1}, **OPTIONS
    )
    exec(clean_up, {"llm": llm})
    assert engines_running() == 0


def test_engine_args_pass_for_a_dataclass():
    arguments = dataclasses.replace(vllm.EngineArgs("m", cpu_threads=1), seed=3)
    config = EngineConfig.from_options(**dataclasses.asdict(arguments))
    assert config == EngineConfig("m", seed=3, backend_options={"cpu_threads": 1})
    assert "dtype" in {field.name for field in dataclasses.fields(vllm.AsyncEngineArgs)}


def test_the_clean_up_ends_the_workers():
    from vllm.distributed.parallel_state import destroy_model_parallel

    llm = vllm.LLM(MODEL, tensor_parallel_size=3, load_format="dummy", skip_tokenizer_init=True, **OPTIONS)
    workers = psutil.Process().children()
    destroy_model_parallel()
    del llm.llm_engine.model_executor
    assert len(workers) == 3 and not any(worker.is_running() for worker in workers)


def test_a_trainer_gets_the_tokens_that_each_was_drawn_from():
    with vllm.LLM(MODEL, return_sampling_mask=True, logprobs_mode="processed_logprobs", **OPTIONS) as llm:
        (output,) = llm.generate("Hi", vllm.SamplingParams(top_k=3, max_tokens=4, logprobs=0))
        with pytest.raises(ValueError, match="top_k"):
            llm.generate("Hi", vllm.SamplingParams(top_p=0.5))
    (choice,) = output.outputs
    for token, candidates, logprobs in zip(
        choice.token_ids, choice.sampling_mask.token_ids, choice.logprobs, strict=True
    ):
        assert token in candidates and len(candidates) == 3 and list(logprobs) == [token]


def test_only_an_engine_that_has_ended_raises_the_error_on_which_ray_restarts_it():
    from vllm.v1.engine.exceptions import EngineDeadError

    async def generate(prompt):
        return [output async for output in engine.generate(prompt, vllm.SamplingParams(max_tokens=2), "1")]

    arguments = vllm.AsyncEngineArgs(MODEL, max_num_seqs=3, **OPTIONS)
    assert arguments.create_engine_config().scheduler_config.max_num_seqs == 3
    with vllm.AsyncLLMEngine.from_engine_args(arguments) as engine:
        assert asyncio.run(generate("Hi"))[-1].finished and engine.is_running
        with pytest.raises(crosswind.InputError):
            asyncio.run(generate([10**6]))
    with pytest.raises(EngineDeadError):
        asyncio.run(generate("Hi"))
