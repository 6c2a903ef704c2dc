"""The real modelscope package, against a server of our own on loopback. It reads its settings on import."""

import hashlib
import importlib.util
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest
import tokenizers

from crosswind.weights.finding import source_of
from crosswind.weights.finding.modelscope import use_modelscope

needs_package = pytest.mark.skipif(not importlib.util.find_spec("modelscope"), reason="needs the modelscope extra")

WORDS = tokenizers.Tokenizer(tokenizers.models.WordLevel({"no": 0, "yes": 1}, "no"))
SMALL = {
    "config.json": '{"model_type": "llama"}',
    "tokenizer.json": WORDS.to_str(),
    "tokenizer_config.json": '{"tokenizer_class": "PreTrainedTokenizerFast"}',
}
SHARDED = {
    "model.safetensors.index.json": '{"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}',
    "1.safetensors": "one",
    "2.safetensors": "two",
}
BIN = {"pytorch_model.bin": "bin"}
NAMED = {"quant_config.json": '{"wbits": 4}', "sq-w4-s0.pt": "packed"}

FETCH = """
import json, sys

def stay_on_loopback(event, args):
    if event == "socket.getaddrinfo" and args[0] != "127.0.0.1":
        raise SystemExit(f"about to look up {args[0]}")

sys.addaudithook(stay_on_loopback)
from crosswind.config import EngineConfig
from crosswind.text.tokenizer import Tokenizer
from crosswind.weights.finding import ModelFiles

config = EngineConfig(**json.loads(sys.argv[1]))
try:
    files = ModelFiles(config)
    assert files.quantised == (config.revision == "v1")
    assert config.skip_tokenizer_init or Tokenizer.load(config).encode(["yes"]) == [[1]]
    found = {path.name: path.read_text() for path in files.fetch_weights().iterdir() if path.name[0] != "."}
except ValueError as error:
    found = str(error)
print(json.dumps(found))
"""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        query = {key: value for key, (value,) in parse_qs(url.query).items()}
        self.server.asked.append(self.path)
        files = self.server.revisions.get(query.get("Revision"))
        status, content = 404, json.dumps({"Code": 404, "Success": False, "Message": "not found"})
        if files and url.path == "/api/v1/models/team/model/repo/files":
            listed = [
                {"Path": name, "Type": "blob", "Size": len(text), "Sha256": hashlib.sha256(text.encode()).hexdigest()}
                for name, text in files.items()
            ]
            status, content = 200, json.dumps({"Code": 200, "Success": True, "Data": {"Files": listed}})
        elif files and url.path == "/api/v1/models/team/model/repo" and query["FilePath"] in files:
            status, content = 200, files[query["FilePath"]]
        self.send_response(status)
        self.send_header("Content-Length", len(content))
        self.end_headers()
        self.wfile.write(content.encode())

    def log_message(self, *args):
        pass


class MockModelScope(ThreadingHTTPServer):
    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), Handler)
        self.home, self.revisions = home, {"master": SMALL | SHARDED | BIN, "v1": SMALL | NAMED}

    def fetch(self, model="team/model", env=None, skip_tokenizer_init=True, **options):
        """The files that end up in the model's folder, or the error's message."""
        self.asked, address = [], f"http://127.0.0.1:{self.server_port}"
        ours = {
            "PATH": os.environ["PATH"],
            "HOME": str(self.home),
            "VLLM_USE_MODELSCOPE": "True",
            "MODELSCOPE_ENDPOINT": address,
            "MODELSCOPE_DOWNLOAD_INTRA_CLOUD": "false",  # or it asks which cloud it is in
            "HF_ENDPOINT": address,
        }
        options |= {"model": model, "skip_tokenizer_init": skip_tokenizer_init}
        command = [sys.executable, "-c", FETCH, json.dumps(options)]
        done = subprocess.run(command, env=ours | (env or {}), capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout.splitlines()[-1])


@pytest.fixture
def hub(tmp_path):
    with MockModelScope(tmp_path) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@needs_package
@pytest.mark.slow
def test_one_format_is_downloaded_and_the_next_start_asks_for_nothing(hub):
    assert hub.fetch() == SMALL | SHARDED
    assert hub.fetch(skip_tokenizer_init=False) == SMALL | SHARDED
    assert hub.asked == []
    next(hub.home.rglob("2.safetensors")).unlink()  # as after an interrupted download
    assert "HF_HUB_OFFLINE is set" in hub.fetch(env={"HF_HUB_OFFLINE": "1"})
    assert hub.asked == []
    assert hub.fetch() == SMALL | SHARDED


@needs_package
@pytest.mark.slow
def test_revision_and_download_dir_are_passed_on(hub, tmp_path):
    assert hub.fetch(revision="v1", download_dir="~/mine") == SMALL | NAMED
    assert [path.relative_to(tmp_path).parts[0] for path in tmp_path.rglob("*.pt")] == ["mine"]
    assert hub.fetch(download_dir="~/mine") == SMALL | SHARDED


@needs_package
@pytest.mark.slow
def test_what_it_does_not_give_comes_from_the_cache_or_is_named(hub):
    assert hub.fetch(load_format="dummy") == SMALL
    hub.revisions = {}
    assert hub.fetch(load_format="dummy") == SMALL
    assert "team/modle is not a folder, and ModelScope did not give it" in hub.fetch("team/modle")


@pytest.mark.parametrize(
    ("ours", "vllms", "expected"), [("", "", False), ("", "True", True), ("1", "", True), ("false", "true", False)]
)
def test_either_variable_turns_it_on(monkeypatch, ours, vllms, expected):
    monkeypatch.setenv("CROSSWIND_USE_MODELSCOPE", ours)
    monkeypatch.setenv("VLLM_USE_MODELSCOPE", vllms)
    assert use_modelscope() is expected


def test_without_the_package_a_folder_works_and_a_name_asks_for_the_extra(monkeypatch, tmp_path):
    monkeypatch.setenv("CROSSWIND_USE_MODELSCOPE", "1")
    monkeypatch.setitem(sys.modules, "modelscope.hub.snapshot_download", None)
    assert source_of(str(tmp_path), None, None).location() == tmp_path
    with pytest.raises(ValueError, match="Install Crosswind's modelscope extra"):
        source_of("team/model", None, None).find("config.json")
