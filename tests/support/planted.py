"""The PyTorch defaults on the CPU as a backend, and parts with one bug each to put in their place."""

from dataclasses import replace

import numpy as np
import torch
from torch.nn import functional

from crosswind.backend import Backend, Capabilities, MoeSpec
from crosswind.backend.features import CONTRACT_VERSION
from crosswind.families import with_attention
from crosswind.runtime import (
    Fp4Weight,
    Fp8Weight,
    IntWeight,
    Ops,
    Sampler,
    Stacked,
    TableWeight,
    TorchAttention,
    TorchCacheEngine,
    TorchExecutor,
    TorchModelRunner,
)


class Planted(Backend):
    name = "planted"
    contract_version = CONTRACT_VERSION
    accelerator = False

    def __init__(self, *parts, **capabilities):
        def choose(default):
            return next((part for part in parts if issubclass(part, default)), default)

        class Runner(choose(TorchModelRunner)):
            attention_class, ops_class, sampler_class = choose(TorchAttention), choose(Ops), choose(Sampler)

        class Executor(choose(TorchExecutor)):
            runner_class, cache_class = Runner, choose(TorchCacheEngine)

        self.executor_class = Executor
        self.claims = Capabilities(**{"dtypes": ("float32",), "block_sizes": (16,)} | capabilities)

    def probe(self):
        return None

    def capabilities(self, options):
        return self.claims

    def executor(self, setup):
        return self.executor_class(setup, "cpu")


