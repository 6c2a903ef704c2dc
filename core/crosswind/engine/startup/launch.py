"""Decides everything about an engine before it touches the device: backend, model, dtype and limits."""

import time
from dataclasses import dataclass, field, replace
from typing import Any

from crosswind.backend import Capabilities, Executor, Feature, GatedDeltaSpec, Setup
from crosswind.backend.registry import Registry, installed
from crosswind.config import DTYPE_ALIASES, EngineConfig
from crosswind.distributed import ShardedExecutor
from crosswind.distributed.external import LockstepExecutor, on_own_device, rank_executor
from crosswind.engine.embeddings import Head
from crosswind.engine.startup.chosen_model import ChosenModel
from crosswind.engine.startup.devices import ChosenBackend, check_features, choose_backend
from crosswind.engine.startup.head_choice import choose_head, head_files
from crosswind.engine.startup.model_choice import BackendSupport, choose_draft, choose_model
from crosswind.engine.startup.parallelism import check_parallel_sizes, with_expert_parallelism
from crosswind.engine.startup.pooling_choice import load_head
from crosswind.engine.startup.vision_choice import ChosenVision, choose_vision, fetch_tower
from crosswind.log import configure_logging, logger
from crosswind.models.classifier import Classifier
from crosswind.weights.finding import ModelFiles

MIN_LOGIT_ROWS = 256  # so that scoring a prompt is not slow where few requests run at once
MAX_DEFAULT_RECURRENT_SEQS = 256
"""Each running request holds tens of MiB of state, so more seldom fit, and their logits would take the cache's room."""


@dataclass(frozen=True)
class Launch:
    """Everything that is needed to start an engine, with each default decided."""

    device: str
    setup: Setup
    capabilities: Capabilities
    executor: Executor[Any]
    """It has not yet touched the device."""
    prefix_caching: bool
    chunked_prefill: bool
    generation_config: dict[str, Any]
    began: float
    draft: "Launch | None" = None
    """The draft model, on the same device and with the same blocks and limits."""
    classifier: Classifier | None = None
    head: Head | None = None
    """The classifier's."""
    images: ChosenVision = field(default_factory=ChosenVision)


def prepare(
    config: EngineConfig, registry: Registry | None = None, allow_fallback: bool = True, with_weights: bool = True
) -> Launch:
    """Choose the device, check the options against it and the model, and only then download weights.

    Without `with_weights`, none is downloaded or read. The result then describes an engine, but cannot start one.
    """
    began = time.perf_counter()
    configure_logging()
    registry = registry or installed()
    choice = choose_backend(config, registry, allow_fallback)
    files = ModelFiles(config)
    choice = choice.for_model(files.config)
    capabilities = choice.capabilities
    support = BackendSupport(choice.backend.contract_version, capabilities.features, capabilities.own_family)
    model = choose_model(config, files, registry, support)
    draft_head_files = head_files(model)
    draft = None if draft_head_files else choose_draft(model, registry, support)
    images = choose_vision(model, capabilities)
    max_model_len = _max_model_len(config, model, draft)
    model, draft = model.within(max_model_len), draft.within(max_model_len) if draft else None
    for each in filter(None, (model, draft)):
        check_features(each, choice)
    model = with_expert_parallelism(model, choice)
    check_parallel_sizes(model)
    draft_head = choose_head(model, draft_head_files, choice, registry) if draft_head_files else None

    prefix_caching, chunked_prefill = (
        _switch(name, config, model, choice) for name in ("enable_prefix_caching", "enable_chunked_prefill")
    )
    max_tokens = _max_step_tokens(config, choice, shortest=1 if chunked_prefill else max_model_len)
    max_num_seqs = min(config.max_num_seqs or _default_max_num_seqs(model, choice), max_tokens)
    dtype, block_size = _dtype(config.dtype, model.files.dtype, choice), _block_size(config, choice)
    images, head = images.within(max_model_len, max_tokens), None
    if with_weights:
        model, head = load_head(model)
        if draft_head and draft_head_files:
            draft_head_files.fetch_weights(draft_head.storage.skipped)
        model.files.fetch_weights(model.storage.skipped)
        images = fetch_tower(images, model.files)
    # With prompt logprobs, an image that cannot be cut into chunks takes a row of logits for each of its tokens.
    whole_image = images.vision.max_tokens if images.vision and images.vision.bidirectional_layers else 0
    setup = Setup(
        options=choice.options,
        dtype=dtype,
        block_size=block_size,
        max_model_len=max_model_len,
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=max_tokens,
        max_logit_rows=min(max(max_num_seqs, MIN_LOGIT_ROWS, whole_image), max_tokens),
        split_cache=_splits_cache(model, bool(draft or draft_head), choice),
        draft_head=draft_head,
        vision=images.vision,
        **_model_fields(model),
    )
    if config.distributed_executor_backend == "external_launcher":
        setup = on_own_device(setup, capabilities)
    launch = Launch(
        device=choice.backend.name,
        setup=setup,
        capabilities=capabilities,
        executor=_executor(setup, choice),
        prefix_caching=prefix_caching,
        chunked_prefill=chunked_prefill,
        generation_config=model.files.generation_config,
        began=began,
        classifier=model.classifier,
        head=head,
        images=images,
    )
    if draft and with_weights:
        draft.files.fetch_weights(draft.storage.skipped)
    return _with_draft(launch, draft, choice) if draft else launch


