"""Which of a model's modules can take LoRA. Needs no torch, so that adapters are checked where requests arrive."""

from crosswind.backend.adapter import Target
from crosswind.backend.family import Storage
from crosswind.backend.model import DecoderSpec


def adapted_linears(spec: DecoderSpec) -> dict[str, tuple[list[int], int]]:
    """For each of a layer's linears that has adapters: the outputs of its parts, and its inputs."""
    hidden, inner = spec.hidden_size, spec.intermediate_size
    queries, keys = spec.num_heads * spec.head_size, spec.num_kv_heads * spec.head_size
    linears = {"qkv": ([queries, keys, keys], hidden), "attention_out": ([hidden], queries)}
    if spec.experts is None:
        linears["gate_up"] = ([inner, inner] if spec.activation == "gated_silu" else [inner], hidden)
        linears["down"] = ([hidden], inner)
    return linears


def adapter_targets(spec: DecoderSpec, storage: Storage) -> dict[str, Target]:
    """By every name that an adapter may use. One trained on a model without its head leaves off the first word."""
    targets = {}
    for name, (part_outputs, inputs) in adapted_linears(spec).items():
        patterns = storage.modules[name]
        stored_outputs = part_outputs if len(patterns) > 1 else [sum(part_outputs)]
        for pattern, outputs in zip(patterns, stored_outputs, strict=True):
            for layer in range(spec.num_layers):
                module = pattern.format(layer)
                targets[module] = targets[module.partition(".")[2]] = Target(module, outputs, inputs)
    return targets
