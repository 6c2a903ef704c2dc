"""Requests within the default limits whose work is a product of those limits, and the servers that take them."""

import asyncio
import gc
import random
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import transformers
from PIL import ExifTags, Image, PngImagePlugin

from benchmarks.soak.evidence import Check, Evidence, Json, Request
from benchmarks.soak.images import chat_part, file_of, messages_part, noise, responses_part, tiled_tiff
from benchmarks.soak.isolation import HeavyRequest, measure
from benchmarks.soak.models import write_dense_model, write_hybrid_model
from benchmarks.soak.reference import Reference
from benchmarks.soak.refusals import CHAT, COMPLETIONS, MESSAGES, RESPONSES
from benchmarks.soak.server import TEMPLATE, Server

VOCABULARY, CONTEXT = 49_152, 32_768
EMBEDDING_WIDTH = 1024
MOST_IMAGES = 256
MIB = 1 << 20
# No limit on requests is lowered. Steps are small, so that the model's own arithmetic is never the longest pause.
FLAGS = f"""
    --host 127.0.0.1 --port 0 --dtype float32 --generation-config vllm --max-model-len {CONTEXT}
    --block-size 16 --num-gpu-blocks-override 6000 --max-num-seqs 32 --max-num-batched-tokens 64
    --disable-log-requests --disable-uvicorn-access-log
""".split()
LORA_FLAGS = ["--enable-lora", "--allow-runtime-lora-updating"]

# Qwen3-VL's published max_pixels, and a context that holds more images than the limit on their memory allows
LARGE_IMAGE_FLAGS = "--mm-processor-kwargs.max_pixels 16777216 --max-model-len 40960 --num-gpu-blocks-override 2800"


def run_heavy_requests(folder: Path, server_flags: list[str], names: str, patience: float, evidence: Evidence) -> None:
    """Sends those whose name matches the regex `names`."""

    def run(model: str, flags: list[str], requests: Iterator[HeavyRequest], stream: Request | None) -> None:
        warm_up, *others = requests
        if not (chosen := [heavy for heavy in others if re.search(names, heavy.name)]):
            return
        command = [sys.executable, "-m", "crosswind", "serve", model, *FLAGS, *flags, *server_flags]
        with Server(command, Path(f"{model}.log"), patience) as server:
            gc.freeze()  # a full collection in this process would look like a pause of the server
            asyncio.run(measure(server, warm_up, stream, Evidence()))
            for heavy in chosen:
                if server.alive and not evidence.fault_counts[Check.HANGS]:
                    asyncio.run(measure(server, heavy, stream, evidence))
                    impact = evidence.impacts[-1]
                    pauses = ", ".join(f"{client} {seconds:.2f} s" for client, seconds in impact.pauses.items())
                    status = impact.status or "left"
                    print(f"{impact.name}: {status}, {impact.memory_mib:,.0f} MiB; {pauses}", file=sys.stderr)
            server.stop(evidence)

    model = write_hybrid_model(folder / "generating", VOCABULARY, CONTEXT, width=64, patch_size=16)
    adapter = Reference(model, takes_images=True).write_adapters(folder / "heavy-adapters")["ash"]
    stream = _completion(max_tokens=8000, stream=True, temperature=0, ignore_eos=True)
    run(
        model,
        [*LORA_FLAGS, "--chat-template", TEMPLATE, "--tool-call-parser", "hermes"],
        _for_generation(adapter),
        stream,
    )
    model = write_hybrid_model(folder / "seeing", context=2 * CONTEXT, width=64, patch_size=16)
    run(model, [*LARGE_IMAGE_FLAGS.split(), "--chat-template", TEMPLATE], _for_image_memory(), stream)
    model = write_dense_model(folder / "embedding", context=CONTEXT, width=EMBEDDING_WIDTH, layers=1)
    run(model, ["--runner", "pooling"], _for_embedding(), None)
    classifier = transformers.LlamaForSequenceClassification
    model = write_dense_model(folder / "reranking", context=CONTEXT, width=64, layers=1, model_class=classifier)
    run(model, [], _for_reranking(), None)


