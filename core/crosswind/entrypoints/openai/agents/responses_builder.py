"""Writes a reply in the format of OpenAI's Responses API."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

import msgspec

from crosswind.entrypoints.openai.agents.blocks import BlockResponseBuilder, ReplyBlock, named_event
from crosswind.entrypoints.openai.agents.responses_request import ResponsesRequest
from crosswind.entrypoints.openai.agents.responses_tools import CUSTOM_INPUT, function_name
from crosswind.entrypoints.openai.errors import ApiError
from crosswind.entrypoints.openai.response_builder import Json

ITEM_TYPES = {  # the prefix of each one's id, the name of its events, and the field that holds its text
    "message": ("msg", "output_text", "text"),
    "reasoning": ("rs", "reasoning_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
}


class ResponsesBuilder(BlockResponseBuilder):
    id_prefix = "resp"
    _body: ResponsesRequest

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        body, params = self._body, self.prepared_prompts[0].params
        self._tools = {function_name(tool.namespace, tool.name): tool for tool in body.offered_tools}
        self._sequence_numbers = itertools.count()
        header = _header(body, self.id, self._header["model"])
        self._header = header | {"temperature": params.temperature, "top_p": params.top_p}

    def _whole_response(self) -> Json:
        reader = self._reader
        usage = {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"cached_tokens": self._cached_tokens, "cache_write_tokens": 0},
            "output_tokens": reader.output_tokens,
            "output_tokens_details": {"reasoning_tokens": reader.reasoning_tokens},
            "total_tokens": self.prompt_tokens + reader.output_tokens,
        }
        response = self._header | {"status": "completed", "output": map(self._item, self._blocks), "usage": usage}
        if reader.finish_reason == "length":
            response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return response

    def _event_parts(self, content: Json) -> Iterator[bytes]:
        return named_event(content | {"sequence_number": next(self._sequence_numbers)})

    def _first_events(self) -> Iterator[Json]:
        yield {"type": "response.created", "response": self._header}
        yield self._keep_alive_event()

    def _keep_alive_event(self) -> Json:
        """An event and not a comment, because Codex's idle timeout counts only events."""
        return {"type": "response.in_progress", "response": self._header}

    def _opening_events(self, block: ReplyBlock) -> Iterator[Json]:
        item = self._item(block)
        if block.kind != "call":
            (part,), item["content"] = item["content"], []
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if block.kind != "call":
            yield {"type": "response.content_part.added", **self._position(block), "part": part}

    def _delta_events(self, block: ReplyBlock, text: str) -> Iterator[Json]:
        if self._item_type(block) != "custom_tool_call":  # its input is known only when the arguments are whole
            yield self._text_event(block, "delta", delta=text)

    def _closing_events(self, block: ReplyBlock) -> Iterator[Json]:
        item = self._item(block)
        field = ITEM_TYPES[item["type"]][2]
        part = item if block.kind == "call" else item["content"][0]
        if item["type"] == "custom_tool_call":
            yield self._text_event(block, "delta", delta=part[field])
        yield self._text_event(block, "done", **{field: part[field]})
        if block.kind != "call":
            yield {"type": "response.content_part.done", **self._position(block), "part": part}
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def _final_events(self) -> Iterator[Json]:
        response = self._whole_response()
        yield {"type": f"response.{response['status']}", "response": response}

    def _error_events(self, error: ApiError) -> Iterator[Json]:
        return _failure_events(self._whole_response(), error)

    def _item_type(self, block: ReplyBlock) -> str:
        if block.kind != "call":
            return "message" if block.kind == "text" else "reasoning"
        is_custom = block.name in self._tools and self._tools[block.name].is_custom
        return "custom_tool_call" if is_custom else "function_call"

    def _item(self, block: ReplyBlock) -> Json:
        item_type, text = self._item_type(block), block.text
        item: Json = {"id": f"{ITEM_TYPES[item_type][0]}_{block.id}", "type": item_type, "status": block.status}
        if item_type == "message":
            part = {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
            return item | {"role": "assistant", "content": [part]}
        if item_type == "reasoning":
            return item | {"summary": [], "content": [{"type": "reasoning_text", "text": text}]}
        item |= {"call_id": f"call_{block.id}", "name": block.name}
        if (tool := self._tools.get(block.name)) and tool.namespace:
            item |= {"name": tool.name, "namespace": tool.namespace}
        return item | ({"arguments": text} if item_type == "function_call" else {"input": _custom_input(text)})

    def _position(self, block: ReplyBlock) -> Json:
        position = {"item_id": f"{ITEM_TYPES[self._item_type(block)][0]}_{block.id}", "output_index": block.index}
        return position if block.kind == "call" else position | {"content_index": 0}

    def _text_event(self, block: ReplyBlock, stage: str, **text: str) -> Json:
        event = {"type": f"response.{ITEM_TYPES[self._item_type(block)][1]}.{stage}", **self._position(block), **text}
        return event | {"logprobs": []} if block.kind == "text" else event


def failed_stream(body: ResponsesRequest, request_id: str, model: str, error: ApiError) -> bytes:
    """The whole stream of a request that never ran."""
    header = _header(body, f"{ResponsesBuilder.id_prefix}_{request_id}", model)
    events = [{"type": "response.created", "response": header}, *_failure_events(header, error)]
    numbered = (content | {"sequence_number": number} for number, content in enumerate(events))
    return b"".join(itertools.chain.from_iterable(map(named_event, numbered)))


def _header(body: ResponsesRequest, response_id: str, model: str) -> Json:
    """A response that has no output yet. It repeats the request's settings."""
    repeated = ("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "tool_choice", "tools", "text")
    return {
        "id": response_id,
        "object": "response",
        "created_at": int(time.time()),
        "model": model,
        "status": "in_progress",
        "output": [],
        "error": None,
        "incomplete_details": None,
        "usage": None,
        "store": False,
        "reasoning": body.reasoning and {"effort": body.reasoning.effort},
        # Each of these may be large, and a stream sends it several times.
        **{name: msgspec.Raw(msgspec.json.encode(getattr(body, name))) for name in repeated},
    }


def _failure_events(response: Json, error: ApiError) -> Iterator[Json]:
    """The openai package raises on the first event, and Codex reads only the second."""
    details = error.responses_body()["error"]
    yield {**details, "type": "error", "error": details}
    yield {"type": "response.failed", "response": response | {"status": "failed", "error": details}}


def _custom_input(arguments: str) -> str:
    """If the model has not written the one string that it was asked for, the tool gets all that it wrote."""
    try:
        return msgspec.json.decode(arguments, type=dict[str, str])[CUSTOM_INPUT]
    except (msgspec.DecodeError, KeyError):
        return arguments
