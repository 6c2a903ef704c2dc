"""Finds out, by rendering probes, in which shape a chat template shows all of a conversation.

Published templates differ in what they accept, and many leave out in silence what they do not know. A probe is a
conversation whose texts are replaced by unique markers, so a missing marker proves that the template dropped a text.
"""

import hashlib
import re
import secrets
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from itertools import pairwise
from typing import Any

from crosswind.errors import InputError
from crosswind.text import rewrites
from crosswind.text.cancellation import interruptible
from crosswind.text.conversation import Conversation, Message, function_of
from crosswind.text.rewrites import Rewrite, parsed_arguments, with_function

MARKER_PREFIX = str(10**9 + secrets.randbelow(10**9))  # digits survive any escaping, and no client can guess these
MARKER = re.compile(MARKER_PREFIX + r"(\d{7})")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
MAX_CACHED_STRUCTURES = 4096
MANY_MESSAGES = 256  # some templates take quadratic time, and then seconds for more messages than this
ALWAYS_PROBED_TURNS = 8  # at each end of a conversation

SYSTEM, USER, ASSISTANT = ({"role": role, "content": "text"} for role in ("system", "user", "assistant"))
FUNCTION = {"name": "f", "description": "text", "parameters": {"type": "object", "properties": {}}}
PROBE_OPTIONS = {"add_generation_prompt": True}
TOOL_PROBE_OPTIONS = PROBE_OPTIONS | {"tools": [{"type": "function", "function": FUNCTION}]}


def _calls(count: int = 1, content: str = "", arguments: str = '{"a": 1}', **result: str) -> Conversation:
    """An assistant's calls, and their results."""
    function = {"name": "f", "arguments": arguments}
    calls = [{"id": str(index), "type": "function", "function": function} for index in range(count)]
    results = [{"role": "tool", "content": "text", "tool_call_id": str(index), **result} for index in range(count)]
    return [{"role": "assistant", "content": content, "tool_calls": calls}, *results]


PROBES: list[tuple[Conversation, list[set[Rewrite]]]] = [
    ([USER, USER], [{rewrites.join_repeated_roles}]),
    ([ASSISTANT, USER], [{rewrites.start_with_user}]),
    ([SYSTEM, USER], [{rewrites.system_as_user}]),
    ([SYSTEM, SYSTEM, USER], [{rewrites.join_leading_system}]),
    ([SYSTEM, USER, ASSISTANT, SYSTEM, USER], [{rewrites.later_system_as_user}]),
    (
        [USER, *_calls()],
        [
            {rewrites.name_results},
            {rewrites.calls_as_text},
            {rewrites.results_as_user},
            {rewrites.calls_as_text, rewrites.results_as_user},
        ],
    ),
    ([SYSTEM, USER, *_calls()], [{rewrites.system_as_user}]),
    ([USER, *_calls(count=2)], [{rewrites.one_call_per_message}]),
    ([USER, *_calls(arguments="{")], [{rewrites.wrap_invalid_arguments}]),
    (
        [USER, *_calls(content="text"), ASSISTANT, USER],
        [{rewrites.split_text_from_calls}, {rewrites.split_text_from_calls_by_user}],
    ),
]
"""Conversations that some templates cannot show, each with the rewrites that may help, the mildest first."""

REWRITE_ORDER: list[Rewrite] = [
    rewrites.wrap_invalid_arguments,
    rewrites.name_results,
    rewrites.one_call_per_message,
    rewrites.calls_as_text,
    rewrites.results_as_user,
    rewrites.join_leading_system,
    rewrites.later_system_as_user,
    rewrites.system_as_user,
    rewrites.join_repeated_roles,
    rewrites.split_reasoning_and_text_from_calls,
    rewrites.split_text_from_calls,
    rewrites.split_text_from_calls_by_user,
    rewrites.start_with_user,
    rewrites.developer_as_system,
    rewrites.shorten_ids,
    rewrites.ids_from_names,
    rewrites.arguments_as_objects,
    rewrites.arguments_as_text,
    rewrites.content_as_parts,
]
PLAIN_TURNS: set[Rewrite] = {
    rewrites.calls_as_text,
    rewrites.results_as_user,
    rewrites.system_as_user,
    rewrites.join_repeated_roles,
    rewrites.start_with_user,
}
"""The last resort: these leave only the texts of a user and an assistant who alternate."""