def _for_generation(adapter: Path) -> Iterator[HeavyRequest]:
    rng = random.Random(0)

    def token_ids(count: int) -> list[int]:
        return rng.choices(range(VOCABULARY - 1), k=count)

    def bias(count: int) -> Json:
        return {str(token): rng.uniform(-1, 1) for token in range(count)}

    load_adapter = Request("/v1/load_lora_adapter", {"lora_name": "a", "lora_path": str(adapter), "load_inplace": True})
    request = _completion(prompt=token_ids(200), echo=True, logprobs=20, logit_bias=bias(2), guided_regex="a+", n=32)
    yield HeavyRequest("Warm-up", [request, _chat_about([file_of(noise(rng, 99, 99), "JPEG")])], probe=load_adapter)

    words = r"(\w+ ?){1,2000}"  # with this vocabulary, the lexer fails after about 200 tokens
    long, short = (_completion(guided_regex=words, min_tokens=count, max_tokens=count) for count in (600, 8))
    yield HeavyRequest("A regex that exhausts its lexer", [long], neighbour=short, may_be_refused=True)
    requests = [_completion(400, guided_regex="a?" * (100_000 + number)) for number in range(8)]
    yield HeavyRequest("8 slow grammars whose clients leave", requests, probe=load_adapter, leaves_after=0.5)
    schema = {"type": "object", "properties": {f"field{number}": {"type": "integer"} for number in range(501)}}
    yield HeavyRequest("501 optional properties", [_completion(guided_json=schema)])
    grammar = 'root ::= text [a-m] ("(" root ")")? [s-z]\ntext ::= [^\\n]+'
    yield HeavyRequest("A grammar with slow masks", [_completion(guided_grammar=grammar)])
    request = _completion(guided_grammar=grammar, n=256, max_tokens=100)
    yield HeavyRequest("A grammar with slow masks, n=256", [request], leaves_after=4)

    scored = {"prompt": token_ids(1000), "echo": True, "logprobs": 20, "n": 150, "max_tokens": 1}
    yield HeavyRequest("Echoed logprobs, n=150, streamed", [_completion(stream=True, **scored)])
    yield HeavyRequest("Echoed logprobs, n=150, whole", [_completion(**scored)])
    request = _completion(logit_bias=bias(VOCABULARY), n=128, max_tokens=4)
    yield HeavyRequest("A bias for every token, n=128", [request])

    ending = {"min_tokens": 2, "stop_token_ids": token_ids(256)}
    request = _completion(logit_bias=bias(VOCABULARY), n=1024, max_tokens=4, **ending)
    yield HeavyRequest("That bias and 256 stop tokens, n=1024", [request], leaves_after=1.5)

    stops = [f"{number:04}" * 256 for number in range(256)]
    request = _completion(use_beam_search=True, best_of=1024, max_tokens=4)
    yield HeavyRequest("1,024 beams", [request], leaves_after=2)
    request = _completion(use_beam_search=True, best_of=256, max_tokens=4, stop=stops, repetition_penalty=1.1)
    yield HeavyRequest("256 beams, 256 stop strings", [request], leaves_after=2)
    request = _completion(prompt=["hello"] * 4096, use_beam_search=True, best_of=2, stop=stops)
    yield HeavyRequest("4,096 searches, 256 stop strings", [request], leaves_after=1.5)
    request = _completion(prompt=["hello"] * 4096, cache_salt="s" * 4 * MIB)
    yield HeavyRequest("4,096 prompts, a salt of 4 MiB", [request], leaves_after=1.5, may_be_refused=True)

    request = _completion(prompt=token_ids(8000), n=1024, max_tokens=1)
    yield HeavyRequest("A long prompt, n=1024", [request], leaves_after=3)
    request = _completion(prompt=["hello"] * 16, n=1024, max_tokens=1)
    yield HeavyRequest("16 short prompts, n=1024", [request], leaves_after=1.5)
    request = _completion(prompt=[token_ids(500) for _ in range(4096)])
    yield HeavyRequest("4,096 prompts", [request], leaves_after=2, may_be_refused=True)
    request = _completion(prompt=[token_ids(32_000) for _ in range(15)], n=1024)
    yield HeavyRequest("15 long prompts, n=1024", [request], leaves_after=2, may_be_refused=True)

    for count, status in ((2000, 200), (50_000, 400)):
        request = Request(
            CHAT, {"messages": [{"role": "user", "content": "a"}] * count, "max_tokens": 1}, status=status
        )
        yield HeavyRequest(f"A chat of {count:,} messages", [request], leaves_after=1.5)
    yield HeavyRequest("/detokenize of 2 million ids", [Request("/detokenize", {"tokens": token_ids(2_000_000)})])
    yield HeavyRequest("8 million ids", [Request(COMPLETIONS, b'{"prompt":[%b0]}' % (b"0," * 8_000_000), status=400)])
    text = "many words " * (8 * MIB // 11)
    yield HeavyRequest("A prompt of 8 MiB", [_completion(400, prompt=text)])
    yield HeavyRequest("A prompt of 8 MiB, truncated", [_completion(prompt=text, truncate_prompt_tokens=100)])
    yield HeavyRequest("/tokenize of 8 MiB", [Request("/tokenize", {"prompt": text})])
    yield from _for_agents(text)
    yield from _for_images()


def _for_agents(long_text: str) -> Iterator[HeavyRequest]:
    def responses(name: str, status: int = 200, **fields: object) -> HeavyRequest:
        request = Request(RESPONSES, {"input": "hello", "max_output_tokens": 1, **fields}, status=status)
        return HeavyRequest(f"Responses: {name}", [request], leaves_after=3)

    def messages(name: str, status: int = 200, path: str = MESSAGES, **fields: object) -> HeavyRequest:
        request = Request(path, {"messages": [_user("hello")], "max_tokens": 1, **fields}, status=status)
        return HeavyRequest(f"Messages: {name}", [request], leaves_after=3)

    call = {"type": "function_call", "call_id": "1", "name": "f", "arguments": '{"a": 1}'}
    cut = {"truncate_prompt_tokens": 100}  # or they would be refused as too long
    turn = [call, {"type": "function_call_output", "call_id": "1", "output": "a"}]
    yield responses("1,000 calls and their results", input=[_user("a"), *turn * 1000], **cut)
    yield responses("90,000 items", 400, input=[_user("a")] * 90_000)
    yield responses("25,000 calls in one turn", input=[_user("a"), *[call] * 25_000], **cut)
    tools = [{"type": "custom", "name": str(number)} for number in range(90_000)]
    namespace = {"type": "namespace", "name": "n" * 16, "description": long_text, "tools": tools}
    yield responses("90,000 tools", 400, tools=[namespace], stream=True)
    namespace = namespace | {"tools": tools[:8192]}
    yield responses("8,192 tools, repeated by a stream that fails", tools=[namespace], stream=True)
    yield responses("8 MiB of metadata, repeated by a stream", metadata={"a": long_text}, stream=True)
    yield responses("a whole reply of 8,000 tokens", max_output_tokens=8000, ignore_eos=True)

    yield messages("90,000 blocks", messages=[_user([{"type": "text", "text": "a"}] * 90_000)], **cut)
    yield messages("90,000 results", 400, messages=[_user([{"type": "tool_result", "tool_use_id": "1"}] * 90_000)])
    use = {"type": "tool_use", "id": "1", "name": "f", "input": {"a": [0] * 390_000}}
    yield messages("a call with 390,000 values", messages=[_user("a"), {"role": "assistant", "content": [use]}], **cut)
    yield messages("count_tokens of 8 MiB", path=f"{MESSAGES}/count_tokens", system=long_text)


def _for_images() -> Iterator[HeavyRequest]:
    rng = random.Random(0)
    photo = file_of(noise(rng, 5712, 4284), "JPEG", exif=_turned())
    yield HeavyRequest("Images: 8 photos of 24 megapixels", [_chat_about([photo + bytes(n) for n in range(8)])])
    request = replace(_chat_about([file_of(Image.new("1", (9200, 6900)), "PNG")]), status=400)
    yield HeavyRequest("Image: a PNG of 63 megapixels", [request])
    part = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "%2B" * 5 * MIB}}
    yield HeavyRequest("Image: a URL of 5 million escapes", [Request(CHAT, {"messages": [_user([part])]}, status=400)])

    def small_files(count: int) -> list[bytes]:
        return [file_of(noise(rng, 256, 256), "JPEG") for _ in range(count)]

    name = f"Images: {MOST_IMAGES} in one prompt"
    yield HeavyRequest(name, [_chat_about(small_files(MOST_IMAGES))], leaves_after=4)
    yield HeavyRequest(f"{name}, n=1024", [_chat_about(small_files(MOST_IMAGES), n=1024)], leaves_after=3)
    parts = [responses_part(chat_part(file)) for file in small_files(MOST_IMAGES)]
    yield HeavyRequest(f"{name}, by Responses", [Request(RESPONSES, {"input": [_user(parts)]})], leaves_after=2)
    parts = [messages_part(chat_part(b"a"))] * 40_000
    yield HeavyRequest("Images: 40,000, by Messages", [Request(MESSAGES, {"messages": [_user(parts)]}, status=400)])


