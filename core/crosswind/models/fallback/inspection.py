"""Finds out what attention a model needs, by running it without weights on torch's meta device."""

import inspect
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function

from crosswind.backend import DecoderSpec, Rope
from crosswind.config import EngineConfig
from crosswind.config_readers import MAX_EXPERTS, MAX_HEAD_SIZE, MAX_LAYERS, MAX_SIZE, read_names
from crosswind.errors import one_line
from crosswind.log import logger
from crosswind.models.fallback.interface import attention, use_attention
from crosswind.models.fallback.loading import find_class

IMPLEMENTATION = "crosswind_inspect_model"
OLDEST_TRANSFORMERS = (5, 6)  # in 5.0, rotary embeddings still fail on the meta device
TOKENS = 4099  # a prime, so that no other axis is mistaken for it; and more than some models have positions for
COUNT_LIMITS = {
    r"layers$|^n_layer$": MAX_LAYERS,
    r"experts$": MAX_EXPERTS,
    r"^(max_position_embeddings|n_positions|sliding_window|hidden_size|n_embd)$": MAX_SIZE,
}
"""Patterns for keys of `config.json`, and the limit of each."""

OWN_ATTENTION = "it computes attention in its own code, not through transformers' attention interface"
LAYER_TYPES = {"attention", "full_attention", "sliding_attention"}
UNSUPPORTED_SETTINGS = {
    "alibi": "ALiBi",
    "attn_temperature_tuning": "an attention temperature that depends on a token's place in the batch",
    "use_bidirectional_attention": "attention that is not causal",
}
"""Keys of `config.json`, and the feature that each asks for."""
UNSUPPORTED_ARGUMENTS = {
    "softcap": "soft-capped attention scores (hf_overrides={'attn_logit_softcapping': None} runs it without the cap)",
    "s_aux": "attention sinks",
    "sinks": "attention sinks",
    "position_bias": "a bias on attention scores",
    "indices": "sparse attention",
}
"""Arguments of the attention function, and the feature that each asks for. Unknown ones are refused too."""
SUPPORTED_ARGUMENTS = {
    *("scaling", "sliding_window", "is_causal", "dropout", "position_ids", "cache_position", "use_cache"),
    *("return_dict", "output_attentions", "output_hidden_states", "output_router_logits", "logits_to_keep"),
}

Inspection = tuple[DecoderSpec, tuple[int | None, ...]]
"""A spec with a layer for each attention call, wide enough for the keys and values of any; and each layer's window."""


class _AttentionShape(NamedTuple):
    heads: int
    kv_heads: int
    head_size: int
    window: int | None


def changes_known_model(model_config: Mapping[str, Any]) -> bool:
    """Whether transformers knows the config's type, but not the class that it names."""
    has_classes = all(hasattr(transformers, name) for name in read_names(model_config, "architectures"))
    return not has_classes and model_config["model_type"] in transformers.CONFIG_MAPPING


def inspect_model(options: EngineConfig, model_config: Mapping[str, Any], embeds: bool) -> Inspection:
    """Raises `ValueError`, with the reason, for a model that the paged attention would not reproduce."""
    try:
        return _inspect_model(options, model_config, embeds)
    except Exception as error:  # the code is not ours, and may raise anything
        reason = one_line(error).rstrip(".")
        reason = (
            f"{reason:.600}" if type(error) is ValueError else f"a dry run raised {type(error).__name__}: {reason:.300}"
        )
        model_type = model_config.get("model_type")
        raise ValueError(f"Crosswind cannot run {options.model}, of model_type {model_type!r}: {reason}.") from error


