"""Traces, middleware, parser plugins, JSON logs and a Unix socket. One server has nearly all of them."""

import json
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from unittest.mock import Mock

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc
from starlette.middleware import Middleware

from crosswind.entrypoints.cli import main
from crosswind.entrypoints.openai import tracing
from crosswind.entrypoints.openai.app import build_app
from crosswind.entrypoints.openai.listener import reserve_path
from crosswind.entrypoints.openai.settings import Settings
from tests.support.logged import logged_warnings
from tests.support.paced import environment
from tests.support.scripted import FAIL, WAIT, script, scripted_server
from tests.support.server import PATIENCE, SERVE, paced_model, wait_for

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
TRACE_ID, PARENT_ID = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
MIDDLEWARE = """
async def stamp(request, call_next):
    body = await request.body()
    response = await call_next(request)
    response.headers["x-body-bytes"] = str(len(body))
    return response

class Alias:
    def __init__(self, app):
        self.app = app

    async def __call__(self, scope, receive, send):
        await self.app(scope | {"path": scope["path"].replace("/alias", "/v1/models")}, receive, send)
"""
REASONING = """
from crosswind.backend import ReasoningParser, hookimpl

@hookimpl
def crosswind_reasoning_parsers():
    return [ReasoningParser("mused", "<muse>", "</muse>")]
"""


class Collector(otlp_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = {}

    def Export(self, request, context=None):
        for batch in request.resource_spans:
            for span in (span for scope in batch.scope_spans for span in scope.spans):
                self.spans[attributes(span)["gen_ai.request.id"]] = span
        return otlp.ExportTraceServiceResponse()

    def span(self, request_id):
        return wait_for(lambda: self.spans.get(request_id))

    @contextmanager
    def over_grpc(self):
        server = grpc.server(ThreadPoolExecutor(1))
        otlp_grpc.add_TraceServiceServicer_to_server(self, server)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        yield f"grpc://127.0.0.1:{port}"
        server.stop(0).wait()

    @contextmanager
    def over_http(self):
        export = self.Export

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                export(otlp.ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["content-length"]))))
                self.send_response(200)
                self.end_headers()

        with HTTPServer(("127.0.0.1", 0), Handler) as server:
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            yield f"http://127.0.0.1:{server.server_port}/v1/traces"
            server.shutdown()


def attributes(span):
    return {entry.key: getattr(entry.value, entry.value.WhichOneof("value")) for entry in span.attributes}


def chat(reply, **fields):
    return {"messages": [{"role": "user", "content": script(reply)}], **fields}


@pytest.fixture(scope="module")
def collector():
    return Collector()


@pytest.fixture(scope="module")
def server(tmp_path_factory, collector):
    folder, manual = tmp_path_factory.mktemp("production"), Path(__file__).parents[3] / "docs" / "tools.md"
    blocks = (block.partition("```")[0] for block in manual.read_text("utf-8").split("```python\n"))
    (folder / "shouted.py").write_text(next(block for block in blocks if "class Shouted" in block))
    (folder / "mused.py").write_text(REASONING)
    (folder / "own.py").write_text(MIDDLEWARE)
    flags = """--enable-server-load-tracking --log-format json --middleware own.stamp --middleware own.Alias
        --return-tokens-as-token-ids --tool-call-parser shouted --reasoning-parser mused""".split()  # noqa: SIM905
    flags += ["--tool-parser-plugin", folder / "shouted.py", "--reasoning-parser-plugin", folder / "mused.py"]
    with collector.over_grpc() as endpoint, pytest.MonkeyPatch.context() as patch:
        patch.setenv("OTEL_BSP_SCHEDULE_DELAY", "20")
        patch.setenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "grpc")
        patch.setenv("no_proxy", "127.0.0.1")
        with scripted_server(folder, *flags, "--otlp-traces-endpoint", endpoint) as server:
            yield server
            assert "Traceback" not in server.log


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
def test_a_span_joins_the_callers_trace_with_vllms_attributes(server, collector, stream):
    body = chat("a secret", n=2, top_p=0.5, temperature=0.25, max_tokens=50)
    usage = server.ask(CHAT, body).json["usage"]
    headers = {"traceparent": f"00-{TRACE_ID}-{PARENT_ID}-01", "x_request_id": f"traced-{stream}"}
    assert server.ask(CHAT, body | {"stream": stream}, **headers).status == 200
    found = attributes(span := collector.span(f"chatcmpl-traced-{stream}"))
    assert (span.name, span.trace_id.hex(), span.parent_span_id.hex()) == ("llm_request", TRACE_ID, PARENT_ID)
    assert span.kind == span.SPAN_KIND_SERVER and "secret" not in str(span)
    assert [found[f"gen_ai.request.{name}"] for name in ("n", "top_p", "temperature", "max_tokens")] == [
        2,
        0.5,
        0.25,
        50,
    ]
    assert all(found[f"gen_ai.usage.{name}"] == usage[name] for name in ("prompt_tokens", "completion_tokens"))
    parts = [found[f"gen_ai.latency.time_in_{name}"] for name in ("queue", "model_prefill", "model_decode")]
    seconds = (span.end_time_unix_nano - span.start_time_unix_nano) / 1e9
    assert min(parts) > 0 and [sum(parts), found["gen_ai.latency.e2e"]] == pytest.approx([seconds] * 2, abs=1e-5)
    assert found["gen_ai.latency.time_to_first_token"] == pytest.approx(sum(parts[:2]), abs=1e-5)


