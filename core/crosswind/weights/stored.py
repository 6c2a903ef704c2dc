"""Makes each module from a checkpoint: reads the slice of each part, repacks it if quantised, and concatenates."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice

import torch
from torch import Tensor

from crosswind.backend import Setup, Storage
from crosswind.weights.packed import Packed, Weight, stack, take_rows
from crosswind.weights.reading import Checkpoint
from crosswind.weights.slicing import Part, parts_of
from crosswind.weights.table import ModuleSpec

ROPE_BUFFERS = (".inv_freq", ".cos_cached", ".sin_cached")
"""Older checkpoints store these, though they follow from `config.json`."""
OLD_NORM_NAMES = re.compile(r"(?<=LayerNorm\.)(gamma|beta)$")
MAX_MISSING = 10_000
"""The search for missing tensors ends here: a wrong `config.json` may call for millions."""


@dataclass
class _CheckpointLinear:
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


@dataclass
class _StoredExpert(_CheckpointLinear):
    """One expert, in tensors that hold all of a layer's. `weight_scale_inv` is stored as `<name>_scale_inv`."""

    expert: int
    experts: int
    transposed: bool

    def has(self, suffix: str, kind: str | None = None) -> bool:
        return self.checkpoint.has(self.name + suffix.removeprefix("weight"), kind)

    def tensor(self, suffix: str, kind: str, *shapes: tuple[int, ...]) -> Tensor:
        stacked = [(self.experts, *(shape[::-1] if self.transposed else shape)) for shape in shapes]
        tensor = self.checkpoint.take(self.name + suffix.removeprefix("weight"), kind, *stacked)[self.expert]
        return tensor.permute(*reversed(range(tensor.ndim))) if self.transposed and tensor.ndim else tensor


