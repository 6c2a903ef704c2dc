"""Complete a few prompts on an Ascend NPU: python offline_inference.py MODEL_PATH"""

import argparse

from crosswind import LLM, SamplingParams

PROMPTS = ["The capital of France is", "A tailwind helps a runner because", "def fibonacci(n):"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a local folder, or a Hugging Face name")
parser.add_argument("--npu-runner", default="auto", choices=["auto", "native", "mindie"])
parser.add_argument("--max-tokens", type=int, default=64)
parser.add_argument("--kv-cache-memory-bytes", type=int, help="unset: as much as fits")
args = parser.parse_args()

with LLM(args.model, device="npu", npu_runner=args.npu_runner, kv_cache_memory_bytes=args.kv_cache_memory_bytes) as llm:
    for output in llm.generate(PROMPTS, SamplingParams(temperature=0, max_tokens=args.max_tokens)):
        print(f"{output.prompt!r} -> {output.outputs[0].text!r}")
