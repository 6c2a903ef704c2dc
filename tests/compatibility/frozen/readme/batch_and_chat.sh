echo '{"prompt": "The capital of France is", "max_tokens": 8}' > in.jsonl
crosswind batch HuggingFaceTB/SmolLM2-135M-Instruct -i in.jsonl -o out.jsonl    # resumes after a kill
crosswind chat HuggingFaceTB/SmolLM2-135M-Instruct
