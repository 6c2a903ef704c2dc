import itertools
import random

import pytest

from crosswind import SamplingParams
from crosswind.backend.adapter import Adapter
from crosswind.engine.adapter_slots import AdapterSlots
from crosswind.engine.messages import EngineOutputs, NewRequest

PARAMS = SamplingParams()


class Device:
    """Checks that no slot is overwritten while it is in use, and that each request finds its own adapter."""

    def __init__(self, count):
        self.slots = AdapterSlots(count, self._load)
        self.loads, self.failed = [], []
        self.running = {}  # the slot, by request id
        self._held = [None] * count
        self._ids = itertools.count()

    def add(self, name, priority=0):
        adapter, request_id = Adapter(name, "", name.encode(), 1), next(self._ids)
        self.slots.add(NewRequest(request_id, [1], PARAMS, 0, 1, priority=priority, adapter=adapter), adapter)
        return request_id

    def end(self, request_id):
        self.running.pop(request_id, None)
        self.slots.remove(request_id)

    def step(self):
        outputs = EngineOutputs()
        for request, slot in self.slots.assign(outputs):
            assert self._held[slot] == request.adapter.name
            self.running[request.request_id] = slot
        self.failed += outputs.failed

    def run(self, name):
        request_id = self.add(name)
        self.step()
        self.end(request_id)

    def _load(self, slot, adapter):
        assert slot not in self.running.values()
        if adapter.name in "!?":
            raise (ValueError if adapter.name == "!" else MemoryError)("It is broken.")
        self._held[slot] = adapter.name
        self.loads.append(adapter.name)


def test_the_adapter_used_least_recently_is_evicted():
    device = Device(2)
    for name in "abacab":
        device.run(name)
    assert device.loads == list("abcb")


def test_an_idle_adapter_that_somebody_waits_for_stays():
    device = Device(2)
    for name in "ab":
        device.run(name)
    device.add("c"), device.add("a")
    device.step()
    assert device.loads == list("abc") and len(device.running) == 2


def test_requests_for_one_adapter_enter_together_and_the_urgent_first():
    device = Device(1)
    ids = [device.add(name, priority=-(name == "c")) for name in "abcabc"]
    for expected in (ids[2::3], ids[0::3], ids[1::3]):
        device.step()
        assert list(device.running) == expected
        for request_id in expected:
            device.end(request_id)


def test_a_steady_stream_does_not_keep_another_adapter_out():
    device = Device(2)
    device.add("a"), device.add("b")
    device.step()
    late = device.add("c")
    for _ in range(8):
        device.add("a"), device.add("b")
        device.step()
        if late in device.running:
            return
        device.end(min(device.running))
    pytest.fail("It never ran.")


@pytest.mark.parametrize("name", "!?")
def test_an_adapter_that_does_not_load_fails_only_its_own_requests(name):
    device = Device(1)
    broken, sound = device.add(name), device.add("a")
    device.step()
    ((request_id, reason, _),) = device.failed
    assert request_id == broken and "It is broken." in reason and list(device.running) == [sound]


@pytest.mark.parametrize("seed", range(10))
def test_every_request_runs_or_fails_whatever_comes_and_goes(seed):
    rng = random.Random(seed)
    device, ids = Device(rng.randint(1, 3)), []
    for _ in range(300):
        if rng.random() < 0.5:
            ids.append(device.add(rng.choice("abcde!"), rng.randint(0, 1)))
        elif ids:
            device.end(ids.pop(rng.randrange(len(ids))))
        if rng.random() < 0.6:
            device.step()
            assert device.running or not device.slots.waiting
    device.step()
    while device.running:
        device.end(rng.choice(list(device.running)))
        device.step()
    assert not device.slots.waiting
