"""Divides a model's layers into groups, each of which has one block table for each request."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

from crosswind.backend.blocks import AttentionSpec, GatedDeltaSpec, LatentAttentionSpec
from crosswind.backend.model import DecoderSpec

MAX_EQUAL_GROUPS = 10  # each group costs the host some work in every step


@dataclass(frozen=True)
class CacheGroup:
    """Layers that keep the same kind of cache, and so can share a block table and an attention plan.

    The paged groups draw on one pool of blocks. A block has room for some layers of the widest kind, and is used by
    one group at a time.
    """

    kind: Literal["paged", "state"]
    """A "state" group's table has a single entry: the request's slot in the pool of recurrent states."""
    layers: tuple[int, ...]
    """Those that own a cache. A layer with a `kv_source` belongs to the group of its source."""
    window: int | None = None
    stride: int = 1
    """How many of its layers fit in the room of one of the widest kind. Its kernels see block b as `b * stride`."""


def cache_groups(spec: DecoderSpec, split: bool) -> tuple[CacheGroup, ...]:
    """Full attention comes first, and recurrent state last. There is always a paged group.

    With `split`, the layers of one kind are cut into groups that take about as many bytes a block as the others.
    """
    by_kind: dict[tuple[int, ...], list[int]] = defaultdict(list)
    state_layers = []
    for number, layer in enumerate(spec.layers):
        mixer = layer.mixer
        if isinstance(mixer, GatedDeltaSpec):
            state_layers.append(number)
        elif isinstance(mixer, LatentAttentionSpec) or mixer.kv_source is None:
            by_kind[mixer.window or 0, _width(mixer), mixer.num_heads, mixer.head_size].append(number)
    widest = max((width for _, width, *_ in by_kind), default=1)
    if any(widest % width for _, width, *_ in by_kind):
        raise ValueError("The layers' KV caches differ in size, and the largest is not a multiple of the others.")
    # A kind's size is the number of the widest layers that would take the same room.
    sizes = [math.ceil(len(layers) * width / widest) for (_, width, *_), layers in by_kind.items()] or [1]
    size = max(min(sizes), math.ceil(sum(sizes) / MAX_EQUAL_GROUPS)) if split else max(sizes)
    groups = []
    for (window, width, *_), layers in sorted(by_kind.items()):
        stride = widest // width
        count = math.ceil(len(layers) / (size * stride))
        # The layers are assigned round-robin, so that each stage of a pipeline has about as many of every group.
        groups += [CacheGroup("paged", tuple(layers[first::count]), window or None, stride) for first in range(count)]
    state = [CacheGroup("state", tuple(state_layers))] if state_layers else []
    return (*(groups or [CacheGroup("paged", ())]), *state)


def group_of_each_layer(spec: DecoderSpec, groups: tuple[CacheGroup, ...]) -> list[int]:
    owners = {number: index for index, group in enumerate(groups) for number in group.layers}
    return [owners[cache_owner(spec, number)] for number in range(spec.num_layers)]


def cache_owner(spec: DecoderSpec, number: int) -> int:
    """The layer whose cache this layer uses."""
    mixer = spec.layers[number].mixer
    return mixer.kv_source if isinstance(mixer, AttentionSpec) and mixer.kv_source is not None else number


def _width(mixer: AttentionSpec | LatentAttentionSpec) -> int:
    return mixer.num_kv_heads * mixer.head_size
