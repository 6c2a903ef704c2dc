import warnings

import pytest
import torch

pytest.importorskip("triton")

from crosswind_cuda import gpu, tiles


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _interpreter(monkeypatch):
    """Without a GPU, the kernels' logic runs in Triton's interpreter, with Hopper's tiles on a card of 4 processors."""
    if torch.cuda.is_available():
        for choose in vars(tiles).values():  # some tests pretend to have another GPU
            getattr(choose, "cache_clear", lambda: None)()
        return
    from triton.runtime import interpreter

    warnings.simplefilter("ignore", RuntimeWarning)  # numpy's, about lanes whose results are dropped
    monkeypatch.setattr(gpu, "current", lambda: gpu.GpuInfo(hopper=True, has_pdl=False, num_sms=4))
    patch_tensor = interpreter._patch_lang_tensor

    def patch_for_numpy_2_4(tensor, scope):  # which no longer takes an array of one element for an int
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_for_numpy_2_4)
