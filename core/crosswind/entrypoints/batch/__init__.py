"""Run a file of rows through a model. If the job is cut short, the same command resumes it.

Exits with 0 when every row is done, with 3 when some of them failed, and with 1 when the job stopped.
"""

import argparse
import sys
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from crosswind.config import EngineConfig
from crosswind.engine.startup import prepare
from crosswind.entrypoints.batch.columns import DEFAULTS, Columns
from crosswind.entrypoints.batch.digests import file_digest, model_digest, value_digest
from crosswind.entrypoints.batch.job import Job
from crosswind.entrypoints.batch.layout import Layout
from crosswind.entrypoints.batch.openai_files import OpenAIFiles
from crosswind.entrypoints.batch.prompting import Prompting
from crosswind.entrypoints.batch.source import FORMATS, Source
from crosswind.entrypoints.batch.store import Store
from crosswind.entrypoints.batch.survey import survey
from crosswind.entrypoints.flags import add_engine_flags, add_sampling_flags, engine_options, sampling_options
from crosswind.entrypoints.openai.chat_templates import read_template
from crosswind.llm.offline import LaunchedLLM
from crosswind.log import show_log
from crosswind.sampling_params import SamplingParams

SOME_ROWS_FAILED = 3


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
    add_sampling_flags(parser)
    add_engine_flags(parser)


def run(args: argparse.Namespace) -> int:
    show_log()
    config, sampling = _config(args), sampling_options(args)
    SamplingParams(**DEFAULTS | sampling)  # a bad value is refused before the model loads
    if args.prompt_column and args.template:
        raise ValueError("Give --prompt-column or --template, not both.")
    chat_template = read_template(args.chat_template) if args.chat_template else None
    prompting = Prompting(args.prompt_column, args.template, args.chat, args.system_prompt)
    source = Source.open(args.input_file, args.format, args.encoding, prompting.wanted)

    with closing(Store(args.output_file, source.path)) as store:
        # Each setting is checked as soon as it is known, so that a refusal never waits for the weights.
        settings = _settings(args, config, source)
        store.check(settings)
        found = survey(source, prompting)
        if found.is_openai and (args.prompt_column or args.template or args.chat or args.system_prompt is not None):
            raise ValueError("The requests of an OpenAI batch file are whole. Leave out the flags that build prompts.")
        layout: Layout
        if found.is_openai:
            layout = OpenAIFiles(sampling, config.seed or 0, chat_template)
        else:
            layout = Columns(prompting, found.columns, sampling, config.seed or 0, chat_template)
        launch = prepare(config, allow_fallback=False)
        settings["model_digest"] = model_digest(launch.setup.folder, config.load_format)
        store.check(settings)

        job = Job(source, found.rows, layout, store, args.retry_failed)
        if not job.finished:
            with LaunchedLLM(launch) as llm:
                chat_template = chat_template or llm.get_tokenizer().chat_template
                if not chat_template and (args.chat or args.system_prompt is not None):
                    raise ValueError(f"{config.model} has no chat template. Give one with --chat-template.")
                store.begin(settings | {"chat_template_digest": value_digest(chat_template)})
                job.run(partial(layout.answer, llm))
    print(job.tally.summary(), file=sys.stderr)
    return SOME_ROWS_FAILED if job.tally.failed else 0


def _config(args: argparse.Namespace) -> EngineConfig:
    if not (args.model or args.model_flag):
        raise ValueError("Name a model: crosswind batch MODEL -i INPUT -o OUTPUT.")
    config = EngineConfig.from_options(**engine_options(args) | {"model": args.model or args.model_flag})
    if config.skip_tokenizer_init:
        raise ValueError("A job reads and writes text, so it cannot do with --skip-tokenizer-init.")
    return config


def _settings(args: argparse.Namespace, config: EngineConfig, source: Source) -> dict[str, Any]:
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
        "sampling": sampling_options(args),
    }
