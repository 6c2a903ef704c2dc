"""Reads a PEFT LoRA adapter, and checks it against the model."""

import io
import re
from collections import defaultdict
from collections.abc import Mapping
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
from numpy.typing import NDArray

from crosswind.backend.adapter import Target
from crosswind.weights.adapters.config import MERGE, AdapterConfig

CONFIG_FILE = "adapter_config.json"
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
TENSOR_NAME = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?P<factor>[AB])(?:\.default)?\.weight")
FLOATS = {"F64": "<f8", "F32": "<f4", "F16": "<f2"}

Matrix = NDArray[np.floating[Any]]


class LoraWeights(NamedTuple):
    """The adapter adds `scale * b @ a` to the module's weight."""

    a: Matrix
    """[LoRA rank, inputs]"""
    b: Matrix
    """[outputs, LoRA rank]"""
    scale: float


class AdapterFiles:
    """Each file is read once and whole, so the digest covers exactly the bytes that are used.

    The message of a `ValueError` has no subject: the caller puts the adapter's name before it.
    """

    def __init__(self, folder: Path) -> None:
        try:
            self._config = (folder / CONFIG_FILE).read_bytes()
            if not (paths := [folder / name for name in WEIGHT_FILES if (folder / name).is_file()]):
                raise ValueError(f"has neither {' nor '.join(WEIGHT_FILES)}.")
            self._path, self._weights = paths[0], paths[0].read_bytes()
        except OSError as error:
            raise ValueError(f"cannot be read: {error.filename}: {error.strerror}.") from None
        self.digest = sha256(sha256(self._config).digest() + sha256(self._weights).digest()).digest()

    def factors(self, targets: Mapping[str, Target]) -> dict[str, LoraWeights]:
        """The weights of each adapted module, by the module's name in the base checkpoint."""
        config = AdapterConfig(self._config)
        pairs: dict[str, dict[str, Matrix]] = defaultdict(dict)
        for name, tensor in sorted(self._tensors().items()):
            match = TENSOR_NAME.fullmatch(name)
            if not match or match["module"] not in targets:
                raise _unknown_tensor(name, targets)
            module, target = match["module"], targets[match["module"]]
            lora_rank = config.lora_rank(module)
            shape = (lora_rank, target.inputs) if match["factor"] == "A" else (target.outputs, lora_rank)
            if tensor.shape != shape or not tensor.size:
                raise ValueError(
                    f"has the tensor {name} in the shape {list(tensor.shape)}, but its {CONFIG_FILE} and the model "
                    f"call for {list(shape)}. Check that it was trained on this model."
                )
            if not np.isfinite(tensor).all():
                raise ValueError(f"has values that are not finite in the tensor {name}. Its training has diverged.")
            pairs[module][match["factor"]] = tensor
        if not pairs:
            raise ValueError(f"has no tensors in {self._path.name}. Save it again.")
        for module, pair in pairs.items():
            if missing := {"A", "B"} - pair.keys():
                raise ValueError(f"lacks the tensor {module}.lora_{missing.pop()}.weight. Save it again.")
        return {targets[name].module: LoraWeights(ab["A"], ab["B"], config.scale(name)) for name, ab in pairs.items()}

    def _tensors(self) -> dict[str, Matrix]:
        try:
            if self._path.suffix == ".bin":
                return _unpickle(self._weights)
            return {name: _matrix(name, **stored) for name, stored in safetensors.deserialize(self._weights)}
        except Exception as error:  # unpickling damaged bytes can raise anything
            reason = str(error).partition("\n")[0].partition(". ")[0] or type(error).__name__
            raise ValueError(
                f"has an {self._path.name} that is damaged or incomplete, or holds more than tensors of floats "
                f"({reason}). Save it or download it again."
            ) from None


def _matrix(name: str, dtype: str, shape: list[int], data: bytearray) -> Matrix:
    if dtype == "BF16":  # numpy has no bfloat16, which is the upper half of a float32
        return (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32).reshape(shape)
    if dtype not in FLOATS:
        raise TypeError(f"{name} is {dtype}")
    return np.frombuffer(data, FLOATS[dtype]).reshape(shape)


def _unpickle(data: bytes) -> dict[str, Matrix]:
    import torch  # imported late: a server's front end needs it only for this

    tensors = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    if others := [name for name, tensor in tensors.items() if not tensor.is_floating_point()]:
        raise TypeError(f"{others[0]} is {tensors[others[0]].dtype}")
    return {str(name): tensor.detach().float().numpy() for name, tensor in tensors.items()}


def _unknown_tensor(name: str, targets: Mapping[str, Target]) -> ValueError:
    kinds = ", ".join(dict.fromkeys(module.rpartition(".")[2] for module in targets))
    return ValueError(
        f"has the tensor {name}, for which there is no place: this model takes LoRA on its layers' {kinds} only. "
        f"Check target_modules, and that it was trained on this model. Or else: {MERGE}"
    )
