from crosswind import LLM, SamplingParams

with LLM(model="HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
    for out in llm.generate(["Hello, my name is", "你好，我想吃饭"], SamplingParams(temperature=0.8, top_p=0.95)):
        print(out.prompt, out.outputs[0].text)
