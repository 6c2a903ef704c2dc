"""Runs steps on one torch device."""

import gc
from array import array as typed_array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, ClassVar, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from crosswind.backend import (
    CacheEngine,
    Deferred,
    Executor,
    Future,
    Guidance,
    Ints,
    Layout,
    ModelRunner,
    RowTable,
    Sampled,
    Sampling,
    Setup,
    Step,
    StepResult,
)
from crosswind.log import logger
from crosswind.models.vision.importing import start_importing
from crosswind.runtime.cache_engine import TorchCacheEngine
from crosswind.runtime.device import TorchDevice
from crosswind.runtime.grouped_cache import CacheWithHead, make_cache
from crosswind.runtime.head_runner import HeadRunner
from crosswind.runtime.media_encoder import MediaEncoder
from crosswind.runtime.memory import empty_cache, free_and_total_bytes, largest_step, reserved_bytes
from crosswind.runtime.model_runner import TorchModelRunner
from crosswind.runtime.sleep_memory import SleepMemory
from crosswind.runtime.weight_updater import WeightUpdater, make_updaters
from crosswind.sampler.parts import ROWS_PER_PART

HOST_CACHE_BYTES = 4 << 30
MAX_BATCHED_WRITE = 2048  # tokens
HEADROOM_BYTES = 512 << 20  # for what the largest step does not show, such as blocks that are being copied

Part_co = TypeVar("Part_co", covariant=True)


class PartFactory(Protocol[Part_co]):
    def __call__(self, setup: Setup, device: TorchDevice, /) -> Part_co: ...


