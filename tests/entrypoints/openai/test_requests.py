"""Mistaken, oversized and abandoned requests, against a server whose backend only pretends to compute."""

import json
import select
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from crosswind.entrypoints.cli import main
from tests.support.front_end import small_tokenizer
from tests.support.paced import IMPOSSIBLE, NOT_A_NUMBER
from tests.support.server import Server, events, paced_model, wait_for

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hi"}]
ENDLESS = {"prompt": [200], "max_tokens": 32000}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("paced")
    small_tokenizer("byte-level", chat_template=None).save_pretrained(folder)
    flags = """--served-model-name a b --max-num-seqs 4 --max-queued-requests 12 --max-body-bytes 4m --root-path /llm
        --scheduling-policy priority --allowed-origins ["http://site.test"] --paced-step-ms 5
        --max-request-tokens 100k --max-messages 50 --disable-access-log-for-endpoints /health,/version"""
    with Server(folder, *paced_model(folder), *flags.split(), key="secret") as server:
        yield server
        assert "Traceback" not in server.log


MISTAKES = [
    ({"logit_bias": {"60000": 5}}, "logit_bias"),
    ({"logit_bias": {"AI": -100}}, "logit_bias"),
    ({"prompt": "", "add_special_tokens": False}, "prompt"),
    ({"prompt": []}, "prompt"),
    ({"prompt": [60000]}, "prompt"),
    ({"prompt": [[5], [-1]]}, "prompt"),
    ({"prompt": [5, "a"]}, "prompt"),
    ({"prompt": [5] * 32768}, "prompt"),
    ({"prompt": None}, "body.prompt"),
    ({"prompt": "\ud800"}, "body"),
    ({"temperature": "warm"}, "body.temperature"),
    ({"temperature": 10**400}, "body.temperature"),
    ({"temperature": "nan"}, "temperature"),
    ({"top_p": 1.5}, "top_p"),
    ({"max_tokens": 0}, "max_tokens"),
    ({"max_tokens": 10**30}, "max_tokens"),
    ({"seed": 10**30}, "seed"),
    ({"priority": -(10**30)}, "priority"),
    ({"logprobs": 21}, "logprobs"),
    ({"n": 0}, "n"),
    ({"n": 1025}, "n"),
    ({"n": 1000, "prompt": ["a"] * 17}, "n"),
    ({"n": 1000, "prompt": [200] * 2000, "echo": True}, "n"),
    ({"prompt": ["a"] * 4097}, "prompt"),
    ({"stop": ["a"] * 257}, "stop"),
    ({"stop": "a" * 1025}, "stop"),
    ({"stream": False, "stream_options": {"include_usage": True}}, "stream_options"),
    ({"unknown": json.loads("[" * 70 + "]" * 70)}, "body"),
    ({"unknown": [[]] * 300_000}, "body"),
    ({"unknown": dict.fromkeys(range(300_000), 0)}, "body"),
    ({"tools": [{"type": "function"}]}, "tools"),
    ({"response_format": {"type": "json_object"}}, "response_format"),  # which this backend cannot give
    ({"response_format": {"type": "json_schema"}}, "response_format"),
    ({"response_format": {"type": "yaml"}}, "body.response_format"),
    ({"structured_outputs": {"choise": ["a"]}}, "structured_outputs"),
    ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_regex"),
    ({"guided_choice": []}, "guided_choice"),
    ({"guided_yaml": "a"}, "guided_yaml"),
    ({"best_of": 1025}, "best_of"),
    ({"best_of": 2, "n": 3}, "best_of"),
    ({"use_beam_search": True, "logit_bias": {"5": 1}}, "logit_bias"),
    ({"bad_words": ["a"] * 257}, "bad_words"),
    ({"logits_processors": ["os.getcwd"]}, "logits_processors"),
    ({"lora_request": {"name": "a"}}, "lora_request"),
    ({"suffix": "a"}, "suffix"),
    ({"repetition_detection": {"max_pattern_size": 4}}, "repetition_detection"),
    ({"request_id": "a\nb"}, "request_id"),
    ({"prompt": [[5] * 30_000] * 4}, "prompt"),
    ({"unknown": ["a"] * 400_001}, "body"),
    ({"guided_json": json.dumps({"enum": [[]] * 300_001})}, "body"),
]


