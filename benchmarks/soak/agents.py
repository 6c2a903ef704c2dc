"""Sends a chat by the Responses or the Messages protocol, and reads the answer back as a chat's choice."""

import json
import random
from collections.abc import Callable
from dataclasses import replace

from benchmarks.soak.evidence import Check, Choice, Fault, Json, Request, require
from benchmarks.soak.images import messages_part, responses_part
from benchmarks.soak.refusals import CHAT, MESSAGES, RESPONSES

NAMES = {RESPONSES: "Responses", MESSAGES: "Messages"}
AGENT_KINDS = [f"{name}, {way}" for name in NAMES.values() for way in ("whole", "streamed")]
SAME_FIELDS = """model lora_name stream temperature seed top_k top_p min_p repetition_penalty frequency_penalty
    presence_penalty logit_bias ignore_eos priority cache_salt truncate_prompt_tokens structured_outputs
    chat_template_kwargs thinking_token_budget""".split()  # noqa: SIM905
TRANSLATED_FIELDS = ["messages", "max_tokens", "tools", "tool_choice", "parallel_tool_calls", "response_format"]
TRANSLATABLE = {*SAME_FIELDS, *TRANSLATED_FIELDS, "return_token_ids", "stream_options"}


def translated(rng: random.Random, request: Request) -> Request:
    """The request itself, unless it is a chat that the other protocols can express."""
    chat = request.body
    assert isinstance(chat, dict)
    if request.path != CHAT or not chat.keys() <= TRANSLATABLE or not chat["messages"][0]["content"]:
        return request
    path = RESPONSES if request.kinds & {"JSON object", "allowed tools"} else rng.choice(list(NAMES))
    body = {name: chat[name] for name in SAME_FIELDS if name in chat}
    body |= _responses_fields(chat) if path == RESPONSES else _messages_fields(chat, rng)
    kind = f"{NAMES[path]}, {'streamed' if chat.get('stream') else 'whole'}"
    return replace(request, path=path, body=body, kinds=request.kinds | {kind}, chat=chat)


def read_agent_answer(request: Request, data: bytes, prompt_tokens: int) -> Choice:
    """These protocols give no token ids, so only the numbers of tokens are checked."""
    assert request.chat
    if request.path == RESPONSES:
        response = _final_response(_events(data)) if request.chat.get("stream") else json.loads(data)
        choice, usage = _response_choice(response), response["usage"]
    else:
        message = _final_message(_events(data)) if request.chat.get("stream") else json.loads(data)
        choice, usage = _message_choice(message), message["usage"]
    counted = usage["input_tokens"] + usage.get("cache_read_input_tokens", 0)
    require(counted == prompt_tokens, f"usage counts {counted} tokens for a prompt of {prompt_tokens}.")
    count, limit = usage["output_tokens"], request.chat["max_tokens"]
    right = count == limit if choice.finish_reason == "length" else 0 < count <= limit
    require(right, f"It has {count} tokens of {limit}, and ends by {choice.finish_reason}.")
    return choice


def _responses_fields(chat: Json) -> Json:
    def flat(tool: Json) -> Json:
        return {"type": "function", **tool["function"]}

    system, *others = _with_parts(chat["messages"], responses_part)
    fields = {"instructions": system["content"], "input": others, "max_output_tokens": chat["max_tokens"]}
    fields |= {"tools": list(map(flat, chat.get("tools", ()))), "parallel_tool_calls": chat.get("parallel_tool_calls")}
    match chat.get("tool_choice"):
        case {"allowed_tools": {"mode": mode, "tools": tools}}:
            fields["tool_choice"] = {"type": "allowed_tools", "mode": mode, "tools": list(map(flat, tools))}
        case choice:
            fields["tool_choice"] = flat(choice) if isinstance(choice, dict) else choice
    if form := chat.get("response_format"):
        fields["text"] = {"format": {"type": form["type"], **form.get("json_schema", {})}}
    return fields


