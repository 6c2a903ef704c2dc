"""A checkpoint's tensors by name. Each is checked as it is taken, and in the end none may be left over."""

from collections.abc import Collection, KeysView
from pathlib import Path

from torch import Tensor

from crosswind.weights.hub import weight_files
from crosswind.weights.shards import Reader, Shards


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
