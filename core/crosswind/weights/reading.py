"""A checkpoint's tensors by name, from safetensors or pickles. Both are memory-mapped and read on demand."""

import functools
import math
import mmap
import pickle
import weakref
import zipfile
from collections.abc import Callable, Collection, KeysView
from pathlib import Path
from typing import Annotated

import msgspec
import torch
from torch import Tensor

from crosswind.errors import one_line
from crosswind.weights.finding import weight_files
from crosswind.weights.finding.files import damaged, unreadable

MAX_HEADER_BYTES = 100_000_000  # the limit of the safetensors format
WINDOW_BYTES = 256 << 20

_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
}


class Checkpoint:
    """`take` checks a tensor's dtype and shape. `check_all_taken` then finds any tensor that the model did not use."""

    def __init__(self, folder: Path, load_format: str) -> None:
        self.folder = folder
        self.shards = weight_files(folder, load_format)
        # A pickled shard is mapped whole, and its pages stay resident until it is freed, so only one is kept.
        unpickle = functools.lru_cache(maxsize=1)(_unpickle)
        self._readers = {name: reader for shard in self.shards for name, reader in _index(shard, unpickle).items()}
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
        """A tensor whose name ends with one of `ignored` may be left unused."""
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


def _index(shard: Path, unpickle: Callable[[Path], dict[str, Tensor]]) -> dict[str, Callable[[], Tensor]]:
    """For each tensor in the file, the function that reads it."""
    try:
        if shard.suffix == ".safetensors":
            return _index_safetensors(shard)
        return {name: functools.partial(lambda name: unpickle(shard)[name], name) for name in unpickle(shard)}
    except PermissionError as error:
        raise unreadable(shard, error) from None
    except pickle.UnpicklingError:
        raise damaged(shard, "is damaged, or holds code as well as tensors, which Crosswind never runs") from None
    except Exception as error:  # unpickling damaged bytes can raise anything
        if "unable to mmap" in str(error):
            raise ValueError(f"{shard} is a pickle too large for the free memory. Convert it to safetensors.") from None
        raise damaged(shard, f"is damaged or incomplete ({one_line(error):.300})") from None


def _unpickle(shard: Path) -> dict[str, Tensor]:
    tensors = torch.load(shard, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(shard))
    if not isinstance(tensors, dict) or not all(type(name) is str and _is_dense(tensors[name]) for name in tensors):
        raise TypeError("it is not a table of dense tensors")
    return {name: tensor.detach() for name, tensor in tensors.items()}


def _is_dense(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and tensor.layout == torch.strided and not tensor.is_meta


class _TensorHeader(msgspec.Struct):
    dtype: str
    shape: Annotated[list[Annotated[int, msgspec.Meta(ge=0, lt=2**40)]], msgspec.Meta(max_length=16)]
    data_offsets: tuple[int, int]


class _Window:
    """A range of a file that is mapped while any tensor in it is alive, so that its pages are released afterwards.

    A whole file may be too large to map. A mapping for each tensor would not do either: each holds a file descriptor,
    and a layer can have a thousand tensors of experts.
    """

    def __init__(self, path: Path, start: int) -> None:
        self.path = path
        self.start = self.end = start - start % mmap.ALLOCATIONGRANULARITY
        self._mapping: Callable[[], mmap.mmap | None] = lambda: None

    def read(self, start: int, end: int) -> Tensor:
        if (mapping := self._mapping()) is None:
            try:
                with self.path.open("rb") as file:
                    mapping = mmap.mmap(
                        file.fileno(), self.end - self.start, access=mmap.ACCESS_COPY, offset=self.start
                    )
            except OSError as error:
                raise unreadable(self.path, error) from None
            self._mapping = weakref.ref(mapping)
        return torch.frombuffer(mapping, dtype=torch.uint8, offset=start - self.start, count=end - start)


def _index_safetensors(shard: Path) -> dict[str, Callable[[], Tensor]]:
    """Parses the header once. The safetensors library does so for each mapping, and it can be megabytes long."""
    size = shard.stat().st_size
    with shard.open("rb") as file:
        data_start = 8 + int.from_bytes(file.read(8), "little")
        if data_start > min(size, MAX_HEADER_BYTES):
            raise EOFError("it has no whole header")
        header = msgspec.json.decode(file.read(data_start - 8), type=dict[str, object])
    header.pop("__metadata__", None)
    entries = {name: msgspec.convert(entry, _TensorHeader) for name, entry in header.items()}
    readers: dict[str, Callable[[], Tensor]] = {}
    reached, window = data_start, _Window(shard, data_start)
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        start, end = (data_start + offset for offset in entry.data_offsets)
        if not reached == start <= end:
            raise ValueError(f"the tensor {name} does not start where the one before it ends")
        if end > size:
            raise EOFError(f"the tensor {name} is cut short")
        if end - window.start > WINDOW_BYTES:
            window = _Window(shard, start)
        readers[name] = functools.partial(_read_tensor, window, name, entry, start, end)
        reached = window.end = end
    if reached < size:  # a download that resumed at a wrong offset has extra bytes among its tensors
        raise ValueError(f"it is {size - reached} bytes longer than its tensors")
    return readers


def _read_tensor(window: _Window, name: str, entry: _TensorHeader, start: int, end: int) -> Tensor:
    dtype = _DTYPES.get(entry.dtype)
    if dtype is None or not 0 < end - start == math.prod(entry.shape) * dtype.itemsize:
        raise ValueError(
            f"The tensor {name} in {window.path} cannot be read: "
            f"it has {end - start} bytes for {entry.dtype} {entry.shape}."
        )
    data = window.read(start, end)
    return (data.clone() if start % dtype.itemsize else data).view(dtype).view(entry.shape)