def test_mistakes_get_a_400_that_names_the_field_and_harm_no_stream(server):
    with closing(server.send(COMPLETIONS, {"prompt": "a", "max_tokens": 200, "stream": True})) as bystander:
        for fields, param in MISTAKES:
            answer = server.complete(**{"prompt": "a", "stream": True} | fields)
            assert (answer.status, answer.error["param"]) == (400, param), answer.error
        assert events(bystander.getresponse())[-1]["choices"][0]["finish_reason"] == "length"
    assert server.ask("/health").status == 200


@pytest.mark.parametrize("data", [b"", b"{", b"[]", b'{"prompt": "\xff"}', b'{"top_p": NaN}', b"[" * 100_000])
def test_a_body_that_is_no_json_object(server, data):
    for path in (COMPLETIONS, CHAT, "/tokenize", "/detokenize"):
        assert server.ask(path, data).error["code"] == 400


@pytest.mark.parametrize("last", [[201], "a"])
def test_a_large_list_of_prompts_is_read_whole(server, last):
    body = {"prompt": [[200] * 30_000, [202] * 30_000, last], "user": "u" * 10_000, "truncate_prompt_tokens": 1}
    choices = server.complete(**body, max_tokens=1, return_token_ids=True).json["choices"]
    assert [choice["prompt_token_ids"] for choice in choices][:2] == [[200], [202]] and len(choices) == 3


def test_what_asks_for_nothing_is_accepted(server):
    idle = {"tools": [], "best_of": 1, "guided_json": None, "response_format": {"type": "text"}, "user": "me"}
    answer = server.complete(prompt='\\"' + "[:" * 100, max_tokens=2.0, temperature=None, model="b", **idle).json
    assert (answer["model"], answer["usage"]["completion_tokens"]) == ("b", 2)


def test_every_other_refusal_is_an_error_object_too(server):
    unknown = server.complete(prompt="a", model="c").error
    assert (unknown["code"], unknown["param"]) == (404, "model") and "a, b" in unknown["message"]
    assert server.ask("/nowhere").error["code"] == 404
    assert server.ask(COMPLETIONS).error["code"] == 405
    assert server.ask(COMPLETIONS, b" " * 4_000_001).error["code"] == 413
    assert server.ask(COMPLETIONS, iter([b" " * 1_000_000] * 5)).error["code"] == 413  # of no stated length
    assert server.ask("/detokenize", {"tokens": [10**6]}).error["param"] == "tokens"


def test_a_model_without_a_chat_template_says_what_to_do(server):
    assert "--chat-template" in server.log
    assert "--chat-template" in server.ask(CHAT, {"messages": HELLO}).error["message"]


@pytest.mark.parametrize("root", ["", "/llm"])
def test_the_key_guards_all_but_health_metrics_and_docs(server, root):
    for path in ("/health", "/version", "/metrics", "/docs", "/redoc", "/openapi.json"):
        assert server.ask(root + path, authorization="").status == 200
    for path in (COMPLETIONS, CHAT, "/v1/models", "/tokenize", "/detokenize", "/health/../v1/models"):
        for shown in ("", "secret", "Bearer wrong", "Bearer sécret"):
            assert server.ask(root + path, {}, authorization=shown).error["code"] == 401
    assert server.ask(root + "/v1/models").status == 200


def test_browsers_of_allowed_origins_need_no_key_to_ask(server):
    for origin, status in (("http://site.test", 200), ("http://other.test", 400)):
        headers = {"origin": origin, "access_control_request_method": "POST", "authorization": ""}
        assert server.ask(CHAT, None, "OPTIONS", **headers).status == status


def test_the_request_id_is_echoed_and_logged_but_the_prompt_is_not(server):
    answer = server.ask(COMPLETIONS, {"prompt": "confidential"}, x_request_id="mine-17")
    assert (answer.headers["x-request-id"], answer.json["id"]) == ("mine-17", "cmpl-mine-17")
    wait_for(lambda: "mine-17" in server.log)
    assert "confidential" not in server.log


