"""Builds chat responses, whose messages hold reasoning, content and tool calls."""

import secrets
from collections.abc import Iterator
from typing import Any

from crosswind.entrypoints.openai.message_reader import MessageReader
from crosswind.entrypoints.openai.protocol import ChatRequest
from crosswind.entrypoints.openai.response_builder import GenerationResponseBuilder, Json
from crosswind.entrypoints.openai.tool_use import ToolUse
from crosswind.outputs import CompletionOutput
from crosswind.text.conversation import content_text
from crosswind.text.tools.message import DeltaMessage, DeltaToolCall


class ChatResponseBuilder(GenerationResponseBuilder):
    id_prefix = "chatcmpl"
    response_object, chunk_object = "chat.completion", "chat.completion.chunk"
    _body: ChatRequest

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        last = self._body.messages[-1]
        continues = self._body.continue_final_message or self._body.add_generation_prompt is False
        self._role = last["role"] if continues else self._settings.response_role
        self._echo = content_text(last) if self._body.echo and last["role"] == self._role else ""
        self._tool_use = ToolUse(self._body, self._settings)
        parsers = self._tool_use.message_parsers(self.prepared_prompts[0].reasoning, self._params.n)
        self._readers = [MessageReader(parser, self._tokenizer) for parser in parsers]
        self._reasoning_tokens = 0

    def usage(self) -> Json:
        usage = super().usage()
        if self._tool_use.separates_reasoning:
            usage["completion_tokens_details"] = {"reasoning_tokens": self._reasoning_tokens}
        return usage

    def _build_choices(self, prompt_index: int, index: int, output: CompletionOutput, first: bool) -> Iterator[Json]:
        if self.streamed and first:
            delta = {"role": self._role, "content": ""}
            yield {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}
        choice = self._choice_fields(index, output)
        if self._readers:
            reader = self._readers[index]
            fields = self._message_fields(reader.read(output))
            self._reasoning_tokens += reader.reasoning_tokens  # 0 until the choice's last output
            if reader.ends_in_calls and not self._tool_use.is_named:
                choice["finish_reason"] = "tool_calls"  # for a named tool, OpenAI returns "stop"
        else:
            fields = {"content": output.text} if output.text or not output.finish_reason else {}
        if first and self._echo:
            fields["content"] = self._echo + fields.get("content", "")
        if self.streamed:
            choice["delta"] = fields
        else:
            choice["message"] = {"role": self._role, "content": "", "refusal": None, "reasoning": None} | fields
        if output.logprobs is not None:
            choice["logprobs"] = self._logprobs.for_chat(output.logprobs, self._params.logprobs)
        yield choice

    def _message_fields(self, delta: DeltaMessage) -> Json:
        """Those that have new text."""
        reasoning = delta.reasoning if self._body.include_reasoning else ""
        calls = [self._tool_call(call) for call in delta.calls]
        fields = {"reasoning": reasoning, "reasoning_content": reasoning, "content": delta.content, "tool_calls": calls}
        return {name: value for name, value in fields.items() if value}

    def _tool_call(self, call: DeltaToolCall) -> Json:
        position = {"index": call.index} if self.streamed else {}
        if call.name is None:
            return {**position, "function": {"arguments": call.arguments}}
        function = {"name": call.name, "arguments": call.arguments}
        return {**position, "id": f"chatcmpl-tool-{secrets.token_hex(8)}", "type": "function", "function": function}

    def _request_fields(self) -> Json:
        return self._prompt_fields(0)
