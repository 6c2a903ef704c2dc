"""The way in. A plain request goes straight to the scheduler; others first wait for an adapter or a grammar."""

from crosswind.backend import NO_ADAPTER
from crosswind.engine.adapter_slots import AdapterSlots
from crosswind.engine.beams.searches import Searches
from crosswind.engine.guide import Guide
from crosswind.engine.messages import EngineOutputs, NewRequest
from crosswind.engine.scheduler import Scheduler


class Lobby:
    def __init__(self, scheduler: Scheduler, adapters: AdapterSlots, guide: Guide, searches: Searches) -> None:
        self._scheduler = scheduler
        self._adapters = adapters
        self._guide = guide
        self._searches = searches
        scheduler.on_finish = adapters.remove

    @property
    def num_unregistered(self) -> int:
        """The requests that the scheduler has yet to hear of."""
        return self._adapters.num_waiting

    def add(self, new: NewRequest) -> None:
        if new.adapter:
            self._adapters.add(new, new.adapter)
        else:
            self._register(new, NO_ADAPTER)

    def abort(self, request_id: int) -> None:
        """Wherever the request has got to."""
        self._searches.abort(request_id)
        if request := self._scheduler.requests.get(request_id):
            self._scheduler.finish(request)
        self._adapters.remove(request_id)

    def let_in(self, progress: EngineOutputs, device_idle: bool) -> None:
        """Between steps, pass on those whose wait is over."""
        if self._adapters.changed:
            for new, adapter_slot in self._adapters.seat(progress):
                self._register(new, adapter_slot)
        if self._guide.num_compiling:
            self._guide.release_compiled(progress, device_idle)

    def _register(self, new: NewRequest, adapter_slot: int) -> None:
        if new.beams:
            self._searches.begin(new, adapter_slot)
        elif new.constraint is not None:
            self._guide.compile(self._scheduler.register(new, adapter_slot), new)
        else:
            self._scheduler.waiting.push(self._scheduler.register(new, adapter_slot))
