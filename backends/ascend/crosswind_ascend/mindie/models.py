"""The models that MindIE 3.0 has code for, and the settings in `config.json` that this code would get wrong."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from crosswind.backend import Capabilities, Family, Storage
from crosswind.families import describe_llama, read_float, read_int, read_section

NATIVE_REMEDY = "On an Atlas A2 or A3, use npu_runner='native'."
SCALING_KEYS = frozenset(
    {"type", "rope_type", "factor", "original_max_position_embeddings"}
    | {"beta_fast", "beta_slow", "low_freq_factor", "high_freq_factor"}
)
"""MindIE passes over the other keys of `rope_scaling`, or gives them another meaning than transformers does."""


class MindIEModel(NamedTuple):
    paged_prefill: bool = False
    """Its code reads `q_lens`. The other models would take a chunk for a whole prompt."""
    rope_scaling: tuple[str, ...] = ("linear",)
    ignored: tuple[str, ...] = ()
    """Switches that its code does not read, and which must therefore be off."""
    required: tuple[str, ...] = ()
    """Keys for which MindIE has no default, or another one than transformers."""
    reads_head_dim: bool = False
    float16_only: bool = False

    def capabilities(self, general: Capabilities) -> Capabilities:
        paged = general.paged_prefill and self.paged_prefill
        return replace(
            general,
            dtypes=("float16",) if self.float16_only else general.dtypes,
            mixed_batches=paged,
            paged_prefill=paged,
            own_family=Family("mindie", describe_llama, Storage({})),  # all these configs give sizes as Llama's does
        )


_LLAMA = MindIEModel(True, ("linear", "llama3"), ignored=("attention_bias", "mlp_bias"))
_QWEN2 = MindIEModel(True, ("linear", "yarn"), required=("transformers_version",))
_QWEN3 = _QWEN2._replace(ignored=("attention_bias",), reads_head_dim=True)
MODELS = {
    "chatglm": MindIEModel(rope_scaling=()),
    "ernie4_5_moe": MindIEModel(rope_scaling=(), ignored=("use_bias",), required=("rope_theta",)),
    "glm4_moe": MindIEModel(rope_scaling=(), required=("rope_theta",), reads_head_dim=True),
    "internlm2": MindIEModel(rope_scaling=("linear", "dynamic"), ignored=("bias",), required=("bias",)),
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "mixtral": MindIEModel(required=("rope_theta",), float16_only=True),
    "qwen2": _QWEN2,
    "qwen2_moe": MindIEModel(True, ("yarn",), ignored=("use_sliding_window",)),
    "qwen3": _QWEN3,
    "qwen3_moe": _QWEN3._replace(rope_scaling=("yarn",), required=(*_QWEN3.required, "norm_topk_prob")),
}
"""By `model_type`. MindIE has more, which need other inputs or another cache, or whose code has not been compared."""


def check_model(config: Mapping[str, Any]) -> MindIEModel:
    """Raises `ValueError` unless MindIE computes what this `config.json` describes."""
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in MODELS:
        raise ValueError(
            f"The MindIE runner does not run the model_type {model_type!r:.80}. It runs {', '.join(MODELS)}. "
            + NATIVE_REMEDY
        )
    model = MODELS[model_type]
    _check_rope_spelling(config)
    if missing := [key for key in model.required if config.get(key) is None]:
        raise ValueError(f"For {model_type}, MindIE needs {missing[0]} in config.json. Add it there.")
    wrong = [key for key in model.ignored if config.get(key)]
    if config.get("head_dim") and not model.reads_head_dim:
        derived = read_int(config, "hidden_size") // read_int(config, "num_attention_heads")
        wrong += ["a head_dim other than hidden_size / num_attention_heads"] * (config["head_dim"] != derived)
    scaling = read_section(config, "rope_scaling")
    if (kind := scaling_kind(scaling)) not in ("default", *model.rope_scaling):
        wrong.append(f"RoPE scaling of type {kind!r:.80}")
    wrong += [f"{key:.80} in rope_scaling" for key in sorted(scaling.keys() - SCALING_KEYS)]
    if wrong:
        raise ValueError(f"MindIE would run this {model_type} model wrongly: it has {wrong[0]}. {NATIVE_REMEDY}")
    return model


def scaling_kind(scaling: Mapping[str, Any]) -> Any:
    return scaling.get("rope_type") or scaling.get("type") or "default"


def _check_rope_spelling(config: Mapping[str, Any]) -> None:
    """transformers 5 saves RoPE's settings as `rope_parameters`. MindIE would run with its defaults in their place."""
    saved = read_section(config, "rope_parameters")
    theta_is_lost = "rope_theta" in saved and saved["rope_theta"] != config.get("rope_theta", 10_000)
    if theta_is_lost or (scaling_kind(saved) != "default" and not config.get("rope_scaling")):
        raise ValueError(
            "MindIE does not read rope_parameters in config.json. Add the same settings as transformers 4 spells "
            f'them: "rope_theta": {read_float(saved, "rope_theta", 10_000)}, and any scaling as "rope_scaling".'
        )