def _for_image_memory() -> Iterator[HeavyRequest]:
    """Pairs of requests: one just under --max-image-memory, and one just over it."""
    rng = random.Random(0)

    def pair(name: str, files: Callable[[int], list[bytes]], under: int, over: int, path: str) -> list[HeavyRequest]:
        def request(size: int, status: int) -> HeavyRequest:
            parts = [chat_part(file) if path == CHAT else messages_part(chat_part(file)) for file in files(size)]
            body = {"messages": [_user(parts)], "max_tokens": 1}
            return HeavyRequest(f"Image memory: {name.format(size)}", [Request(path, body, status=status)])

        return [request(under, 200), request(over, 400)]

    def photo(mode: str, format: str, file_mib: int, height: int, **options: object) -> list[bytes]:
        """Bytes after a file's end are skipped. They give it the size of a real photo."""
        picture = noise(rng, 5712, height).point(lambda value: value & 0xF0).convert(mode)  # it compresses well
        if picture.has_transparency_data:
            picture.putalpha(99)
        return [file_of(picture, format, exif=_turned(), **options).ljust(file_mib * MIB, b"\xfb")]

    def squares(count: int) -> list[bytes]:
        """The files differ, so each takes memory. Their pixels are equal, so the tower runs once."""
        file = file_of(noise(rng, 512, 512), "JPEG")
        return [file + bytes(number) for number in range(count)]

    def pages_and_photo(count: int) -> list[bytes]:
        return [file_of(noise(rng, *size), "JPEG") for size in [*[(1240, 1754)] * count, (4032, 3024)]]

    def with_texts(count: int) -> list[bytes]:
        texts = PngImagePlugin.PngInfo()
        for number in range(count):
            texts.add_itxt(str(number), "\N{SUN WITH FACE}".ljust(MIB - 4), zip=True)
        return [file_of(noise(rng, 64, 64), "PNG", pnginfo=texts)]

    text = _completion(prompt=rng.choices(range(500), k=40_000), max_tokens=1)  # it makes the KV cache resident
    yield HeavyRequest("Warm-up", [text, _chat_about(squares(1))])
    distinct = [file_of(noise(rng, 384, 384), "JPEG") for _ in range(240)]
    yield HeavyRequest("Image memory: 240 images that each run the tower", [_chat_about(distinct)])
    yield from pair("{} images", squares, 150, 156, CHAT)
    # The others only count tokens, because on a CPU the tower's own memory for a large image is host memory too.
    count = f"{MESSAGES}/count_tokens"
    yield from pair("{} pages and a photo", pages_and_photo, 13, 14, count)
    yield from pair("a small TIFF with a tile of side {}", lambda side: [tiled_tiff(side)], 15_616, 15_872, count)
    yield from pair("a PNG with {} compressed texts", with_texts, 58, 60, count)
    for name, files, under, over in (
        ("JPEG of 10 MiB", partial(photo, "RGB", "JPEG", 10), 4284, 4500),
        ("progressive CMYK JPEG", partial(photo, "CMYK", "JPEG", 2, progressive=True, subsampling=0), 3450, 3600),
        ("PNG with transparency", partial(photo, "LA", "PNG", 4, compress_level=1), 4950, 5100),
        ("GIF with transparency", partial(photo, "L", "GIF", 4, transparency=0), 4950, 5100),
        ("BMP", partial(photo, "1", "BMP", 4), 4950, 5100),
        ("TIFF", partial(photo, "RGBA", "TIFF", 2, compression="tiff_deflate", strip_size=1 << 30), 3180, 3300),
        ("lossless WebP", partial(photo, "RGBA", "WEBP", 2, lossless=True, method=0, quality=0), 2220, 2300),
    ):
        yield from pair(f"a {name}, 5712 x {{}}", files, under, over, count)


