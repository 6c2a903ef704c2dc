"""One model over several devices: a worker process for each rank, behind the interface of a single executor."""

from crosswind.distributed.executor import ShardedExecutor

__all__ = ["ShardedExecutor"]
