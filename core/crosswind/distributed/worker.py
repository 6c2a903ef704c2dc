"""One rank's process: `python -m crosswind.distributed.worker`, as `WorkerProcess` starts it.

It imports torch only after `Worker.configure`, since torch reads the environment once.
"""

import gc
import json
import os
import pickle
import shutil
import signal
import socket
import sys
import threading
import traceback
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NoReturn

from crosswind.backend import Executor, Future, Guidance, Masks, Setup, Step, StepResult
from crosswind.backend.registry import installed
from crosswind.distributed.messages import Answer, Call, Done, Failed, Place, Question
from crosswind.distributed.placement import apply
from crosswind.distributed.process import outlive
from crosswind.errors import DeviceError
from crosswind.log import logger, show_log
from crosswind.weights.finding import ModelFiles

Meeting = Path | tuple[str, int]
"""How ranks find each other: on one node a file in a private folder, and across nodes the address of rank 0's store."""

PATIENCE = timedelta(minutes=30)
"""How long a rank waits for the others. It first does so after reading its weights, which may take them far longer."""


class Worker:
    """Makes the calls that the engine would make on an executor of its own. `model` tells a draft from the target."""

    def __init__(self, connection: Connection, folder: Path, place: Place) -> None:
        self._connection, self._folder, self._place = connection, folder, place
        self._calls: SimpleQueue[Call] = SimpleQueue()
        self._answers: SimpleQueue[Answer] = SimpleQueue()
        self._store: Any = None  # it serves only as long as it is referred to
        self._executors: dict[int, Executor[Any]] = {}
        self._in_flight: dict[int, deque[tuple[int, Future]]] = {}

    def listen(self) -> None:
        """Returns when the engine's process hangs up."""
        with suppress(EOFError, OSError):
            while True:
                message = self._connection.recv()
                (self._answers if isinstance(message, Answer) else self._calls).put(message)

    def serve(self) -> None:
        while True:
            call = self._calls.get()
            try:
                reply: Done | Failed = Done(getattr(self, call.method)(*call.arguments))
            except Exception as error:
                reply = Failed(_portable(error), traceback.format_exc())
            self._connection.send(reply)
            if isinstance(reply, Failed) and call.in_lockstep:
                threading.Event().wait()  # to be ended, as its next collective would meet an earlier one of its peers

    # The calls

    def locate(self) -> Place:
        return self._place

    def configure(self, environment: Mapping[str, str | None], log_level: int) -> None:
        apply(environment)
        logger.setLevel(log_level)
        show_log()

    def host_meeting(self, ranks: int, across_nodes: bool) -> Meeting:
        if not across_nodes:
            return self._folder / "store"
        from torch.distributed import TCPStore  # type: ignore[attr-defined]

        address = self._place.address  # left to itself, torch's store would listen on every interface
        listener = socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
        port = listener.getsockname()[1]
        self._store = TCPStore(address, port, ranks, True, wait_for_workers=False, master_listen_fd=listener.detach())
        return address, port

    def open(self, model: int, device: str, setup: Setup) -> None:
        if device not in installed().backends:
            raise DeviceError(f"A worker at {self._place.address} has no {device!r} backend. Install it there.")
        self._executors[model] = installed().backends[device].executor(replace(setup, folder=_fetch(setup)))
        self._in_flight[model] = deque()

    def join(self, meeting: Meeting, collectives: str, rank: int, ranks: int) -> None:
        import torch
        from torch.distributed import FileStore, TCPStore, init_process_group  # type: ignore[attr-defined]

        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(1, torch.get_num_threads() // int(os.environ["LOCAL_WORLD_SIZE"])))
        if self._store is None:
            self._store = FileStore(str(meeting), ranks) if isinstance(meeting, Path) else TCPStore(*meeting, ranks)
        self._store.set_timeout(PATIENCE)  # NCCL's ranks meet at their first collective, under the store's own time-out
        init_process_group(collectives, store=self._store, rank=rank, world_size=ranks, timeout=PATIENCE)

    def load(self, model: int) -> tuple[int, int]:
        executor = self._executors[model]
        executor.load()
        gc.freeze()  # or a full collection would walk all of torch between two steps
        return executor.weight_bytes, executor.bytes_per_block

    def call(self, model: int, method: str, *arguments: Any) -> Any:
        return getattr(self._executors[model], method)(*arguments)

    def submit(self, model: int, number: int, step: Step) -> None:
        self._in_flight[model].append((number, self._executors[model].submit(step)))

    def guide(self, model: int, masks: Masks | None, processed_rows: list[int]) -> None:
        processors = [(row, partial(self._process, number)) for number, row in enumerate(processed_rows)]
        self._executors[model].guide(Guidance(masks, processors))

    def result(self, model: int, number: int, wanted: bool) -> StepResult | None:
        in_flight = self._in_flight[model]
        while in_flight[0][0] < number:  # the engine need not read every result
            in_flight.popleft()
        result = in_flight.popleft()[1].result()
        return result if wanted else None

    def _process(self, number: int, logits: Any) -> None:
        # Not `send`, whose pickler would put the tensor in shared memory.
        self._connection.send_bytes(pickle.dumps(Question(number, logits.to("cpu", copy=True))))
        logits.copy_(self._answers.get().value)


def _fetch(setup: Setup) -> Path:
    """The engine's process has fetched the weights, but perhaps on another node."""
    if setup.folder.is_dir():
        with suppress(ValueError):
            return ModelFiles(replace(setup.config, model=str(setup.folder))).fetch_weights()
    return ModelFiles(setup.config).fetch_weights()


def _portable(error: Exception) -> Exception:
    """Not every exception survives pickling. These kinds are the ones that callers tell apart."""
    for kind in (DeviceError, ValueError, OSError):
        if isinstance(error, kind):
            return kind(str(error))
    return RuntimeError(f"{type(error).__name__}: {error}")


def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a service manager signals all at once, and requests may still run
    parent, folder, place, descriptor = sys.argv[1:]
    os.set_inheritable(int(descriptor), False)
    os.set_blocking(int(descriptor), True)
    worker = Worker(Connection(int(descriptor)), Path(folder), Place(**json.loads(place)))

    def end_after(function: Any, *arguments: Any) -> NoReturn:
        try:
            with suppress(ConnectionError):
                function(*arguments)
        except BaseException:
            traceback.print_exc()
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(1)  # the main thread may be inside a collective that will never end

    threading.Thread(target=end_after, args=(outlive, int(parent)), daemon=True).start()
    threading.Thread(target=end_after, args=(worker.listen,), daemon=True).start()
    end_after(worker.serve)


if __name__ == "__main__":
    main()
