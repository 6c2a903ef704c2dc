"""Seeded pictures, and how each protocol writes one."""

import base64
import io
import random
import struct
import zlib
from typing import Any

from PIL import Image

from benchmarks.soak.evidence import Json, Picture

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
LONGEST_SIDE = 120
POOLS = {"repeated image": 4, "rare image": 200, "new image": 1 << 60}
"""How many there are of each kind. The prefix cache holds the first, and the server's cache of files the second."""
WEIGHTS = (50, 40, 10)  # new pictures fill that cache, and more of them would look like a leak


def draw_picture(rng: random.Random, image_processor: Any) -> tuple[str, Picture]:
    (kind,) = rng.choices(list(POOLS), WEIGHTS)
    own = random.Random(f"{kind} {rng.randrange(POOLS[kind])}")
    width, height = own.randint(1, LONGEST_SIDE), own.randint(1, LONGEST_SIDE)
    tokens = image_processor.get_number_of_image_patches(height, width) // image_processor.merge_size**2
    return kind, Picture(file_of(noise(own, width, height), own.choice(FORMATS)), tokens)


def noise(rng: random.Random, width: int, height: int) -> Image.Image:
    """It is blurred, so that scaling it down does not turn it grey."""
    return Image.frombytes("RGB", (16, 16), rng.randbytes(3 * 16 * 16)).resize((width, height))


def file_of(picture: Image.Image, format: str, **options: object) -> bytes:
    picture.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def tiled_tiff(side: int) -> bytes:
    """A black picture of 64 x 64 pixels in one tile, which may be far larger. Pillow writes no tiles."""
    tile = zlib.compress(bytes(side * side), 1)
    tags = {256: 64, 257: 64, 258: 8, 259: 8, 262: 1, 322: side, 323: side, 324: 8, 325: len(tile)}
    entries = b"".join(struct.pack("<HHLL", tag, 4, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<L", 8 + len(tile)) + tile + struct.pack("<H", len(tags)) + entries + bytes(4)


def chat_part(file: bytes) -> Json:
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{base64.b64encode(file).decode()}"}}


def responses_part(part: Json) -> Json:
    """From a chat's part, of text or an image."""
    if part["type"] == "text":
        return part | {"type": "input_text"}
    return {"type": "input_image", "image_url": part["image_url"]["url"]}


def messages_part(part: Json) -> Json:
    if part["type"] == "text":
        return part
    data = part["image_url"]["url"].partition(",")[2]
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
