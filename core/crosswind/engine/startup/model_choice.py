"""Decides, from a checkpoint's small files, what will run it, and whether it generates or embeds."""

from dataclasses import dataclass, field, replace

from crosswind.backend import DecoderSpec, Family, Pooling, Storage, WeightFormat
from crosswind.backend.registry import Registry
from crosswind.backend.setup import Architecture
from crosswind.config import EngineConfig
from crosswind.log import logger
from crosswind.models.encoder import kinds
from crosswind.models.pooling_config import PoolingConfig, has_pooling_config, read_pooling_config
from crosswind.models.settings import names, section
from crosswind.vllm_options import NGRAM
from crosswind.weights.finding import ModelFiles, Unreachable, read_json

TASK_HEADS = ("Classification", "QuestionAnswering", "MultipleChoice")
LONGEST_DEFAULT = 1 << 20  # rows and rotary tables are made for max_model_len before the cache is sized


@dataclass(frozen=True)
class Model:
    """Most fields are `Setup`'s."""

    config: EngineConfig
    files: ModelFiles
    architecture: Architecture
    spec: DecoderSpec
    storage: Storage = field(default_factory=lambda: Storage({}))
    windows: tuple[int | None, ...] = ()
    weight_format: WeightFormat | None = None
    pooling: Pooling | None = None
    max_length: int | None = None
    """The most tokens that an embedding model is meant to see."""

    @property
    def default_length(self) -> int:
        return min(self.max_length or LONGEST_DEFAULT, self.spec.max_positions)

    def within(self, length: int) -> "Model":
        """A window that holds the whole context is as good as none, and asks nothing of the backend."""
        window, *windows = (size if size and size < length else None for size in (self.spec.window, *self.windows))
        return replace(self, spec=replace(self.spec, window=window), windows=tuple(windows))


def choose_model(config: EngineConfig, registry: Registry) -> Model:
    files = ModelFiles(config)
    model_type = files.config.get("model_type")
    if not isinstance(model_type, str):
        raise ValueError(f"The config.json of {config.model} must give model_type as a string, not {model_type!r}.")
    weight_format = files.weight_format(registry.weight_formats)
    is_encoder = model_type in kinds.KINDS
    recipe = config.embeds is not False and has_pooling_config(files, must_know=is_encoder or bool(config.embeds))
    embeds = bool(config.embeds) or recipe
    is_native = is_encoder or (model_type in registry.families and config.model_impl != "transformers")
    if (embeds or is_encoder) and is_native and _has_own_trunk(files):
        raise ValueError(
            f"{config.model} embeds with code of its own, which may differ from a plain {model_type}, often by "
            "attending both ways. If it does not, pass hf_overrides={'auto_map': None}."
        )
    if is_encoder:
        model = _encoder(config, files)
    elif files.config.get("is_causal") is False:
        raise ValueError(f"{config.model} is a decoder whose attention is not causal, which Crosswind does not run.")
    elif is_native:
        model = _decoder(config, files, registry.families[model_type], embeds)
    else:
        model = _through_transformers(config, files, registry, embeds)
    if embeds or is_encoder:
        pooling, max_length = read_pooling_config(files, model.spec.hidden_size) if recipe else _default_recipe(model)
        whole_prompts = pooling.whole_prompts or is_encoder
        model = replace(model, pooling=replace(pooling, whole_prompts=whole_prompts), max_length=max_length)
    return replace(model, weight_format=weight_format)


def choose_draft(target: Model, registry: Registry) -> Model | None:
    config = target.config
    if config.speculative_model and target.pooling:
        raise ValueError(
            f"{config.model} is set up to embed, so there is nothing to draft. Leave out speculative_model."
        )
    if config.speculative_model in (None, NGRAM):
        return None
    draft = choose_model(config.for_draft(), registry)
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
    """False if it cannot be told. A draft with the wrong tokens costs speed, and never changes the output."""
    try:
        paths = [files.find("tokenizer.json") for files in models]
    except Unreachable:
        return False
    vocabularies = [section(read_json(path), "model").get("vocab") for path in paths if path]
    return any(vocabulary != vocabularies[0] for vocabulary in vocabularies)


def _has_own_trunk(files: ModelFiles) -> bool:
    """ChatGLM names its causal model as `AutoModel` too, and that one its family reproduces."""
    classes = section(files.config, "auto_map")
    return classes.get("AutoModel") not in (None, classes.get("AutoModelForCausalLM"))


def _encoder(config: EngineConfig, files: ModelFiles) -> Model:
    if config.embeds is False:
        raise ValueError(f"{config.model} is an encoder: it embeds text, and cannot generate any.")
    if config.model_impl == "transformers":
        raise ValueError(f"{config.model} is an encoder, and model_impl='transformers' is for causal models.")
    heads = [name for name in names(files.config, "architectures") if name.endswith(TASK_HEADS)]
    if heads and not config.embeds:
        raise ValueError(
            f"{config.model} is a {heads[0]}, and Crosswind neither classifies nor ranks. "
            "To embed with the encoder under that head, pass runner='pooling'."
        )
    return Model(config, files, "encoder", kinds.describe_encoder(files.config).sizes)


def _decoder(config: EngineConfig, files: ModelFiles, family: Family, embeds: bool) -> Model:
    try:
        spec, storage = family.describe(files.config), family.storage
    except ValueError as error:
        raise ValueError(f"{error} If transformers runs the model as it is, try model_impl='transformers'.") from None
    if embeds:  # such a model is often saved without its head, and then also without the prefix of the other names
        trunk = storage.modules["embedding"][0].partition(".")[0] + "."
        heads = tuple(f"{name}.weight" for name in storage.modules.get("head", ()))
        spec = replace(spec, tied_head=True)
        storage = replace(storage, optional_prefix=trunk, ignored=(*storage.ignored, *heads))
    return Model(config, files, "decoder", spec, storage)


def _through_transformers(config: EngineConfig, files: ModelFiles, registry: Registry, embeds: bool) -> Model:
    model_type = files.config["model_type"]
    natives = f"The native decoders are {', '.join(sorted(registry.families))}; the encoders, {', '.join(kinds.KINDS)}."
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
    return Model(config, files, "transformers", spec, windows=windows)


def _default_recipe(model: Model) -> PoolingConfig:
    """As in vLLM."""
    is_encoder = model.architecture == "encoder"
    logger.info(
        "%s has no modules.json, so an embedding is the %s token's state, normalised.",
        model.config.model,
        "first" if is_encoder else "last",
    )
    return PoolingConfig(Pooling(model.spec.hidden_size, ("cls" if is_encoder else "lasttoken",)), None)
