"""Writes a reply in the format of Anthropic's Messages API."""

from collections.abc import Iterator

import msgspec

from crosswind.entrypoints.openai.agents.blocks import BlockResponseBuilder, ReplyBlock
from crosswind.entrypoints.openai.agents.messages_request import MessagesRequest, signature
from crosswind.entrypoints.openai.errors import ApiError
from crosswind.entrypoints.openai.response_builder import Json

DELTAS = {  # the type of each one's deltas, and the field that holds their text
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesBuilder(BlockResponseBuilder):
    id_prefix = "msg"
    _body: MessagesRequest

    def _whole_response(self) -> Json:
        message = {"id": self.id, "type": "message", "role": "assistant", "model": self._header["model"]}
        return message | {"content": map(self._content_block, self._blocks), **self._ending(), "usage": self._usage()}

    def _first_events(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self._whole_response()}

    def _keep_alive_event(self) -> Json:
        return {"type": "ping"}

    def _opening_events(self, block: ReplyBlock) -> Iterator[Json]:
        empty = self._content_block(block) | ({"signature": ""} if block.kind == "reasoning" else {})
        yield {"type": "content_block_start", "index": block.index, "content_block": empty}

    def _delta_events(self, block: ReplyBlock, text: str) -> Iterator[Json]:
        if block.kind != "reasoning" or not self._hides_thinking:
            delta_type, field = DELTAS[block.kind]
            yield {"type": "content_block_delta", "index": block.index, "delta": {"type": delta_type, field: text}}

    def _closing_events(self, block: ReplyBlock) -> Iterator[Json]:
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": self._content_block(block)["signature"]}
            yield {"type": "content_block_delta", "index": block.index, "delta": delta}
        yield {"type": "content_block_stop", "index": block.index}

    def _final_events(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def _error_events(self, error: ApiError) -> Iterator[Json]:
        yield error.messages_body()

    @property
    def _hides_thinking(self) -> bool:
        return self._body.thinking is not None and self._body.thinking.display == "omitted"

    def _content_block(self, block: ReplyBlock) -> Json:
        text = block.text
        if block.kind == "text":
            return {"type": "text", "text": text}
        if block.kind == "reasoning":
            shown, hidden = ("", text) if self._hides_thinking else (text, "")
            return {"type": "thinking", "thinking": shown, "signature": signature(hidden)}
        # The input must be an object, even if the arguments were cut off.
        tool_input = msgspec.Raw(text) if block.status == "completed" else {"arguments": text} if text else {}
        return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": tool_input}

    def _ending(self) -> Json:
        reader, reason, sequence = self._reader, None, None
        if reader.finish_reason == "length":
            asked_limit = self.prepared_prompts[0].params.max_tokens
            reason = "max_tokens" if reader.output_tokens == asked_limit else "model_context_window_exceeded"
        elif reader.ends_in_calls:
            reason = "tool_use"
        elif isinstance(reader.stop_reason, str):
            reason, sequence = "stop_sequence", reader.stop_reason
        elif reader.finish_reason:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self) -> Json:
        """Unlike OpenAI's, Anthropic's `input_tokens` leave out the cached ones."""
        return {
            "input_tokens": self.prompt_tokens - self._cached_tokens,
            "cache_read_input_tokens": self._cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self._reader.output_tokens,
            "output_tokens_details": {"thinking_tokens": self._reader.reasoning_tokens},
        }
