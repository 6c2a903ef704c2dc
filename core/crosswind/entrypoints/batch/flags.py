"""The flags of `crosswind batch`, and the functions that turn them into settings."""

import argparse
import os
from dataclasses import fields
from pathlib import Path
from typing import Any

from crosswind.config import EngineConfig
from crosswind.distributed.launchers import require_ray
from crosswind.entrypoints import flags
from crosswind.entrypoints.batch.handler import DEFAULT_ADAPTER, RowDefaults
from crosswind.entrypoints.batch.input_file import FORMATS
from crosswind.entrypoints.chat_templates import read_template
from crosswind.entrypoints.openai.served_models import read_lora_modules
from crosswind.entrypoints.openai.settings import ParserSettings
from crosswind.entrypoints.openai.vllm_flags import add_vllm_flags
from crosswind.lora.request import LoRARequest


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", nargs="?", help="A Hugging Face model name, or a local folder.")
    add("--model", dest="model_flag", metavar="MODEL", help=argparse.SUPPRESS)  # as vLLM's run-batch takes it
    add("-i", "--input-file", "--input", type=Path, required=True, metavar="FILE", help="The rows. May be gzipped.")
    add("-o", "--output-file", "--output", type=Path, required=True, metavar="FILE", help="Written as JSON Lines.")
    add("--format", choices=FORMATS, help="The input's format, if its file name does not show it.")
    add("--encoding", metavar="NAME", help="The input's encoding, if it is not UTF-8 and has no byte order mark.")
    add("--prompt-column", metavar="NAME", help="The column with the prompt, if not `prompt` or `messages`.")
    add("--template", metavar="TEXT", help='Build the prompt from columns, as in "Summarise: {text}".')
    add("--pair-columns", metavar=("QUERY", "DOCUMENT"), nargs=2, help="Score each row's document for its query.")
    add("--image-column", metavar="NAME", help="Each row's image, as a path relative to the input. Implies --chat.")
    add("--chat", action="store_true", default=None, help="Send the prompt as a user's message.")
    add("--system-prompt", metavar="TEXT", help="Open each conversation with this. Implies --chat.")
    add("--chat-template", metavar="FILE", help="A Jinja template, or chatml or llama2, if not the model's own.")
    add("--data-columns", metavar="NAME", nargs="*", help="Columns that set no sampling parameter. With no name, all.")
    add(
        "--parse-json", action="store_true", default=None, help="Add the column `parsed`: the completion, read as JSON."
    )
    add("--export", type=Path, metavar="FILE", help="When the job is done, also write it as a .csv or .parquet table.")
    add("--retry-failed", action="store_true", help="Redo the rows that have an error.")
    add("--one-at-a-time", action="store_true", help="Run each row alone, to find a row that crashes the job.")
    add("--truncate-prompt-tokens", type=int, metavar="N", help="Cut each prompt to so many tokens; -1 to what fits.")
    add("-dp", "--data-parallel-size", dest="num_engines", type=int, default=1, metavar="N", help="Engines, on Ray.")
    flags.add_sampling_flags(parser)
    add = parser.add_argument_group("structured output", "Give one. A row's own constraint wins.").add_argument
    add("--guided-json", metavar="SCHEMA", help="A JSON schema, or a file that holds one.")
    add("--guided-regex", metavar="PATTERN", help="A regular expression.")
    add("--guided-choice", metavar="TEXT", nargs="+", help="The outputs to choose from.")
    add("--guided-grammar", metavar="GRAMMAR", help="A grammar in Lark or GBNF, or a file that holds one.")
    add = parser.add_argument_group("adapters", "Either implies --enable-lora.").add_argument
    add("--lora", metavar="PATH", help="A PEFT adapter's folder or hub name, for every row that names none.")
    add("--lora-modules", metavar="NAME=PATH", nargs="+", help="Adapters that a row's `lora` or `model` may name.")
    flags.add_options(parser, "OpenAI batch files", ParserSettings)
    add_vllm_flags(parser, for_a_job=True)
    flags.add_engine_flags(parser)


def read_config(args: argparse.Namespace) -> EngineConfig:
    if not (model := args.model or args.model_flag):
        raise ValueError("Name a model: crosswind batch MODEL -i INPUT -o OUTPUT.")
    if args.num_engines < 1:
        raise ValueError(f"--data-parallel-size must be at least 1, not {args.num_engines}.")
    if args.num_engines > 1:
        require_ray("--data-parallel-size")
    implied = {"enable_lora": True} if args.lora is not None or args.lora_modules else {}
    config = EngineConfig.from_options(**implied | flags.engine_options(args) | {"model": model})
    if config.skip_tokenizer_init:
        raise ValueError("A job reads and writes text, so it needs a tokenizer. Leave out --skip-tokenizer-init.")
    if config.enable_prompt_adapter:
        raise ValueError("A job takes no prompt adapters. Leave out --enable-prompt-adapter, or use a server.")
    return config


def read_defaults(args: argparse.Namespace, config: EngineConfig) -> RowDefaults:
    constraints = {  # these hold a file's content and not its path, so that a stored job notices a change
        "json": _text_or_file("--guided-json", args.guided_json, required_character="{"),
        "regex": args.guided_regex,
        "choice": args.guided_choice,
        "grammar": _text_or_file("--guided-grammar", args.guided_grammar, required_character=":"),
    }
    constraint = {kind: value for kind, value in constraints.items() if value is not None} or None
    truncation = args.truncate_prompt_tokens
    sampling = flags.sampling_options(args, structured_outputs=constraint, truncate_prompt_tokens=truncation)
    chat_template = read_template(args.chat_template) if args.chat_template else None
    adapters = {} if args.lora is None else {DEFAULT_ADAPTER: LoRARequest(args.lora, 1, args.lora)}
    for request in read_lora_modules(args.lora_modules or ()):
        if adapters.setdefault(request.lora_name, request) is not request:
            raise ValueError(f"--lora-modules names {request.lora_name!r} twice.")
    return RowDefaults(sampling, config.seed or 0, chat_template, adapters, bool(args.parse_json))


def read_parsers(args: argparse.Namespace) -> dict[str, Any]:
    return {field.name: getattr(args, field.name) for field in fields(ParserSettings) if field.name in args}


def _text_or_file(flag: str, given: str | None, required_character: str) -> str | None:
    """Every real schema or grammar contains `required_character`, so a value without it is a mistyped path."""
    if given and os.path.isfile(given):  # noqa: PTH113  # pathlib raises for a text too long to be a path
        return Path(given).read_text(encoding="utf-8-sig")
    if given is not None and required_character not in given:
        raise ValueError(f"{flag}: there is no file {given!r}.")
    return given
