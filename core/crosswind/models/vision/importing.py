"""Importing transformers' models takes seconds, so it runs on a thread while the language model's weights load."""

import importlib
import threading
from contextlib import suppress

from crosswind.config import EngineConfig
from crosswind.models.vision.families import VISION_FAMILIES
from crosswind.weights.finding import read_json, source_of

TRANSFORMERS_IMPORT = threading.Lock()
"""Its modules import each other in cycles, so two threads that import them at once may get half-made ones."""


def import_transformers(model_type: str) -> None:
    """Also waits for a thread that is importing. A failure is reported later, where the modules are used."""
    with TRANSFORMERS_IMPORT, suppress(Exception):
        importlib.import_module("transformers.models.auto.image_processing_auto")
        importlib.import_module(f"transformers.models.{model_type}.modeling_{model_type}")


def start_importing(model_type: str) -> None:
    threading.Thread(target=import_transformers, args=(model_type,), name="crosswind-import").start()


def import_for_images(config: EngineConfig) -> None:
    """For a front end that waits for an engine's process, and would otherwise import only once that is ready."""
    with suppress(ValueError):  # the engine reports what is wrong with the model
        source = source_of(config.model, config.revision, config.download_dir)
        path = source.find("config.json") if config.takes_images else None
        if path and (model_type := str(read_json(path).get("model_type"))) in VISION_FAMILIES:
            import_transformers(model_type)
