"""What Huawei's fused ops compute, and every limit that their documents state. CANN's own checks are closed source.

The bodies take CPU tensors and return a list of results. They accept only the keywords that they model.
"""

import itertools
import math

import torch
from torch.nn import functional

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)
INDICES = (torch.int32, torch.int64)
CAUSAL_MASK = torch.ones(2048, 2048, dtype=torch.int8).triu(1)


class WrongCall(AssertionError):
    """Not a `RuntimeError`, which the backend might take for the device's refusal and work around."""


def require(condition, rule):
    if not condition:
        raise WrongCall(rule)


def causal_attention(query, keys, values, scale, pre_tokens=math.inf):
    """The queries [new tokens, heads, size] are the last of the sequence whose keys and values these are."""
    mask = {"is_causal": True}  # which spares the largest calls half of their work
    if len(query) < len(keys) or pre_tokens < len(keys):
        distances = torch.arange(len(keys) - len(query), len(keys))[:, None] - torch.arange(len(keys))
        mask = {"attn_mask": (distances >= 0) & (distances <= pre_tokens)}
    by_head = (tensor.float().transpose(0, 1)[None] for tensor in (query, keys, values))
    output = functional.scaled_dot_product_attention(*by_head, **mask, scale=scale, enable_gqa=True)
    return output[0].transpose(0, 1).to(query.dtype)


