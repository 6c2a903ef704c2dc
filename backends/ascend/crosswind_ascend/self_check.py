"""Tries a fused op against its reference at start-up. CANN's releases differ in their ops and those ops' limits."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from crosswind.backend import logger

Computation = Callable[..., Tensor | tuple[Tensor, ...]]


@torch.inference_mode()  # as a step runs, because torch-npu may otherwise take another path
def passes_self_check(
    name: str,
    fused: Computation,
    reference: Computation,
    inputs: Sequence[Tensor],
    device: torch.device,
    tolerance: float = 0.02,
) -> bool:
    """Whether `fused` may be used. If not, this logs why, and the caller runs on plain PyTorch.

    `fused` gets the inputs on the device. `reference` gets them on the host, with floats widened to float32.
    The tolerance is a share of the largest value in each of the reference's results.
    """
    expected = reference(*(each.to(torch.float32 if each.is_floating_point() else None, copy=True) for each in inputs))
    try:
        results = [result.cpu() for result in _as_tuple(fused(*(each.to(device) for each in inputs)))]
    except torch.OutOfMemoryError:
        raise
    except (AttributeError, RuntimeError) as error:  # torch-npu lacks the op, or CANN lacks or refuses it
        problem = str(error).strip()
    else:
        pairs = zip(results, _as_tuple(expected), strict=True)
        if all(_is_close(result, wanted, tolerance) for result, wanted in pairs):
            return True
        problem = "its results differ from the reference"
    logger.warning("The NPU's %s failed a test call (%s). Using plain PyTorch, which is slower.", name, problem)
    return False


def random(*shape: int, dtype: torch.dtype = torch.float32, seed: int = 0) -> Tensor:
    """Normal values on the host, the same at every start."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape))).to(dtype)


def _as_tuple(results: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return (results,) if isinstance(results, Tensor) else results


def _is_close(result: Tensor, expected: Tensor, tolerance: float) -> bool:
    if result.shape != expected.shape:
        return False
    return bool((result.float() - expected.float()).abs().max() <= tolerance * expected.abs().max())
