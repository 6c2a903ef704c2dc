"""An `LLM` as one stage of a Ray Data pipeline: python examples/ray_data.py MODEL IN.parquet OUT_FOLDER --engines 2"""

import argparse

import ray

from crosswind import LLM, RequestOutput, SamplingParams


class Complete:
    """Ray makes one in each actor, so the model loads once for each device."""

    def __init__(self, model, device):
        self.llm = LLM(model, device=device)

    def __call__(self, batch):
        params = SamplingParams(temperature=0, max_tokens=32)
        outcomes = self.llm.generate(list(batch["prompt"]), params, use_tqdm=False, return_exceptions=True)
        # A bad row gets an error of its own, and does not fail the batch.
        batch["completion"] = [each.outputs[0].text if isinstance(each, RequestOutput) else "" for each in outcomes]
        batch["error"] = ["" if isinstance(each, RequestOutput) else str(each) for each in outcomes]
        return batch


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("input", help="Parquet, with a column called prompt.")
parser.add_argument("output")
parser.add_argument("--engines", type=int, default=1)
parser.add_argument("--device", choices=["cuda", "npu", "cpu"], default="cuda")
args = parser.parse_args()

one_device = {"cuda": {"num_gpus": 1}, "npu": {"resources": {"NPU": 1}}, "cpu": {"num_cpus": 1}}[args.device]
ray.data.read_parquet(args.input).map_batches(
    Complete,
    fn_constructor_args=(args.model, args.device),
    compute=ray.data.ActorPoolStrategy(size=args.engines),
    batch_size=1024,  # an engine is fastest when it has many rows at once
    **one_device,
).write_parquet(args.output)
