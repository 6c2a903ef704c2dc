"""LoRA adapters, in whole steps. There are fewer slots than adapters, and the last adapter outgrows them."""

import json
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from crosswind.backend import Adapter, Setup
from crosswind.conformance.harness import Harness
from crosswind.conformance.requests import PLAIN, GenerationChecker
from crosswind.models.adapter_targets import adapter_targets
from crosswind.weights.adapters.files import CONFIG_FILE, WEIGHT_FILES, AdapterFiles

STRENGTH = 0.5
"""The size of an adapter's term beside the layer's own output."""


def check_adapters(harness: Harness) -> None:
    with harness.start() as running, tempfile.TemporaryDirectory(prefix="crosswind-check-") as root:
        run = GenerationChecker(harness, running)
        full = _write_adapter(Path(root, "full"), running.setup, rank=16)
        narrow = _write_adapter(Path(root, "narrow"), running.setup, rank=3, endings=("v_proj", "up_proj"))
        large = _write_adapter(Path(root, "large"), running.setup, rank=24)
        cases: dict[str, list[Adapter | None]] = {
            "one adapter": [full],
            "two adapters and the base model in one batch": [narrow, None, full, full, None, narrow],
            "a larger rank, and slots that change hands": [large, narrow, None, full],
            "the base model alone": [None, None],
        }
        for name, adapters in cases.items():
            with harness.case(name):
                requests = run.requests([13, 3, 90, 1, 40, 9][: len(adapters)], PLAIN, max_tokens=4)
                run.generate(
                    [request._replace(adapter=adapter) for request, adapter in zip(requests, adapters, strict=True)]
                )


def _write_adapter(folder: Path, setup: Setup, rank: int, endings: tuple[str, ...] = ("",)) -> Adapter:
    """As PEFT saves one, for the modules whose names end so."""
    random, tensors = np.random.default_rng(rank), {}
    for module, outputs, inputs in sorted(set(adapter_targets(setup.whole, setup.storage).values())):
        if module.endswith(endings):
            for factor, shape, gain in (("A", (rank, inputs), 1), ("B", (outputs, rank), STRENGTH)):
                matrix = random.standard_normal(shape) * gain / shape[1] ** 0.5
                tensors[f"base_model.model.{module}.lora_{factor}.weight"] = matrix.astype(np.float32)
    folder.mkdir()
    (folder / CONFIG_FILE).write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank}))
    save_file(tensors, folder / WEIGHT_FILES[0])
    return Adapter(folder.name, str(folder), AdapterFiles(folder).digest, rank)
