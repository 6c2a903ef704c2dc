"""LoRA adapters, in whole steps. There are fewer slots than adapters, and the last adapter outgrows them."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from crosswind.backend import Adapter
from crosswind.backend.adapter import Target
from crosswind.conformance.harness import Harness
from crosswind.conformance.requests import PLAIN, GenerationChecker
from crosswind.models.adapter_targets import adapter_targets
from crosswind.weights.adapters.files import CONFIG_FILE, WEIGHT_FILES, AdapterFiles

STRENGTH = 0.5
"""The size of an adapter's term beside the layer's own output."""


def check_adapters(harness: Harness, vocabulary: bool = False) -> None:
    """With `vocabulary`, one adapter has LoRA on the embedding and the head, and another replaces them."""
    with harness.start() as running, tempfile.TemporaryDirectory(prefix="crosswind-check-") as root:
        run, setup = GenerationChecker(harness, running), running.setup
        targets = sorted(set(adapter_targets(setup.whole, setup.storage, vocabulary).modules.values()))
        projections = [target for target in targets if target.kind == "projection"]
        few = [target for target in projections if target.module.endswith(("v_proj", "up_proj"))]
        full = _write_adapter(Path(root, "full"), 16, targets)
        narrow = _write_adapter(Path(root, "narrow"), 3, few)
        large = _write_adapter(Path(root, "large"), 24, projections, [t for t in targets if t not in projections])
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


def _write_adapter(folder: Path, lora_rank: int, targets: Sequence[Target], replaced: Sequence[Target] = ()) -> Adapter:
    """As PEFT saves one, with LoRA on `targets`, and `replaced` as its `modules_to_save`."""
    random, tensors = np.random.default_rng(lora_rank), {}

    def add(name: str, shape: tuple[int, int], deviation: float) -> None:
        tensors[f"base_model.model.{name}"] = (random.standard_normal(shape) * deviation).astype(np.float32)

    for module, outputs, inputs, kind in targets:
        a, b = ("lora_embedding_A", "lora_embedding_B") if kind == "embedding" else ("lora_A.weight", "lora_B.weight")
        add(f"{module}.{a}", (lora_rank, inputs), 1 if kind == "embedding" else inputs**-0.5)
        add(f"{module}.{b}", (outputs, lora_rank), STRENGTH * lora_rank**-0.5)
    for module, outputs, inputs, kind in replaced:
        shape, deviation = ((inputs, outputs), 1) if kind == "embedding" else ((outputs, inputs), inputs**-0.5)
        add(f"{module}.weight", shape, deviation)
    folder.mkdir()
    config = {"r": lora_rank, "lora_alpha": lora_rank, "modules_to_save": [target.module for target in replaced]}
    (folder / CONFIG_FILE).write_text(json.dumps({"peft_type": "LORA", **config}))
    save_file(tensors, folder / WEIGHT_FILES[0])
    return Adapter(folder.name, str(folder), AdapterFiles(folder).digest, lora_rank)
