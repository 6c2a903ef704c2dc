"""Say whether a model runs here, its memory, and the context and concurrency that fit. No weights are downloaded."""

import argparse
import logging
import os
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from crosswind.backend.registry import installed
from crosswind.config import EngineConfig
from crosswind.engine.cache_config import CacheConfig
from crosswind.engine.messages import EngineInfo
from crosswind.engine.startup import Launch, prepare
from crosswind.engine.startup.cache_size import max_blocks
from crosswind.engine.startup.factory import load_and_allocate
from crosswind.entrypoints import flags
from crosswind.errors import DeviceError
from crosswind.log import configure_logging
from crosswind.runtime.dry_run import DryRunExecutor
from crosswind.weights.finding import ModelFiles
from crosswind.weights.formats.modelslim import ModelSlim
from crosswind.weights.sizes import knows_sizes

LISTED_OPTIONS = """
    device dtype quantization kv_cache_dtype tensor_parallel_size pipeline_parallel_size max_model_len max_num_seqs
    gpu_memory_utilization kv_cache_memory_bytes language_model_only model_impl revision trust_remote_code
""".split()  # noqa: SIM905
SHORTER_LENGTHS = (32768, 4096, 1024)
MEMORY_LIMIT_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")  # in a container
LABEL_WIDTH, TEXT_WIDTH = 14, 86

Lines = Iterator[tuple[str, str]]
"""Each has a label and a text."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="A Hugging Face model name, or a local folder.")
    parser.epilog = "It takes the engine's other flags too. The exit status is 1 if the model does not run."
    flags.add_engine_flags(parser, LISTED_OPTIONS)


def run(args: argparse.Namespace) -> int:
    configure_logging()
    config = EngineConfig.from_options(**flags.engine_options(args))
    model_type = ModelFiles(config).config.get("model_type")  # a model that is not found is an error, and no answer
    lines, status = {"Model": f"{config.model} ({model_type or 'no model_type'})", "Runs": ""}, 0
    try:
        lines.update(_describe(prepare(config, with_weights=False)))  # the lines before a failure stay
    except (ValueError, DeviceError) as error:
        lines["Runs"], status = f"no. {error}", 1
    for label, text in lines.items():
        _print(label, text)
    return status


def _describe(launch: Launch) -> Lines:
    """Goes through the engine's own start-up, on executors that load nothing. Raises what start-up would raise."""
    draft = _dry_run(launch.draft) if launch.draft else None
    model = _dry_run(launch, draft)
    draft_launch = replace(launch.draft, executor=draft) if launch.draft and draft else None
    launch = replace(launch, executor=model, draft=draft_launch)
    yield "Device", _device(launch, model)
    for each in filter(None, (model, draft)):
        each.load()
    yield from _weights(launch, model, draft)
    yield from _check_memory(model, draft, cache_bytes=0)  # first, because no option of the cache would help
    with _only_warnings():
        info, cache = load_and_allocate(launch)
    if model.tower_bytes:
        yield "Vision tower", _size(model.tower_bytes)
    block_bytes = model.bytes_per_block + (draft.bytes_per_block if draft else 0)
    cache_bytes = cache.num_blocks * block_bytes + cache.num_states * model.bytes_per_state
    warnings = list(_check_memory(model, draft, cache_bytes))
    if block_bytes:
        yield "KV cache", f"{_size(cache.num_blocks * block_bytes)}, at {_per_token(cache, block_bytes)}"
    if state := model.bytes_per_state:
        yield "State", f"{_size(cache.num_states * state)} of recurrent state, at {_size(state)} per request"
    yield "Context", f"{info.max_model_len:,} tokens, of the model's {launch.setup.whole.max_positions:,}"
    yield "Concurrency", _concurrency(launch, cache, info.max_model_len)
    yield "Runs", f"yes, {_implementation(launch)}"
    yield "Task", _task(launch, info)
    yield from warnings
    yield "Estimates", " ".join(_estimates(launch, model))


def _dry_run(launch: Launch, draft: DryRunExecutor | None = None) -> DryRunExecutor:
    setup = getattr(launch.executor, "setup", launch.setup)  # ranks that share a device each get less of its memory
    real = launch.executor if setup.world_size == 1 else installed().backends[launch.device].executor(setup)
    return DryRunExecutor(setup, real, draft)


def _device(launch: Launch, model: DryRunExecutor) -> str:
    name, count = launch.device, launch.setup.world_size
    if model.memory:
        name += f", {_size(model.memory[0])} free of {_size(model.memory[1])}"
    elif model.on_host and (total := _host_memory()):
        name += f", {_size(total)} of memory"
    return name if count == 1 else f"{name}. The sizes below are for the largest of {count} workers."


def _weights(launch: Launch, model: DryRunExecutor, draft: DryRunExecutor | None) -> Lines:
    setup = launch.setup
    kind = f"{setup.weight_format.name} and {setup.dtype}" if setup.weight_format else setup.dtype
    yield "Weights", f"{_size(model.weight_bytes)} in {kind}" + ", with the draft head" * bool(setup.draft_head)
    if draft:
        yield "Draft model", _size(draft.weight_bytes)