class SlotOffByOne(TorchAttention):
    def write(self, key, value, layer_cache, batch):
        size = self.setup.block_size
        super().write(
            key, value, layer_cache, replace(batch, slots=batch.slots // size * size + (batch.slots + 1) % size)
        )


class IgnoresRopeRows(Ops):
    """Only when it decodes, as a graph that uploads `position_ids` would."""

    def attend(self, hidden, layer, layer_cache, batch):
        return super().attend(hidden, layer, layer_cache, batch if batch.is_prefill else replace(batch, rope_rows=None))


class AttendsCausallyInImages(Ops):
    def attend_within_images(self, output, query, layer_cache, batch):
        pass


class RotatesPatchesBackwards(Ops):
    def rotate_patches(self, heads, cos, sin):
        return super().rotate_patches(heads, cos, -sin)


class WritesTheNextSlotToo(TorchAttention):
    """Every output stays right, since the next slot is either rewritten or never read."""

    def write(self, key, value, layer_cache, batch):
        room = (batch.slots + 1) % self.setup.block_size > 0
        super().write(key[room], value[room], layer_cache, replace(batch, slots=batch.slots[room] + 1))
        super().write(key, value, layer_cache, batch)


class ReadsPastTheEnd(TorchAttention):
    """Gives the rest of the last block a weight of zero, which hides anything but NaN."""

    def attend(self, query, layer_cache, batch):
        last = batch.block_tables[0, (batch.input_lengths[0] - 1) // self.setup.block_size]
        return super().attend(query, layer_cache, batch) + 0 * layer_cache[1][last].sum()


class ForgetsBeyond2048(TorchAttention):
    def attend(self, query, layer_cache, batch):
        if not batch.is_prefill:
            batch = replace(
                batch, layout=replace(batch.layout, input_lengths=batch.layout.input_lengths.clip(max=2048))
            )
        return super().attend(query, layer_cache, batch)


class DropsATileTail(Ops):
    def mlp_input(self, hidden, norm, gate_up, adapter_slots=None):
        output = super().mlp_input(hidden, norm, gate_up, adapter_slots)
        if len(output) > 64:
            output[len(output) // 64 * 64 :, -1] = 0
        return output


class KnowsAWeightByItsAddress(Ops):
    def product(self, x, weight, bias):
        copies = vars(self.attention.device).setdefault("copies", {})
        return super().product(x, copies.setdefault(weight.data_ptr(), weight.clone()), bias)


class AssumesAnEpsilon(Ops):
    def norm(self, x, norm):
        return functional.rms_norm(x, norm.weight.shape, norm.weight, 1e-6)


class SquaresInFloat16(Ops):
    def norm(self, x, norm):
        mean = x.half().square().float().mean(-1, keepdim=True)
        return (x * (mean + self.spec.norm_eps).rsqrt()).to(x.dtype) * norm.weight


class WritesPastItsBuffer(Ops):
    def add_linear(self, hidden, x, linear, adapter_slots=None):
        if hidden.storage_offset():
            hidden.as_strided((hidden.numel() + 1,), (1,))[-1] = 0
        return super().add_linear(hidden, x, linear, adapter_slots)


class SwapDropsValues(TorchCacheEngine):
    def swap_out(self, pairs):
        super().swap_out(pairs)
        self.host_blocks[[destination for _, destination in pairs], :, 1] = 0


class CopiesOneLayer(TorchCacheEngine):
    def copy(self, pairs):
        for source, destination in pairs:
            self.blocks[0, :, destination] = self.blocks[0, :, source]


class SwapsInFirst(TorchCacheEngine):
    def move_blocks(self, step):
        super().move_blocks(replace(step, swap_out=[], copies=[]))
        super().move_blocks(replace(step, swap_in=[]))


class UnderstatesItsBlocks(TorchCacheEngine):
    def __init__(self, setup, device):
        super().__init__(setup, device)
        self.bytes_per_block //= 2


class IgnoresTopP(Sampler):
    def keep(self, scaled, top_k, top_p):
        return super().keep(scaled, top_k, np.ones_like(top_p))


class TopKOffByOne(Sampler):
    def keep(self, scaled, top_k, top_p):
        return super().keep(scaled, np.where(top_k > 1, top_k - 1, top_k), top_p)


class CapsTopK(Sampler):
    def keep(self, scaled, top_k, top_p):
        return super().keep(scaled, top_k.clip(max=1024), top_p)


class PenalisesTheFirst2048(Sampler):
    def sample(self, logits, sampling):
        history = sampling.history.clone()
        history[:, 2048:] = history[:, :1]
        return super().sample(logits, replace(sampling, history=history))


class PenalisesThePrompt(Sampler):
    def sample(self, logits, sampling):
        lengths = np.where(sampling.positions < sampling.prompt_lengths, sampling.prompt_lengths, 0)
        return super().sample(logits, replace(sampling, prompt_lengths=lengths))


class OwnNoise(Sampler):
    """No bug, if the backend disclaims `shared_noise`."""

    def draw(self, logits, sampling):
        return super().draw(logits, replace(sampling, seeds=sampling.seeds ^ 0x5555))


class TooHot(Sampler):
    def draw(self, logits, sampling):
        return super().draw(logits, replace(sampling, temperature=sampling.temperature * 1.5))


class SeedsByBatchIndex(Sampler):
    def draw(self, logits, sampling):
        return super().draw(logits, replace(sampling, seeds=sampling.seeds ^ np.arange(len(logits))))


class LosesSampledTokens(TorchExecutor):
    """Each part is right alone, but the next step does not read the token that was reported."""

    def finish(self, logits, sampling):
        future = super().finish(logits, sampling)
        drawn = sampling.positions >= sampling.prompt_lengths
        self.history[sampling.rows[drawn], sampling.positions[drawn]] = 1
        return future


class BindsItsProfilingCache(TorchExecutor):
    """As a graph would that was captured while the memory was measured."""

    bound = None

    def cache_budget(self):
        self.cache.allocate(self.setup.config.num_gpu_blocks_override, 0)
        self.cache.blocks.zero_()
        self.bound = self.cache.kv_cache
        return super().cache_budget()

    def make_batch(self, input_ids, layout):
        batch = super().make_batch(input_ids, layout)
        return replace(batch, kv_cache=self.bound) if self.bound and not batch.is_prefill else batch


class KeepsItsCache(TorchExecutor):
    def close(self):
        self.kept = getattr(getattr(self, "cache", None), "kv_cache", None)
        super().close()


class NeitherMixesNorPages(TorchModelRunner):
    def forward_tensor(self, batch):
        starts = batch.layout.input_lengths - batch.layout.q_lens
        if batch.is_prefill and starts.any():
            raise RuntimeError("a prompt must start from nothing, in a batch of prompts")
        return super().forward_tensor(batch)


class AssumesSymmetricCodes(Ops):
    def product(self, x, weight, bias):
        if isinstance(weight, IntWeight):
            weight = replace(weight, zeros=torch.full_like(weight.zeros, 2 ** (weight.bits - 1)))
        return super().product(x, weight, bias)


class SharesAnIntegerScale(Ops):
    def product(self, x, weight, bias):
        if isinstance(weight, IntWeight):
            weight = replace(weight, scales=weight.scales.mean().expand_as(weight.scales))
        return super().product(x, weight, bias)


class IgnoresActOrder(Ops):
    def product(self, x, weight, bias):
        if isinstance(weight, IntWeight):
            weight = replace(weight, input_order=weight.input_order.sort().values)
        return super().product(x, weight, bias)


class SharesATable(Ops):
    def product(self, x, weight, bias):
        if isinstance(weight, TableWeight):
            weight = replace(weight, table=weight.table[:1].expand_as(weight.table))
        return super().product(x, weight, bias)


class SharesAScale(Ops):
    def product(self, x, weight, bias):
        if isinstance(weight, Fp8Weight):
            weight = replace(weight, scales=weight.scales.mean().expand_as(weight.scales))
        return super().product(x, weight, bias)


class UsesTheFirstGroupsScale(Ops):
    def product(self, x, weight, bias):
        if isinstance(weight, Fp8Weight):
            weight = replace(weight, scales=weight.scales[:, :1].expand_as(weight.scales))
        return super().product(x, weight, bias)


class RoundsInputsToFp8(Ops):
    """No bug: a GPU multiplies FP8 weights by FP8 inputs."""

    def product(self, x, weight, bias):
        if isinstance(weight, Fp8Weight):
            scales = x.float().abs().amax(1, keepdim=True) / 448
            x = ((x / scales).to(torch.float8_e4m3fn).float() * scales).to(x.dtype)
        return super().product(x, weight, bias)


class PartsShareAnOrder(Ops):
    def product(self, x, weight, bias):
        if isinstance(weight, Stacked):
            weight = Stacked(tuple(replace(part, input_order=weight.parts[0].input_order) for part in weight.parts))
        return super().product(x, weight, bias)


class MistakesNormalise(Ops):
    def __init__(self, setup, device, attention):
        super().__init__(setup, device, attention)
        self.spec = replace(self.spec, experts=replace(self.spec.experts, normalise=not self.spec.experts.normalise))


class KeepsTheMean(Ops):
    def norm(self, x, norm):
        return functional.rms_norm(x, norm.weight.shape, norm.weight, self.spec.norm_eps) + norm.bias


class CountsPositionsAfresh(Ops):
    def add_positions(self, hidden, position_ids, table):
        return super().add_positions(hidden, torch.arange(len(hidden)), table)


class WindowOneTooWide(TorchAttention):
    def __init__(self, setup, device):
        super().__init__(replace(setup, whole=replace(setup.whole, window=setup.whole.window + 1)), device)


class HasOneAttention(TorchModelRunner):
    def make_attention(self, setup, device):
        return getattr(self, "attention", None) or super().make_attention(setup, device)


class IgnoresTheSoftCap(TorchAttention):
    def __init__(self, setup, device):
        super().__init__(setup.for_layer(with_attention(setup.whole.layer, soft_cap=None)), device)


class ScalesByHeadSize(TorchAttention):
    def __init__(self, setup, device):
        super().__init__(setup.for_layer(with_attention(setup.whole.layer, scale=None)), device)


class NormsAfterAdding(Ops):
    def add_norm(self, hidden, x, norm):
        return self.norm(hidden + x, norm)


class ProjectsWithoutAdapters(Ops):
    def project(self, x, linear, adapter_slots=None):
        return self.linear(x, linear)


class CommitsDrafts(Ops):
    def gated_delta(self, hidden, layer, layer_cache, batch):
        layout = replace(batch.layout, draft_counts=None)
        return super().gated_delta(hidden, layer, layer_cache, replace(batch, layout=layout))


class SavesOnlyTheLastToken(Ops):
    def copy_rows(self, target, hidden):
        target[len(hidden) - 1] = hidden[-1]


class ForgetsTheConvolution(Ops):
    def gated_delta(self, hidden, layer, layer_cache, batch):
        layer_cache[0][batch.block_tables[:, 0]] = 0
        return super().gated_delta(hidden, layer, layer_cache, batch)


class IgnoresGroups(Ops):
    def __init__(self, setup, device, attention):
        layer = setup.whole.layer
        if isinstance(layer.mlp, MoeSpec):
            layer = replace(layer, mlp=replace(layer.mlp, routing=replace(layer.mlp.routing, groups=None)))
        super().__init__(setup.for_layer(layer), device, attention)


class IgnoresSinks(TorchAttention):
    def attend_with_sinks(self, query, sinks, layer_cache, batch):
        return self.attend(query, layer_cache, batch)


class IgnoresTheIndexer(TorchAttention):
    def attend_chosen(self, query, layer_cache, batch):
        return self.attend(query, layer_cache, batch)


class ForgetsEarlierTokens(Ops):
    def embed_ngrams(self, input_ids, layer, layer_cache, batch):
        layer_cache[-1][batch.block_tables[:, 0]] = 0
        return super().embed_ngrams(input_ids, layer, layer_cache, batch)


class DropsExpertBiases(Ops):
    def expert_linear(self, x, linear, expert):
        return super().expert_linear(x, replace(linear, bias=None), expert)


class ReadsFreedBlocks(TorchAttention):
    """It gives them a weight of zero."""

    def attend(self, query, layer_cache, batch):
        first = layer_cache[1][batch.block_tables[:, 0], 0].sum((1, 2)).repeat_interleave(torch.tensor(batch.q_lens))
        return super().attend(query, layer_cache, batch) + 0 * first[:, None, None]


class SkipsLayerInputs(Ops):
    def add_layer_input(self, hidden, inputs, layer, adapter_slots):
        return hidden


class HasOneEpsilon(Ops):
    def norm(self, x, norm):
        return super().norm(x, replace(norm, eps=None))


class HalvesTheMeanSquare(Ops):
    def mean_over_ranks(self, x):
        return x / 2


class IgnoresThePositionScale(Ops):
    def __init__(self, setup, device, attention):
        super().__init__(setup.for_layer(with_attention(setup.whole.layer, position_scale=None)), device, attention)


class AdaptsNoSharedExpert(Ops):
    def add_all_experts(self, residual, hidden, layer, adapter_slots):
        return super().add_all_experts(residual, hidden, layer, None)


class WritesTheOtherFp8(TorchAttention):
    """Its exponent is biased by 8, as float8_e4m3fnuz's is."""

    def write(self, key, value, layer_cache, batch):
        super().write(2 * key, 2 * value, layer_cache, batch)


class SaturatesAt240(TorchAttention):
    def write(self, key, value, layer_cache, batch):
        super().write(key, value.clamp(-240, 240), layer_cache, batch)


class TakesTwoBytesForFp8(TorchCacheEngine):
    def __init__(self, setup, device):
        super().__init__(setup, device)
        self.bytes_per_block *= 2


class AdaptsTheBaseModelToo(Ops):
    def linear(self, x, linear, adapter_slots=None):
        return super().linear(x, linear, None if adapter_slots is None else adapter_slots.clamp(min=0))


class SharesAnFp4Scale(Ops):
    def product(self, x, weight, bias):
        if isinstance(weight, Fp4Weight):
            weight = replace(weight, scales=weight.scales[:, :1].expand_as(weight.scales).contiguous())
        return super().product(x, weight, bias)


class AdaptsOnlyTheLayers(TorchModelRunner):
    def __init__(self, setup, device):
        super().__init__(setup, device)
        self.adapters.decoder_for = lambda layout: self.decoder


class KeepsAnEvictedAdapter(TorchExecutor):
    filled = frozenset()

    def load_adapter(self, slot, adapter):
        if slot not in self.filled:
            super().load_adapter(slot, adapter)
        self.filled |= {slot}


class MasksOnlyOnItsSlowPath(Sampler):
    def draw(self, logits, sampling):
        return super().draw(logits, replace(sampling, masks=None) if sampling.plain else sampling)


class MasksTheFirstRows(Sampler):
    def draw(self, logits, sampling):
        masks = sampling.masks and sampling.masks._replace(indices=np.arange(len(sampling.masks.indices)))
        return super().draw(logits, replace(sampling, masks=masks))


class WakesWithoutItsHead(TorchExecutor):
    def wake_up(self):
        super().wake_up()
        self.runner.decoder.head.weight.zero_()


class UpdatesOnlyFirstParts(Ops):
    def write_rows(self, packed, name, start, values, is_bias):
        super().write_rows(packed, name, 0, values, is_bias)


class ReportsRawLogprobs(Sampler):
    def sample(self, logits, sampling):
        return super().sample(logits, replace(sampling, processed_logprobs=False))


class ProcessesACopy(TorchExecutor):
    def guide(self, guidance):
        copying = [(row, lambda logits, call=call: call(logits.clone())) for row, call in guidance.processors]
        super().guide(guidance._replace(processors=copying))


class LosesTheLastNewToken(TorchExecutor):
    def submit(self, step):
        spoilt = [(row, position, [*tokens[:-1], 1]) for row, position, tokens in step.new_tokens]
        return super().submit(replace(step, new_tokens=spoilt))


class ReversesItsEmbeddings(TorchModelRunner):
    def forward_tensor(self, batch):
        return super().forward_tensor(batch).flip(0)
