"""Decides which LoRA adapters are on the device. A request reaches the scheduler only when its adapter is loaded."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from crosswind.backend.adapter import Adapter
from crosswind.engine.messages import EngineOutputs, NewRequest, RequestFailure
from crosswind.errors import DeviceError
from crosswind.log import logger


@dataclass(slots=True)
class _AdapterQueue:
    """The requests that wait for one adapter."""

    adapter: Adapter
    priority: int
    requests: dict[int, NewRequest] = field(default_factory=dict)


class AdapterSlots:
    """A request keeps its slot until it finishes, even if preempted. The least recently used idle adapter is evicted.

    If no adapter is idle, one slot is drained for each adapter that waits: it takes no new requests, so a steady stream
    of them cannot starve that adapter. All the requests that wait for an adapter start together.
    """

    def __init__(self, num_slots: int, load_adapter: Callable[[int, Adapter], None]) -> None:
        self.waiting: dict[int, bytes] = {}  # the adapter's digest, by request id
        self._assigned: dict[int, bytes] = {}
        self._queues: dict[bytes, _AdapterQueue] = {}  # oldest first
        self._slots: OrderedDict[bytes, int] = OrderedDict()  # of the loaded adapters, least recently used first
        self._ref_counts: Counter[bytes] = Counter()
        self._free_slots = list(reversed(range(num_slots)))
        self._load_adapter = load_adapter
        self._changed = False  # whether `assign` could do more than it did last time

    def add(self, request: NewRequest, adapter: Adapter) -> None:
        queue = self._queues.setdefault(adapter.digest, _AdapterQueue(adapter, request.priority))
        queue.adapter = adapter  # the same weights, from the folder that was seen last
        queue.priority = min(queue.priority, request.priority)
        queue.requests[request.request_id] = request
        self.waiting[request.request_id] = adapter.digest
        self._changed = True

    def remove(self, request_id: int) -> None:
        """The request has finished or was aborted. One without an adapter is ignored."""
        if digest := self._assigned.pop(request_id, None):
            self._ref_counts[digest] -= 1
            self._slots.move_to_end(digest)
            self._changed |= not self._ref_counts[digest]
        elif digest := self.waiting.pop(request_id, None):
            del self._queues[digest].requests[request_id]
            if not self._queues[digest].requests:
                del self._queues[digest]
                self._changed = True

    def assign(self, outputs: EngineOutputs) -> Iterator[tuple[NewRequest, int]]:
        """Between steps, load the adapters that fit. Yields the requests that can now run, each with its slot."""
        if not self._changed:
            return
        self._changed = False
        draining: set[bytes] = set()
        for digest, queue in sorted(self._queues.items(), key=lambda item: item[1].priority):
            if digest in draining:
                continue
            if not (digest in self._slots or self._free_slots or self._evict_idle_adapter()):
                candidates = [loaded for loaded in self._slots if loaded not in draining]
                draining.update(sorted(candidates, key=self._ref_counts.__getitem__)[:1])
                continue
            error = None if digest in self._slots else self._load(queue.adapter)
            for request_id, request in self._queues.pop(digest).requests.items():
                del self.waiting[request_id]
                if error is None:
                    self._ref_counts[digest] += 1
                    self._assigned[request_id] = digest
                    yield request, self._slots[digest]
                else:
                    outputs.failed.append(RequestFailure(request_id, error))

    def _load(self, adapter: Adapter) -> str | None:
        """Load the adapter into a free slot. If that fails, the slot stays free, and the error message is returned."""
        try:
            self._load_adapter(self._free_slots[-1], adapter)
        except DeviceError:
            raise
        except ValueError as error:
            return str(error)
        except Exception as error:
            logger.exception("The adapter %r did not load.", adapter.name)
            return f"Loading the adapter {adapter.name!r} failed with {type(error).__name__}: {error}"
        self._slots[adapter.digest] = self._free_slots.pop()
        return None

    def _evict_idle_adapter(self) -> bool:
        if idle := [digest for digest in self._slots if not self._ref_counts[digest]]:
            victim = min(idle, key=self._queues.__contains__)  # prefer one that no request waits for
            self._free_slots.append(self._slots.pop(victim))
            del self._ref_counts[victim]
        return bool(idle)
