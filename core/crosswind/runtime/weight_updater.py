"""Writes new weights into a loaded model, in place, so that graphs stay valid."""

import re
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from crosswind.backend import Setup
from crosswind.models.blocks import decoder_modules, in_stage
from crosswind.models.decoder import Decoder, packed_module
from crosswind.models.draft_head import HeadModel
from crosswind.models.vision.families import TOWER_TENSORS, tower_tensor_name
from crosswind.runtime.media_encoder import MediaEncoder
from crosswind.runtime.model_runner import TorchModelRunner
from crosswind.weights.names import Destination, Shape, destinations, with_usual_prefix
from crosswind.weights.stored import ROPE_BUFFERS, finish_norm
from crosswind.weights.table import ModuleSpec


class WeightUpdater(ABC):
    """For one part of a model. Each part is given every tensor, and ignores those of the others."""

    def __init__(self) -> None:
        self.missing: dict[Hashable, str] = {}
        """What `drop` gave up and no update has yet replaced, each with the name of its tensor."""

    def check(self, name: str, shape: Shape) -> None:
        if (shapes := self._shapes(name)) and shape not in shapes:
            raise ValueError(
                f"The tensor {name} has the shape {list(shape)}, but the model's has {list(shapes[0])}. "
                "Send the whole tensor, even to several devices."
            )

    @abstractmethod
    def write(self, name: str, tensor: Tensor) -> None:
        """It must have passed `check`."""

    @abstractmethod
    def drop(self) -> list[Any]:
        """Count every matrix as missing, and return the objects that hold them. Norms and the like are kept."""

    @abstractmethod
    def _shapes(self, name: str) -> list[Shape]:
        """Empty for a tensor that the model has but does not use. An unknown name raises `ValueError`."""


class DecoderUpdater(WeightUpdater):
    def __init__(self, setup: Setup, decoder: Decoder) -> None:
        super().__init__()
        self._setup, self._decoder = setup, decoder
        # Until a shape shows otherwise, experts lie as transformers holds them: transposed only where interleaved.
        transposed = setup.storage.transposed_experts and bool(setup.storage.interleaved)
        self._storage = replace(setup.storage, transposed_experts=transposed)
        self._dtype: torch.dtype = getattr(torch, setup.dtype)
        whole, table = self._modules()
        if setup.whole.tied_head and "head" in decoder.outer:  # the checkpoint has a different one
            table += [replace(each, name="head", kind="head") for each in table if each.name == "embedding"]
        self._destinations = destinations(table, setup)
        embedding, head = (f"{setup.storage.modules[name][0]}.weight" for name in ("embedding", "head"))
        if setup.whole.tied_head:
            self._destinations.setdefault(head, self._destinations.get(embedding, []))
        if setup.world_size > 1:  # other stages' modules and other ranks' experts are theirs to check and to write
            for name in destinations(whole, replace(setup, rank=0, ranks=1)):
                self._destinations.setdefault(name, [])

    def write(self, name: str, tensor: Tensor) -> None:
        found = self._find(name)
        if found and (part := found[0].part).expert is not None and tensor.ndim == 3 and len(set(part.shape)) > 1:
            # A square matrix does not show which way round it is, and so follows the last one that did.
            self._storage = replace(self._storage, transposed_experts=tensor.shape[1:] != part.shape)
        for destination in found:
            self._write_rows(name, destination, destination.take(tensor, self._storage))
            self.missing.pop(destination.key, None)

    def drop(self) -> list[Any]:
        matrices = {}
        for name, found in self._destinations.items():
            for each in found:
                if each.module.kind not in ("norm", "parameter", "integers"):
                    self.missing.setdefault(each.key, name)
                    packed = packed_module(self._decoder, each.module)
                    matrices[each.key[:2]] = packed if each.module.is_plain else packed.weight
        return list(matrices.values())

    def _modules(self) -> tuple[list[ModuleSpec], list[ModuleSpec]]:
        """All of them, and those of this stage."""
        whole = decoder_modules(self._setup.whole)
        return whole, [module for module in whole if in_stage(module, self._setup)]

    def _shapes(self, name: str) -> list[Shape]:
        return [shape for destination in self._find(name)[:1] for shape in destination.shapes(self._setup.storage)]

    def _find(self, name: str) -> list[Destination]:
        storage = self._setup.storage
        for each in with_usual_prefix(name, storage):
            if each in self._destinations:
                return self._destinations[each]
        if name.endswith((*ROPE_BUFFERS, *storage.ignored)) or (storage.skipped and re.match(storage.skipped, name)):
            return []
        raise _unknown(name, self._destinations)

    def _write_rows(self, name: str, destination: Destination, values: Tensor) -> None:
        (module, _, start, is_bias), decoder = destination, self._decoder
        packed = packed_module(decoder, module)
        if is_bias and self._setup.rank and module.sharded == "inputs":
            return  # only the first rank has it
        if isinstance(packed, float):
            if values.item() != packed:
                raise ValueError(f"The tensor {name} is a constant in the kernels, and cannot change from {packed}.")
        elif module.is_plain:
            packed[start : start + len(values)].copy_(values)
        else:
            ops = decoder.ops if module.layer is None else decoder.ops_of(decoder.layer(module.layer))
            if module.kind == "norm" and not is_bias:
                values = finish_norm(values.to(ops.device, torch.float32), module, self._setup, is_stored=True)
            else:
                values = values.to(ops.device, self._dtype)
            ops.write_rows(packed, module.name, start, values, is_bias)


