"""Gives a step the embeddings of its media items. It runs the vision tower, and keeps the latest results."""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from crosswind.backend import Ints, MediaChunk, MediaItem, Setup, Vision
from crosswind.heap import trim_heap
from crosswind.models.media import MediaInputs
from crosswind.models.ops import Ops
from crosswind.models.vision.importing import import_transformers
from crosswind.runtime.device import TorchDevice
from crosswind.runtime.memory import empty_cache, reserved_bytes

if TYPE_CHECKING:
    from crosswind.models.vision.towers import Tower

ENCODER_CACHE_BYTES = 256 << 20  # or more, if a step's images and the largest one would not fit


class MediaEncoder:
    """The encoder cache serves an image's next chunk, and prompts that have the same image after other tokens.

    A running request keeps its pixels until they are computed, so an evicted image is simply encoded again. So the
    encoder cache can have a limit, and the scheduler need not know of it.
    """

    tower: Tower | None = None

    def __init__(self, setup: Setup, device: TorchDevice, ops: Ops) -> None:
        self._setup, self._device, self._ops = setup, device, ops
        self._vision = vision = setup.vision or Vision(max_tokens=0)
        # The host's kernels keep activations in float32, and most CPUs multiply 16-bit floats slowly in torch.
        self._dtype = torch.float32 if device.is_host else getattr(torch, setup.dtype)
        self._shape = 1 + vision.deepstack_layers, setup.spec.hidden_size
        self._token_bytes = self._shape[0] * self._shape[1] * self._dtype.itemsize
        min_capacity = vision.max_tokens + setup.max_num_batched_tokens
        self._capacity = max(ENCODER_CACHE_BYTES // self._token_bytes, min_capacity)
        self._cache: OrderedDict[bytes, Tensor] = OrderedDict()  # by digest, least recently used first
        self._cached_tokens = self._peak_bytes = 0
        self._needs_embeddings = setup.layer_range.start < max(vision.deepstack_layers, 1)  # a later stage does not

    def load_tower(self) -> int:
        """Returns the bytes of its weights. On an accelerator it also runs the largest batch, to measure its memory."""
        if not self._needs_embeddings:
            return 0
        try:
            import_transformers(self._setup.model_config["model_type"])
            from crosswind.models.vision.towers import load_tower  # which a model without a tower never imports

            self.tower = load_tower(self._setup, self._ops, self._dtype, self._device.upload)
            if not self._device.is_host:
                self._measure(self.tower)
            return self.tower.weight_bytes
        except torch.OutOfMemoryError:
            reason = "It does not fit in the device's free memory."
        except Exception as error:  # transformers raises all kinds
            reason = str(error) if isinstance(error, ValueError) else f"{type(error).__name__}: {error}"
        self.unload_tower()
        raise ValueError(" ".join(reason.split()))

    def unload_tower(self) -> None:
        self.tower = None
        self.clear()
        empty_cache(self._device)

    def clear(self) -> None:
        self._cache.clear()
        self._cached_tokens = 0

    def reserve_memory(self) -> Tensor | None:
        """For measuring the largest step: fill the allocator as the tower would, and hold a full cache's memory."""
        if self.tower is None:
            return None
        num_tokens = self._capacity + self._setup.max_num_batched_tokens
        held = torch.empty(num_tokens * self._token_bytes, dtype=torch.uint8, device=self._device.torch)
        held.new_empty(self._peak_bytes)  # freed at once: the decoder's activations reuse the tower's memory
        return held

    def inputs(self, chunks: Sequence[MediaChunk]) -> MediaInputs:
        if not self._needs_embeddings:
            return MediaInputs(self._vision, torch.empty(0), torch.empty(0))
        tokens = np.concatenate([chunk.tokens for chunk in chunks])
        embeddings = torch.zeros((len(tokens), *self._shape), dtype=self._dtype, device=self._device.torch)
        missing: defaultdict[bytes, list[tuple[MediaChunk, Tensor]]] = defaultdict(list)
        for chunk, target in zip(chunks, embeddings.split([len(chunk.tokens) for chunk in chunks]), strict=True):
            if (given := chunk.item.arrays.get("embeddings")) is not None:
                target[:, 0] = self._device.upload(given[chunk.embeddings])
            elif (cached := self._cache.get(chunk.item.digest)) is not None:
                self._cache.move_to_end(chunk.item.digest)
                target.copy_(cached[chunk.embeddings])
            else:
                missing[chunk.item.digest].append((chunk, target))
        for item, encoded in self._encode([uses[0][0].item for uses in missing.values()]):
            for chunk, target in missing[item.digest]:
                target.copy_(encoded[chunk.embeddings])
            self._add_to_cache(item.digest, encoded)
        if missing and self._device.is_host:
            trim_heap()  # cache entries split the tower's freed memory into holes that its next run cannot reuse
        return MediaInputs(self._vision, self._device.upload(tokens), embeddings)

    def write_mrope_rows(self, tables: Iterable[Tensor], positions: Ints) -> None:
        """Fill the extra rows of each RoPE table. An image token takes each frequency's angle from one of its axes."""
        upload, first = self._device.upload, self._setup.max_model_len
        rows = upload(positions).index_select(1, upload(np.array(self._vision.mrope_axes * 2)))
        for table in tables:
            if len(table):  # a recurrent layer has no RoPE
                table[first : first + len(rows)] = table.gather(0, rows)

    def _encode(self, items: list[MediaItem]) -> Iterable[tuple[MediaItem, Tensor]]:
        if not items:
            return
        if self.tower is None:
            raise ValueError("A request has an image, but no vision tower is loaded.")
        for batch in self.tower.batches(items):
            encoded = self.tower.encode(batch).unflatten(1, self._shape)
            yield from zip(batch, encoded.split([item.num_embeddings for item in batch]), strict=True)

    def _add_to_cache(self, digest: bytes, encoded: Tensor) -> None:
        while self._cache and self._cached_tokens + len(encoded) > self._capacity:
            self._cached_tokens -= len(self._cache.popitem(last=False)[1])
        self._cache[digest] = encoded.clone()  # a view would keep its whole batch alive
        self._cached_tokens += len(encoded)

    @torch.inference_mode()
    def _measure(self, tower: Tower) -> None:
        empty_cache(self._device)
        before = reserved_bytes(self._device)
        tower.encode(tower.largest_batch())[0, 0].item()
        self._peak_bytes = max(reserved_bytes(self._device) - before, 0)
        empty_cache(self._device)
