"""Decides, from a checkpoint's small files, what will run it, and whether it generates or pools."""

from dataclasses import replace
from typing import NamedTuple

from crosswind.backend import DecoderSpec, Experts, Family, Feature
from crosswind.backend.registry import Registry
from crosswind.backend.spec_fields import check_subclass
from crosswind.config import EngineConfig
from crosswind.config_readers import read_names, read_section, reading
from crosswind.engine.startup.chosen_model import ChosenModel, without_windows
from crosswind.engine.startup.nearest_types import describe_nearest
from crosswind.engine.startup.pooling_choice import with_pooling
from crosswind.log import logger
from crosswind.models.classifier_config import is_classifier
from crosswind.models.encoder.families import ENCODERS, describe_encoder
from crosswind.models.pooling_config import has_pooling_config
from crosswind.vllm_options import NGRAM
from crosswind.weights.finding import ModelFiles, Unreachable, read_json

TASK_HEADS = ("Classification", "QuestionAnswering", "MultipleChoice")


class BackendSupport(NamedTuple):
    contract_version: int
    features: frozenset[Feature]
    own_family: Family | None


def choose_model(config: EngineConfig, files: ModelFiles, registry: Registry, backend: BackendSupport) -> ChosenModel:
    model_type = files.config.get("model_type")
    if not isinstance(model_type, str):
        raise ValueError(f"The config.json of {config.model} must give model_type as a string, not {model_type!r}.")
    is_encoder = model_type in ENCODERS and model_type not in registry.families
    has_config = config.embeds is not False and has_pooling_config(files, must_know=is_encoder or bool(config.embeds))
    classifies = config.pooling_task == "classify"
    if config.embeds is not False and not config.pooling_task:
        classifies = is_classifier(files, has_config)
    embeds = bool(config.embeds) or has_config or classifies
    if is_encoder:
        model = _encoder(config, files, classifies)
    elif files.config.get("is_causal") is False:
        raise ValueError(f"{config.model} is a decoder whose attention is not causal, which Crosswind does not run.")
    else:
        model = _causal_model(config, files, registry, backend, embeds)
    if embeds or is_encoder:
        model = with_pooling(model, has_config, classifies)
    # The format comes last, since another quantisation is no remedy for a type that is refused.
    return replace(model, weight_format=None if backend.own_family else files.weight_format(registry.weight_formats))


def choose_draft(target: ChosenModel, registry: Registry, backend: BackendSupport) -> ChosenModel | None:
    config = target.config
    if config.speculative_model and target.pooling:
        raise ValueError(
            f"{config.model} is set up to embed, so there is nothing to draft. Leave out speculative_model."
        )
    if config.speculative_model in (None, NGRAM):
        return None
    draft_config = config.for_draft()
    draft = choose_model(draft_config, ModelFiles(draft_config), registry, backend)
    if Feature.GATED_DELTA in draft.spec.features:
        raise ValueError(
            f"The draft model {config.speculative_model} has recurrent layers, whose state cannot be rolled back past "
            f"rejected drafts. Choose a draft model with attention only, or {NGRAM!r}."
        )
    if draft.spec.vocab_size != target.spec.vocab_size:
        difference = f"it has {draft.spec.vocab_size} tokens, not {target.spec.vocab_size}"
    elif _tokens_differ(draft.files, target.files):
        difference = "the two tokenizer.json files give ids to different tokens"
    else:
        return draft
    raise ValueError(
        f"The draft model {config.speculative_model} has another vocabulary than {config.model}: {difference}. "
        f"Choose a draft with the same vocabulary, or {NGRAM!r}."
    )


def _tokens_differ(*models: ModelFiles) -> bool:
    """False if the files are not there. A draft with the wrong tokens costs speed, and never changes the output."""
    try:
        paths = [files.find("tokenizer.json") for files in models]
    except Unreachable:
        return False
    vocabularies = [read_section(read_json(path), "model").get("vocab") for path in paths if path]
    return any(vocabulary != vocabularies[0] for vocabulary in vocabularies)


def _refuse_own_embedding_code(config: EngineConfig, files: ModelFiles) -> None:
    """ChatGLM names its causal model as `AutoModel` too, and its family reproduces that one."""
    with reading("config.json"):
        classes = read_section(files.config, "auto_map")
    if classes.get("AutoModel") not in (None, classes.get("AutoModelForCausalLM")):
        raise ValueError(
            f"{config.model} embeds with code of its own, which may differ from a plain {files.config['model_type']}, "
            "often by attending both ways. If it does not, pass hf_overrides={'auto_map': None}."
        )


