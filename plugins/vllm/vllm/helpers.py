"""The small functions and types that scripts import from inside vLLM."""

import argparse
import sys
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from crosswind import Logprob
from crosswind.config import EngineConfig
from crosswind.entrypoints.parser import Parser
from crosswind.text.tokenizer import Tokenizer

SampleLogprobs = list[dict[int, Logprob]]
PromptLogprobs = list[dict[int, Logprob] | None]


class FlexibleArgumentParser(Parser):
    """It reads `_` in a flag as `-`, and `--flag.key VALUE` as a JSON object."""

    def parse_args(self, args: Sequence[str] | None = None, namespace: Any = None) -> argparse.Namespace:  # type: ignore[override]
        return super().parse_args(self.respell(sys.argv[1:] if args is None else args), namespace)


class RayPrometheusStatLogger:
    """Ray passes this class in `stat_loggers`, which is ignored with a warning."""


def get_tokenizer(
    tokenizer_name: str,
    *,
    tokenizer_mode: str = "auto",
    trust_remote_code: bool = False,
    revision: str | None = None,
    download_dir: str | None = None,
    **settings: Any,
) -> Any:
    """The transformers tokenizer that an `LLM` would load. `settings` are its own, such as `add_bos_token`."""
    options = {"tokenizer_mode": tokenizer_mode, "trust_remote_code": trust_remote_code, "download_dir": download_dir}
    config = EngineConfig.from_options(model=tokenizer_name, revision=revision, **options)
    return Tokenizer.load(config, **settings).hf


def resolve_chat_template(
    tokenizer: Any,
    chat_template: str | None = None,
    tools: Sequence[Mapping[str, Any]] | None = None,
    *,
    model_config: Any = None,
) -> str | None:
    return tokenizer.get_chat_template(chat_template, tools) if chat_template or tokenizer.chat_template else None


def destroy_model_parallel() -> None:
    """The process groups belong to an engine's workers, and end when it is closed or deleted."""


destroy_distributed_environment = cleanup_dist_env_and_memory = destroy_model_parallel


def random_uuid() -> str:
    return uuid.uuid4().hex


def print_embeddings(embeds: Sequence[float], prefix: str = "Embeddings") -> None:
    print(f"{prefix}: {list(embeds[:4])}{' ...' * (len(embeds) > 4)} (size={len(embeds)})")
