"""The decoder's modules, and which rows and columns of a checkpoint make up one rank's share of each."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from crosswind.backend import DecoderSpec, Setup

PROJECTIONS = ("qkv", "attention_out", "gate_up", "down")
"""A layer's large matrices."""


class Wanted(NamedTuple):
    name: str
    layer: int | None
    has_bias: bool = False


class Part(NamedTuple):
    """Rows of a module that come from one place: the queries of `qkv`, say, or one expert's gate."""

    module: str
    """The checkpoint's name for it."""
    shape: tuple[int, ...]
    """Of all that is stored under that name: [outputs, inputs], or a norm's [size]."""
    rows: slice
    columns: slice
    order: tuple[int, ...] | None = None
    """`Rope.stored_order`, for queries and keys."""
    padding: int = 0
    """Rows of zeros that follow, so that every rank has as much of the vocabulary."""
    expert: int | None = None
    """Its index, where `module` is one tensor of all the experts."""

    @property
    def height(self) -> int:
        return self.rows.stop - self.rows.start + self.padding

    @property
    def width(self) -> int:
        return self.columns.stop - self.columns.start

    def row_order(self) -> Tensor | slice:
        """An index that takes the selected rows from the checkpoint's order to the decoder's."""
        if self.order is None:
            return slice(None)
        return torch.arange(self.height).view(-1, len(self.order))[:, list(self.order)].flatten()

    def take_rows(self, tensor: Tensor) -> Tensor:
        """From anything with a row for each stored output, such as a bias or an adapter's B."""
        return tensor[self.rows][self.row_order()]


def wanted_modules(spec: DecoderSpec) -> Iterator[Wanted]:
    """A tied head is left out."""
    yield Wanted("embedding", None)
    if spec.learned_positions:
        yield Wanted("position_embedding", None)
    if not spec.tied_head:
        yield Wanted("head", None)
    yield Wanted("final_norm", None, spec.layer_norm)
    for layer in range(spec.num_layers):
        yield Wanted("attention_norm", layer, spec.layer_norm)
        yield Wanted("qkv", layer, spec.qkv_bias)
        if spec.qk_norm:
            yield Wanted("query_norm", layer, spec.layer_norm)
            yield Wanted("key_norm", layer, spec.layer_norm)
        yield Wanted("attention_out", layer, spec.attention_out_bias)
        yield Wanted("mlp_norm", layer, spec.layer_norm)
        if spec.experts:
            yield Wanted("router", layer)
        yield Wanted("gate_up", layer, spec.mlp_bias)
        yield Wanted("down", layer, spec.mlp_bias)


def parts_of(setup: Setup, name: str, layer: int | None) -> list[Part]:
    """This rank's parts of a module, in the order in which they stack."""
    parts, templates = _shares(setup, name), setup.storage.modules[name]
    if len(templates) < len(parts):
        parts, templates = _within_one(parts), templates * len(parts)
    named = list(zip(templates, parts, strict=True))
    if setup.whole.experts is None or name not in ("gate_up", "down"):
        return [part._replace(module=template.format(layer)) for template, part in named]
    return [
        part._replace(module=template.format(layer, expert), expert=expert if template.count("{}") < 2 else None)
        for expert in range(setup.whole.experts.count)
        for template, part in named
    ]


def _shares(setup: Setup, name: str) -> list[Part]:
    """The parts, as yet unnamed, as if each were stored apart."""
    whole, hidden = setup.whole, setup.whole.hidden_size

    def share(size: int, pieces: int = setup.ranks) -> slice:
        """With fewer pieces than ranks, neighbouring ranks have the same one."""
        piece, length = setup.rank * pieces // setup.ranks, -(-size // pieces)
        return slice(min(piece * length, size), min((piece + 1) * length, size))

    def entire(*shape: int) -> Part:
        return Part("", shape, slice(0, shape[0]), slice(0, shape[-1]))

    def by_outputs(outputs: int, pieces: int = setup.ranks) -> Part:
        return entire(outputs, hidden)._replace(rows=share(outputs, pieces))

    def by_inputs(inputs: int) -> Part:
        return entire(hidden, inputs)._replace(columns=share(inputs))

    match name:
        case "embedding" | "head":
            part = by_outputs(whole.vocab_size)
            return [part._replace(padding=-(-whole.vocab_size // setup.ranks) - part.height)]
        case "position_embedding":
            return [entire(whole.max_positions, hidden)]
        case "qkv":
            queries = by_outputs(whole.num_heads * whole.head_size)
            values = by_outputs(whole.num_kv_heads * whole.head_size, min(whole.num_kv_heads, setup.ranks))
            order = whole.rope.stored_order
            return [queries._replace(order=order), values._replace(order=order), values]
        case "query_norm" | "key_norm":
            return [entire(whole.head_size)._replace(order=whole.rope.stored_order)]
        case "attention_out":
            return [by_inputs(whole.num_heads * whole.head_size)]
        case "router" if whole.experts:
            return [entire(whole.experts.count, hidden)]
        case "gate_up":
            return [by_outputs(whole.intermediate_size)] * (2 if whole.activation == "gated_silu" else 1)
        case "down":
            return [by_inputs(whole.intermediate_size)]
        case _:
            return [entire(hidden)]


def _within_one(parts: list[Part]) -> list[Part]:
    """The same parts, in a module that is stored stacked."""
    shape, start, moved = (sum(part.shape[0] for part in parts), *parts[0].shape[1:]), 0, []
    for part in parts:
        moved.append(part._replace(shape=shape, rows=slice(start + part.rows.start, start + part.rows.stop)))
        start += part.shape[0]
    return moved
