"""How far the process's memory rises while a checkpoint loads on the CPU, mapped pages included. Needs Linux.

python benchmarks/loading.py MODEL [QUANTIZATION]
"""

import json
import re
import sys
import time
from pathlib import Path

from crosswind.config import EngineConfig
from crosswind.engine.startup import prepare
from crosswind.runtime import load_modules
from crosswind.weights.finding import weight_files

MIB = 1 << 20


def status_mib(key: str) -> float:
    return int(re.findall(rf"{key}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) / 1024


def main(model: str, quantization: str | None = None) -> None:
    setup = prepare(EngineConfig.from_options(model=model, device="cpu", quantization=quantization)).setup
    before, began = status_mib("VmRSS"), time.perf_counter()
    modules = list(load_modules(setup))
    figures = {
        "seconds": time.perf_counter() - began,
        "peak_mib": status_mib("VmHWM") - before,
        "weights_mib": sum(module.weight.nbytes for module in modules) / MIB,
        "largest_shard_mib": max(shard.stat().st_size for shard in weight_files(setup.folder, "auto")) / MIB,
    }
    print(json.dumps({name: round(value, 1) for name, value in figures.items()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
