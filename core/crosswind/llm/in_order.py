"""Runs any number of prompts in bounded memory, and gives their outcomes in the order that they came in."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator

from crosswind.errors import EngineError, InputError, detached
from crosswind.llm.engine_thread import Call, EngineThread
from crosswind.outputs import EmbeddingRequestOutput, RequestOutput
from crosswind.sampling_params import RequestOutputKind
from crosswind.text.input_processor import PreparedPrompt

Outcome = RequestOutput | InputError | EngineError
Piece = Iterable[PreparedPrompt | InputError]

HELD_TOKENS = 1 << 23
"""How much may wait behind a slow prompt. A token in a list takes 40 bytes, so this is about 300 MB."""
OUTCOME_TOKENS = 64  # an outcome's own objects, and a logprob's, in the same measure
LOGPROB_TOKENS = 5


def in_order(engine: EngineThread, pieces: Iterator[Piece]) -> Generator[Outcome, None, None]:
    """Keeps about `engine.read_ahead` sequences running. If `pieces` raises, the prompts before that finish first."""
    call = Call(engine, RequestOutputKind.FINAL_ONLY)
    window, exhausted = _Window(call, engine.read_ahead), False
    failures: deque[Exception] = deque()  # popped to be raised, so that the error and this frame form no cycle
    try:
        while window or not exhausted:
            while window.running and call.has_results:
                window.receive()
            if not exhausted and window.has_room:
                try:
                    piece = next(pieces)
                except StopIteration:
                    exhausted = True
                except Exception as error:
                    exhausted = True
                    failures.append(error)
                else:
                    window.submit(piece)
            elif not window.has_next:
                window.receive()
            if window.has_next:
                outcome = window.pop()
                if isinstance(outcome, EngineError):
                    engine.check_open()  # an engine that is gone is no fault of this prompt
                yield outcome
    finally:
        call.close()
    if failures:
        raise failures.pop()


class _Window:
    """The prompts that have been read but not yet handed back, by their place in the input."""

    def __init__(self, call: Call, sequences: int) -> None:
        self.running = 0
        """Sequences in the engine."""
        self._call = call
        self._sequences = sequences
        self._held_tokens = 0
        self._first = self._end = 0
        self._choices: dict[int, int] = {}
        self._held: dict[int, tuple[Outcome, int]] = {}

    def __len__(self) -> int:
        return self._end - self._first

    @property
    def has_next(self) -> bool:
        return self._first in self._held

    @property
    def has_room(self) -> bool:
        """Outcomes may pile up behind a slow prompt, which keeps the engine full. Behind a slow caller it is no use."""
        caller_lags = self.has_next and len(self._held) >= self._sequences
        return self.running < self._sequences and self._held_tokens < HELD_TOKENS and not caller_lags

    def submit(self, piece: Piece) -> None:
        prepared_prompts = []
        for prepared in piece:
            if isinstance(prepared, PreparedPrompt):
                prepared_prompts.append((self._end, prepared))
                self._choices[self._end] = len(prepared.requests)
                self.running += len(prepared.requests)
            else:
                self._hold(self._end, detached(prepared, self._end))
            self._end += 1
        if prepared_prompts:
            self._call.submit(prepared_prompts)

    def receive(self) -> None:
        for place, outcome in self._call.receive():
            self.running -= self._choices.pop(place)
            self._hold(place, outcome)

    def pop(self) -> Outcome:
        outcome, tokens = self._held.pop(self._first)
        self._held_tokens -= tokens
        self._first += 1
        return outcome

    def _hold(self, place: int, outcome: Outcome) -> None:
        tokens = OUTCOME_TOKENS + (0 if isinstance(outcome, Exception) else _size(outcome))
        self._held[place] = outcome, tokens
        self._held_tokens += tokens


def _size(output: RequestOutput | EmbeddingRequestOutput) -> int:
    if isinstance(output, EmbeddingRequestOutput):
        return len(output.prompt_token_ids) + output.outputs.hidden_size
    tokens = len(output.prompt_token_ids) + sum(len(choice.token_ids) for choice in output.outputs)
    for scores in (output.prompt_logprobs, *(choice.logprobs for choice in output.outputs)):
        if scores:
            tokens += LOGPROB_TOKENS * len(scores) * len(scores[-1] or ())
    return tokens
