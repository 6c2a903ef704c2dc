"""Requests in order of urgency, at a cost that hardly depends on how many there are."""

import heapq
from collections.abc import Iterator

from crosswind.engine.request import Rank, Request


class RequestQueue:
    """A heap of ranks. Removing a request leaves its rank behind, to be skipped when it surfaces."""

    def __init__(self) -> None:
        self._heap: list[Rank] = []
        self._requests: dict[Rank, Request] = {}

    def __len__(self) -> int:
        return len(self._requests)

    def __iter__(self) -> Iterator[Request]:
        return iter(self._requests.values())

    def push(self, request: Request) -> None:
        self._requests[request.rank] = request
        heapq.heappush(self._heap, request.rank)

    def peek(self) -> Request | None:
        while self._heap and self._heap[0] not in self._requests:
            heapq.heappop(self._heap)
        return self._requests[self._heap[0]] if self._heap else None

    def discard(self, request: Request) -> None:
        self._requests.pop(request.rank, None)
        if len(self._heap) > 2 * len(self._requests) + 64:
            self._heap = sorted(self._requests)
