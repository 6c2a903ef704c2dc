"""The CPU backend."""

from typing import Any

from crosswind.backend import Backend, Executor, Setup, hookimpl


class CpuBackend(Backend):
    name = "cpu"
    contract_version = 1
    accelerator = False

    def probe(self) -> None:
        return None

    def executor(self, setup: Setup) -> Executor[Any]:
        from crosswind.runtime import TorchExecutor

        return TorchExecutor(setup, "cpu")


@hookimpl
def crosswind_backends() -> list[Backend]:
    return [CpuBackend()]