@pytest.mark.slow
def test_a_failed_request_has_a_failed_span_and_a_malformed_traceparent_starts_a_new_trace(server, collector):
    assert server.ask(CHAT, chat(FAIL), traceparent="00-oops", x_request_id="failed").status == 500
    span = collector.span("chatcmpl-failed")
    assert span.status.code == span.status.STATUS_CODE_ERROR and not span.parent_span_id


@pytest.mark.slow
def test_both_kinds_of_middleware_come_before_the_key_is_checked(server):
    assert server.ask("/alias").json["data"][0]["id"] == "local"
    refused = server.ask(CHAT, b"12345", authorization="")
    assert (refused.status, refused.headers["x-body-bytes"]) == (401, "5")
    assert (
        "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in server.stream(CHAT, **chat("a b")))
        == "a b"
    )


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_is_noticed_behind_the_middleware(server, stream):
    def load():
        return server.ask("/load", authorization="").json["server_load"]

    aborted = server.metric("vllm:request_success_total", finished_reason="abort")
    with closing(server.send(CHAT, chat(WAIT * 1000, stream=stream))):
        wait_for(lambda: load() == 1 == server.metric("vllm:num_requests_running"))
    server.wait_for_load(0)
    assert load() == 0 and server.metric("vllm:request_success_total", finished_reason="abort") == aborted + 1


@pytest.mark.slow
def test_parsers_come_from_files(server):
    tools = [{"type": "function", "function": {"name": "weather"}}]
    answer = server.openai().chat.completions.create(
        model="local", **chat('<muse>hm</muse>CALL weather {"a": 1}', tools=tools)
    )
    message = answer.choices[0].message
    assert (message.reasoning, message.tool_calls[0].function.arguments) == ("hm", '{"a": 1}')


@pytest.mark.slow
def test_the_flag_names_tokens_by_their_ids(server):
    (choice,) = server.ask(CHAT, chat("a b", logprobs=True, return_token_ids=True)).json["choices"]
    assert [entry["token"] for entry in choice["logprobs"]["content"]] == [f"token_id:{n}" for n in choice["token_ids"]]


@pytest.mark.slow
def test_ping_needs_no_key(server):
    assert [server.ask("/ping", method=method, authorization="").status for method in ("GET", "POST")] == [200, 200]


@pytest.mark.slow
def test_every_line_of_the_log_is_json(server):
    answer = server.ask(CHAT, chat("a")).json
    entries = [json.loads(line) for line in server.log.splitlines()]
    (finished,) = [entry for entry in entries if entry.get("request_id") == answer["id"]]
    assert (finished["level"], finished["prompt_tokens"]) == ("INFO", answer["usage"]["prompt_tokens"])
    assert any((entry.get("path"), entry.get("status")) == (CHAT, 200) for entry in entries)
    assert {entry["pid"] for entry in entries} == {server.process.pid, server.engine.pid}
    assert "--enable-server-load-tracking" in entries[0]["message"]


