"""From what the user asked for to a running engine, in two parts: decide everything, then touch the device."""

import time
from dataclasses import dataclass
from typing import Any

from crosswind.backend import Capabilities, Executor, Setup
from crosswind.backend.registry import Registry, installed
from crosswind.config import DTYPE_ALIASES, EngineConfig
from crosswind.engine.block_manager import BlockManager
from crosswind.engine.devices import Choice, choose_backend
from crosswind.engine.engine import Engine
from crosswind.engine.messages import EngineInfo
from crosswind.engine.plan import Limits
from crosswind.engine.scheduler import Scheduler
from crosswind.log import logger, show_log
from crosswind.weights.hub import ModelFiles

GIB = 1 << 30
MIN_LOGIT_ROWS = 256  # so that scoring a prompt is not slow where few requests run at once


@dataclass(frozen=True)
class Launch:
    """An engine that is decided on but not started."""

    device: str
    setup: Setup
    capabilities: Capabilities
    executor: Executor[Any]
    prefix_caching: bool
    chunked_prefill: bool
    generation_config: dict[str, Any]
    began: float


def prepare(config: EngineConfig, registry: Registry | None = None, allow_fallback: bool = True) -> Launch:
    """Choose the device, check the options against it and the model, and only then download weights."""
    began = time.perf_counter()
    show_log()
    registry = registry or installed()
    choice = choose_backend(config, registry, allow_fallback)
    device, capabilities = choice.backend.name, choice.capabilities

    files = ModelFiles(config)
    model_type = files.config.get("model_type")
    if not isinstance(model_type, str) or model_type not in registry.families:
        known = ", ".join(sorted(registry.families))
        raise ValueError(f"{config.model} is of model_type {model_type!r}. Crosswind runs these: {known}.")
    family = registry.families[model_type]
    spec = family.describe(files.config)

    max_model_len = config.max_model_len or spec.max_positions
    if max_model_len > spec.max_positions:
        raise ValueError(
            f"max_model_len is {max_model_len}, but the model reaches at most {spec.max_positions} tokens."
        )
    block_size = config.block_size or capabilities.block_sizes[0]
    if block_size not in capabilities.block_sizes:
        raise ValueError(f"block_size on {device} must be one of {sorted(capabilities.block_sizes)}, not {block_size}.")
    if config.preemption_mode == "swap" and not capabilities.swap:
        raise ValueError(f"The {device} backend cannot swap. Use preemption_mode='recompute'.")
    prefix_caching, chunked_prefill = (
        _switch(name, config, choice) for name in ("enable_prefix_caching", "enable_chunked_prefill")
    )
    max_tokens = config.max_num_batched_tokens or capabilities.max_num_batched_tokens
    if not chunked_prefill and max_tokens < max_model_len:
        if config.max_num_batched_tokens:
            raise ValueError(
                f"Without chunked prefill a whole prompt must fit in one step, but max_num_batched_tokens "
                f"({max_tokens}) is below max_model_len ({max_model_len}). Raise the one or lower the other."
            )
        max_tokens = max_model_len
    max_num_seqs = min(config.max_num_seqs or capabilities.max_num_seqs, max_tokens)
    dtype = _dtype(config.dtype, files.dtype, choice)

    setup = Setup(
        config=config,
        options=choice.options,
        folder=files.fetch_weights(),
        whole=spec,
        storage=getattr(family, "storage", None) or family.modules,
        model_config=files.config,
        dtype=dtype,
        block_size=block_size,
        max_model_len=max_model_len,
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=max_tokens,
        max_logit_rows=min(max(max_num_seqs, MIN_LOGIT_ROWS), max_tokens),
    )
    executor = choice.backend.executor(setup)
    return Launch(
        device, setup, capabilities, executor, prefix_caching, chunked_prefill, files.generation_config, began
    )


def start(launch: Launch) -> Engine:
    """Load the model and size the cache. Call it on the thread that will run the engine."""
    try:
        return _start(launch)
    except BaseException:
        launch.executor.close()
        raise


