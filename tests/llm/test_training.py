"""Sleep, new weights and processed logprobs, against the model that a trainer would hold."""

import asyncio
import copy
import re
from unittest.mock import Mock

import psutil
import pytest
import torch

from crosswind import AsyncLLM, EngineError, LLMEngine, SamplingParams
from crosswind.backend.registry import installed
from crosswind_cpu import CpuBackend
from tests.support import training
from tests.support.checkpoints import tiny_model, write_tiny
from tests.support.front_end import cpu_llm
from tests.support.published import write_published
from tests.support.reference import ReferenceBackend, write_config
from tests.support.training import GREEDY, PROMPTS, assert_follows, assert_follows_training, train

pytestmark = pytest.mark.slow

OPTIONS = {"skip_tokenizer_init": True, "max_model_len": 128, "max_num_seqs": 8}
QUERY = "model.layers.1.self_attn.q_proj.weight"


@pytest.fixture
def llm(tiny):
    with cpu_llm(tiny(), **OPTIONS) as llm:
        yield llm


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gpt2", {}),
        ("mixtral", {}),
        ("llama", {"model_impl": "transformers"}),
        ("qwen2", {"tensor_parallel_size": 2}),
    ],
)
def test_the_engine_follows_its_trainer(tiny, family, options):
    with cpu_llm(tiny(family), **OPTIONS, **options) as llm:
        assert_follows_training(llm, tiny_model(family).eval())


@pytest.mark.parametrize("name", ["qwen3_next", "gpt_oss", "gemma4:experts", "deepseek_v3", "qwen3_vl_moe"])
def test_todays_models_follow_their_trainer(tmp_path, name):
    model = write_published(tmp_path, name)
    with cpu_llm(tmp_path, **OPTIONS) as llm:
        assert_follows_training(llm, model)


def test_bfloat16_takes_one_part_and_weights_that_need_another_layout(tmp_path):
    model = tiny_model("qwen2", tie_word_embeddings=True, initializer_range=0.03).bfloat16().float()
    with cpu_llm(write_tiny(tmp_path, "qwen2", tie_word_embeddings=True), dtype="bfloat16", **OPTIONS) as llm:
        llm.update_weights(model.state_dict())
        assert_follows(llm, model, 0.02)
        weight = model.get_parameter(QUERY).data
        weight[::2, ::2] *= 2.0**-14  # fixed point would lose these
        weight[1::2] *= -4
        llm.update_weights([(QUERY, weight)])
        assert_follows(llm, model, 0.02)


def test_a_draft_model_sleeps_too(tiny):
    with cpu_llm(tiny(), speculative_model=tiny(), **OPTIONS) as llm:
        assert_follows_training(llm, tiny_model("llama"))
        assert llm.stats().accepted_tokens


def test_a_wrong_tensor_is_named_and_a_list_with_one_changes_nothing(llm):
    model = tiny_model("llama")
    good, query = list(train(copy.deepcopy(model)).named_parameters()), model.get_parameter(QUERY)
    for name, tensor in [
        (QUERY.replace("1", "7"), query),
        (QUERY.replace("weight", "bias"), query[:, 0]),
        (QUERY, query.T),
        (QUERY, query.int()),
        (QUERY, query.to("meta")),
        (QUERY, query.tolist()),
    ]:
        with pytest.raises(ValueError, match=re.escape(name)):
            llm.update_weights([*good, (name, tensor)])
    for call in (lambda: llm.update_weights([query]), lambda: llm.sleep(3), lambda: llm.wake_up("weights")):
        with pytest.raises(ValueError, match="must be"):
            call()
    assert_follows(llm, model)


def test_no_request_runs_until_the_engine_is_awake_and_has_all_its_weights(llm):
    model = tiny_model("llama")
    llm.sleep(level=2)
    with pytest.raises(EngineError, match="wake_up"):
        assert_follows(llm, model)
    with pytest.raises(ValueError, match="wake_up"):
        llm.update_weights(model.named_parameters())
    llm.wake_up(["kv_cache"])
    assert llm.is_sleeping()
    llm.wake_up(["weights"])
    assert not llm.is_sleeping()
    llm.update_weights(pair for pair in model.named_parameters() if pair[0] != QUERY)
    with pytest.raises(EngineError, match=QUERY):
        assert_follows(llm, model)
    llm.update_weights({QUERY: model.get_parameter(QUERY)})
    assert_follows(llm, model)


