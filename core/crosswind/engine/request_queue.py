"""A priority queue of requests that can also remove any request quickly."""

import heapq
from collections.abc import Iterator

from crosswind.engine.request import Request, SortKey


class RequestQueue:
    """A heap of sort keys. A removed request's key stays in the heap, and is skipped when it reaches the top."""

    def __init__(self) -> None:
        self._heap: list[SortKey] = []
        self._requests: dict[SortKey, Request] = {}

    def __iter__(self) -> Iterator[Request]:
        return iter(self._requests.values())

    def push(self, request: Request) -> None:
        self._requests[request.sort_key] = request
        heapq.heappush(self._heap, request.sort_key)

    def peek(self) -> Request | None:
        while self._heap and self._heap[0] not in self._requests:
            heapq.heappop(self._heap)
        return self._requests[self._heap[0]] if self._heap else None

    def discard(self, request: Request) -> None:
        self._requests.pop(request.sort_key, None)
        if len(self._heap) > 2 * len(self._requests) + 64:
            self._heap = sorted(self._requests)