class StoredWeights:
    """A checkpoint, seen as a table's modules. `dummy.DummyWeights` has the same members."""

    def __init__(self, table: Sequence[ModuleSpec], setup: Setup, device: torch.device) -> None:
        self._checkpoint = checkpoint = Checkpoint(setup.folder, setup.config.load_format)
        self._setup, self._format = setup, setup.weight_format
        self._device, self._dtype = device, getattr(torch, setup.dtype)
        # Packing shifts bytes. A GPU does that faster than the host, but other accelerators may be far slower.
        self._packing_device = device if device.type == "cuda" else torch.device("cpu")
        for name in list(checkpoint.names()):
            if setup.storage.skipped and re.match(setup.storage.skipped, name):
                checkpoint.discard(name)
            elif old := OLD_NORM_NAMES.search(name):
                checkpoint.rename(name, name[: old.start()] + ("weight" if old[0] == "gamma" else "bias"))
        self._storage = _as_stored(setup.storage, self._stored_names())
        self._ignored = (*ROPE_BUFFERS, *self._storage.ignored, *(self._format.ignored if self._format else ()))
        self.table = list(table)
        """The modules to load. It has a head even if `config.json` ties it, if the checkpoint has a different one."""
        if setup.whole.tied_head and any(each.name == "embedding" for each in table) and not self._tie_head():
            self.table += (replace(each, name="head", kind="head") for each in table if each.name == "embedding")
        self._check_names(self.table)
        if self._storage.transposed_experts and any(map(self._has_untransposed_experts, table)):
            self._storage = replace(self._storage, transposed_experts=False)

    def load(self, module: ModuleSpec) -> tuple[Weight, Tensor | None]:
        bias = self.bias(module) if module.bias else None
        return self.weight(module), bias

    def weight(self, module: ModuleSpec) -> Weight:
        if module.kind == "integers":
            (part,) = self._parts(module)
            return self._upload([self._checkpoint.take(part.module, "integer", part.shape)], torch.int64)
        pieces: list[Weight] = []
        for part in self._parts(module):
            pieces.append(take_rows(self._read(module, part), part.row_order()))
            if part.padding:
                pieces.append(torch.zeros(part.padding, part.width))
        tensors = [piece for piece in pieces if isinstance(piece, Tensor)]
        if len(tensors) < len(pieces):
            return stack([piece if isinstance(piece, Packed) else self._upload([piece]) for piece in pieces])
        if module.kind != "norm":
            return self._upload(tensors, torch.float32 if module.kind == "parameter" else None)
        is_stored = bool(self._parts(module)[0].module)
        return finish_norm(self._upload(tensors, torch.float32), module, self._setup, is_stored)

    def bias(self, module: ModuleSpec) -> Tensor:
        return self._upload([self._bias_of(module, part) for part in self._parts(module)])

    def finish(self, elsewhere: Sequence[ModuleSpec] = ()) -> None:
        """Fails if a tensor is left over. Other stages read and check the modules in `elsewhere`."""
        if self._setup.world_size > 1:
            self._discard_others(elsewhere)
        self._checkpoint.check_all_taken(self._ignored)

    def _discard_others(self, elsewhere: Sequence[ModuleSpec]) -> None:
        """The tensors of other stages' modules, and of other ranks' experts."""
        others = {part.module for each in (*self.table, *elsewhere) for part in parts_of(each, self._storage, 0, 1)}
        others -= {part.module for each in self.table for part in self._parts(each)}
        for name in list(self._checkpoint.names()):
            if any(name[: end.start()] in others for end in re.finditer(r"[._]|$", name)):
                self._checkpoint.discard(name)

    def _parts(self, module: ModuleSpec) -> list[Part]:
        return parts_of(module, self._storage, self._setup.rank, self._setup.ranks)

    def _bias_of(self, module: ModuleSpec, part: Part) -> Tensor:
        take = self._checkpoint.take
        if part.expert is None:
            return part.select(take(f"{part.module}.bias", "float", part.shape[:1]))
        return part.select(take(f"{part.module}_bias", "float", (module.experts, part.shape[0]))[part.expert])

    def _linear(self, part: Part) -> _CheckpointLinear:
        (outputs, inputs), device = part.shape, self._packing_device
        return _CheckpointLinear(self._checkpoint, part.module, outputs, inputs, part.rows, part.columns, device)

    def _read(self, module: ModuleSpec, part: Part) -> Weight:
        """Packed and on the device, or else dense and on any device."""
        packed = self._read_packed(module, part)
        if packed is not None:
            return packed if module.kind in ("projection", "head") else packed.dequantise(self._dtype)
        tensor = self._read_dense(module, part)[part.rows]
        if self._format and self._format.quantises and not self._format.settings and module.quantisable:
            return self._format.quantise(tensor.to(self._packing_device), part.columns).to(self._device)
        return tensor[:, part.columns] if module.inputs else tensor

    def _read_packed(self, module: ModuleSpec, part: Part) -> Packed | None:
        is_matrix = module.inputs and not module.is_plain
        if not (self._format and self._format.settings and is_matrix):
            return None
        stored = self._linear(part)
        if part.expert is not None:
            if self._checkpoint.has(part.module, "float"):
                return None
            # FP8 keeps the dense tensor's name and axes. MXFP4's blocks always run along the inputs.
            transposed = self._storage.transposed_experts and self._checkpoint.has(part.module)
            stored = _StoredExpert(**vars(stored), expert=part.expert, experts=module.experts, transposed=transposed)
        packed: Packed | None = self._format.read(stored)
        if packed is None:
            return None
        if packed.shape != (shape := (part.rows.stop - part.rows.start, part.width)):
            raise ValueError(f"The {self._format.name} format read {part.module} as {packed.shape}, not {shape}.")
        bias = f"{part.module}.bias"
        if not module.bias and self._checkpoint.has(bias) and not self._checkpoint.read(bias).any():
            self._checkpoint.discard(bias)  # early quantisers gave every layer a bias of zeros
        return packed.to(self._device)

    def _read_dense(self, module: ModuleSpec, part: Part) -> Tensor:
        take = self._checkpoint.take
        if not part.module:
            return torch.ones(part.shape)
        if part.expert is not None and self._storage.transposed_experts:
            return take(part.module, "float", (module.experts, *part.shape[::-1]))[part.expert].T
        if part.expert is not None:
            return take(part.module, "float", (module.experts, *part.shape))[part.expert]
        if self._storage.transposed and module.kind == "projection":
            return take(f"{part.module}.weight", "float", part.shape[::-1]).T
        name = part.module if self._checkpoint.has(part.module) else f"{part.module}.weight"
        convolution = [(part.shape[0], 1, *part.shape[1:])] if module.kind == "parameter" else []
        return take(name, "float", part.shape, *convolution).view(part.shape)

    def _upload(self, pieces: list[Tensor], dtype: torch.dtype | None = None) -> Tensor:
        """Stack, convert and move in one copy."""
        heights = [len(piece) for piece in pieces]
        stacked = torch.empty((sum(heights), *pieces[0].shape[1:]), dtype=dtype or self._dtype, device=self._device)
        for target, piece in zip(stacked.split(heights), pieces, strict=True):
            target.copy_(piece)
        return stacked

    def _stored_names(self) -> set[str]:
        """The names of the checkpoint's tensors, and of the modules that hold them."""
        names = [name.removesuffix("_blocks") for name in self._checkpoint.names()]  # MXFP4's experts
        return {"", *names, *(name.rpartition(".")[0] for name in names)}

    def _check_names(self, table: Sequence[ModuleSpec]) -> None:
        """Most faults show in the names alone, so they are reported before minutes are spent on reading."""
        stored, parts = self._stored_names(), (part for module in table for part in self._parts(module))
        absent = (part.module + ".weight" * (part.expert is None) for part in parts if part.module not in stored)
        if missing := set(islice(absent, MAX_MISSING)):
            raise self._checkpoint.mismatch("lacks", missing)
        if self._format and self._format.settings:
            return
        for name in self._checkpoint.names():
            if name.endswith((".qweight", ".weight_packed", ".weight_scale", "_scale_inv", "_proj_blocks")):
                raise ValueError(
                    f"The tensor {name} in {self._setup.folder} is quantized, but config.json does not say how. "
                    "Restore its quantization_config, or give one in hf_overrides."
                )

    def _has_untransposed_experts(self, module: ModuleSpec) -> bool:
        """transformers may save them either way. The shape tells, since gate_up and down cannot both be square."""
        part = self._parts(module)[0]
        if part.expert is None or not self._checkpoint.has(part.module):
            return False
        return self._checkpoint.read(part.module).shape[1:] == part.shape != part.shape[::-1]

    def _tie_head(self) -> bool:
        """Leaves a tied weight under the embedding's name alone. False if the stored head is a different matrix."""
        checkpoint = self._checkpoint
        embedding, head = (self._storage.modules[name][0] for name in ("embedding", "head"))
        head_tensors = [name for name in checkpoint.names() if name.startswith(f"{head}.")]
        if embedding not in self._stored_names():
            for name in head_tensors:
                checkpoint.rename(name, embedding + name.removeprefix(head))
        elif self._setup.pooling or _are_equal(checkpoint, f"{embedding}.weight", f"{head}.weight"):
            checkpoint.discard(f"{head}.weight")
        elif not all(name.endswith(self._ignored) for name in head_tensors):
            return False
        return True


