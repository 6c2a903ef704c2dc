"""What every release of `GeneratorTorch` shares. Inside is a transformers model, on the caller's KV cache.

With several ranks, each caches and attends with its own heads only, and they meet over a channel of their own.
"""

import json
import math
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import torch_npu
import transformers
from safetensors.torch import load_file
from torch import distributed

from tests.ascend.simulator.device import on_host, to_npu
from tests.ascend.simulator.fused_ops import causal_attention, require

REQUIRED = {"backend_type", "model_id", "rank", "local_rank", "world_size", "npu_device_id", "trust_remote_code"}
OPTIONAL = {"block_size", "max_position_embeddings", "load_tokenizer", "num_threads", "inference_mode"}
NZ = 29
READ_ONLY_CONFIG = ("qwen2_moe", "qwen3_moe")
"""These read neither ModelSlim's description nor the caller's `max_position_embeddings`."""


def is_310p():
    return torch.npu.get_device_name().startswith("Ascend310P")


def read(name, tensor, dtype, *shape):
    """A size of None is free."""
    require(isinstance(tensor, torch.Tensor) and tensor.is_npu, f"{name} must be a tensor on the NPU")
    fits = tensor.ndim == len(shape) and all(size in (None, has) for size, has in zip(shape, tensor.shape, strict=True))
    require(tensor.dtype == dtype and fits, f"{name} must be {dtype} of shape {shape}")
    return on_host(tensor)


