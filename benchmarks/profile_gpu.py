"""Where a workload's time goes on the GPU: `python benchmarks/profile_gpu.py benchmarks/models/qwen3-0.6b mixed`.

With PDL kernels overlap, so their durations would add up to more than the run. Each is charged instead with the time by
which it ends after the one before it. The profiler slows the host, so "idle" is larger than without it.
"""

import argparse
from collections import Counter

from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from crosswind import LLM, SamplingParams
from crosswind.entrypoints.bench.workloads import workload


def run(llm: LLM, name: str, seed: int) -> None:
    prompts, lengths = zip(*workload(name, seed), strict=True)
    params = [SamplingParams(temperature=0, max_tokens=length, ignore_eos=True) for length in lengths]
    llm.generate(prompts, params, use_tqdm=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder with a config.json; the weights are random")
    parser.add_argument("workloads", nargs="+")
    args = parser.parse_args()
    with LLM(args.model, device="cuda", load_format="dummy", skip_tokenizer_init=True) as llm:
        for name in args.workloads:
            run(llm, name, seed=1)
            with profile(activities=[ProfilerActivity.CUDA]) as profiler:
                run(llm, name, seed=0)
            events = [e for e in profiler.profiler.kineto_results.events() if e.device_type() == DeviceType.CUDA]
            events.sort(key=lambda event: event.start_ns())
            charged, now = Counter[str](), events[0].start_ns()
            for event in events:
                kernel = "cuBLAS" if event.name().startswith("nvjet") else event.name()[:40]
                charged["idle"] += max(0, event.start_ns() - now)
                charged[kernel] += max(0, event.end_ns() - max(now, event.start_ns()))
                now = max(now, event.end_ns())
            print(f"{name}: {charged.total() / 1e9:.3f} s")
            for kernel, nanoseconds in charged.most_common(12):
                print(f"  {nanoseconds / 1e9:7.3f} s  {kernel}")


if __name__ == "__main__":
    main()
