"""Executors whose work is done in worker processes. The engine cannot tell them from any other."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from numpy.typing import NDArray

from crosswind.backend import (
    Adapter,
    Admission,
    Capabilities,
    Deferred,
    Executor,
    Future,
    Guidance,
    Setup,
    Step,
    StepResult,
)
from crosswind.distributed.launchers import Launcher, LocalWorkers, RayWorkers
from crosswind.distributed.messages import RpcRequest
from crosswind.distributed.placement import place_worker
from crosswind.distributed.worker_group import PendingRpc, WorkerGroup
from crosswind.errors import DeviceError
from crosswind.log import logger
from crosswind.weights.finding import file_digests

TARGET, DRAFT = 0, 1

FIRST_COLLECTIVE_SECONDS = 100
COLLECTIVE_REMEDIES = (
    "In a container, give it more shared memory (--shm-size=16g, or --ipc=host). NCCL_DEBUG=INFO shows where NCCL "
    "stops. If the GPUs cannot reach each other directly, set NCCL_P2P_DISABLE=1. Across nodes, open the firewall "
    "between them, and name the network in NCCL_SOCKET_IFNAME, HCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME."
)


@dataclass
class _SubmittedStep:
    step_id: int
    result: PendingRpc | None = None


class RemoteExecutor(Executor[NDArray[Any]]):
    """Repeats each call on one model's executors, in the first `setup.world_size` workers.

    In a pipeline every stage gets each step at once, and waits for the stage before it. Only the last has results.
    """

    _workers: WorkerGroup

    def __init__(self, model: int, device: str, setup: Setup, capabilities: Capabilities) -> None:
        self._model, self._device, self._capabilities = model, device, capabilities
        self.setup = replace(setup, folder=setup.folder.absolute())
        # Where `submit` computes the whole step, or waits for a stage, a result must not queue behind the next step.
        self._requests_results_early = capabilities.steps_in_flight == 1 or setup.stages > 1
        self._last_stage = setup.world_size - setup.ranks  # its first worker
        self._steps = 0

    @property
    def weight_bytes(self) -> int:
        """On the rank that has the most, as is `bytes_per_block`."""
        return self._weight_bytes

    @property
    def bytes_per_block(self) -> int:
        return self._bytes_per_block

    @property
    def bytes_per_state(self) -> int:
        return self._bytes_per_state

    def load_tower(self) -> int:
        """Every rank of the first stage runs the whole tower."""
        return max(self._call_each("load_tower"))

    def unload_tower(self) -> None:
        self._call_each("unload_tower")

    def cache_budget(self) -> int:
        """The smallest budget of any rank. A 0 is returned at once, since that rank has left the others waiting."""
        budgets = []
        for budget in self._workers.results_as_completed(self._send("call", "cache_budget")):
            if budget <= 0:
                return 0
            budgets.append(budget)
        return min(budgets)

    def allocate_states(self, num_slots: int, num_host_slots: int) -> None:
        self._workers.results(self._send("call", "allocate_states", num_slots, num_host_slots))

    def allocate(self, num_blocks: int, num_host_blocks: int) -> None:
        self._workers.results(self._send("call", "allocate", num_blocks, num_host_blocks))

    def submit(self, step: Step) -> Future:
        if any(admission.params.logits_processors for admission in step.admitted):
            step = replace(step, admitted=[_without_processors(admission) for admission in step.admitted])
        self._steps += 1
        calls = [RpcRequest("submit", (self._model, self._steps, step))] * self.setup.world_size
        if step.guided and self._last_stage:
            unguided = RpcRequest("submit", (self._model, self._steps, replace(step, guided=False)))
            calls[: self._last_stage] = [unguided] * self._last_stage
        self._workers.send(calls)
        self._latest = _SubmittedStep(self._steps)
        if self._requests_results_early and not step.guided:
            self._request_result(self._latest)
        return Deferred(partial(self._result, self._latest))

    def guide(self, guidance: Guidance) -> None:
        """Only the samples of the last stage's rank 0 count. It sends its logits here, for the user's processors."""
        rows = [row for row, _ in guidance.processors]
        others = [RpcRequest("guide", (self._model, None, []))] * (self.setup.ranks - 1)
        calls = [RpcRequest("guide", (self._model, guidance.masks, rows)), *others]
        pending = self._workers.send(calls, self._last_stage)
        if rows:
            self._workers.results(pending, [processor for _, processor in guidance.processors])
        if self._requests_results_early:
            self._request_result(self._latest)

    def read_drafts(self) -> list[int]:
        call = RpcRequest("call", (self._model, "read_drafts"), has_collectives=False)
        return self._workers.results(self._workers.send([call]))[0]

    def load_adapter(self, slot: int, adapter: Adapter) -> None:
        self._call_each("load_adapter", slot, adapter)

    def sleep(self, drop_weights: bool) -> None:
        self._call_each("sleep", drop_weights)

    def wake_up(self) -> None:
        self._call_each("wake_up")

    def check_weights(self, shapes: Sequence[tuple[str, tuple[int, ...]]]) -> None:
        self._call_each("check_weights", shapes)

    def update_weight(self, name: str, tensor: Any) -> None:
        self._call_each("update_weight", name, tensor.to("cpu", copy=True))  # a view is pickled with all its storage

    def missing_weight(self) -> str | None:
        return next(filter(None, self._call_each("missing_weight")), None)

    def check(self) -> None:
        self._workers.results(self._send("call", "check"))

    def to_device(self, array: NDArray[Any]) -> NDArray[Any]:
        """The devices are the workers'. In this process, arrays stay on the host."""
        return array

    def to_host(self, array: NDArray[Any]) -> NDArray[Any]:
        return array

    def _open(self, setups: list[Setup]) -> None:
        """Waits for every rank, outside any collective's timeout, since a node may have to download the model."""
        checkpoints = [self.setup, self.setup.for_draft_head()] if self.setup.draft_head else [self.setup]
        digests = {each.folder: file_digests(each.folder, each.config.load_format) for each in checkpoints}
        calls = [RpcRequest("open", (self._model, self._device, setup, digests)) for setup in setups]
        self._workers.results(self._workers.send(calls))

    def _load(self) -> None:
        sizes = zip(*self._workers.results(self._send("load")), strict=True)
        self._weight_bytes, self._bytes_per_block, self._bytes_per_state = map(max, sizes)

    def _send(self, method: str, *arguments: Any) -> PendingRpc:
        return self._workers.send([RpcRequest(method, (self._model, *arguments))] * self.setup.world_size)

    def _call_each(self, method: str, *arguments: Any) -> list[Any]:
        """For a method with no collectives, whose failure leaves the workers running."""
        call = RpcRequest("call", (self._model, method, *arguments), has_collectives=False)
        return self._workers.results(self._workers.send([call] * self.setup.world_size))

    def _request_result(self, submitted: _SubmittedStep) -> PendingRpc:
        calls = [RpcRequest("result", (self._model, submitted.step_id, rank == 0)) for rank in range(self.setup.ranks)]
        submitted.result = self._workers.send(calls, self._last_stage)
        return submitted.result

    def _result(self, submitted: _SubmittedStep) -> StepResult:
        return self._workers.results(submitted.result or self._request_result(submitted))[0]


