"""The rate of a batch under a JSON schema, against the same batch unconstrained.

    python benchmarks/structured.py benchmarks/models/qwen2.5-1.5b --tokenizer Qwen/Qwen2.5-1.5B-Instruct

The weights are random, so each request draws among all the tokens that the schema allows, and no two take the same way
through it. The list is too long to finish, so every output has `--output-tokens` tokens. Such a model would hardly ever
close a string, so the schema's strings come in three kinds, with a line of JSON for each:

    listed    Each is one of a few.
    free      Any text. A bias on the quotation mark ends it after about ten tokens; the unconstrained batch has it too.
    bounded   Any text up to a greatest length. Masks cost the most near it. A string runs into it, unless its first
              token also closes it.
"""

import argparse
import json
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

from crosswind import LLM, SamplingParams, StructuredOutputsParams
from crosswind.entrypoints.flags import add_engine_flags, engine_options

PROMPT_TOKENS = 128
QUOTE_BIAS = 10
UNTIED = {"tie_word_embeddings": False}  # random embeddings are large, so a tied head would repeat the last token


def record(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def orders(text: Callable[[int], dict[str, Any]]) -> dict[str, Any]:
    item = record(product=text(60), quantity={"type": "integer", "minimum": 1, "maximum": 99})
    order = record(
        id={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{6}$"},
        date={"type": "string", "format": "date"},
        customer=record(name=text(40), city=text(30), member={"type": "boolean"}),
        status={"enum": ["placed", "paid", "shipped", "returned"]},
        items={"type": "array", "items": item, "minItems": 1, "maxItems": 3},
        note={"anyOf": [text(200), {"type": "null"}]},
    )
    return record(orders={"type": "array", "items": order, "minItems": 100})


SCHEMAS = {
    "listed": orders(lambda _: {"enum": ["red kettle", "blue lamp", "Oslo", "Lima", "left at the door"]}),
    "free": orders(lambda _: {"type": "string"}),
    "bounded": orders(lambda longest: {"type": "string", "maxLength": longest}),
}


def rate(llm: LLM, prompts: list[list[int]], params: SamplingParams) -> float:
    llm.reset_prefix_cache()
    began = time.perf_counter()
    outputs = llm.generate(prompts, params, use_tqdm=False)
    seconds = time.perf_counter() - began
    assert {len(output.outputs[0].token_ids) for output in outputs} == {params.max_tokens}
    assert not params.structured_outputs or all('"orders"' in output.outputs[0].text[:30] for output in outputs)
    return len(prompts) * len(outputs[0].outputs[0].token_ids) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a folder with a config.json")
    parser.add_argument("--requests", type=int, default=64)
    parser.add_argument("--output-tokens", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=3)
    add_engine_flags(parser)
    args = parser.parse_args()

    draw = random.Random(0)
    prompts = [[draw.randrange(100, 10_000) for _ in range(PROMPT_TOKENS)] for _ in range(args.requests)]
    options = {"load_format": "dummy"} | engine_options(args)
    if options["load_format"] == "dummy":
        options["hf_overrides"] = UNTIED | options.get("hf_overrides", {})
    with LLM(**options) as llm:
        (quote,) = llm.get_tokenizer().encode('"', add_special_tokens=False)
        for strings, schema in SCHEMAS.items():
            both = {"max_tokens": args.output_tokens, "logit_bias": {quote: QUOTE_BIAS} if strings == "free" else None}
            free = SamplingParams(ignore_eos=True, **both)
            bound = SamplingParams(structured_outputs=StructuredOutputsParams(json=schema), **both)
            _, *runs = [(rate(llm, prompts, free), rate(llm, prompts, bound)) for _ in range(1 + args.repeats)]
            free_rate, bound_rate = map(statistics.median, zip(*runs, strict=True))
            rates = {"free_tok_s": round(free_rate), "structured_tok_s": round(bound_rate)}
            print(json.dumps({"strings": strings, **rates, "share": round(bound_rate / free_rate, 3)}), flush=True)


if __name__ == "__main__":
    main()
