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
MAX_WHOLE_JPEG_PIXELS = 26_000_000
"""A larger JPEG is decoded at half its size. Pillow takes 4 bytes for a pixel, and as many again to rotate it."""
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


def to_picture(source: Any, low_detail: bool = False) -> Image.Image:
    """`source` is a PIL image, which stays as it is, an array, or a file's bytes. Those give their first frame."""
    picture = _upright_rgb(_open(source))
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
            image = Image.open(io.BytesIO(source), formats=FORMATS)  # reads only the header
            if MAX_WHOLE_JPEG_PIXELS < image.width * image.height <= MAX_PIXELS:
                image.draft(None, (image.width // 2, image.height // 2))  # other formats ignore it
            return image
    if isinstance(source, np.ndarray) and source.dtype == np.uint8 and source.shape[2:] in ((3,), (4,)):
        return Image.fromarray(source)
    raise ValueError(
        "must be a URL or, in Python, a PIL image, a Path, a file's bytes or a uint8 array of [height, width, 3]. "
        f"It is {source!r:.80}."
    )


def _upright_rgb(image: Image.Image) -> Image.Image:
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(TOO_MANY_PIXELS)
    if not (image.width and image.height):
        raise ValueError("has no pixels.")
    orientation = None
    # Several prompts may share an image that is not loaded yet, and two threads must not read its file at once.
    with _load_locks[id(image) % len(_load_locks)]:
        if isinstance(image, ImageFile.ImageFile) and image.tile and image.fp is None:
            raise ValueError("was closed before it was read. Leave it open, or pass its `copy()` or its Path.")
        with _pillow_errors():
            image.load()
        with suppress(Exception):  # viewers also show a picture whose tags are damaged
            orientation = UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    with _pillow_errors():
        image = _to_rgb(image)
        return image if orientation is None else image.transpose(orientation)


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # `convert` would turn every value above 255 white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:  # `alpha_composite` and a colour in `new` do the same, but hold the GIL
        layer = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", image.size, None)
        image.paste("white", (0, 0, *image.size))
        image.paste(layer, mask=layer)
    return image if image.mode == "RGB" else image.convert("RGB")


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
