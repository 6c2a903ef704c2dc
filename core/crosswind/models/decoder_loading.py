"""Makes one rank's `Decoder`: its share of the weights, and the ops of each kind of layer."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from crosswind.backend import Attention, Setup
from crosswind.backend.cache_groups import group_of_each_layer
from crosswind.models.blocks import decoder_modules, in_stage, outer_modules
from crosswind.models.decoder import Decoder
from crosswind.models.offloading import Offloader
from crosswind.models.ops import Ops
from crosswind.models.sharded import shard
from crosswind.weights.loader import Module, load_table


def load_modules(setup: Setup, device: torch.device | str = "cpu") -> Iterator[Module]:
    """Yield this rank's share of the decoder's modules, one at a time. A tied head is left out."""
    table = decoder_modules(setup.whole)
    elsewhere = [module for module in (*table, *outer_modules(setup.whole)) if not in_stage(module, setup)]
    return load_table([module for module in table if in_stage(module, setup)], setup, torch.device(device), elsewhere)


def build_decoder(
    setup: Setup,
    first_ops: Ops,
    make_attention: Callable[[Setup], Attention[Tensor]],
    make_ops: Callable[[Setup, Attention[Tensor]], Ops],
) -> Decoder:
    """Load the decoder, with one `Ops` for each distinct layer and one `Attention` for each distinct mixer."""
    first, layers = setup.whole.layer, setup.whole.layers
    attentions, ops = {first.mixer: first_ops.attention}, {first: shard(first_ops, setup)}
    for layer in layers:
        if layer.mixer not in attentions:
            attentions[layer.mixer] = make_attention(setup.for_layer(layer))
        if layer not in ops:
            ops[layer] = shard(make_ops(setup.for_layer(layer), attentions[layer.mixer]), setup)
    groups = group_of_each_layer(setup.spec, setup.cache_groups)
    offloader = Offloader(setup, first_ops.device) if setup.config.cpu_offload_gb else None
    modules = load_modules(setup, first_ops.device)
    return Decoder(ops[first], modules, [ops[layer] for layer in layers], groups, offloader)
