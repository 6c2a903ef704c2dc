"""The randomness of sampling, as a pure function of (seed, position, token).

No generator keeps state, so a seed gives the same draw in any batch, after a preemption and on every backend.
A faster sampler must reproduce `token_noise`; `noise_keys` runs on the host for every backend.
"""

import numpy as np
import torch
from numpy.typing import NDArray

from crosswind.backend.batch import Ints

TOKEN_MULTIPLIERS = (0x21F0AAAD, 0x735A2D97)
"""Odd, well mixing, and below 2**31, so that a product with a 32-bit word fits in a signed 64-bit one."""
LARGEST_UNIFORM = 1 - 2**-24
"""The last float32 below 1. A uniform that rounds to 1 would give infinite noise."""

_GOLDEN, _SPLITMIX = np.uint64(0x9E3779B97F4A7C15), (np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB))


def noise_keys(seeds: Ints, positions: Ints) -> NDArray[np.uint32]:
    """[rows, 2]: 64 bits for each row, by SplitMix64's finaliser."""
    # The product spreads the seeds first, or seed s + 1 would replay seed s one position ahead.
    bits = seeds.astype(np.uint64) * _SPLITMIX[1] + (positions.astype(np.uint64) + np.uint64(1)) * _GOLDEN
    for shift, multiplier in zip((30, 27), _SPLITMIX, strict=True):
        bits = (bits ^ bits >> np.uint64(shift)) * multiplier
    return (bits ^ bits >> np.uint64(31)).view(np.uint32).reshape(-1, 2)


def token_noise(keys: torch.Tensor, token_ids: torch.Tensor) -> torch.Tensor:
    """Gumbel noise for `token_ids` [rows, n] under `keys` [rows, 2], both int64. The best logit + noise is a draw."""
    bits = token_ids
    for key, multiplier in zip(keys.split(1, dim=1), TOKEN_MULTIPLIERS, strict=True):
        bits = bits ^ key
        bits = (bits ^ bits >> 16) * multiplier & 0xFFFFFFFF
    bits = (bits ^ bits >> 15) * TOKEN_MULTIPLIERS[0] & 0xFFFFFFFF
    uniform = (((bits >> 1).float() + 0.5) * 2**-31).clamp(max=LARGEST_UNIFORM)
    # The winners are the smallest uniforms, where float32 is finest, so even very rare tokens are drawn fairly.
    return -torch.log(-torch.log1p(-uniform))
