"""Turns an image into the tokens that stand for it in a prompt, and the media items that the tower reads.

transformers' image processor resizes it. Its full processors need torchvision, so the tokens are laid out here.
Pixels stay in one byte each, and the tower's device normalises them.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from math import ceil, inf, prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from crosswind.backend.media import MediaItem, digest_of
from crosswind.config_readers import Config, read_int, read_section
from crosswind.errors import InputError, one_line
from crosswind.models.vision.families import (
    VISION_FAMILIES,
    VisionInfo,
    size_limit,
    tile_tokens,
    token_pixels,
    with_options,
)
from crosswind.models.vision.importing import import_transformers

_IMAGE_TOKEN_IDS = {"idefics3": 128_257, "qwen": 151_655, "gemma3": 262_144, "gemma4": 258_880, "mistral3": 10}
_RESIZE_BY_CHANNEL_BYTES = 160 << 20
"""To save memory, a resize that would take more is done one channel at a time. The result is the same."""

Size = tuple[int, int]
"""Width and height, as in Pillow."""


class Plan(NamedTuple):
    """What the processor will do with an image. It depends only on the image's size."""

    size: Size
    """The image is first resized to this. transformers would do the same, but copy the full image three times."""
    nbytes: int
    """About the `nbytes` of the result."""
    arguments: dict[str, Any]
    """For transformers, which does the rest."""
    crops: Sequence[tuple[int, int, int, int]] = ()
    """Boxes within the image that are resized too."""


class ProcessedImage(NamedTuple):
    """It does not depend on the prompt, so it can be kept for another."""

    token_ids: list[int]
    items: tuple[MediaItem, ...]
    """Their `start` counts from the first of `token_ids`."""
    before: str = ""
    """Text around the tokens, which the tokenizer may join with the prompt's own."""
    after: str = ""

    @property
    def num_tokens(self) -> int:
        return len(self.token_ids)

    @property
    def nbytes(self) -> int:
        return sum(item.nbytes for item in self.items)


