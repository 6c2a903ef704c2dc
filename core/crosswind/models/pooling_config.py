"""Reads a model's pooling settings from the files that sentence-transformers saves beside it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from crosswind.backend.pooling import Dense, Pooling, PoolingMode
from crosswind.config_readers import MAX_SIZE
from crosswind.log import logger
from crosswind.weights.finding import ModelFiles, Unreachable, read_json
from crosswind.weights.finding.shards import WEIGHT_FILES

MODES: Mapping[str, PoolingMode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
"""Each mode, by its key in older files, in the order in which their results are concatenated."""
DENSE_ACTIVATIONS = ("GELU", "Identity", "ReLU", "SiLU", "Sigmoid", "Tanh")

TRANSFORMER_SETTINGS: dict[str, Any] = {
    "transformer_task": "feature-extraction",
    "module_output_name": "token_embeddings",
    "processing_kwargs": {},
    "query_length": None,
    "document_length": None,
    "query_expansion": None,
    "model_args": {},
    "config_args": {},
    "tokenizer_args": {},
}
VECTOR_SETTINGS: dict[str, Any] = {
    "module_input_name": "sentence_embedding",
    "module_output_name": "sentence_embedding",
    "use_residual": False,
}
"""Both tables list settings that change the result, each with the only value that Crosswind supports."""


class PoolingConfig(NamedTuple):
    pooling: Pooling
    max_length: int | None
    """The most tokens that the model is meant to see, which may be fewer than it has positions for."""


class _ModuleEntry(msgspec.Struct):
    type: str
    path: str


def has_pooling_config(files: ModelFiles, must_know: bool) -> bool:
    """Without `must_know`, a file that cannot be downloaded counts as absent, so a cached model starts offline."""
    try:
        return files.find("modules.json") is not None
    except Unreachable:
        if must_know:
            raise
        return False


def read_pooling_config(files: ModelFiles, hidden_size: int) -> PoolingConfig:
    """The modules must be Transformer, Pooling, any number of Dense, and perhaps Normalize."""
    modules = read_modules(files)
    kinds = [kind for kind, _ in modules]
    normalise = kinds[-1:] == ["Normalize"]
    dense_folders = [folder for _, folder in modules[2 : len(modules) - normalise]]
    if kinds != ["Transformer", "Pooling", *["Dense"] * len(dense_folders), *["Normalize"] * normalise]:
        raise ValueError(
            f"The modules.json in {files.folder} lists {', '.join(kinds) or 'nothing'}. Crosswind embeds with "
            "Transformer, Pooling, any number of Dense, and perhaps Normalize, in this order."
        )
    if modules[0][1]:
        raise ValueError(f"The modules.json in {files.folder} has the Transformer in a subfolder. Save it again.")

    settings = read_settings(files, "sentence_bert_config.json", TRANSFORMER_SETTINGS)
    if "message" in _typed(settings, "modality_config", dict, {}):
        raise ValueError(f"The model in {files.folder} embeds through a chat template, which Crosswind does not do.")
    model_settings = read_settings(files, "config_sentence_transformers.json", {"truncate_dim": None})
    prompts = model_settings.get("prompts")
    if isinstance(prompts, dict) and (prompt := prompts.get(str(model_settings.get("default_prompt_name")))):
        logger.warning("This model expects %r before each text. Crosswind embeds texts as they are given.", prompt)
    modes = _modes(read_settings(files, f"{modules[1][1]}/config.json", {}, required=True))
    width, layers = len(modes) * hidden_size, []
    for folder in dense_folders:
        layers.append(_dense(files, folder, width))
        width = layers[-1].outputs
    lower_case = _typed(settings, "do_lower_case", bool, False)
    pooling = Pooling(width, modes, tuple(layers), normalise, modes != ("lasttoken",), lower_case)
    return PoolingConfig(pooling, read_max_length(files, settings))


def read_max_length(files: ModelFiles, settings: Mapping[str, Any]) -> int | None:
    key = "max_seq_length"
    if settings.get(key) is None:
        key, settings = "model_max_length", read_settings(files, "tokenizer_config.json", {})
    if (limit := settings.get(key)) is None:
        return None
    if type(limit) not in (int, float) or not limit >= 2:
        raise ValueError(f"The model in {files.folder} must give {key} as a number of tokens, not {limit!r:.80}.")
    return int(min(limit, MAX_SIZE))  # transformers writes 1e30 for no limit


def read_modules(files: ModelFiles) -> list[tuple[str, str]]:
    """Each module's class and folder. A class that is not sentence-transformers' own keeps its full name."""
    path = files.folder / "modules.json"
    try:
        modules = [(module.type, module.path) for module in msgspec.convert(read_json(path, list), list[_ModuleEntry])]
    except (msgspec.ValidationError, UnicodeError):
        raise ValueError(f"{path} must be a JSON list of objects, each with a type and a path.") from None
    if outside := [folder for _, folder in modules if "/" in folder or "\\" in folder or folder == ".."]:
        raise ValueError(f"{path} must keep each module in a folder beside itself, not in {outside[0]!r}.")
    return [
        (kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind, folder)
        for kind, folder in modules
    ]


def read_settings(files: ModelFiles, name: str, fixed: Mapping[str, Any], required: bool = False) -> dict[str, Any]:
    """`fixed` has the only supported value of some keys."""
    path = files.find(name.lstrip("/"))
    if path is None and required:
        raise ValueError(f"{files.folder} lacks {name}, which its modules.json calls for. Download it again.")
    settings = read_json(path) if path else {}
    for key, value in fixed.items():
        if settings.get(key) not in (None, value):
            raise ValueError(f"{path} has {key}={settings[key]!r:.80}, which Crosswind does not reproduce.")
    return settings


def _typed(settings: Mapping[str, Any], key: str, kind: type, default: Any) -> Any:
    value = default if settings.get(key) is None else settings[key]
    if not isinstance(value, kind):
        raise ValueError(f"The sentence-transformers files must give {key} as a {kind.__name__}, not {value!r:.80}.")
    return value


def _modes(settings: Mapping[str, Any]) -> tuple[PoolingMode, ...]:
    enabled = [mode for key, mode in MODES.items() if _typed(settings, key, bool, False)]
    given: Any = settings.get("pooling_mode") or enabled or "mean"
    modes = tuple(given) if isinstance(given, list) else (given,)
    if unknown := [mode for mode in modes if mode not in MODES.values()]:
        raise ValueError(f"The model's pooling_mode is {unknown[0]!r:.80}, not one of {', '.join(MODES.values())}.")
    if settings.get("include_prompt") is False and not set(modes) <= {"lasttoken"}:
        logger.warning("This model leaves an instruction out of its pooling. Crosswind pools all that it is given.")
    return modes


def _dense(files: ModelFiles, folder: str, inputs: int) -> Dense:
    name = f"{folder}/config.json"
    settings = read_settings(files, name, VECTOR_SETTINGS | {"in_features": inputs}, required=True)
    function = str(settings.get("activation_function", "torch.nn.Tanh"))
    activation, outputs = function.rpartition(".")[2], settings.get("out_features")
    if not function.startswith("torch.nn.") or activation not in DENSE_ACTIVATIONS:
        raise ValueError(f"{name} has the activation {function}. Crosswind has {', '.join(DENSE_ACTIVATIONS)}.")
    if type(outputs) is not int or outputs < 1:
        raise ValueError(f"{name} must give out_features as a positive whole number, not {outputs!r:.80}.")
    weights = files.find(*(f"{folder}/{name}" for name in WEIGHT_FILES.values()))
    if weights is None:
        raise ValueError(f"{files.folder} lacks the weights of {folder}. Download it again.")
    return Dense(weights.parent, inputs, outputs, _typed(settings, "bias", bool, True), activation)
