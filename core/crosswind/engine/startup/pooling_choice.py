"""Sets up a model that does not generate: how it is pooled, and a classifier's head."""

import re
from dataclasses import replace

from crosswind.backend import Pooling
from crosswind.engine.embeddings import Head
from crosswind.engine.startup.chosen_model import ChosenModel
from crosswind.log import logger
from crosswind.models.classifier import TokenHead
from crosswind.models.classifier_config import read_classifier_config
from crosswind.models.encoder.families import describe_encoder
from crosswind.models.pooling_config import read_pooling_config


def with_pooling(model: ChosenModel, has_modules: bool, classifies: bool) -> ChosenModel:
    """Without a modules.json, the state of an encoder's first token or a decoder's last is taken, as in vLLM."""
    is_encoder = model.architecture == "encoder"
    pooling = Pooling(model.spec.hidden_size, ("cls" if is_encoder else "lasttoken",), whole_prompts=is_encoder)
    if classifies:
        model = _with_classifier(model, pooling, has_modules)
    elif has_modules:
        pooling, max_length = read_pooling_config(model.files, model.spec.hidden_size)
        pooling = replace(pooling, whole_prompts=pooling.whole_prompts or is_encoder)
        model = replace(model, pooling=pooling, max_length=max_length)
    else:
        message = "%s has no modules.json, so an embedding is the %s token's state, normalised."
        logger.info(message, model.config.model, "first" if is_encoder else "last")
        model = replace(model, pooling=pooling)
    return _without_lm_head(model) if model.architecture == "decoder" else model


def load_head(model: ChosenModel) -> tuple[ChosenModel, Head | None]:
    """For a classifier it downloads the weights, and has the backend give the pooled states as they are."""
    if not (model.classifier and model.pooling):
        return model, None
    from crosswind.models.classifier_head import ClassifierHead  # it imports torch

    folder, sizes = model.files.fetch_weights(model.storage.skipped), (model.spec.vocab_size, model.spec.hidden_size)
    try:
        head = ClassifierHead(model.classifier, folder, model.config.load_format, *sizes)
    except ValueError as error:
        return _only_embedding(model, error), None
    token_types = model.architecture == "encoder" and describe_encoder(model.files.config).token_types > 1
    return replace(model, pooling=replace(model.pooling, normalise=False, token_types=token_types)), head


def _with_classifier(model: ChosenModel, pooling: Pooling, has_modules: bool) -> ChosenModel:
    """People pass runner='pooling' to score, as in vLLM, and also to embed with the model under the head."""
    embeds = model.config.runner == "pooling" and not model.config.pooling_task
    model = replace(model, pooling=pooling)
    try:
        read = read_classifier_config(model.files, has_modules, model.architecture, model.spec, model.storage)
    except ValueError as error:
        return _only_embedding(model, error)
    storage, head = model.storage, read.classifier.head
    if not isinstance(head, TokenHead):  # its tensors are downloaded, but are not for the backend
        names = [f"{layer.name}.{part}" for layer in head for part in ("weight", "bias")[: 1 + layer.has_bias]]
        skipped = storage.skipped and f"(?!{'|'.join(map(re.escape, names))})(?:{storage.skipped})"
        storage = replace(storage, ignored=(*storage.ignored, *names), skipped=skipped)
    return replace(
        model,
        storage=storage,
        pooling=replace(pooling, lower_case=read.lower_case),
        classifier=replace(read.classifier, embeds=embeds),
        max_length=None if embeds else read.max_length,
    )


def _only_embedding(model: ChosenModel, error: ValueError) -> ChosenModel:
    """A head that cannot run is an error, unless the user may only want to embed."""
    config = model.config
    if config.runner != "pooling" or config.pooling_task or model.files.config.get("classifier_from_token"):
        raise error
    logger.warning("%s will only embed, because its head cannot be used. %s", config.model, error)
    return replace(model, classifier=None)


def _without_lm_head(model: ChosenModel) -> ChosenModel:
    """Such a model is often saved without that head, and then also without the prefix of the other names."""
    storage = model.storage
    prefix = storage.modules["embedding"][0].partition(".")[0] + "."
    heads = tuple(f"{name}.weight" for name in storage.modules.get("head", ()))
    storage = replace(storage, optional_prefix=prefix, ignored=(*storage.ignored, *heads))
    return replace(model, spec=replace(model.spec, tied_head=True), storage=storage)
