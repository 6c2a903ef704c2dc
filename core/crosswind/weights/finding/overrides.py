"""The options that change a model's `config.json`."""

from collections.abc import Mapping
from typing import Any

from crosswind.config import EngineConfig

_ROPE_KEYS = ("rope_parameters", "rope_scaling")
"""The new and the old key for RoPE's settings."""
_NOT_SCALING = ("rope_theta", "partial_rotary_factor")
"""These may be stored beside the scaling, and are kept when the scaling is replaced."""


def apply_overrides(stored: Mapping[str, Any], options: EngineConfig) -> dict[str, Any]:
    """An override replaces the stored entry. One under either RoPE key replaces the scaling under both."""
    changes = dict(options.hf_overrides or {})
    for key in ("rope_scaling", "rope_theta"):
        if (value := getattr(options, key)) is not None and changes.setdefault(key, value) != value:
            raise ValueError(f"{key} is given as an option and in hf_overrides, and they differ. Give it once.")
    tables = {name: stored[name] for name in _ROPE_KEYS if isinstance(stored.get(name), Mapping)}
    if changes.keys().isdisjoint(_ROPE_KEYS):
        for name, table in tables.items():
            changes[name] = {**table, **{key: changes[key] for key in _NOT_SCALING if key in table and key in changes}}
        return {**stored, **changes}
    kept = {key: table[key] for table in tables.values() for key in _NOT_SCALING if key in table}
    config = {**stored, **kept, **changes, "rope_scaling": _new_scaling(changes)}
    config.pop("rope_parameters", None)
    return config


def _new_scaling(changes: Mapping[str, Any]) -> dict[str, Any] | None:
    example = "such as {'rope_type': 'linear', 'factor': 2}"
    scaling: dict[str, Any] = {}
    for name in _ROPE_KEYS:
        if not isinstance(changes.get(name), Mapping | None):
            raise ValueError(f"{name} must be a table, {example}, or None.")
        scaling |= changes.get(name) or {}
    if "factor" in scaling and scaling.keys().isdisjoint(("rope_type", "type")):
        raise ValueError(f"The RoPE scaling that you gave replaces the model's, so it needs a rope_type, {example}.")
    return scaling or None
