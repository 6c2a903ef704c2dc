"""Estimates the host memory that a prompt's images will take, from their headers, and holds it against a limit.

Each figure is an upper bound on measured resident memory. The soak test's heavy requests check them.
"""

import io
import re
import struct
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from itertools import accumulate
from math import ceil, prod
from typing import Any

from PIL import Image, JpegImagePlugin, PngImagePlugin, TiffTags
from PIL import TiffImagePlugin as Tiff

from crosswind.heap import returning_freed_blocks
from crosswind.models.vision.processor import ImageProcessor
from crosswind.text.media.decoding import low_detail_size, open_image
from crosswind.text.prompts import Prompt

MIB = 1 << 20
RESERVE_BYTES = 16 * MIB
"""For the prompt's tokens, small buffers, and what the allocator keeps."""
NEAR_LIMIT_BYTES = 96 * MIB
"""glibc keeps freed blocks, which adds up to 80 MiB to a peak. So near the limit, it is told to return them."""
URL_COPIES = 3
"""A `data:` URL is in the parsed body and in its translation from the Messages API. Parsing leaves a third copy."""
RESULT_COPIES = 2
"""A resized image is in this process, and in the engine's."""
MIN_RESULT_BYTES = 192 << 10
"""An array of less than a third of this is pickled for the engine, which makes more copies."""
METADATA_COPIES = 4
"""Of the bytes that Pillow reads when it opens a file."""
OBJECT_BYTES = 320
"""What Pillow keeps in Python objects for a chunk of a PNG, or for a number in a TIFF's tags."""
PARSED_COPIES = 64
"""What it keeps for each byte of EXIF data, or of another list of numbers."""
PARSED_JPEG_SEGMENT = re.compile(rb"\xff[\xc0-\xe2](?=(..)(?:Exif\0|MPF\0|\x08....[\1\3\4]))", re.DOTALL)
"""EXIF, an index of pictures, or a frame header. The group is its length."""
STREAMED_COMPRESSIONS = ("raw", "tiff_lzw", "tiff_adobe_deflate", "tiff_deflate", "packbits", "group3", "group4")
"""A TIFF's other codecs have a large buffer of their own."""
RAISE_LIMIT = "raise max_image_memory (--max-image-memory)"


class MemoryEstimate:
    """For one prompt. The message of a `ValueError` has no subject: the caller says which image it is."""

    def __init__(self, limit_mib: int, processor: ImageProcessor, prompt: Prompt) -> None:
        self._limit, self._processor, self._options = limit_mib * MIB, processor, prompt.mm_processor_kwargs
        url_bytes = sum(len(image.source) for image in prompt.images or () if isinstance(image.source, str))
        self._fixed = RESERVE_BYTES + URL_COPIES * url_bytes
        self._results = self._files = self._peak = self._needed = 0
        self._keys: set[bytes] = set()

    def add(self, source: Any, low_detail: bool, key: bytes | None, file_bytes: int) -> None:
        """Raises if the next image does not fit. `file_bytes` are in memory now, and files with one `key` are equal."""
        if not self._limit:
            return
        self._files, decoding = max(self._files, file_bytes), 0
        if key not in self._keys:
            self._keys.update([key] if key else [])
            image, metadata = _read_header(source, self._limit - self._fixed - self._files - self._results)
            size = low_detail_size(*image.size) if low_detail else image.size
            # Either side may become the width, because finding a PNG's rotation would decode it.
            processing, result = map(max, *(self._processor.memory(each, self._options) for each in (size, size[::-1])))
            decoding = _decoding_bytes(image, source)
            self._peak = max(self._peak, self._results + metadata + max(decoding, processing))
            self._results += max(result, MIN_RESULT_BYTES)
        self._needed = self._fixed + max(self._files + self._peak, RESULT_COPIES * self._results)
        if self._needed > self._limit:
            remedy = "Send fewer or smaller images, lower their size in mm_processor_kwargs (such as Qwen's max_pixels)"
            if decoding and self._fixed + self._files + decoding > self._limit:
                remedy = "It is decoded at its full size, so scale it down before you send it"
            raise ValueError(
                f"brings the memory for the prompt's images to {ceil(self._needed / MIB)} MiB, but the limit is "
                f"{self._limit // MIB} MiB. {remedy}, or {RAISE_LIMIT}."
            )

    def decoding(self) -> AbstractContextManager[None]:
        """Decode within this block, or the estimate may be too low."""
        is_near_limit = self._limit and self._needed + NEAR_LIMIT_BYTES > self._limit
        return returning_freed_blocks() if is_near_limit else nullcontext()


class _MeteredFile(io.BytesIO):
    """Counts what Pillow may keep of all that it reads, and seems to end once that is more than `room`."""

    def __init__(self, file: bytes, room: int) -> None:
        super().__init__(file)
        self.kept, self._room = 0, room
        with suppress(struct.error, OverflowError):  # Pillow will say whether it is damaged
            for self.kept in accumulate(_expanded_metadata(file)):
                if self.kept > room:
                    break

    def read(self, size: int | None = -1) -> bytes:
        data = super().read(size) if self.kept <= self._room else b""
        self.kept += 64 + METADATA_COPIES * len(data)  # even one byte may become an object
        return data


