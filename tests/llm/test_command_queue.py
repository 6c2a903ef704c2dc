from types import SimpleNamespace

from crosswind.llm.command_queue import CommandQueue
from crosswind.llm.commands import AbortRequests, AddRequests, GetStats


def add(*request_ids):
    return AddRequests([SimpleNamespace(request_id=request_id) for request_id in request_ids])


def test_requests_whose_abort_is_queued_are_never_added():
    queue, stats = CommandQueue(), GetStats()
    queue.push(add(0, 1))
    assert queue.pop() == add(0, 1)
    for command in (add(2, 3), stats, add(4), AbortRequests([1, 2, 4]), add(5)):
        queue.push(command)
    # Every command still comes out, because the client expects a result for each. Request 1 already runs.
    assert [queue.pop() for _ in range(len(queue))] == [add(3), stats, add(), AbortRequests([1, 2, 4]), add(5)]
    assert not queue._aborted