class ImageProcessor:
    """Thread-safe. `tokenizer` is transformers', and Qwen's models and Gemma 4 can do without it."""

    def __init__(self, info: VisionInfo, tokenizer: Any | None) -> None:
        self._info, self._config, self._tokenizer = info, info.model_config, tokenizer
        self._model_type: str = info.model_config["model_type"]
        self._family = VISION_FAMILIES[self._model_type]
        self._hf = load_image_processor(info)
        kind, config = self._family.kind, self._config
        default_id = 248_056 if self._model_type.startswith("qwen3_5") else _IMAGE_TOKEN_IDS[kind]
        self._image_id = _token_id(config, "image", default_id)
        self.placeholder_id = _token_id(config, "boi", 255_999) if kind == "gemma3" else self._image_id
        """The one token that the chat template writes for each image."""
        self.placeholder: str | None = tokenizer.convert_ids_to_tokens(self.placeholder_id) if tokenizer else None
        added = tokenizer.added_tokens_decoder if tokenizer else {}
        self._special_ids = {token_id for token_id, token in added.items() if token.special}
        self._normalisation = _normalisation(self._hf)
        self._plan: Callable[[int, int, dict[str, Any]], Plan] = getattr(self, f"_plan_{kind}")
        self._lay_out: Callable[[list[Any], dict[str, Any]], ProcessedImage] = getattr(self, f"_{kind}")

    def process(
        self, image: Any, options: Mapping[str, Any] | None = None, save_memory: bool = False
    ) -> ProcessedImage:
        """The slow part, for an RGB image of Pillow's. `options` are a request's `mm_processor_kwargs`.

        With `save_memory`, it closes the image as early as it can, and resizes a large one in a slower way.
        """
        plan, resample = self._checked_plan(image.size, options), self._hf.resample
        with _processor_errors(image.size):
            crops = [_resized(image.crop(box), plan.size, resample, save_memory) for box in plan.crops]
            return self._lay_out([_resized(image, plan.size, resample, save_memory), *crops], plan.arguments)

    def memory(self, size: Size, options: Mapping[str, Any] | None) -> tuple[int, int]:
        """Upper bounds, in bytes: the peak of `process` with `save_memory`, its image included, and the result."""
        plan = self._checked_plan(size, options)
        resizing = _resizing_bytes(size, plan.size)
        for left, top, right, bottom in plan.crops:
            resizing = max(resizing, 4 * prod(size) + _resizing_bytes((right - left, bottom - top), plan.size))
        pixel_bytes = 11 if self._family.kind == "qwen" else 21  # transformers' own code makes more copies
        laying_out = pixel_bytes * max(plan.nbytes // 3, prod(plan.size))
        return max(resizing + 4 * prod(plan.size) * len(plan.crops), laying_out), plan.nbytes

    def _checked_plan(self, size: Size, options: Mapping[str, Any] | None) -> Plan:
        settings = with_options(self._model_type, self._info.settings, options)
        asked, most = size_limit(self._model_type, settings), size_limit(self._model_type, self._info.settings)
        if asked > most:
            raise InputError(
                f"mm_processor_kwargs asks for images of size {asked}, but the engine has reserved memory for {most}. "
                "Lower it, or give it to the engine when it starts.",
                "mm_processor_kwargs",
            )
        arguments = {name: settings[name] for name in self._family.options if settings.get(name) is not None}
        with _processor_errors(size):
            return self._plan(*size, arguments | {"do_rescale": False, "do_normalize": False})

    def expand(
        self, token_ids: Sequence[int], images: Sequence[ProcessedImage]
    ) -> tuple[list[int], tuple[MediaItem, ...]]:
        """Replace each placeholder with its image's tokens."""
        places = [index for index, token_id in enumerate(token_ids) if token_id == self.placeholder_id]
        if len(places) != len(images):
            raise InputError(
                f"The prompt has {len(places)} image placeholders, but {len(images)} images were given. Write "
                f"{self.placeholder or f'the token {self.placeholder_id}'} once for each image.",
                "prompt",
            )
        expanded: list[int] = []
        media: list[MediaItem] = []
        start, after = 0, ""
        for place, image in zip(places, images, strict=True):
            expanded += self._joined(after, token_ids[start:place], image.before)
            media += [replace(item, start=len(expanded) + item.start) for item in image.items]
            expanded += image.token_ids
            start, after = place + 1, image.after
        return expanded + self._joined(after, token_ids[start:], ""), tuple(media)

    def _joined(self, before: str, token_ids: Sequence[int], after: str) -> list[int]:
        """Gemma's line breaks around an image form one token with the prompt's, so the neighbours are encoded again."""
        middle = list(token_ids)
        if before and middle and middle[0] not in self._special_ids:
            before += self._require_tokenizer().decode([middle.pop(0)])
        if after and middle and middle[-1] not in self._special_ids:
            after = self._require_tokenizer().decode([middle.pop()]) + after
        return self._encode(before) + middle + self._encode(after) if middle else self._encode(before + after)

    def _encode(self, text: str) -> list[int]:
        return self._require_tokenizer().encode(text, add_special_tokens=False) if text else []

    def _require_tokenizer(self) -> Any:
        if self._tokenizer is None:
            raise InputError("This model needs its tokenizer for images. Leave out skip_tokenizer_init.", "prompt")
        return self._tokenizer

    def _item(self, length: int, pixels: Any, grid_of_patches: Any = None, **more: Any) -> MediaItem:
        arrays: dict[str, NDArray[Any]] = {
            "pixels": np.ascontiguousarray(pixels, np.uint8),
            "normalisation": self._normalisation,
        }
        if grid_of_patches is not None:
            arrays["patches"] = np.array(grid_of_patches, np.int64)
        return MediaItem(0, length, digest_of(arrays), arrays, **more)

    def _tiles(self, token_ids: list[int], tiles: Sequence[MediaItem]) -> ProcessedImage:
        """`token_ids` has the image token once for each tile."""
        expanded: list[int] = []
        items, remaining = [], iter(tiles)
        for token_id in token_ids:
            if token_id == self._image_id:
                items.append(replace(next(remaining), start=len(expanded)))
                expanded += [token_id] * (items[-1].length - 1)
            expanded.append(token_id)
        if len(items) != len(tiles):
            raise InputError(f"The tokenizer does not have the model's image token, {self._image_id}.", "prompt")
        return ProcessedImage(expanded, tuple(items))

    # Two methods for each kind of family: one plans, and the other lays out the resized image and its crops

    def _plan_idefics3(self, width: int, height: int, arguments: dict[str, Any]) -> Plan:
        from transformers.models.idefics3.image_processing_pil_idefics3 import get_resize_output_image_size

        if self._hf.do_resize and (edge := arguments.get("size", self._hf.size).get("longest_edge")):
            height, width = get_resize_output_image_size(_shaped(width, height), edge)
            arguments |= {"do_resize": False}
        side, tiles = self._hf.max_image_size["longest_edge"], 1
        if arguments.get("do_image_splitting", self._hf.do_image_splitting):
            along = ceil(max(width, height) / side)
            tiles += along * ceil(along * min(width, height) / max(width, height))
        return Plan((width, height), 3 * side**2 * tiles, arguments)

    def _idefics3(self, images: list[Any], arguments: dict[str, Any]) -> ProcessedImage:
        """Tiles, row by row, and then the whole image at the size of one tile."""
        result = self._hf([images], do_pad=False, return_row_col_info=True, **arguments)
        rows, columns, separator = result["rows"][0][0], result["cols"][0][0], "<fake_token_around_image>"
        lines = ("".join(f"{separator}<row_{r + 1}_col_{c + 1}><image>" for c in range(columns)) for r in range(rows))
        text = "\n".join(lines) + "\n\n" * bool(rows) + f"{separator}<global-img><image>{separator}"
        length = tile_tokens(self._config)
        return self._tiles(self._encode(text), [self._item(length, tile) for tile in result["pixel_values"][0]])

    def _plan_qwen(self, width: int, height: int, arguments: dict[str, Any]) -> Plan:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        if self._hf.do_resize:
            limits = arguments["size"]["shortest_edge"], arguments["size"]["longest_edge"]
            height, width = smart_resize(height, width, self._hf.patch_size * self._hf.merge_size, *limits)
        return Plan((width, height), 3 * width * height, arguments)

    def _qwen(self, images: list[Any], arguments: dict[str, Any]) -> ProcessedImage:
        """Patches, in the order in which they are merged. The tower takes two equal frames, and only one is sent.

        Only the processor's settings and its choice of size are used. Calling it would convert each image to an array
        twice and then to floats, and hold the GIL for so long that the engine's thread falls behind a GPU.
        """
        (image,), patch, merge = images, self._hf.patch_size, self._hf.merge_size
        rows, columns = image.height // (patch * merge), image.width // (patch * merge)
        patches = _to_array(image).reshape(rows, merge, patch, columns, merge, patch, 3).transpose(0, 3, 1, 4, 6, 2, 5)
        pixels, patch_grid = patches.reshape(-1, 3 * patch**2), (1, rows * merge, columns * merge)
        return self._tiles([self._image_id], [self._item(rows * columns, pixels, patch_grid, grid=(rows, columns))])

    def _plan_gemma3(self, width: int, height: int, arguments: dict[str, Any]) -> Plan:
        size = self._hf.size.width, self._hf.size.height
        if not (self._hf.do_resize and all(size)):  # transformers gets the full image, and makes the crops itself
            return Plan((width, height), 9 * width * height, arguments)
        crops, left, top = [], 0, 0
        if arguments.get("do_pan_and_scan"):
            limits = {name: value for name, value in arguments.items() if name.startswith("pan_and_scan")}
            for crop in self._hf.pan_and_scan(_shaped(width, height), **limits):  # they form one row or one column
                crops.append((left, top, right := left + crop.shape[2], bottom := top + crop.shape[1]))
                left, top = (right, 0) if width >= height else (0, bottom)
        arguments |= {"pan_and_scan_min_ratio_to_activate": inf}  # so that transformers does not crop again
        return Plan(size, 3 * prod(size) * (1 + len(crops)), arguments, crops)

    def _gemma3(self, images: list[Any], arguments: dict[str, Any]) -> ProcessedImage:
        """The whole image, and with `do_pan_and_scan` some crops of it."""
        length = read_int(self._config, "mm_tokens_per_image", 256)
        tiles = [self._item(length, each, bidirectional=True) for each in self._hf(images, **arguments)["pixel_values"]]
        tile = [self.placeholder_id, self._image_id, _token_id(self._config, "eoi", 256_000)]
        token_ids, before = tile.copy(), "\n\n"
        if len(tiles) > 1:
            before = "Here is the original image \n\n"
            token_ids += self._encode("\n\n and here are some crops to help you see better \n\n") + tile
            token_ids += (self._encode("\n\n \n\n") + tile) * (len(tiles) - 2)
        return self._tiles(token_ids, tiles)._replace(before=before, after="\n\n")

    def _plan_gemma4(self, width: int, height: int, arguments: dict[str, Any]) -> Plan:
        from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

        patch, pooling = self._hf.patch_size, self._hf.pooling_kernel_size
        patches = arguments.get("max_soft_tokens", self._hf.max_soft_tokens) * pooling**2
        if self._hf.do_resize:
            height, width = get_aspect_ratio_preserving_size(height, width, patch, patches, pooling)
        return Plan((width, height), patches * (3 * patch**2 + 16), arguments)  # a patch's position takes 16 bytes

    def _gemma4(self, images: list[Any], arguments: dict[str, Any]) -> ProcessedImage:
        """The processor pads the patches to a fixed number, and the padding is left off."""
        result = self._hf(images, do_resize=False, **arguments)
        length, positions = int(result["num_soft_tokens_per_image"][0]), np.asarray(result["image_position_ids"][0])
        real = slice(int((positions[:, 0] >= 0).sum()))
        bidirectional = read_section(self._config, "text_config").get("use_bidirectional_attention") == "vision"
        item = self._item(length, result["pixel_values"][0][real], positions[real], bidirectional=bidirectional)
        begin, end = _token_id(self._config, "boi", 255_999), _token_id(self._config, "eoi", 258_882)
        return self._tiles([begin, self._image_id, end], [item])

    def _plan_mistral3(self, width: int, height: int, arguments: dict[str, Any]) -> Plan:
        from transformers.models.pixtral.image_processing_pil_pixtral import get_resize_output_image_size

        if self._hf.do_resize and (edge := arguments.get("size", self._hf.size).get("longest_edge")):
            side = token_pixels(self._config)
            height, width = get_resize_output_image_size(_shaped(width, height), edge, side, "channels_first")
            arguments |= {"do_resize": False}
        return Plan((width, height), 3 * width * height, arguments)

    def _mistral3(self, images: list[Any], arguments: dict[str, Any]) -> ProcessedImage:
        """A token of text ends each row, and keeps its own embedding."""
        side = token_pixels(self._config)
        pixels = self._hf(images, patch_size={"height": side, "width": side}, **arguments)["pixel_values"][0]
        rows, columns = pixels.shape[1] // side, pixels.shape[2] // side
        row_end, image_end = self._require_tokenizer().convert_tokens_to_ids(["[IMG_BREAK]", "[IMG_END]"])
        token_ids = ([self._image_id] * columns + [row_end]) * rows
        token_ids[-1] = image_end
        offsets = np.flatnonzero(np.array(token_ids) == self._image_id)
        return ProcessedImage(token_ids, (self._item(len(token_ids) - 1, pixels, offsets=offsets),))


def load_image_processor(info: VisionInfo) -> Any:
    """Always the one that uses Pillow, so that results do not depend on whether torchvision is installed."""
    import_transformers(info.model_config["model_type"])
    # From 5.4 to at least 5.16, the name `transformers.AutoImageProcessor` wrongly asks for torchvision.
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    return AutoImageProcessor.from_pretrained(
        info.folder, backend="pil", local_files_only=True, trust_remote_code=False
    )


@contextmanager
def _processor_errors(size: Size) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # transformers raises all kinds
        reason = one_line(error)
        raise InputError(f"The model's processor cannot take this {size[0]}x{size[1]} image: {reason:.300}") from None


def _shaped(width: int, height: int) -> NDArray[np.uint8]:
    """An array of [3, height, width] that takes no memory."""
    return np.broadcast_to(np.uint8(0), (3, height, width))


def _resized(image: Any, size: Size, resample: int, save_memory: bool) -> Any:
    from PIL import Image

    if image.size == size:
        return image
    by_channel = save_memory and 4 * _resizing_pixels(image.size, size) > _RESIZE_BY_CHANNEL_BYTES
    parts = list(image.split()) if by_channel else [image.resize(size, resample)]
    if save_memory:
        image.close()
    return Image.merge("RGB", [parts.pop(0).resize(size, resample) for _ in "RGB"]) if by_channel else parts[0]


def _resizing_pixels(old: Size, new: Size) -> int:
    """Pillow resizes one axis first, so there is a third image between the two. Its versions differ in which axis."""
    return prod(old) + max(old[0] * new[1], new[0] * old[1]) + prod(new)


def _resizing_bytes(old: Size, new: Size) -> int:
    """The peak of `_resized` with `save_memory`. An RGB pixel takes 4 bytes, and a pixel of one channel takes 1."""
    if 4 * (pixels := _resizing_pixels(old, new)) <= _RESIZE_BY_CHANNEL_BYTES:
        return 4 * pixels
    larger = max(prod(old), prod(new))
    return max(7 * larger, 2 * larger + pixels)


def _to_array(image: Any) -> NDArray[np.uint8]:
    """`np.asarray(image)`, but without the GIL."""
    from PIL import Image

    array = np.empty((image.height, image.width, 4), np.uint8)
    view = Image.frombuffer("RGBX", image.size, array, "raw", "RGBX", 0, 1)
    image.load()
    view.im.paste(image.im, (0, 0, *image.size))  # `view.paste` would copy both images first
    return array[..., :3]


def _token_id(config: Config, name: str, default: int) -> int:
    return read_int(config, f"{name}_token_id", read_int(config, f"{name}_token_index", default, low=0), low=0)


def _normalisation(hf: Any) -> NDArray[np.float32]:
    """[2, channels]: a factor on each byte, and what is then added."""
    mean, deviation = (hf.image_mean, hf.image_std) if hf.do_normalize else (0, 1)
    factor = np.full(3, hf.rescale_factor if hf.do_rescale else 1)
    return (np.stack([factor, -np.broadcast_to(mean, 3)]) / deviation).astype(np.float32)
