"""Builds the engine that `prepare` has configured: loads the model, sizes the KV cache, and connects the parts."""

import time
from functools import partial

from crosswind.backend import Feature
from crosswind.engine.block_manager import BlockManager
from crosswind.engine.cache_config import CacheConfig
from crosswind.engine.embeddings import EmbeddingCallback
from crosswind.engine.engine import Engine
from crosswind.engine.messages import EngineInfo
from crosswind.engine.pipeline import PipelineScheduler
from crosswind.engine.scheduler import Scheduler
from crosswind.engine.scheduler_config import SchedulerConfig
from crosswind.engine.sleep import SleepManager
from crosswind.engine.speculation.decoder import Proposer, SpeculativeDecoder
from crosswind.engine.speculation.draft_model import DraftModelProposer
from crosswind.engine.speculation.head import HeadProposer
from crosswind.engine.speculation.ngram import NgramProposer
from crosswind.engine.startup.cache_size import GIB, max_blocks, size_cache
from crosswind.engine.startup.launch import Launch
from crosswind.engine.startup.vision_choice import load_tower, text_only
from crosswind.engine.step_callback import StepCallback
from crosswind.log import logger
from crosswind.models.adapter_targets import adapter_targets
from crosswind.models.classifier import TokenHead
from crosswind.vllm_options import NGRAM

STREAMING_PREFILL_SHARE = 1 / 4  # of the tokens in a full step


def start(launch: Launch) -> Engine:
    """Load the model and size the cache. Call it on the thread that will run the engine."""
    try:
        return _start(launch)
    except BaseException:
        if launch.draft:
            launch.draft.executor.close()
        launch.executor.close()
        raise


def _start(launch: Launch) -> Engine:
    setup, config, capabilities = launch.setup, launch.setup.config, launch.capabilities
    info, cache = load_and_allocate(launch)
    scheduler_config = SchedulerConfig(
        max_model_len=info.max_model_len,
        max_num_seqs=setup.max_num_seqs,
        max_num_batched_tokens=setup.max_num_batched_tokens,
        max_logit_rows=setup.max_logit_rows,
        max_prefill_tokens_while_streaming=_streaming_prefill_tokens(launch),
        priority_scheduling=config.scheduling_policy == "priority",
        prefix_caching=launch.prefix_caching,
        chunked_prefill=launch.chunked_prefill,
        mixed_batches=capabilities.mixed_batches,
        paged_prefill=capabilities.paged_prefill,
        lockstep=config.runs_in_lockstep,
        stages=setup.stages,
    )
    scheduler = (Scheduler if setup.stages == 1 else PipelineScheduler)(scheduler_config, BlockManager(cache))
    steps_in_flight = {None: min(capabilities.steps_in_flight, 2), True: 2, False: 1}[config.async_scheduling]
    steps_in_flight = max(steps_in_flight, setup.stages)
    logger.info("The engine is ready after %.1f s.", time.perf_counter() - launch.began)
    engine = Engine(info, scheduler, launch.executor, steps_in_flight, config.max_loras, _callbacks(launch, scheduler))
    executors = [each.executor for each in (launch, launch.draft) if each]
    engine.sleep_manager = SleepManager(info, setup, executors, partial(_allocate, launch, cache))
    return engine


def _streaming_prefill_tokens(launch: Launch) -> int | None:
    """A user who sets max_num_batched_tokens has chosen the length of a step, with or without streams."""
    if launch.setup.config.max_num_batched_tokens or not (launch.chunked_prefill and launch.capabilities.mixed_batches):
        return None
    return int(launch.setup.max_num_batched_tokens * STREAMING_PREFILL_SHARE)


