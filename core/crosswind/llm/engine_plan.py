"""Decides what each engine process of a client runs, and on which devices."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

import msgspec

from crosswind.config import EngineConfig
from crosswind.distributed.launchers import require_ray
from crosswind.distributed.placement import Environment
from crosswind.distributed.ray_caller import fit_to_caller
from crosswind.distributed.ray_cluster import ReplicaActors, cluster_is_running
from crosswind.engine.startup import prepare
from crosswind.engine.startup.replicas import local_replicas, replica_actors, replica_config
from crosswind.options import check_options, option
from crosswind.weights.finding import file_digests


@dataclass(frozen=True)
class DataParallel:
    data_parallel_size: int = option(1, "The number of replicas: engines that each hold the whole model.", at_least=1)
    data_parallel_backend: Literal["mp", "ray"] = option("mp", "What runs them: local processes, or Ray actors.")

    def __post_init__(self) -> None:
        check_options(self)


ONE_ENGINE = DataParallel()


@dataclass(frozen=True)
class EnginePlan:
    config: EngineConfig
    allow_fallback: bool = False
    environment: Environment = field(default_factory=dict)
    actor: ReplicaActors | None = None
    """Set if the engine runs in a Ray actor."""
    is_restart: bool = False
    file_digests: dict[str, str] = field(default_factory=dict)
    """Of the model's files that a replica must load."""

    def encode(self) -> bytes:
        """Not pickled, because the engine's process cannot import the classes of the user's script."""
        return msgspec.msgpack.encode(vars(self) | {"config": vars(self.config)}, enc_hook=str)

    @classmethod
    def decode(cls, data: bytes) -> "EnginePlan":
        plan = msgspec.msgpack.decode(data)
        config, actor = EngineConfig(**plan.pop("config")), plan.pop("actor")
        return cls(config, actor=actor and ReplicaActors(*actor), **plan)


def plan_engines(config: EngineConfig, allow_fallback: bool, data_parallel: DataParallel) -> list[EnginePlan]:
    """For replicas, it chooses the device and downloads the model here, so that they cannot differ."""
    count, on_ray = data_parallel.data_parallel_size, data_parallel.data_parallel_backend == "ray"
    config = fit_to_caller(config, count, on_ray)
    if count == 1 and not on_ray:
        return [EnginePlan(config, allow_fallback)]
    if config.distributed_executor_backend == "external_launcher":
        raise ValueError("Under external_launcher, the launcher starts the replicas. Leave out data_parallel_size.")
    ranks_on_ray = config.distributed_executor_backend == "ray"
    if on_ray or ranks_on_ray:
        require_ray("Running replicas on Ray")
        if not cluster_is_running():
            raise ValueError(
                "Replicas on Ray need a running cluster. Start one with `ray start --head`, or set RAY_ADDRESS. "
                "On one machine, leave out the options that ask for Ray."
            )
    launch = prepare(config, allow_fallback=False)
    config = replica_config(launch)
    plan = partial(EnginePlan, file_digests=file_digests(launch.setup.folder, config.load_format))
    if ranks_on_ray and launch.setup.world_size > 1:  # only the ranks hold devices, and they may span nodes
        return [plan(replace(config, distributed_executor_backend="ray"))] * count
    if on_ray or ranks_on_ray:
        return [plan(config, actor=replica_actors(launch, count))] * count
    config, environments = local_replicas(launch, count)
    return [plan(config, environment=environment) for environment in environments]