@pytest.mark.slow
def test_on_a_unix_socket_with_traces_over_http_that_are_sent_before_the_exit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # a socket's path has room for about 100 bytes
    collector, log = Collector(), tmp_path / "log"
    with socket.socket(socket.AF_UNIX) as of_a_killed_server:
        of_a_killed_server.bind("socket")
    variables = {"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf", "OTEL_BSP_SCHEDULE_DELAY": "600000"}
    variables |= {"no_proxy": "127.0.0.1"}
    with collector.over_http() as endpoint, log.open("w") as output:
        flags = ["--uds", "socket", "--otlp-traces-endpoint", endpoint]
        command = [*SERVE, *paced_model(tmp_path), "--skip-tokenizer-init", *flags]
        process = subprocess.Popen(command, stdout=output, stderr=output, env=environment(tmp_path) | variables)
        try:
            wait_for(lambda: "at unix:socket" in log.read_text() or process.poll() is not None)
            with closing(HTTPConnection("localhost", timeout=PATIENCE)) as connection:
                connection.sock = socket.socket(socket.AF_UNIX)
                connection.sock.connect("socket")
                connection.request("POST", COMPLETIONS, json.dumps({"prompt": [[200], [201]]}))
                answer = json.load(connection.getresponse())
            process.terminate()
            assert process.wait(PATIENCE) == 0 and not Path("socket").exists()
        finally:
            process.kill()
    assert collector.spans.keys() == {f"{answer['id']}-{index}" for index in (0, 1)}


def test_the_exit_does_not_wait_for_a_collector_that_never_answers(monkeypatch):
    monkeypatch.setattr(tracing, "LAST_EXPORT_SECONDS", 0.01)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "grpc")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    collector, may_answer = Collector(), threading.Event()
    collector.Export = lambda *_: may_answer.wait(PATIENCE) and otlp.ExportTraceServiceResponse()
    with collector.over_grpc() as endpoint, logged_warnings() as warnings:
        tracer = tracing.Tracer(endpoint)
        tracer._tracer.start_span("unsent").end()
        tracer.close()
        may_answer.set()
    assert "the last spans are lost" in warnings[0]


@pytest.mark.parametrize(("setting", "first_byte"), [("", b"P"), ("false", b"\x16")])  # of HTTP/2, and of TLS
def test_traces_are_encrypted_if_opentelemetrys_variable_asks_for_it(monkeypatch, setting, first_byte):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_INSECURE", setting)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "grpc")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as thread:
        listener.settimeout(PATIENCE)
        exporter = tracing._exporter(f"grpc://127.0.0.1:{listener.getsockname()[1]}")
        thread.submit(exporter.export, [])
        with listener.accept()[0] as connection:
            received = connection.recv(1)
            exporter.shutdown()
    assert received == first_byte


def test_a_middleware_that_cannot_be_made_stops_the_start_and_not_each_request():
    def needs_a_variable(app):
        raise KeyError("AUTH_URL")

    with pytest.raises(ValueError, match=r"--middleware.*AUTH_URL"):
        build_app(Mock(settings=Settings(served_model_name=["local"])), [Middleware(needs_a_variable)])


def test_a_path_that_is_in_use_is_not_taken(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("notes").write_text("mine")
    with reserve_path("loading"):
        for path in ("loading", "notes"):
            with pytest.raises(OSError, match="--uds"), reserve_path(path):
                pass
    assert [path.name for path in tmp_path.iterdir()] == ["notes"]


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--middleware", "nowhere.Thing"], "PYTHONPATH"),
        (["--middleware", "json.dumps"], "async function"),
        (["--middleware", "asyncio.wait"], "async function"),
        (["--middleware", "starlette.middleware.authentication.AuthenticationMiddleware"], "the app alone"),
        (["--tool-parser-plugin", "missing.py"], "FileNotFoundError"),
        (["--reasoning-parser-plugin", "empty.py"], "crosswind_reasoning_parsers"),
        (["--tool-parser-plugin", "for_vllm.py"], "classes do not work: rewrite such a file as docs/tools.md"),
        (["--reasoning-parser-plugin", "for_vllm.py"], "classes do not work: rewrite such a file as docs/tools.md"),
        (["--otlp-traces-endpoint", ""], "grpc://collector:4317"),
        (["--uds", ""], "--uds"),
        (["--data-parallel-size", "0"], "at least 1"),
    ],
)
def test_a_mistake_is_reported_before_the_model_is_looked_for(tmp_path, monkeypatch, flags, named, capsys):
    monkeypatch.chdir(tmp_path)
    Path("empty.py").touch()
    Path("for_vllm.py").write_text("from vllm.tool_parsers import ToolParser, ToolParserManager")
    assert main(["serve", str(tmp_path), *flags]) == 1
    assert named in capsys.readouterr().err
