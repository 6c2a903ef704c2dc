"""The run: rounds in which every client floods the server, a few trickle on, and then all leave."""

import asyncio
import dataclasses
import random
import sys
import time
from contextlib import closing
from pathlib import Path
from typing import Any

import h11

from benchmarks.soak.agents import AGENT_KINDS, translated
from benchmarks.soak.answers import read_answer
from benchmarks.soak.connection import LEAVING, SLOW, ClientLeft, Connection
from benchmarks.soak.evidence import Check, Choice, Evidence, Fault, Request
from benchmarks.soak.forms import CHAT_FORMS, FORMS
from benchmarks.soak.images import POOLS
from benchmarks.soak.refusals import CHAT, MESSAGES, REFUSALS, RESPONSES
from benchmarks.soak.server import Server
from benchmarks.soak.traffic import KINDS, Traffic

EVERY_KIND = (*KINDS, *AGENT_KINDS, *REFUSALS, *SLOW, *LEAVING, "side routes", "adapter loaded at run time")
IMAGE_KINDS = (*POOLS, "several images", *(f"image by {path}" for path in (CHAT, RESPONSES, MESSAGES)))
SIDE_ROUTES = [
    Request("/health"),
    Request("/metrics"),
    Request("/v1/models"),
    Request("/tokenize", {"prompt": "hello there"}),
    Request(f"{MESSAGES}/count_tokens", {"messages": [{"role": "user", "content": "hello there"}]}),
    Request("/detokenize", {"tokens": [70, 71]}),
]
LEAST_ROUNDS, LONGEST_ROUND = 6, 30
FLOOD_SHARE = 0.65
TRICKLING_CLIENTS = 3  # only small batches get drafts


async def soak(
    server: Server,
    traffic: Traffic,
    adapters: dict[str, Path],
    evidence: Evidence,
    seconds: float,
    count: int,
    seed: int,
) -> None:
    """The first round is a warm-up, in which kernels are compiled, and its time does not count."""
    length, end = min(seconds / LEAST_ROUNDS, LONGEST_ROUND), None
    while end is None or time.monotonic() < end or len(evidence.idle_states) < LEAST_ROUNDS:
        names = [f"{seed}-{len(evidence.idle_states)}-{index}" for index in range(count)]
        clients = [Client(name, server, traffic, traffic.tokenizer, adapters, evidence) for name in names]
        await asyncio.gather(*(client.run(length * FLOOD_SHARE) for client in clients))
        trickle = length * (1 - FLOOD_SHARE)
        await asyncio.gather(*(client.run(trickle, trickling=True) for client in clients[:TRICKLING_CLIENTS]))
        try:
            evidence.idle_states.append(await server.idle_state())
        except (OSError, h11.ProtocolError, asyncio.TimeoutError) as error:
            evidence.add_fault(Fault(Check.HANGS, f"The server gives no metrics: {error!r}"))
        if evidence.fault_counts[Check.HANGS]:
            return
        end = end or time.monotonic() + seconds
        memory = ", ".join(f"{name} {size:.0f} MiB" for name, size in evidence.idle_states[-1].memory.items())
        faults = evidence.fault_counts.total()
        print(
            f"Round {len(evidence.idle_states)}: {evidence.requests:,} requests, {faults} faults, {memory}",
            file=sys.stderr,
        )


class Client:
    """Its name is its seed."""

    def __init__(
        self, name: str, server: Server, traffic: Traffic, tokenizer: Any, adapters: dict[str, Path], evidence: Evidence
    ) -> None:
        self._name = name
        self._server = server
        self._traffic = traffic
        self._tokenizer = tokenizer
        self._adapters = adapters
        self._evidence = evidence
        self._random = random.Random(name)
        self._connection = Connection(server.port, random.Random(f"{name} timing"))
        self._earlier: list[int] = []

    async def run(self, seconds: float, trickling: bool = False) -> None:
        end = time.monotonic() + seconds
        with closing(self._connection):
            while time.monotonic() < end and self._server.alive:
                await self._act(trickling)

    async def ask(self, request: Request, behaviour: str = "") -> list[Choice]:
        evidence = self._evidence
        evidence.requests += 1
        try:
            status, data = await asyncio.wait_for(self._connection.exchange(request, behaviour), self._server.patience)
            choices = read_answer(request, status, data, self._tokenizer)
        except ClientLeft:
            evidence.exercised[behaviour] += 1
        except asyncio.TimeoutError:
            evidence.add_fault(
                Fault(Check.HANGS, f"There was no whole answer in {self._server.patience:g} s."), request
            )
        except (OSError, h11.ProtocolError) as error:
            evidence.add_fault(Fault(Check.SERVER_ERRORS, f"The connection broke: {error!r}"), request)
        except Fault as fault:
            evidence.add_fault(fault, request)
        else:
            finished = any(choice.finish_reason != "length" for choice in choices)
            evidence.exercised.update(request.kinds if finished else request.kinds.difference(FORMS, CHAT_FORMS))
            evidence.exercised.update({behaviour}.intersection(SLOW))
            return choices
        return []

    async def _act(self, trickling: bool) -> None:
        rng = self._random
        luck = rng.random()
        if luck < 0.1:
            (kind,) = rng.choices(list(REFUSALS), list(map(len, REFUSALS.values())))
            await self.ask(dataclasses.replace(rng.choice(REFUSALS[kind]), kinds={kind}))
        elif luck < 0.12:
            await self.ask(dataclasses.replace(rng.choice(SIDE_ROUTES), kinds={"side routes"}))
        else:
            request = self._traffic.request(rng, self._earlier, repetitive=trickling and rng.random() < 0.5)
            request = translated(rng, request) if rng.random() < 0.8 else request
            if request.pictures:
                request.kinds.add(f"image by {request.path}")
            behaviours = ("leaves in mid-stream",) if trickling else (*SLOW, *LEAVING)
            behaviour = rng.choice(behaviours) if rng.random() < 0.25 else ""
            ask = self._ask_with_temporary_adapter if request.adapter and rng.random() < 0.1 else self.ask
            for choice in await ask(request, behaviour):
                self._earlier = choice.prompt_ids + choice.token_ids
                if choice.token_ids and (choice.logprobs or "greedy" in request.kinds):
                    self._evidence.add_to_sample(request, choice)

    async def _ask_with_temporary_adapter(self, request: Request, behaviour: str) -> list[Choice]:
        """With its adapter under a name that exists only for this request."""
        assert request.adapter and isinstance(request.body, dict)
        request.body.pop("lora_name", None)
        name = request.body["model"] = f"temporary-{self._name}"
        request.kinds.add("adapter loaded at run time")
        path = str(self._adapters[request.adapter])
        await self.ask(Request("/v1/load_lora_adapter", {"lora_name": name, "lora_path": path}))
        choices = await self.ask(request, behaviour)
        await self.ask(Request("/v1/unload_lora_adapter", {"lora_name": name}))
        return choices
