"""What the clients of an engine thread and of an engine process share: prompts become commands, and tokens replies."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable

from crosswind.config import EngineConfig
from crosswind.engine.messages import EngineInfo, EngineOutputs
from crosswind.errors import EngineError
from crosswind.llm.commands import AbortRequests, AddRequests, Command, EngineExit, SetVocabulary
from crosswind.models.vision.importing import TRANSFORMERS_IMPORT, import_for_images
from crosswind.sampling_params import RequestOutputKind
from crosswind.text.input_processor import InputProcessor, PreparedPrompt
from crosswind.text.output_processor import OutputProcessor
from crosswind.text.reply import Reply
from crosswind.text.tokenizer import Tokenizer
from crosswind.weights.finding import ModelFiles


class BaseSubmission(ABC):
    """The replies to one caller's prompts."""

    def __init__(self, kind: RequestOutputKind) -> None:
        self.kind = kind
        self.replies: dict[Reply, int] = {}
        """Each with the index of its prompt."""
        self.unfinished = 0
        """How many prompts the caller has not yet seen finish."""

    @abstractmethod
    def on_update(self, reply: Reply) -> None:
        """Called whenever the reply has something new."""


class BaseEngineClient(ABC):
    """Any thread may use `input_processor` and `tokenizer`."""

    in_process = False
    """Whether the engine runs in the caller's process."""

    def __init__(self, config: EngineConfig) -> None:
        if config.runs_in_lockstep and not self.in_process:
            raise ValueError("Only LLM can share a model under external_launcher. Here, choose 'mp' or 'ray'.")
        self.config = config
        self._pid = os.getpid()
        self._exit: EngineExit | None = None

    @property
    def ended(self) -> str | None:
        """Why the engine no longer runs."""
        return self._exit.reason if self._exit else None

    def check_open(self) -> None:
        if os.getpid() != self._pid:
            raise EngineError("An LLM cannot be used after a fork. Make one in the process that uses it.")
        if self._exit:
            raise self._exit.error()

    @abstractmethod
    def close(self) -> None:
        """End the engine. Prompts that still run fail with `EngineError`."""

    def _finish_starting(self, wait_until_ready: Callable[[], EngineInfo]) -> None:
        """Loads the tokenizer while the engine loads the weights."""
        try:
            with TRANSFORMERS_IMPORT:
                self.tokenizer = None if self.config.skip_tokenizer_init else Tokenizer.load(self.config)
        except ValueError:
            ModelFiles(self.config)  # a misspelt model has no tokenizer either, and this raises the clearer error
            raise
        if not self.in_process:
            import_for_images(self.config)
        self.info = wait_until_ready()
        self.input_processor = InputProcessor(self.config, self.info, self.tokenizer, self.in_process)


class SingleEngineClient(BaseEngineClient):
    """Sends requests to one engine, and reads its outputs. Only one thread may call `add_prompts` and `cancel`."""

    def __init__(self, config: EngineConfig) -> None:
        super().__init__(config)
        self._output_processor = OutputProcessor(None)
        self._vocabulary: SetVocabulary | None = None  # the last one sent

    def add_prompts(self, submission: BaseSubmission, prompts: list[PreparedPrompt], indices: Iterable[int]) -> None:
        kind, listener = submission.kind, submission.on_update
        for index, prompt in zip(indices, prompts, strict=True):
            reply = self._output_processor.add(prompt, kind, listener)
            submission.replies[reply] = index
            for request in prompt.requests:
                request.streamed = reply.streamed
        requests = [request for prompt in prompts for request in prompt.requests]
        if constraints := [request.constraint for request in requests if request.constraint]:
            self._send_vocabulary(with_token_bytes=any(constraint.needs_token_table for constraint in constraints))
        self._send(AddRequests(requests))

    def cancel(self, submission: BaseSubmission) -> None:
        """Its prompts that still run end with the reason `abort`."""
        self.abort(list(submission.replies))

    def abort(self, replies: Iterable[Reply]) -> None:
        if request_ids := [request_id for reply in replies for request_id in self._output_processor.abort(reply)]:
            self._send(AbortRequests(request_ids))

    @abstractmethod
    def _send(self, command: Command) -> None:
        """Have the engine execute it, and ignore the result."""

    def _process_outputs(self, outputs: EngineOutputs) -> None:
        if request_ids := self._output_processor.read(outputs):
            self._send(AbortRequests(request_ids))

    def _send_vocabulary(self, with_token_bytes: bool) -> None:
        if self._vocabulary is None or (with_token_bytes and not self._vocabulary.token_bytes):
            token_bytes = self.input_processor.token_table() if with_token_bytes else []
            self._vocabulary = SetVocabulary(token_bytes, self.input_processor.eos_ids, is_shared=not self.in_process)
            self._send(self._vocabulary)
