"""How vLLM's users write options: those that Crosswind ignores, those that it refuses, and other spellings.

Nothing is ignored in silence: it gets a warning, or an error if it affects results.
"""

import functools
import numbers
import operator
import os
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from crosswind.checks import is_among, real
from crosswind.log import configure_logging, logger

NGRAM = "[ngram]"
"""The `speculative_model` that drafts by n-gram lookup."""
MTP = "[mtp]"
"""The `speculative_model` that drafts with the model's own multi-token-prediction head."""
MTP_METHODS = ("mtp", "deepseek_mtp", "glm4_moe_mtp", "glm4_moe_lite_mtp", "qwen3_5_mtp", "qwen3_next_mtp")
"""vLLM treats them alike, and takes the kind of head from the model."""

IGNORED_OPTIONS = frozenset(
    """
    aggregate_engine_logging all2all_backend all2all_timeout_seconds allow_deprecated_quantization
    async_scheduling_depth attention_backend attention_config cache_aware_admission_threshold
    cache_aware_admission_window collect_detailed_traces compilation_config cp_kv_cache_interleave_size
    cpu_distributed_timeout_seconds cpu_offload_params cuda_graph_sizes cudagraph_capture_sizes cudagraph_metrics
    custom_histogram_buckets data_parallel_coordinator_startup_timeout_seconds dbo_decode_token_threshold
    dbo_prefill_token_threshold dbo_schedule dcp_comm_backend dcp_kv_cache_interleave_size dcp_q_replicate
    disable_async_output_proc disable_cascade_attn disable_chunked_mm_input disable_custom_all_reduce
    disable_hybrid_kv_cache_manager disable_log_requests disable_log_stats disable_logprobs_during_spec_decoding
    disable_mm_preprocessor_cache disable_nccl_for_dp_synchronization distributed_timeout_seconds dp_sync_interval
    elastic_ep_max_dp_size enable_batch_sharded_sampling enable_cumem_allocator enable_dbo enable_ep_weight_filter
    enable_eplb enable_extensible_kv_cache enable_flashinfer_autotune enable_hc_sp enable_layerwise_nvtx_tracing
    enable_log_requests enable_logging_iteration_details enable_lora_embedding_modules
    enable_mamba_cache_stochastic_rounding enable_mamba_shared_prefix_checkpoint enable_mfu_metrics
    enable_mm_processor_stats enable_nccl_comm_suspend enable_prefill_hold enable_shm_tensor_arena encoder_cache_size
    eplb_config expert_placement_strategy fully_sharded_loras gdn_prefill_backend guided_decoding_backend
    ignore_patterns ir_op_priority jit_monitor_mode jit_monitor_verbose kda_decode_backend kda_prefill_backend
    kernel_config kv_cache_metrics kv_cache_metrics_sample kv_offloading_backend kv_offloading_size
    kv_sharing_fast_prefill linear_backend log_level logging_config long_prefill_token_threshold
    long_prefill_token_threshold_adaptive lora_extra_vocab_size lora_split_k_reduction mamba_backend mamba_block_size
    mamba_cache_dtype mamba_cache_mode mamba_cache_philox_rounds mamba_config mamba_prefill_backend
    mamba_ssm_cache_dtype mamba_ssu_algorithm master_addr master_port max_async_kv_loads_per_step
    max_context_len_to_capture max_cudagraph_capture_size max_expert_lora_rank max_long_partial_prefills
    max_lora_cls_labels max_num_active_seqs max_num_inflight_kv_loads max_num_partial_prefills max_num_scheduled_tokens
    max_parallel_loading_workers max_prompt_adapter_token max_prompt_adapters mm_device_do_normalize
    mm_encoder_attn_backend mm_encoder_fp8_scale_save_every_wrap mm_encoder_fp8_scale_save_margin mm_encoder_tp_mode
    mm_hasher_algorithm mm_ipc_gpu_memory_gb mm_processor_cache_gb mm_processor_cache_type mm_processor_device
    mm_shm_cache_buffer_name mm_shm_cache_max_object_size_mb mm_tensor_ipc model_loader_extra_config moe_backend
    monokernel multi_step_stream_outputs num_lookahead_slots num_scheduler_steps numa_bind numa_bind_cpus
    numa_bind_nodes offload_backend offload_group_size offload_num_in_group offload_params offload_prefetch_step
    optimization_level per_request_spec_decode_metrics performance_mode pp_microbatch_min_tokens prefill_hold_max_wait
    prefill_hold_ttft_weight prefill_schedule_interval prefix_cache_retention_interval prefix_caching_hash_algo
    prefix_match_unit profiler_config pt_load_map_location ray_workers_use_nsight release_weight_page_cache
    renderer_num_workers replayssm_buffer_len safetensors_load_strategy safetensors_prefetch_block_size
    safetensors_prefetch_num_threads scheduler_delay_factor scheduler_reserve_full_isl served_model_name
    show_hidden_metrics_for_version shuffle_safetensors_files shutdown_timeout skip_mm_profiling sleep_mode_backend
    sleep_mode_offload_cudagraph sparse_indexer_topk_backend specialize_active_lora speculative_disable_by_batch_size
    speculative_disable_mqa_scorer speculative_draft_tensor_parallel_size speculative_max_model_len stream_interval
    swa_bounded_replay tokenizer_pool_extra_config tokenizer_pool_size tokenizer_pool_type
    typical_acceptance_sampler_posterior_alpha typical_acceptance_sampler_posterior_threshold ubatch_size use_replayssm
    use_tqdm_on_load use_v2_block_manager video_pruning_method watchdog_config watermark worker_use_ray
    """.split()  # noqa: SIM905
)
"""vLLM's tuning options that affect neither results nor security."""