def _inspect_model(options: EngineConfig, model_config: Mapping[str, Any], embeds: bool) -> Inspection:
    if tuple(map(int, transformers.__version__.split(".")[:2])) < OLDEST_TRANSFORMERS:
        oldest = ".".join(map(str, OLDEST_TRANSFORMERS))
        raise ValueError(
            f"running a model through transformers' modules needs transformers {oldest} or later, "
            f"and this is {transformers.__version__}. Run `pip install 'transformers>={oldest},<6'`"
        )
    _check_counts(model_config)
    model_class, config = find_class(options, model_config, embeds)
    text_config = config.get_text_config()
    _check_supported(model_class, text_config)
    try:
        calls, vocab_size, width = _dry_run(model_class, config, embeds)
    except KeyError as error:  # the model looks up the implementation in its own table
        raise ValueError(OWN_ATTENTION) if error.args == (IMPLEMENTATION,) else error from None
    if not calls:
        raise ValueError(OWN_ATTENTION)
    if len({call.heads for call in calls}) > 1:
        raise ValueError("its layers differ in their numbers of query heads")
    head_size = max(call.head_size + call.head_size % 2 for call in calls)
    spec = DecoderSpec(
        vocab_size=vocab_size if embeds else min(vocab_size, width),
        hidden_size=width if embeds else text_config.hidden_size,
        intermediate_size=text_config.hidden_size,
        num_layers=len(calls),
        num_heads=calls[0].heads,
        num_kv_heads=math.lcm(*(call.kv_heads for call in calls)),
        head_size=head_size,
        max_positions=_max_positions(text_config),
        norm_eps=1e-5,
        rope=Rope((0.0,) * (head_size // 2)),
    )
    return spec, tuple(call.window for call in calls)


def _check_counts(config: Mapping[str, Any]) -> None:
    """Even without weights, transformers makes a module for each layer and expert, however many there are."""
    for key, value in config.items():
        if isinstance(value, Mapping):
            _check_counts(value)
        elif isinstance(value, int | float):
            for pattern, most in COUNT_LIMITS.items():
                if re.search(pattern, key) and value > most:
                    raise ValueError(f"its {key} is {value!r:.80}, and can be at most {most}")


def _check_supported(model_class: Any, config: Any) -> None:
    if others := sorted(set(getattr(config, "layer_types", None) or ()) - LAYER_TYPES):
        raise ValueError(f"it has layers of the type {others[0]!r}, which need a native family")
    if getattr(model_class, "_is_stateful", False):
        raise ValueError("it has a recurrent state, which needs a native family")
    for key, meaning in UNSUPPORTED_SETTINGS.items():
        if getattr(config, key, None) not in (None, False, "vision"):  # "vision" affects only images
            raise ValueError(f"it has {meaning}")
    # Only a model that supports other attention implementations passes all its settings as arguments.
    flags = ("_supports_attention_backend", "_supports_sdpa", "_supports_flash_attn", "_supports_flex_attn")
    if not any(getattr(model_class, flag, False) for flag in flags):
        raise ValueError(OWN_ATTENTION)
    if "position_ids" not in inspect.signature(model_class.forward).parameters:
        raise ValueError("it takes no position ids, so it cannot tell one prompt of a batch from the next")


def _max_positions(config: Any) -> int:
    """The longest context in which a token's rotation depends on its own position alone."""
    limit = getattr(config, "max_position_embeddings", None)
    if type(limit) is not int or limit < 2:
        raise ValueError("it gives no max_position_embeddings. Set that with hf_overrides")
    ropes = getattr(config, "rope_parameters", None) or {}
    for rope in (ropes, *ropes.values()):  # one set of settings, or one for each type of layer
        if isinstance(rope, dict) and rope.get("rope_type") == "longrope":
            short = rope.get("original_max_position_embeddings") or config.original_max_position_embeddings
            if short < limit:
                logger.warning("The context ends at %d tokens: past that, LongRoPE would change cached keys.", short)
                limit = short
    return limit


def _dry_run(model_class: Any, config: Any, embeds: bool) -> tuple[list[_AttentionShape], int, int]:
    """The shape of each attention call, the number of embeddings, and the width of the model's output."""
    calls: list[_AttentionShape] = []

    def attend(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, /, **settings: Any) -> Tensor:
        calls.append(_check_call(module, query, key, value, mask, settings))
        return query.new_empty(1, TOKENS, query.shape[1], value.shape[3])

    # batched_mm is the experts implementation that has meta kernels for every dtype.
    settings = {"attn_implementation": IMPLEMENTATION, "experts_implementation": "batched_mm"}
    with torch.device("meta"):
        model = model_class._from_config(config, **settings).eval()
    with torch.device("meta"), torch.no_grad(), _AllZeros(), use_attention(attend):
        ids = torch.zeros((1, TOKENS), dtype=torch.int64)
        output = model(input_ids=ids, position_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False)
    width = (output.last_hidden_state if embeds else output.logits).shape[-1]
    return calls, len(model.get_input_embeddings().weight), width


class _AllZeros(TorchDispatchMode):
    """Meta tensors have no values. Where code reads some, they count as zeros, so a router selects no expert."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return torch.zeros((), dtype=args[0].dtype, device="cpu").item()
        if op is torch.ops.aten.nonzero.default and args[0].is_meta:
            return args[0].new_empty((0, args[0].ndim), dtype=torch.int64)
        return op(*args, **kwargs or {})


def _check_call(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, settings: Mapping[str, Any]
) -> _AttentionShape:
    for name, given in settings.items():
        if given is not None and name not in SUPPORTED_ARGUMENTS:
            raise ValueError(f"it has {UNSUPPORTED_ARGUMENTS.get(name, f'attention that takes an argument {name!r}')}")
    if not isinstance(mask, _Mask):
        raise ValueError("its attention is not causal, or it makes a mask or a bias of its own, such as ALiBi")
    if settings.get("is_causal") is False or not getattr(module, "is_causal", True):
        raise ValueError("it has attention that is not causal")
    if any(heads.shape[0] != 1 or heads.shape[2] != TOKENS for heads in (query, key, value)):
        raise ValueError("it attends to something other than its tokens")
    if key.shape[1] != value.shape[1] or query.shape[1] % key.shape[1]:
        raise ValueError("its query heads do not fall into equal groups that share a key and a value")
    head_size, scaling = max(key.shape[3], value.shape[3]), settings.get("scaling")
    if head_size > MAX_HEAD_SIZE or isinstance(scaling, complex):
        raise ValueError(f"its config.json gives heads of size {head_size} and scale {scaling}, which make no sense")
    return _AttentionShape(query.shape[1], key.shape[1], head_size, mask.window)


class _Mask(NamedTuple):
    """Stands in for a causal mask. It is not a tensor, so a model that adds to its mask fails the dry run."""

    window: int | None


def _describe_mask(mask_function: Any = causal_mask_function, local_size: int | None = None, **_: Any) -> _Mask | None:
    """None for any mask but a causal one, with or without a sliding window."""
    if mask_function is causal_mask_function:
        return _Mask(None)
    if local_size is None:
        return None
    with torch.device("cpu"):
        keys = torch.arange(2 * local_size + 2)
        queries, zero = torch.tensor([[0], [local_size], [2 * local_size]]), torch.tensor(0)
        sliding = (keys <= queries) & (keys > queries - local_size)
        return _Mask(local_size) if torch.equal(mask_function(zero, zero, queries, keys), sliding) else None


AttentionInterface.register(IMPLEMENTATION, attention)
AttentionMaskInterface.register(IMPLEMENTATION, _describe_mask)