def fused_infer_attention_score(
    query,
    key,
    value,
    *,
    atten_mask=None,
    actual_seq_lengths=None,
    actual_seq_lengths_kv=None,
    block_table=None,
    num_heads=1,
    num_key_value_heads=0,
    scale=1.0,
    input_layout="BSH",
    sparse_mode=0,
    pre_tokens=2**31 - 1,
    next_tokens=2**31 - 1,
    block_size=0,
    query_rope=None,
    key_rope=None,
):
    require(input_layout == "TND" and query.ndim == 3, "the query must be [T, H, D], as layout TND")
    require(query.dtype in HALVES and query.dtype == key.dtype == value.dtype, "one 16-bit dtype for all three")
    require(query.is_contiguous() and key.is_contiguous() and value.is_contiguous(), "inputs must be contiguous")
    tokens, heads, head_size = query.shape
    kv_heads = num_key_value_heads or num_heads
    value_size, is_latent = head_size, query_rope is not None or key_rope is not None
    if is_latent:
        query, key, value = _join_rope_parts(query, key, value, query_rope, key_rope, kv_heads)
        head_size = query.shape[2]
    require(is_latent or head_size <= 256, "the head size must be at most 256")
    require(heads == num_heads <= 256, "num_heads must be the query's, and at most 256")
    require(heads % kv_heads == 0, "each KV head must serve the same number of query heads")
    require(is_latent or heads // kv_heads <= 64, "a KV head may serve at most 64 query heads")
    require(block_size == 128, "block_size must be 128")
    require(key.shape == value.shape and key.shape[1:] == (128, kv_heads * head_size), "caches must be [NB, BS, Hk*D]")
    require(key.shape[2] <= 65535, "Hk*D must be at most 65535")
    if is_latent and tokens == len(actual_seq_lengths or []):
        require(sparse_mode == 0 and atten_mask is None, "a latent decode takes sparse_mode 0 and no mask")
    else:
        require(sparse_mode in (3, 4), "only sparse_mode 3 and 4 align the mask with the last key")
        require(sparse_mode == 3 or (pre_tokens >= 0 and next_tokens == 0), "a causal band ends at the query's own key")
        require(atten_mask is not None and atten_mask.dtype == torch.int8, "the mask must be int8")
        require(atten_mask.shape == CAUSAL_MASK.shape, "the mask must be [2048, 2048]")
        require(atten_mask.view(torch.int64).equal(CAUSAL_MASK.view(torch.int64)), "1 means above the diagonal")
    require(block_table is not None and block_table.dtype == torch.int32, "the block table must be int32")
    ends, lengths = actual_seq_lengths or [], actual_seq_lengths_kv or []
    require(block_table.ndim == 2 and len(ends) == len(lengths) == len(block_table), "the lengths must agree on B")
    require(1 <= len(ends) <= 4096, "B must be from 1 to 4096")
    spans = list(itertools.pairwise([0, *ends]))
    require(ends[-1] == tokens and all(start < end for start, end in spans), "query lengths must be a running sum")
    require(max(lengths) <= 262144, "a context must be at most 262144 tokens")
    counts = [math.ceil(length / block_size) for length in lengths]
    require(max(counts) <= block_table.shape[1], "the block table must be as wide as the longest sequence")
    require(sum(counts) <= len(key), "NB must be at least the sum of the sequences' block counts")
    require(block_table.min() >= 0 and block_table.max() < len(key), "block ids must lie in [0, NB)")

    outputs, reach = [], pre_tokens if sparse_mode == 4 else math.inf
    for (start, end), length, count, table in zip(spans, lengths, counts, block_table, strict=True):
        require(end - start <= length, "a KV length must include the new tokens")
        keys, values = (cache[table[:count]].view(-1, kv_heads, head_size)[:length] for cache in (key, value))
        outputs.append(causal_attention(query[start:end], keys, values, scale, reach))
    return [torch.cat(outputs)[..., :value_size]]


def _join_rope_parts(query, key, value, query_rope, key_rope, kv_heads):
    """Latent attention, as the arguments of the ordinary kind."""
    require(query_rope is not None and key_rope is not None, "query_rope and key_rope go together")
    require(query.shape[1] in [2**power for power in range(8)], "latent heads must be a power of two up to 128")
    require(query.shape[2] == 512 and query_rope.shape == (*query.shape[:2], 64), "the query's parts are 512 and 64")
    require(kv_heads == 1 and key.shape[1:] == (1, 128, 512), "the latent cache must be [NB, 1, BS, 512]")
    require(key_rope.shape == (*key.shape[:3], 64), "key_rope must be [NB, 1, BS, 64]")
    require(value.data_ptr() == key.data_ptr(), "the latent cache is both key and value")
    require(query_rope.dtype == key_rope.dtype == query.dtype, "the RoPE parts must have the query's dtype")
    require(query_rope.is_contiguous() and key_rope.is_contiguous(), "the RoPE parts must be contiguous")
    joined = torch.cat([key, key_rope], 3)[:, 0]
    return torch.cat([query, query_rope], 2), joined, joined


def scatter_pa_kv_cache(key, value, key_cache, value_cache, slot_mapping, *, cache_mode="PA_NZ"):
    require(cache_mode == "Norm", "a row-major cache needs cache_mode='Norm'")
    require(slot_mapping.dtype in INDICES and slot_mapping.shape == key.shape[:1], "slots must be [T] integers")
    require(key.shape[:2] == value.shape[:2], "keys and values may differ only in their head size")
    require(key_cache.shape[:3] == value_cache.shape[:3], "the caches may differ only in their head size")
    require(key_cache.shape[1] == 128, "the block size must be 128")
    require(len(slot_mapping.unique()) == len(slot_mapping), "no slot may occur twice")
    for new, cache in ((key, key_cache), (value, value_cache)):
        require(new.ndim == 3 and cache.shape[2:] == new.shape[1:], "[T, Hk, D] goes into [NB, BS, Hk, D]")
        require(new.is_contiguous() and cache.is_contiguous(), "inputs must be contiguous")
        require(new.dtype == cache.dtype, "keys and values must have the cache's dtype")
        slots = cache.flatten(0, 1)
        require(slot_mapping.min() >= 0 and slot_mapping.max() < len(slots), "slots must lie in [0, NB*BS)")
        slots[slot_mapping] = new


def rms_norm(x, gamma, epsilon=1e-6):
    require(2 <= x.ndim <= 8 and x.numel(), "the input must have 2 to 8 dimensions, and not be empty")
    require(x.dtype in FLOATS and gamma.dtype == x.dtype, "input and gamma must share a float dtype")
    require(gamma.shape == x.shape[-1:], "gamma must match the last dimension")
    reciprocal = 1 / (x.float().pow(2).mean(-1, keepdim=True) + epsilon).sqrt()
    return [(x * reciprocal * gamma).to(x.dtype), reciprocal]


def swiglu(x, dim=-1):
    require(x.dtype in FLOATS and x.shape[dim] % 2 == 0, "the input must be floats that split in two")
    require(x.is_contiguous() and x.numel(), "the input must be contiguous, and not empty")
    first, second = x.float().chunk(2, dim)
    return [(first * first.sigmoid() * second).to(x.dtype)]


def mrope(positions, query, key, cos_sin_cache, head_size, *, mrope_section=None, rotary_mode="half"):
    require(mrope_section == [0, 0, 0] and rotary_mode == "half", "plain RoPE is section [0, 0, 0] in mode 'half'")
    require(positions.dtype in INDICES and positions.ndim == 1, "positions must be [T] integers")
    require(query.ndim == key.ndim == 2 and len(query) == len(key) == len(positions), "inputs must be [T, heads*D]")
    require(query.shape[1] % head_size == key.shape[1] % head_size == 0, "a row must hold whole heads")
    require(query.dtype in FLOATS and query.dtype == key.dtype == cos_sin_cache.dtype, "one dtype, the table's too")
    require(head_size % 32 == 0 and cos_sin_cache.shape[1:] == (head_size,), "the head size must be a multiple of 32")
    require(positions.min() >= 0 and positions.max() < len(cos_sin_cache), "positions must lie within the table")
    turns = torch.complex(*cos_sin_cache[positions, None].float().chunk(2, -1))
    turned = [torch.complex(*x.float().unflatten(1, (-1, head_size)).chunk(2, -1)) * turns for x in (query, key)]
    return [torch.cat([pairs.real, pairs.imag], -1).flatten(1).to(query.dtype) for pairs in turned]


def top_k_top_p(logits, p=None, k=None):
    require(logits.ndim == 2 and logits.dtype in FLOATS, "logits must be [B, V] floats")
    require(p is not None or k is not None, "p and k may not both be None")
    rising, order = logits.float().sort(stable=True)
    if k is not None:
        require(k.dtype == torch.int32 and k.shape == logits.shape[:1], "k must be [B] int32")
        require(k.min() >= 1 and k.max() <= logits.shape[1], "k must be from 1 to V")
        rising[rising < rising.gather(1, logits.shape[1] - k.long()[:, None])] = -math.inf
    if p is not None:
        require(p.dtype == logits.dtype and p.shape == logits.shape[:1], "p must be [B] in the logits' dtype")
        require(p.min() >= 0 and p.max() <= 1, "p must lie in [0, 1]")
        dropped = rising.softmax(-1).cumsum(-1) <= 1 - p[:, None]
        dropped[:, -1] = False
        rising[dropped] = -math.inf
    return [rising.scatter(1, order, rising).to(logits.dtype)]


def chunk_gated_delta_rule(query, key, value, *, beta, initial_state, actual_seq_lengths, scale, g):
    require(initial_state.dtype == torch.bfloat16, "all but g must be bfloat16, the state too")
    require(initial_state.is_contiguous() and len(initial_state) == len(actual_seq_lengths), "one state a sequence")
    require(value.shape[1] <= 64, "Nv must be at most 64")
    require(max(query.shape[2], value.shape[2]) <= 128, "Dk and Dv must be at most 128")
    states = initial_state.float()
    return [_gated_delta_rule(query, key, value, states, beta, actual_seq_lengths, scale, g), states.bfloat16()]


def recurrent_gated_delta_rule(query, key, value, state, *, beta, scale, actual_seq_lengths, ssm_state_indices, g):
    """As in CANN's source. The wheel's own documents are older, and name only a state in bfloat16."""
    require(state.dtype == torch.float32, "only a state in float32 is modelled")
    require(state[0, 0].is_contiguous(), "the state may have gaps only along its first two axes")
    require(len(query) <= len(state), "T must be at most BlockNum")
    require(value.shape[1] <= 256 and max(query.shape[2], value.shape[2]) <= 256, "Nv, Dk and Dv must be at most 256")
    require((actual_seq_lengths == 1).all(), "only one token of each sequence is modelled")
    slots = ssm_state_indices.tolist()
    require(ssm_state_indices.dtype == torch.int32 and len(slots) == len(query), "the indices must be [T] int32")
    require(min(slots) >= 0 and max(slots) < len(state), "the indices must lie in [0, BlockNum)")
    return [_gated_delta_rule(query, key, value, [state[slot] for slot in slots], beta, actual_seq_lengths, scale, g)]


def _gated_delta_rule(query, key, value, states, beta, actual_seq_lengths, scale, g):
    """Token by token and in place, as the documents define it. They keep g above -1, which trained models do not."""
    tensors = query, key, value, beta
    require(all(each.dtype == torch.bfloat16 for each in tensors), "query, key, value and beta must be bfloat16")
    require(all(each.is_contiguous() and each.numel() for each in (*tensors, g)), "inputs must be contiguous")
    (tokens, key_heads, key_size), (_, heads, value_size) = query.shape, value.shape
    require(key.shape == query.shape and len(value) == tokens, "query and key must be [T, Nk, Dk]")
    require(heads % key_heads == 0, "Nv must be a multiple of Nk")
    require(g.dtype == torch.float32 and g.shape == beta.shape == (tokens, heads), "g and beta must be [T, Nv]")
    require(not (g > 0).any() and not (torch.cat([query, key]).abs() > 1).any(), "q and k are normalised, and g <= 0")
    lengths = actual_seq_lengths.tolist()
    require(actual_seq_lengths.dtype == torch.int32, "the lengths must be int32")
    require(min(lengths) > 0 and sum(lengths) == tokens, "the lengths must add up to T")
    require(states[0].shape == (heads, value_size, key_size), "the state must be [B, Nv, Dv, Dk]")
    query, key = (each.float().repeat_interleave(heads // key_heads, 1)[..., None] for each in (query, key))
    outputs = []
    for token, state in enumerate(state for state, length in zip(states, lengths, strict=True) for _ in range(length)):
        state *= g[token, :, None, None].exp()
        state += beta[token, :, None, None] * (value[token, ..., None] - state @ key[token]) * key[token].mT
        outputs.append((state @ query[token] * scale)[..., 0])
    return torch.stack(outputs).bfloat16()


BODIES = {
    f"npu::npu_{body.__name__}": body
    for body in (
        fused_infer_attention_score,
        scatter_pa_kv_cache,
        rms_norm,
        swiglu,
        mrope,
        top_k_top_p,
        chunk_gated_delta_rule,
        recurrent_gated_delta_rule,
    )
}
