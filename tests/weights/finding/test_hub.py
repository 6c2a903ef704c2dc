"""Downloads, from a hub of our own on loopback. huggingface_hub reads its settings on import, hence the processes."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

pytestmark = pytest.mark.slow

MAIN, OLDER = "a" * 40, "b" * 40
CONFIG = {"config.json": b"{}"}
SINGLE = CONFIG | {"model.safetensors": b"safe"}
BIN = CONFIG | {"pytorch_model.bin": b"bin"}
SHARDED = CONFIG | {
    "model.safetensors.index.json": b'{"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}',
    "1.safetensors": b"one",
    "2.safetensors": b"two",
}
NAMED = {"config.json": b'{"quantization_config": {"bits": 4}}', "gptq_model-4bit-128g.safetensors": b"packed"}
GENERATION = {"generation_config.json": b'{"eos_token_id": 7}'}

FETCH = """
import json, os, sys
from crosswind.config import EngineConfig
from crosswind.weights.finding import ModelFiles

def refuse_writes(event, args):  # permissions would not stop root
    writes = event in ("os.mkdir", "os.rename") or (event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR))
    if writes and str(args[0]).startswith(os.environ["HF_HOME"]):
        raise OSError(30, "Read-only file system", str(args[0]))

if os.environ.get("READ_ONLY"):
    sys.addaudithook(refuse_writes)
try:
    files = ModelFiles(EngineConfig(**json.loads(sys.argv[1])))
    assert files.quantised == ("quantization_config" in files.config)
    folder = files.fetch_weights()
    print(json.dumps({path.name: path.read_text() for path in folder.iterdir()}))
except ValueError as error:
    print(json.dumps(str(error)))
"""


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub = self.server
        model, _, rest = self.path[1:].partition("/resolve/")
        revision, _, name = rest.partition("/")
        commit = {"main": MAIN, "v1": OLDER}.get(revision, revision)
        hub.asked.append(name)
        if hub.state == "down":
            return None
        if hub.state == "blocked":
            return self.reply(403)
        if self.path.startswith(f"/api/models/team/model/tree/{MAIN}"):
            listed = [{"type": "file", "path": name, "size": 1, "oid": name} for name in hub.commits[MAIN]]
            return self.reply(200, content=json.dumps(listed).encode())
        if model != "team/model":
            return self.reply(401, {"X-Error-Code": "RepoNotFound"})
        if hub.state == "gated" and self.headers["Authorization"] != "Bearer made-up":
            return self.reply(401, {"X-Error-Code": "GatedRepo"})
        if commit not in hub.commits:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        if name not in hub.commits[commit] and hub.state == "mirror":
            return self.reply(404)
        if name not in hub.commits[commit]:
            return self.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        content = hub.commits[commit][name]
        return self.reply(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(content).hexdigest()}, content)

    do_GET = do_HEAD

    def reply(self, status, headers=None, content=b""):
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *args):
        pass


class MockHub(ThreadingHTTPServer):
    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), Handler)
        self.home, self.commits, self.state = home, {MAIN: SINGLE}, "up"

    def fetch(self, model="team/model", env=None, **options):
        """The files that end up in the model's folder, or the error's message."""
        self.asked = []
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.upper().startswith(("HF_", "HUGGING", "TRANSFORMERS_")) and not name.upper().endswith("_PROXY")
        }
        ours = {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(self.home),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_XET": "1",
        }
        command = [sys.executable, "-c", FETCH, json.dumps({"model": model, **options})]
        done = subprocess.run(command, env=inherited | ours | (env or {}), capture_output=True, text=True, timeout=90)
        assert done.returncode == 0, done.stderr
        self.log, found = done.stderr, json.loads(done.stdout)
        return found if isinstance(found, str) else {name: text.encode() for name, text in found.items()}


@pytest.fixture
def hub(tmp_path):
    with MockHub(tmp_path / "home") as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("offered", "load_format", "taken"),
    [
        (SINGLE | BIN | GENERATION | {"consolidated.safetensors": b"again"}, "auto", SINGLE | GENERATION),
        (SHARDED | BIN, "auto", SHARDED),
        (SINGLE | BIN, "pt", BIN),
        (SINGLE | BIN, "dummy", CONFIG),
    ],
)
def test_only_one_format_of_weights_is_downloaded(hub, offered, load_format, taken):
    hub.commits[MAIN] = offered
    assert hub.fetch(load_format=load_format) == taken


@pytest.mark.parametrize("files", [SINGLE | GENERATION, SHARDED, BIN, NAMED], ids=["single", "sharded", "bin", "named"])
def test_a_cached_model_starts_with_the_hub_down_after_one_try(hub, files):
    hub.commits[MAIN] = files
    hub.fetch()
    hub.state = "down"
    assert hub.fetch() == files
    assert hub.asked == ["config.json"]
    assert "generation_config.json" not in hub.log


def test_so_does_one_that_another_tool_cached_without_noting_what_it_lacks(hub):
    hub.commits[MAIN] = SHARDED
    hub.fetch()
    shutil.rmtree(next(hub.home.glob("hub/*/.no_exist")))
    hub.state = "blocked"
    assert hub.fetch() == SHARDED
    assert "generation_config.json of team/model is out of reach" in hub.log


def test_so_does_one_from_a_mirror_whose_404_says_nothing_more(hub):
    hub.commits[MAIN], hub.state = SHARDED, "mirror"
    assert hub.fetch() == SHARDED
    assert "generation_config.json" not in hub.log
    hub.state = "down"
    assert hub.fetch() == SHARDED
    assert hub.asked == ["config.json"]


def test_offline_the_hub_is_never_asked(hub):
    offline = {"HF_HUB_OFFLINE": "1"}
    assert "config.json of team/model is not in the cache, and HF_HUB_OFFLINE is set" in hub.fetch(env=offline)
    assert hub.asked == []
    hub.fetch(load_format="dummy")
    assert "model.safetensors of team/model is not in the cache, and HF_HUB_OFFLINE" in hub.fetch(env=offline)
    hub.fetch()
    assert hub.fetch(env=offline) == SINGLE
    assert hub.asked == []


def test_a_gated_model_asks_for_the_token_and_uses_it(hub):
    hub.state = "gated"
    message = hub.fetch()
    assert "is gated" in message and "HF_TOKEN" in message
    assert hub.fetch(env={"HF_TOKEN": "made-up"}) == SINGLE


def test_what_cannot_be_found_is_named(hub):
    assert "team/modle is neither a folder nor on the hub" in hub.fetch("team/modle")
    assert "neither a folder nor a model name" in hub.fetch("./models/mine/")
    assert "has no revision 'v2'" in hub.fetch(revision="v2")
    hub.state = "blocked"
    assert "the hub did not give it (403" in hub.fetch()


def test_every_file_comes_from_the_revision_asked_for(hub):
    hub.commits[OLDER] = BIN
    assert hub.fetch() == SINGLE
    assert hub.fetch(revision="v1") == BIN


def test_download_dir_replaces_the_cache(hub, tmp_path):
    assert hub.fetch(download_dir=str(tmp_path / "mine")) == SINGLE
    assert [path.relative_to(tmp_path).parts[0] for path in tmp_path.rglob("model.safetensors")] == ["mine"]


def test_a_read_only_cache_serves_what_it_has_and_is_named_for_what_it_lacks(hub):
    assert "cache can be written" in hub.fetch(env={"READ_ONLY": "1"})
    hub.fetch()
    shutil.rmtree(next(hub.home.glob("hub/*/.no_exist")))
    assert hub.fetch(env={"READ_ONLY": "1"}) == SINGLE
