"""The rate of a batch under a JSON schema, against the same batch unconstrained.

    python benchmarks/structured.py benchmarks/models/qwen2.5-1.5b --tokenizer Qwen/Qwen2.5-1.5B-Instruct

The weights are random, so each request draws among all the tokens that the schema allows, and no two take the same way
through it. Every string has a greatest length, since such a model would never close one; that also makes its masks
dearer than those of a free string. The list is too long to finish, so every output has `--output-tokens` tokens.
"""

import argparse
import json
import random
import statistics
import time
from typing import Any

from crosswind import LLM, SamplingParams, StructuredOutputsParams
from crosswind.entrypoints.flags import add_engine_flags, engine_options

PROMPT_TOKENS = 128


def record(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def text(longest: int) -> dict[str, Any]:
    return {"type": "string", "maxLength": longest}


ORDER = record(
    id={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{6}$"},
    date={"type": "string", "format": "date"},
    customer=record(name=text(40), city=text(30), member={"type": "boolean"}),
    status={"enum": ["placed", "paid", "shipped", "returned"]},
    items={
        "type": "array",
        "items": record(product=text(60), quantity={"type": "integer", "minimum": 1, "maximum": 99}),
        "minItems": 1,
        "maxItems": 3,
    },
    note={"anyOf": [text(200), {"type": "null"}]},
)
SCHEMA = record(orders={"type": "array", "items": ORDER, "minItems": 100})


def rate(llm: LLM, prompts: list[list[int]], params: SamplingParams) -> float:
    llm.reset_prefix_cache()
    began = time.perf_counter()
    outputs = llm.generate(prompts, params, use_tqdm=False)
    seconds = time.perf_counter() - began
    assert {len(output.outputs[0].token_ids) for output in outputs} == {params.max_tokens}
    assert not params.structure or all('"orders"' in output.outputs[0].text[:30] for output in outputs)
    return len(prompts) * len(outputs[0].outputs[0].token_ids) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a folder with a config.json")
    parser.add_argument("--requests", type=int, default=64)
    parser.add_argument("--output-tokens", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=5)
    add_engine_flags(parser)
    args = parser.parse_args()

    draw = random.Random(0)
    prompts = [[draw.randrange(100, 10_000) for _ in range(PROMPT_TOKENS)] for _ in range(args.requests)]
    free = SamplingParams(max_tokens=args.output_tokens, ignore_eos=True)
    bound = SamplingParams(max_tokens=args.output_tokens, structured_outputs=StructuredOutputsParams(json=SCHEMA))
    with LLM(**{"load_format": "dummy"} | engine_options(args)) as llm:
        rate(llm, prompts, free)
        first = rate(llm, prompts, bound)  # it also sets up the vocabulary and compiles the schema
        runs = [(rate(llm, prompts, free), rate(llm, prompts, bound)) for _ in range(args.repeats)]
    free_rate, bound_rate = map(statistics.median, zip(*runs, strict=True))
    result = {
        "requests": args.requests,
        "free_tok_s": round(free_rate),
        "structured_tok_s": round(bound_rate),
        "share": round(bound_rate / free_rate, 3),
        "structured_runs_tok_s": [round(run) for _, run in runs],
        "first_structured_run_tok_s": round(first),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