class TorchExecutor(Executor[Tensor]):
    """Sampled tokens go into `history` on the device, where the next step reads them, so `submit` never waits."""

    runner_class: ClassVar[PartFactory[ModelRunner[Tensor]]] = TorchModelRunner
    cache_class: ClassVar[PartFactory[CacheEngine]] = TorchCacheEngine
    head_runner_class: ClassVar[type[HeadRunner]] = HeadRunner

    history: Tensor
    """[max_num_seqs, max_model_len] int32: the tokens of each row. `load` makes it."""
    head_runner: HeadRunner | None = None

    def __init__(self, setup: Setup, device: str) -> None:
        self.setup = setup
        self.device = TorchDevice(device, setup.device_index)
        self._rows = RowTable(setup)
        self._sleep_memory = SleepMemory(self.device)
        self._awaiting_guidance: tuple[Tensor, Sampling[Tensor], list[Future]] | None = None

    def load(self) -> None:
        setup, device = self.setup, self.device
        if setup.vision and setup.is_first_stage:
            start_importing(setup.model_config["model_type"])
        if not device.is_host:
            if hasattr(device.module, "set_device"):
                device.module.set_device(device.torch.index or 0)
            empty_cache(device)  # or memory that the application has freed would count as in use by it
            self._reserved_by_others = reserved_bytes(device)
        try:
            self.runner = self.runner_class(setup, device)
            rows = (setup.max_num_seqs, setup.max_model_len)
            self.history = torch.empty(rows, dtype=torch.int32, device=device.torch)
        except torch.OutOfMemoryError:
            raise ValueError(
                f"The weights of {setup.config.model}, and a row of tokens for each request, do not fit in the free "
                f"memory of {device.torch}. Close whatever else uses the device, choose a smaller model or a 16-bit "
                "dtype, or lower a very large max_model_len."
            ) from None
        self.cache = make_cache(setup, device, self.cache_class)
        if setup.draft_head:
            assert isinstance(self.runner, TorchModelRunner)
            head_cache = make_cache(setup.for_draft_head(), device, self.cache_class)
            self.cache = CacheWithHead(self.cache, head_cache)
            self.head_runner = self.head_runner_class(setup, device, self.runner, head_cache, self.history)

    def load_tower(self) -> int:
        return self._media.load_tower() if self._media else super().load_tower()

    def unload_tower(self) -> None:
        if self._media:
            self._media.unload_tower()

    def cache_budget(self) -> int:
        device = self.device
        if device.is_host:
            return HOST_CACHE_BYTES
        step, num_blocks = largest_step(self.setup)
        state_bytes = len(step.rows) * self.cache.bytes_per_state
        empty_cache(device)
        try:
            if state_bytes:
                self.cache.allocate_states(len(step.rows), 0)
            self.cache.allocate(num_blocks, 0)
            held_for_images = self._media.reserve_memory() if self._media else None
            self.submit(step).result()
        except torch.OutOfMemoryError:
            return 0
        self._rows = RowTable(self.setup)  # the real cache may lack some of that step's blocks
        # The allocator keeps what the step took, so what it now holds is that step's peak.
        memory, ours = free_and_total_bytes(device), reserved_bytes(device) - self._reserved_by_others
        del held_for_images
        if state_bytes:
            self.cache.allocate_states(1, 0)
        self.cache.allocate(1, 0)
        empty_cache(device)
        if memory is None:
            logger.warning("%s does not report its memory. Size the cache with kv_cache_memory_bytes.", device.torch)
            return HOST_CACHE_BYTES
        free, total = memory
        spare = int(min(total * self.setup.config.gpu_memory_utilization - ours, free))
        # Room for fragmentation. The sampler allocates two arrays with 4 bytes for each logit. Smaller steps may split
        # the freed memory, and the allocator then needs new memory for both arrays.
        fragment = 2 * min(self.setup.max_logit_rows, ROWS_PER_PART) * self.setup.spec.vocab_size * 4
        return spare + num_blocks * self.cache.bytes_per_block + state_bytes - HEADROOM_BYTES - fragment

    def allocate_states(self, num_slots: int, num_host_slots: int) -> None:
        with _out_of_memory_as_error("A pool of recurrent states", num_slots * self.cache.bytes_per_state):
            self.cache.allocate_states(num_slots, num_host_slots)

    def allocate(self, num_blocks: int, num_host_blocks: int) -> None:
        if self.device.is_host:
            empty_cache(self.device)  # or the heap would keep what loading has freed
        with _out_of_memory_as_error("A KV cache", num_blocks * self.cache.bytes_per_block):
            self.cache.allocate(num_blocks, num_host_blocks)

    @torch.inference_mode()
    def submit(self, step: Step) -> Future:
        self.cache.move_blocks(step)
        if step.admitted:
            self._write([(admission.row, 0, admission.token_ids) for admission in step.admitted])
        if step.new_tokens:
            self._write(step.new_tokens)
        token_rows, layout, sampling = self._rows.apply(step, self.history)
        if self.head_runner:
            self.head_runner.before_forward(step, token_rows, layout, sampling)
        if not step.guided:
            future = self.launch(token_rows, layout, sampling)
            if self.head_runner:
                self.head_runner.after_sample()
            return future
        sampled: list[Future] = []
        self._awaiting_guidance = self.forward(token_rows, layout, sampling), sampling, sampled
        return Deferred(lambda: sampled[0].result())

    @torch.inference_mode()
    def guide(self, guidance: Guidance) -> None:
        assert self._awaiting_guidance
        (logits, sampling, sampled), self._awaiting_guidance = self._awaiting_guidance, None
        sampling.masks, sampling.processors = guidance
        sampling.plain &= not guidance.processors
        sampled.append(self.finish(logits, sampling))
        if self.head_runner:
            self.head_runner.after_sample()

    def read_drafts(self) -> list[int]:
        return self.head_runner.read_drafts() if self.head_runner else super().read_drafts()

    def launch(self, token_rows: Ints, layout: Layout, sampling: Sampling[Tensor]) -> Future:
        """Both halves of a step that is not guided. A backend may fuse them."""
        return self.finish(self.forward(token_rows, layout, sampling), sampling)

    def forward(self, token_rows: Ints, layout: Layout, sampling: Sampling[Tensor]) -> Tensor:
        """Read the tokens, and `forward_tensor`. Only `finish` reads what it returns."""
        places = self.to_device(token_rows * self.setup.max_model_len + layout.position_ids)
        return self.runner.forward_tensor(self.make_batch(self.history.view(-1)[places].long(), layout))

    def finish(self, logits: Tensor, sampling: Sampling[Tensor]) -> Future:
        """`sample`, and write the new tokens."""
        if not len(sampling.rows):
            # Even a step with no result is waited for, or the host would run ahead without bound.
            return self.defer([self.history[0, :1]], lambda _: StepResult([], [], {}))
        if self.setup.pooling:
            return self.defer([logits], lambda arrays: StepResult([], [], {}, arrays[0].numpy()))
        sampled = self.runner.sample(logits, sampling)
        places = self.to_device(sampling.rows * self.setup.max_model_len + sampling.positions)
        self.history.view(-1)[places] = sampled.token_ids.int()
        return self.defer(sampled.arrays(), lambda arrays: Sampled(*arrays).result(sampling.num_top))

    def defer(self, tensors: Sequence[Tensor], read: Callable[[Sequence[Tensor]], StepResult]) -> Future:
        """Start copying the tensors to the host. The result is what `read` makes of the copies."""
        wait = self.device.download(tensors)
        return Deferred(lambda: read(wait()))

    def sleep(self, drop_weights: bool) -> None:
        if self.cache.bytes_per_state:
            self.cache.allocate_states(1, 0)
        self.cache.allocate(1, 0)
        self._sleep_memory.release(self, dropped=[each.drop() for each in self._updaters] if drop_weights else None)
        empty_cache(self.device)

    def wake_up(self) -> None:
        try:
            self._sleep_memory.restore()
        except torch.OutOfMemoryError:
            raise ValueError(
                f"The weights no longer fit on {self.device.torch}. Free some of its memory, and call wake_up again."
            ) from None

    def check_weights(self, shapes: Sequence[tuple[str, tuple[int, ...]]]) -> None:
        for name, shape in shapes:
            for updater in self._updaters:
                updater.check(name, shape)

    @torch.inference_mode()
    def update_weight(self, name: str, tensor: Tensor) -> None:
        for updater in self._updaters:
            updater.write(name, tensor)
        self.check()  # the caller may change or free its tensor as soon as this returns

    def missing_weight(self) -> str | None:
        return next((name for updater in self._updaters for name in updater.missing.values()), None)

    @cached_property
    def _updaters(self) -> list[WeightUpdater]:
        assert isinstance(self.runner, TorchModelRunner)
        return make_updaters(self.setup, self.runner)

    def to_device(self, array: NDArray[Any]) -> Tensor:
        return self.device.upload(array)

    def to_host(self, array: Tensor) -> NDArray[Any]:
        host = array.cpu()
        return (host.float() if host.dtype in (torch.float16, torch.bfloat16) else host).numpy()

    def close(self) -> None:
        self._awaiting_guidance, self._sleep_memory = None, SleepMemory(self.device)
        for name in ("runner", "cache", "history", "head_runner", "_updaters"):
            vars(self).pop(name, None)
        gc.collect()
        empty_cache(self.device)

    @property
    def _media(self) -> MediaEncoder | None:
        return self.runner.media if isinstance(self.runner, TorchModelRunner) else None

    def _write(self, runs: list[tuple[int, int, Sequence[int]]]) -> None:
        """Put (row, position, tokens) into the history. Short runs share one copy, since each copy has a fixed cost."""
        history, shifts, lengths, tokens = self.history.view(-1), [], [], typed_array("I")
        for row, position, token_ids in runs:
            first = row * self.setup.max_model_len + position
            if len(token_ids) > MAX_BATCHED_WRITE or len(runs) < 3:
                self.device.upload_into(history[first:], np.asarray(token_ids, np.int32))
            else:
                shifts.append(first - len(tokens))
                lengths.append(len(token_ids))
                tokens.extend(token_ids)
        if tokens:
            places = np.repeat(shifts, lengths) + np.arange(len(tokens))
            on_device, values = self.to_device(np.stack([places, np.asarray(tokens)]))
            history.scatter_(0, on_device, values.int())


@contextmanager
def _out_of_memory_as_error(what: str, nbytes: int) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # the host's allocator has no error class of its own
        raise ValueError(
            f"{what} of {nbytes / 2**30:.1f} GiB does not fit. Lower "
            f"kv_cache_memory_bytes, num_gpu_blocks_override, gpu_memory_utilization or swap_space. ({error})"
        ) from None
