"""Run a file of rows through a model. If the job is cut short, the same command resumes it.

Exits with 0 when every row is done, with 3 when some of them failed, and with 1 when the job stopped.
"""

import argparse
import sys
from contextlib import closing
from typing import Any

from crosswind.config import EngineConfig
from crosswind.distributed.launchers import require_ray
from crosswind.engine.startup import Launch, prepare
from crosswind.entrypoints.batch.answerer import Answerer, Task
from crosswind.entrypoints.batch.columns import Columns, EmbeddingColumns
from crosswind.entrypoints.batch.digests import file_digest, model_digest
from crosswind.entrypoints.batch.flags import add_arguments, read_adapters, read_form, read_parsers
from crosswind.entrypoints.batch.job import Job
from crosswind.entrypoints.batch.layout import Defaults, Layout
from crosswind.entrypoints.batch.openai_files import OpenAIFiles
from crosswind.entrypoints.batch.prompting import Prompting
from crosswind.entrypoints.batch.replicas import replicas
from crosswind.entrypoints.batch.source import Source
from crosswind.entrypoints.batch.store import Store
from crosswind.entrypoints.batch.survey import check_not_a_table, survey
from crosswind.entrypoints.chat_templates import read_template
from crosswind.entrypoints.flags import engine_options, sampling_options
from crosswind.entrypoints.openai.settings import Settings
from crosswind.errors import DeviceError, EngineError
from crosswind.log import show_log
from crosswind.sampling_params import SamplingParams

__all__ = ["add_arguments", "run"]

SOME_ROWS_FAILED = 3
OVERRIDES = ("hf_overrides", "override_generation_config", "rope_scaling", "rope_theta")
"""The options that make another model of the same files."""


def run(args: argparse.Namespace) -> int:
    show_log()
    config = _config(args)
    defaults, parsers = _defaults(args, config), read_parsers(args)
    if args.prompt_column and args.template:
        raise ValueError("Give --prompt-column or --template, not both.")
    prompting = Prompting(args.prompt_column, args.template, args.chat, args.system_prompt)
    source = Source.open(args.input_file, args.format, args.encoding, prompting.wanted)

    with closing(Store(args.output_file, source.path)) as store:
        # Each setting is checked as soon as it is known, so that a refusal never waits for the weights.
        settings = _settings(args, config, source, defaults) | {"parsers": parsers or None}
        store.check(settings)
        if store.is_new and not args.format:
            check_not_a_table(source)
        found = survey(source, prompting)
        layout: Layout | None = _openai_layout(args, defaults, parsers) if found.is_openai else None
        if parsers and not layout:
            raise ValueError("Tool calls and reasoning are parsed only in OpenAI batch files. Leave the parsers out.")
        launch = prepare(config, allow_fallback=False)
        embeds = launch.setup.pooling is not None
        if embeds and (unused := defaults.sampling.keys() - {"truncate_prompt_tokens"}):
            raise ValueError(f"{config.model} embeds, so it has no use for {', '.join(sorted(unused))}.")
        settings["model_digest"] = model_digest(launch.setup.folder, config.load_format)
        settings["runner"] = "pooling" if embeds else None
        store.check(settings)

        layout = layout or (EmbeddingColumns if embeds else Columns)(prompting, found.columns, defaults)
        job = Job(source, found.rows, layout, store, args.retry_failed, args.one_at_a_time)
        if not job.finished:
            task = Task(layout, defaults, needs_chat_template=bool(args.chat) or args.system_prompt is not None)
            _work(job, store, settings, launch, task, args.engines)
    print(job.tally.summary(), file=sys.stderr)
    return SOME_ROWS_FAILED if job.tally.failed else 0


def _work(job: Job, store: Store, settings: dict[str, Any], launch: Launch, task: Task, engines: int) -> None:
    with closing(Answerer(launch, task)) if engines == 1 else replicas(launch, task, engines) as answerer:
        store.begin(settings | answerer.facts)
        try:
            job.run(answerer.answer)
        except KeyboardInterrupt:
            print("Interrupted. Run the same command to resume.", file=sys.stderr)
            raise
        except (DeviceError, EngineError) as error:
            remedy = "Run the same command to resume. If it stops at the same row again, add --one-at-a-time."
            raise EngineError(f"{error} {remedy}") from error


def _defaults(args: argparse.Namespace, config: EngineConfig) -> Defaults:
    more = {"structured_outputs": read_form(args), "truncate_prompt_tokens": args.truncate_prompt_tokens}
    sampling = sampling_options(args) | {name: value for name, value in more.items() if value is not None}
    room_left: dict[str, Any] = {"max_tokens": None}
    SamplingParams(**room_left | sampling)  # a bad value is refused before the model loads
    chat_template = read_template(args.chat_template) if args.chat_template else None
    return Defaults(sampling, config.seed or 0, chat_template, read_adapters(args))


def _openai_layout(args: argparse.Namespace, defaults: Defaults, parsers: dict[str, Any]) -> Layout:
    if args.prompt_column or args.template or args.chat or args.system_prompt is not None:
        raise ValueError("The requests of an OpenAI batch file are whole. Leave out the flags that build prompts.")
    return OpenAIFiles(defaults, Settings(**parsers))


def _config(args: argparse.Namespace) -> EngineConfig:
    if not (args.model or args.model_flag):
        raise ValueError("Name a model: crosswind batch MODEL -i INPUT -o OUTPUT.")
    if args.engines < 1:
        raise ValueError(f"--data-parallel-size must be at least 1, not {args.engines}.")
    if args.engines > 1:
        require_ray("--data-parallel-size")
    implied = {"enable_lora": True} if args.lora is not None or args.lora_modules else {}
    config = EngineConfig.from_options(**implied | engine_options(args) | {"model": args.model or args.model_flag})
    if config.skip_tokenizer_init:
        raise ValueError("A job reads and writes text, so it cannot do with --skip-tokenizer-init.")
    return config


def _settings(args: argparse.Namespace, config: EngineConfig, source: Source, defaults: Defaults) -> dict[str, Any]:
    """What may not change between the runs of a job. These names are stored, and None is the same as absent."""
    return {
        "input_digest": file_digest(source.path),
        "format": source.format,
        "encoding": source.encoding,
        "prompt_column": args.prompt_column,
        "template": args.template,
        "chat": args.chat,
        "system_prompt": args.system_prompt,
        "tokenizer": config.tokenizer,
        "seed": config.seed,
        "sampling": defaults.sampling,
        "generation_config": config.generation_config,
        "overrides": {name: value for name in OVERRIDES if (value := getattr(config, name))} or None,
    }
