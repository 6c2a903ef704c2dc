"""Turns a picture, as people have them, into the upright RGB picture that a viewer shows.

The message of a `ValueError` has no subject: the caller says which image it is.
"""

import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from crosswind.text.media.sources import MAX_FILE_BYTES, TOO_LARGE

MAX_PIXELS = 64_000_000
MAX_SIDE = 65_535
"""JPEG's own limit. The tables with which Pillow resizes take up to 48 bytes for each row and column."""
PIXEL_WEIGHTS = {"progressive JPEG": 2, "TIFF": 2, "WEBP": 3}
"""How many times a pixel counts toward `max_image_pixels`. A pixel of another format takes 8 bytes: 4 in Pillow, and 4
in a rotated or converted copy. These take up to 12, 16 and 18, because their decoders have large buffers."""
LOW_DETAIL_SIDE = 512  # what OpenAI gives a model for "detail": "low"
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
"""Pillow knows many more, but they are rare, and one of them (EPS) runs another program."""
TOO_MANY_PIXELS = f"has more than {MAX_PIXELS:,} pixels. Scale it down."
UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""By EXIF orientation. `ImageOps.exif_transpose` also writes the other tags anew, and fails on damaged ones."""

_load_locks = [threading.Lock() for _ in range(61)]


def to_picture(source: Any, low_detail: bool = False, max_pixels: int | None = None) -> Image.Image:
    """`source` is a PIL image, which stays as it is, an array, or a file's bytes. Those give their first frame."""
    picture = _open(source)
    _check_size(picture, max_pixels)
    orientation = _load(picture)
    with _pillow_errors():  # each step replaces `picture`, so that at most two copies are in memory
        if picture.mode.startswith("I;16"):  # `convert` would turn every value above 255 white
            picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
        if picture.mode != (mode := "RGBA" if picture.has_transparency_data else "RGB"):
            picture = picture.convert(mode)
        if mode == "RGBA":
            picture = _on_white(picture)
        if orientation is not None:
            picture = picture.transpose(orientation)
    if low_detail and (scale := LOW_DETAIL_SIDE / max(picture.size)) < 1:
        return picture.resize((max(round(picture.width * scale), 1), max(round(picture.height * scale), 1)))
    return picture


def _open(source: Any) -> Image.Image:
    if isinstance(source, Image.Image):
        return source
    if isinstance(source, bytes):
        if len(source) > MAX_FILE_BYTES:
            raise ValueError(TOO_LARGE)
        with _pillow_errors():
            return Image.open(io.BytesIO(source), formats=FORMATS)  # reads only the header
    if isinstance(source, np.ndarray) and source.dtype == np.uint8 and source.shape[2:] in ((3,), (4,)):
        return Image.fromarray(source)
    raise ValueError(
        "must be a URL or, in Python, a PIL image, a Path, a file's bytes or a uint8 array of [height, width, 3]. "
        f"It is {source!r:.80}."
    )


def _check_size(image: Image.Image, max_pixels: int | None) -> None:
    if not (pixels := image.width * image.height):
        raise ValueError("has no pixels.")
    if pixels > MAX_PIXELS:
        raise ValueError(TOO_MANY_PIXELS)
    if max(image.size) > MAX_SIDE:
        raise ValueError(f"has a side of more than {MAX_SIDE:,} pixels. Scale it down, or cut it into several images.")
    kind = "progressive JPEG" if image.info.get("progressive") else image.format or ""
    weight = PIXEL_WEIGHTS.get(kind, 1)
    if max_pixels and pixels * weight > max_pixels:
        counted = f", which count {weight} times in a {kind} file" if weight > 1 else ""
        raise ValueError(
            f"has {pixels:,} pixels{counted}, but the limit is {max_pixels:,}. "
            f"Scale it down, or raise max_image_pixels (--max-image-pixels) to {pixels * weight}."
        )


def _load(image: Image.Image) -> Image.Transpose | None:
    """Decodes it, and returns what turns it upright."""
    # Several prompts may share an image that is not loaded yet, and two threads must not read its file at once.
    with _load_locks[id(image) % len(_load_locks)]:
        if isinstance(image, ImageFile.ImageFile) and image.tile and image.fp is None:
            raise ValueError("was closed before it was read. Leave it open, or pass its `copy()` or its Path.")
        with _pillow_errors():
            image.load()
        with suppress(Exception):  # viewers also show a picture whose tags are damaged
            return UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _on_white(layer: Image.Image) -> Image.Image:
    """`alpha_composite` and a colour in `new` do the same, but hold the GIL."""
    image = Image.new("RGB", layer.size, None)
    image.paste("white", (0, 0, *layer.size))
    image.paste(layer, mask=layer)
    return image


@contextmanager
def _pillow_errors() -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise ValueError(f"is damaged, or is in none of these formats: {', '.join(FORMATS)}.") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise ValueError(TOO_MANY_PIXELS) from None
    except Exception as error:  # Pillow's decoders raise all kinds
        raise ValueError(f"is damaged, and cannot be decoded ({error!s:.200}).") from None
