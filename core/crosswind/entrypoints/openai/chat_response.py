"""A chat's outputs as messages: reasoning, content and tool calls."""

import secrets
from collections.abc import Iterator
from typing import Any

from crosswind.entrypoints.openai.protocol import ChatRequest
from crosswind.entrypoints.openai.response_builder import GenerationResponseBuilder, Json
from crosswind.entrypoints.openai.tool_use import ToolUse
from crosswind.outputs import CompletionOutput
from crosswind.text.chat import content_text
from crosswind.text.tools.message import CallDelta, MessageReader


class ChatResponseBuilder(GenerationResponseBuilder):
    id_prefix = "chatcmpl"
    response_object, chunk_object = "chat.completion", "chat.completion.chunk"
    _body: ChatRequest

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        last = self._body.messages[-1]
        continues = self._body.continue_final_message or self._body.add_generation_prompt is False
        self._role = last["role"] if continues else self._settings.response_role
        self._echo = content_text(last, 0) if self._body.echo and last["role"] == self._role else ""
        self._tool_use = ToolUse(self._body, self._settings)
        self._readers = self._tool_use.message_readers(self.prepared_prompts[0].prompt, self._params.n)

    def _build_choices(self, place: int, index: int, output: CompletionOutput, first: bool) -> Iterator[Json]:
        if self.streamed and first:
            yield {
                "index": index,
                "delta": {"role": self._role, "content": ""},
                "logprobs": None,
                "finish_reason": None,
            }
        choice = self._choice_fields(index, output)
        if self._readers:
            reader = self._readers[index]
            news = self._read(reader, output)
            if output.finish_reason == "stop" and self._tool_use.named is None and reader.has_whole_calls:
                choice["finish_reason"] = "tool_calls"  # OpenAI says "stop" of a call that the request named
        else:
            news = {"content": output.text} if output.text or not output.finish_reason else {}
        if first and self._echo:
            news["content"] = self._echo + news.get("content", "")
        if self.streamed:
            choice["delta"] = news
        else:
            choice["message"] = {"role": self._role, "content": "", "refusal": None, "reasoning": None} | news
        if output.logprobs is not None:
            choice["logprobs"] = self._logprobs.for_chat(output.logprobs, self._params.logprobs)
        yield choice

    def _read(self, reader: MessageReader, output: CompletionOutput) -> Json:
        """Only the fields that have something new."""
        delta = reader.read(output.text, last=output.finish_reason is not None)
        reasoning = delta.reasoning if self._body.include_reasoning else ""
        calls = [self._call(call) for call in delta.calls]
        news = {"reasoning": reasoning, "reasoning_content": reasoning, "content": delta.content, "tool_calls": calls}
        return {name: value for name, value in news.items() if value}

    def _call(self, call: CallDelta) -> Json:
        place = {"index": call.index} if self.streamed else {}
        if call.name is None:
            return {**place, "function": {"arguments": call.arguments}}
        function = {"name": call.name, "arguments": call.arguments}
        return {**place, "id": f"chatcmpl-tool-{secrets.token_hex(8)}", "type": "function", "function": function}

    def _request_fields(self) -> Json:
        return self._prompt_fields(0)
