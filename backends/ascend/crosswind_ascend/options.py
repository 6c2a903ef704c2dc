"""The backend's own options, which become arguments of `LLM` and command-line flags."""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import Literal

from crosswind.backend import DeviceError, option
from crosswind_ascend.chip import Chip


@dataclass(frozen=True)
class AscendOptions:
    npu_runner: Literal["auto", "native", "mindie"] = option(
        "auto", "Who runs the model on an Ascend NPU. 'auto' is Crosswind's decoder where that can run, or else MindIE."
    )
    npu_sampler: Literal["native", "mindie"] = option(
        "native", "Who draws tokens under the MindIE runner. Steps that need what MindIE lacks stay native."
    )

    def uses_mindie(self, chip: Chip) -> bool:
        """Also refuses a choice that cannot work."""
        if self.npu_runner == "native" and chip.is_310p:
            raise ValueError(f"npu_runner='native' needs an Atlas A2 or A3. On {chip.name}, use npu_runner='mindie'.")
        chosen = self.npu_runner == "mindie" or chip.is_310p
        if not chosen and _torch_npu_is_too_old():
            if self.npu_runner == "native" or not find_spec("mindie_llm"):
                raise DeviceError(
                    "The native runner needs torch-npu 2.10.0.post4 or later, and this one is older. Install "
                    "Crosswind's [ascend] extra, in an environment without MindIE; or use npu_runner='mindie'."
                )
            chosen = True
        if self.npu_sampler == "mindie" and not chosen:
            raise ValueError("npu_sampler='mindie' is part of the MindIE runner. Set npu_runner='mindie' as well.")
        return chosen


def _torch_npu_is_too_old() -> bool:
    """For the native runner, whose cache write names the layout. MindIE 3.0 brings torch-npu 2.9, where it cannot."""
    import torch

    write = getattr(torch.ops.npu, "npu_scatter_pa_kv_cache", None)
    return write is None or "cache_mode" not in str(write.default._schema)
