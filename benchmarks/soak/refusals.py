"""Malformed and oversized requests, each with the status that it must get."""

import random

from benchmarks.soak.evidence import Json, Request
from benchmarks.soak.images import FORMATS, chat_part, file_of, messages_part, noise, responses_part
from benchmarks.soak.server import CONTEXT, MAX_BODY_BYTES

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
TOO_LARGE = b'{"prompt": "%b"}' % (b"a" * MAX_BODY_BYTES)
UNIQUE_ITEMS = {"type": "array", "uniqueItems": True}
UNENFORCEABLE_TOOL = {"name": "f", "strict": True, "parameters": {"type": "object", "properties": {"a": UNIQUE_ITEMS}}}


def _completion(status: int = 400, **fields: object) -> Request:
    return Request(COMPLETIONS, {"prompt": "hello", **fields}, status=status)


def _chat(**fields: object) -> Request:
    body: Json = {"messages": [{"role": "user", "content": "hello"}], **fields}
    return Request(CHAT, body, status=400)


def _with_damaged_image(path: str) -> list[Request]:
    """Each has a sound image first, which the server must then let go of."""
    files = [file_of(noise(random.Random(0), 64, 48), format) for format in FORMATS]
    translate = {CHAT: dict, RESPONSES: responses_part, MESSAGES: messages_part}[path]
    requests = []
    for damaged in (b"no picture", *(file[: len(file) // 2] for file in files)):
        message = {"role": "user", "content": [translate(chat_part(file)) for file in (files[0], damaged)]}
        requests.append(Request(path, {"input" if path == RESPONSES else "messages": [message]}, status=400))
    return requests


MALFORMED = [
    Request(COMPLETIONS, b"", status=400),
    Request(COMPLETIONS, b'{"prompt": "hel', status=400),
    Request(COMPLETIONS, b'{"prompt": "\xff\xfe"}', status=400),
    Request(COMPLETIONS, b'{"prompt": "\\ud800"}', status=400),
    Request(COMPLETIONS, b'{"prompt": "a", "temperature": NaN}', status=400),
    Request(CHAT, b"[1, 2]", status=400),
    Request(COMPLETIONS, status=405),
    Request("/v1/nothing", {}, status=404),
    Request("/v1/embeddings", {"input": "hello"}, status=400),
    Request("/detokenize", {"tokens": [-1]}, status=400),
    Request("/v1/unload_lora_adapter", {"lora_name": "nobody"}, status=404),
    _completion(404, model="nobody"),
    _completion(prompt=[]),
    _completion(prompt=[1, 10**9]),
    _completion(prompt=["fine", [-1]], stream=True),
    _completion(temperature=-1),
    _completion(max_tokens="many"),
    _completion(min_tokens=9, max_tokens=3),
    _completion(n=3, best_of=2),
    _completion(stop=[""]),
    _completion(logit_bias={"999999999": 1}),
    _completion(allowed_token_ids=[]),
    _completion(guided_regex="(unclosed", stream=True),
    _completion(guided_grammar="start: missing"),
    _completion(guided_json=UNIQUE_ITEMS),
    _completion(guided_regex="a", guided_choice=["a"]),
    _completion(guided_regex="a", use_beam_search=True, best_of=2),
    _chat(messages=[]),
    _chat(messages=[{"content": 5}]),
    _chat(tool_choice="required"),
    _chat(tools=[{"type": "function"}]),
    _chat(tools=[{"type": "function", "function": UNENFORCEABLE_TOOL}], tool_choice="required"),
    Request(RESPONSES, {"input": "hello", "previous_response_id": "resp_1"}, status=400),
    Request(RESPONSES, {"input": [{"type": "item_reference", "id": "1"}], "stream": True}, status=400),
    Request(MESSAGES, {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, status=400),
    Request(MESSAGES, {"model": "nobody", "messages": [{"role": "user", "content": "hello"}]}, status=404),
]
OVERSIZED = [
    Request(COMPLETIONS, TOO_LARGE, status=413),
    Request(COMPLETIONS, TOO_LARGE, status=413, chunked=True),
    Request(COMPLETIONS, b'{"prompt": %b}' % (b"[" * 5000 + b"]" * 5000), status=400),
    _completion(prompt=[5] * (CONTEXT + 1)),
    _completion(prompt="many words " * 2000),
    _completion(prompt=["a"] * 5000),
    _completion(max_tokens=CONTEXT),
    _completion(n=10**6),
    _completion(logprobs=1000),
    _completion(stop=["a"] * 1000),
    _chat(messages=[{"role": "user", "content": "again"}] * 1000),
    Request(RESPONSES, {"input": "many words " * 2000}, status=400),
    Request(MESSAGES, TOO_LARGE, status=413),
]
REFUSALS = {"malformed": MALFORMED, "oversized": OVERSIZED}
REFUSALS |= {f"damaged image by {path}": _with_damaged_image(path) for path in (CHAT, RESPONSES, MESSAGES)}
