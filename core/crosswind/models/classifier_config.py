"""Reads a classifier's settings from config.json, and from the files that a CrossEncoder saves beside it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from crosswind.backend import DecoderSpec, Storage
from crosswind.checks import wrong
from crosswind.config_readers import Config, read_bool, read_choice, read_int, read_names, read_section, reading
from crosswind.log import logger
from crosswind.models.classifier import Classifier, HeadLayer, PairFormat, ScoreActivation, TokenHead
from crosswind.models.encoder.families import ENCODERS
from crosswind.models.pooling_config import TRANSFORMER_SETTINGS, read_max_length, read_modules, read_settings
from crosswind.weights.finding import ModelFiles

MAX_LABELS = 1 << 20
BY_PROBLEM_TYPE: Mapping[str, ScoreActivation] = {
    "regression": "identity",
    "single_label_classification": "softmax",
    "multi_label_classification": "sigmoid",
}
BY_CLASS: Mapping[str, ScoreActivation] = {
    "Identity": "identity",
    "Sigmoid": "sigmoid",
    "Softmax": "softmax",
    "Tanh": "tanh",
}
READ_HERE = ("transformer_task", "module_output_name", "processing_kwargs")
FIXED_SETTINGS = {key: value for key, value in TRANSFORMER_SETTINGS.items() if key not in READ_HERE}


class ClassifierConfig(NamedTuple):
    classifier: Classifier
    max_length: int | None
    """The most tokens that the model is meant to see."""
    lower_case: bool


def is_classifier(files: ModelFiles, has_modules: bool) -> bool:
    """A model that sentence-transformers saved for embedding is none, whatever it was made from."""
    kinds = [kind for kind, _ in read_modules(files)] if has_modules else []
    if "Pooling" in kinds:
        return False
    with reading("config.json"):
        has_head = any(name.endswith("ForSequenceClassification") for name in read_names(files.config, "architectures"))
    return has_head or "LogitScore" in kinds or bool(files.config.get("classifier_from_token"))


def read_classifier_config(
    files: ModelFiles, has_modules: bool, architecture: str, spec: DecoderSpec, storage: Storage
) -> ClassifierConfig:
    modules = dict(read_modules(files)) if has_modules else {"Transformer": ""}
    if list(modules) not in (["Transformer"], ["Transformer", "LogitScore"]) or modules["Transformer"]:
        raise ValueError(
            f"The modules.json in {files.folder} lists {', '.join(modules) or 'nothing'}. "
            "Crosswind classifies with a Transformer in the model's own folder, and perhaps LogitScore."
        )
    config, is_encoder = files.config, architecture == "encoder"
    settings = read_settings(files, "sentence_bert_config.json", FIXED_SETTINGS) if has_modules else {}
    saved = read_settings(files, "config_sentence_transformers.json", {}) if has_modules else {}
    head: tuple[HeadLayer, ...] | TokenHead
    padding_id = None
    with reading(f"the settings of {files.folder}"):
        if config.get("classifier_from_token") or "LogitScore" in modules:
            _check_token_head(architecture, spec)
            head = TokenHead(_matrix_names(spec, storage), *_scored_tokens(files, modules, spec.vocab_size))
            labels = _labels(config, 1 if head.difference else len(head.token_ids))
        else:
            _refuse_own_code(files)
            labels = _labels(config, None)
            head = _head_layers(config, is_encoder, spec.hidden_size, len(labels))
            padding_id = None if is_encoder else _padding_id(config)
        pair_format = _pair_format(config, settings, saved)
        classifier = Classifier(head, labels, _activation(config, saved, len(labels)), pair_format, padding_id)
        return ClassifierConfig(classifier, read_max_length(files, settings), read_bool(settings, "do_lower_case"))


def _refuse_own_code(files: ModelFiles) -> None:
    if "AutoModelForSequenceClassification" in read_section(files.config, "auto_map"):
        raise ValueError(
            f"The model in {files.folder} classifies with code of its own, which may differ from a plain "
            f"{files.config['model_type']}. If it does not, pass hf_overrides={{'auto_map': None}}."
        )


def _head_layers(config: Config, is_encoder: bool, hidden_size: int, num_labels: int) -> tuple[HeadLayer, ...]:
    if not is_encoder:
        return (HeadLayer("score", num_labels, has_bias=False),)
    dense, activation, output = ENCODERS[config["model_type"]].classifier
    return HeadLayer(dense, hidden_size, activation=activation), HeadLayer(output, num_labels)


def _padding_id(config: Config) -> int | None:
    padding_id = (read_section(config, "text_config") or config).get("pad_token_id")
    return padding_id if type(padding_id) is int else None


def _labels(config: Config, count: int | None) -> tuple[str, ...]:
    """transformers leaves both keys out for its default of two labels."""
    names = {str(index): str(name) for index, name in read_section(config, "id2label").items()}
    count = count or read_int(config, "num_labels", len(names) or 2, high=MAX_LABELS)
    names = names if len(names) == count else {}
    return tuple(names.get(str(index), f"LABEL_{index}") for index in range(count))


def _activation(config: Config, saved: Config, num_labels: int) -> ScoreActivation:
    name = saved.get("activation_fn")
    if not name and config.get("problem_type") is not None:
        activation = BY_PROBLEM_TYPE[read_choice(config, "problem_type", *BY_PROBLEM_TYPE)]
        return "sigmoid" if activation == "softmax" and num_labels == 1 else activation
    name = name or read_section(config, "sentence_transformers").get("activation_fn")
    if not (name := name or config.get("sbert_ce_default_activation_function")):
        return "sigmoid" if num_labels == 1 else "softmax"
    if not str(name).startswith("torch.nn.") or (short := str(name).rpartition(".")[2]) not in BY_CLASS:
        raise wrong("the activation function", f"one of torch.nn's {', '.join(BY_CLASS)}", name)
    return BY_CLASS[short]


def _pair_format(config: Config, settings: Config, saved: Config) -> PairFormat:
    """Most decoders inherit a chat template that is not meant for pairs, so it is used only if the files say so.

    With `classifier_from_token`, vLLM joins the texts as they are, and so its clients write the whole prompt.
    """
    processing = read_section(settings, "processing_kwargs")
    if processing.keys() - {"chat_template"}:
        raise wrong("processing_kwargs", "empty, or only for the chat template", processing)
    from_tokens = bool(config.get("classifier_from_token"))
    instruction = read_section(saved, "prompts").get(str(saved.get("default_prompt_name")))
    if "message" in read_section(settings, "modality_config") and not from_tokens:
        variables: dict[str, Any] = {"instruction": str(instruction)} if instruction else {}
        return PairFormat("template", {**read_section(processing, "chat_template"), **variables})
    if instruction:
        logger.warning("This model expects the instruction %r. Put it in the query, or in a template.", instruction)
    key = "use_pad_token" if "use_pad_token" in config else "use_sep_token"  # vLLM's older and newer names
    return PairFormat("separators" if read_bool(config, key, not from_tokens) else "concatenation", {})


def _check_token_head(architecture: str, spec: DecoderSpec) -> None:
    if architecture != "decoder" or spec.logit_soft_cap or spec.logit_scale != 1:
        raise ValueError(
            "Crosswind scores by the logits of tokens (classifier_from_token, LogitScore) only with a native decoder "
            "whose logits are neither capped nor scaled. Use a checkpoint that has a classifier's head."
        )


def _matrix_names(spec: DecoderSpec, storage: Storage) -> tuple[str, ...]:
    """As in the loader, a stored head is used even if config.json ties it to the embedding."""
    modules = ("head", "embedding") if spec.tied_head else ("head",)
    names = [
        name for key in modules for table in (storage.modules, storage.alternatives) for name in table.get(key, ())
    ]
    own = storage.optional_prefix or storage.modules["embedding"][0].partition(".")[0] + "."
    prefixes = (own, *storage.other_prefixes, "")
    spelt = (prefix + name[len(own) :] if name.startswith(own) else name for name in names for prefix in prefixes)
    return tuple(f"{name}.weight" for name in dict.fromkeys(spelt))


def _scored_tokens(files: ModelFiles, modules: Mapping[str, str], vocab_size: int) -> tuple[tuple[int, ...], bool]:
    """`TokenHead.token_ids` and `TokenHead.difference`."""
    if not (tokens := read_names(files.config, "classifier_from_token")):
        name, fixed = f"{modules['LogitScore']}/config.json", {"module_input_name": "causal_logits"}
        settings = read_settings(files, name, fixed, required=True)
        keys = ["true_token_id"] if settings.get("false_token_id") is None else ["false_token_id", "true_token_id"]
        return tuple(read_int(settings, key, low=0, high=vocab_size - 1) for key in keys), len(keys) == 2
    methods = ("from_2_way_softmax", "no_post_processing") if len(tokens) == 2 else ("no_post_processing",)
    difference = read_choice(files.config, "method", *methods) == "from_2_way_softmax"
    token_ids = tuple(map(_read_tokenizer(files).token_to_id, tokens))
    for token, token_id in zip(tokens, token_ids, strict=True):
        if token_id is None or token_id >= vocab_size:
            raise wrong("each entry of classifier_from_token", "one token, as tokenizer.json spells it", token)
    return token_ids, difference


def _read_tokenizer(files: ModelFiles) -> Any:
    if (path := files.find("tokenizer.json")) is None:
        raise ValueError(f"classifier_from_token needs the model's tokenizer.json, which {files.folder} lacks.")
    try:
        return Tokenizer.from_file(str(path))
    except Exception as error:  # the library has no error class of its own
        raise ValueError(f"{path} is damaged ({error!s:.200}). Download it again.") from None
