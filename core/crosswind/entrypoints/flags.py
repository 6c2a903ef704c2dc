"""Command-line flags, made from the dataclasses that declare the options."""

import argparse
import re
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import Field, fields
from typing import Any, Literal, get_args, get_origin, get_type_hints

from crosswind.backend.registry import installed
from crosswind.config import OPTION_NAMES, EngineConfig
from crosswind.entrypoints.parser import flag_name, json_or_text
from crosswind.sampling_params import SamplingParams
from crosswind.vllm_options import IGNORED_OPTIONS, SPECULATION_SHORTHANDS, UNSUPPORTED_OPTIONS

VLLM_OPTIONS = (*sorted(IGNORED_OPTIONS), *UNSUPPORTED_OPTIONS, *SPECULATION_SHORTHANDS, "hf_token")
VLLM_SWITCHES = ("calculate_", "disable_", "enable_", "fully_", "multi_step_", "use_", "worker_use_")
"""A vLLM option whose name has one of these prefixes takes no value."""
OTHER_VLLM_SWITCHES = frozenset(
    """
    aggregate_engine_logging allow_deprecated_quantization checkpoint_prepare_on_startup cudagraph_metrics
    data_parallel_external_lb data_parallel_hybrid_lb data_parallel_multi_port_external_lb dcp_q_replicate
    fail_on_environ_validation interleave_mm_strings jit_monitor_verbose kv_cache_metrics kv_sharing_fast_prefill
    long_prefill_token_threshold_adaptive mm_device_do_normalize mm_encoder_fp8_scale_save_every_wrap mm_encoder_only
    monokernel numa_bind ray_workers_use_nsight release_weight_page_cache return_sampling_mask
    scheduler_reserve_full_isl shuffle_safetensors_files skip_mm_profiling sleep_mode_offload_cudagraph
    specialize_active_lora speculative_disable_mqa_scorer swa_bounded_replay
    """.split()  # noqa: SIM905
)
VLLM_LISTS = frozenset(
    """
    collect_detailed_traces cpu_offload_params ignore_patterns kv_cache_dtype_skip_layers lora_target_modules
    masked_token_ids numa_bind_cpus numa_bind_nodes offload_params served_model_name sleep_preserve_parameter_names
    """.split()  # noqa: SIM905
)
"""These take several values."""
VLLM_DEST = "vllm_"
"""Sets their values apart from those of a command's own flags, such as the server's `--disable-log-stats`."""
OTHER_SPELLINGS = {
    "attention_config": ("-ac",),
    "compilation_config": ("-cc",),
    "data_parallel_address": ("-dpa",),
    "data_parallel_backend": ("-dpb",),
    "data_parallel_external_lb": ("-dpe",),
    "data_parallel_hybrid_lb": ("-dph",),
    "data_parallel_multi_port_external_lb": ("-dpm",),
    "data_parallel_rank": ("-dpn",),
    "data_parallel_rpc_port": ("-dpp",),
    "data_parallel_size": ("-dp",),
    "data_parallel_size_local": ("-dpl",),
    "data_parallel_start_rank": ("-dpr",),
    "decode_context_parallel_size": ("-dcp",),
    "diffusion_config": ("-dc",),
    "enable_expert_parallel": ("-ep",),
    "gpu_memory_utilization": ("--device-memory-utilization",),
    "optimization_level": ("-O",),
    "pipeline_parallel_size": ("-pp",),
    "prefill_context_parallel_size": ("-pcp",),
    "quantization": ("-q",),
    "speculative_config": ("-sc",),
    "speculative_draft_tensor_parallel_size": ("-spec-draft-tp",),
    "tensor_parallel_size": ("-tp",),
}
SIZE_SUFFIXES = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
NO_LENGTH_LIMIT: dict[str, Any] = {"max_tokens": None}

SAMPLING_FLAGS = {
    "temperature": (float, "0 is greedy."),
    "top_p": (float, "Keep the likeliest tokens that together have this probability."),
    "top_k": (int, "Keep this many of the likeliest tokens."),
    "min_p": (float, "Drop tokens below this share of the likeliest one's probability."),
    "presence_penalty": (float, "Subtracted from the logit of each token already in the output."),
    "frequency_penalty": (float, "The same, for each time that it occurs."),
    "repetition_penalty": (float, "Above 1, discourages the tokens of prompt and output."),
    "max_tokens": (int, "The most tokens in an output."),
    "min_tokens": (int, "The fewest tokens in an output."),
}


def add_engine_flags(parser: argparse.ArgumentParser, listed: Container[str] | None = None) -> None:
    """Adds every option but `model`. Call it after adding the command's own flags, which take precedence.

    With `listed`, the help shows only those of the engine's options.
    """
    parser.add_argument("--config", metavar="FILE.yaml", help="Read flags from a file. The command line wins.")
    add_option_flags(parser, listed)


