"""Complete a few prompts, then stream a chat reply. Usage: python examples/offline_inference.py [MODEL]"""

import sys

from crosswind import LLM, SamplingParams

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
prompts = ["Hello, my name is", "The capital of France is", "你好，我想吃饭"]

with LLM(model=model) as llm:
    for output in llm.generate(prompts, SamplingParams(temperature=0.8, top_p=0.95)):
        print(f"{output.prompt!r} -> {output.outputs[0].text!r}")

    question = [{"role": "user", "content": "What is the capital of France?"}]
    for piece in llm.stream(question, SamplingParams(temperature=0, max_tokens=32)):
        print(piece, end="", flush=True)
    print()
