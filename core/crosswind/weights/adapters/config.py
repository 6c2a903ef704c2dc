"""Reads PEFT's `adapter_config.json`. Each of its options is applied, or does not affect inference, or is refused."""

import json
import math
from collections.abc import Callable
from typing import Any

from crosswind.weights.patterns import Pattern

APPLIED = {"r", "lora_alpha", "rank_pattern", "alpha_pattern", "modules_to_save"}
IGNORED = {
    # The tensors show which modules are adapted, and A and B have the same shapes whatever the base's layout.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"),
    # The tensors also show whether biases were trained, and whether the head has the embedding's changes.
    *("bias", "ensure_weight_tying"),
    # These concern training, or only go with an option that is refused.
    *("lora_dropout", "inference_mode", "runtime_config", "megatron_config", "megatron_core", "velora_config"),
    *("eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config", "qalora_group_size"),
    *("enable_lora", "merge_weights"),
    *("task_type", "peft_version", "auto_mapping", "base_model_name_or_path", "revision"),
}
UNSUPPORTED = {
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "trainable_token_indices", "target_parameters"),
    *("layer_replication", "alora_invocation_tokens", "arrow_config", "kasa_config", "monteclora_config"),
}
"""PEFT saves these also when they are off."""
ALLOWED_VALUES = {
    "peft_type": ("LORA",),
    "use_rslora": (True, False),
    # The other initialisations (PiSSA, OLoRA, LoftQ and more) change the base weights, and the adapter relies on that.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal", "mica", "nora"),
}
KNOWN = APPLIED | IGNORED | UNSUPPORTED | ALLOWED_VALUES.keys()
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
            if (name in UNSUPPORTED and value) or value not in ALLOWED_VALUES.get(name, [value]):
                raise ValueError(f"sets {name:.80}={value!r:.80}, which Crosswind does not support. {MERGE}")
        self.unknown_options = [name for name, value in options.items() if value and name not in KNOWN]
        """Training tools add labels of their own. PEFT ignores them with a warning."""
        self._modules_to_save = options.get("modules_to_save") or []
        if not isinstance(self._modules_to_save, list):
            raise ValueError("has a modules_to_save that is not a list of names.")
        self.lora_rank = _by_module(options, "r", "rank_pattern")
        self._alpha = _by_module(options, "lora_alpha", "alpha_pattern")
        self._use_rslora = bool(options.get("use_rslora"))

    def saves(self, module: str) -> bool:
        """Whether a copy of the whole module was trained."""
        return any(f".{module}".endswith(f".{name}") for name in self._modules_to_save)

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


def _number(name: str, value: Any) -> float:
    if type(value) not in (int, float) or not abs(value) < 1e30:
        raise ValueError(f"has {value!r:.80} for {name}, which must be a number.")
    return value
