"""Reads, decodes and resizes the images of prompts on worker threads. Pillow and numpy release the GIL meanwhile."""

import contextvars
import os
import re
import threading
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from hashlib import sha256
from typing import Any, NamedTuple

from crosswind.backend.media import MediaItem
from crosswind.checks import wrong
from crosswind.config import EngineConfig
from crosswind.engine.messages import EngineInfo
from crosswind.errors import EngineError, InputError, one_line, without_traceback
from crosswind.log import logger
from crosswind.models.vision.families import TOWER_TENSORS
from crosswind.models.vision.processor import ImageProcessor, ProcessedImage
from crosswind.text.cancellation import raise_if_cancelled
from crosswind.text.media.parts import ImageInput
from crosswind.text.media.sources import UrlReader, read_file
from crosswind.text.prompts import Prompt, context_exceeded
from crosswind.text.tokenizer import Tokenizer
from crosswind.weights.adapters.config import MERGE

IMAGE_THREADS = 32
"""More than there may be cores, since a thread may wait for a slow disk or host."""
MAX_DECODING = 16
MAX_OPEN_BYTES = 4 << 30
"""While the pixels of unfinished requests take this much memory, the next images wait to be read."""
CACHE_BYTES = 256 << 20
READ_AHEAD_BYTES = 16 << 20
"""So many bytes of a prompt's files are read and checked before one is decoded. A whole body of the server fits."""

Tokens = tuple[list[int], tuple[MediaItem, ...]]


class _Loaded(NamedTuple):
    """An image whose URL or path has been read."""

    source: Any
    low_detail: bool
    key: bytes | None
    """Set if `source` is a file's bytes."""

    @property
    def file_bytes(self) -> int:
        return len(self.source) if self.key else 0


class ImageReader:
    """Thread-safe."""

    def __init__(self, config: EngineConfig, info: EngineInfo, tokenizer: Tokenizer | None) -> None:
        self._max_images, self._max_model_len = config.max_images, info.max_model_len
        self._max_pixels, self._max_memory = config.max_image_pixels, config.max_image_memory
        self._urls = UrlReader(config.allowed_media_domains, config.allowed_local_media_path)
        self._threads = ThreadPoolExecutor(IMAGE_THREADS, "crosswind-images")
        self._decoding = threading.Semaphore(min(MAX_DECODING, os.cpu_count() or 1))
        self._cache = _Cache()
        self._processor_or_reason = _load_processor(info, tokenizer)

    def placeholder_for(self, count: int) -> str:
        """The token that a chat template writes for an image. Raises unless a prompt may have `count` images."""
        placeholder = _placeholder(self._processor)
        if count > self._max_images:
            raise InputError(
                f"The prompt has {count} images, but the limit is {self._max_images}. "
                "Send fewer, or raise limit_mm_per_prompt (--limit-mm-per-prompt).",
                "prompt",
            )
        return placeholder

    def check(self, prompt: Prompt) -> None:
        """All that is known without reading an image. The prompt has its token ids."""
        self.placeholder_for(count := len(prompt.images or ()))
        if not isinstance(prompt.mm_processor_kwargs, Mapping | None):
            raise wrong("mm_processor_kwargs", "a dict", prompt.mm_processor_kwargs)
        self.check_placeholders(prompt.token_ids, count)

    def check_placeholders(self, token_ids: list[int], count: int) -> None:
        processor = self._processor_or_reason
        if isinstance(processor, ImageProcessor) and (found := token_ids.count(processor.placeholder_id)) != count:
            raise InputError(
                f"The number of images is {count}, but the number of placeholders in the prompt is {found}. "
                f"Write {_placeholder(processor)} once for each image, as the chat template does, or use chat.",
                "prompt",
            )

    def start(self, prompt: Prompt) -> Future[Tokens | InputError]:
        """Runs `read` on a worker thread."""

        def read() -> Tokens | InputError:
            try:
                return self.read(prompt)
            except InputError as error:
                return without_traceback(error)

        try:
            return self._threads.submit(contextvars.copy_context().run, read)  # see `cancel_on`
        except RuntimeError:
            raise EngineError("This LLM is closed.") from None

    def read(self, prompt: Prompt) -> Tokens:
        """A checked prompt's token ids, with each image's tokens in place of its placeholder, and its media items.

        It decodes one image after another, so that a prompt costs no more time and memory than a full context.
        """
        from crosswind.text.media.memory import MemoryEstimate  # a start for text alone need not load Pillow

        images, kwargs = prompt.images or (), prompt.mm_processor_kwargs
        estimate = MemoryEstimate(self._max_memory or 0, self._processor, prompt)
        waiting: deque[_Loaded] = deque()
        processed: list[ProcessedImage] = []
        known: dict[bytes, ProcessedImage] = {}
        file_bytes = tokens = 0
        for index, image in enumerate(images):
            with _working_on(index):
                waiting.append(self._load(image, kwargs))
                file_bytes += waiting[-1].file_bytes
                estimate.add(*waiting[-1], file_bytes)
            while waiting and (file_bytes > READ_AHEAD_BYTES or index == len(images) - 1):
                file_bytes -= waiting[0].file_bytes
                with _working_on(len(processed)), estimate.decoding():
                    processed.append(self._process(waiting.popleft(), kwargs, known))
                if (tokens := tokens + processed[-1].num_tokens) > self._max_model_len:
                    raise InputError(
                        f"The images take at least {tokens} tokens. {context_exceeded(self._max_model_len)} Send fewer "
                        "or smaller images, lower their size in mm_processor_kwargs, or raise max_model_len.",
                        "prompt",
                    )
        return self._processor.expand(prompt.token_ids, processed)

    def close(self) -> None:
        self._threads.shutdown(wait=False)
        self._cache = _Cache()

    @property
    def _processor(self) -> ImageProcessor:
        if isinstance(self._processor_or_reason, str):
            raise InputError(f"The prompt has an image. {self._processor_or_reason}", "prompt")
        return self._processor_or_reason

    def _load(self, image: ImageInput, kwargs: Any) -> _Loaded:
        source = image.source
        if isinstance(source, str):
            source = self._urls.read(source)
        elif isinstance(source, os.PathLike):
            source = read_file(source)
        settings = ascii((image.low_detail, kwargs)).encode()
        key = sha256(source).digest() + sha256(settings).digest() if isinstance(source, bytes) else None
        return _Loaded(source, image.low_detail, key)

    def _process(self, image: _Loaded, kwargs: Any, known: dict[bytes, ProcessedImage]) -> ProcessedImage:
        """`known` has the prompt's earlier files, so that one that it repeats is in memory once."""
        from crosswind.text.media.decoding import to_picture

        source, low_detail, key = image
        if not key or not (processed := known.get(key) or self._cache.get(key)):
            with self._decoding:
                raise_if_cancelled()
                picture = to_picture(source, low_detail, self._max_pixels)
                processed = self._processor.process(picture, kwargs, bool(key and self._max_memory))
        if key:
            self._cache.put(key, known.setdefault(key, processed))
        return processed


