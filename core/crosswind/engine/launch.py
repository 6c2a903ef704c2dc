"""An engine that is decided on but not started."""

from dataclasses import dataclass
from typing import Any

from crosswind.backend import Capabilities, Executor, Setup


@dataclass(frozen=True)
class Launch:
    device: str
    setup: Setup
    capabilities: Capabilities
    executor: Executor[Any]
    """It has not yet touched the device."""
    prefix_caching: bool
    chunked_prefill: bool
    generation_config: dict[str, Any]
    began: float
    draft: "Launch | None" = None
    """The draft model, on the same device and with the same blocks and limits."""
