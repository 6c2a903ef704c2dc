"""The options that change a model's `config.json`."""

from collections.abc import Mapping
from typing import Any

from crosswind.config import EngineConfig
from crosswind.config_readers import read_section

_ROPE_KEYS = ("rope_parameters", "rope_scaling")
"""The new and the old key for RoPE's settings."""
_NOT_SCALING = ("rope_theta", "partial_rotary_factor")
"""These may be stored beside the scaling, and are kept when the scaling is replaced."""


_OUTER_KEYS = ("model_type", "architectures", "auto_map", "quantization_config")
"""In a config that nests a `text_config`, these describe the whole model."""
_FULL = "full_attention"


def apply_overrides(stored: Mapping[str, Any], options: EngineConfig) -> dict[str, Any]:
    """An override replaces the stored entry. Where there is a `text_config`, it reaches the language model too."""
    changes = dict(options.hf_overrides or {})
    for key in ("rope_scaling", "rope_theta"):
        if (value := getattr(options, key)) is not None and changes.setdefault(key, value) != value:
            raise ValueError(f"{key} is given as an option and in hf_overrides, and they differ. Give it once.")
    nested, given = stored.get("text_config"), changes.get("text_config", {})
    if not (isinstance(nested, Mapping) and isinstance(given, Mapping)):
        return _override(stored, changes)
    # Some keys are stored at both levels, and readers differ in which they take, so both are changed.
    inner = {key: value for key, value in changes.items() if key not in (*_OUTER_KEYS, "text_config")} | dict(given)
    outer = {key: value for key, value in changes.items() if key not in (*_ROPE_KEYS, *_NOT_SCALING)}
    outer |= {key: value for key, value in inner.items() if key in stored and key not in _OUTER_KEYS}
    return _override(stored, outer) | {"text_config": _override(nested, inner)}


def _override(stored: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    changes_rope = not changes.keys().isdisjoint((*_ROPE_KEYS, *_NOT_SCALING))
    by_type = changes_rope and (_tables_by_layer_type(stored) or _tables_by_layer_type(changes))
    return _override_by_layer_type(stored, changes) if by_type else _override_flat(stored, dict(changes))


def _tables_by_layer_type(config: Mapping[str, Any]) -> dict[str, Any]:
    tables = config.get("rope_parameters")
    entries = tables.items() if isinstance(tables, Mapping) else ()
    return {layer_type: table for layer_type, table in entries if isinstance(table, Mapping)}


def _override_by_layer_type(stored: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """For a RoPE table for each type of layer. As in transformers, settings with no type are for the full layers."""
    rope_keys = (*_ROPE_KEYS, *_NOT_SCALING)

    def by_type(config: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
        tables = _tables_by_layer_type(config)
        typed = {name: {"rope_parameters": table} for name, table in tables.items()}
        keys = [key for key in rope_keys if key in config and not (tables and key == "rope_parameters")]
        if untyped := {key: config[key] for key in keys}:
            typed[_FULL] = untyped | typed.get(_FULL, {})
        return typed

    old, new, tables = by_type(stored), by_type(changes), {}
    stored_types = _tables_by_layer_type(stored).keys()
    if stored_types and (unknown := new.keys() - stored_types):
        raise ValueError(
            f"The model has no RoPE settings for {min(unknown)!r:.80}. In hf_overrides, give rope_parameters with a "
            f"table for any of {', '.join(stored_types)}."
        )
    for name in old | new:
        flat = _override_flat(old.get(name, {}), new.get(name, {}))
        table = {key: flat[key] for key in _NOT_SCALING if key in flat}
        for key in _ROPE_KEYS:
            table |= read_section(flat, key)
        tables[name] = table | {"rope_type": table.get("rope_type") or table.get("type") or "default"}
    config = {key: value for key, value in {**stored, **changes}.items() if key not in rope_keys}
    return config | {"rope_parameters": tables}


def _override_flat(stored: Mapping[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """An override under either RoPE key replaces the scaling under both."""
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
