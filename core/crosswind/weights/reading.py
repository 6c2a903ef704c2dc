"""A checkpoint's tensors by name."""

import functools
import math
import os
import pickle
import zipfile
from collections.abc import Callable, Collection, KeysView
from pathlib import Path

import msgspec
import torch
from torch import Tensor

from crosswind.weights.finding import weight_files

Reader = Callable[[], Tensor]

_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
}


class Checkpoint:
    def __init__(self, folder: Path, load_format: str) -> None:
        self.folder = folder
        files = Shards()
        self._readers: dict[str, Reader] = {}
        for shard in weight_files(folder, load_format):
            self._readers |= files.index(shard)
        self._taken: set[str] = set()

    def names(self) -> KeysView[str]:
        return self._readers.keys()

    def has(self, name: str, kind: str | None = None) -> bool:
        return name in self._readers and (kind is None or _is_of_kind(self.read(name), kind))

    def discard(self, name: str) -> None:
        self._readers.pop(name, None)

    def rename(self, old: str, new: str) -> None:
        self._readers[new] = self._readers.pop(old)

    def read(self, name: str) -> Tensor:
        """A view of the mapped file, unchecked."""
        return self._readers[name]()

    def take(self, name: str, kind: str, *shapes: tuple[int, ...]) -> Tensor:
        """Read a tensor that must have one of these shapes. `kind` is as in `StoredLinear.tensor`."""
        if name not in self._readers:
            raise self.mismatch("lacks", [name])
        tensor = self.read(name)
        if tensor.shape not in shapes or not _is_of_kind(tensor, kind):
            wanted = {"float": "16- or 32-bit floats", "integer": "integers"}.get(kind, kind)
            raise ValueError(
                f"The tensor {name} in {self.folder} is {tensor.dtype} of shape {list(tensor.shape)}, "
                f"but config.json calls for {wanted} of shape {' or '.join(str(list(shape)) for shape in shapes)}."
            )
        self._taken.add(name)
        return tensor

    def check_all_taken(self, ignored: tuple[str, ...] = ()) -> None:
        """`ignored` is how the names end of tensors that need no place."""
        if left := [name for name in self._readers if name not in self._taken and not name.endswith(ignored)]:
            raise self.mismatch("has no place in the model for", left)

    def mismatch(self, problem: str, names: Collection[str]) -> ValueError:
        more = f" and {len(names) - 1} more" if len(names) > 1 else ""
        return ValueError(
            f"The checkpoint in {self.folder} {problem} the tensor {min(names)}{more}. "
            "Check that config.json belongs with these weights."
        )


def _is_of_kind(tensor: Tensor, kind: str) -> bool:
    if kind == "float":
        return tensor.is_floating_point() and tensor.element_size() > 1
    return not tensor.is_floating_point() if kind == "integer" else str(tensor.dtype) == f"torch.{kind}"


class _Entry(msgspec.Struct):
    dtype: str
    shape: list[int]
    data_offsets: tuple[int, int]


class Shards:
    def __init__(self) -> None:
        # A pickled shard is mapped as a whole, and its pages stay while it does. So only the latest is kept.
        self._unpickle = functools.lru_cache(maxsize=1)(_unpickle)

    def index(self, shard: Path) -> dict[str, Reader]:
        """For each tensor in the file, the function that reads it."""
        if _is_lfs_pointer(shard):
            raise ValueError(f"{shard} only points to the weights. Fetch them with `git lfs pull` in that folder.")
        try:
            if shard.suffix == ".safetensors":
                return _index_safetensors(shard)
            return {name: functools.partial(self._read_pickled, shard, name) for name in self._unpickle(shard)}
        except PermissionError as error:
            raise ValueError(f"{shard} cannot be read: {error.strerror}.") from None
        except pickle.UnpicklingError:
            raise ValueError(
                f"{shard} is damaged, or holds code as well as tensors, which Crosswind never runs. "
                "Download it again, or use the model's safetensors."
            ) from None
        except Exception as error:  # unpickling damaged bytes can raise anything
            reason = str(error).partition("\n")[0] or type(error).__name__
            raise ValueError(f"{shard} is damaged or incomplete ({reason}). Download it again.") from None

    def _read_pickled(self, shard: Path, name: str) -> Tensor:
        return self._unpickle(shard)[name]


def _is_lfs_pointer(shard: Path) -> bool:
    return shard.stat().st_size < 1024 and os.access(shard, os.R_OK) and b"git-lfs" in shard.read_bytes()


def _unpickle(shard: Path) -> dict[str, Tensor]:
    tensors = torch.load(shard, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(shard))
    if not isinstance(tensors, dict) or not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
        raise TypeError("it is not a table of tensors")
    return {name: tensor.detach() for name, tensor in tensors.items()}


def _index_safetensors(shard: Path) -> dict[str, Reader]:
    """The safetensors library parses the header again for each mapping, and experts can make it megabytes long."""
    size = shard.stat().st_size
    with shard.open("rb") as file:
        data_start = 8 + int.from_bytes(file.read(8), "little")
        if data_start > size:
            raise EOFError("it ends within its header")
        header = msgspec.json.decode(file.read(data_start - 8), type=dict[str, object])
    header.pop("__metadata__", None)
    entries = {name: msgspec.convert(entry, _Entry) for name, entry in header.items()}
    readers: dict[str, Reader] = {}
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        start, end = (data_start + offset for offset in entry.data_offsets)
        if end > size:
            raise EOFError(f"the tensor {name} is cut short")
        readers[name] = functools.partial(_map, shard, name, entry, start, end)
    return readers


def _map(shard: Path, name: str, entry: _Entry, start: int, end: int) -> Tensor:
    """Each tensor has a mapping of its own, so that its pages go when it does."""
    dtype = _DTYPES.get(entry.dtype)
    if dtype is None or end - start != math.prod(entry.shape) * dtype.itemsize:
        raise ValueError(
            f"The tensor {name} in {shard} cannot be read: it has {end - start} bytes for {entry.dtype} {entry.shape}."
        )
    data = torch.from_file(str(shard), shared=False, size=end, dtype=torch.uint8)[start:]
    return (data.clone() if start % dtype.itemsize else data).view(dtype).view(entry.shape)
