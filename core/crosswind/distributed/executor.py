"""Executors whose work is done in worker processes. The engine cannot tell them from any other."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from numpy.typing import NDArray

from crosswind.backend import (
    Adapter,
    Admission,
    Capabilities,
    DecoderSpec,
    Deferred,
    Executor,
    Future,
    Guidance,
    Setup,
    Step,
    StepResult,
)
from crosswind.distributed.launchers import Launcher, LocalWorkers, RayWorkers
from crosswind.distributed.messages import Call
from crosswind.distributed.placement import seat
from crosswind.distributed.ranks import Pending, Ranks
from crosswind.log import logger

TARGET, DRAFT = 0, 1


@dataclass
class _Outcome:
    step: int
    asked: Pending | None = None


class RemoteExecutor(Executor[NDArray[Any]]):
    """Repeats each call on one model's executors, in the workers of the first `setup.ranks` ranks."""

    _ranks: Ranks

    def __init__(self, model: int, device: str, setup: Setup, capabilities: Capabilities) -> None:
        self._model, self._device, self._capabilities = model, device, capabilities
        self.setup = replace(setup, folder=setup.folder.absolute())
        # Where `submit` computes the whole step, its result must not queue behind the next step.
        self._reads_at_once = capabilities.steps_in_flight == 1
        self._steps = 0

    @property
    def weight_bytes(self) -> int:
        """On each rank, as is `bytes_per_block`."""
        return self._weight_bytes

    @property
    def bytes_per_block(self) -> int:
        return self._bytes_per_block

    def cache_budget(self) -> int:
        """The least of the ranks'. One that runs out of memory while it measures leaves the others waiting."""
        budgets = []
        for budget in self._ranks.as_they_come(self._send("call", "cache_budget")):
            if budget <= 0:
                return 0
            budgets.append(budget)
        return min(budgets)

    def allocate(self, num_blocks: int, num_host_blocks: int) -> None:
        self._ranks.values(self._send("call", "allocate", num_blocks, num_host_blocks))

    def submit(self, step: Step) -> Future:
        if any(admission.params.logits_processors for admission in step.admitted):
            step = replace(step, admitted=[_without_processors(admission) for admission in step.admitted])
        self._steps += 1
        self._send("submit", self._steps, step)
        self._latest = _Outcome(self._steps)
        if self._reads_at_once and not step.guided:
            self._ask_for(self._latest)
        return Deferred(partial(self._result, self._latest))

    def guide(self, guidance: Guidance) -> None:
        """Only rank 0's draws count. The user's processors stay in this process, and their logits come to them."""
        rows = [row for row, _ in guidance.processors]
        others = [Call("guide", (self._model, None, []))] * (self.setup.ranks - 1)
        pending = self._ranks.send([Call("guide", (self._model, guidance.masks, rows)), *others])
        if rows:
            self._ranks.values(pending, [partial(_process, function) for _, function in guidance.processors])
        if self._reads_at_once:
            self._ask_for(self._latest)

    def load_adapter(self, slot: int, adapter: Adapter) -> None:
        call = Call("call", (self._model, "load_adapter", slot, adapter), in_lockstep=False)
        self._ranks.values(self._ranks.send([call] * self.setup.ranks))

    def check(self) -> None:
        self._ranks.values(self._send("call", "check"))

    def to_device(self, array: NDArray[Any]) -> NDArray[Any]:
        """The devices are the workers'. In this process, arrays stay on the host."""
        return array

    def to_host(self, array: NDArray[Any]) -> NDArray[Any]:
        return array

    def _open(self, setups: list[Setup]) -> None:
        """Waits here, where no time-out runs, since a node may have to download the model."""
        self._ranks.values(self._ranks.send([Call("open", (self._model, self._device, setup)) for setup in setups]))

    def _load(self) -> None:
        self._weight_bytes, self._bytes_per_block = max(self._ranks.values(self._send("load")))

    def _send(self, method: str, *arguments: Any) -> Pending:
        return self._ranks.send([Call(method, (self._model, *arguments))] * self.setup.ranks)

    def _ask_for(self, outcome: _Outcome) -> Pending:
        calls = [Call("result", (self._model, outcome.step, rank == 0)) for rank in range(self.setup.ranks)]
        outcome.asked = self._ranks.send(calls)
        return outcome.asked

    def _result(self, outcome: _Outcome) -> StepResult:
        return self._ranks.values(outcome.asked or self._ask_for(outcome))[0]


