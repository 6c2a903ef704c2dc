"""Rotary position embedding: its frequencies under each kind of scaling, and the table of its angles."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crosswind.backend import Rope
from crosswind.checks import items, number, wrong
from crosswind.config_readers import MAX_SIZE, Config, read_bool, read_float, read_int, read_section


def rope_table(rope: Rope, num_positions: int) -> NDArray[np.float32]:
    """[positions, head size]: the cosines, then the sines. Angles round to float32, as they did in training."""
    frequencies = np.array(rope.frequencies, np.float32)
    angles = np.outer(np.arange(num_positions, dtype=np.float32), frequencies)
    magnitudes = np.where(frequencies, rope.magnitude, 1).astype(np.float32)
    return np.concatenate([np.cos(angles) * magnitudes, np.sin(angles) * magnitudes], axis=1)


def read_rope(config: Config, head_size: int) -> tuple[Rope, int]:
    """The rotation that `config.json` describes, in the old spelling or the new, and how many positions it reaches."""
    settings = rope_settings(config)
    if settings["rope_type"] == "proportional":  # the frequencies are those of a whole head, and the low ones are 0
        linear = {**settings, "rope_type": "linear", "factor": settings.get("factor", 1)}
        rope, max_positions = _scaled(linear, head_size)
        pairs = _rotary_dim(settings, head_size) // 2
        return Rope(rope.frequencies[:pairs] + (0.0,) * (head_size // 2 - pairs)), max_positions
    if head_size % 2 or read_float(settings, "partial_rotary_factor", 1) != 1:
        raise ValueError("This family rotates whole heads, so it takes no partial_rotary_factor and no odd head_dim.")
    return _scaled(settings, head_size)


def read_partial_rope(config: Config, head_size: int) -> tuple[Rope, int]:
    """The same for a model that may rotate only the first part of each head, and pairs that part's two halves."""
    rope, max_positions, rotary_dim = _first_part(config, head_size)
    half, middle = rotary_dim // 2, (rotary_dim + head_size) // 2
    order = (*range(half), *range(rotary_dim, middle), *range(half, rotary_dim), *range(middle, head_size))
    return replace(rope, stored_order=order if rotary_dim < head_size else None), max_positions


def read_adjacent_rope(config: Config, head_size: int) -> tuple[Rope, int]:
    """The same for a model that pairs dimensions 2j and 2j + 1, and may rotate only the first part of each head."""
    rope, max_positions, _ = _first_part(config, head_size)
    return replace(rope, stored_order=(*range(0, head_size, 2), *range(1, head_size, 2))), max_positions


