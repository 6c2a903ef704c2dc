"""Decides how a model's weights are quantised, from what its checkpoint says and what the user asked for."""

from collections.abc import Mapping
from typing import Any

from crosswind.backend import WeightFormat
from crosswind.config import EngineConfig
from crosswind.config_readers import reading

SETTINGS_FILES = ("quantize_config.json", "quant_config.json", "hf_quant_config.json")
"""Where quantisers keep their settings, if `config.json` does not have them."""
_METHOD_BY_KEY = {
    "model_quant_type": "ascend",
    "w_bit": "awq",
    "wbits": "squeezellm",
    "zero_point": "awq",
    "desc_act": "gptq",
    "sym": "gptq",
    "quantization": "modelopt",
    "quant_algo": "modelopt",
}
"""Those files name no method, but each quantiser has keys of its own."""


def choose_format(
    config: EngineConfig, settings: Mapping[str, Any], formats: Mapping[str, type[WeightFormat]]
) -> WeightFormat | None:
    """`settings` are the checkpoint's, and empty if it is dense."""
    known = ", ".join(sorted(formats))
    asked = _named(config.quantization, formats)
    if config.quantization and not asked:
        raise ValueError(f"quantization must be one of {known}, not {config.quantization!r}.")
    if not settings:
        if asked and not asked[0].quantises and config.load_format != "dummy":
            on_load = " or ".join(repr(name) for name in sorted(formats) if formats[name].quantises)
            raise ValueError(
                f"quantization is {config.quantization!r}, but the weights of {config.model} are not quantized. "
                f"Leave the option out, give a checkpoint in that format, or pass {on_load} to quantize while loading."
            )
        return asked[0]({}) if asked else None

    method = settings.get("quant_method") or next((_METHOD_BY_KEY[k] for k in _METHOD_BY_KEY if k in settings), None)
    stored = _named(method, formats) if method else asked
    if not method and not asked:
        raise ValueError(f"{config.model} is quantized, but does not say how. Set quantization to one of {known}.")
    if not stored:
        raise ValueError(
            f"{config.model} is quantized with {method!r:.80}. Crosswind reads {known}. "
            "Use a checkpoint in one of those, or the dense original."
        )
    if asked and stored[0] not in asked:
        raise ValueError(
            f"quantization is {config.quantization!r}, but {config.model} is quantized with {stored[0].name!r}. "
            f"Leave the option out, or set it to {stored[0].name!r}."
        )
    with reading(f"the quantization settings of {config.model}", "Use another quantization of the model."):
        return stored[0](settings)


def _named(name: object, formats: Mapping[str, type[WeightFormat]]) -> list[type[WeightFormat]]:
    """Some of vLLM's names are those of kernels, and cover several formats."""
    name = name.lower() if isinstance(name, str) else name
    matches = [kind for kind in formats.values() if name == kind.name.lower() or name in kind.aliases]
    oldest = [kind for kind in matches if kind.since == min(each.since for each in matches)]
    return [kind for kind in oldest if name == kind.name.lower()] or oldest
