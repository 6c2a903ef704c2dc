crosswind serve HuggingFaceTB/SmolLM2-135M-Instruct --port 8000