def _start(launch: Launch) -> Engine:
    setup, config, executor, capabilities = launch.setup, launch.setup.config, launch.executor, launch.capabilities
    executor.load()
    weight_bytes, block_bytes = executor.runner.weight_bytes, executor.cache.bytes_per_block
    num_blocks = (
        config.num_gpu_blocks_override or (config.kv_cache_memory_bytes or executor.cache_budget()) // block_bytes
    )
    max_model_len = _fit_context(setup, num_blocks)
    num_host_blocks = int(config.swap_space * GIB) // block_bytes if config.preemption_mode == "swap" else 0
    # Host blocks may be pinned, so none are set aside beyond what all the running requests could hold.
    num_host_blocks = min(num_host_blocks, setup.max_num_seqs * -(-max_model_len // setup.block_size))
    executor.allocate(num_blocks, num_host_blocks)

    limits = Limits(
        max_model_len=max_model_len,
        max_num_seqs=setup.max_num_seqs,
        max_tokens=setup.max_num_batched_tokens,
        max_logit_rows=setup.max_logit_rows,
        chunked_prefill=launch.chunked_prefill,
        mixed_batches=capabilities.mixed_batches,
        paged_prefill=capabilities.paged_prefill,
    )
    blocks = BlockManager(setup.block_size, num_blocks, num_host_blocks)
    scheduler = Scheduler(limits, blocks, config.scheduling_policy == "priority", launch.prefix_caching)
    info = EngineInfo(
        device=launch.device,
        dtype=setup.dtype,
        vocab_size=setup.spec.vocab_size,
        max_model_len=max_model_len,
        block_size=setup.block_size,
        num_blocks=num_blocks,
        num_host_blocks=num_host_blocks,
        prefix_caching=launch.prefix_caching,
        scores_prompts=capabilities.paged_prefill,
        generation_config=launch.generation_config,
    )
    logger.info("%s on %s in %s: %.2f GiB of weights.", config.model, info.device, info.dtype, weight_bytes / GIB)
    logger.info(
        f"KV cache: {num_blocks * block_bytes / GIB:.2f} GiB, in {num_blocks:,} device blocks of {setup.block_size} "
        f"tokens, and {num_host_blocks:,} host blocks. Maximum concurrency at {max_model_len:,} tokens a request: "
        f"{num_blocks * setup.block_size / max_model_len:.1f}."
    )
    logger.info("The engine is ready after %.1f s.", time.perf_counter() - launch.began)
    steps_in_flight = {None: capabilities.steps_in_flight, True: 2, False: 1}[config.async_scheduling]
    return Engine(info, scheduler, executor, steps_in_flight)


def _switch(name: str, config: EngineConfig, choice: Choice) -> bool:
    """A feature that reads cached tokens during prefill: on where the backend can, and refused where it cannot."""
    asked: bool | None = getattr(config, name)
    if asked and not choice.capabilities.paged_prefill:
        raise ValueError(f"The {choice.backend.name} backend cannot do {name} as it is set up. Leave the option out.")
    return choice.capabilities.paged_prefill if asked is None else asked


def _dtype(asked: str, stored: str, choice: Choice) -> str:
    offered = choice.capabilities.dtypes
    if asked == "auto":
        wanted = "float16" if stored == "float32" and choice.backend.accelerator else stored
        return next(dtype for dtype in (wanted, "float16", *offered) if dtype in offered)
    dtype = DTYPE_ALIASES.get(asked, asked)
    if dtype not in offered:
        raise ValueError(
            f"This {choice.backend.name} device has no {dtype}. Set dtype to one of: {', '.join(offered)}."
        )
    return dtype


def _fit_context(setup: Setup, num_blocks: int) -> int:
    """One request of the greatest length must fit in the cache alone, or it could wait for ever."""
    capacity = num_blocks * setup.block_size
    remedy = "Give it more memory with gpu_memory_utilization or kv_cache_memory_bytes"
    if capacity >= setup.max_model_len:
        return setup.max_model_len
    if capacity <= 0:
        raise ValueError(
            f"There is no room for a KV cache. {remedy}, "
            "or lower max_num_batched_tokens, max_num_seqs or max_model_len."
        )
    if setup.config.max_model_len:
        raise ValueError(
            f"max_model_len is {setup.max_model_len}, but the KV cache holds {capacity} tokens. "
            f"{remedy}, or set max_model_len to at most {capacity}."
        )
    logger.warning("max_model_len is lowered from %d to %d, which the KV cache holds.", setup.max_model_len, capacity)
    return capacity
