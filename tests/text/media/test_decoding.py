import io
import random
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import ExifTags, Image
from transformers.image_utils import load_image

from crosswind.text.media import decoding
from crosswind.text.media.decoding import FORMATS, to_picture
from tests.support.pictures import file_of, noise

PICTURE = noise()


def opened(data):
    return Image.open(io.BytesIO(data))


def same(first, second):
    return first.mode == second.mode == "RGB" and np.array_equal(first, second)


@pytest.mark.parametrize("orientation", range(10))
@pytest.mark.parametrize("format", ["JPEG", "WEBP", "PNG", "TIFF"])
def test_a_rotated_photo_is_upright_as_in_transformers(format, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    data = file_of(PICTURE, format, exif=exif)
    expected = load_image(opened(data))
    assert expected.size == ((32, 48) if 5 <= orientation <= 8 else (48, 32))
    assert same(to_picture(data), expected) and same(to_picture(opened(data)), expected)


@pytest.mark.parametrize(
    ("mode", "format"), [("CMYK", "JPEG"), ("L", "JPEG"), ("1", "TIFF"), ("P", "PNG"), ("P", "GIF"), ("RGB", "BMP")]
)
def test_each_colour_mode_gives_what_transformers_gives(mode, format):
    data = file_of(PICTURE.convert(mode), format)
    assert opened(data).mode == mode and same(to_picture(data), load_image(opened(data)))


@pytest.mark.parametrize(
    ("mode", "colour", "format", "options", "expected"),
    [
        ("RGBA", (0, 0, 0, 0), "PNG", {}, (255, 255, 255)),
        ("RGBA", (255, 0, 0, 51), "WEBP", {"lossless": True}, (255, 204, 204)),
        ("LA", (0, 51), "PNG", {}, (204, 204, 204)),
        ("P", 0, "GIF", {"transparency": 0}, (255, 255, 255)),
        ("RGB", (1, 2, 3), "PNG", {"transparency": (1, 2, 3)}, (255, 255, 255)),
        ("I;16", 0x8000, "PNG", {}, (128, 128, 128)),
    ],
)
def test_transparency_is_white_and_16_bits_keep_their_shade(mode, colour, format, options, expected):
    assert to_picture(file_of(Image.new(mode, (4, 4), colour), format, **options)).getcolors() == [(16, expected)]


def test_every_shade_at_every_opacity_is_composited_as_by_pillow():
    shade, alpha = np.indices((256, 256), np.uint8)
    layer = Image.fromarray(np.dstack([shade, shade, shade, alpha]))
    assert same(to_picture(layer), Image.alpha_composite(Image.new("RGBA", layer.size, "white"), layer).convert("RGB"))


@pytest.mark.parametrize("format", FORMATS)
def test_an_image_that_was_closed_unread_is_not_called_damaged(format, tmp_path):
    PICTURE.save(path := tmp_path / "a", format)
    with Image.open(path) as unread, Image.open(path) as loaded:
        loaded.load()
    assert to_picture(loaded).size == PICTURE.size
    if format != "WEBP":  # its whole file is read when it is opened
        with pytest.raises(ValueError, match="was closed before it was read"):
            to_picture(unread)


@pytest.mark.parametrize("format", ["GIF", "WEBP", "TIFF"])
def test_an_animation_gives_its_first_frame(format):
    red, blue = (Image.new("RGB", (4, 4), colour) for colour in ("red", "blue"))
    assert same(to_picture(file_of(red, format, save_all=True, append_images=[blue], lossless=True)), red)


def test_an_array_and_low_detail():
    assert same(to_picture(np.asarray(PICTURE)), PICTURE)
    assert to_picture(Image.new("RGB", (1024, 100)), low_detail=True).size == (512, 50)
    assert to_picture(PICTURE, low_detail=True).size == PICTURE.size


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [8001, 10_000, 60_000])
def test_too_many_pixels_are_refused_from_the_header_alone(side):
    data = bytearray(file_of(PICTURE))
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(ValueError, match="more than 64,000,000 pixels"):
        to_picture(bytes(data))


def test_the_option_limits_the_pixels():
    data = file_of(PICTURE)
    for limit in (1536, 0, None):
        assert same(to_picture(data, max_pixels=limit), PICTURE)
    with pytest.raises(ValueError, match=r"has 1,536 pixels.*--max-image-pixels"):
        to_picture(data, max_pixels=1535)


@pytest.mark.slow
def test_a_very_large_jpeg_keeps_its_size():
    assert to_picture(file_of(Image.new("L", (8000, 6000)), "JPEG")).size == (8000, 6000)


def test_too_many_bytes(monkeypatch):
    monkeypatch.setattr(decoding, "MAX_FILE_BYTES", 100)
    with pytest.raises(ValueError, match="is larger than"):
        to_picture(file_of(PICTURE))


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (b"", "none of these formats"),
        (file_of(PICTURE, "EPS"), "none of these formats"),
        (file_of(PICTURE, "JPEG")[:-300], "is damaged"),
        (Image.new("RGB", (0, 3)), "no pixels"),
        (Image.new("1", (1, 65_536)), "has a side of more than 65,535"),
        (np.zeros((4, 4, 3)), "uint8 array"),
        (7, "PIL image"),
    ],
    ids=range(7),
)
def test_what_is_no_picture_is_refused(source, words):
    with pytest.raises(ValueError, match=words):
        to_picture(source)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", FORMATS)
def test_a_damaged_file_gives_a_picture_or_a_value_error(format, monkeypatch):
    monkeypatch.setattr(decoding, "MAX_PIXELS", 100_000)
    whole, rng, refused = file_of(PICTURE, format), random.Random(0), 0
    for _ in range(60):
        data = bytearray(whole[: rng.choice([len(whole), rng.randrange(1, len(whole))])])
        data[rng.randrange(min(len(data), 200))] = rng.randrange(256)
        try:
            assert to_picture(bytes(data)).mode == "RGB"
        except ValueError as error:
            refused += 1
            assert str(error).startswith(("is damaged", "has "))
    assert refused


def test_threads_may_share_an_image_that_is_not_loaded_yet():
    picture = noise(size=(500, 500))
    shared = opened(file_of(picture))
    with ThreadPoolExecutor(8) as threads:
        assert all(same(each, picture) for each in threads.map(to_picture, [shared] * 8))
