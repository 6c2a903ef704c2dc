"""The options that change a model's `config.json`."""

from collections.abc import Mapping
from typing import Any

from crosswind.config import EngineConfig

_NOT_SCALING = ("rope_theta", "partial_rotary_factor")
"""These share a table with the scaling, and outlast a change of it."""


def apply_overrides(stored: Mapping[str, Any], options: EngineConfig) -> dict[str, Any]:
    """An entry replaces the model's own. RoPE has an old spelling and a new, and either one replaces both."""
    changes = dict(options.hf_overrides or {})
    for key in ("rope_scaling", "rope_theta"):
        if (value := getattr(options, key)) is not None and changes.setdefault(key, value) != value:
            raise ValueError(f"{key} is given as an option and in hf_overrides, and they differ. Give it once.")
    config = {**stored, **changes}
    given = [key for key in ("rope_parameters", "rope_scaling") if key in changes]
    for key in given:
        if not isinstance(changes[key], Mapping | None):
            raise ValueError(f"{key} must be a table, such as {{'rope_type': 'linear', 'factor': 2}}, or None.")
    tables = [key for key in ("rope_parameters", "rope_scaling") if isinstance(stored.get(key), Mapping)]
    if given:
        kept = {key: stored[table][key] for table in tables for key in _NOT_SCALING if key in stored[table]}
        scaling = {key: value for table in given for key, value in (changes[table] or {}).items()}
        config = {key: value for key, value in config.items() if key != "rope_parameters"}
        config |= {key: value for key, value in kept.items() if key not in changes}
        config["rope_scaling"] = scaling or None
    else:
        for table in tables:
            config[table] = {
                key: changes.get(key, old) if key in _NOT_SCALING else old for key, old in stored[table].items()
            }
    return config
