"""Takes the tokens that a grammar forbids out of the draw."""

import math

import numpy as np
from torch import Tensor

from crosswind.backend import Masks
from crosswind.sampler.penalties import ToDevice


def masked(logits: Tensor, masks: Masks | None, to_device: ToDevice) -> Tensor:
    """A copy in which forbidden tokens have -inf, or without masks the logits themselves."""
    if masks is None:
        return logits
    # The host unpacks the bits, since not every device has bitwise ops.
    forbidden = np.unpackbits(~masks.bits.view(np.uint8), axis=1, count=logits.shape[1], bitorder="little")
    indices = to_device(masks.indices)
    return logits.index_copy(0, indices, logits[indices].masked_fill(to_device(forbidden.view(np.bool_)), -math.inf))
