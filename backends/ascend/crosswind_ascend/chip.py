"""Which Ascend chip this is. Asking is what first imports torch_npu."""

from typing import NamedTuple

from crosswind.backend import DeviceError
from crosswind_ascend.probe import SET_UP_CANN

# As `torch_npu.npu.get_soc_version()` numbers them.
ATLAS_A2, ATLAS_A3, ASCEND_310P = range(220, 226), range(250, 256), range(200, 206)


class Chip(NamedTuple):
    name: str
    is_310p: bool
    """It has no bfloat16 and no fused attention but MindIE's, and keeps its KV cache in the NZ layout."""
    devices: int
    """How many of them this process sees."""

    @property
    def dtypes(self) -> tuple[str, ...]:
        return ("float16",) if self.is_310p else ("float16", "bfloat16")

    @classmethod
    def detect(cls) -> "Chip":
        try:
            import torch_npu

            version, name = torch_npu.npu.get_soc_version(), torch_npu.npu.get_device_name()
        except Exception as error:
            raise DeviceError(
                f"torch-npu could not open the device ({type(error).__name__}: {error}). Check that the versions of "
                f"torch, torch-npu and CANN belong together. {SET_UP_CANN}"
            ) from error
        if version not in (*ATLAS_A2, *ATLAS_A3, *ASCEND_310P):
            raise DeviceError(
                f"The chip {name} is not supported. Use an Atlas A2 (910B1 to 910B4), an Atlas A3 or a 310P."
            )
        return cls(name, version in ASCEND_310P, torch_npu.npu.device_count())
