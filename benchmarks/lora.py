"""What LoRA costs: `python benchmarks/lora.py benchmarks/models/llama3-8b mixed`.

One engine with random weights runs the workload twice: on the base model, and with the requests taking random adapters
in turn, each on all seven projections. It prints one line of JSON for each workload.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file

from crosswind import LLM, LoRARequest, SamplingParams
from crosswind.entrypoints.bench.workloads import workload


def write_adapter(folder: Path, config: dict[str, int], rank: int) -> None:
    hidden, inner, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    head_size = config.get("head_dim") or hidden // heads
    queries, keys = heads * head_size, config["num_key_value_heads"] * head_size
    shapes = {"self_attn.q_proj": (queries, hidden), "self_attn.o_proj": (hidden, queries)}
    shapes |= {"self_attn.k_proj": (keys, hidden), "self_attn.v_proj": (keys, hidden)}
    shapes |= {"mlp.gate_proj": (inner, hidden), "mlp.up_proj": (inner, hidden), "mlp.down_proj": (hidden, inner)}
    tensors = {}
    for layer in range(config["num_hidden_layers"]):
        for name, (outputs, inputs) in shapes.items():
            for factor, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
                key = f"base_model.model.model.layers.{layer}.{name}.lora_{factor}.weight"
                tensors[key] = (0.02 * torch.randn(shape)).half()
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank}))


def rate(llm: LLM, name: str, adapters: list[LoRARequest | None]) -> float:
    prompts, lengths = zip(*workload(name), strict=True)
    params = [SamplingParams(temperature=0, max_tokens=length, ignore_eos=True) for length in lengths]
    chosen = [adapters[index % len(adapters)] for index in range(len(prompts))]
    llm.reset_prefix_cache()
    began = time.perf_counter()
    llm.generate(prompts, params, use_tqdm=False, lora_request=chosen)
    return sum(lengths) / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a folder with the config.json of a Llama or a Qwen")
    parser.add_argument("workloads", nargs="+")
    parser.add_argument("--adapters", type=int, default=8)
    parser.add_argument("--rank", type=int, default=16)
    args = parser.parse_args()
    options = {
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "max_loras": args.adapters,
        "max_lora_rank": args.rank,
    }
    with tempfile.TemporaryDirectory() as scratch, LLM(args.model, enable_lora=True, **options) as llm:
        adapters: list[LoRARequest | None] = []
        for number in range(1, args.adapters + 1):
            write_adapter(Path(scratch, str(number)), json.loads((args.model / "config.json").read_text()), args.rank)
            adapters.append(LoRARequest(str(number), number, f"{scratch}/{number}"))
        rate(llm, f"requests={args.adapters},prompt=100,output=10", adapters)  # loads them
        for name in args.workloads:
            base, adapted = rate(llm, name, [None]), rate(llm, name, adapters)
            rates = {
                "base_tok_s": round(base, 1),
                "adapted_tok_s": round(adapted, 1),
                "share": round(adapted / base, 3),
            }
            print(json.dumps({"model": args.model.name, "workload": name} | rates), flush=True)


if __name__ == "__main__":
    main()