def add_option_flags(
    parser: argparse.ArgumentParser, listed: Container[str] | None = None, vllm_prefix: str = VLLM_DEST
) -> None:
    add_options(parser, "engine options", EngineConfig, listed)
    for name, backend in installed().backends.items():
        add_options(parser, f"options of the {name} backend", backend.options)
    for name in VLLM_OPTIONS:
        is_switch = name.startswith(VLLM_SWITCHES) or name in OTHER_VLLM_SWITCHES
        kind = bool if is_switch else Sequence[str] if name in VLLM_LISTS else Mapping[str, Any]
        _add_option(parser, name, kind, argparse.SUPPRESS, dest=vllm_prefix + name)


def engine_options(args: argparse.Namespace) -> dict[str, Any]:
    """The options that were given, with `model` if the command has one, for `LLM` or `EngineConfig.from_options`."""
    names = {name: name for name in (*OPTION_NAMES, *installed().option_owners())}
    names |= {VLLM_DEST + name: name for name in VLLM_OPTIONS}
    return {names[dest]: value for dest, value in vars(args).items() if dest in names}


def add_sampling_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sampling", "What is left out comes from the model's generation_config.json.")
    for name, (kind, help) in SAMPLING_FLAGS.items():
        group.add_argument(flag_name(name), type=kind, metavar="N" if kind is int else "X", help=help)
    group.add_argument("--stop", action="append", metavar="TEXT", help="End the output before this. May be repeated.")
    group.add_argument("--ignore-eos", action="store_true", default=None, help="Go on past the end-of-sequence token.")


def sampling_options(args: argparse.Namespace, **defaults: Any) -> dict[str, Any]:
    """The fields of `SamplingParams` that are set. A bad value is refused here, before the model loads."""
    flags = {name: getattr(args, name) for name in (*SAMPLING_FLAGS, "stop", "ignore_eos")}
    given = {name: value for name, value in (*defaults.items(), *flags.items()) if value is not None}
    SamplingParams(**NO_LENGTH_LIMIT | given)
    return given


def overridden_max_tokens(options: argparse.Namespace | EngineConfig) -> int | None:
    """`max_new_tokens` of `--override-generation-config`. The commands ignore the value in the model's own file."""
    overrides = getattr(options, "override_generation_config", None)
    return overrides.get("max_new_tokens") if isinstance(overrides, dict) else None


def declared_options(options: type) -> list[tuple[Field[Any], Any]]:
    """Each option of a dataclass, and its type without `| None`."""
    hints = get_type_hints(options)
    kinds = {name: get_args(hint)[0] if type(None) in get_args(hint) else hint for name, hint in hints.items()}
    return [(option, kinds[option.name]) for option in fields(options) if option.metadata]


def add_options(
    parser: argparse.ArgumentParser, title: str, options: type, listed: Container[str] | None = None
) -> None:
    group = parser.add_argument_group(title)
    for option, kind in declared_options(options):
        help = option.metadata["help"] + ("" if option.default in (None, False) else f" Default: {option.default}.")
        if option.name != "model":
            _add_option(group, option.name, kind, argparse.SUPPRESS if listed and option.name not in listed else help)


def _add_option(group: Any, name: str, kind: Any, help: str, dest: str | None = None) -> None:
    settings: dict[str, Any]
    if kind is bool:
        settings = {"action": argparse.BooleanOptionalAction}
    elif get_origin(kind) is Literal:
        settings = {"choices": get_args(kind), "type": type(get_args(kind)[0])}
    elif name == "reasoning_parser":  # plugins add choices, even while the flags are read
        settings = {"choices": installed().reasoning_parsers.keys()}
    elif get_origin(kind) is Sequence:
        settings = {"nargs": "+", "metavar": "TEXT"}
    elif get_origin(kind) is Mapping:
        settings = {"type": json_or_text, "metavar": "JSON"}
    else:
        settings = {"type": size if kind is int else kind, "metavar": {int: "N", float: "X"}.get(kind, "TEXT")}
    flags = [flag_name(name), *OTHER_SPELLINGS.get(name, ())]
    with suppress(argparse.ArgumentError):  # the command already has a flag of this name
        group.add_argument(*flags, dest=dest, default=argparse.SUPPRESS, help=help.replace("%", "%%"), **settings)


def size(word: str) -> int | str:
    """A whole number. As in vLLM, 32k is 32,000 and 32K is 32,768. The word "auto" is left for the option to check."""
    if match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgKMG])", word):
        return round(float(match[1]) * SIZE_SUFFIXES[match[2]])
    return word if word == "auto" else int(word)
