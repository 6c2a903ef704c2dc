"""ModelSlim's checkpoints take the kernels for packed integers, with biases that the model's spec does not have."""

import pytest
import torch
from safetensors.torch import load_file

from crosswind.backend import Batch
from crosswind.runtime import Decoder, TorchDevice, load_modules
from crosswind_cuda.attention import CudaAttention
from crosswind_cuda.ops import CudaOps
from tests.support.cuda import DEVICE, make_layout
from tests.support.quantised import MODELSLIM, PROMPT
from tests.support.reference import decide


@pytest.mark.slow
@pytest.mark.parametrize("name", ["w8a8-smoothed", "mixed", "w4a8-experts"])
def test_the_kernels_give_the_logprobs_of_the_dequantised_model(name):
    setup, device = decide(MODELSLIM / name, dtype="float16", block_size=64).setup, TorchDevice(DEVICE)
    decoder = Decoder(CudaOps(setup, device.torch, CudaAttention(setup, device)), load_modules(setup, DEVICE))
    layout, num_blocks = make_layout([(0, 3)], setup.block_size)
    shape = (2, num_blocks, setup.spec.num_kv_heads, setup.block_size, setup.spec.head_size)
    cache = [tuple(torch.zeros(shape, dtype=torch.float16, device=DEVICE))]
    batch = Batch.build(torch.tensor(PROMPT[:3], device=DEVICE), layout, cache, device.upload)
    batch.plan = decoder.ops.attention.plan(layout)
    found = decoder.logits(decoder.hidden_states(batch))[-1].float().log_softmax(-1).cpu()
    expected = load_file(MODELSLIM / name / "expected.safetensors")["logprobs"][2]
    torch.testing.assert_close(found, expected, atol=0.03, rtol=0)
