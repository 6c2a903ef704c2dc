"""The limit on the memory of a prompt's images. The soak test compares the estimate with resident memory."""

import json
import re
import struct
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from benchmarks.soak.images import tiled_tiff
from crosswind import InputError, heap
from crosswind.config import SERVER_IMAGE_MEMORY, EngineConfig
from crosswind.models.vision import processor
from crosswind.models.vision.families import VisionInfo, with_options
from crosswind.text.media import decoding, images
from crosswind.text.media.parts import ImageInput
from crosswind.text.prompts import Prompt
from tests.support.pictures import data_url, file_of, noise
from tests.support.vision import BEGIN_ID, IMAGE_ID, _tokenizer

pytestmark = pytest.mark.slow

QWEN = {"image_processor_type": "Qwen2VLImageProcessor"}
PUBLISHED = {
    "qwen3_vl": QWEN | {"patch_size": 16, "size": {"shortest_edge": 65536, "longest_edge": 16777216}},
    "qwen2_5_vl": QWEN | {"patch_size": 14, "min_pixels": 3136, "max_pixels": 12845056},
    "idefics3": {"image_processor_type": "Idefics3ImageProcessor"}
    | {"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}},
    "gemma3": {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 896, "width": 896}},
    "gemma4": {"image_processor_type": "Gemma4ImageProcessor", "patch_size": 16, "max_soft_tokens": 280},
    "mistral3": {"image_processor_type": "PixtralImageProcessor", "patch_size": 14, "size": {"longest_edge": 1540}},
}
CROPS = {"do_pan_and_scan": True}
SETTINGS = [*((name, None) for name in PUBLISHED), ("gemma3", CROPS)]
PHOTO_12, PHOTO_24, PAGE = (4032, 3024), (5712, 4284), (1240, 1754)
SMALL_JPEG = file_of(noise(), "JPEG")


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    @cache
    def make(name="qwen3_vl", limit=SERVER_IMAGE_MEMORY):
        (folder := tmp_path_factory.mktemp(name)).joinpath("preprocessor_config.json").write_text(
            json.dumps(PUBLISHED[name])
        )
        config = {"model_type": name, "image_token_id": IMAGE_ID, "boi_token_id": BEGIN_ID}
        vision = VisionInfo(folder, config, with_options(name, PUBLISHED[name], None))
        info, tokenizer = SimpleNamespace(vision=vision, max_model_len=1 << 20), SimpleNamespace(hf=_tokenizer(name))
        return images.ImageReader(EngineConfig("model", max_image_memory=limit), info, tokenizer)

    return make


def read(reader, sources, options=None, low_detail=False):
    prompt = Prompt(None, [reader._processor.placeholder_id] * len(sources))
    prompt.images, prompt.mm_processor_kwargs = [ImageInput(each, low_detail) for each in sources], options
    return reader.read(prompt)[1]


@pytest.fixture
def fits(monkeypatch):
    """Whether the images pass the limit. A refusal must come before any is decoded."""

    def stop(*_):
        raise ValueError("would be decoded")

    def check(reader, files, *arguments):
        with pytest.raises(InputError, match=r"would be decoded|--max-image-memory") as error:
            read(reader, list(map(data_url, files)), *arguments)
        return "would be decoded" in str(error.value)

    monkeypatch.setattr(decoding, "to_picture", stop)
    return check


def jpegs(size, count=1, file_bytes=0, **options):
    """Different files, of which only the header is right."""
    file = file_of(noise(), "JPEG", **options)
    file = file.replace(struct.pack(">BHH", 8, 32, 48), struct.pack(">BHH", 8, *size[::-1]), 1).ljust(file_bytes, b"a")
    return [file + bytes(number) for number in range(count)]


@pytest.mark.parametrize(("name", "options"), SETTINGS)
def test_ordinary_requests_fit_with_the_published_settings(reader, fits, name, options):
    pages = 9 if name == "idefics3" else 16  # SmolVLM's context holds no more
    for files in (jpegs(PHOTO_12, 2, 4 << 20), jpegs(PHOTO_24, 1, 10 << 20), jpegs(PAGE, pages, 300_000)):
        assert fits(reader(name), files, options)
    assert fits(reader(name), jpegs(PHOTO_24, progressive=True), options)
    assert not fits(reader(name), jpegs((8000, 6000)), options)


def test_each_factor_counts_and_each_remedy_works(reader, fits):
    pages = jpegs(PAGE, 24)
    assert not fits(reader(), pages)
    assert fits(reader(), pages, {"max_pixels": 1 << 20}) and fits(reader(), pages, None, True)
    assert fits(reader(limit=512), pages) and fits(reader(limit=0), pages) and fits(reader(limit=None), pages)
    assert fits(reader(), jpegs((64, 64), 3)) and not fits(reader(), jpegs((64, 64), 3), {"min_pixels": 1 << 24})
    assert fits(reader(), jpegs((5712, 4600))) and not fits(reader(), jpegs((5712, 4600), 1, 11 << 20))
    assert fits(reader("gemma3"), wide := jpegs((8000, 500), 4))
    assert not fits(reader("gemma3"), wide, CROPS | {"pan_and_scan_max_num_crops": 16})


def test_a_refusal_names_the_limit_that_would_do(reader):
    file = file_of(noise(size=(1024, 1024)), "BMP")
    with pytest.raises(InputError, match=r"Image 0 brings .* limit is 30 MiB.*max_pixels.*--max-image-memory") as error:
        read(reader(limit=30), [file])
    needed = int(re.search(r"to (\d+) MiB", str(error.value))[1])
    with pytest.raises(InputError, match="--max-image-memory"):
        read(reader(limit=needed - 1), [file])
    assert read(reader(limit=needed), [file]) and not heap._users