class MtpUpdater(DecoderUpdater):
    """For a draft head in the model's own checkpoint. `drop` keeps it, since most trainers do not load it."""

    def __init__(self, head: HeadModel) -> None:
        self._head = head
        super().__init__(head.setup, head.decoder)

    def drop(self) -> list[Any]:
        return []

    def _modules(self) -> tuple[list[ModuleSpec], list[ModuleSpec]]:
        return self._head.table, self._head.table

    def _find(self, name: str) -> list[Destination]:
        if re.match(self._setup.storage.skipped or "", name):  # first, or `norm.weight` would pass for the head's
            return []
        return [each._replace(module=replace(each.module, layer=0)) for each in super()._find(name)]


class TowerUpdater(WeightUpdater):
    """`drop` keeps the vision tower, since many trainers freeze and omit it."""

    def __init__(self, tower: torch.nn.Module, media: MediaEncoder) -> None:
        super().__init__()
        self._media = media
        self._tensors = {tower_tensor_name(name): each for name, each in tower.state_dict(keep_vars=True).items()}

    def write(self, name: str, tensor: Tensor) -> None:
        if (own := self._tensors.get(tower_tensor_name(name))) is not None:
            own.data.copy_(tensor)
            self._media.clear()

    def drop(self) -> list[Any]:
        return []

    def _shapes(self, name: str) -> list[Shape]:
        if (own := self._tensors.get(tower_tensor_name(name))) is not None:
            return [tuple(own.shape)]
        if re.match(TOWER_TENSORS, name) and not name.endswith(ROPE_BUFFERS):
            raise _unknown(name, (f"model.{each}" for each in self._tensors))
        return []


class TransformersUpdater(WeightUpdater):
    """For a model that runs through transformers' modules."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self._tensors = dict(model.named_buffers()) | model.state_dict(keep_vars=True)
        self._matrices = {name: each for name, each in model.named_parameters() if each.ndim > 1}

    def write(self, name: str, tensor: Tensor) -> None:
        self._tensors[name].data.copy_(tensor)
        self.missing.pop(id(self._tensors[name]), None)

    def drop(self) -> list[Any]:
        self.missing = {id(matrix): name for name, matrix in self._matrices.items()}
        return list(self._matrices.values())

    def _shapes(self, name: str) -> list[Shape]:
        if name not in self._tensors:
            raise _unknown(name, self._matrices)
        return [tuple(self._tensors[name].shape)]


def make_updaters(setup: Setup, runner: TorchModelRunner) -> list[WeightUpdater]:
    if setup.architecture == "transformers":
        return [TransformersUpdater(runner._transformers_model)]
    updaters: list[WeightUpdater] = [DecoderUpdater(setup, runner.decoder)]
    if runner.media and runner.media.tower:
        updaters.append(TowerUpdater(runner.media.tower.model, runner.media))
    if runner.draft_head and setup.draft_head and setup.draft_head.method == "mtp":
        updaters.append(MtpUpdater(runner.draft_head))
    return updaters


def _unknown(name: str, known: Iterable[str]) -> ValueError:
    return ValueError(
        f"The model has no tensor {name}. Use transformers' names, such as {next(iter(known))}, "
        "with no wrapper's prefix and with any LoRA merged in."
    )