EMPTY_VALUES: tuple[Any, ...] = (False, "", [], {})
_OFF_WHEN_EMPTY = frozenset(
    """
    aux_output_config chat_template chat_template_config checkpoint_prepare_on_startup data_parallel_address
    data_parallel_external_lb data_parallel_hybrid_lb data_parallel_multi_port_external_lb data_parallel_rank
    data_parallel_rpc_port data_parallel_size_local data_parallel_start_rank default_mm_loras device_ids
    diffusion_config ec_events_config ec_manager_config ec_transfer_config enable_elastic_ep enable_fault_tolerance
    enable_lora_bias enable_mixed_moe_lora_format enable_mm_embeds enable_moe_shared_loras enable_return_routed_experts
    enable_tower_connector_lora enable_trace_replay engram_config fail_on_environ_validation fault_tolerance_config
    hf_config_path interleave_mm_strings io_processor_plugin kv_cache_dtype_skip_layers kv_events_config
    kv_transfer_config logits_processor_pattern long_lora_scaling_factors lora_target_modules masked_token_ids
    max_num_queued_reqs max_num_queued_tokens media_io_kwargs mm_encoder_attn_dtype mm_encoder_fp8_scale_path
    mm_encoder_fp8_scale_save_path mm_encoder_only model_class_overrides model_share_config model_weights
    otlp_traces_endpoint override_neuron_config qlora_adapter_name_or_path quantization_config quantization_param_path
    reasoning_config reasoning_parser reasoning_parser_plugin return_sampling_mask scheduler_cls
    sleep_preserve_parameter_names speculative_model_quantization use_fp64_gumbel video_pruning_rate watermark_config
    weight_transfer_config worker_extension_cls
    """.split()  # noqa: SIM905
)
UNSUPPORTED_OPTIONS: Mapping[str, tuple[Any, ...]] = {
    "additional_config": ({},),
    "calculate_kv_scales": (False,),
    "config_format": ("auto", "hf"),
    "data_parallel_backend": ("mp",),
    "data_parallel_size": (1,),
    "decode_context_parallel_size": (1,),
    "disable_sliding_window": (False,),
    "logits_processors": ([],),
    "lora_dtype": ("auto",),
    "nnodes": (1,),
    "node_rank": (0,),
    "override_pooler_config": ({},),
    "pooler_config": ({},),
    "prefill_context_parallel_size": (1,),
    "spec_decoding_acceptance_method": ("rejection_sampler",),
    "structured_outputs_config": ({}, *({"backend": name} for name in ("auto", "guidance", "outlines", "xgrammar"))),
    "worker_cls": ("auto",),
    **dict.fromkeys(sorted(_OFF_WHEN_EMPTY), EMPTY_VALUES),
}
"""vLLM's options for features that Crosswind lacks, each with the values that leave the feature off."""

SPECULATION_SHORTHANDS = {"spec_method": "method", "spec_model": "model", "spec_tokens": "num_speculative_tokens"}
"""Options that each stand for a key of `speculative_config`."""

