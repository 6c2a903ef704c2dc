"""Ask a running server one question: python examples/openai_chat_client.py [URL]. Needs `pip install openai`."""

import os
import sys

from openai import OpenAI

url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000/v1"
client = OpenAI(base_url=url, api_key=os.environ.get("CROSSWIND_API_KEY", "none"))

answer = client.chat.completions.create(
    model=client.models.list().data[0].id,
    messages=[
        {"role": "system", "content": "Answer in one sentence."},
        {"role": "user", "content": "What is the capital of France?"},
    ],
    max_completion_tokens=40,
    temperature=0.2,
    extra_body={"top_k": 20},  # any field of SamplingParams
)
print(answer.choices[0].message.content)