def _model_fields(model: ChosenModel) -> dict[str, Any]:
    """The fields of `Setup` that describe the model."""
    return {
        "config": model.config,
        "folder": model.files.folder,
        "whole": model.spec,
        "storage": model.storage,
        "model_config": model.files.config,
        "architecture": model.architecture,
        "windows": model.windows,
        "weight_format": model.weight_format,
        "quantisation": model.files.quantisation,
        "pooling": model.pooling,
        "ranks": model.config.tensor_parallel_size,
        "stages": model.config.pipeline_parallel_size,
    }


def _splits_cache(model: ChosenModel, has_draft: bool, choice: ChosenBackend) -> bool:
    """Splitting frees the blocks behind windows. A draft model or head shares the first table, and needs it all."""
    if model.architecture != "decoder" or Feature.CACHE_GROUPS not in choice.capabilities.features:
        return False
    windows = {layer.mixer.window for layer in model.spec.layers if not isinstance(layer.mixer, GatedDeltaSpec)}
    return any(windows) and not (has_draft and None not in windows)


def _executor(setup: Setup, choice: ChosenBackend) -> Executor[Any]:
    executor = choice.backend.executor(setup)
    if setup.world_size == 1:
        return executor
    if setup.config.runs_in_lockstep:
        return rank_executor(choice.backend, setup, executor.collectives)
    return ShardedExecutor(choice.backend.name, setup, choice.capabilities, type(executor))


def _with_draft(launch: Launch, draft: ChosenModel, choice: ChosenBackend) -> Launch:
    """A draft model is never sharded: beside a sharded one, it runs whole in the first rank's process."""
    setup = replace(launch.setup, split_cache=False, vision=None, **_model_fields(draft))
    if isinstance(target := launch.executor, ShardedExecutor | LockstepExecutor):
        executor = target.draft_executor(setup)
    else:
        executor = choice.backend.executor(setup)
    return replace(launch, draft=replace(launch, setup=setup, executor=executor))


def _switch(name: str, config: EngineConfig, model: ChosenModel, choice: ChosenBackend) -> bool:
    """A feature that reads cached tokens during prefill: on where it can be, and refused where it cannot."""
    asked: bool | None = getattr(config, name)
    if model.pooling and model.pooling.whole_prompts:
        obstacle = f"{config.model} embeds each prompt as a whole, so it cannot do {name}"
    elif not choice.capabilities.paged_prefill:
        obstacle = f"The {choice.backend.name} backend cannot do {name} as it is set up"
    else:
        return asked is not False
    if asked:
        raise ValueError(f"{obstacle}. Leave the option out.")
    return False


def _max_model_len(config: EngineConfig, model: ChosenModel, draft: ChosenModel | None) -> int:
    length = config.max_model_len or model.default_length
    for each, role in ((model, "model"), (draft, "draft model")):
        if each and length > (limit := each.spec.max_positions):
            if config.max_model_len:
                raise ValueError(f"max_model_len is {length}, but the {role} reaches at most {limit} tokens.")
            logger.warning("max_model_len is lowered from %d to %d, which the %s reaches.", length, limit, role)
            length = limit
    return length


def _default_max_num_seqs(model: ChosenModel, choice: ChosenBackend) -> int:
    default = choice.capabilities.max_num_seqs
    return min(default, MAX_DEFAULT_RECURRENT_SEQS) if Feature.GATED_DELTA in model.spec.features else default


def _max_step_tokens(config: EngineConfig, choice: ChosenBackend, shortest: int) -> int:
    if config.max_num_batched_tokens is None:
        return max(choice.capabilities.max_num_batched_tokens, shortest)
    if config.max_num_batched_tokens < shortest:
        raise ValueError(
            "Without chunked prefill a whole prompt must fit in one step, but max_num_batched_tokens "
            f"({config.max_num_batched_tokens}) is below max_model_len ({shortest}). Raise the one or lower the other."
        )
    return config.max_num_batched_tokens


def _block_size(config: EngineConfig, choice: ChosenBackend) -> int:
    offered = choice.capabilities.block_sizes
    block_size = config.block_size or offered[0]
    if block_size not in offered:
        raise ValueError(f"block_size on {choice.backend.name} must be one of {sorted(offered)}, not {block_size}.")
    return block_size


def _dtype(asked: str, stored: str, choice: ChosenBackend) -> str:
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