class ChatTemplate:
    """Thread-safe. `content_format` is "string", "openai" (a list of parts), or "auto"."""

    def __init__(self, hf: Any, text: str, content_format: str) -> None:
        self._hf = hf
        self._text = text
        self._format = self._find_format(content_format)
        self._repairs = self._find_repairs()
        self._by_structure: dict[bytes, set[Rewrite]] = {}

    def render(self, conversation: Conversation, options: Mapping[str, Any], tokenize: bool = False) -> Any:
        """transformers runs the template in Jinja's sandbox. It may raise anything."""
        arguments = {"chat_template": self._text, "tokenize": tokenize, "return_dict": False}
        with interruptible() if len(conversation) > MANY_MESSAGES else nullcontext():
            return self._hf.apply_chat_template(conversation, **arguments, **options)

    def render_without_repairs(self, conversation: Conversation, options: Mapping[str, Any]) -> str | None:
        """What the template shows by itself, or None if it raises."""
        return self._render_probe(conversation, self._format, options)

    def adapt(self, conversation: Conversation, options: Mapping[str, Any]) -> Conversation:
        """The conversation, changed no more than needed for the template to show all of it."""
        indices = _sample(conversation)
        probe, marked = _make_probe([conversation[index] for index in indices])
        structure = (probe, {**options, "tools": bool(options.get("tools"))})
        key = hashlib.sha256(ascii(structure).encode()).digest()
        if (chosen := self._by_structure.get(key)) is None:
            chosen = self._choose(probe, [(indices[each], probe[each]["role"]) for each in marked], options)
            if chosen is None:  # the template raises on the probe; rendering the real conversation gives its reason
                return _rewrite(conversation, self._format)
            if len(self._by_structure) >= MAX_CACHED_STRUCTURES:
                self._by_structure.clear()
            self._by_structure[key] = chosen
        return _rewrite(conversation, chosen)

    def _choose(
        self, probe: Conversation, marked: list[tuple[int, str]], options: Mapping[str, Any]
    ) -> set[Rewrite] | None:
        """`marked` has, for each marker, the index and the role of its message in the real conversation."""
        missing: set[int] = set()
        for chosen in (self._format, self._format | self._repairs, self._format | PLAIN_TURNS):
            if (prompt := self._render_probe(probe, chosen, options)) is None:
                continue
            if not (missing := _missing_markers(prompt, len(marked))):
                without_documents = {**options, "documents": None}
                if options.get("documents") and prompt == self._render_probe(probe, chosen, without_documents):
                    raise InputError("The chat template does not show documents. Put them in a message.", "documents")
                return chosen
        if missing:
            index, role = marked[min(missing)]
            raise InputError(
                f"The chat template leaves out message {index}, whose role is {role!r:.80}. "
                "Change the message, or use another template (--chat-template).",
                "messages",
            )
        return None

    def _find_format(self, content_format: str) -> set[Rewrite]:
        """The rewrites that every conversation gets."""
        found: set[Rewrite] = set()
        as_parts: set[Rewrite] = {rewrites.content_as_parts}
        if content_format == "auto":
            found |= self._first_that_shows([USER, ASSISTANT, USER], found, [set(), as_parts])
        elif content_format == "openai":
            found |= as_parts
        if not self._knows_developer(found):
            found.add(rewrites.developer_as_system)
        if "<|tool_call_argument_begin|>" in self._text:
            found.add(rewrites.ids_from_names)
        as_objects: set[Rewrite] = {rewrites.arguments_as_objects}
        as_text: set[Rewrite] = {rewrites.arguments_as_text}
        choices = [as_text, as_objects] if self._prints_arguments_raw(found) else [as_objects, as_text]
        choices += [choice | {rewrites.shorten_ids} for choice in choices]
        found |= self._first_that_shows([USER, *_calls(name="f")], found, choices) or as_objects
        return found | self._keep_text_before_results(found)

    def _find_repairs(self) -> set[Rewrite]:
        """The rewrites for a conversation that the template cannot show as it is."""
        found: set[Rewrite] = set()
        for conversation, choices in PROBES:
            found |= self._first_that_shows(conversation, self._format | found, [set(), *choices])
        return found

    def _knows_developer(self, applied: set[Rewrite]) -> bool:
        """Some templates print any role that they are given, so it must treat this one unlike an invented one."""
        known, invented = (
            (self._render_probe([SYSTEM | {"role": role, "content": _marker(0)}, USER], applied, PROBE_OPTIONS) or "")
            .lower()
            .replace(role, "developer")
            for role in ("developer", "xeveloper")
        )
        return _marker(0) in known and known != invented

    def _prints_arguments_raw(self, applied: set[Rewrite]) -> bool:
        """Such a template expects JSON text, and would show an object in Python's syntax."""
        probe = rewrites.arguments_as_objects(_make_probe([USER, *_calls(name="f")])[0])
        prompt = self._render_probe(probe, applied, TOOL_PROBE_OPTIONS) or ""
        return str(parsed_arguments(probe[1]["tool_calls"][0])) in prompt

    def _keep_text_before_results(self, applied: set[Rewrite]) -> set[Rewrite]:
        """Gemma 4's templates show the text beside a call after its result, and then open no turn for the reply."""
        probe, marked = _make_probe([USER, *_calls(content="text", name="f")])
        text, result, reasoning = map(_marker, (marked.index(1), marked.index(2), len(marked)))
        probe[1]["reasoning_content"] = reasoning
        if text not in (self._render_probe(probe, applied, TOOL_PROBE_OPTIONS) or "").partition(result)[2]:
            return set()
        in_order: set[Rewrite] = {rewrites.split_reasoning_and_text_from_calls}
        keeps_reasoning = reasoning in (self._render_probe(probe, applied | in_order, TOOL_PROBE_OPTIONS) or "")
        return in_order if keeps_reasoning else {rewrites.split_text_from_calls}

    def _first_that_shows(
        self, conversation: Conversation, applied: set[Rewrite], choices: Sequence[set[Rewrite]]
    ) -> set[Rewrite]:
        """The first of `choices` with which the template shows the whole conversation. Empty if there is none."""
        probe, marked = _make_probe(conversation)
        options = TOOL_PROBE_OPTIONS if any("tool_calls" in message for message in probe) else PROBE_OPTIONS
        for choice in choices:
            if not _missing_markers(self._render_probe(probe, applied | choice, options) or "", len(marked)):
                return choice
        return set()

    def _render_probe(self, probe: Conversation, chosen: set[Rewrite], options: Mapping[str, Any]) -> str | None:
        """None if the template raises."""
        rewritten = _rewrite(probe, chosen)
        with suppress(Exception):
            return self.render(rewritten, options)
        return None


