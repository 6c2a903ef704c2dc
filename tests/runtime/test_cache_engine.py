import pytest
import torch

from crosswind.backend import GatedDeltaSpec, Step
from crosswind.runtime import TorchCacheEngine, TorchDevice, cache_engine
from crosswind.runtime.layer_pools import state_pools
from tests.support.cuda import make_setup as setup_of_layers


@pytest.mark.parametrize("max_bytes", [1, cache_engine.MAX_BYTES_AT_ONCE])
def test_blocks_are_swapped_out_then_swapped_in_then_copied(make_setup, monkeypatch, max_bytes):
    monkeypatch.setattr(cache_engine, "MAX_BYTES_AT_ONCE", max_bytes)
    cache = TorchCacheEngine(make_setup(dtype="bfloat16"), TorchDevice("cpu"))
    cache.allocate(5, 3)
    tensors = [tensor for pair in cache.kv_cache for tensor in pair]
    before = [tensor.normal_().clone() for tensor in tensors]
    assert sum(tensor.nbytes for tensor in tensors) == 5 * cache.bytes_per_block

    cache.move_blocks(Step(swap_out=[(0, 2), (1, 0)], swap_in=[(2, 1), (0, 0)], copies=[(1, 4), (2, 3)]))
    for tensor, old in zip(tensors, before, strict=True):
        assert torch.equal(tensor, old[[1, 0, 2, 2, 0]])


def test_an_fp8_cache_takes_half_the_memory_and_swaps_its_bits(make_setup):
    wide = TorchCacheEngine(make_setup(dtype="bfloat16"), TorchDevice("cpu"))
    cache = TorchCacheEngine(make_setup(dtype="bfloat16", kv_cache_dtype="fp8"), TorchDevice("cpu"))
    cache.allocate(2, 1)
    assert cache.blocks.nbytes == 2 * cache.bytes_per_block == wide.bytes_per_block

    before = cache.blocks.random_().clone()
    cache.move_blocks(Step(swap_out=[(0, 0)], swap_in=[(0, 1)]))
    assert torch.equal(cache.blocks, before[:, :, [0, 0]])


def test_recurrent_state_is_float32_in_a_bfloat16_model():
    (pool,) = state_pools(setup_of_layers("bfloat16", mixers=[GatedDeltaSpec(1, 2, 16, 16, 4)]), TorchDevice("cpu"))
    assert [part.dtype for part in pool.kv_cache[0]] == [torch.float32] * 2
