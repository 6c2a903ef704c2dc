"""Calls each kind of transformers' vision tower on a batch of media items."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from crosswind.backend import MediaItem, Setup
from crosswind.models.ops import Ops
from crosswind.models.types import Upload
from crosswind.models.vision.families import VISION_FAMILIES
from crosswind.models.vision.loading import load_vision_model
from crosswind.models.vision.qwen_layers import replace_slow_layers

BATCH_PATCHES = 32_768
HOST_BATCH_PATCHES = 4096  # a CPU gains nothing from more


class Tower(ABC):
    channel_axis: ClassVar[int] = 1
    """Of the pixels that `_normalised` is given."""
    centres_pixels: ClassVar[bool] = False
    """The tower subtracts their mean itself, so they must reach it unrounded."""

    def __init__(self, model: Any, max_tokens: int, upload: Upload) -> None:
        self.model = model
        """transformers' model, without the language model."""
        self.weight_bytes = sum(parameter.nbytes for parameter in model.parameters())
        self._config, self._max_tokens, self._upload = model.config.vision_config, max_tokens, upload
        self._dtype = torch.float32 if self.centres_pixels else next(model.parameters()).dtype
        self._batch_patches = HOST_BATCH_PATCHES if next(model.parameters()).is_cpu else BATCH_PATCHES

    @abstractmethod
    def encode(self, items: Sequence[MediaItem]) -> Tensor:
        """[all the items' embeddings, hidden size]. Any deepstack features follow in the same row."""

    @abstractmethod
    def largest_batch(self) -> list[MediaItem]:
        """Blank items that take as much memory as any batch."""

    @abstractmethod
    def num_patches(self, item: MediaItem) -> int:
        """How much of a batch the item takes."""

    def batches(self, items: Sequence[MediaItem]) -> Iterator[list[MediaItem]]:
        batch: list[MediaItem] = []
        total = 0
        for item in items:
            if batch and total + self.num_patches(item) > self._batch_patches:
                yield batch
                batch, total = [], 0
            batch.append(item)
            total += self.num_patches(item)
        yield batch

    def _copies(self, item: MediaItem, num_patches: int = 0) -> list[MediaItem]:
        return [item] * -(-max(self._batch_patches, num_patches) // self.num_patches(item))

    def _normalised(self, pixels: Tensor, item: MediaItem) -> Tensor:
        shape = [3 if axis == self.channel_axis else 1 for axis in range(pixels.ndim)]
        factor, shift = self._upload(item.arrays["normalisation"]).view(2, *shape)
        return torch.addcmul(shift, pixels.float(), factor).to(self._dtype)


class TiledTower(Tower):
    """Every item is a square of one size."""

    def largest_batch(self) -> list[MediaItem]:
        return self._copies(_blank(self._max_tokens, (3, self._config.image_size, self._config.image_size)))

    def num_patches(self, item: MediaItem) -> int:
        return (self._config.image_size // self._config.patch_size) ** 2

    def _tiles(self, items: Sequence[MediaItem]) -> Tensor:
        return self._normalised(torch.stack([self._upload(item.arrays["pixels"]) for item in items]), items[0])


class Idefics3Tower(TiledTower):
    def encode(self, items: Sequence[MediaItem]) -> Tensor:
        return self.model.connector(self.model.vision_model(self._tiles(items)).last_hidden_state).flatten(0, 1)


class Gemma3Tower(TiledTower):
    def encode(self, items: Sequence[MediaItem]) -> Tensor:
        states = self.model.vision_tower(pixel_values=self._tiles(items)).last_hidden_state
        return self.model.multi_modal_projector(states).flatten(0, 1)


class QwenTower(Tower):
    """The patches of all images are laid end to end."""

    def encode(self, items: Sequence[MediaItem]) -> Tensor:
        pixels = torch.cat([self._upload(item.arrays["pixels"]) for item in items]).unflatten(1, (3, 1, -1))
        frames = self._normalised(pixels, items[0]).expand(-1, -1, self._config.temporal_patch_size, -1)
        grids = self._upload(np.stack([item.arrays["patches"] for item in items]))
        output = self.model.visual(frames.flatten(1), grid_thw=grids)
        return torch.cat([output.pooler_output, *output.get("deepstack_features", ())], dim=1)

    def largest_batch(self) -> list[MediaItem]:
        """Small images take the memory of a large one with as many patches, in a small part of its time."""
        merge, side = self._config.spatial_merge_size, 16
        patches = (1, side * merge, side * merge)
        item = _blank(side**2, (patches[1] ** 2, 3 * self._config.patch_size**2), patches)
        return self._copies(item, self._max_tokens * merge**2)

    def num_patches(self, item: MediaItem) -> int:
        return len(item.arrays["pixels"])


class Gemma4Tower(Tower):
    """Each image's patches are padded to the number of the batch's largest."""

    channel_axis = 3
    centres_pixels = True

    def encode(self, items: Sequence[MediaItem]) -> Tensor:
        shape = len(items), max(len(item.arrays["pixels"]) for item in items)
        pixels, positions = np.zeros((*shape, 3 * self._config.patch_size**2), np.uint8), np.full((*shape, 2), -1)
        for index, item in enumerate(items):
            count = len(item.arrays["pixels"])
            pixels[index, :count], positions[index, :count] = item.arrays["pixels"], item.arrays["patches"]
        values = self._normalised(self._upload(pixels).unflatten(2, (-1, 3)), items[0]).flatten(2)
        return self.model.embed_vision(self.model.vision_tower(values, self._upload(positions)).last_hidden_state)

    def largest_batch(self) -> list[MediaItem]:
        """One is shorter than the others, because padding needs a mask."""
        side = self._config.pooling_kernel_size
        longest, shortest = (
            _blank(length, (length * side**2, 3 * self._config.patch_size**2), list(np.ndindex(length * side, side)))
            for length in (self._max_tokens, 1)
        )
        return [*self._copies(longest), shortest]

    def num_patches(self, item: MediaItem) -> int:
        return self._max_tokens * self._config.pooling_kernel_size**2


class Mistral3Tower(Tower):
    """One image at a time, because transformers would make a mask for all pairs of the batch's patches."""

    def encode(self, items: Sequence[MediaItem]) -> Tensor:
        (item,) = items
        pixels = self._normalised(self._upload(item.arrays["pixels"])[None], item)
        return self.model.get_image_features(pixels, [tuple(pixels.shape[2:])], return_dict=True).pooler_output[0]

    def largest_batch(self) -> list[MediaItem]:
        side = round(self._max_tokens**0.5) * self._config.patch_size * self.model.config.spatial_merge_size
        return [_blank(self._max_tokens, (3, side, side))]

    def num_patches(self, item: MediaItem) -> int:
        return self._batch_patches


TOWERS: dict[str, Callable[[Any, int, Upload], Tower]] = {
    "idefics3": Idefics3Tower,
    "qwen": QwenTower,
    "gemma3": Gemma3Tower,
    "gemma4": Gemma4Tower,
    "mistral3": Mistral3Tower,
}


def load_tower(setup: Setup, ops: Ops, dtype: torch.dtype, upload: Upload) -> Tower:
    assert setup.vision
    kind, model = VISION_FAMILIES[setup.model_config["model_type"]].kind, load_vision_model(setup, ops.device, dtype)
    if kind == "qwen":
        replace_slow_layers(model.visual, ops, upload)
    return TOWERS[kind](model, setup.vision.max_tokens, upload)


def _blank(length: int, shape: tuple[int, ...], patches: Sequence[Any] = ()) -> MediaItem:
    pixels, normalisation = np.zeros(shape, np.uint8), np.ones((2, 3), np.float32)
    return MediaItem(0, length, b"", {"pixels": pixels, "normalisation": normalisation, "patches": np.array(patches)})