def _rewrite(conversation: Conversation, chosen: set[Rewrite]) -> Conversation:
    for rewrite in REWRITE_ORDER:
        if rewrite in chosen:
            conversation = rewrite(conversation)
    return conversation


def _sample(conversation: Conversation) -> list[int]:
    """The indices of the messages to probe: both ends, and between them one turn of each structure.

    Some templates take quadratic time, and an agent's conversation repeats a few structures hundreds of times.
    """
    starts = [index for index, message in enumerate(conversation) if not index or message["role"] == "assistant"]
    turns = [range(start, end) for start, end in pairwise([*starts, len(conversation)])]
    middle = turns[ALWAYS_PROBED_TURNS:-ALWAYS_PROBED_TURNS]
    by_structure = {ascii(_make_probe(conversation[turn.start : turn.stop])[0]): turn for turn in reversed(middle)}
    skipped = set(middle).difference(by_structure.values())
    return [index for turn in turns if turn not in skipped for index in turn]


def _make_probe(conversation: Conversation) -> tuple[Conversation, list[int]]:
    """Returns the probe, and for each marker the index of its message. Conversations of one structure share a probe."""
    probe: Conversation = []
    marked: list[int] = []

    def mark() -> str:
        marked.append(len(probe))
        return _marker(len(marked) - 1)

    def mark_call(call: Message) -> Message:
        arguments = parsed_arguments(call)
        if not isinstance(arguments, Mapping):
            return with_function(call, arguments="{" + mark())
        name = function_of(call).get("name") if arguments else mark()
        return with_function(call, name=name, arguments={key: mark() for key in arguments})

    for message in conversation:
        # Templates leave out the reasoning of earlier turns on purpose, so it gets no marker.
        changes: dict[str, Any] = {key: "text" for key in (*REASONING_KEYS, "refusal") if message.get(key)}
        if message["content"].strip():
            changes["content"] = mark()
        if "tool_calls" in message:
            changes["tool_calls"] = list(map(mark_call, message["tool_calls"]))
        probe.append(message | changes)
    ids: dict[str, str] = {}
    return rewrites.map_ids(probe, lambda call_id: ids.setdefault(call_id, f"call_{len(ids):016}")), marked


def _marker(number: int) -> str:
    return f"{MARKER_PREFIX}{number:07}"


def _missing_markers(prompt: str, count: int) -> set[int]:
    return set(range(count)).difference(map(int, MARKER.findall(prompt)))