def _messages_fields(chat: Json, rng: random.Random) -> Json:
    first, *others = _with_parts(chat["messages"], messages_part)
    texts = (f"x-anthropic-billing-header: cch={rng.getrandbits(20):x};", first["content"])
    functions = (tool["function"] for tool in chat.get("tools", ()))
    tools = [function | {"input_schema": function["parameters"]} for function in functions]
    choice = chat.get("tool_choice", "auto")
    choice = (
        {"type": "tool", **choice["function"]}
        if isinstance(choice, dict)
        else {"type": choice.replace("required", "any")}
    )
    choice["disable_parallel_tool_use"] = not chat.get("parallel_tool_calls", True)
    fields = {"system": [{"type": "text", "text": text} for text in texts], "messages": others}
    if form := chat.get("response_format"):
        fields["output_config"] = {"format": {"type": "json_schema", "schema": form["json_schema"]["schema"]}}
    return fields | {"max_tokens": chat["max_tokens"], "tools": tools, "tool_choice": choice}


def _with_parts(messages: list[Json], translate: Callable[[Json], Json]) -> list[Json]:
    return [
        each if isinstance(each["content"], str) else each | {"content": list(map(translate, each["content"]))}
        for each in messages
    ]


def _events(data: bytes) -> list[Json]:
    *texts, end = data.split(b"\n\n")
    require(not end, "The stream ends within an event.")
    events = []
    for text in texts:
        name, content = text.split(b"\n")
        events.append(event := json.loads(content.removeprefix(b"data: ")))
        require(name == b"event: " + event["type"].encode(), f"{name!r} names another type than its data.")
        if event["type"] == "error":
            raise Fault(Check.SERVER_ERRORS, f"The stream ends in an error: {event['error']}")
    return events


def _final_response(events: list[Json]) -> Json:
    numbers = [event["sequence_number"] for event in events]
    require(numbers == list(range(len(events))), "The events are not numbered in their order.")
    response = events[-1]["response"]
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    require(done == response["output"], "The items that were done are not the response's.")
    for item in done:
        streamed = "".join(event["delta"] for event in events if "delta" in event and event["item_id"] == item["id"])
        require(streamed == _item_text(item), f"The deltas give {streamed!r}, not {_item_text(item)!r}.")
    return response


def _item_text(item: Json) -> str:
    return item["arguments"] if item["type"] == "function_call" else item["content"][0]["text"]


def _response_choice(response: Json) -> Choice:
    def texts(kind: str) -> str:
        return "".join(_item_text(item) for item in response["output"] if item["type"] == kind)

    calls = [item for item in response["output"] if item["type"] == "function_call"]
    reason = {"completed": "stop", "incomplete": "length"}[response["status"]]
    return Choice(text=texts("message"), reasoning=texts("reasoning"), calls=calls, finish_reason=reason)


def _final_message(events: list[Json]) -> Json:
    start, *middle, ending, stop = (event for event in events if event["type"] != "ping")
    require((start["type"], stop["type"]) == ("message_start", "message_stop"), "The message is not whole.")
    blocks: list[Json] = []
    open_index = None
    for event in middle:
        if event["type"] == "content_block_start":
            require(open_index is None, "A block starts within another.")
            open_index = len(blocks)
            blocks.append(event["content_block"])
        require(event["index"] == open_index, f"{event} is not for the open block.")
        if event["type"] == "content_block_delta":
            (field,) = event["delta"].keys() - {"type"}
            blocks[-1][field] = blocks[-1].get(field, "") + event["delta"][field]
        elif event["type"] == "content_block_stop":
            open_index = None
    require(open_index is None, "The last block never stops.")
    return {"content": blocks, "usage": ending["usage"], **ending["delta"]}


def _message_choice(message: Json) -> Choice:
    blocks = message["content"]
    text, reasoning = ("".join(block.get(field, "") for block in blocks) for field in ("text", "thinking"))
    calls = [
        {"name": block["name"], "arguments": block.get("partial_json") or json.dumps(block["input"])}
        for block in blocks
        if block["type"] == "tool_use"
    ]
    reason = {"end_turn": "stop", "tool_use": "tool_calls", "max_tokens": "length"}[message["stop_reason"]]
    return Choice(text=text, reasoning=reasoning, calls=calls, finish_reason=reason)
