"""Rotary position embedding: its frequencies under each kind of scaling, and the table that backends turn by."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crosswind.backend import Rope
from crosswind.models.settings import MOST, count, flag, number, section


def rope_table(rope: Rope, num_positions: int) -> NDArray[np.float32]:
    """[positions, head size]: the cosines, then the sines. Angles round to float32, as they did in training."""
    frequencies = np.array(rope.frequencies, np.float32)
    angles = np.outer(np.arange(num_positions, dtype=np.float32), frequencies)
    magnitudes = np.where(frequencies, rope.magnitude, 1).astype(np.float32)
    return np.concatenate([np.cos(angles) * magnitudes, np.sin(angles) * magnitudes], axis=1)


def read_rope(config: Mapping[str, Any], head_size: int) -> tuple[Rope, int]:
    """The rotation that `config.json` describes, in the old spelling or the new, and how many positions it reaches."""
    settings = _settings(config)
    if head_size % 2 or number(settings, "partial_rotary_factor", 1) != 1:
        raise ValueError(
            "This family turns the whole of each head: it takes no partial_rotary_factor, or odd head_dim."
        )
    return _scaled(settings, head_size)


def read_adjacent_rope(config: Mapping[str, Any], head_size: int) -> tuple[Rope, int]:
    """The same for a model that pairs dimensions 2j and 2j + 1, and may turn only the first part of each head."""
    settings = _settings(config)
    turned = int(head_size * number(settings, "partial_rotary_factor", 1))
    if head_size % 2 or turned % 2 or not 0 < turned <= head_size:
        raise ValueError("In config.json, head_dim must be even, and so must its part by partial_rotary_factor.")
    rope, max_positions = _scaled(settings, turned)
    still = (0.0,) * ((head_size - turned) // 2)
    evens_then_odds = (*range(0, head_size, 2), *range(1, head_size, 2))
    return Rope(rope.frequencies + still, rope.magnitude, evens_then_odds), max_positions


def _settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Both spellings as one flat table, with the kind of scaling as `rope_type`."""
    new, old = (section(config, key) for key in ("rope_parameters", "rope_scaling"))
    # Model cards tell users to add `rope_scaling` by hand, also to a file whose theta is in `rope_parameters`.
    scaling = old or new
    if any(isinstance(value, Mapping) for value in scaling.values()):
        raise ValueError("config.json gives rope_parameters by the kind of layer, and this family has only one kind.")
    kind = scaling.get("rope_type") or scaling.get("type")
    if not kind and scaling.get("factor") not in (None, 1):
        raise ValueError("config.json gives a factor for RoPE scaling, but no rope_type.")
    return {**config, **new, **old, "rope_type": kind or "default"}


def _scaled(settings: Mapping[str, Any], turned: int) -> tuple[Rope, int]:
    """`turned` is how many of a head's dimensions turn."""
    kind, theta = settings["rope_type"], number(settings, "rope_theta", 10_000, least=1)
    frequencies = theta ** (-np.arange(0, turned, 2) / turned)
    max_positions = count(settings, "max_position_embeddings", 2048)
    if kind in ("default", "dynamic"):  # dynamic scaling changes nothing until past `max_positions`
        return Rope(tuple(frequencies.tolist())), max_positions
    if kind not in ("linear", "llama3", "yarn"):
        raise ValueError(f"config.json has RoPE scaling {kind!r:.80}, not dynamic, linear, llama3 or yarn.")

    # Each kind slows the low frequencies by `factor`, and they differ in how much of the high ones they keep.
    factor = number(settings, "factor", least=1e-3)
    trained = count(settings, "original_max_position_embeddings", max_positions)
    kept, magnitude = np.zeros_like(frequencies), 1.0
    if kind == "llama3":
        low, high = number(settings, "low_freq_factor"), number(settings, "high_freq_factor")
        kept = np.clip((trained * frequencies / math.tau - low) / max(high - low, 1e-9), 0, 1)
    else:
        max_positions = max(max_positions, min(int(trained * factor), MOST))
    if kind == "yarn":
        kept, magnitude = _yarn_kept(settings, theta, trained, turned), _yarn_magnitude(settings, factor)
    return Rope(tuple((frequencies * (kept + (1 - kept) / factor)).tolist()), magnitude), max_positions


def _yarn_kept(settings: Mapping[str, Any], theta: float, trained: int, turned: int) -> NDArray[np.float64]:
    if theta <= 1:
        raise ValueError(f"For yarn, config.json must give a rope_theta above 1, not {theta}.")

    def pair_that_turns(times: float) -> float:
        return turned / 2 * math.log(trained / (times * math.tau), theta)

    first, last = pair_that_turns(number(settings, "beta_fast", 32)), pair_that_turns(number(settings, "beta_slow", 1))
    if flag(settings, "truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, turned - 1)
    return 1 - np.clip((np.arange(turned // 2) - first) / max(last - first, 1e-3), 0, 1)


def _yarn_magnitude(settings: Mapping[str, Any], factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    default = (1 + growth) * number(settings, "attn_factor", 1)  # vLLM's key, which DeepSeek's Qwen3 relies on
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        default = (1 + growth * number(settings, "mscale")) / (1 + growth * number(settings, "mscale_all_dim"))
    return number(settings, "attention_factor", default, most=100)  # more would overflow float16