def _first_part(config: Config, head_size: int) -> tuple[Rope, int, int]:
    settings = rope_settings(config)
    rotary_dim = _rotary_dim(settings, head_size)
    rope, max_positions = _scaled(settings, rotary_dim)
    unrotated = (0.0,) * ((head_size - rotary_dim) // 2)
    return replace(rope, frequencies=rope.frequencies + unrotated), max_positions, rotary_dim


def _rotary_dim(settings: Config, head_size: int) -> int:
    rotary_dim = int(head_size * read_float(settings, "partial_rotary_factor", 1))
    if head_size % 2 or rotary_dim % 2 or not 0 < rotary_dim <= head_size:
        raise ValueError("In config.json, head_dim must be even, and so must its part by partial_rotary_factor.")
    return rotary_dim


def rope_settings(config: Config) -> dict[str, Any]:
    """Both spellings of the RoPE settings as one flat table, with the kind of scaling as `rope_type`."""
    new, old = (read_section(config, key) for key in ("rope_parameters", "rope_scaling"))
    # Model cards tell users to add `rope_scaling` by hand, also to a file whose theta is in `rope_parameters`.
    scaling = old or new
    if any(isinstance(value, Mapping) for value in scaling.values()):
        raise ValueError("config.json gives rope_parameters by the kind of layer, and this family has only one kind.")
    kind = scaling.get("rope_type") or scaling.get("type")
    if not kind and scaling.get("factor") not in (None, 1):
        raise ValueError("config.json gives a factor for RoPE scaling, but no rope_type.")
    return {**config, **new, **old, "rope_type": "default" if kind in (None, "mrope") else kind}


def read_ropes_by_type(config: Config) -> Config:
    """`rope_parameters`, for a family that has a table of RoPE settings for each type of layer."""
    tables = read_section(config, "rope_parameters")
    if not all(isinstance(table, Mapping | None) for table in tables.values()):
        raise wrong("rope_parameters", "an object with a table of settings for each type of layer", tables)
    return tables


def _scaled(settings: Config, rotary_dim: int) -> tuple[Rope, int]:
    """`rotary_dim` is how many of a head's dimensions are rotated."""
    kind, theta = settings["rope_type"], read_float(settings, "rope_theta", 10_000, low=1)
    frequencies = theta ** (-np.arange(0, rotary_dim, 2) / rotary_dim)
    max_positions = read_int(settings, "max_position_embeddings", 2048)
    if kind in ("default", "dynamic"):  # dynamic scaling changes nothing until past `max_positions`
        return Rope(tuple(frequencies.tolist())), max_positions
    if kind == "longrope":
        return _long_rope(settings, frequencies, max_positions)
    if kind not in ("linear", "llama3", "yarn"):
        raise ValueError(f"config.json has RoPE scaling {kind!r:.80}, not dynamic, linear, llama3, longrope or yarn.")

    # Each kind divides the low frequencies by `factor`. `kept` is the share of each frequency that stays unscaled.
    factor = read_float(settings, "factor", low=1e-3)
    trained = read_int(settings, "original_max_position_embeddings", max_positions)
    kept, magnitude = np.zeros_like(frequencies), 1.0
    if kind == "llama3":
        low, high = read_float(settings, "low_freq_factor"), read_float(settings, "high_freq_factor")
        kept = np.clip((trained * frequencies / math.tau - low) / max(high - low, 1e-9), 0, 1)
    else:
        max_positions = max(max_positions, min(int(trained * factor), MAX_SIZE))
    if kind == "yarn":
        kept, magnitude = _yarn_kept(settings, theta, trained, rotary_dim), _yarn_magnitude(settings, factor)
    return Rope(tuple((frequencies * (kept + (1 - kept) / factor)).tolist()), magnitude), max_positions


def _long_rope(settings: Config, frequencies: NDArray[np.float64], max_positions: int) -> tuple[Rope, int]:
    """Cached keys cannot change their factors, so one set serves all requests. As in vLLM, `max_model_len` chooses."""
    trained = read_int(settings, "original_max_position_embeddings", max_positions, low=2)
    is_long = (settings.get("max_model_len") or 0) > trained
    key = "long_factor" if is_long else "short_factor"
    factors = [number(key, each, 1e-3, 1e6) for each in items(key, settings.get(key))]
    if len(factors) != len(frequencies):
        raise wrong(key, f"a list of {len(frequencies)} numbers for longrope", settings.get(key))
    growth = math.log(max(read_float(settings, "factor", max_positions / trained), 1), trained)
    magnitude = read_float(settings, "attention_factor", math.sqrt(1 + growth), high=100)
    return Rope(tuple((frequencies / factors).tolist()), magnitude), max_positions if is_long else trained


def _yarn_kept(settings: Config, theta: float, trained: int, rotary_dim: int) -> NDArray[np.float64]:
    if theta <= 1:
        raise ValueError(f"For yarn, config.json must give a rope_theta above 1, not {theta}.")

    def pair_with_rotations(times: float) -> float:
        return rotary_dim / 2 * math.log(trained / (times * math.tau), theta)

    first = pair_with_rotations(read_float(settings, "beta_fast", 32))
    last = pair_with_rotations(read_float(settings, "beta_slow", 1))
    if read_bool(settings, "truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rotary_dim - 1)
    return 1 - np.clip((np.arange(rotary_dim // 2) - first) / max(last - first, 1e-3), 0, 1)


def _yarn_magnitude(settings: Config, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    default = (1 + growth) * read_float(settings, "attn_factor", 1)  # vLLM's key, which DeepSeek's Qwen3 relies on
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        default = (1 + growth * read_float(settings, "mscale")) / (1 + growth * read_float(settings, "mscale_all_dim"))
    return read_float(settings, "attention_factor", default, high=100)  # more would overflow float16
