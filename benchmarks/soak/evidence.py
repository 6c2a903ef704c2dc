"""What is sent, what comes back, and what a run keeps of the two."""

import enum
import json
import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

Json = dict[str, Any]
FAULTS_KEPT = 50  # of each check


class Check(enum.Enum):
    SERVER_ERRORS = "no 5xx"
    HANGS = "no hang"
    BLOCKS = "no leaked block or state"
    MEMORY = "flat memory"
    FORMS = "valid structured output"
    ANSWERS = "right statuses and shapes"
    REFERENCE = "follows transformers"
    PROCESS = "clean log and exit"
    PAUSES = "no request pauses another"
    REQUEST_MEMORY = "bounded memory for each request"
    COVERAGE = "everything exercised"


class Fault(Exception):
    def __init__(self, check: Check, message: str) -> None:
        super().__init__(message)
        self.check = check


def require(condition: bool, complaint: str) -> None:
    if not condition:
        raise Fault(Check.ANSWERS, complaint)


class Picture(NamedTuple):
    file: bytes
    tokens: int
    """How many transformers gives it."""


@dataclass
class Request:
    path: str
    body: Json | bytes | None = None
    """None makes it a GET."""
    kinds: set[str] = field(default_factory=set)
    """What a right answer shows to have been exercised."""
    status: int = 200
    adapter: str | None = None
    pictures: list[Picture] = field(default_factory=list)
    form: Callable[["Choice"], object] | None = None
    """Raises `ValueError` unless a finished choice has the form that was asked for."""
    chunked: bool = False
    chat: Json | None = None
    """The chat request that a Responses or Messages request was made from."""
    check: Callable[[Json], None] | None = None
    """Raises `Fault` unless the answer is right, for a request that does not generate."""


@dataclass
class Choice:
    """The same for every route, streamed or whole."""

    prompt_ids: list[int] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    text: str = ""
    reasoning: str = ""
    calls: list[Json] = field(default_factory=list)
    logprobs: list[float | None] = field(default_factory=list)
    """Of the output's tokens, and before them of an echoed prompt's."""
    scored_prompt: list[int] = field(default_factory=list)
    """The tokens that `prompt_logprobs` score."""
    finish_reason: str | None = None
    stop_reason: int | str | None = None


@dataclass
class IdleState:
    """The server after a round, once every client has gone."""

    metrics: dict[str, float]
    memory: dict[str, float]
    """Resident MiB, by process."""


@dataclass
class Impact:
    """What one heavy request did to the server's other clients."""

    name: str
    status: int = 0
    """0 if the client left before the answer began."""
    pauses: dict[str, float] = field(default_factory=dict)
    """The longest wait of each other client, in seconds of host time."""
    memory_mib: float = 0.0
    """The peak growth of all the server's processes, less the size of the answer, for each request sent."""


class Evidence:
    def __init__(self, sample_size: int = 0, seed: int = 0) -> None:
        self.requests = 0
        self.has_images = True
        self.exercised: Counter[str] = Counter()
        self.idle_states: list[IdleState] = []
        self.impacts: list[Impact] = []
        self.fault_counts: Counter[Check] = Counter()
        self.faults: list[tuple[Fault, Request | None]] = []
        self.sample: list[tuple[Request, Choice]] = []
        self.worst_gap = 0.0
        self._sample_size = sample_size
        self._offered = 0
        self._random = random.Random(seed)

    def add_fault(self, fault: Fault, request: Request | None = None) -> None:
        self.fault_counts[fault.check] += 1
        if self.fault_counts[fault.check] <= FAULTS_KEPT:
            self.faults.append((fault, request))

    def add_to_sample(self, request: Request, choice: Choice) -> None:
        """Every choice of the run has the same chance to end up in the sample."""
        self._offered += 1
        if len(self.sample) < self._sample_size:
            self.sample.append((request, choice))
        elif (place := self._random.randrange(self._offered)) < self._sample_size:
            self.sample[place] = (request, choice)

    def write_faults(self, path: Path) -> None:
        with path.open("w") as file:
            for fault, request in self.faults:
                entry: Json = {"check": fault.check.value, "fault": str(fault)}
                if request:
                    entry |= {"path": request.path, "body": request.body, "kinds": sorted(request.kinds)}
                print(json.dumps(entry, default=lambda data: f"{data!r:.500}"), file=file)
