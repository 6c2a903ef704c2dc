"""One rank's process: the loop that executes the calls of a `WorkerGroup`.

It imports torch only after `Worker.configure`, since torch reads the environment once.
"""

import gc
import os
import pickle
import socket
import threading
import traceback
from collections import deque
from collections.abc import Callable, Mapping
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
from crosswind.child_process import exit_child
from crosswind.distributed.messages import (
    LogitsToProcess,
    ProcessedLogits,
    RpcFailure,
    RpcRequest,
    RpcResult,
    WorkerLocation,
)
from crosswind.distributed.placement import apply_environment
from crosswind.errors import DeviceError
from crosswind.log import configure_logging, logger
from crosswind.models.vision.families import ALL_BUT_THE_TOWER
from crosswind.weights.finding import ModelFiles, check_file_digests, pin_revision

StoreAddress = Path | tuple[str, int]
"""How ranks find each other: on one node a file in a private folder, and across nodes the address of rank 0's store."""

COLLECTIVE_TIMEOUT = timedelta(minutes=30)
"""How long a rank waits for the others. It is long because another rank may load its weights far more slowly."""


class Worker:
    """Makes the calls that the engine would make on an executor of its own. `model` is `TARGET` or `DRAFT`."""

    def __init__(self, connection: Connection, folder: Path, location: WorkerLocation) -> None:
        self._connection, self._folder, self._location = connection, folder, location
        self._calls: SimpleQueue[RpcRequest] = SimpleQueue()
        self._processed_logits: SimpleQueue[ProcessedLogits] = SimpleQueue()
        self._store: Any = None  # a `TCPStore` stops serving when it is dropped
        self._executors: dict[int, Executor[Any]] = {}
        self._in_flight: dict[int, deque[tuple[int, Future]]] = {}
        self._setups: dict[int, Setup] = {}

    def listen(self) -> None:
        """Returns when the engine's process closes the connection."""
        with suppress(EOFError, OSError):
            while True:
                message = self._connection.recv()
                (self._processed_logits if isinstance(message, ProcessedLogits) else self._calls).put(message)

    def serve(self) -> None:
        while True:
            call = self._calls.get()
            try:
                reply: RpcResult | RpcFailure = RpcResult(getattr(self, call.method)(*call.arguments))
            except Exception as error:
                reply = RpcFailure(_picklable(error), traceback.format_exc())
            self._connection.send(reply)
            if isinstance(reply, RpcFailure) and call.has_collectives:
                threading.Event().wait()  # until it is killed, since its collectives no longer match its peers'

    # The calls

    def get_location(self) -> WorkerLocation:
        return self._location

    def configure(self, environment: Mapping[str, str | None], log_level: int) -> None:
        apply_environment(environment)
        logger.setLevel(log_level)
        configure_logging()

    def start_store(self, ranks: int, across_nodes: bool) -> StoreAddress:
        if not across_nodes:
            return self._folder / "store"
        from torch.distributed import TCPStore  # type: ignore[attr-defined]

        address = self._location.address  # left to itself, torch's store would listen on every interface
        listener = socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
        port = listener.getsockname()[1]
        self._store = TCPStore(address, port, ranks, True, wait_for_workers=False, master_listen_fd=listener.detach())
        return address, port

    def open(self, model: int, device: str, setup: Setup, digests: Mapping[Path, Mapping[str, str]]) -> None:
        """`digests` has the `file_digests` of each folder in `setup`, as the engine's process found them."""

        def fetch(checkpoint: Setup) -> Path:
            folder = _fetch_weights(checkpoint)
            check_file_digests(folder, digests[checkpoint.folder])
            return folder

        if device not in installed().backends:
            raise DeviceError(f"A worker at {self._location.address} has no {device!r} backend. Install it there.")
        if setup.draft_head:
            setup = replace(setup, draft_head=replace(setup.draft_head, folder=fetch(setup.for_draft_head())))
        self._executors[model] = installed().backends[device].executor(replace(setup, folder=fetch(setup)))
        self._in_flight[model] = deque()
        self._setups[model] = setup

    def init_process_group(self, model: int, store: StoreAddress, collectives: str, rank: int) -> None:
        import torch
        from torch.distributed import FileStore, TCPStore, init_process_group  # type: ignore[attr-defined]

        from crosswind.distributed.first_collective import run_first_collective

        ranks = self._setups[model].world_size
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(1, torch.get_num_threads() // int(os.environ["LOCAL_WORLD_SIZE"])))
        if self._store is None:
            self._store = FileStore(str(store), ranks) if isinstance(store, Path) else TCPStore(*store, ranks)
        self._store.set_timeout(COLLECTIVE_TIMEOUT)  # NCCL connects at its first collective, under this timeout
        init_process_group(collectives, store=self._store, rank=rank, world_size=ranks, timeout=COLLECTIVE_TIMEOUT)
        run_first_collective(self._setups[model], self._executors[model])

    def load(self, model: int) -> tuple[int, int, int]:
        executor = self._executors[model]
        executor.load()
        gc.freeze()  # or a full collection would walk all of torch between two steps
        has_state = self._setups[model].cache_groups[-1].kind == "state"  # an older executor lacks `bytes_per_state`
        return executor.weight_bytes, executor.bytes_per_block, executor.bytes_per_state if has_state else 0

    def call(self, model: int, method: str, *arguments: Any) -> Any:
        return getattr(self._executors[model], method)(*arguments)

    def submit(self, model: int, step_id: int, step: Step) -> None:
        future = self._executors[model].submit(step)
        if self._setups[model].is_last_stage:  # nobody asks the other stages for a result
            self._in_flight[model].append((step_id, future))

    def guide(self, model: int, masks: Masks | None, processed_rows: list[int]) -> None:
        processors = [(row, partial(self._process_logits, index)) for index, row in enumerate(processed_rows)]
        self._executors[model].guide(Guidance(masks, processors))

    def result(self, model: int, step_id: int, return_it: bool) -> StepResult | None:
        in_flight = self._in_flight[model]
        while in_flight[0][0] < step_id:  # the engine need not read every result
            in_flight.popleft()
        result = in_flight.popleft()[1].result()
        return result if return_it else None

    def _process_logits(self, processor: int, logits: Any) -> None:
        # Not `send`, whose pickler would put the tensor in shared memory.
        self._connection.send_bytes(pickle.dumps(LogitsToProcess(processor, logits.to("cpu", copy=True))))
        logits.copy_(self._processed_logits.get().logits)


def _fetch_weights(setup: Setup) -> Path:
    """The engine's process has downloaded the weights, but perhaps on another node."""
    skipped = setup.storage.skipped
    if setup.vision and skipped:
        skipped = f"{ALL_BUT_THE_TOWER}({skipped})"
    if setup.folder.is_dir():
        with suppress(ValueError):
            return ModelFiles(replace(setup.config, model=str(setup.folder))).fetch_weights(skipped)
    return ModelFiles(pin_revision(setup.config, setup.folder)).fetch_weights(skipped)


def _picklable(error: Exception) -> Exception:
    """Not every exception survives pickling. These kinds are the ones that callers tell apart."""
    for kind in (DeviceError, ValueError, OSError):
        if isinstance(error, kind):
            return kind(str(error))
    return RuntimeError(f"{type(error).__name__}: {error}")


def main(folder: str, location: WorkerLocation, parent: socket.socket) -> None:
    worker = Worker(Connection(os.dup(parent.fileno())), Path(folder), location)

    def run_then_exit(function: Callable[[], None]) -> NoReturn:
        try:
            with suppress(ConnectionError):
                function()
        except BaseException:
            traceback.print_exc()
        exit_child(folder)

    threading.Thread(target=run_then_exit, args=(worker.listen,), daemon=True).start()
    run_then_exit(worker.serve)
