import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from tests.support.batch_jobs import batch, read_rows, write_rows
from tests.support.front_end import cpu_llm, greedy

HI = [{"role": "user", "content": "Hi"}]


def request(custom_id, url, **body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": {"model": "gpt-4o"} | body}


@pytest.mark.slow
def test_requests_are_answered_in_openais_format_and_resume(model, tmp_path):
    rows = [
        "not json",
        request("chat", "/v1/chat/completions", messages=HI, temperature=0, max_completion_tokens=3, logprobs=True),
        request("text", "/completions", prompt=["a", "the dog"], n=2),
        request("route", "/v1/images/generations", prompt="a"),
        request("value", "/v1/completions", prompt="a", top_p=7),
        request("stream", "/v1/completions", prompt="a", stream=True),
        request("stuck", "/v1/completions", prompt="a", guided_choice=["a"], allowed_token_ids=[9]),
        request("last", "/v1/completions", prompt="a"),
    ]
    source, output = write_rows(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl"
    flags = "--max-tokens", 5, "--ignore-eos"
    assert batch(model, source, output, *flags) == 3
    records = read_rows(output)
    assert [record["custom_id"] for record in records] == [None, *(row["custom_id"] for row in rows[1:])]
    assert [record["response"]["status_code"] for record in records] == [400, 200, 200, 404, 400, 400, 400, 200]
    assert [record["error"] is None for record in records] == [False, True, True, False, False, False, False, True]
    assert records[4]["error"]["message"].startswith("Line 5: top_p")
    assert records[4]["response"]["body"]["error"]["param"] == "top_p"

    chat = ChatCompletion.model_validate(records[1]["response"]["body"])
    with cpu_llm(model) as llm:
        assert chat.choices[0].message.content == llm.chat(HI, greedy(max_tokens=3, ignore_eos=True))[0].outputs[0].text
    assert chat.model == model and len(chat.choices[0].logprobs.content) == 3
    text = Completion.model_validate(records[2]["response"]["body"])
    assert [choice.index for choice in text.choices] == [0, 1, 2, 3] and text.usage.completion_tokens == 20

    output.write_bytes(output.read_bytes()[:-10])
    assert batch(model, source, output, *flags, "--retry-failed") == 3
    *earlier, last = read_rows(output)
    assert earlier == records[:-1] and last["response"]["body"]["choices"] == records[-1]["response"]["body"]["choices"]
