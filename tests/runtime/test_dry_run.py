"""What start-up decides on an executor that loads nothing, against what it decides on a real one."""

from contextlib import closing
from dataclasses import replace

import pytest

from crosswind.backend import WeightFormat
from crosswind.engine.startup.factory import load_and_allocate
from crosswind.runtime.dry_run import DryRunExecutor
from tests.support import quantised
from tests.support.architectures import write_architecture
from tests.support.embedding import write_encoder
from tests.support.heads import write_mtp
from tests.support.published import write_published
from tests.support.reference import decide
from tests.support.vision import write_vision

pytestmark = pytest.mark.slow


def dry_run(folder, **options):
    launch = decide(str(folder), **options)
    return replace(launch, executor=DryRunExecutor(launch.setup, launch.executor))


def assert_same_as_real(folder, **options):
    options = {"kv_cache_memory_bytes": 400_000, "max_num_batched_tokens": 64, "max_num_seqs": 4} | options
    real, dry = decide(str(folder), **options), dry_run(folder, **options)
    with closing(real.executor):
        info, cache = load_and_allocate(real)
        dry_info, dry_cache = load_and_allocate(dry)
        for size in ("weight_bytes", "bytes_per_block", "bytes_per_state"):
            assert getattr(dry.executor, size) == getattr(real.executor, size), size
        assert (dry_cache, dry_info.max_model_len, dry_info.vision) == (cache, info.max_model_len, info.vision)
        assert dry.executor.tower_bytes == (real.executor.runner.media.tower.weight_bytes if info.vision else 0)
    return info, cache


@pytest.mark.parametrize("name", ["gpt_oss", "gemma4", "qwen3_next", "deepseek_v3", "glm_moe_dsa"])
def test_each_kind_of_cache(name, tmp_path):
    write_published(tmp_path, name)
    assert_same_as_real(tmp_path, dtype="bfloat16")


def test_a_context_that_the_cache_limits(tiny):
    info, cache = assert_same_as_real(tiny("qwen3"), kv_cache_dtype="fp8", kv_cache_memory_bytes=50_000)
    assert info.max_model_len == cache.num_blocks * cache.block_size


@pytest.mark.parametrize("name", ["awq", "gptq-8", "fp8-block", "compressed-int4-experts", "compressed-nvfp4"])
def test_quantised_checkpoints(name):
    assert_same_as_real(quantised.FOLDER / name)


def test_quantising_while_loading(tiny):
    assert_same_as_real(tiny("llama"), quantization="fp8")


def test_a_vision_tower(tmp_path):
    write_vision(tmp_path, "qwen3_5")
    assert assert_same_as_real(tmp_path)[0].vision


def test_a_draft_head(tmp_path):
    write_mtp(tmp_path, "deepseek_v3")
    assert_same_as_real(tmp_path, speculative_model="[mtp]")


@pytest.mark.parametrize(("write", "model_type"), [(write_architecture, "olmo2"), (write_encoder, "bert")])
def test_models_that_are_not_the_decoder(write, model_type, tmp_path):
    write(tmp_path, model_type)
    assert_same_as_real(tmp_path, max_model_len=64)


def test_a_format_that_cannot_make_random_weights_counts_as_dense(tiny):
    class Unknown(WeightFormat):
        def read(self, stored):
            raise NotImplementedError

    launch = dry_run(tiny("llama"))
    packed = DryRunExecutor(replace(launch.setup, weight_format=Unknown({})), launch.executor)
    for executor in (launch.executor, packed):
        executor.load()
    assert packed.weight_bytes == launch.executor.weight_bytes
