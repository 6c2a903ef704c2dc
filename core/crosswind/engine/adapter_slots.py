"""Decides which adapters are on the device. A request waits here for its adapter, and only then meets the scheduler."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from crosswind.backend.adapter import Adapter
from crosswind.engine.messages import EngineOutputs, NewRequest, RequestFailure
from crosswind.errors import DeviceError
from crosswind.log import logger


@dataclass(slots=True)
class _Slot:
    index: int
    users: int = 0


@dataclass(slots=True)
class _Queue:
    """The requests that wait for one adapter."""

    adapter: Adapter
    priority: int
    requests: dict[int, NewRequest] = field(default_factory=dict)


class AdapterSlots:
    """A request keeps its slot until it ends, preempted or not. The idle adapter that was used longest ago gives way.

    When no slot is idle, one is closed to newcomers for each adapter that waits, so that a steady stream of requests
    cannot keep that adapter out. All the requests that have gathered for an adapter then enter together.
    """

    def __init__(self, count: int, load: Callable[[int, Adapter], None]) -> None:
        self.changed = False  # whether `seat` could seat anybody that it could not last time
        self._load = load
        self._empty = [_Slot(index) for index in reversed(range(count))]
        self._loaded: OrderedDict[bytes, _Slot] = OrderedDict()  # by digest, least recently used first
        self._queues: dict[bytes, _Queue] = {}  # oldest first
        self._waiting: dict[int, bytes] = {}  # the digest, by request id
        self._seated: dict[int, bytes] = {}

    @property
    def num_waiting(self) -> int:
        return len(self._waiting)

    def add(self, request: NewRequest, adapter: Adapter) -> None:
        queue = self._queues.setdefault(adapter.digest, _Queue(adapter, request.priority))
        queue.adapter = adapter  # the same weights, from the folder that was seen last
        queue.priority = min(queue.priority, request.priority)
        queue.requests[request.request_id] = request
        self._waiting[request.request_id] = adapter.digest
        self.changed = True

    def remove(self, request_id: int) -> None:
        """The request has ended, seated or not. One that has no adapter is passed over."""
        if digest := self._seated.pop(request_id, None):
            self._loaded[digest].users -= 1
            self._loaded.move_to_end(digest)
            self.changed |= not self._loaded[digest].users
        elif digest := self._waiting.pop(request_id, None):
            del self._queues[digest].requests[request_id]
            if not self._queues[digest].requests:
                del self._queues[digest]
                self.changed = True

    def seat(self, progress: EngineOutputs) -> Iterator[tuple[NewRequest, int]]:
        """Load what can be loaded, between steps, and give the requests that may now run, each with its slot."""
        self.changed = False
        closed: set[bytes] = set()
        for queue in sorted(self._queues.values(), key=lambda queue: queue.priority):
            digest = queue.adapter.digest
            if digest in closed:
                continue
            if digest not in self._loaded:
                slot = self._vacate()
                if slot is None:
                    still_open = [other for other in self._loaded if other not in closed]
                    closed.update(sorted(still_open, key=lambda other: self._loaded[other].users)[:1])
                    continue
                if failure := self._fill(slot, queue.adapter):
                    progress.failed += [RequestFailure(request.request_id, failure) for request in self._take(digest)]
                    continue
            slot = self._loaded[digest]
            for request in self._take(digest):
                slot.users += 1
                self._seated[request.request_id] = digest
                yield request, slot.index

    def _fill(self, slot: _Slot, adapter: Adapter) -> str | None:
        """Returns why the adapter did not load. The slot then counts as empty, whatever was written to it."""
        try:
            self._load(slot.index, adapter)
        except DeviceError:
            raise
        except Exception as error:
            self._empty.append(slot)
            if isinstance(error, ValueError):
                return str(error)
            logger.exception("The adapter %r did not load.", adapter.name)
            return f"Loading the adapter {adapter.name!r} failed with {type(error).__name__}: {error}"
        self._loaded[adapter.digest] = slot
        return None

    def _vacate(self) -> _Slot | None:
        if self._empty:
            return self._empty.pop()
        idle = [digest for digest, slot in self._loaded.items() if not slot.users]
        return self._loaded.pop(min(idle, key=self._queues.__contains__)) if idle else None  # an unwanted one first

    def _take(self, digest: bytes) -> list[NewRequest]:
        requests = self._queues.pop(digest).requests
        for request_id in requests:
            del self._waiting[request_id]
        return list(requests.values())
