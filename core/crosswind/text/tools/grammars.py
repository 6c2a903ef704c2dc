"""Schemas and Lark grammars that constrain tool calls."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from crosswind.backend.tool_parser import ToolParser
from crosswind.text.grammar.lark_syntax import Layout, json_rule, layout_rules, literal, marker
from crosswind.text.grammar.schemas import TOOL_KEYWORD, Schema, close_objects
from crosswind.text.tools.json_calls import ARGUMENT_KEYS
from crosswind.text.tools.parsers import JsonToolParser

NAME_KEY = literal('"name"')
ARGUMENTS_KEY = "(" + " | ".join(literal(f'"{key}"') for key in ARGUMENT_KEYS) + ")"
TEXT_RULES = ("TEXT: /(?s:.*)/", r"GAP: /\s*/", r"SHORT_GAP: /\s{0,8}/")


class Tool(NamedTuple):
    name: str
    parameters: Mapping[str, Any] | None
    strict: bool

    def schema(self) -> Schema:
        """Of its arguments. What llguidance cannot enforce is refused if the tool is strict, and relaxed otherwise."""
        schema = close_objects({"type": "object", **(self.parameters or {"properties": {}})})
        return schema | {TOOL_KEYWORD: {"name": self.name, "strict": self.strict}}


class CallGrammars:
    """Writes the grammars for one request. Each tool's schema is a `%json` of its own, so its references stay valid."""

    def __init__(self, tools: list[Tool], parallel: bool, layout: Layout, special_tokens: Mapping[str, int]) -> None:
        self._tools = tools
        self._parallel = parallel
        self._layout = layout
        self._special_tokens = special_tokens

    def required(self) -> str:
        """A JSON array of one call or more."""
        call = self._call_rule({tool.name: tool.schema() for tool in self._tools}, literal('"arguments"'))
        return "\n".join([f'start: "[" call {"(COMMA call)*" * self._parallel} "]"', call, *layout_rules(self._layout)])

    def calls_or_content(self, parser: ToolParser, content: Schema) -> str:
        """Either calls, as the model writes them for `parser`, or content that matches a schema."""
        rules = [f"start: {json_rule(close_objects(content), self._layout)} | calls", *layout_rules(self._layout)]
        if not isinstance(parser, JsonToolParser):  # all that is known of a plugin's calls is their markers
            any_marker = " | ".join(map(self._marker, parser.markers))
            return "\n".join([*rules, f"calls: ({any_marker}) ({self._text_and_special()})* TEXT", *TEXT_RULES])
        schemas = {tool.name: tool.schema() if tool.strict else {"type": "object"} for tool in self._tools}
        opening = self._marker(parser.opening) + "?" * (parser.opening not in parser.markers)
        tagged = f"{opening} call {self._marker(parser.closing)}"
        more = f"({literal(parser.separator)} {tagged})*" * self._parallel
        return "\n".join([*rules, f"calls: {tagged} {more}", self._call_rule(schemas, ARGUMENTS_KEY)])

    def free_text(self, only_after: str | None) -> str:
        """Any text, except that the arguments of a strict tool follow its schema.

        That needs only the name and the key of the arguments, so it works with any tags around a JSON call. After the
        tag `only_after`, a call must also name one of the tools.
        """
        rules, parts, names = [*TEXT_RULES], [], []
        for index, tool in enumerate(self._tools):
            name = literal(literal(tool.name))
            if tool.strict:
                words = " GAP ".join([NAME_KEY, '":"', name, '","', ARGUMENTS_KEY, '":"'])
                rules.append(f"opening_{index}[lazy]: TEXT {words}")
                rules.append(f'arguments_{index}: " "? {json_rule(tool.schema(), self._layout)}')
                parts.append(f"opening_{index} arguments_{index}")
                name += f' SHORT_GAP "," SHORT_GAP {ARGUMENTS_KEY} SHORT_GAP ":" arguments_{index}'
            names.append(name)
        if only_after and only_after in self._special_tokens:
            parts.append(f'TEXT {self._marker(only_after)} SHORT_GAP "{{" SHORT_GAP {NAME_KEY} SHORT_GAP ":" name')
        elif only_after:
            rules.append(f'opening[lazy]: TEXT {literal(only_after)} GAP "{{" GAP {NAME_KEY} GAP ":"')
            parts.append("opening name")
        if only_after:
            rules.append(f"name: SHORT_GAP ({' | '.join(names)})")
        parts.append(self._text_and_special(but=only_after))
        return "\n".join([f"start: ({' | '.join(filter(None, parts))})* TEXT", *rules])

    def _call_rule(self, schemas: Mapping[str, Schema], key: str) -> str:
        options = [
            f"{literal(literal(name))} COMMA {key} COLON {json_rule(schema, self._layout)}"
            for name, schema in schemas.items()
        ]
        return f'call: "{{" {NAME_KEY} COLON ({" | ".join(options)}) "}}"'

    def _text_and_special(self, but: str | None = None) -> str:
        """`TEXT` does not match special tokens."""
        token_ids = sorted(token_id for tag, token_id in self._special_tokens.items() if tag != but)
        return f"TEXT <[{','.join(map(str, token_ids))}]>" if token_ids else ""

    def _marker(self, tag: str) -> str:
        return marker(tag, self._special_tokens)
