"""The paced backend as an accelerator that Ray takes for a GPU. Each executor records where it was loaded."""

import json
import os
import threading
from dataclasses import dataclass
from pathlib import Path

from crosswind.backend import Capabilities, Feature, Unusable, hookimpl, option
from crosswind.backend.features import CONTRACT_VERSION
from tests.support.paced import PacedBackend, PacedExecutor, PacedOptions

VISIBLE = "CUDA_VISIBLE_DEVICES"
NUM_CARDS = 4


def install_cards(folder):
    """A process with this folder on its path finds the device `card`."""
    installed = Path(folder, "card-0.dist-info")
    installed.mkdir()
    (installed / "METADATA").write_text("Metadata-Version: 2.1\nName: card\nVersion: 0\n")
    (installed / "entry_points.txt").write_text("[crosswind]\ncard = tests.support.cards\n")


def take_records(model):
    """One for each executor that has loaded this model since the last call, in the order of their cards."""
    paths = list(Path(model).glob("loaded-*"))
    records = [json.loads(path.read_text()) for path in paths]
    for path in paths:
        path.unlink()
    return sorted(records, key=lambda record: record["card"])


@dataclass(frozen=True)
class CardOptions:
    card_step_ms: float = option(2.0, "What every step takes.")


class CardExecutor(PacedExecutor):
    """It cannot load while the model's folder has a file named `broken`, and hangs once for one named `hang`."""

    ray_resource = "GPU"
    visible_devices = VISIBLE

    def __init__(self, setup):
        super().__init__(setup)
        self._setup, self._options = setup, PacedOptions(setup.options.card_step_ms)

    def load(self):
        if (self._setup.folder / "broken").exists():
            raise ValueError("The card is broken.")
        if (hang := self._setup.folder / "hang").exists():
            hang.unlink()
            threading.Event().wait()
        card = os.environ.get(VISIBLE, "0").split(",")[self._setup.device_index]
        record = {"card": card, "pid": os.getpid(), "variables": dict(os.environ)}
        (self._setup.folder / f"loaded-{os.getpid()}").write_text(json.dumps(record))

    def load_adapter(self, slot, adapter):
        (self._setup.folder / f"adapter-{os.getpid()}").write_text(adapter.name)

    def update_weight(self, name, tensor):
        (self._setup.folder / f"weight-{os.getpid()}").write_text(f"{name} {tensor.tolist()}")

    def check_weights(self, shapes):
        if shapes[0][0] == "wrong":
            raise ValueError("There is no such weight.")

    def check(self):
        pass


class CardBackend(PacedBackend):
    name = "card"
    contract_version = CONTRACT_VERSION
    automatic = accelerator = True
    options = CardOptions

    def probe(self):
        return Unusable("No card is visible.") if os.environ.get(VISIBLE) == "" else None

    def capabilities(self, options):
        devices = len(os.environ[VISIBLE].split(",")) if VISIBLE in os.environ else NUM_CARDS
        features = frozenset({Feature.LORA, Feature.TENSOR_PARALLELISM, Feature.WEIGHT_UPDATES})
        return Capabilities(steps_in_flight=2, features=features, devices=devices)

    def executor(self, setup):
        return CardExecutor(setup)


@hookimpl
def crosswind_backends():
    return [CardBackend()]
