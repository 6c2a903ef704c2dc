"""Rotary position embedding: its frequencies under each kind of scaling, and the table that backends turn by."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crosswind.backend import Rope
from crosswind.models.settings import count, number, section


def rope_table(rope: Rope, num_positions: int) -> NDArray[np.float32]:
    """[positions, head size]: the cosines, then the sines. Angles round to float32, as they did in training."""
    angles = np.outer(np.arange(num_positions, dtype=np.float32), np.array(rope.frequencies, np.float32))
    return np.concatenate([np.cos(angles), np.sin(angles)], axis=1) * np.float32(rope.magnitude)


def read_rope(config: Mapping[str, Any], head_size: int) -> tuple[Rope, int]:
    """The rotation that `config.json` describes, in the old spelling or the new, and how many positions it reaches."""
    new, old = (section(config, key) for key in ("rope_parameters", "rope_scaling"))
    # Model cards tell users to add `rope_scaling` by hand, also to a file whose theta is in `rope_parameters`.
    scaling, settings = old or new, {**config, **new, **old}
    if head_size % 2 or number(settings, "partial_rotary_factor", 1) != 1:
        raise ValueError(
            "This family turns the whole of each head: it takes no partial_rotary_factor, or odd head_dim."
        )
    theta = number(settings, "rope_theta", 10_000)
    frequencies = theta ** (-np.arange(0, head_size, 2) / head_size)
    max_positions = count(config, "max_position_embeddings", 2048)
    kind = scaling.get("rope_type") or scaling.get("type") or "default"
    if kind in ("default", "dynamic"):  # dynamic scaling changes nothing until past `max_positions`
        return Rope(tuple(frequencies.tolist())), max_positions
    if kind not in ("linear", "llama3", "yarn"):
        raise ValueError(f"config.json has RoPE scaling {kind!r}. Crosswind knows dynamic, linear, llama3 and yarn.")

    # Each kind slows the low frequencies by `factor`, and they differ in how much of the high ones they keep.
    factor = number(settings, "factor")
    trained = count(settings, "original_max_position_embeddings", max_positions)
    kept, magnitude = np.zeros_like(frequencies), 1.0
    if kind == "llama3":
        low, high = number(settings, "low_freq_factor"), number(settings, "high_freq_factor")
        kept = np.clip((trained * frequencies / math.tau - low) / max(high - low, 1e-9), 0, 1)
    else:
        max_positions = max(max_positions, int(trained * factor))
    if kind == "yarn":
        kept, magnitude = _yarn_kept(settings, theta, trained, head_size), _yarn_magnitude(settings, factor)
    return Rope(tuple((frequencies * (kept + (1 - kept) / factor)).tolist()), magnitude), max_positions


def _yarn_kept(settings: Mapping[str, Any], theta: float, trained: int, head_size: int) -> NDArray[np.float64]:
    def pair_that_turns(times: float) -> float:
        return head_size / 2 * math.log(trained / (times * math.tau), theta)

    first, last = pair_that_turns(number(settings, "beta_fast", 32)), pair_that_turns(number(settings, "beta_slow", 1))
    if settings.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_size - 1)
    return 1 - np.clip((np.arange(head_size // 2) - first) / max(last - first, 1e-3), 0, 1)


def _yarn_magnitude(settings: Mapping[str, Any], factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    default = 1 + growth
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        default = (1 + growth * number(settings, "mscale")) / (1 + growth * number(settings, "mscale_all_dim"))
    return number(settings, "attention_factor", default)
