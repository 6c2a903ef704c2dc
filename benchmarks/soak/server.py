"""The server's process: how it is started, watched and stopped."""

import asyncio
import re
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import closing, suppress
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.soak.connection import Connection
from benchmarks.soak.evidence import Check, Evidence, Fault, IdleState, Request

BASE = "base"
CONTEXT = 768
MAX_BODY_BYTES = 1 << 18
START_SECONDS = 600
RELEASE_SECONDS = 10
LOAD = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc", "cpu_cache_usage_perc")
"""The last two count blocks and state slots."""
IMAGE_START, IMAGE_TOKEN, IMAGE_END = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"
TEMPLATE = (
    "{% for tool in tools or [] %}tool: {{ tool.function.name }}\n{% endfor %}"
    "{% for message in messages %}{{ message.role }}: "
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content or [] %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}" + IMAGE_START + IMAGE_TOKEN + IMAGE_END + "{% endif %}"
    "{% endfor %}{% endif %}{{ '\\n' }}{% endfor %}"
    "assistant:{{ opening }}"
)


def serve_command(model: str, adapters: dict[str, Path], drafts: str) -> list[str]:
    """Blocks, rows, a step's tokens and adapter slots are all too few for the traffic."""
    flags = f"""
        --host 127.0.0.1 --port 0 --served-model-name {BASE} --dtype float32 --generation-config vllm
        --max-model-len {CONTEXT} --block-size 16 --num-gpu-blocks-override 160
        --max-num-seqs 40 --max-num-batched-tokens 192 --scheduling-policy priority --speculative-model {drafts}
        --max-loras 2 --allow-runtime-lora-updating --tool-call-parser hermes --reasoning-parser qwen3
        --max-body-bytes {MAX_BODY_BYTES} --disable-log-requests --disable-uvicorn-access-log
    """.split()
    modules = [f"{name}={path}" for name, path in adapters.items()]
    serve = [sys.executable, "-m", "crosswind", "serve", model]
    return [*serve, "--lora-modules", *modules, "--chat-template", TEMPLATE, *flags]


class Server:
    def __init__(self, command: list[str], log: Path, patience: float) -> None:
        self.patience = patience
        self._log = log
        with log.open("w") as output:
            self._process = subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT)

    def __enter__(self) -> "Server":
        deadline = time.monotonic() + START_SECONDS
        while not (found := re.search(r" at http://127\.0\.0\.1:(\d+)\n", self._log.read_text())):
            if not self.alive or time.monotonic() > deadline:
                self._process.kill()
                sys.exit(f"The server did not start:\n{self._log.read_text()}")
            time.sleep(0.1)
        self.port = int(found[1])
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.wait()

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    async def idle_state(self, seconds: float = RELEASE_SECONDS) -> IdleState:
        """Call it when every client has gone. The server gets so many seconds to let go of what it holds."""
        deadline = time.monotonic() + seconds
        while True:
            metrics = await asyncio.wait_for(self._metrics(), self.patience)
            if not any(metrics[name] for name in LOAD) or time.monotonic() > deadline:
                return IdleState(metrics, self._memory())
            await asyncio.sleep(0.05)

    def stop(self, evidence: Evidence) -> None:
        if not self.alive:
            evidence.add_fault(
                Fault(Check.PROCESS, f"The server ended by itself, with status {self._process.returncode}.")
            )
        else:
            self._process.terminate()
            try:
                if status := self._process.wait(self.patience):
                    evidence.add_fault(Fault(Check.PROCESS, f"After SIGTERM the server's status was {status}."))
            except subprocess.TimeoutExpired:
                evidence.add_fault(Fault(Check.HANGS, "The server did not stop on SIGTERM."))
        for last_line in re.findall(r"Traceback \(most recent call last\):\n(?: .*\n)*(.*)", self._log.read_text()):
            evidence.add_fault(Fault(Check.PROCESS, f"The log has a traceback: {last_line}"))

    async def _metrics(self) -> dict[str, float]:
        with closing(Connection(self.port)) as connection:
            _, data = await connection.exchange(Request("/metrics"))
        totals: dict[str, float] = defaultdict(float)
        for family in text_string_to_metric_families(data.decode()):
            for sample in family.samples:
                detail = sample.labels.get("finished_reason") or sample.labels.get("status")
                totals[sample.name.removeprefix("vllm:") + (f":{detail}" if detail else "")] += sample.value
        return dict(totals)

    def _memory(self) -> dict[str, float]:
        """The engine's share includes its workers, and the helper that checks grammars."""
        server, engine = psutil.Process(self._process.pid), 0
        for child in server.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                engine += child.memory_info().rss
        return {"server": server.memory_info().rss / 2**20, "engine": engine / 2**20}
