"""The backend's own options, which become arguments of `LLM` and command-line flags."""

from dataclasses import dataclass
from typing import Literal

from crosswind.backend import option
from crosswind_ascend.chip import Chip


@dataclass(frozen=True)
class AscendOptions:
    npu_runner: Literal["auto", "native", "mindie"] = option(
        "auto", "Who runs the model on an Ascend NPU. 'auto' is MindIE on a 310P, and otherwise Crosswind's decoder."
    )
    npu_sampler: Literal["native", "mindie"] = option(
        "native", "Who draws tokens under the MindIE runner. Steps that need what MindIE lacks stay native."
    )

    def uses_mindie(self, chip: Chip) -> bool:
        """Also refuses a choice that cannot work."""
        if self.npu_runner == "native" and chip.is_310p:
            raise ValueError(f"npu_runner='native' needs an Atlas A2 or A3. On {chip.name}, use npu_runner='mindie'.")
        chosen = self.npu_runner == "mindie" or chip.is_310p
        if self.npu_sampler == "mindie" and not chosen:
            raise ValueError("npu_sampler='mindie' is part of the MindIE runner. Set npu_runner='mindie' as well.")
        return chosen
