"""Whether a GPU can be used, found without the seconds that importing torch takes."""

import ctypes
import importlib.util
import os
import re
from pathlib import Path

from crosswind.backend import Unusable

NO_DEVICE = 100  # the driver's CUDA_ERROR_NO_DEVICE
AMD_DRIVER = Path("/dev/kfd")


def why_unusable() -> Unusable | None:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return Unusable("CUDA_VISIBLE_DEVICES hides every GPU.")
    if _torch_is_built_for("hip"):
        return None if AMD_DRIVER.exists() else Unusable("This torch is built for ROCm, but no AMD driver was found.")
    present = Path("/dev/nvidiactl").exists()
    try:
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return Unusable("No NVIDIA driver was found. Install one; in a container, pass --gpus all.", present)
    if status := driver.cuInit(0):
        if status == NO_DEVICE:
            return Unusable("The NVIDIA driver sees no GPU. Check CUDA_VISIBLE_DEVICES and nvidia-smi.", present)
        return Unusable(f"The NVIDIA driver failed to start (error {status}). Check nvidia-smi.", present)
    if not _torch_is_built_for("cuda"):
        return Unusable("This build of torch has no CUDA. Install a CUDA build of torch in its place.", True)
    return None


def _torch_is_built_for(platform: str) -> bool:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return False
    versions = Path(spec.origin).with_name("version.py").read_text()
    return bool(re.search(rf"^{platform}\b.*=\s*['\"]", versions, re.MULTILINE))
