"""One engine that processes a job's rows, in the job's own process or in a Ray actor."""

from pathlib import Path

from crosswind.engine.startup import Launch
from crosswind.entrypoints.batch.digests import adapter_digest, model_digest, value_digest
from crosswind.entrypoints.batch.handler import RowHandler
from crosswind.errors import InputError
from crosswind.llm.offline import InternalLLM
from crosswind.sampling_params import SamplingParams


class BatchRunner:
    def __init__(self, launch: Launch, handler: RowHandler) -> None:
        """Raises `ValueError` for a setting that would make every row fail."""
        llm, defaults = InternalLLM(launch), handler.defaults
        self.close = llm.close
        try:
            self.process = handler.bind(llm)
            if constraint := defaults.sampling.get("structured_outputs"):
                (prepared,) = llm.input_processor.read([[0]], [SamplingParams(structured_outputs=constraint)])
                if isinstance(prepared, InputError):
                    raise prepared
            find = llm.input_processor.adapters.find
            adapters = {name: adapter_digest(Path(find(request).folder)) for name, request in defaults.adapters.items()}
            self.digests = {
                "model_digest": model_digest(launch.setup.folder, llm.config.load_format),
                "chat_template_digest": value_digest(defaults.chat_template or llm.get_tokenizer().chat_template),
                "adapter_digest": value_digest(adapters) if adapters else None,
            }
            """The job's settings that are known only once the model has loaded."""
        except BaseException:
            llm.close()
            raise
