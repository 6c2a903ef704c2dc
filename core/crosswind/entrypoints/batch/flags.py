"""The flags of `crosswind batch`, and the readers of those that need more than argparse gives."""

import argparse
import os
from dataclasses import fields
from pathlib import Path
from typing import Any

from crosswind.entrypoints.batch.layout import EVERY_ROW
from crosswind.entrypoints.batch.source import FORMATS
from crosswind.entrypoints.flags import add_engine_flags, add_options, add_sampling_flags
from crosswind.entrypoints.openai.served_models import read_lora_modules
from crosswind.entrypoints.openai.settings import ParserSettings
from crosswind.lora.request import LoRARequest


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", nargs="?", help="A Hugging Face model name, or a local folder.")
    add("--model", dest="model_flag", metavar="MODEL", help=argparse.SUPPRESS)  # as vLLM's run-batch takes it
    add("-i", "--input-file", "--input", type=Path, required=True, metavar="FILE", help="The rows. May be gzipped.")
    add("-o", "--output-file", "--output", type=Path, required=True, metavar="FILE", help="Written as JSON Lines.")
    add("--format", choices=FORMATS, help="The input's format, if its name does not tell.")
    add("--encoding", metavar="NAME", help="The input's encoding, if it is not UTF-8 and has no byte order mark.")
    add("--prompt-column", metavar="NAME", help="The column with the prompt, if not `prompt` or `messages`.")
    add("--template", metavar="TEXT", help='Build the prompt from columns, as in "Summarise: {text}".')
    add("--chat", action="store_true", default=None, help="Send the prompt as a user's message.")
    add("--system-prompt", metavar="TEXT", help="Open each conversation with this. Implies --chat.")
    add("--chat-template", metavar="FILE", help="A Jinja template, or chatml or llama2, if not the model's own.")
    add("--retry-failed", action="store_true", help="Redo the rows that have an error.")
    add("--one-at-a-time", action="store_true", help="Run each row alone, so that one that crashes gets an error.")
    add("--truncate-prompt-tokens", type=int, metavar="N", help="Cut each prompt to so many tokens; -1 to what fits.")
    add("-dp", "--data-parallel-size", dest="engines", type=int, default=1, metavar="N", help="Run N engines, on Ray.")
    add_sampling_flags(parser)
    _add_feature_flags(parser)
    add_engine_flags(parser)


def _add_feature_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("structured output", "One of these. A row's own form replaces it.").add_argument
    add("--guided-json", metavar="SCHEMA", help="A JSON schema, or a file that holds one.")
    add("--guided-regex", metavar="PATTERN", help="A regular expression.")
    add("--guided-choice", metavar="TEXT", nargs="+", help="The outputs to choose from.")
    add("--guided-grammar", metavar="GRAMMAR", help="A grammar in Lark or GBNF, or a file that holds one.")
    add = parser.add_argument_group("adapters", "Either implies --enable-lora.").add_argument
    add("--lora", metavar="PATH", help="A PEFT adapter's folder or hub name, for every row that names none.")
    add("--lora-modules", metavar="NAME=PATH", nargs="+", help="Adapters that a row's `lora` or `model` may name.")
    add_options(parser, "OpenAI batch files", ParserSettings)


def read_form(args: argparse.Namespace) -> dict[str, Any] | None:
    """The fields of a `StructuredOutputsParams`. They hold a file's content, by which a stored job knows it."""
    form = {
        "json": _text_or_file("--guided-json", args.guided_json, marks="{"),
        "regex": args.guided_regex,
        "choice": args.guided_choice,
        "grammar": _text_or_file("--guided-grammar", args.guided_grammar, marks=":"),
    }
    return {kind: value for kind, value in form.items() if value is not None} or None


def read_adapters(args: argparse.Namespace) -> dict[str, LoRARequest]:
    adapters = {} if args.lora is None else {EVERY_ROW: LoRARequest(args.lora, 1, args.lora)}
    for request in read_lora_modules(args.lora_modules or ()):
        if adapters.setdefault(request.lora_name, request) is not request:
            raise ValueError(f"--lora-modules names {request.lora_name!r} twice.")
    return adapters


def read_parsers(args: argparse.Namespace) -> dict[str, Any]:
    return {field.name: getattr(args, field.name) for field in fields(ParserSettings) if hasattr(args, field.name)}


def _text_or_file(flag: str, given: str | None, marks: str) -> str | None:
    """Any real schema or grammar holds `marks`, so a word without it is a mistyped path."""
    if given is None:
        return None
    if os.path.isfile(given):  # noqa: PTH113  # pathlib raises for a text too long to be a path
        return Path(given).read_text(encoding="utf-8-sig")
    if marks not in given:
        raise ValueError(f"{flag}: there is no file {given!r}.")
    return given
