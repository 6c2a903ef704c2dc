"""Serve a model over OpenAI's HTTP API."""

import argparse
import json
import os
import signal
import sys
from contextlib import ExitStack, closing
from dataclasses import fields

from crosswind.checks import wrong
from crosswind.config import SERVER_IMAGE_MEMORY, EngineConfig
from crosswind.entrypoints.chat_templates import check_template, read_template
from crosswind.entrypoints.flags import add_engine_flags, add_options, engine_options
from crosswind.entrypoints.openai.extensions import load_middleware, load_parser_plugin
from crosswind.entrypoints.openai.listener import check_certificates, reserve_path, reserve_port
from crosswind.entrypoints.openai.parser_choice import choose_tool_parser, tool_parser
from crosswind.entrypoints.openai.served_models import read_lora_modules, read_prompt_adapters
from crosswind.entrypoints.openai.server import Server
from crosswind.entrypoints.openai.service import Service
from crosswind.entrypoints.openai.settings import Settings
from crosswind.entrypoints.openai.tracing import Tracer
from crosswind.entrypoints.openai.vllm_flags import add_vllm_flags
from crosswind.entrypoints.parser import Parser
from crosswind.llm.engine_client import EngineClient
from crosswind.log import configure_logging, set_log_format
from crosswind.vllm_options import environment_options

RUNTIME_LORA_VARIABLE = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"
LIST_FLAGS = {
    "served_model_name": "The names that requests may give as their model. Default: MODEL.",
    "lora_modules": "LoRA adapters to serve, each as NAME=PATH. It turns on --enable-lora.",
    "prompt_adapters": "Prompt-tuning adapters to serve, each as NAME=PATH. It turns on --enable-prompt-adapter.",
    "api_key": "Clients must send one of these. Default: $CROSSWIND_API_KEY, or $VLLM_API_KEY.",
    "allowed_origins": "The origins from which browsers may call, as words or a JSON list. Default: any.",
    "allowed_methods": "The methods that they may use. Default: any.",
    "allowed_headers": "The headers that they may send. Default: any.",
}


def add_arguments(parser: Parser) -> None:
    parser.add_argument("model_tag", metavar="MODEL", nargs="?", help="A Hugging Face model name, or a local folder.")
    parser.add_argument("--model", default=argparse.SUPPRESS, help="Another way to give MODEL.")
    for name, help in LIST_FLAGS.items():
        parser.add_argument("--" + name.replace("_", "-"), nargs="+", metavar="X", default=argparse.SUPPRESS, help=help)
    help = "An ASGI class or an async function around every request, as module.name. May be repeated."
    parser.add_argument("--middleware", action="append", metavar="NAME", default=argparse.SUPPRESS, help=help)
    add_options(parser, "server options", Settings)
    parser.early_flags["--log-format"] = set_log_format
    parser.early_flags |= dict.fromkeys(("--tool-parser-plugin", "--reasoning-parser-plugin"), load_parser_plugin)
    add_vllm_flags(parser)
    add_engine_flags(parser)


def run(args: argparse.Namespace) -> int:
    configure_logging()
    args.model = args.model_tag or getattr(args, "model", None)
    if not args.model:
        raise ValueError("Name a model before the flags, as in `crosswind serve Qwen/Qwen3-0.6B --port 8000`.")
    settings = read_settings(args)
    config = read_config(args, settings)
    if settings.tool_call_parser:
        tool_parser(settings.tool_call_parser)  # report a misspelt name before the model loads
    check_certificates(settings)
    middleware = list(map(load_middleware, settings.middleware))
    with ExitStack() as stack:
        endpoint = settings.otlp_traces_endpoint
        tracer = None if endpoint is None else stack.enter_context(closing(Tracer(endpoint)))
        listener = stack.enter_context(reserve_port(settings) if settings.uds is None else reserve_path(settings.uds))
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # until the server installs its own handler
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # one request must not take every core
        client = EngineClient(config, allow_fallback=False, step_timeout=settings.step_timeout, data_parallel=settings)
        stack.enter_context(closing(client))
        if client.tokenizer and not client.info.pooling:
            check_template(client.tokenizer, settings.chat_template, settings.chat_template_content_format)
        Server(Service(client, choose_tool_parser(settings, client.tokenizer), tracer), middleware).run_on(listener)
    return 0


def read_config(args: argparse.Namespace, settings: Settings) -> EngineConfig:
    options = {"max_image_memory": SERVER_IMAGE_MEMORY} | environment_options() | engine_options(args)
    if settings.lora_modules or settings.allow_runtime_lora_updating:
        options.setdefault("enable_lora", True)
    if settings.prompt_adapters:
        options.setdefault("enable_prompt_adapter", True)
    return EngineConfig.from_options(**options)


def read_settings(args: argparse.Namespace) -> Settings:
    given = {option.name: getattr(args, option.name) for option in fields(Settings) if option.name in args}
    given.setdefault("served_model_name", [args.model])
    if key := os.environ.get("CROSSWIND_API_KEY") or os.environ.get("VLLM_API_KEY"):
        given.setdefault("api_key", [key])
    if getattr(args, "enable_lora", False) and os.environ.get(RUNTIME_LORA_VARIABLE, "").lower() in ("1", "true"):
        given.setdefault("allow_runtime_lora_updating", True)
    given["lora_modules"] = read_lora_modules(given.get("lora_modules", ()))
    given["prompt_adapters"] = read_prompt_adapters(given.get("prompt_adapters", ()))
    if given.get("chat_template"):
        given["chat_template"] = read_template(given["chat_template"])
    for name in ("allowed_origins", "allowed_methods", "allowed_headers"):
        if (text := " ".join(given.get(name, ()))).startswith("["):
            try:
                given[name] = [str(item) for item in json.loads(text)]
            except ValueError:
                raise wrong(name, 'words, or a JSON list such as ["*"]', text) from None
    return Settings(**given)