def _check_memory(model: DryRunExecutor, draft: DryRunExecutor | None, cache_bytes: int) -> Lines:
    if model.memory is None:
        yield from _check_host_memory(model, draft, cache_bytes)
    elif (weights := model.device_weight_bytes()) > (free := model.memory[0]):
        raise ValueError(
            f"The weights take {_size(weights)}, and the device has {_size(free)} free. "
            "Choose a smaller or a quantized model, or raise tensor_parallel_size."
        )
    elif weights + cache_bytes > free:  # the user has given its size
        raise ValueError(
            f"The cache takes {_size(cache_bytes)}, and the weights leave {_size(free - weights)} free. "
            "Lower kv_cache_memory_bytes or num_gpu_blocks_override."
        )


def _check_host_memory(model: DryRunExecutor, draft: DryRunExecutor | None, cache_bytes: int) -> Lines:
    """Start-up does not check this: the system ends a process that takes too much. All workers share the host."""
    is_local = model.on_host and model.setup.config.distributed_executor_backend != "ray"
    if not (is_local and (total := _host_memory())):
        return
    weights = (sum(model.stage_bytes) + model.tower_bytes) * model.setup.ranks + (draft.weight_bytes if draft else 0)
    if weights > total:
        raise ValueError(
            f"The weights take {_size(weights)}, and this machine has {_size(total)} of memory. "
            "Choose a smaller model, or a quantized one."
        )
    if weights + cache_bytes * model.setup.world_size > total:
        yield "Warning", "This machine would run out of memory as the cache fills. Lower kv_cache_memory_bytes."


def _per_token(cache: CacheConfig, block_bytes: int) -> str:
    """A token takes memory in every cache group. Once it is outside a group's window, that group frees it."""
    per_group = block_bytes / cache.block_size
    text = f"{_size(per_group * len(cache.windows))} per token"
    if any(cache.windows):
        window = max(filter(None, cache.windows))
        text += f" ({_size(per_group * cache.windows.count(None))} once outside the sliding window of {window:,})"
    return text


def _concurrency(launch: Launch, cache: CacheConfig, max_model_len: int) -> str:
    most = cache.max_running(launch.setup.max_num_seqs)
    lengths = (max_model_len, *(length for length in SHORTER_LENGTHS if length < max_model_len))
    counts = {min(cache.num_blocks // max_blocks(cache, length), most): length for length in reversed(lengths)}
    limit = "max_num_seqs" if most == launch.setup.max_num_seqs else "the recurrent state"
    (count, length), *others = reversed(counts.items())
    shorter = "".join(f", {count:,} of {length:,}" for count, length in others)
    return f"{count:,} request{'s' * (count > 1)} of {length:,} tokens{shorter} ({limit} allows {most:,})"


def _implementation(launch: Launch) -> str:
    if launch.capabilities.own_family:
        return "on the backend's own model code"
    return "through transformers' modules" if launch.setup.architecture == "transformers" else "natively"


def _task(launch: Launch, info: EngineInfo) -> str:
    task = "classification" if launch.classifier else "embeddings" if info.pooling else "text generation"
    if info.vision:
        return f"{task}, with image input"
    return f"{task}. {info.why_no_images}" if launch.setup.model_config.get("vision_config") else task


def _estimates(launch: Launch, model: DryRunExecutor) -> Iterator[str]:
    setup, config = launch.setup, launch.setup.config
    yield "The sizes follow from config.json, and no weights were checked."
    if knows_sizes(setup.weight_format):
        scheme = "as W8A8" if isinstance(setup.weight_format, ModelSlim) else "in one way"
        yield f"The projections count as quantized {scheme}, though a checkpoint may mix schemes."
    elif setup.weight_format or launch.capabilities.own_family:
        yield "Quantized weights are counted as dense."
    is_given = config.kv_cache_memory_bytes or config.num_gpu_blocks_override
    if model.memory and not is_given:
        yield f"The cache, context and concurrency assume {_size(model.step_bytes())} for steps. Start-up measures it."
    elif not (model.on_host or is_given):
        yield "This device does not report its memory, so the cache's size is a guess. Set kv_cache_memory_bytes."
    else:
        yield "Running the steps takes some more memory."
    if config.distributed_executor_backend == "ray":
        yield "Ray's other machines are assumed to be like this one."
    if config.enable_lora:
        yield "LoRA adapters are not counted."
    yield "More requests fit if they share a prefix."


def _host_memory() -> int | None:
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")] if hasattr(os, "sysconf") else []
    for name in MEMORY_LIMIT_FILES:
        with suppress(OSError, ValueError):  # without a limit, the file says "max"
            sizes.append(int(Path(name).read_text()))
    return min(sizes, default=None)


@contextmanager
def _only_warnings() -> Iterator[None]:
    """Start-up would log that it has loaded the model."""
    logging.disable(logging.INFO)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


def _size(nbytes: float) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if nbytes >= scale:
            return f"{nbytes / scale:.2f} {unit}"
    return f"{nbytes:.0f} bytes"


def _print(label: str, text: str) -> None:
    lines = textwrap.wrap(text, TEXT_WIDTH, break_long_words=False, break_on_hyphens=False)
    print(label.ljust(LABEL_WIDTH) + ("\n" + " " * LABEL_WIDTH).join(lines))
