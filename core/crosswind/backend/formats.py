"""The contract of a quantised weight format. It names no tensor library, so that plugins stay cheap to import."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Protocol

from crosswind.backend.features import Feature


class StoredLinear(Protocol):
    """One linear layer of a checkpoint, and the part of it that is wanted."""

    name: str
    """As in the checkpoint, such as `model.layers.0.self_attn.q_proj`.

    It may be that of a tensor of all the experts. This is then one of them, and `weight_x` is read from `<name>_x`.
    """
    outputs: int
    inputs: int
    rows: slice
    """The outputs that are wanted. Like `columns`, it has a start and a stop, and no step."""
    columns: slice
    """The inputs that are wanted."""
    device: Any
    """The `torch.device` where unpacking is fastest. The loader moves the result to the backend's device."""

    def has(self, suffix: str, kind: str | None = None) -> bool:
        """Whether the checkpoint holds the tensor `<name>.<suffix>`, and of this kind if one is given."""

    def tensor(self, suffix: str, kind: str, *shapes: tuple[int, ...]) -> Any:
        """That tensor, mapped from its file, so that only what is used is read. Do not change it in place.

        Raises `ValueError` unless it is there, has one of these shapes, and is of this kind: "float" for 16 bits or
        more, "integer" for any width, or the name of a dtype.
        """


class WeightFormat(ABC):
    """A way to store quantised weights. A plugin offers the class, and an instance holds one checkpoint's settings.

    The methods return a `crosswind.runtime.Packed`. Import it, and torch, inside them.
    """

    name: ClassVar[str]
    """What users pass as `quantization`, and what `quant_method` is in `config.json`."""
    aliases: ClassVar[tuple[str, ...]] = ()
    quantises: ClassVar[bool] = False
    """Whether `quantise` can make it from a dense checkpoint while that loads."""
    ignored: ClassVar[tuple[str, ...]] = ()
    """The name endings of tensors that `read` does not use. Any other unread tensor is an error."""
    since: ClassVar[int] = 1
    """The contract version that added a built-in format. It takes no name or alias from a format with a lower one."""
    features: frozenset[Feature] = frozenset()
    """What a backend must claim for this checkpoint's layouts, besides `QUANTISATION`. `__init__` may set it."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        """Raise `ValueError` for settings that `read` would get wrong. They are empty if the weights are dense."""
        self.settings = settings

    @abstractmethod
    def read(self, stored: StoredLinear) -> Any:
        """The wanted rows and columns of the layer, or None if the checkpoint has it dense."""

    def quantise(self, weight: Any, columns: slice) -> Any:
        """Pack these columns of a dense matrix. All columns are given, so the scales need not depend on sharding."""
        raise NotImplementedError

    def random(self, outputs: int, inputs: int, generator: Any) -> Any:
        """For `load_format="dummy"`: weights around 0 with a deviation near 0.02, on the generator's device."""
        raise ValueError(f"load_format='dummy' cannot make {self.name} weights.")