def _turned() -> Image.Exif:
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return exif


def _for_embedding() -> Iterator[HeavyRequest]:
    yield HeavyRequest("Warm-up", [Request("/v1/embeddings", {"input": ["a"] * 100})])
    yield HeavyRequest("4,096 embeddings as floats", [Request("/v1/embeddings", {"input": ["a"] * 4096})])


def _for_reranking() -> Iterator[HeavyRequest]:
    def rerank(name: str, query: str, documents: list[str], status: int = 200, **fields: object) -> HeavyRequest:
        request = Request("/rerank", {"query": query, "documents": documents, **fields}, status=status)
        return HeavyRequest(name, [request], leaves_after=3)

    text = "many words " * (8 * MIB // 11)
    yield rerank("Warm-up", "a", ["b"] * 100)
    yield rerank("Reranking 4,096 documents", "a", ["b"] * 4096)
    yield rerank("A query of 1,000 tokens for 4,096 documents", text, ["b"] * 4096, max_tokens_per_query=1000)
    yield rerank("A query of 8 MiB for 4,096 documents", text, ["b"] * 4096, 400, truncate_prompt_tokens=-1)
    yield rerank("A document of 8 MiB, truncated", "a", [text], truncate_prompt_tokens=100)
    yield rerank("4,096 documents of 2 KiB, truncated", "a", [text[:2048]] * 4096, max_tokens_per_doc=4)
    yield HeavyRequest("4,096 texts to classify", [Request("/classify", {"input": ["a"] * 4096})])


def _user(content: object) -> Json:
    return {"role": "user", "content": content}


def _chat_about(files: list[bytes], **fields: object) -> Request:
    return Request(CHAT, {"messages": [_user(list(map(chat_part, files)))], "max_tokens": 1, **fields})


def _completion(status: int = 200, **fields: object) -> Request:
    return Request(COMPLETIONS, {"prompt": "hello", **fields}, status=status)