def test_the_body_may_give_the_request_id_but_the_header_wins(server):
    body = {"prompt": "a", "max_tokens": 1, "request_id": "from-body"}
    for headers, expected in (({}, "from-body"), ({"x_request_id": "from-header"}, "from-header")):
        answer = server.ask(COMPLETIONS, body, **headers)
        assert (answer.headers["x-request-id"], answer.json["id"]) == (expected, f"cmpl-{expected}")


def test_the_access_log_can_leave_out_some_paths(server):
    for path in ("/version?hidden", "/llm/health?hidden", "/v1/models?shown"):
        server.ask(path)
    wait_for(lambda: "?shown" in server.log)
    assert "?hidden" not in server.log


@pytest.mark.parametrize("fields", [{"prompt": [200] * 32768}, {"prompt": [200] * 32000, "max_tokens": 1000}])
def test_a_full_context_is_reported_in_the_words_that_litellm_and_langchain_look_for(server, fields):
    message = server.complete(**fields).error["message"]
    assert "this model's maximum context length is 32768" in message.lower() and "prompt is too long" in message


def test_a_chat_may_not_hide_more_json_in_its_calls_than_a_body_may_hold(server):
    call = {"function": {"name": "f", "arguments": json.dumps([[]] * 160_000)}}
    messages = [{"role": "assistant", "tool_calls": [call]}] * 2
    assert "lists, objects and keys" in server.ask(CHAT, {"messages": messages}).error["message"]
    assert "400,000 values" in server.ask(CHAT, {"messages": HELLO, "unknown": [0] * 400_001}).error["message"]
    assert "--max-messages" in server.ask("/tokenize", {"messages": HELLO * 51}).error["message"]


@pytest.mark.slow
def test_others_are_served_while_many_logprobs_are_written(server):
    body = {"prompt": [200] * 300, "echo": True, "logprobs": 20, "n": 4, "max_tokens": 1}
    (whole, *others), chunks = server.complete(**body).json["choices"], server.stream(**body)
    assert [len(top or ()) > 10 for top in whole["logprobs"]["top_logprobs"]] == [False] + [True] * 300
    assert [chunk["choices"][0] for chunk in chunks] == [whole, *others]
    with closing(server.send(COMPLETIONS, body | {"prompt": [200] * 3000, "n": 12, "stream": True})) as large:
        response, served = large.getresponse(), 0
        response.read(1)
        with ThreadPoolExecutor() as threads:
            reading = threads.submit(response.read)
            while not reading.done():
                served += server.ask("/health").status == 200
    assert served >= 5


@pytest.mark.slow
def test_a_long_text_is_tokenised_and_detokenised_whole(server):
    text = "the lazy 🌶 dog, " * 10_000
    answer = server.ask("/tokenize", {"prompt": text, "return_token_strs": True}).json
    hf = small_tokenizer("byte-level")
    assert answer["tokens"] == hf.encode(text) and answer["count"] == len(answer["tokens"])
    assert answer["token_strs"] == hf.convert_ids_to_tokens(answer["tokens"])
    assert server.ask("/detokenize", {"tokens": answer["tokens"]}).json == {"prompt": "<s>" + text}


def test_minus_infinity_is_written_as_a_number(server):
    body = {"prompt": [IMPOSSIBLE, 200], "echo": True, "logprobs": 0, "prompt_logprobs": 0, "max_tokens": 1}
    for answer in (server.complete(**body).json, *server.stream(**body)):
        assert answer["choices"][0]["logprobs"]["token_logprobs"] == [None, -9999.0, -9999.0]
        assert answer["choices"][0]["prompt_logprobs"][1]["200"]["logprob"] == -9999.0


def test_a_request_that_the_model_fails_ends_with_an_error_and_frees_its_other_prompts(server):
    body = ENDLESS | {"prompt": [[200], [NOT_A_NUMBER]]}
    assert "not numbers" in server.complete(**body).error["message"]
    assert "not numbers" in server.stream(**body)[-1]["error"]["message"]
    server.wait_for_load(0)


