"""Lark grammars that constrain tool calls."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from crosswind.text.grammar.argument_syntax import ArgumentSyntax
from crosswind.text.grammar.lark_syntax import (
    GAP_RULE,
    WORD_RULE,
    Layout,
    json_rule,
    literal,
    marker,
    spaced_marker,
    split_at_special_tokens,
)
from crosswind.text.grammar.schemas import TOOL_KEYWORD, Schema, close_objects
from crosswind.text.tools.formats import LLAMA, CallFormat

ANY_SPACE = r"/\s*/"
TERMINALS = (GAP_RULE, WORD_RULE, "TEXT: /(?s:.*)/")


class Tool(NamedTuple):
    name: str
    parameters: Mapping[str, Any] | None
    strict: bool

    def schema(self, syntax: ArgumentSyntax | None = None) -> Schema:
        """Of its arguments. What llguidance cannot enforce is refused if the tool is strict, and relaxed otherwise."""
        schema = close_objects({"type": "object", **(self.parameters or {"properties": {}})})
        about = {"name": self.name, "strict": self.strict, "syntax": msgspec.to_builtins(syntax)}
        return schema | {TOOL_KEYWORD: about}


ANY_ARGUMENTS = Tool("", {"type": "object"}, strict=False)


class CallGrammars:
    """Writes one grammar for a request. Each tool's schema is a `%json` of its own, so its references stay valid."""

    def __init__(
        self,
        tools: Sequence[Tool],
        formats: Sequence[CallFormat],
        parallel: bool,
        layout: Layout,
        special_tokens: Mapping[str, int],
    ) -> None:
        self._tools = tools
        self._formats = formats
        self._parallel = parallel
        self._layout = layout
        self._special_tokens = special_tokens
        self._rules: dict[tuple[str, str], str] = {}  # the names, by the options and the body

    def required(self) -> str:
        """One call or more. The arguments follow the schemas, also of the tools that are not strict."""
        return self._grammar(self._calls(lambda tool: tool))

    def calls_or_content(self, content: Schema, before_content: str, plugin_markers: Sequence[str] = ()) -> str:
        """Either calls, or content that matches a schema. All that is known of a plugin's calls is their markers."""
        if self._formats:
            calls = self._calls(_if_strict)
        else:
            any_marker = " | ".join(marker(tag, self._special_tokens) for tag in plugin_markers)
            calls = f"({any_marker}) ({self._text_and_special()})* TEXT"
        opening = before_content and f"({marker(before_content, self._special_tokens)})?"
        return self._grammar(f"{opening} {json_rule(close_objects(content), self._layout)} | {calls}")

    def free_text(self) -> str:
        """Any text, except that a call that has begun must be well formed, and follow the schema of a strict tool.

        A lazy terminal ends at its first match, which takes the grammar out of `TEXT`. A special token cannot be part
        of a terminal, so only the last one before the name counts.
        """
        parts: list[str] = []
        starts = {each: _before_first_name(each) for each in self._formats if each.is_distinctive}
        used_tokens = set()
        for format, whole in starts.items():
            start = min((other for other in starts.values() if whole.startswith(other)), key=len)
            rest = f"{self._tag(whole.removeprefix(start))} {self._from_name(format, _if_strict)}"
            parts.append(f"{self._lazy('TEXT ' + _as_text(start))} {rest}")
            pieces = split_at_special_tokens(start, self._special_tokens)
            if token := next((piece for piece in reversed(pieces) if piece in self._special_tokens), None):
                used_tokens.add(token)
                up_to_token, tail = f"TEXT {self._tag(token)}", _as_text(start.rpartition(token)[2])
                if tail:  # without it, the token is part of the free text
                    parts += up_to_token, f"{up_to_token} {self._lazy(tail)} {rest}"
                else:
                    parts.append(f"{up_to_token} {rest}")
        for format in self._formats or [LLAMA]:  # a plugin's calls are not described, but they may be such objects
            parts += () if format.is_distinctive else self._after_strict_names(format)
        parts.append(self._text_and_special(but=used_tokens))
        return self._grammar(f"({' | '.join(dict.fromkeys(filter(None, parts)))})* TEXT")

    def _after_strict_names(self, format: CallFormat) -> Iterator[str]:
        """Without a distinctive opening, only the name shows that a call has begun."""
        if format.is_json_object:
            before, end = _as_text(format.before_name.removeprefix("{\n")), ""
        else:
            before = f"({literal(format.opening)} | {literal(format.separator or format.opening)}) {ANY_SPACE}"
            end = self._tag(format.after_arguments)
        after = " | ".join(_as_text(tag) for tag in format.after_name)
        for tool in self._tools:
            if tool.strict:
                start = self._lazy(f"TEXT {before} {_name(tool, format)} ({after})")
                yield f"{start} GAP? {self._arguments(tool, format)} {end}"

    def _calls(self, constrain: Callable[[Tool], Tool]) -> str:
        options = []
        for format in self._formats:
            calls = self._rule(f"{self._tag(_before_first_name(format))} {self._from_name(format, constrain)}")
            options.append(f"{calls} (GAP? {calls})*" if self._parallel and format.separator is None else calls)
        return f"GAP? ({' | '.join(options)}) GAP?"

    def _from_name(self, format: CallFormat, constrain: Callable[[Tool], Tool]) -> str:
        """From the first call's name to the closing tag."""
        tags = [f"{self._tag(tag)} GAP?" if format.allows_space_after(tag) else '""' for tag in format.after_name]
        after_name = self._rule(" | ".join(tags))
        options = [
            f"{_name(tool, format)} {after_name} {self._arguments(constrain(tool), format)}" for tool in self._tools
        ]
        call = self._rule(f"({' | '.join(options)}) {self._after_gap(format.after_arguments)}")
        more = ""
        if self._parallel and format.separator is not None:
            more = f"({self._after_gap(format.separator.strip())} GAP? {self._tag(format.before_name)} {call})*"
        return self._rule(f"{call} {more} {self._after_gap(format.closing)}")

    def _arguments(self, tool: Tool, format: CallFormat) -> str:
        return self._rule(json_rule(tool.schema(format.arguments), self._layout))

    def _text_and_special(self, but: Collection[str] = ()) -> str:
        """`TEXT` does not match special tokens."""
        token_ids = sorted(token_id for tag, token_id in self._special_tokens.items() if tag not in but)
        return f"TEXT <[{','.join(map(str, token_ids))}]>" if token_ids else ""

    def _tag(self, tag: str) -> str:
        return spaced_marker(tag, self._special_tokens)

    def _after_gap(self, tag: str) -> str:
        return tag and f"GAP? {self._tag(tag)}"

    def _lazy(self, terminal: str) -> str:
        return self._rule(terminal, "[lazy]")

    def _rule(self, body: str, options: str = "") -> str:
        return self._rules.setdefault((options, body), f"rule_{len(self._rules)}")

    def _grammar(self, start: str) -> str:
        rules = [f"{name}{options}: {body}" for (options, body), name in self._rules.items()]
        return "\n".join([f"start: {start}", *rules, *TERMINALS])


def _before_first_name(format: CallFormat) -> str:
    return "\n".join(filter(None, (format.opening, format.before_name)))


def _as_text(tag: str) -> str:
    """Part of a terminal that finds the tag in free text, where the model's white space has no bound."""
    return spaced_marker(tag, {}, ANY_SPACE)


def _if_strict(tool: Tool) -> Tool:
    return tool if tool.strict else ANY_ARGUMENTS


def _name(tool: Tool, format: CallFormat) -> str:
    return literal(literal(tool.name)[1:-1] if format.is_json_object else tool.name)
