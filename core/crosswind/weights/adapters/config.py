"""Reads PEFT's `adapter_config.json`. Each option is applied, or does not affect inference, or is refused by name."""

import json
import math
from collections.abc import Callable
from typing import Any

from crosswind.weights.patterns import Pattern

APPLIED = {"r", "lora_alpha", "rank_pattern", "alpha_pattern"}
IGNORED = {
    # The tensors show which modules are adapted, and A and B have the same shapes whatever the base's layout.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"),
    # These concern training, or only go with an option that is refused.
    *("lora_dropout", "inference_mode", "runtime_config", "megatron_config", "megatron_core", "velora_config"),
    *("eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config", "qalora_group_size"),
    *("ensure_weight_tying", "enable_lora", "merge_weights"),
    *("task_type", "peft_version", "auto_mapping", "base_model_name_or_path", "revision"),
}
ALLOWED_VALUES = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "use_rslora": (True, False),
    # The other initialisations (PiSSA, OLoRA, LoftQ and more) change the base weights, and the adapter relies on that.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal", "mica", "nora"),
}
MERGE = "Merge it into the model with PEFT's merge_and_unload(), and run the result."


class AdapterConfig:
    """The message of a `ValueError` has no subject: the caller puts the adapter's name before it."""

    def __init__(self, data: bytes) -> None:
        try:
            options = json.loads(data)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"has an adapter_config.json that is not valid JSON ({error}).") from None
        if not isinstance(options, dict):
            raise ValueError("has an adapter_config.json that is not a JSON object.")
        options = {name: value for name, value in options.items() if value is not None}
        for name, value in options.items():
            if not _is_supported(name, value):
                raise ValueError(f"sets {name:.80}={value!r:.80}, which Crosswind does not support. {MERGE}")
        self.lora_rank = _by_module(options, "r", "rank_pattern")
        self._alpha = _by_module(options, "lora_alpha", "alpha_pattern")
        self._use_rslora = bool(options.get("use_rslora"))

    def scale(self, module: str) -> float:
        lora_rank = self.lora_rank(module)
        return self._alpha(module) / (math.sqrt(lora_rank) if self._use_rslora else lora_rank)


def _by_module(options: dict[str, Any], name: str, patterns_name: str) -> Callable[[str], float]:
    """A module's value is that of the first pattern that matches the end of its name, or else `options[name]`."""
    default = _number(name, options.get(name, 8))  # PEFT's default for both `r` and `lora_alpha`
    patterns = options.get(patterns_name, {})
    if not isinstance(patterns, dict):
        raise ValueError(f"has a {patterns_name} that is not a table from patterns to numbers.")
    overrides = [
        (Pattern(rf"(.*\.)?({pattern})$", f"has, in {patterns_name},"), _number(patterns_name, value))
        for pattern, value in patterns.items()
    ]
    return lambda module: next((value for pattern, value in overrides if pattern.matches(module)), default)


def _is_supported(name: str, value: Any) -> bool:
    """An unknown option is accepted only if it is off. PEFT saves each new option, also when it is not used."""
    if name in ALLOWED_VALUES:
        return value in ALLOWED_VALUES[name]
    return name in APPLIED or name in IGNORED or not value


def _number(name: str, value: Any) -> float:
    if type(value) not in (int, float) or not abs(value) < 1e30:
        raise ValueError(f"has {value!r:.80} for {name}, which must be a number.")
    return value
