"""Decides whether an engine takes images. Whatever prevents it, the engine still serves text."""

from dataclasses import dataclass, replace
from typing import Any

from crosswind.backend import Capabilities, Executor, Feature, Vision
from crosswind.config_readers import Config, read_section, reading
from crosswind.engine.startup.chosen_model import ChosenModel
from crosswind.errors import UPGRADE_TRANSFORMERS, one_line
from crosswind.log import logger
from crosswind.models.vision.families import ALL_BUT_THE_TOWER, VISION_FAMILIES, VisionInfo, with_options
from crosswind.models.vision.processor import load_image_processor
from crosswind.weights.finding import ModelFiles, read_json


@dataclass(frozen=True)
class ChosenVision:
    vision: Vision | None = None
    info: VisionInfo | None = None
    why_not: str = "This model takes no images."

    def within(self, max_model_len: int, max_step_tokens: int) -> "ChosenVision":
        if self.vision is None:
            return self
        max_tokens = min(self.vision.max_tokens, max_model_len)
        if self.vision.bidirectional_layers and max_tokens > max_step_tokens:
            return text_only(f"An image must fit in one step. Raise max_num_batched_tokens to at least {max_tokens}.")
        return replace(self, vision=replace(self.vision, max_tokens=max_tokens))


def choose_vision(model: ChosenModel, capabilities: Capabilities) -> ChosenVision:
    """`model` still has the windows that hold the whole context."""
    config, files, model_type = model.config, model.files, model.files.config["model_type"]
    if not files.config.get("vision_config"):
        return ChosenVision()
    if not config.takes_images:
        return ChosenVision(why_not="The engine was started without images, by language_model_only or a limit of 0.")
    if model_type not in VISION_FAMILIES:
        return text_only(f"Crosswind does not run the vision tower of {model_type}.")
    if model.architecture != "decoder" or capabilities.own_family:
        return text_only("Images need Crosswind's own decoder, and the model runs on other code here.")
    try:
        stored = _processor_settings(files)
    except ValueError as error:
        return text_only(str(error))
    options = config.mm_processor_kwargs
    with reading("the image processor's settings" if not options else "mm_processor_kwargs"):
        try:
            settings = with_options(model_type, stored, options)
        except ValueError as error:
            if options:  # the user's own mistake must not pass as a warning
                raise
            return text_only(str(error))
    try:
        with reading("config.json"):
            vision = VISION_FAMILIES[model_type].describe(files.config, settings, model.spec)
    except ValueError as error:
        return text_only(str(error))
    for feature in (Feature.MEDIA, *[Feature.BIDIRECTIONAL_IMAGES] * bool(vision.bidirectional_layers)):
        if feature not in capabilities.features:
            return text_only(f"This backend does not support {feature.value}.")
    return ChosenVision(vision, VisionInfo(files.folder.absolute(), files.config, settings))


def fetch_tower(chosen: ChosenVision, files: ModelFiles) -> ChosenVision:
    """Download the shards that hold only the tower."""
    try:
        if chosen.vision:
            files.fetch_weights(skipped=ALL_BUT_THE_TOWER)
    except ValueError as error:
        return text_only(str(error))
    return chosen


def load_tower(chosen: ChosenVision, executor: Executor[Any]) -> ChosenVision:
    if chosen.info is None:
        return chosen
    try:
        load_image_processor(chosen.info)  # or the front end would fail at it, after the engine has started
    except Exception as error:  # transformers raises all kinds
        reason = f"The image processor did not load ({one_line(error):.300})."
        return text_only(f"{reason} A newer transformers may load it: run `{UPGRADE_TRANSFORMERS}`.")
    try:
        logger.info("The vision tower has %.2f GiB of weights.", executor.load_tower() / 2**30)
    except ValueError as error:
        executor.unload_tower()  # another rank may have loaded it
        return text_only(f"The vision tower did not load. {error}")
    return chosen


def text_only(reason: str) -> ChosenVision:
    logger.warning("The model serves text only. %s To ask for text only, set language_model_only.", reason)
    return ChosenVision(why_not=f"This engine takes no images. {reason}")


def _processor_settings(files: ModelFiles) -> Config:
    """In the order in which transformers looks for them."""
    if (path := files.find("processor_config.json")) and (nested := read_section(read_json(path), "image_processor")):
        return nested
    if path := files.find("preprocessor_config.json"):
        return read_json(path)
    raise ValueError("The checkpoint has no preprocessor_config.json.")