def test_a_sleep_that_fails_half_way_does_not_leave_dropped_weights_in_use(llm, monkeypatch):
    monkeypatch.setattr("crosswind.runtime.executor.empty_cache", Mock(side_effect=[MemoryError, None]))
    with pytest.raises(EngineError, match="MemoryError"):
        llm.sleep(level=2)
    llm.wake_up()
    with pytest.raises(EngineError, match="has not been sent"):
        llm.generate(PROMPTS, GREEDY, use_tqdm=False)


def test_running_requests_finish_on_the_old_weights(llm):
    model, engine = tiny_model("llama"), LLMEngine(llm)
    engine.add_request("old", PROMPTS[0], SamplingParams(temperature=0, max_tokens=60, ignore_eos=True, logprobs=0))
    engine.update_weights(train(copy.deepcopy(model)).named_parameters())
    (output,) = engine.step()
    assert output.finished
    training.assert_outputs_follow([output], model)


def test_level_2_frees_the_hosts_memory(tmp_path):
    folder = write_config(tmp_path, vocab_size=50_000, hidden_size=256)  # 98 MiB
    with cpu_llm(folder, load_format="dummy", **OPTIONS) as llm:
        before = psutil.Process().memory_info().rss
        llm.sleep(level=2)
        assert before - psutil.Process().memory_info().rss > 80 << 20


def test_quantised_weights_cannot_change_and_so_survive_level_2(tiny):
    with cpu_llm(tiny(), quantization="fp8", **OPTIONS) as llm:
        before = llm.generate(PROMPTS, GREEDY, use_tqdm=False)
        with pytest.raises(ValueError, match="Quantized"):
            llm.update_weights(tiny_model("llama").named_parameters())
        llm.sleep(level=2)
        llm.wake_up()
        assert llm.generate(PROMPTS, GREEDY, use_tqdm=False)[0].outputs == before[0].outputs


def test_async_requests_wait_for_an_update(tiny):
    old, new = tiny_model("llama"), train(tiny_model("llama"))

    async def generate():
        return [output async for output in llm.generate(PROMPTS[0], GREEDY)][-1]

    async def main():
        first, waiting = await generate(), []

        def pairs():
            waiting.append(asyncio.create_task(generate()))
            yield from new.named_parameters()

        await llm.update_weights(pairs())
        second = await waiting[0]
        with pytest.raises(ValueError, match=QUERY):
            await llm.update_weights([*old.named_parameters(), (QUERY, torch.ones(2))])
        await llm.sleep()
        assert await llm.is_sleeping()
        updates = [llm.update_weights(pairs) for pairs in (old.state_dict(), reversed(new.state_dict().items()))]
        await asyncio.gather(llm.wake_up(), *updates, llm.sleep(), llm.wake_up())  # they must not interleave
        return first, second, await generate()

    with AsyncLLM(tiny(), device="cpu", num_gpu_blocks_override=64, **OPTIONS) as llm:
        first, *later = asyncio.run(main())
    training.assert_outputs_follow([first], old)
    training.assert_outputs_follow(later, new)


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_processed_logprobs(tiny, device, monkeypatch):
    monkeypatch.setitem(installed().backends, "reference", ReferenceBackend())
    with cpu_llm(tiny(), device=device, logprobs_mode="processed_logprobs", **OPTIONS) as llm:
        training.assert_processed_logprobs(llm, tiny_model("llama"))


def test_logits_are_not_reported(tiny):
    with pytest.raises(ValueError, match="logprobs_mode must be"):
        cpu_llm(tiny(), logprobs_mode="processed_logits")


def test_a_backend_of_an_earlier_version_refuses(tiny, monkeypatch):
    monkeypatch.setattr(CpuBackend, "contract_version", 3)
    for name, value in {"enable_sleep_mode": True, "logprobs_mode": "processed_logprobs"}.items():
        with pytest.raises(ValueError, match=f"cpu backend does not support.*{name}"):
            cpu_llm(tiny(), **OPTIONS, **{name: value})
    with cpu_llm(tiny(), **OPTIONS) as llm:
        for call in (llm.sleep, lambda: llm.update_weights(tiny_model("llama").named_parameters())):
            with pytest.raises(ValueError, match="cpu backend does not support"):
                call()
        assert_follows(llm, tiny_model("llama"))
