"""Turns an adapter's weights for the embedding and the LM head into this rank's share of them."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from crosswind.backend import Setup
from crosswind.models.blocks import outer_modules
from crosswind.models.vocabulary_adapters import TableAdapter
from crosswind.weights.adapters.files import AdapterWeights, Matrix
from crosswind.weights.packed import dense
from crosswind.weights.slicing import parts_of
from crosswind.weights.stored import StoredWeights
from crosswind.weights.table import ModuleSpec


def table_adapters(weights: AdapterWeights, setup: Setup, tied: bool) -> dict[str, TableAdapter]:
    """On the host, by the module's name. A table that the adapter leaves as it is has no entry, on any rank."""
    modules = {module.name: module for module in outer_modules(setup.whole)}
    names = {table: setup.storage.modules[table][0] for table in ("embedding", "head")}
    adapters = {}
    for table, other in (("embedding", "head"), ("head", "embedding"))[: 1 if setup.pooling else 2]:
        name = names[table]
        # In a tied model, PEFT loads a stored base weight into the one tensor that both modules use.
        candidates = (
            weights.trained.get(name),
            weights.base.get(name),
            weights.base.get(names[other]) if tied else None,
        )
        weight = next((_to_tensor(each, setup.dtype) for each in candidates if each is not None), None)
        if weight is not None and _equals_checkpoint(weight, modules["embedding" if tied else table], setup):
            weight = None
        adapter = TableAdapter(None if weight is None else _own_rows(weight, modules[table], setup))
        if lora := weights.lora.get(name):
            a, b = _to_tensor(lora.a, "float32"), _to_tensor(lora.b, "float32") * lora.scale
            left, right = (a.T, b.T) if table == "embedding" else (b, a)
            adapter = adapter._replace(left=_own_rows(left, modules[table], setup), right=right.contiguous())
        if weight is not None or lora:
            adapters[table] = adapter
    return adapters


def _to_tensor(array: Matrix, dtype: str) -> Tensor:
    stored = torch.from_numpy(array)
    tensor = (stored.view(torch.bfloat16) if array.dtype == np.uint16 else stored).to(getattr(torch, dtype))
    if not all(extreme.isfinite() for extreme in tensor.aminmax()):
        raise ValueError(f"has weights too large for {dtype}. Try bfloat16 or float32.")
    return tensor


def _own_rows(tensor: Tensor, module: ModuleSpec, setup: Setup) -> Tensor:
    (part,) = parts_of(module, None, setup.rank, setup.ranks)
    return functional.pad(tensor[part.rows], (0, 0, 0, part.padding)).contiguous()


def _equals_checkpoint(weight: Tensor, module: ModuleSpec, setup: Setup) -> bool:
    """PEFT saves the base model's table beside its LoRA. That copy is usually unchanged, and then needs no memory.

    Each rank compares the whole table, so that all ranks agree on which steps can replay a graph.
    """
    if setup.config.load_format == "dummy":
        return False
    try:
        stored = StoredWeights([module], replace(setup, rank=0, ranks=1), torch.device("cpu")).weight(module)
    except ValueError:  # the model's files are gone
        return False
    return torch.equal(weight, dense(stored, weight.dtype))