class ShardedExecutor(RemoteExecutor):
    """Starts one worker for each rank, and owns them. `kind` is the class of the executor that each will run."""

    def __init__(self, device: str, setup: Setup, capabilities: Capabilities, kind: type[Executor[Any]]) -> None:
        config, devices = setup.config, capabilities.devices
        over_gloo = config.distributed_collectives == "gloo"
        if config.distributed_executor_backend != "ray" and devices is not None and setup.ranks > devices:
            if not over_gloo:
                raise ValueError(
                    f"tensor_parallel_size is {setup.ranks}, but this process sees {devices} {device} "
                    f"device{'s' * (devices != 1)}. Lower it, check {kind.visible_devices or 'what is visible'}, or "
                    "use the devices of other machines with distributed_executor_backend='ray'."
                )
            share = config.gpu_memory_utilization / -(-setup.ranks // devices)
            config = replace(config, gpu_memory_utilization=share)
        if over_gloo and kind.collectives != "gloo":
            config = replace(config, enforce_eager=True)  # gloo goes through the host, which no graph can capture
        super().__init__(TARGET, device, replace(setup, config=config), capabilities)
        self._kind = kind
        self._collectives = "gloo" if over_gloo else kind.collectives

    def load(self) -> None:
        count = self.setup.ranks
        self._ranks = ranks = Ranks(self._launch())
        places = ranks.values(ranks.send([Call("locate")] * count))
        nodes = len({place.node for place in places})
        seats = [seat(rank, places, self._capabilities.devices, self._kind.visible_devices) for rank in range(count)]
        self.setup = replace(self.setup, device_index=seats[0].device_index)
        ranks.send([Call("configure", (own.environment, logger.getEffectiveLevel())) for own in seats])
        hosting = ranks.send([Call("host_meeting", (count, nodes > 1))])
        self._open([replace(self.setup, rank=rank, device_index=own.device_index) for rank, own in enumerate(seats)])
        (meeting,) = ranks.values(hosting)
        ranks.send([Call("join", (meeting, self._collectives, rank, count)) for rank in range(count)])
        self._load()
        logger.info("%d ranks on %d node%s, joined by %s.", count, nodes, "s" * (nodes > 1), self._collectives)

    def beside(self, setup: Setup) -> Executor[Any]:
        """An executor for a small, whole model on rank 0's device. Load it after this one."""
        return DraftExecutor(self, setup)

    def close(self) -> None:
        if hasattr(self, "_ranks"):
            self._ranks.close()

    def _launch(self) -> Launcher:
        if self.setup.config.distributed_executor_backend == "ray":
            return RayWorkers(self.setup.ranks, self._kind.ray_resource)
        return LocalWorkers(self.setup.ranks)


class DraftExecutor(RemoteExecutor):
    def __init__(self, target: ShardedExecutor, setup: Setup) -> None:
        super().__init__(DRAFT, target._device, setup, target._capabilities)
        self._target = target

    def load(self) -> None:
        self._ranks = self._target._ranks
        self._open([replace(self.setup, device_index=self._target.setup.device_index)])
        self._load()

    def close(self) -> None:
        """It ends with the target's workers."""


def check_divides(whole: DecoderSpec, ranks: int) -> None:
    """Where KV heads are fewer than ranks, each is held by several."""
    if ranks > 1 and not _divides(whole, ranks):
        sizes = ", ".join(str(size) for size in range(1, whole.num_heads + 1) if _divides(whole, size))
        raise ValueError(
            f"tensor_parallel_size={ranks} does not divide this model, which has {whole.num_heads} attention heads, "
            f"{whole.num_kv_heads} KV heads and an MLP {whole.intermediate_size} wide. These sizes do: {sizes}."
        )


def _divides(whole: DecoderSpec, ranks: int) -> bool:
    shares_kv_heads = whole.num_kv_heads % ranks == 0 or ranks % whole.num_kv_heads == 0
    return shares_kv_heads and whole.num_heads % ranks == 0 and whole.intermediate_size % ranks == 0


def _without_processors(admission: Admission) -> Admission:
    params = copy.copy(admission.params)
    params.logits_processors = None
    return replace(admission, params=params)


def _process(function: Callable[[Any], None], logits: Any) -> Any:
    function(logits)
    return logits