class ShardedExecutor(RemoteExecutor):
    """Starts one worker for each rank of each stage, and owns them. Each worker runs an `executor_class`."""

    def __init__(
        self, device: str, setup: Setup, capabilities: Capabilities, executor_class: type[Executor[Any]]
    ) -> None:
        config, devices = setup.config, capabilities.devices
        over_gloo = config.distributed_collectives == "gloo"
        if config.distributed_executor_backend != "ray" and devices is not None and setup.world_size > devices:
            if not over_gloo:
                variable = executor_class.visible_devices or "what is visible"
                size = "tensor_parallel_size" + " times pipeline_parallel_size" * (setup.stages > 1)
                raise ValueError(
                    f"{size} is {setup.world_size}, but this process sees {devices} {device} "
                    f"device{'s' * (devices != 1)}. Lower it, check {variable}, or "
                    "use the devices of other machines with distributed_executor_backend='ray'."
                )
            share = config.gpu_memory_utilization / -(-setup.world_size // devices)
            config = replace(config, gpu_memory_utilization=share)
        if over_gloo and executor_class.collectives != "gloo" and setup.ranks > 1:
            config = replace(config, enforce_eager=True)  # gloo goes through the host, which no graph can capture
        super().__init__(TARGET, device, replace(setup, config=config), capabilities)
        self._executor_class = executor_class
        self._collectives = "gloo" if over_gloo else executor_class.collectives

    def load(self) -> None:
        count, ranks = self.setup.world_size, self.setup.ranks
        self._workers = workers = WorkerGroup(self._launch())
        locations = workers.results(workers.send([RpcRequest("get_location")] * count))
        nodes = len({location.node for location in locations})
        devices, variable = self._capabilities.devices, self._executor_class.visible_devices
        placements = [place_worker(rank, locations, devices, variable) for rank in range(count)]
        self.setup = replace(self.setup, device_index=placements[0].device_index, nodes=nodes)
        workers.send([RpcRequest("configure", (each.environment, logger.getEffectiveLevel())) for each in placements])
        starting_store = workers.send([RpcRequest("start_store", (count, nodes > 1))])
        setups = (replace(self.setup, stage=index // ranks, rank=index % ranks) for index in range(count))
        self._open([replace(own, device_index=each.device_index) for own, each in zip(setups, placements, strict=True)])
        (store,) = workers.results(starting_store)
        self._connect(store)
        self._load()
        logger.info("%d ranks on %d node%s, joined by %s.", count, nodes, "s" * (nodes > 1), self._collectives)

    def draft_executor(self, setup: Setup) -> Executor[Any]:
        """An executor for a small, whole model on rank 0's device. Load it after this one."""
        return DraftExecutor(self, setup)

    def close(self) -> None:
        if hasattr(self, "_workers"):
            self._workers.close()

    def _connect(self, store: Any) -> None:
        """Every worker has started by now, so a long wait means that they cannot reach each other."""
        arguments = ((TARGET, store, self._collectives, rank) for rank in range(self.setup.world_size))
        pending = self._workers.send([RpcRequest("init_process_group", each) for each in arguments])
        try:
            late = self._workers.unanswered_after(pending, FIRST_COLLECTIVE_SECONDS)
        except DeviceError as error:
            reason = f"The first collective over {self._collectives} failed. {error}"
            raise DeviceError(f"{reason}\n{COLLECTIVE_REMEDIES}") from None
        if late:
            raise DeviceError(
                f"The first collective over {self._collectives} has not ended after {FIRST_COLLECTIVE_SECONDS} s on "
                f"rank{'s' * (len(late) > 1)} {', '.join(map(str, late))}. {COLLECTIVE_REMEDIES}"
            )

    def _launch(self) -> Launcher:
        if self.setup.config.distributed_executor_backend == "ray":
            return RayWorkers(self.setup.world_size, self._executor_class.ray_resource)
        return LocalWorkers(self.setup.world_size)


class DraftExecutor(RemoteExecutor):
    def __init__(self, target: ShardedExecutor, setup: Setup) -> None:
        super().__init__(DRAFT, target._device, setup, target._capabilities)
        self._target = target

    def load(self) -> None:
        self._workers = self._target._workers
        self._open([replace(self.setup, device_index=self._target.setup.device_index)])
        self._load()

    def close(self) -> None:
        """It ends with the target's workers."""


def _without_processors(admission: Admission) -> Admission:
    params = copy.copy(admission.params)
    params.logits_processors = None
    return replace(admission, params=params)
