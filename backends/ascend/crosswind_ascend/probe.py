"""Finds out why an NPU cannot be used on this machine, without importing torch."""

import ctypes
import functools
import os
import sys
from importlib.util import find_spec
from pathlib import Path

from crosswind.backend import Unusable

DEVICE_NODES = Path("/dev")
RUNTIME = "libascendcl.so"
SET_UP_CANN = "Install CANN, and run `source /usr/local/Ascend/ascend-toolkit/set_env.sh` before Python starts."
GET_CPU_TORCH = "install the CPU build of torch, from PyTorch's own index, in an environment kept for Ascend"


def find_obstacle() -> Unusable | None:
    reason = _missing_software() or _missing_device()
    return Unusable(reason, hardware_present=any(DEVICE_NODES.glob("davinci[0-9]*"))) if reason else None


def keep_torch_npu_out_of_the_way() -> None:
    """Both torch and transformers import torch_npu if they find it, and fail with it, even for a user of the CPU."""
    if find_spec("torch_npu"):
        os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
        if _missing_software():
            # transformers has no such switch. None is how Python marks a module as not there.
            sys.modules.setdefault("torch_npu", None)  # type: ignore[arg-type]


@functools.cache  # later, torch_npu may be hidden, and the answer must not change
def _missing_software() -> str | None:
    if not find_spec("torch_npu"):
        return f"torch-npu is not installed. On x86_64 first {GET_CPU_TORCH}; then install Crosswind's [ascend] extra."
    torch = find_spec("torch")
    if torch and torch.origin and Path(torch.origin).with_name("lib").joinpath("libtorch_cuda.so").exists():
        return f"This torch is built for CUDA, which torch-npu refuses. To use an NPU, {GET_CPU_TORCH}."
    try:
        ctypes.CDLL(RUNTIME)
    except OSError as error:
        return f"CANN's runtime does not load ({error}). {SET_UP_CANN}"
    return None


def _missing_device() -> str | None:
    count = ctypes.c_uint32()
    if ctypes.CDLL(RUNTIME).aclrtGetDeviceCount(ctypes.byref(count)) or not count.value:
        return (
            "CANN sees no NPU. Check `npu-smi info` and ASCEND_RT_VISIBLE_DEVICES; "
            "a container needs the /dev/davinci* devices and the driver mapped in."
        )
    return None