class Ranks:
    def __init__(self, rank, count):
        self.rank, self.count = rank, count
        self._group = distributed.new_group(backend="gloo") if count > 1 else None

    def gather(self, value):
        values = [value] * self.count
        if self._group:
            distributed.all_gather_object(values, value, self._group)
        return values

    def own_heads(self, tensor):
        """Of [tokens, heads, head size]. Heads are repeated if there are fewer than ranks."""
        return tensor.repeat_interleave(max(self.count // tensor.shape[1], 1), 1).chunk(self.count, 1)[self.rank]


def _load(folder, stored):
    """Of ModelSlim's schemes, this stand-in computes those with one scale and one offset for each output."""
    options = {"dtype": torch.float32, "attn_implementation": "callers_cache"}
    description = folder / "quant_model_description.json"
    if not description.exists():
        return transformers.AutoModelForCausalLM.from_pretrained(folder, **options), None
    quantize = stored.get("quantize")
    if not quantize and stored["model_type"] not in READ_ONLY_CONFIG:
        quantize = json.loads(description.read_text())["model_quant_type"].lower()
    tensors = {name: value for path in folder.glob("*.safetensors") for name, value in load_file(path).items()}
    for name in [name for name in tensors if f"{name}_scale" in tensors]:
        scale, offset = tensors.pop(f"{name}_scale"), tensors.pop(f"{name}_offset")
        tensors[name] = (tensors[name] - offset) * scale if quantize else tensors[name].float()
    config = transformers.AutoConfig.from_pretrained(folder)
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    return model_class.from_pretrained(None, config=config, state_dict=tensors, **options), quantize


class BaseGenerator:
    def __init__(self, config):
        require(REQUIRED <= set(config) <= REQUIRED | OPTIONAL, f"the keys must be {REQUIRED} and some of {OPTIONAL}")
        require(config["backend_type"] == "atb" and isinstance(config["model_id"], str), "atb, and a folder's name")
        require(0 <= config["rank"] < config["world_size"], "the rank must lie within the world")
        require(torch.get_default_dtype() == torch.float32, "the default dtype must be float32")
        self.block_size = config.get("block_size", 128)
        require(self.block_size in range(16, 129, 16), "block_size must be a multiple of 16, up to 128")
        stored = json.loads(Path(config["model_id"], "config.json").read_text())
        require(stored.get("torch_dtype") in ("float16", "bfloat16"), "torch_dtype must be float16 or bfloat16")
        self.dtype = getattr(torch, stored["torch_dtype"])
        require(self.dtype == torch.float16 or not is_310p(), "a 310P has no bfloat16")
        self.device = torch.device("npu", config["npu_device_id"])

        require(self.device.index == torch.npu.current_device(), "the cache would lie on another device")
        require(config["local_rank"] == config["rank"], "without a rank table, all ranks are on one node")
        self._ranks = Ranks(config["rank"], config["world_size"])
        require(len(set(self._ranks.gather(self.device))) == config["world_size"], "each rank needs its own device")

        self._model, quantize = _load(Path(config["model_id"]), stored)
        self._weights = torch.empty(self._model.num_parameters(), dtype=self.dtype, device=self.device)
        if is_310p():
            matrix = torch_npu.empty_with_format(size=(16, 16), dtype=self.dtype, device=self.device, acl_format=NZ)
            require(torch_npu.get_npu_format(matrix) == NZ, "a 310P keeps its weights in NZ, which must be allowed")
        self._bound = None
        model = self._model.config
        self._max_positions = model.max_position_embeddings
        if model.model_type not in READ_ONLY_CONFIG:
            self._max_positions = config.get("max_position_embeddings", self._max_positions)
        self.runner = SimpleNamespace(
            num_layers=model.num_hidden_layers,
            num_kv_heads=math.ceil(model.num_key_value_heads / config["world_size"]),
            head_size=model.head_dim if "qwen3" in model.model_type else model.hidden_size // model.num_attention_heads,
            max_position_embeddings=self._max_positions,
            quantize=quantize,
        )
        self.model_wrapper = SimpleNamespace(model_runner=self.runner)

    def query_lengths(self, lengths, positions, **kwargs):
        """The new tokens of each sequence in a prefill."""
        raise NotImplementedError

    @torch.inference_mode()
    def forward_tensor(
        self,
        input_ids,
        position_ids,
        is_prefill,
        kv_cache,
        block_tables,
        slots,
        input_lengths,
        max_seq_len,
        lm_head_indices=None,
        **kwargs,
    ):
        input_ids = read("input_ids", input_ids, torch.int64, None)
        positions = read("position_ids", position_ids, torch.int64, len(input_ids))
        slots = read("slots", slots, torch.int64, len(input_ids))
        lengths = read("input_lengths", input_lengths, torch.int32, None).tolist()
        tables = read("block_tables", block_tables, torch.int32, len(lengths), None)
        require(type(is_prefill) is bool and type(max_seq_len) is int, "is_prefill is a bool, and max_seq_len an int")
        require(max_seq_len == max(lengths) <= self._max_positions, "max_seq_len must be the longest input length")
        require(is_prefill or (lm_head_indices is None and not kwargs), "a decode takes no indices and no keywords")
        q_lens = self.query_lengths(lengths, positions, **kwargs) if is_prefill else [1] * len(lengths)
        due = torch.cat([torch.arange(length - new, length) for length, new in zip(lengths, q_lens, strict=True)])
        require(positions.equal(due), "the new tokens must be the last of their sequences")
        require(len(slots.unique()) == len(slots), "no slot may occur twice")
        step = input_ids.tolist(), positions.tolist(), is_prefill
        require(all(each == step for each in self._ranks.gather(step)), "every rank must be given the same tokens")

        sequences = []
        for table, length, new_slots in zip(tables.long(), lengths, slots.split(q_lens), strict=True):
            require(not table[math.ceil(length / self.block_size) :].any(), "block tables are padded with zeros")
            all_slots = (table[:, None] * self.block_size + torch.arange(self.block_size)).flatten()[:length]
            require(all_slots[-len(new_slots) :].equal(new_slots), "slots must agree with the block tables")
            sequences.append((len(new_slots), all_slots))
        paged = SimpleNamespace(layers=self._layers(kv_cache), slots=slots, sequences=sequences, ranks=self._ranks)
        hidden = self._model.model(input_ids[None], position_ids=positions[None], use_cache=False, paged=paged)[0][0]
        if lm_head_indices is not None:
            indices = read("lm_head_indices", lm_head_indices, torch.int64, None)
            require(len(indices), "lm_head_indices must not be empty")
            hidden = hidden[indices]
        self.calls["prefill" if is_prefill else "decode"] += 1
        return to_npu(self._model.lm_head(hidden).to(self.dtype))

    def _layers(self, kv_cache):
        """Each tensor as [blocks, block size, ...], whatever its layout."""
        runner, first = self.runner, kv_cache[0][0]
        require(len(kv_cache) == runner.num_layers, "kv_cache must have a pair for each layer")
        identity = (first.data_ptr(), first.shape, id(first))
        if self._bound and self._bound[:2] == identity[:2]:
            require(self._bound == identity, "a fresh view of the same cache would make the model bind it again")
        self._bound = identity
        if is_310p():
            block = (math.ceil(runner.num_kv_heads * runner.head_size / 16), self.block_size, 16)
        else:
            block = (self.block_size, runner.num_kv_heads, runner.head_size)

        def blocks(tensor):
            require((torch_npu.get_npu_format(tensor) == NZ) == is_310p(), "the cache is NZ on a 310P, and only there")
            require(tensor.is_contiguous(), "the cache must be contiguous")
            host = read("kv_cache", tensor, self.dtype, len(first), *block)
            return host.transpose(1, 2) if is_310p() else host

        return [(blocks(key), blocks(value)) for key, value in kv_cache]


def _attend(module, query, key, value, attention_mask, scaling, paged, **_):
    query, key, value = (paged.ranks.own_heads(tensor[0].transpose(0, 1)) for tensor in (query, key, value))
    caches = paged.layers[module.layer_idx]
    size = caches[0].shape[1]
    for cache, new in zip(caches, (key, value), strict=True):
        cache[paged.slots // size, paged.slots % size] = new.reshape(-1, *cache.shape[2:]).to(cache.dtype)
    outputs = []
    for queries, (_, slots) in zip(query.split([new for new, _ in paged.sequences]), paged.sequences, strict=True):
        keys, values = (cache[slots // size, slots % size].reshape(-1, *key.shape[1:]) for cache in caches)
        outputs.append(causal_attention(queries, keys, values, scaling))
    return torch.cat(paged.ranks.gather(torch.cat(outputs)), 1)[None], None


transformers.AttentionInterface.register("callers_cache", _attend)


def checked_settings(do_sample, temperature, top_k, top_p, seeds):
    """Each row's settings. Like MindIE, it edits the caller's arrays."""
    arrays = (do_sample, temperature, top_k, top_p, seeds)
    for array, dtype in zip(arrays, (np.bool_, np.float32, np.int32, np.float32, np.int64), strict=True):
        require(array.dtype == dtype and array.shape == do_sample.shape, f"expected [B] of {dtype.__name__}")
    require((temperature > 0).all() and (top_k >= 0).all() and (seeds >= 0).all(), "a setting is below its range")
    require(((top_p >= 0) & (top_p <= 1)).all(), "top_p must lie in [0, 1]")
    rows = list(zip(*(array.tolist() for array in arrays), strict=True))
    temperature[:], top_k[:], top_p[:] = 1, 0, 1
    return rows


def choose(logits, rows=None):
    """Greedy without `rows`. Like MindIE, it spoils the logits, and answers -1 for those that are not numbers."""
    scores = read("logits", logits, logits.dtype, len(rows) if rows else None, None)
    token_ids = scores.argmax(-1).numpy()
    broken = scores.isnan().any(-1).numpy()
    for index, (do_sample, temperature, top_k, top_p, seed) in enumerate(rows or ()):
        if do_sample and not broken[index]:
            best, candidates = (scores[index].double() / temperature).topk(top_k or scores.shape[1])
            weights = best.softmax(-1)
            weights = weights[weights.cumsum(-1) - weights < top_p].numpy()
            token_ids[index] = candidates[np.random.default_rng(seed).choice(len(weights), p=weights / weights.sum())]
    scores.fill_(math.nan)
    return np.where(broken, -1, token_ids)
