"""The flags by which a job asks for a form of output, for adapters, and for parsers."""

import argparse
import os
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from crosswind.config import option
from crosswind.entrypoints.batch.layout import EVERY_ROW
from crosswind.entrypoints.flags import add_options
from crosswind.entrypoints.openai.served_models import read_lora_modules
from crosswind.lora.request import LoRARequest


@dataclass(frozen=True)
class Parsers:
    """Those of the server's `Settings` that bear on what a request is answered."""

    tool_call_parser: str | None = option(None, "How tool calls are read. Unset: as suits the chat template.")
    enable_auto_tool_choice: bool = option(False, "Refuse to start without such a parser.")
    reasoning_parser: str | None = option(None, "qwen3 or deepseek_r1 sets <think> text apart from the answer.")


def add_extra_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("structured output", "One of these. A row's own form replaces it.").add_argument
    add("--guided-json", metavar="SCHEMA", help="A JSON schema, or a file that holds one.")
    add("--guided-regex", metavar="PATTERN", help="A regular expression.")
    add("--guided-choice", metavar="TEXT", nargs="+", help="The outputs to choose from.")
    add("--guided-grammar", metavar="GRAMMAR", help="A grammar in Lark or GBNF, or a file that holds one.")
    add = parser.add_argument_group("adapters", "Either implies --enable-lora.").add_argument
    add("--lora", metavar="PATH", help="A PEFT adapter's folder or hub name, for every row that names none.")
    add("--lora-modules", metavar="NAME=PATH", nargs="+", help="Adapters that a row's `lora` or `model` may name.")
    add_options(parser, "OpenAI batch files", Parsers)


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
    return {field.name: getattr(args, field.name) for field in fields(Parsers) if hasattr(args, field.name)}


def _text_or_file(flag: str, given: str | None, marks: str) -> str | None:
    """Any real schema or grammar holds `marks`, so a word without it is a mistyped path."""
    if given is None:
        return None
    if os.path.isfile(given):  # noqa: PTH113  # pathlib raises for a text too long to be a path
        return Path(given).read_text(encoding="utf-8-sig")
    if marks not in given:
        raise ValueError(f"{flag}: there is no file {given!r}.")
    return given