def test_truncation_leaves_room_for_max_tokens_and_usage_may_come_with_every_chunk(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = server.stream(prompt=[200] * 40000, max_tokens=3, truncate_prompt_tokens=-1, stream_options=options)
    assert all(chunk["usage"]["prompt_tokens"] == 32765 for chunk in chunks)
    assert chunks[-1]["usage"]["total_tokens"] == 32768


@pytest.mark.parametrize("stream", [False, True])
def test_clients_that_leave_free_everything(server, stream):
    body = ENDLESS | {"n": 2, "stream": stream, "echo": True, "logprobs": 0, "prompt": [200, 201]}
    clients = []
    for load in ((2, 0), (4, 0), (4, 2)):
        clients.append(server.send(COMPLETIONS, body))
        server.wait_for_load(*load)
    for load in ((4, 0), (2, 0), (0, 0)):  # the one that is still queued goes first
        clients.pop().close()
        server.wait_for_load(*load)
    assert server.metric("vllm:kv_cache_usage_perc") == 0


def test_a_full_queue_gives_429_and_priority_jumps_it(server):
    with closing(server.send(COMPLETIONS, ENDLESS | {"n": 15})):
        server.wait_for_load(4, 11)
        assert server.complete(prompt="a", priority=-1).status == 200
        server.wait_for_load(4, 11)  # the one that it displaced runs again
        with closing(server.send(COMPLETIONS, ENDLESS)):
            server.wait_for_load(4, 12)
            assert server.metric("vllm:num_requests_waiting_by_reason", reason="capacity") == 12
            answer = server.complete(prompt="a")
            assert (answer.error["code"], answer.headers["retry-after"]) == (429, "1")
    server.wait_for_load(0)
    assert server.metric("vllm:admission_rejections_total") == 1


@pytest.mark.slow
def test_others_are_served_while_a_huge_prompt_is_tokenised(server):
    body = {"prompt": "ZZ! " * 300_000, "truncate_prompt_tokens": 5, "max_tokens": 1}
    with closing(server.send(COMPLETIONS, body)) as huge:
        served = 0
        while not select.select([huge.sock], [], [], 0)[0]:
            served += server.complete(prompt="a", max_tokens=1).status == 200
        assert huge.getresponse().status == 200
    assert served >= 5


def test_metrics_count_what_was_served(server):
    expected = {
        "vllm:prompt_tokens_total": 3,
        "vllm:generation_tokens_total": 5,
        "vllm:request_success_total": 1,
        "vllm:time_to_first_token_seconds_count": 1,
        "vllm:inter_token_latency_seconds_count": 4,
        "vllm:e2e_request_latency_seconds_count": 1,
        "vllm:request_generation_tokens_sum": 5,
        "vllm:iteration_tokens_total_sum": 8,
        "vllm:iteration_tokens_total_count": 5,
    }
    server.complete(prompt=[209], max_tokens=1)  # its step also counts the prompts of requests aborted earlier
    before = {name: server.metric(name, model_name="a") for name in expected}
    server.stream(prompt=[210, 211, 212], max_tokens=5)
    assert {name: server.metric(name, model_name="a") - before[name] for name in expected} == pytest.approx(expected)
    assert server.metric("http_requests_total", handler=COMPLETIONS, status="2xx") > 0
    assert server.metric("vllm:engine_sleep_state", sleep_state="awake") == 1
    assert server.metric("vllm:cache_config_info", enable_prefix_caching="True") == 1


def test_the_load_generator_reports_what_the_server_made(server, capsys):
    command = ["bench", "a", "requests=6,prompt=5,output=7", "--url", server.url, "--repeats", "1"]
    before = server.metric("vllm:generation_tokens_total")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("crosswind.entrypoints.bench.online.TOKEN_IDS", (100, 299))
        patch.setattr("crosswind.entrypoints.bench.workloads.TOKEN_IDS", (100, 299))
        assert main([*command, "--api-key", "secret", "--rate", "500", "--concurrency", "2"]) == 0
        result = json.loads(capsys.readouterr().out)
        assert main([*command, "--api-key", "wrong"]) == 1
    assert "401" in capsys.readouterr().err
    assert (result["failed"], result["output_tokens"]) == (0, 42)
    assert server.metric("vllm:generation_tokens_total") - before == 2 * 42  # with the warm-up
    assert 0 < result["ttft_ms"]["p50"] < result["e2e_ms"]["p50"] and result["itl_ms"]["p99"] > 0
