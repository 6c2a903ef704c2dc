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
    picture = open_image(source, max_pixels)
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
        if picture.format == "WEBP" and picture is not source:  # it holds its decoder, which is twice its size
            picture = picture.copy()
    if low_detail and (size := low_detail_size(*picture.size)) != picture.size:
        return picture.resize(size)
    return picture


def low_detail_size(width: int, height: int) -> tuple[int, int]:
    scale = min(LOW_DETAIL_SIDE / max(width, height), 1)
    return max(round(width * scale), 1), max(round(height * scale), 1)


def open_image(source: Any, max_pixels: int | None = None) -> Image.Image:
    """Checks its size. Of a file, it reads only the header."""
    image = _open(source)
    if not (pixels := image.width * image.height):
        raise ValueError("has no pixels.")
    if pixels > MAX_PIXELS:
        raise ValueError(TOO_MANY_PIXELS)
    if max(image.size) > MAX_SIDE:
        raise ValueError(f"has a side of more than {MAX_SIDE:,} pixels. Scale it down, or cut it into several images.")
    if max_pixels and pixels > max_pixels:
        raise ValueError(
            f"has {pixels:,} pixels, but the limit is {max_pixels:,}. "
            "Scale it down, or raise max_image_pixels (--max-image-pixels)."
        )
    return image


def _open(source: Any) -> Image.Image:
    if isinstance(source, Image.Image):
        return source
    if isinstance(file := io.BytesIO(source) if isinstance(source, bytes) else source, io.BytesIO):
        if len(file.getvalue()) > MAX_FILE_BYTES:
            raise ValueError(TOO_LARGE)
        with _pillow_errors():
            return Image.open(file, formats=FORMATS)
    if isinstance(source, np.ndarray) and source.dtype == np.uint8 and source.shape[2:] in ((3,), (4,)):
        return Image.fromarray(source)
    raise ValueError(
        "must be a URL or, in Python, a PIL image, a Path, a file's bytes or a uint8 array of [height, width, 3]. "
        f"It is {source!r:.80}."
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
