"""Sleep, new weights and processed logprobs on the GPU's kernels and graphs."""

import gc

import pytest
import torch

from crosswind import LLM
from crosswind.backend.registry import installed
from crosswind.runtime import TorchExecutor
from crosswind.runtime.sleep_memory import tensors_of
from crosswind_cuda import executor
from crosswind_cuda.ops import CudaOps
from tests.support.checkpoints import tiny_model
from tests.support.cuda_engine import SMALL
from tests.support.published import write_published
from tests.support.reference import decide
from tests.support.training import assert_follows, assert_follows_training, assert_processed_logprobs, train

OPTIONS = SMALL | {"device": "cuda", "dtype": "float32", "max_num_batched_tokens": 32, "max_num_seqs": 8}
OPTIONS |= {"max_model_len": 200, "num_gpu_blocks_override": 26}


@pytest.mark.gpu
@pytest.mark.parametrize("model_impl", ["native", "transformers"])
def test_the_engine_follows_its_trainer_and_an_update_keeps_the_graphs(tiny, monkeypatch, model_impl):
    model = tiny_model("qwen2")
    with LLM(tiny("qwen2"), model_impl=model_impl, **OPTIONS) as llm:
        assert_follows_training(llm, model, device="cuda")
        monkeypatch.setattr(executor, "capture", None)
        llm.update_weights(train(model).named_parameters())
        assert_follows(llm, model)


@pytest.mark.gpu
def test_processed_logprobs(tiny):
    with LLM(tiny("qwen2"), logprobs_mode="processed_logprobs", **OPTIONS) as llm:
        assert_processed_logprobs(llm, tiny_model("qwen2"))


@pytest.mark.gpu
def test_experts_and_recurrent_state_follow_their_trainer_and_sleep_frees_the_gpu(tmp_path):
    model = write_published(tmp_path, "qwen3_next")
    gc.collect()
    before = torch.cuda.memory_allocated()
    with LLM(tmp_path, **OPTIONS) as llm:
        assert_follows_training(llm, model, device="cuda")
        llm.sleep()
        assert torch.cuda.memory_allocated() - before < 1 << 20


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt_oss", "deepseek_v3"])
def test_an_update_gives_the_layout_that_loading_would(tmp_path, name):
    """It launches no kernel, and so needs no GPU."""

    class Runner(TorchExecutor.runner_class):
        ops_class = CudaOps

    def load(**options):
        loaded = TorchExecutor(decide(tmp_path, installed().backends["cpu"], dtype="float32", **options).setup, "cpu")
        loaded.runner_class = Runner
        loaded.load()
        return loaded

    model = write_published(tmp_path, name)
    updated, expected = load(load_format="dummy"), load()
    for key, tensor in model.state_dict().items():
        updated.update_weight(key, tensor)
    tensors = [
        list(tensors_of([each.runner.decoder.outer, each.runner.decoder.layers])) for each in (updated, expected)
    ]
    assert len(tensors[0]) > 30
    torch.testing.assert_close(*tensors, atol=0, rtol=0)