@contextmanager
def _working_on(index: int) -> Iterator[None]:
    """Makes an error name the image."""
    raise_if_cancelled()
    try:
        yield
    except InputError as error:
        raise InputError(f"Image {index}: {error}", error.param or "prompt") from None
    except ValueError as error:
        raise InputError(f"Image {index} {error}", "prompt") from None


def check_adapter(name: str, skipped_tensors: Iterable[str]) -> None:
    """For the LoRA adapter of a prompt that has images."""
    if tensor := next((each for each in skipped_tensors if re.match(TOWER_TENSORS, each)), None):
        raise InputError(
            f"The adapter {name!r:.200} changes the vision tower ({tensor:.200}), which takes no adapter here, so it "
            f"works only for text. {MERGE}",
            "lora_request",
        )


class _Cache:
    """The files that were processed last. Each turn of a conversation sends all its earlier images again."""

    def __init__(self) -> None:
        self._images: OrderedDict[bytes, ProcessedImage] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def get(self, key: bytes) -> ProcessedImage | None:
        with self._lock:
            if key in self._images:
                self._images.move_to_end(key)
            return self._images.get(key)

    def put(self, key: bytes, image: ProcessedImage) -> None:
        with self._lock:
            if key not in self._images:
                self._images[key] = image
                self._bytes += image.nbytes
            while self._bytes > CACHE_BYTES:
                self._bytes -= self._images.popitem(last=False)[1].nbytes


def _placeholder(processor: ImageProcessor) -> str:
    return processor.placeholder or f"the token {processor.placeholder_id}"


def _load_processor(info: EngineInfo, tokenizer: Tokenizer | None) -> ImageProcessor | str:
    """The processor, or else why there is none."""
    if info.vision is None:
        return info.why_no_images
    try:
        return ImageProcessor(info.vision, tokenizer.hf if tokenizer else None)
    except Exception as error:  # transformers raises all kinds
        reason = f"The model's image processor did not load ({one_line(error):.400}), so it reads only text."
        logger.warning("%s", reason)
        return reason
