"""A backend on JAX and XLA. Torch reads the checkpoint, and has no part in a step."""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from crosswind.backend import Backend, Capabilities, DeviceError, Executor, Feature, Setup, Unusable, hookimpl, option

FEATURES = frozenset(
    {Feature.DRAFTS, Feature.MIXED_LAYERS, Feature.NORM_OFFSET, Feature.ATTENTION_GATE, Feature.GATED_DELTA}
)


@dataclass(frozen=True)
class JaxOptions:
    jax_platform: str | None = option(None, "The XLA platform, such as cpu or tpu. Unset: JAX's own choice.")


class JaxBackend(Backend):
    name = "jax"
    contract_version = 3
    accelerator = False  # JAX may be on a CPU, and a TPU is no better off in float16 than in float32
    automatic = False  # installing a plugin must not move a program off the device that it ran on
    options = JaxOptions

    def probe(self) -> Unusable | None:
        return None if find_spec("jax") else Unusable("JAX is not installed. Run `pip install jax`.")

    def capabilities(self, options: JaxOptions) -> Capabilities:
        try:
            import jax

            jax.devices(options.jax_platform)
        except (ImportError, RuntimeError) as error:
            raise DeviceError(
                f"JAX cannot start. Check jax_platform, and that JAX is built for it. ({error})"
            ) from None
        return Capabilities(
            block_sizes=(16, 32, 128),
            steps_in_flight=2,
            max_num_seqs=64,
            max_num_batched_tokens=512,
            features=FEATURES,
        )

    def executor(self, setup: Setup) -> Executor[Any]:
        from crosswind_jax.executor import JaxExecutor

        return JaxExecutor(setup)


@hookimpl
def crosswind_backends() -> list[Backend]:
    return [JaxBackend()]