@pytest.mark.parametrize(("options", "low_detail"), [(None, False), ({"max_pixels": 1 << 16}, True)])
def test_an_image_that_is_too_large_to_decode_must_be_scaled_down_by_the_sender(reader, options, low_detail):
    with pytest.raises(InputError, match=r"scale it down before you send it.*--max-image-memory") as error:
        read(reader(), jpegs((8064, 6048)), options, low_detail)
    assert "mm_processor_kwargs" not in str(error.value)


def test_a_repeated_file_counts_once_and_is_in_memory_once(reader, monkeypatch):
    monkeypatch.setattr(images, "CACHE_BYTES", 0)
    items = read(reader(), [file_of(noise(size=(1024, 1024)), "JPEG")] * 100)
    assert len(items) == 100 and len({id(item.arrays["pixels"]) for item in items}) == 1


def test_files_that_are_not_in_the_body_are_not_all_held_at_once(reader, tmp_path):
    paths = [tmp_path / str(number) for number in range(10)]
    for number, path in enumerate(paths):
        path.write_bytes(file_of(noise(number)).ljust(9 << 20))
    expected = [read(reader(), [noise(number)])[0].digest for number in range(10)]
    assert [item.digest for item in read(reader(limit=48), paths)] == expected
    with pytest.raises(InputError, match=r"Image 1 brings"):
        read(reader(limit=32), paths)


def png_with_texts(count):
    texts = PngImagePlugin.PngInfo()
    for number in range(count):
        texts.add_itxt(str(number), "a" * 1_000_000, zip=True)
    return file_of(noise(), pnginfo=texts)


def tiff_with_strips(count):
    entry = struct.pack("<HHL", 273, 4, 1)
    return file_of(noise(), "TIFF").replace(entry, struct.pack("<HHL", 273, 4, count)) + bytes(4 * count)


def jpeg_with(segment):
    return lambda count: SMALL_JPEG[:2] + segment * count + SMALL_JPEG[2:]


def jpeg_with_a_scan_for_each_channel(height):
    (file,) = jpegs((5712, height), subsampling=0)
    return file.replace(b"\xff\xda\0\x0c\3", b"\xff\xda\0\x08\1")


@pytest.mark.parametrize(
    ("write", "usual", "unusual"),
    [
        (tiled_tiff, 256, 16_384),
        (tiff_with_strips, 1000, 1_000_000),
        (png_with_texts, 3, 62),
        (jpeg_with(b"\xff\xe5\0\2"), 100, 2_000_000),
        (jpeg_with(b"\xff\xe1\xff\xffExif\0\0".ljust(65537, b"\0")), 1, 100),
        (jpeg_with(b"\xff\xc0\xff\xfe\x08\0\x20\0\x30\3".ljust(65536, b"\1")), 0, 100),
        (jpeg_with_a_scan_for_each_channel, 3000, 4600),
        (lambda size: file_of(noise(), "GIF", comment=b"a").replace(b"\1a\0", b"\1a" * size + b"\0"), 9, 3_000_000),
        (lambda size: file_of(noise(), "WEBP", exif=bytes(size)), 60_000, 5_000_000),
        (lambda height: file_of(Image.new("L", (4032, height)), "WEBP", method=0), 3024, 3600),
    ],
    ids=range(10),
)
def test_a_files_layout_and_metadata_count(reader, fits, write, usual, unusual):
    assert fits(reader(), [write(usual)]) and not fits(reader(), [write(unusual)])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", decoding.FORMATS)
def test_the_estimate_refuses_only_the_damaged_files_that_the_decoder_refuses(reader, format):
    def outcome(limit, file):
        try:
            return read(reader(limit=limit), [file])[0].digest
        except InputError as error:
            return "--max-image-memory" in str(error) or None

    whole, rng = file_of(noise(), format), np.random.default_rng(0)
    for _ in range(60):
        file = bytearray(whole[: rng.choice([len(whole), rng.integers(1, len(whole))])])
        file[rng.integers(min(len(file), 200))] = rng.integers(256)
        assert (limited := outcome(64, bytes(file))) is True or limited == outcome(0, bytes(file))


@pytest.mark.parametrize(("name", "options"), SETTINGS)
def test_saving_memory_changes_no_pixel_and_the_plan_covers_the_result(reader, monkeypatch, name, options):
    monkeypatch.setattr(processor, "_RESIZE_BY_CHANNEL_BYTES", 0)
    own = reader(name)._processor
    for size in [(1801, 613), (300, 1000), (1025, 1024), (40, 7)]:
        plain, saving = (own.process(noise(size=size), options, save_memory) for save_memory in (False, True))
        assert [item.digest for item in saving.items] == [item.digest for item in plain.items]
        assert plain.nbytes <= own.memory(size, options)[1] + 1024


@pytest.mark.parametrize("size", [(1801, 613), (301, 1000), (700, 520), (500, 500), (900, 200)])
def test_gemmas_crops_are_those_of_transformers(reader, size):
    own, picture = reader("gemma3")._processor, noise(size=size)
    options = CROPS | {name: value for name, value in own._info.settings.items() if name.startswith("pan_and_scan")}
    expected = own._hf([picture], do_rescale=False, do_normalize=False, **options)["pixel_values"]
    assert np.array_equal([item.arrays["pixels"] for item in own.process(picture, CROPS).items], expected)


def test_a_callers_picture_stays_open(reader):
    read(reader(), [picture := noise()])
    assert np.array_equal(picture, noise())
