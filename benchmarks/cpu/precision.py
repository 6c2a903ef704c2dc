"""How far the logprobs of a text's tokens lie from transformers' in float32, for each dtype and for transformers' own.

python benchmarks/cpu/precision.py HuggingFaceTB/SmolLM2-135M-Instruct LICENSE
"""

import argparse
import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from crosswind import LLM, SamplingParams

TOKENS = 512


@torch.inference_mode()
def by_transformers(model: str, dtype: str, token_ids: list[int]) -> torch.Tensor:
    logits = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)(torch.tensor([token_ids])).logits[0, :-1]
    return logits.float().log_softmax(-1)[range(len(logits)), token_ids[1:]]


def by_crosswind(model: str, dtype: str, token_ids: list[int]) -> torch.Tensor:
    with LLM(model, device="cpu", dtype=dtype) as llm:
        (output,) = llm.generate([token_ids], SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
    scored = zip(output.prompt_logprobs[1:], token_ids[1:], strict=True)
    return torch.tensor([logprobs[token].logprob for logprobs, token in scored])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("text", type=Path, help=f"a file, of which the first {TOKENS} tokens are scored")
    args = parser.parse_args()

    token_ids = AutoTokenizer.from_pretrained(args.model).encode(args.text.read_text(encoding="utf-8"))[:TOKENS]
    exact = by_transformers(args.model, "float32", token_ids)
    runs = [(by_crosswind, dtype) for dtype in ("float32", "float16", "bfloat16")] + [(by_transformers, "bfloat16")]
    for engine, dtype in runs:
        errors = (engine(args.model, dtype, token_ids) - exact).abs()
        figures = {"mean": float(f"{errors.mean():.2g}"), "largest": float(f"{errors.max():.2g}")}
        print(json.dumps({"engine": engine.__name__.removeprefix("by_"), "dtype": dtype} | figures), flush=True)


if __name__ == "__main__":
    main()
