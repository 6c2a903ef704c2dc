"""The request sets on which engines are timed. The same name gives the same token ids on any machine."""

import random
import re
from typing import NamedTuple

TOKEN_IDS = (100, 10_000)  # inclusive; clear of the special tokens, and within any real vocabulary
CUSTOM_EXAMPLE = "requests=64,prompt=100-500,output=128,prefix=1024,groups=4"


class SampleRequest(NamedTuple):
    prompt_token_ids: list[int]
    max_tokens: int


class Shape(NamedTuple):
    requests: int
    prompt: tuple[int, int]
    """An inclusive range of lengths, after the prefix."""
    output: tuple[int, int]
    """An inclusive range. EOS is ignored, so each request produces exactly the length drawn."""
    prefix: int = 0
    """Tokens that the prompts of a group share."""
    groups: int = 1
    """How many different prefixes there are. The requests cycle through them."""


SHAPES = {
    "mixed": Shape(256, (100, 1024), (100, 1024)),
    "single": Shape(1, (128, 128), (256, 256)),
    "prefill": Shape(64, (4096, 4096), (1, 1)),
    "rag": Shape(256, (32, 128), (128, 128), prefix=3072),
    "team": Shape(16, (1000, 1000), (256, 256)),
    "long": Shape(4, (32_000, 32_000), (256, 256)),
    "cpu-mixed": Shape(32, (32, 256), (32, 128)),
    "cpu-single": Shape(1, (128, 128), (128, 128)),
}


def read_shape(name: str) -> Shape:
    """One of `SHAPES`, or a shape written out like `CUSTOM_EXAMPLE`."""
    if name in SHAPES:
        return SHAPES[name]
    error = ValueError(
        f"There is no workload {name!r}. Name one of {', '.join(SHAPES)}, or write a shape such as {CUSTOM_EXAMPLE}, "
        "where prefix and groups are optional."
    )
    ranges = {"prefix": (0, 0), "groups": (1, 1)}
    for part in name.split(","):
        match = re.fullmatch(r"(prompt|output)=(\d+)-(\d+)|(requests|prompt|output|prefix|groups)=(\d+)", part.strip())
        if not match:
            raise error
        key, *bounds = filter(None, match.groups())
        ranges[key] = int(bounds[0]), int(bounds[-1])
    if len(ranges) < len(Shape._fields) or any(not 0 < a <= b for key, (a, b) in ranges.items() if key != "prefix"):
        raise error
    return Shape(ranges["requests"][0], ranges["prompt"], ranges["output"], ranges["prefix"][0], ranges["groups"][0])


def workload(name: str, seed: int = 0) -> list[SampleRequest]:
    """Use a different seed to warm up. Otherwise the timed run hits the prefix cache."""
    shape, rng = read_shape(name), random.Random(seed)

    def tokens(count: int) -> list[int]:
        return [rng.randint(*TOKEN_IDS) for _ in range(count)]

    prefixes = [tokens(shape.prefix) for _ in range(shape.groups)]
    return [
        SampleRequest(prefixes[index % shape.groups] + tokens(rng.randint(*shape.prompt)), rng.randint(*shape.output))
        for index in range(shape.requests)
    ]