IGNORED_ADDITIONAL_KEYS = frozenset(
    """
    SLO_limits_for_dynamic_batch ascend_compilation_config ascend_fusion_config ascend_log_path ascend_scheduler_config
    c8_enable_reshape_optim chunked_prefill_for_mla dp_allreduce_on_npu draft_window_size dump_config dump_config_path
    dynamic_eplb dynamic_spec_config enable_async_exponential enable_balance_scheduling enable_cpu_binding enable_dsa_cp
    enable_flashcomm1 enable_flashcomm2_parallel_size enable_fused_mc2 enable_kv_nz enable_matmul_allreduce
    enable_mc2_hierarchy_comm enable_mlapo enable_multistream_moe enable_prefill_mc2 enable_reduce_sample
    enable_shared_expert_dp enable_sleep_mode_extra_cleanup enable_transpose_kv_cache_by_block enable_weight_nz_layout
    eplb_config expert_map_path finegrained_tp_config layer_sharding lmhead_tensor_parallel_size mega_moe_max_tokens
    mix_placement msmonitor_use_daemon multistream_dsv4_dsa_overlap multistream_overlap_gate
    multistream_overlap_shared_expert npugraph_ex_config oproj_tensor_parallel_size pa_shape_list profiling_chunk_config
    recompute_scheduler_enable refresh scheduler_config torchair_graph_config weight_nz_mode weight_prefetch_config
    xlite_graph_config hamming_sparse.sparse_json_location rejection_sampler_config.posterior_alpha
    rejection_sampler_config.posterior_threshold rl_config.enabled rl_config.sleep_mode_extra_cleanup
    """.split()  # noqa: SIM905
)
"""The tuning keys of vllm-ascend's `additional_config`. A dot leads into an object."""
REFUSED_ADDITIONAL_KEYS = {
    "enable_hamming_sparse": "sparse attention",
    "enable_sparse_c8": "an int8 KV cache",
    "enable_sparse_li_c8": "an int8 KV cache",
    "enable_sparse_sfa_c8": "an int8 KV cache",
    "hamming_sparse.enabled": "sparse attention",
    "rejection_sampler_config.enable_block_verify": "another rule for accepting drafts",
    "rejection_sampler_config.enable_entropy_verify": "another rule for accepting drafts",
    "rl_config.enable_batch_invariant": "logits that do not depend on the batch",
    "rl_config.enable_training_consistency": "the attention kernel of training",
}
"""Those that affect results unless they are false, each with what it asks for."""

VARIABLE_PREFIX = "VLLM_"
READ_VARIABLES = ("ALLOW_RUNTIME_LORA_UPDATING", "API_KEY", "LOGGING_LEVEL", "MAX_IMAGE_PIXELS", "USE_MODELSCOPE")
PIXELS_VARIABLE = "VLLM_MAX_IMAGE_PIXELS"
REFUSED_VARIABLES = {
    "BATCH_INVARIANT": (("0", "false"), "Here the last bits of a logit may depend on the batch."),
    "ENFORCE_STRICT_TOOL_CALLING": (("1", "true"), "Here a strict or forced tool call always follows its schema."),
    "MODEL_REDIRECT_PATH": ((), "Give the folder itself as the model."),
}
"""vLLM's variables that affect results, each with the values that ask for nothing, and what holds instead."""
VARIABLE_FLAGS = {
    "CPU_KVCACHE_SPACE": "--kv-cache-memory-bytes",
    "EXECUTE_MODEL_TIMEOUT_SECONDS": "--step-timeout",
    "HTTP_MAX_REQUEST_BODY_SIZE": "--max-body-bytes",
    "MAX_COMPLETION_PROMPTS": "--max-prompts",
    "MAX_N_SEQUENCES": "--max-n",
    "MAX_NUM_BAD_WORDS": "--max-stops",
    "MAX_STOP_STRINGS": "--max-stops",
}
"""vLLM's variables that set a limit, each with the flag that sets it here."""


@functools.cache  # once in a process, however many engines it starts
def warn_ignored(names: str, advice: str = "") -> None:
    configure_logging()
    logger.warning("No effect in Crosswind: %s.%s", names, advice and f" {advice}")


def check_vllm_environment() -> None:
    """It never prints a value, which may be a secret."""
    ignored = []
    for variable, value in sorted(os.environ.items()):
        name = variable.removeprefix(VARIABLE_PREFIX)
        if name == variable or name in READ_VARIABLES or not value.strip():
            continue
        if name not in REFUSED_VARIABLES:
            ignored.append(variable + (f" (use {VARIABLE_FLAGS[name]})" if name in VARIABLE_FLAGS else ""))
            continue
        harmless, advice = REFUSED_VARIABLES[name]
        if value.strip().lower() not in harmless:
            raise ValueError(f"Crosswind does not support {variable}, which affects results. Unset it. {advice}")
    if ignored:
        warn_ignored(", ".join(ignored))


def environment_options() -> dict[str, Any]:
    """The options that vLLM's variables set, unless the user gives them."""
    if not (pixels := os.environ.get(PIXELS_VARIABLE, "").strip()):
        return {}
    if not pixels.isdecimal():
        raise ValueError(f"{PIXELS_VARIABLE} must be a whole number of pixels, such as 50000000.")
    return {"max_image_pixels": int(pixels)}


