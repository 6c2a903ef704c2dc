"""Traffic for a reranker, on a server of its own. Every value that comes back is compared with transformers'."""

import asyncio
import random
import string
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
import transformers

from benchmarks.soak.clients import Client
from benchmarks.soak.connection import LEAVING, SLOW
from benchmarks.soak.evidence import Check, Evidence, Fault, Json, Request, require
from benchmarks.soak.models import write_dense_model
from benchmarks.soak.reference import TOLERANCE
from benchmarks.soak.server import LOAD, Server

RERANK, SCORE, SINGLE = ("/rerank", "/v1/rerank", "/v2/rerank"), ("/score", "/v1/score"), ("/classify", "/pooling")
# Blocks and a step's tokens are too few for the traffic, so prompts wait, are chunked, and evict each other's prefixes.
FLAGS = """
    --host 127.0.0.1 --port 0 --dtype float32 --block-size 16 --num-gpu-blocks-override 64 --max-num-batched-tokens 192
    --disable-log-requests --disable-uvicorn-access-log
""".split()  # noqa: SIM905
REFUSALS = [
    Request("/rerank", {"query": "a", "documents": []}, status=400),
    Request("/rerank", {"query": "a", "documents": ["b", "many words " * 2000]}, status=400),
    Request("/score", {"queries": ["a", "b"], "documents": ["c"]}, status=400),
    Request("/classify", {"input": [10**6]}, status=400),
    Request("/v1/completions", {"prompt": "a"}, status=400),
]


def run_scoring_traffic(
    folder: Path, server_flags: list[str], seconds: float, count: int, seed: int, patience: float, evidence: Evidence
) -> None:
    model = write_dense_model(folder / "reranker", model_class=transformers.LlamaForSequenceClassification)
    traffic, before = ScoringTraffic(model, seed), evidence.requests

    async def run() -> None:
        await asyncio.gather(*(client.run(seconds) for client in clients))
        metrics = (await server.idle_state()).metrics
        for fault in _audit(metrics, evidence):
            evidence.add_fault(fault)

    command = [sys.executable, "-m", "crosswind", "serve", model, *FLAGS, *server_flags]
    with Server(command, folder / "reranker.log", patience) as server:
        clients = [ScoringClient(f"{seed}-{index}", server, traffic, evidence) for index in range(count)]
        asyncio.run(run())
        server.stop(evidence)
    print(f"Scoring: {evidence.requests - before:,} requests, {evidence.fault_counts.total()} faults", file=sys.stderr)


class ScoringTraffic:
    """It draws from a few texts, so that transformers can score every pair in advance."""

    def __init__(self, folder: str, seed: int) -> None:
        rng = random.Random(seed)
        self._queries, self._documents = (
            ["".join(rng.choices(string.ascii_lowercase + "  é", k=rng.randint(1, longest))) for _ in range(count)]
            for count, longest in ((6, 100), (40, 300))
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
        inputs = [(query, document) for query in self._queries for document in self._documents]
        inputs += [(document,) for document in self._documents]
        with torch.no_grad():
            self._logits = {each: model(torch.tensor([tokenizer(*each).input_ids])).logits.item() for each in inputs}

    def request(self, rng: random.Random) -> Request:
        path, documents = rng.choice(RERANK + SCORE + SINGLE), rng.choices(self._documents, k=rng.randint(1, 12))
        queries = rng.choices(self._queries, k=len(documents))
        body: Json = {"use_activation": rng.random() < 0.5}
        if path in SINGLE:
            body, inputs = body | {"input": documents}, [(document,) for document in documents]
        elif path in SCORE:
            body, inputs = body | {"queries": queries, "documents": documents}, zip(queries, documents, strict=True)
        else:
            body |= {"query": queries[0], "documents": documents}
            inputs = [(queries[0], document) for document in documents]
        logits = torch.tensor([self._logits[each] for each in inputs])
        expected = (logits.sigmoid() if body["use_activation"] else logits).tolist()
        return Request(path, body, {path}, check=partial(check_scores, path, expected))


class ScoringClient(Client):
    def __init__(self, name: str, server: Server, traffic: ScoringTraffic, evidence: Evidence) -> None:
        super().__init__(name, server, None, None, {}, evidence)
        self._scoring = traffic

    async def _act(self, trickling: bool) -> None:
        rng = self._random
        if rng.random() < 0.08:
            await self.ask(rng.choice(REFUSALS))
        else:
            await self.ask(self._scoring.request(rng), rng.choice((*SLOW, *LEAVING)) if rng.random() < 0.25 else "")


def check_scores(path: str, expected: list[float], answer: Json) -> None:
    if path in RERANK:
        pairs = [(result["index"], result["relevance_score"]) for result in answer["results"]]
        require(pairs == sorted(pairs, key=lambda pair: -pair[1]), "The results are not best first.")
    elif path in SCORE:
        pairs = [(entry["index"], entry["score"]) for entry in answer["data"]]
    else:
        pairs = [(entry["index"], *entry["probs" if path == "/classify" else "data"]) for entry in answer["data"]]
    require(sorted(index for index, _ in pairs) == list(range(len(expected))), "Not every input has one result.")
    for index, value in pairs:
        if not abs(value - expected[index]) <= TOLERANCE:
            raise Fault(Check.REFERENCE, f"Input {index} has the value {value}, not {expected[index]}.")


def _audit(metrics: dict[str, float], evidence: Evidence) -> Iterator[Fault]:
    if held := {name: metrics[name] for name in LOAD if metrics[name]}:
        yield Fault(Check.BLOCKS, f"After the scoring traffic, with no client left: {held}.")
    if missing := [path for path in RERANK + SCORE + SINGLE if not evidence.exercised[path]]:
        yield Fault(Check.COVERAGE, f"Never answered: {', '.join(missing)}.")
