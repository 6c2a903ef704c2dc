"""Reads the engine's outputs as reasoning, content and calls, which chat, Responses and Messages each write out."""

from crosswind.outputs import CompletionOutput
from crosswind.text.tokenizer import Tokenizer
from crosswind.text.tools.message import DeltaMessage, MessageParser


class MessageReader:
    """For one choice. Apart from `output_tokens`, its attributes are set by the last output."""

    def __init__(self, parser: MessageParser, tokenizer: Tokenizer | None) -> None:
        assert tokenizer  # the conversation has been rendered with it
        self.finish_reason: str | None = None
        self.stop_reason: int | str | None = None
        self.ends_in_calls = False
        self.reasoning_tokens = 0
        self._parser = parser
        self._tokenizer = tokenizer
        self._token_ids: list[int] = []

    @property
    def output_tokens(self) -> int:
        return len(self._token_ids)

    def read(self, output: CompletionOutput) -> DeltaMessage:
        self._token_ids += output.token_ids
        reason = output.finish_reason
        delta = self._parser.read(output.text, reason is not None, truncated=reason != "stop")
        if reason:
            self.finish_reason, self.stop_reason = reason, output.stop_reason
            self.ends_in_calls = reason == "stop" and self._parser.has_complete_calls
            self.reasoning_tokens = self._parser.count_reasoning_tokens(self._token_ids, self._tokenizer.token_bytes)
        return delta