def _read_header(source: Any, room: int) -> tuple[Image.Image, int]:
    """The image, not decoded, and the bytes that its metadata takes."""
    if not isinstance(source, bytes):
        return open_image(source), 0
    file = _MeteredFile(source, room := max(room, MIB))
    try:
        image = open_image(file)
        return image, file.kept + (PARSED_COPIES * len(image.info.get("exif", "")) if image.format == "WEBP" else 0)
    finally:
        if file.kept > room:
            raise ValueError(f"needs too much memory for its file and metadata. Send a smaller file, or {RAISE_LIMIT}.")


def _expanded_metadata(file: bytes) -> Iterator[int]:
    """The sizes of what Pillow makes far larger than it is in the file, or reads only after the pixels."""
    if file.startswith(b"\xff\xd8"):
        for start in range(0, len(file), MIB // 4):  # in overlapping pieces, because a search holds the GIL
            lengths = PARSED_JPEG_SEGMENT.findall(file, start, start + MIB // 4 + 10)
            yield sum(PARSED_COPIES * int.from_bytes(length, "big") for length in lengths)
    elif file.startswith(b"\x89PNG"):
        start, kind = 8, b""
        while kind != b"IEND":
            length, kind = struct.unpack_from(">I4s", file, start)
            if kind in (b"zTXt", b"iTXt"):  # deflate expands up to 1032 times, and a character takes up to 4 bytes
                yield 4 * min(1032 * length, PngImagePlugin.MAX_TEXT_CHUNK)
            if kind not in (b"IDAT", b"fdAT"):
                is_exif = kind == b"eXIf" or file.startswith((b"exif\0", b"Raw profile type exif"), start + 8)
                yield OBJECT_BYTES + (PARSED_COPIES if is_exif else METADATA_COPIES) * min(length, len(file))
            start += length + 12
    elif order := {b"II": "<", b"MM": ">"}.get(file[:2]):
        formats = ("8xQ", "Q", "HHQQ") if file[2:3] == b"+" else ("4xL", "H", "HHLL")  # BigTIFF, or TIFF
        header, count, entry = (struct.Struct(order + each) for each in formats)
        for start in (directories := list(header.unpack_from(file))):
            for index in range(*count.unpack_from(file, start)):
                tag, type_id, values, offset = entry.unpack_from(file, start + count.size + index * entry.size)
                directories += [offset] if tag in TiffTags.TAGS_V2_GROUPS else []
                is_bytes = type_id in (1, 2, 7) and tag not in (Tiff.STRIPOFFSETS, Tiff.TILEOFFSETS)
                yield OBJECT_BYTES * (1 if is_bytes or values > len(file) else 1 + values)


def _decoding_bytes(image: Image.Image, source: Any) -> int:
    """The peak of `to_picture`. A pixel takes 4 bytes, and 4 more in a converted or rotated copy."""
    pixels = prod(image.size)
    if image.format == "WEBP":  # its decoder has two canvases, and a buffer for lossless data
        return 18 * pixels
    if isinstance(image, Tiff.TiffImageFile):
        return 9 * pixels + _tiff_buffer_bytes(image)
    if isinstance(image, JpegImagePlugin.JpegImageFile) and not _has_one_scan(image, source):
        samples = [across * down for _, across, down, _ in image.layer]  # the decoder keeps 2 bytes for each
        return max(8 * pixels, 4 * pixels + 2 * pixels * sum(samples) // max(*samples, 1))
    return 8 * pixels


def _has_one_scan(image: JpegImagePlugin.JpegImageFile, source: Any) -> bool:
    """Whether its first scan has all the channels in full. Pillow has just read that scan's header."""
    header = struct.pack(">HHB", 0xFFDA, length := 6 + 2 * image.layers, image.layers)
    if image.info.get("progressive") or not (isinstance(source, bytes) and image.fp):
        return False
    return source.startswith(header, image.fp.tell() - length - 2)


def _tiff_buffer_bytes(image: Tiff.TiffImageFile) -> int:
    """It is decoded one strip or tile at a time, and a tile may be larger than the image."""

    def number(tag: int, default: int = 0) -> int:
        given = image.tag_v2.get(tag)
        values = given if isinstance(given, tuple | bytes) else [given]
        return max((each for each in values if isinstance(each, int) and each > 0), default=default)

    width, height = number(Tiff.IMAGEWIDTH), number(Tiff.IMAGELENGTH)
    pixels = number(Tiff.TILEWIDTH, width) * number(Tiff.TILELENGTH, min(number(Tiff.ROWSPERSTRIP, height), height))
    size = pixels * number(Tiff.SAMPLESPERPIXEL, 1) * number(Tiff.BITSPERSAMPLE, 1) // 8
    is_ycbcr = number(Tiff.PHOTOMETRIC_INTERPRETATION) == 6
    return size * (1 if image.info["compression"] in STREAMED_COMPRESSIONS else 3) + 4 * pixels * is_ycbcr
