"""The one loader: it checks a checkpoint against the decoder's description, and streams it out module by module."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from crosswind.backend import DecoderSpec, Setup
from crosswind.log import logger
from crosswind.weights.checkpoint import Checkpoint


class Module(NamedTuple):
    """One of the decoder's modules, its parts stacked along the outputs."""

    name: str
    layer: int | None
    weight: torch.Tensor
    bias: torch.Tensor | None


class _Wanted(NamedTuple):
    name: str
    layer: int | None
    shapes: list[tuple[int, ...]]
    has_bias: bool = False


def load_modules(setup: Setup, device: torch.device | str = "cpu") -> Iterator[Module]:
    """Yield the modules one at a time, on `device` and in the setup's dtype. A tied head is left out."""
    dtype = getattr(torch, setup.dtype)
    if setup.config.load_format == "dummy":
        return _random_modules(setup.spec, torch.device(device), dtype)
    return _stored_modules(setup, torch.device(device), dtype)


def _wanted(spec: DecoderSpec) -> Iterator[_Wanted]:
    hidden, inner = spec.hidden_size, spec.intermediate_size
    queries, keys = spec.num_heads * spec.head_size, spec.num_kv_heads * spec.head_size
    yield _Wanted("embedding", None, [(spec.vocab_size, hidden)])
    if not spec.tied_head:
        yield _Wanted("head", None, [(spec.vocab_size, hidden)])
    yield _Wanted("final_norm", None, [(hidden,)])
    for layer in range(spec.num_layers):
        yield _Wanted("attention_norm", layer, [(hidden,)])
        yield _Wanted("qkv", layer, [(queries, hidden), (keys, hidden), (keys, hidden)], spec.qkv_bias)
        if spec.qk_norm:
            yield _Wanted("query_norm", layer, [(spec.head_size,)])
            yield _Wanted("key_norm", layer, [(spec.head_size,)])
        yield _Wanted("attention_out", layer, [(hidden, queries)], spec.attention_out_bias)
        yield _Wanted("mlp_norm", layer, [(hidden,)])
        yield _Wanted("gate_up", layer, [(inner, hidden), (inner, hidden)], spec.mlp_bias)
        yield _Wanted("down", layer, [(hidden, inner)], spec.mlp_bias)


def _stored_modules(setup: Setup, device: torch.device, dtype: torch.dtype) -> Iterator[Module]:
    checkpoint = Checkpoint(setup.folder, setup.config.load_format)
    if setup.spec.tied_head:
        _tie_head(setup, checkpoint)

    def names(wanted: _Wanted, kind: str) -> list[str]:
        present = kind == "weight" or wanted.has_bias
        return [f"{module.format(wanted.layer)}.{kind}" for module in setup.modules[wanted.name] if present]

    def stack(names: list[str], shapes: list[tuple[int, ...]]) -> torch.Tensor:
        rows = [shape[0] for shape in shapes]
        stacked = torch.empty((sum(rows), *shapes[0][1:]), dtype=dtype, device=device)
        for name, part in zip(names, stacked.split(rows), strict=True):
            tensor = checkpoint.read(name)
            if tensor.shape != part.shape or tensor.element_size() < 2 or not tensor.is_floating_point():
                raise ValueError(
                    f"The tensor {name} in {setup.folder} is {tensor.dtype} of shape {list(tensor.shape)}, "
                    f"but config.json calls for 16- or 32-bit floats of shape {list(part.shape)}."
                )
            part.copy_(tensor)
        return stacked

    modules = list(_wanted(setup.spec))
    expected = {name for wanted in modules for kind in ("weight", "bias") for name in names(wanted, kind)}
    _check_names(setup, expected, set(checkpoint.names()))
    for wanted in modules:
        bias = stack(names(wanted, "bias"), [shape[:1] for shape in wanted.shapes]) if wanted.has_bias else None
        yield Module(wanted.name, wanted.layer, stack(names(wanted, "weight"), wanted.shapes), bias)


def _tie_head(setup: Setup, checkpoint: Checkpoint) -> None:
    """A tied weight may be stored under either of its names, or under both. Leave it under the embedding's alone."""
    embedding, head = (f"{setup.modules[name][0]}.weight" for name in ("embedding", "head"))
    if head not in checkpoint.names():
        return
    if embedding not in checkpoint.names():
        checkpoint.rename(head, embedding)
        return
    # Training moves every row of a head, so a few rows tell, and the rest need not be read.
    if not torch.equal(*(checkpoint.read(name)[:64].float() for name in (embedding, head))):
        logger.warning(
            f"{head} differs from {embedding}, and is ignored because config.json ties the two. "
            "To use it, set tie_word_embeddings to false there."
        )
    checkpoint.discard(head)


def _check_names(setup: Setup, expected: set[str], stored: set[str]) -> None:
    unused = {name for name in stored - expected if not name.endswith(".inv_freq")}  # older checkpoints store RoPE's
    for names, problem in ((expected - stored, "lacks"), (unused, "has no place in the model for")):
        if names:
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            raise ValueError(
                f"The checkpoint in {setup.folder} {problem} the tensor {min(names)}{more}. "
                "Check that config.json belongs with these weights."
            )


def _random_modules(spec: DecoderSpec, device: torch.device, dtype: torch.dtype) -> Iterator[Module]:
    """Scaled so that activations are of a real model's size: a device runs faster on zeros than it would in service."""
    generator = torch.Generator(device).manual_seed(0)

    def random(*shape: int, mean: float = 0.0) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=device).normal_(mean, 0.02, generator=generator)

    for name, layer, shapes, has_bias in _wanted(spec):
        rows, columns = sum(shape[0] for shape in shapes), shapes[0][1:]
        weight = random(rows, *columns) if columns else random(rows, mean=1.0)
        yield Module(name, layer, weight, random(rows) if has_bias else None)