def split_options(options: Mapping[str, Any], known: Collection[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the `known` options as built-in values, and the remaining ones, which a backend may claim."""
    recognised, others, ignored = {}, {}, []
    for name, value in _without_shorthands(options).items():
        if name in known:
            if not _means_default(name, value):
                recognised[name] = _to_builtin(name, value)
        elif name in IGNORED_OPTIONS:
            if value is not None:
                ignored.append(name)
        elif name == "hf_token":
            if not (value is None or value is True):  # never print the value: it is a secret
                raise ValueError("Crosswind does not take hf_token. Set HF_TOKEN in the environment.")
        elif name == "additional_config" and value is not None:
            ignored += (f"{key} in {name}" for key in _ignored_additional_keys(value))
        elif name not in UNSUPPORTED_OPTIONS:
            others[name] = value
        elif value is not None and not is_among(value, UNSUPPORTED_OPTIONS[name]):
            if name in ("data_parallel_size", "data_parallel_backend"):
                raise ValueError(f"Only the server, batch jobs and AsyncLLM run replicas. Leave out {name}={value!r}.")
            raise ValueError(f"Crosswind does not support {name}={value!r}. Leave the option out.")
        elif name == "structured_outputs_config" and value:  # it names a backend, and llguidance is the only one
            ignored.append(name)
    if ignored:
        warn_ignored(", ".join(ignored))
    return recognised, others


def speculation_options(entries: Mapping[str, Any], model: str) -> dict[str, Any]:
    """The options that a `speculative_config` for this model stands for."""
    names = {
        "model": "speculative_model",
        "num_speculative_tokens": "num_speculative_tokens",
        "prompt_lookup_max": "ngram_prompt_lookup_max",
        "prompt_lookup_min": "ngram_prompt_lookup_min",
    }
    tuning = ("disable_by_batch_size", "draft_tensor_parallel_size", "enforce_eager", "max_model_len")
    given = {key: value for key, value in entries.items() if value is not None and key not in tuning}
    if ignored := [f"{key} in speculative_config" for key in tuning if entries.get(key) is not None]:
        warn_ignored(", ".join(ignored))
    method = given.pop("method", None)
    if not is_among(method, (None, "ngram", "draft_model", "eagle3", *MTP_METHODS)):
        methods = "'mtp', 'eagle3', 'ngram' or 'draft_model'"
        raise ValueError(f"The method of speculative_config must be {methods}, not {method!r}.")
    if method in MTP_METHODS:
        if not is_among(_to_builtin("model", given.get("model", model)), (model, MTP)):
            raise ValueError("An MTP head is part of the model's own checkpoint. Leave out `model` beside that method.")
        given["model"] = MTP
    if method == "ngram":
        given.setdefault("model", NGRAM)
    if unknown := given.keys() - names.keys():
        raise ValueError(f"speculative_config takes method, {', '.join(names)}; not {unknown.pop()!r}.")
    return {names[key]: _to_builtin(names[key], value) for key, value in given.items()}


def _without_shorthands(options: Mapping[str, Any]) -> dict[str, Any]:
    rest = dict(options)
    entries = {
        key: value for name, key in SPECULATION_SHORTHANDS.items() if (value := rest.pop(name, None)) is not None
    }
    if entries and rest.get("speculative_config"):
        raise ValueError(f"Give either speculative_config or {', '.join(SPECULATION_SHORTHANDS)}, but not both.")
    return rest | {"speculative_config": entries} if entries else rest


def _ignored_additional_keys(entries: Any, prefix: str = "") -> Iterator[str]:
    """Raises for any other key that asks for something."""
    if not isinstance(entries, Mapping):
        raise ValueError(f"additional_config{prefix and '.' + prefix[:-1]} must be an object, not {entries!r:.80}.")
    known = (*IGNORED_ADDITIONAL_KEYS, *REFUSED_ADDITIONAL_KEYS)
    for key, value in ((f"{prefix}{key}", value) for key, value in entries.items() if value is not None):
        if key in IGNORED_ADDITIONAL_KEYS:
            yield key
        elif any(name.startswith(f"{key}.") for name in known):
            yield from _ignored_additional_keys(value, f"{key}.")
        elif key not in REFUSED_ADDITIONAL_KEYS:
            raise ValueError(
                f"Crosswind does not know {key:.80} in additional_config, which may affect results. Leave the key out."
            )
        elif not is_among(value, (False, 0)):
            raise ValueError(
                f"Crosswind does not support {key} in additional_config, which asks for "
                f"{REFUSED_ADDITIONAL_KEYS[key]}, and so affects results. Leave the key out."
            )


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
    if name == "enable_expert_parallel":  # it has always taken any value
        return bool(value)
    if name in ("dtype", "device"):
        return str(value).removeprefix("torch.")
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        number = operator.index(value) if isinstance(value, numbers.Integral) else real(value)
        return int(number) if number % 1 == 0 else number
    return value