def load_and_allocate(launch: Launch) -> tuple[EngineInfo, CacheConfig]:
    setup, config, executor = launch.setup, launch.setup.config, launch.executor
    executor.load()
    weight_bytes, block_bytes = executor.weight_bytes, executor.bytes_per_block
    if draft := launch.draft and launch.draft.executor:
        draft.load()  # before the cache is sized, so that its weights' memory is accounted for
        weight_bytes += draft.weight_bytes
        block_bytes += draft.bytes_per_block
    images = load_tower(launch.images, executor)
    try:
        cache, max_model_len = size_cache(launch, block_bytes)
    except ValueError as error:
        if not images.vision or config.kv_cache_memory_bytes or config.num_gpu_blocks_override:
            raise
        executor.unload_tower()
        cache, max_model_len = size_cache(launch, block_bytes)
        images = text_only(f"The vision tower leaves too little memory for the cache. {error}")
    _allocate(launch, cache)

    logger.info("%s on %s in %s: %.2f GiB of weights.", config.model, launch.device, setup.dtype, weight_bytes / GIB)
    if block_bytes:
        logger.info(
            f"KV cache: {cache.num_blocks * block_bytes / GIB:.2f} GiB, in {cache.num_blocks:,} device blocks of "
            f"{setup.block_size} tokens, and {cache.num_host_blocks:,} host blocks. Maximum concurrency at "
            f"{max_model_len:,} tokens a request: {cache.num_blocks / max_blocks(cache, max_model_len):.1f}."
        )
    if cache.num_states:
        logger.info(
            f"Recurrent state: {cache.num_states * executor.bytes_per_state / GIB:.2f} GiB, in {cache.num_states:,} "
            f"slots, for up to {cache.max_running(setup.max_num_seqs):,} running requests and the prefix cache."
        )
    reads_lm_head = launch.classifier and isinstance(launch.classifier.head, TokenHead)  # on the host, without adapters
    lora_vocabulary = Feature.LORA_VOCABULARY in launch.capabilities.features and not reads_lm_head
    # Per-layer embeddings are looked up by token id, which given embeddings lack.
    is_decoder = setup.architecture == "decoder" and not launch.capabilities.own_family
    reads_ids = setup.whole.features & {Feature.LAYER_INPUTS, Feature.NGRAM_EMBEDDINGS}
    takes_embeddings = is_decoder and Feature.MEDIA in launch.capabilities.features and not reads_ids
    info = EngineInfo(
        device=launch.device,
        dtype=setup.dtype,
        vocab_size=setup.spec.vocab_size,
        max_model_len=max_model_len,
        block_size=setup.block_size,
        num_blocks=cache.num_blocks,
        num_host_blocks=cache.num_host_blocks,
        num_states=cache.num_states,
        num_host_states=cache.num_host_states,
        prefix_caching=launch.prefix_caching,
        scores_prompts=launch.capabilities.paged_prefill,
        generation_config=launch.generation_config,
        features=launch.capabilities.features,
        pooling=setup.pooling,
        classifier=launch.classifier,
        reads_token_types=getattr(getattr(executor, "runner", None), "reads_token_types", False),
        adapter_targets=adapter_targets(setup.whole, setup.storage, lora_vocabulary) if config.enable_lora else None,
        vision=images.info,
        why_no_images=images.why_not,
        embedding_size=setup.whole.hidden_size if takes_embeddings else 0,
    )
    return info, cache


def _allocate(launch: Launch, cache: CacheConfig) -> None:
    if cache.num_states:
        launch.executor.allocate_states(cache.num_states, cache.num_host_states)
    launch.executor.allocate(cache.num_blocks, cache.num_host_blocks)
    if launch.draft:
        launch.draft.executor.allocate(cache.num_blocks, 0)


def _callbacks(launch: Launch, scheduler: Scheduler) -> list[StepCallback]:
    setup, config = launch.setup, launch.setup.config
    if setup.pooling:
        return [EmbeddingCallback(scheduler, launch.head)]
    proposer: Proposer
    if launch.draft:
        relative_size = launch.draft.executor.weight_bytes / max(launch.executor.weight_bytes, 1)
        proposer = DraftModelProposer(launch.draft.executor, relative_size, scheduler)
    elif setup.draft_head:
        proposer = HeadProposer(launch.executor, setup)
    elif config.speculative_model == NGRAM:
        proposer = NgramProposer(config.ngram_prompt_lookup_min, config.ngram_prompt_lookup_max)
    else:
        return []
    return [SpeculativeDecoder(proposer, scheduler, config.max_drafts, launch.capabilities.max_speculating_seqs)]