def _encoder(config: EngineConfig, files: ModelFiles, classifies: bool) -> ChosenModel:
    _refuse_own_embedding_code(config, files)
    if config.embeds is False:
        raise ValueError(f"{config.model} is an encoder: it embeds or classifies text, and cannot generate any.")
    if config.model_impl == "transformers":
        raise ValueError(f"{config.model} is an encoder, and model_impl='transformers' is for causal models.")
    with reading("config.json"):
        heads = [name for name in read_names(files.config, "architectures") if name.endswith(TASK_HEADS)]
    if heads and not (config.embeds or classifies):
        raise ValueError(
            f"{config.model} is a {heads[0]}, and Crosswind does not run that head. "
            "To embed with the encoder under that head, pass runner='pooling'."
        )
    with reading("config.json"):
        spec = describe_encoder(files.config)
    return ChosenModel(config, files, "encoder", spec.sizes, spec.family.storage)


def _causal_model(
    config: EngineConfig, files: ModelFiles, registry: Registry, backend: BackendSupport, embeds: bool
) -> ChosenModel:
    """A model that ran through transformers before it had a family still does so wherever the family cannot run it."""
    family = registry.families.get(files.config["model_type"], backend.own_family)
    if family is None or config.model_impl == "transformers":
        return _through_transformers(config, files, registry, embeds)
    may_fall_back = config.model_impl == "auto" and Feature.TRANSFORMERS in backend.features
    if may_fall_back and family.since > 1 and _runs_own_code(config, files):
        try:
            return _through_transformers(config, files, registry, embeds)
        except ValueError as error:
            logger.warning("%s runs as a plain %s, without its own code. %s", config.model, family.model_type, error)
    try:
        model = _decoder(config, files, family, backend, embeds)
    except ValueError as error:
        if not (may_fall_back and family.since > 1):
            raise
        reason = str(error)
    else:
        lacking = model.spec.features - backend.features
        if not (may_fall_back and (family.since > backend.contract_version or any(each.since > 1 for each in lacking))):
            return model
        reason = f"This backend cannot run {family.model_type} natively."
    logger.info(reason)
    try:
        return _through_transformers(config, files, registry, embeds)
    except ValueError as error:
        raise ValueError(f"{reason} {error}") from error.__cause__


def _runs_own_code(config: EngineConfig, files: ModelFiles) -> bool:
    """Whether the user trusts a repository that changes one of transformers' models in a class of its own."""
    if not (config.trust_remote_code and "AutoModelForCausalLM" in read_section(files.config, "auto_map")):
        return False
    from crosswind.models.fallback.inspection import changes_known_model  # it imports transformers and torch

    return changes_known_model(files.config)


def _decoder(
    config: EngineConfig, files: ModelFiles, family: Family, backend: BackendSupport, embeds: bool
) -> ChosenModel:
    if embeds:
        _refuse_own_embedding_code(config, files)
    # Only LongRoPE depends on this option. Otherwise a family sees config.json as it is.
    options = {"max_model_len": config.max_model_len} if "long_factor" in repr(files.config) else {}
    try:
        with reading("config.json"):
            spec = family.describe(files.config | options)
        storage = family.storage_for(spec) if family.storage_for else family.storage
    except ValueError as error:
        hint = "" if family.since > 1 else " If transformers runs the model as it is, try model_impl='transformers'."
        raise ValueError(f"{error}{hint}") from None
    check_subclass(spec, DecoderSpec)
    if spec.experts:
        check_subclass(spec.experts, Experts)
    if Feature.MIXED_LAYERS in spec.features and not {Feature.MIXED_LAYERS, Feature.SLIDING_WINDOW} <= backend.features:
        # Within the smallest window, layers with and without one compute the same.
        longest = min(layer.mixer.window or spec.max_positions for layer in spec.layers)
        spec = replace(without_windows(spec, at_least=longest), max_positions=longest)
    return ChosenModel(config, files, "decoder", spec, storage)


def _through_transformers(config: EngineConfig, files: ModelFiles, registry: Registry, embeds: bool) -> ChosenModel:
    model_type = files.config["model_type"]
    natives = describe_nearest(model_type, registry.families, ENCODERS)
    if config.model_impl in ("native", "vllm"):
        raise ValueError(
            f"{config.model} is of model_type {model_type!r}, for which Crosswind has no family. {natives}"
        )
    from crosswind.models.fallback.inspection import inspect_model  # it imports transformers and torch

    try:
        spec, windows = inspect_model(config, files.config, embeds)
    except ValueError as error:
        raise ValueError(f"{error} {natives}") from error.__cause__
    logger.info("%s runs through transformers' modules, more slowly than a native family would.", config.model)
    return ChosenModel(config, files, "transformers", spec, windows=windows)
