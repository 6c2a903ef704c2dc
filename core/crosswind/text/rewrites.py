"""Rewrites a conversation for chat templates that cannot show it as it is.

Every rewrite keeps all texts, calls and results, and leaves its input unchanged.
"""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count, groupby, takewhile, zip_longest
from typing import Any

from crosswind.text.conversation import Conversation, Message, function_of

Rewrite = Callable[[Conversation], Conversation]

SYSTEM_ROLES = ("system", "developer")
RESULT_ROLES = ("tool", "function")
SHORT_ID_LENGTH = 9  # Mistral's templates refuse any other


def with_function(call: Message, **changes: Any) -> dict[str, Any]:
    return {**call, "function": {**call["function"], **changes}} if "function" in call else {**call, **changes}


def parsed_arguments(call: Message) -> Any:
    """OpenAI's arguments are JSON text. Invalid text, such as that of a call cut off by max_tokens, stays text."""
    arguments = function_of(call).get("arguments") or {}
    try:
        return json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        return arguments


def arguments_as_objects(conversation: Conversation) -> Conversation:
    return _map_calls(conversation, lambda call: with_function(call, arguments=parsed_arguments(call)))


def arguments_as_text(conversation: Conversation) -> Conversation:
    def convert(call: Message) -> Message:
        arguments = function_of(call).get("arguments") or {}
        return call if isinstance(arguments, str) else with_function(call, arguments=_to_json(arguments))

    return _map_calls(conversation, convert)


def content_as_parts(conversation: Conversation) -> Conversation:
    return [message | {"content": [{"type": "text", "text": message["content"]}]} for message in conversation]


def developer_as_system(conversation: Conversation) -> Conversation:
    return [message | {"role": "system"} if message["role"] == "developer" else message for message in conversation]


def shorten_ids(conversation: Conversation) -> Conversation:
    """A hash, so that an id is the same in every turn, and the prefix cache still hits."""

    def shorten(call_id: str) -> str:
        digest = hashlib.sha256(call_id.encode(errors="replace")).hexdigest()
        return call_id if len(call_id) == SHORT_ID_LENGTH else digest[:SHORT_ID_LENGTH]

    return map_ids(conversation, shorten)


def ids_from_names(conversation: Conversation) -> Conversation:
    """Kimi writes `functions.NAME:NUMBER` before a call's arguments, and its template shows only the id there."""
    rewritten, numbers = [], count()
    for message, results in _with_results(conversation):
        calls = message.get("tool_calls", ())
        new_ids = [f"functions.{function_of(call).get('name')}:{next(numbers)}" for call in calls]
        by_old_id = {str(call.get("id")): new_id for call, new_id in zip(calls, new_ids, strict=True)}
        renamed = [{**call, "id": new_id} for call, new_id in zip(calls, new_ids, strict=True)]
        rewritten.append(message | {"tool_calls": renamed} if calls else message)
        rewritten += [each | {"tool_call_id": by_old_id.get(str(each.get("tool_call_id")), "")} for each in results]
    return rewritten


def map_ids(conversation: Conversation, convert: Callable[[str], str]) -> Conversation:
    def with_id(item: Any, key: str) -> Any:
        return {**item, key: convert(str(item[key]))} if key in item else item

    results_done = [with_id(message, "tool_call_id") for message in conversation]
    return _map_calls(results_done, lambda call: with_id(call, "id"))


def wrap_invalid_arguments(conversation: Conversation) -> Conversation:
    def wrap(call: Message) -> Message:
        arguments = parsed_arguments(call)
        return call if isinstance(arguments, Mapping) else with_function(call, arguments={"arguments": arguments})

    return _map_calls(conversation, wrap)


def name_results(conversation: Conversation) -> Conversation:
    """Gives each result the `name` of the function that was called."""
    rewritten = []
    for message, results in _with_results(conversation):
        names = {str(call.get("id")): function_of(call).get("name") for call in message.get("tool_calls", ())}
        rewritten += [message, *({"name": names.get(str(each.get("tool_call_id")), "")} | each for each in results)]
    return rewritten


