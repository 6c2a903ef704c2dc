"""How vLLM's users write options: those that Crosswind ignores, those that it refuses, and other spellings."""

import numbers
import operator
import os
from collections.abc import Collection, Mapping
from typing import Any

from crosswind.checks import is_among, real
from crosswind.log import logger

NGRAM = "[ngram]"
"""The `speculative_model` that drafts by n-gram lookup."""

IGNORED_OPTIONS = frozenset(
    """
    attention_backend attention_config compilation_config cuda_graph_sizes cudagraph_capture_sizes
    disable_async_output_proc disable_cascade_attn disable_custom_all_reduce disable_log_requests disable_log_stats
    disable_logprobs_during_spec_decoding disable_mm_preprocessor_cache enable_expert_parallel enable_log_requests
    fully_sharded_loras guided_decoding_backend long_prefill_token_threshold lora_extra_vocab_size
    max_context_len_to_capture max_cudagraph_capture_size max_long_partial_prefills
    max_num_partial_prefills max_parallel_loading_workers multi_step_stream_outputs num_scheduler_steps
    optimization_level prefix_caching_hash_algo safetensors_load_strategy scheduler_delay_factor
    speculative_disable_by_batch_size speculative_draft_tensor_parallel_size speculative_max_model_len
    tokenizer_pool_size use_tqdm_on_load use_v2_block_manager worker_use_ray
    """.split()  # noqa: SIM905
)
"""vLLM's tuning options that affect neither results nor security."""

UNSUPPORTED_OPTIONS: Mapping[str, tuple[Any, ...]] = {
    "calculate_kv_scales": (False,),
    "config_format": ("auto", "hf"),
    "cpu_offload_gb": (0,),
    "data_parallel_size": (1,),
    "disable_sliding_window": (False,),
    "enable_prompt_embeds": (False,),
    "enable_sleep_mode": (False,),
    "limit_mm_per_prompt": ({},),
    "logits_processors": ([],),
    "logprobs_mode": ("raw_logprobs",),
    "lora_dtype": ("auto",),
    "mm_processor_kwargs": ({},),
    "override_pooler_config": ({},),
    "pipeline_parallel_size": (1,),
    "pooler_config": ({},),
    "spec_decoding_acceptance_method": ("rejection_sampler",),
    "structured_outputs_config": ({}, *({"backend": name} for name in ("auto", "guidance", "outlines", "xgrammar"))),
}
"""vLLM's options for features that Crosswind lacks, each with the values that leave the feature off."""


def split_options(options: Mapping[str, Any], known: Collection[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the `known` options as built-in values, and the remaining ones, which a backend may claim."""
    recognised, others = {}, {}
    for name, value in options.items():
        if name in known:
            if not _means_default(name, value):
                recognised[name] = _to_builtin(name, value)
        elif name in IGNORED_OPTIONS:
            logger.debug("%s has no effect in Crosswind, and is ignored.", name)
        elif name == "hf_token":
            if not (value is None or value is True):  # never print the value: it is a secret
                raise ValueError("Crosswind does not take hf_token. Set HF_TOKEN in the environment.")
        elif name not in UNSUPPORTED_OPTIONS:
            others[name] = value
        elif value is not None and not is_among(value, UNSUPPORTED_OPTIONS[name]):
            raise ValueError(f"Crosswind does not support {name}={value!r}. Leave the option out.")
    return recognised, others


def speculation_options(entries: Mapping[str, Any]) -> dict[str, Any]:
    """The options that a `speculative_config` stands for."""
    names = {
        "model": "speculative_model",
        "num_speculative_tokens": "num_speculative_tokens",
        "prompt_lookup_max": "ngram_prompt_lookup_max",
        "prompt_lookup_min": "ngram_prompt_lookup_min",
    }
    tuning = ("disable_by_batch_size", "draft_tensor_parallel_size", "enforce_eager", "max_model_len")
    given = {key: value for key, value in entries.items() if value is not None and key not in tuning}
    method = given.pop("method", None)
    if not is_among(method, (None, "ngram", "draft_model")):
        raise ValueError(f"The method of speculative_config must be 'ngram' or 'draft_model', not {method!r}.")
    if method == "ngram":
        given.setdefault("model", NGRAM)
    if unknown := given.keys() - names.keys():
        raise ValueError(f"speculative_config takes method, {', '.join(names)}; not {unknown.pop()!r}.")
    return {names[key]: _to_builtin(names[key], value) for key, value in given.items()}


def _means_default(name: str, value: Any) -> bool:
    """As in vLLM: None for most options, and -1 or "auto" for `max_model_len`."""
    if value is None:
        return name not in ("model", "seed")
    return name == "max_model_len" and is_among(value, (-1, "auto"))


def _to_builtin(name: str, value: Any) -> Any:
    """Converts paths, torch dtypes and numpy numbers to built-in values."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value) or None
    if name == "speculative_model" and is_among(value, ("ngram",)):
        return NGRAM
    if name in ("dtype", "device"):
        return str(value).removeprefix("torch.")
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        number = operator.index(value) if isinstance(value, numbers.Integral) else real(value)
        return int(number) if number % 1 == 0 else number
    return value
