"""Makes each of the decoder's modules: reads the slice of each part, repacks it if quantised, and concatenates."""

from dataclasses import dataclass, replace
from itertools import islice

import torch
from torch import Tensor

from crosswind.backend import Setup, Storage
from crosswind.log import logger
from crosswind.weights.packed import Packed, Weight, stack, take_rows
from crosswind.weights.reading import Checkpoint
from crosswind.weights.slicing import PROJECTIONS, Part, Wanted, parts_of, wanted_modules

ROPE_BUFFERS = (".inv_freq", ".cos_cached", ".sin_cached")
"""Older checkpoints store these, though they follow from `config.json`."""
MOST_MISSING = 10_000
"""The search for missing tensors ends here: a wrong `config.json` may call for millions."""


@dataclass
class _StoredLinear:
    """What a weight format is shown: `crosswind.backend.StoredLinear`."""

    checkpoint: Checkpoint
    name: str
    outputs: int
    inputs: int
    rows: slice
    columns: slice
    device: torch.device

    def has(self, suffix: str, kind: str | None = None) -> bool:
        return self.checkpoint.has(f"{self.name}.{suffix}", kind)

    def tensor(self, suffix: str, kind: str, *shapes: tuple[int, ...]) -> Tensor:
        return self.checkpoint.take(f"{self.name}.{suffix}", kind, *shapes)


class StoredWeights:
    """A checkpoint, seen as the decoder's modules. `dummy.DummyWeights` has the same three methods."""

    def __init__(self, setup: Setup, device: torch.device, dtype: torch.dtype) -> None:
        self._checkpoint = Checkpoint(setup.folder, setup.config.load_format)
        self._setup = replace(setup, storage=_as_stored(setup.storage, self._modules()))
        self._format, self._device, self._dtype = setup.weight_format, device, dtype
        if setup.spec.tied_head:
            self._tie_head()
        self._check_modules()

    def weight(self, wanted: Wanted) -> Weight:
        pieces: list[Weight] = []
        for part in parts_of(self._setup, wanted.name, wanted.layer):
            pieces.append(take_rows(self._read(wanted, part), part.row_order()))
            if part.padding:
                pieces.append(torch.zeros(part.padding, part.width))
        tensors = [piece for piece in pieces if isinstance(piece, Tensor)]
        if len(tensors) == len(pieces):
            return self._upload(tensors)
        return stack([piece if isinstance(piece, Packed) else self._upload([piece]) for piece in pieces])

    def bias(self, wanted: Wanted) -> Tensor:
        parts = parts_of(self._setup, wanted.name, wanted.layer)
        take = self._checkpoint.take
        return self._upload([part.take_rows(take(f"{part.module}.bias", "float", part.shape[:1])) for part in parts])

    def finish(self) -> None:
        ignored = (*ROPE_BUFFERS, *self._setup.storage.ignored)
        self._checkpoint.check_all_taken(ignored + (self._format.ignored if self._format else ()))

    def _read(self, wanted: Wanted, part: Part) -> Weight:
        """Packed and on the device, or else dense and wherever it happens to be."""
        packed = self._read_packed(wanted, part)
        if packed is not None:
            return packed if wanted.name in (*PROJECTIONS, "head") else packed.dequantise(self._dtype)
        tensor = self._read_dense(wanted, part)[part.rows]
        if self._format and self._format.quantises and not self._format.settings and wanted.name in PROJECTIONS:
            return self._format.quantise(tensor.to(self._device), part.columns).to(self._device)
        return tensor[:, part.columns] if tensor.ndim == 2 else tensor

    def _read_packed(self, wanted: Wanted, part: Part) -> Packed | None:
        if not (self._format and self._format.settings) or len(part.shape) == 1 or part.expert is not None:
            return None
        outputs, inputs = part.shape
        stored = _StoredLinear(self._checkpoint, part.module, outputs, inputs, part.rows, part.columns, self._device)
        packed: Packed | None = self._format.read(stored)
        if packed is None:
            return None
        if packed.shape != (shape := (part.height - part.padding, part.width)):
            raise ValueError(f"The {self._format.name} format read {part.module} as {packed.shape}, not {shape}.")
        bias = f"{part.module}.bias"
        if not wanted.has_bias and stored.has("bias") and not self._checkpoint.read(bias).any():
            self._checkpoint.discard(bias)  # early quantisers gave every layer one
        return packed.to(self._device)

    def _read_dense(self, wanted: Wanted, part: Part) -> Tensor:
        take, experts = self._checkpoint.take, self._setup.whole.experts
        if experts and part.expert is not None:
            return take(part.module, "float", (experts.count, *part.shape))[part.expert]
        if self._setup.storage.transposed and wanted.name in PROJECTIONS:
            return take(f"{part.module}.weight", "float", part.shape[::-1]).T
        return take(f"{part.module}.weight", "float", part.shape)

    def _upload(self, pieces: list[Tensor]) -> Tensor:
        """Stack, convert and move in one copy."""
        heights = [len(piece) for piece in pieces]
        stacked = torch.empty((sum(heights), *pieces[0].shape[1:]), dtype=self._dtype, device=self._device)
        for target, piece in zip(stacked.split(heights), pieces, strict=True):
            target.copy_(piece)
        return stacked

    def _modules(self) -> set[str]:
        """Every name under which something is stored."""
        return {module for name in self._checkpoint.names() for module in (name, name.rpartition(".")[0])}

    def _check_modules(self) -> None:
        """Most faults show in the names alone, before minutes go into reading."""
        setup, stored = self._setup, self._modules()
        parts = (part for name, layer, _ in wanted_modules(setup.spec) for part in parts_of(setup, name, layer))
        absent = (part.module + ".weight" * (part.expert is None) for part in parts if part.module not in stored)
        if missing := set(islice(absent, MOST_MISSING)):
            raise self._checkpoint.mismatch("lacks", missing)
        if self._format and self._format.settings:
            return
        for name in self._checkpoint.names():
            if name.endswith((".qweight", ".weight_packed", ".weight_scale", ".weight_scale_inv")):
                raise ValueError(
                    f"The tensor {name} in {setup.folder} is quantised, but config.json does not say how. "
                    "Restore its quantization_config, or give one in hf_overrides."
                )

    def _tie_head(self) -> None:
        """A tied weight may be stored under either of its names, or under both. Leave it under the embedding's."""
        checkpoint, modules = self._checkpoint, self._setup.storage.modules
        embedding, head = (f"{modules[name][0]}.weight" for name in ("embedding", "head"))
        if not checkpoint.has(head):
            return
        if not checkpoint.has(embedding):
            checkpoint.rename(head, embedding)
            return
        # Training moves every row of a head, so the first few tell, and the rest need not be read.
        same = torch.equal(*(checkpoint.read(name).flatten()[: 1 << 18].float() for name in (embedding, head)))
        if not same and self._setup.pooling is None:
            logger.warning(
                f"{head} differs from {embedding}, and is ignored because config.json ties the two. "
                "To use it, set tie_word_embeddings to false there."
            )
        checkpoint.discard(head)


def _as_stored(storage: Storage, stored: set[str]) -> Storage:
    """The family's names as this checkpoint spells them."""
    absent = "" if any(name.startswith(storage.optional_prefix) for name in stored) else storage.optional_prefix

    def spell(module: str) -> tuple[str, ...]:
        usual, other = (
            tuple(name.removeprefix(absent) for name in names)
            for names in (storage.modules[module], storage.alternatives.get(module, ()))
        )
        return other if other and other[0].format(0, 0) in stored else usual

    return replace(storage, modules={module: spell(module) for module in storage.modules})