def finish_norm(weight: Tensor, module: ModuleSpec, setup: Setup, is_stored: bool) -> Tensor:
    """From a norm's float32 weight as checkpoints have it, to what the ops multiply by."""
    offset = setup.whole.norm_offset
    if is_stored and module.name not in setup.storage.plain_norms:
        weight = weight + offset
    return (weight * module.factor).to(torch.float32 if offset else getattr(torch, setup.dtype))


def _are_equal(checkpoint: Checkpoint, *names: str) -> bool:
    if not all(checkpoint.has(name, "float") for name in names):
        return False
    first, second = map(checkpoint.read, names)
    # Every row counts, since added tokens are the last ones. Comparing in chunks bounds the memory for conversion.
    chunks = zip(first.flatten().split(1 << 20), second.flatten().split(1 << 20), strict=False)
    return first.shape == second.shape and all(torch.equal(ours.float(), theirs.float()) for ours, theirs in chunks)


def _as_stored(storage: Storage, stored: set[str]) -> Storage:
    """The family's names as this checkpoint spells them."""

    def spell(names: tuple[str, ...], prefix: str) -> tuple[str, ...]:
        own = storage.optional_prefix
        return tuple(prefix + name.removeprefix(own) if name.startswith(own) else name for name in names)

    templates = {re.sub(r"(?<=\.)\d+(?=\.|$)", "{}", name) for name in stored}  # some modules are not in layer 0

    def is_stored(names: tuple[str, ...]) -> bool:
        return bool(names) and (names[0] in templates or names[0].format(0, 0) in stored)

    prefix = max(
        (storage.optional_prefix, *storage.other_prefixes, ""),
        key=lambda prefix: sum(is_stored(spell(names, prefix)) for names in storage.modules.values()),
    )
    modules = {module: spell(names, prefix) for module, names in storage.modules.items()}
    alternatives = {module: spell(names, prefix) for module, names in storage.alternatives.items()}
    return replace(
        storage, modules=modules | {module: names for module, names in alternatives.items() if is_stored(names)}
    )
