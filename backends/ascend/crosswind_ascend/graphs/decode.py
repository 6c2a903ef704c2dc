"""Runs the decoder's layers as a graph, in the steps where every sequence adds one token."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

from torch import Tensor

from crosswind.backend import NO_ADAPTER, Batch, Layout, Setup, logger
from crosswind.runtime import Decoder, TorchDevice
from crosswind_ascend.attention import MAX_CONTEXT, AscendAttention, FusedCall, FusedPlan
from crosswind_ascend.graphs.capture import UpdatableGraph
from crosswind_ascend.graphs.padding import SIZES, PaddedGroup, pad, pad_group, padded_size
from crosswind_ascend.ops import AscendOps

MEMORY_SHARE = 1 / 64  # of the device's memory, for one model's graphs


class _Captured(NamedTuple):
    graph: UpdatableGraph
    inputs: Batch[Tensor]
    """The graph reads these tensors, and does not keep them alive."""


def why_not_capturable(decoder: Decoder) -> str | None:
    if any(each.mixer.indexer or each.ngrams for each in (decoder.ops_of(one).spec.layer for one in decoder.layers)):
        return "indexers and n-gram embeddings run in plain PyTorch, which reads each sequence's length on the host"
    if not _longest_fused(decoder):
        return "attention in plain PyTorch reads each sequence's length on the host"
    if not all(cast(AscendOps, decoder.ops_of(layer)).can_capture for layer in decoder.layers):
        return "experts in plain PyTorch read their routing on the host"
    return None


class DecodeGraphs:
    """The first step of each size runs eagerly, which also loads its kernels, and is then captured for the later ones.

    The LM head stays outside, so that a graph holds no memory for logits.
    """

    why_stopped: str | None
    """Once it is set, no more graphs are captured."""

    def __init__(self, setup: Setup, device: TorchDevice, decoder: Decoder) -> None:
        self._setup, self._device, self._decoder = setup, device, decoder
        self._stream = device.module.Stream()
        self.max_bytes = int(device.module.mem_get_info()[1] * MEMORY_SHARE)
        """Once the graphs have taken this much memory, no more are captured."""
        self.spare_block = self.spare_state = 0
        """Where padding rows write. The executor allocates them after those of the requests."""
        self._longest_context = min(_longest_fused(decoder), setup.config.max_seq_len_to_capture or MAX_CONTEXT)
        self._group_of_each_call = [
            layer.group for layer in decoder.layers if setup.cache_groups[layer.group].kind == "paged"
        ]
        self._captured: dict[tuple[int, bool], _Captured] = {}
        self.clear()

    def clear(self) -> None:
        """Call it before replacing any tensor that the layers read."""
        if self._captured:
            self._device.module.synchronize()
            self._captured.clear()
            self._device.module.empty_cache()
        self._pool, self._bytes, self.why_stopped = self._device.module.graph_pool_handle(), 0, None

    def hidden_states(self, batch: Batch[Tensor]) -> Tensor | None:
        """As `Decoder.hidden_states`, or None if the step has to run eagerly."""
        count = len(batch.q_lens)
        is_decode = not batch.is_prefill and batch.lm_head_indices is None
        if not is_decode or count > SIZES[-1] or batch.max_seq_len > self._longest_context:
            return None
        size = padded_size(count)
        key = size, batch.adapter_slots is not None
        if (self.why_stopped and key not in self._captured) or not (groups := self._pad_groups(batch.layout, size)):
            return None
        if key not in self._captured:
            inputs = _new_inputs(batch, groups)
            self._zero_spare_state(batch.kv_cache)
            self._fill(inputs, batch, groups)
            hidden = self._decoder.hidden_states(inputs)
            self._capture(key, inputs)
            return hidden[:count]
        graph, inputs = self._captured[key]
        self._fill(inputs, batch, groups)
        try:
            return graph.replay([groups[index].kv_lengths for index in self._group_of_each_call])[:count]
        except RuntimeError:
            self.clear()
            self._stop_capturing("A replay failed")
            raise

    def _pad_groups(self, layout: Layout, size: int) -> list[PaddedGroup] | None:
        """None if attention would need several calls, because the step names more blocks than the cache has."""
        setup, padded = self._setup, []
        others = layout.other_groups or [layout] * (len(setup.cache_groups) - 1)
        for group, own in zip(setup.cache_groups, (layout, *others), strict=True):
            spare = self.spare_block * group.stride if group.kind == "paged" else self.spare_state
            padded.append(pad_group(own, group, size, spare, setup))
            blocks = sum(-(-length // setup.block_size) for length in padded[-1].kv_lengths)
            if group.kind == "paged" and blocks > spare + 1:
                return None
        return padded

    def _zero_spare_state(self, kv_cache: Any) -> None:
        """Padding rows read it, and a NaN in a router could name an expert that does not exist."""
        if (group := self._setup.cache_groups[-1]).kind == "state":
            for number in group.layers:
                for slots in kv_cache[number]:
                    slots[self.spare_state].zero_()

    def _fill(self, inputs: Batch[Tensor], batch: Batch[Tensor], groups: list[PaddedGroup]) -> None:
        """Padding rows keep the tokens of an earlier step, which are as good as any."""
        layout, size, upload = batch.layout, len(inputs.input_ids), self._device.upload_into
        inputs.input_ids[: len(batch.input_ids)] = batch.input_ids
        positions = layout.position_ids if layout.rope_rows is None else layout.rope_rows  # masks use the lengths
        upload(inputs.position_ids, pad(positions, size))
        if inputs.adapter_slots is not None and layout.adapter_slots is not None:
            upload(inputs.adapter_slots, pad(layout.adapter_slots, size, NO_ADAPTER))
        for own, group in zip((inputs, *inputs.other_groups), groups, strict=True):
            upload(own.slots, group.slots)
            upload(own.block_tables.view(-1), group.block_tables.ravel())

    def _capture(self, key: tuple[int, bool], inputs: Batch[Tensor]) -> None:
        module = self._device.module
        module.synchronize()
        free_before, _ = module.mem_get_info()  # unlike the allocator's count, it includes what the driver takes
        try:
            graph = UpdatableGraph(partial(self._decoder.hidden_states, inputs), self._pool, self._stream)
        except RuntimeError as error:
            self._stop_capturing(f"The graph for {key[0]} sequences could not be captured ({str(error).strip()})")
            return
        self._captured[key] = _Captured(graph, inputs)
        self._bytes += free_before - module.mem_get_info()[0]
        if self._bytes >= self.max_bytes:
            self._stop_capturing(f"The graphs have used up their {self.max_bytes >> 20} MiB of memory")

    def _stop_capturing(self, reason: str) -> None:
        self.why_stopped = reason
        logger.warning("%s. Decode steps that have no graph now run eagerly, which is slower.", reason)


def _longest_fused(decoder: Decoder) -> int:
    attentions = (decoder.ops_of(layer).attention for layer in decoder.layers)
    return min((each.longest_fused for each in attentions if isinstance(each, AscendAttention)), default=0)


def _new_inputs(batch: Batch[Tensor], groups: list[PaddedGroup]) -> Batch[Tensor]:
    """A padded batch, with tensors that are still to be filled."""
    size = len(groups[0].slots)
    unused: Any = None  # a replay would not see these change, so a layer that reads them must fail
    common = replace(
        batch,
        input_ids=batch.input_ids.new_zeros(size),
        position_ids=batch.position_ids.new_empty(size),
        rope_rows=None,
        input_lengths=unused,
        q_lens=[1] * size,
        layout=unused,
        adapter_slots=None if batch.adapter_slots is None else batch.adapter_slots.new_empty(size),
        other_groups=(),
    )
    first, *others = (
        replace(
            common,
            slots=batch.slots.new_empty(size),
            block_tables=batch.block_tables.new_empty(group.block_tables.shape),
            plan=_one_call(group.kv_lengths),
        )
        for group in groups
    )
    return replace(first, other_groups=others)


def _one_call(kv_lengths: list[int]) -> FusedPlan:
    everything = slice(len(kv_lengths))
    call = FusedCall(everything, everything, list(range(1, len(kv_lengths) + 1)), kv_lengths)
    return FusedPlan(lambda num_blocks: [call], None)
