"""One engine at work for a job, whether in the job's own process or in a Ray actor."""

from pathlib import Path
from typing import Any, NamedTuple

from crosswind.engine.startup import Launch
from crosswind.entrypoints.batch.digests import adapter_digest, model_digest, value_digest
from crosswind.entrypoints.batch.layout import Defaults, Layout
from crosswind.errors import InputError
from crosswind.llm.offline import LaunchedLLM
from crosswind.sampling_params import SamplingParams


class Task(NamedTuple):
    layout: Layout
    defaults: Defaults
    needs_chat_template: bool


class Answerer:
    def __init__(self, launch: Launch, task: Task) -> None:
        """Refuses what would fail every row."""
        self._llm = llm = LaunchedLLM(launch)
        try:
            chat_template = task.defaults.chat_template or llm.get_tokenizer().chat_template
            if task.needs_chat_template and not chat_template:
                raise ValueError(f"{llm.config.model} has no chat template. Give one with --chat-template.")
            if form := task.defaults.sampling.get("structured_outputs"):
                _check_form(llm, form)
            adapters = {name: llm.input_processor.adapters.find(each) for name, each in task.defaults.adapters.items()}
            self.answer = task.layout.answerer(llm)
            digests = {name: adapter_digest(Path(adapter.folder)) for name, adapter in adapters.items()}
            self.facts = {
                "model_digest": model_digest(launch.setup.folder, llm.config.load_format),
                "chat_template_digest": value_digest(chat_template),
                "adapter_digest": value_digest(digests) if digests else None,
            }
            """The job's settings that only a loaded model can tell."""
        except BaseException:
            llm.close()
            raise

    def close(self) -> None:
        self._llm.close()


def _check_form(llm: LaunchedLLM, form: Any) -> None:
    (job,) = llm.input_processor.read([[0]], [SamplingParams(structured_outputs=form)])
    if isinstance(job, InputError):
        raise job