def one_call_per_message(conversation: Conversation) -> Conversation:
    """Parallel calls become a series, in which each call is followed by its result."""
    rewritten = []
    for message, results in _with_results(conversation):
        calls = message.get("tool_calls", ())
        positions = {str(call.get("id")): position for position, call in enumerate(calls)}
        results.sort(key=lambda result: positions.get(str(result.get("tool_call_id")), len(calls)))
        turns = [{"role": message["role"], "content": "", "tool_calls": [call]} for call in calls[1:]]
        turns.insert(0, message | {"tool_calls": calls[:1]} if calls else message)
        rewritten += [each for pair in zip_longest(turns, results) for each in pair if each]
    return rewritten


def calls_as_text(conversation: Conversation) -> Conversation:
    rewritten = []
    for message in map(dict, conversation):
        calls = message.pop("tool_calls", ())
        texts = [
            _to_json({"name": function_of(call).get("name"), "arguments": parsed_arguments(call)}) for call in calls
        ]
        rewritten.append(message | {"content": "\n".join(filter(None, [message["content"], *texts]))})
    return rewritten


def results_as_user(conversation: Conversation) -> Conversation:
    return [
        _user(f"Tool result: {message['content']}") if message["role"] in RESULT_ROLES else message
        for message in conversation
    ]


def join_leading_system(conversation: Conversation) -> Conversation:
    leading = _leading_system(conversation)
    return [_join(leading), *conversation[len(leading) :]] if leading else conversation


def later_system_as_user(conversation: Conversation) -> Conversation:
    """It stays in its position, so that the prompt of the turns before it is unchanged."""
    leading = _leading_system(conversation)
    return leading + system_as_user(conversation[len(leading) :])


def system_as_user(conversation: Conversation) -> Conversation:
    return [_user(message["content"]) if message["role"] in SYSTEM_ROLES else message for message in conversation]


def join_repeated_roles(conversation: Conversation) -> Conversation:
    rewritten = []
    for role, group in groupby(conversation, lambda message: message["role"]):
        messages = list(group)
        rewritten += [_join(messages)] if role in ("user", "assistant") else messages
    return rewritten


def split_text_from_calls(conversation: Conversation, between: Sequence[dict[str, Any]] = ()) -> Conversation:
    rewritten = []
    for message in conversation:
        if message["content"] and "tool_calls" in message:
            rewritten += [{"role": message["role"], "content": message["content"]}, *between, message | {"content": ""}]
        else:
            rewritten.append(message)
    return rewritten


def split_text_from_calls_by_user(conversation: Conversation) -> Conversation:
    """For templates that also require user and assistant to alternate."""
    return split_text_from_calls(conversation, [_user("")])


def split_reasoning_and_text_from_calls(conversation: Conversation) -> Conversation:
    """As `split_text_from_calls`, but the reasoning goes with the text, which is the order that a model writes."""
    rewritten = []
    for message in conversation:
        if message["content"] and "tool_calls" in message:
            rewritten.append({key: value for key, value in message.items() if key != "tool_calls"})
            message = {"role": message["role"], "content": "", "tool_calls": message["tool_calls"]}
        rewritten.append(message)
    return rewritten


def start_with_user(conversation: Conversation) -> Conversation:
    leading = _leading_system(conversation)
    rest = conversation[len(leading) :]
    return conversation if rest and rest[0]["role"] == "user" else [*leading, _user(""), *rest]


def _map_calls(conversation: Conversation, convert: Callable[[Message], Message]) -> Conversation:
    return [
        message | {"tool_calls": list(map(convert, message["tool_calls"]))} if "tool_calls" in message else message
        for message in conversation
    ]


def _with_results(conversation: Conversation) -> Iterator[tuple[dict[str, Any], Conversation]]:
    """Each message that is not a result, with the results that follow it."""
    starts = [index for index, message in enumerate(conversation) if not index or message["role"] not in RESULT_ROLES]
    for start, end in zip_longest(starts, starts[1:]):
        yield conversation[start], conversation[start + 1 : end]


def _leading_system(conversation: Conversation) -> Conversation:
    return list(takewhile(lambda message: message["role"] in SYSTEM_ROLES, conversation))


def _join(messages: Conversation) -> dict[str, Any]:
    joined = messages[0] | {"content": "\n\n".join(message["content"] for message in messages if message["content"])}
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    return joined | {"tool_calls": calls} if calls else joined


def _user(content: str) -> dict[str, Any]:
    return {"role": "user", "content": content}


def _to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
