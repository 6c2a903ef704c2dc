"""One model over several devices: a worker process for each rank, behind the interface of a single executor."""

from crosswind.distributed.executor import ShardedExecutor, check_divides

__all__ = ["ShardedExecutor", "check_divides"]
