"""Runs any number of prompts in bounded memory, and gives their outputs in the order that they came in."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator

from crosswind.errors import EngineError, InputError, without_traceback
from crosswind.llm.engine_thread import EngineThread, ThreadSubmission
from crosswind.outputs import EmbeddingRequestOutput, RequestOutput
from crosswind.sampling_params import RequestOutputKind
from crosswind.text.input_processor import PreparedPrompt
from crosswind.text.media.images import MAX_OPEN_BYTES

OutputOrError = RequestOutput | InputError | EngineError
PromptGroup = Iterable[PreparedPrompt | InputError]

MAX_BUFFERED_TOKENS = 1 << 23
"""How much may wait behind a slow prompt. A token in a list takes 40 bytes, so this is about 300 MB."""
OUTPUT_OVERHEAD_TOKENS = 64  # the memory of an output's own objects, counted in tokens
LOGPROB_TOKENS = 5  # the same for one logprob


def run_in_order(client: EngineThread, groups: Iterator[PromptGroup]) -> Generator[OutputOrError, None, None]:
    """If `groups` raises, the prompts before that finish first."""
    submission = ThreadSubmission(client, RequestOutputKind.FINAL_ONLY)
    # As many sequences wait as run, so that even a step that ends every sequence is followed by a full one.
    buffer, exhausted = _ReorderBuffer(submission, 2 * client.max_num_seqs), False
    failures: deque[Exception] = deque()  # popped to be raised, so that the error and this frame form no cycle
    try:
        while buffer or not exhausted:
            while buffer.running and submission.has_outputs:
                buffer.receive()
            if not exhausted and buffer.has_room:
                try:
                    group = next(groups)
                except StopIteration:
                    exhausted = True
                except Exception as error:
                    exhausted = True
                    failures.append(error)
                else:
                    buffer.submit(group)
            elif not buffer.has_next:
                buffer.receive()
            if buffer.has_next:
                output = buffer.pop()
                if isinstance(output, EngineError):
                    client.check_open()  # if the engine has ended, raise that instead of blaming this prompt
                yield output
    finally:
        submission.close()
    if failures:
        raise failures.pop()


class _ReorderBuffer:
    """The prompts that have been read but not yet returned, by their index in the input."""

    def __init__(self, submission: ThreadSubmission, max_sequences: int) -> None:
        self.running = 0
        """Sequences in the engine."""
        self._submission = submission
        self._max_sequences = max_sequences
        self._buffered_tokens = 0
        self._first = self._end = 0
        self._media_bytes = 0
        self._sizes: dict[int, tuple[int, int]] = {}  # a running prompt's sequences, and the bytes of its images
        self._buffered: dict[int, tuple[OutputOrError, int]] = {}

    def __len__(self) -> int:
        return self._end - self._first

    @property
    def has_next(self) -> bool:
        return self._first in self._buffered

    @property
    def has_room(self) -> bool:
        """Reading on behind a slow prompt keeps the engine full. Behind a slow caller it would only use memory."""
        caller_lags = self.has_next and len(self._buffered) >= self._max_sequences
        has_memory = self._buffered_tokens < MAX_BUFFERED_TOKENS and self._media_bytes < MAX_OPEN_BYTES
        return self.running < self._max_sequences and has_memory and not caller_lags

    def submit(self, group: PromptGroup) -> None:
        prompts, indices = [], []
        for prepared in group:
            if isinstance(prepared, PreparedPrompt):
                prompts.append(prepared)
                indices.append(self._end)
                self._sizes[self._end] = sequences, media_bytes = len(prepared.requests), prepared.media_bytes
                self.running += sequences
                self._media_bytes += media_bytes
            else:
                self._store(self._end, without_traceback(prepared, self._end))
            self._end += 1
        if prompts:
            self._submission.add(prompts, indices)

    def receive(self) -> None:
        for index, output in self._submission.receive():
            sequences, media_bytes = self._sizes.pop(index)
            self.running -= sequences
            self._media_bytes -= media_bytes
            self._store(index, output)

    def pop(self) -> OutputOrError:
        output, tokens = self._buffered.pop(self._first)
        self._buffered_tokens -= tokens
        self._first += 1
        return output

    def _store(self, index: int, output: OutputOrError) -> None:
        tokens = OUTPUT_OVERHEAD_TOKENS + (0 if isinstance(output, Exception) else _size_in_tokens(output))
        self._buffered[index] = output, tokens
        self._buffered_tokens += tokens


def _size_in_tokens(output: RequestOutput | EmbeddingRequestOutput) -> int:
    if isinstance(output, EmbeddingRequestOutput):
        return len(output.prompt_token_ids) + output.outputs.hidden_size
    tokens = len(output.prompt_token_ids) + sum(len(choice.token_ids) for choice in output.outputs)
    for positions in (output.prompt_logprobs, *(choice.logprobs for choice in output.outputs)):
        if positions:
            last = positions[-1] or ()  # bytes under `pack_logprobs`
            tokens += len(positions) * (len(last) // 32 if isinstance(last, bytes) else LOGPROB_TOKENS * len(last))
    return tokens
