"""An H100's limit in tokens a second: `python benchmarks/roofline.py benchmarks/models/llama3-8b single mixed`.

Prompts cost their operations. A decode step costs the greater of bytes and operations for the dense weights, the same
for the experts that uniform routing touches, and the same for the KV cache. Nothing overlaps, and a shared prefix is
read once. A recurrent state is read and written once a step, in float32.
"""

import argparse
import json
from pathlib import Path
from typing import Any

from crosswind.entrypoints.bench.workloads import read_shape, workload

BYTES_PER_S, FLOP_PER_S, FP8_FLOP_PER_S = 3.18e12, 683e12, 1216e12  # measured, and sustained
WEIGHT_BYTES = {None: 2, "fp8": 1, "awq": 0.52, "mxfp4": 0.53}


class Costs:
    """Weights are counts of parameters, summed over the layers."""

    def __init__(self, whole: dict[str, Any]) -> None:
        config = whole.get("text_config", whole)
        self.method = whole.get("quantization_config", {}).get("quant_method")
        hidden, layers = config["hidden_size"], config["num_hidden_layers"]
        period = config.get("sliding_window_pattern", 1)
        kinds = config.get("layer_types") or [
            "sliding_attention" if (number + 1) % period else "full_attention" for number in range(layers)
        ]
        self.full, self.sliding, linear = (kinds.count(f"{kind}_attention") for kind in ("full", "sliding", "linear"))
        self.window = config.get("sliding_window") or 0
        attention, self.key_bytes, self.prompt_flop, self.decode_flop = _attention(config)
        self.dense, self.state_bytes = (self.full + self.sliding) * attention, 0
        if linear:
            keys, values = (config[f"linear_num_{k}_heads"] * config[f"linear_{k}_head_dim"] for k in ("key", "value"))
            self.dense += linear * hidden * (2 * keys + 3 * values)
            self.state_bytes = linear * 8 * values * config["linear_key_head_dim"]

        self.experts = config.get("num_experts") or config.get("num_local_experts") or config.get("n_routed_experts", 0)
        self.chosen, inner = config.get("num_experts_per_tok", 0), config.get("intermediate_size", 0)
        sparse = layers - config.get("first_k_dense_replace", 0) if self.experts else 0
        self.expert = sparse * 3 * hidden * config.get("moe_intermediate_size", inner)
        self.dense += (
            3 * hidden * ((layers - sparse) * inner + sparse * config.get("shared_expert_intermediate_size", 0))
        )
        self.dense += self.expert * config.get("n_shared_experts", 0)
        self.head = hidden * config["vocab_size"]

    def linear_seconds(self, tokens: int, logits: int) -> float:
        rate = FP8_FLOP_PER_S if self.method == "fp8" else FLOP_PER_S
        dense_bytes = self.dense * WEIGHT_BYTES[None if self.method == "mxfp4" else self.method] + 2 * self.head
        dense = max(dense_bytes / BYTES_PER_S, 2 * tokens * self.dense / rate + 2 * logits * self.head / FLOP_PER_S)
        touched = self.experts and self.experts * (1 - (1 - self.chosen / self.experts) ** tokens)
        return dense + self.expert * max(
            touched * WEIGHT_BYTES[self.method] / BYTES_PER_S, 2 * tokens * self.chosen / rate
        )

    def keys_seen(self, length: int) -> int:
        return self.full * length + self.sliding * min(length, self.window)


def _attention(config: dict[str, Any]) -> tuple[int, int, int, int]:
    """A layer's weights, its bytes for a cached token, and its operations for a key in prefill and in decoding."""
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    if latent := config.get("kv_lora_rank"):
        rope, nope, value = config["qk_rope_head_dim"], config["qk_nope_head_dim"], config["v_head_dim"]
        query = config["q_lora_rank"]
        down = hidden * (query + latent + rope + heads * value)
        up = heads * (query * (nope + rope) + latent * (nope + value))
        return down + up, 2 * (latent + rope), 2 * heads * (nope + rope + value), 2 * heads * (2 * latent + rope)
    size, kv_heads = config.get("head_dim", hidden // heads), config["num_key_value_heads"]
    weights = hidden * size * ((2 + config.get("attn_output_gate", 0)) * heads + 2 * kv_heads)
    return weights, 4 * kv_heads * size, 4 * heads * size, 4 * heads * size


def limit(costs: Costs, name: str) -> float:
    """Prompt tokens for `prefill`, and otherwise output tokens."""
    shared = read_shape(name).prefix
    lengths = [(len(request.prompt_token_ids), request.max_tokens) for request in workload(name)]
    positions = [*range(shared), *(position for prompt, _ in lengths for position in range(shared, prompt))]
    seconds = costs.linear_seconds(len(positions), len(lengths))
    seconds += sum(map(costs.keys_seen, positions)) * costs.prompt_flop / FLOP_PER_S
    for step in range(1, max(output for _, output in lengths)):
        running = [prompt + step for prompt, output in lengths if output > step]
        keys = sum(map(costs.keys_seen, running))
        cache_bytes = (keys - costs.full * shared * (len(running) - 1)) * costs.key_bytes
        seconds += max(cache_bytes / BYTES_PER_S, keys * costs.decode_flop / FLOP_PER_S)
        seconds += costs.linear_seconds(len(running), len(running)) + len(running) * costs.state_bytes / BYTES_PER_S
    return sum(prompt if name == "prefill" else output for prompt, output in lengths) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="A folder with a config.json.")
    parser.add_argument("workloads", nargs="+", help="As for `crosswind bench`, with at most one shared prefix.")
    args = parser.parse_args()
    costs = Costs(json.loads((args.model / "config.json").read_text()))
    print(json.dumps({name: round(limit(costs, name)) for name in args.workloads}))


if __name__ == "__main__":
    main()
