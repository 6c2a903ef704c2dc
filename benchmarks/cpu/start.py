"""Seconds from the start of a process to its first token of text, and its peak memory, beside transformers'.

python benchmarks/cpu/start.py HuggingFaceTB/SmolLM2-135M-Instruct
"""

import json
import os
import subprocess
import sys
import tempfile
import time

CROSSWIND = """
from crosswind import LLM, SamplingParams
llm = LLM(sys.argv[1], device="cpu")
def generate(count):
    return llm.generate("Once upon a time " * 32, SamplingParams(max_tokens=count, ignore_eos=True), use_tqdm=False)
"""
TRANSFORMERS = """
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype="auto")
def generate(count):
    inputs = tokenizer("Once upon a time " * 32, return_tensors="pt")
    return tokenizer.decode(model.generate(**inputs, min_new_tokens=count, max_new_tokens=count)[0])
"""
ENDING = """
generate(1)
print(time.time())
generate(16)
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""


def run(engine: str, script: str, **environment: str) -> None:
    command = [sys.executable, "-c", f"import resource, sys, time{script}{ENDING}", sys.argv[1]]
    began = time.time()
    first_token, peak = map(float, subprocess.check_output(command, env=os.environ | environment).split())
    print(json.dumps({"engine": engine, "first_token_s": round(first_token - began, 1), "peak_mb": round(peak / 1e6)}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        run("crosswind, first run", CROSSWIND, NUMBA_CACHE_DIR=cache)
        for _ in range(3):
            run("crosswind", CROSSWIND, NUMBA_CACHE_DIR=cache)
            run("transformers", TRANSFORMERS)
