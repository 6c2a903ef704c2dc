"""Reads grammars in GBNF and in plain Lark, and writes them in Lark with terminals that the lexer cannot misread."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable

from crosswind.text.grammar.expressions import (
    QUANTIFIER,
    Alternation,
    Character,
    Concatenation,
    Expression,
    Repetition,
    UnsupportedSyntax,
    char_range,
    class_regex,
    parse_class,
    parse_literal,
    parse_regex_atom,
    parse_tokens,
    quantifier,
    regex_tokens,
)
from crosswind.text.grammar.lark_syntax import LARK_COMMENT, LARK_REGEX, STRING, literal
from crosswind.text.grammar.terminals import parser_nodes

# Both have two groups: the name of a rule that is being defined, and any other token.
GBNF_TOKEN = re.compile(
    rf"\s+|#[^\r\n]*|([\w-]+)\s*::=|({STRING}|\[(?:\\.|[^\]\\])*\]|{QUANTIFIER}|[\w-]+|.)", re.DOTALL
)
LARK_TOKEN = re.compile(
    rf"\s+|{LARK_COMMENT}|->\s*[\w-]+|(?:^[ \t]*[?!]+)?([\w-]+)[ \t]*:(?!:)"
    rf"|({STRING}(?:\s*\.\.\s*{STRING}|i)?|{LARK_REGEX}|~\s*\d+(?:\s*\.\.\s*\d+)?|{QUANTIFIER}|[\w-]+|.)",
    re.MULTILINE,
)
NON_ASCII = ~char_range(0, 0x7F)


def gbnf_to_lark(grammar: str) -> str:
    """Raises `UnsupportedSyntax` if it is not valid GBNF."""
    return _LarkWriter(_parse_rules(GBNF_TOKEN.findall(grammar), "root", _parse_gbnf_atom)).text


def rewrite_lark(grammar: str) -> str:
    """Raises `UnsupportedSyntax` unless it has only rules, strings and regular expressions without flags."""
    tokens = [(name, each) for name, token in LARK_TOKEN.findall(grammar) for each in _as_gbnf_operators(token)]
    writer = _LarkWriter(_parse_rules(tokens, "start", _parse_lark_atom))
    return writer.text if writer.is_exact else grammar  # its author's terminals are then the better choice


def _parse_rules(tokens: Iterable[tuple[str, str]], start: str, parse_atom: Callable[[str], Expression]) -> Expression:
    bodies: dict[str, list[str]] = {}
    body = None
    for name, token in tokens:
        if name:
            body = bodies[name] = []
        elif token and body is None:
            raise UnsupportedSyntax(f"{token!r:.40} comes before the first rule")
        elif token and body is not None:
            body.append(token)

    rules: dict[str, Alternation] = defaultdict(Alternation)
    for name, body in bodies.items():
        parsed = parse_tokens(body, lambda token: rules[token] if re.match(r"[\w-]", token) else parse_atom(token))
        rules[name].children = parsed.children
    if missing := [name for name in (start, *rules) if name not in bodies]:
        raise UnsupportedSyntax(f"the rule {missing[0]!r} is not defined")
    return rules[start]


def _parse_gbnf_atom(token: str) -> Expression:
    if token == ".":
        return Character(-1)
    if len(token) == 1:
        raise UnsupportedSyntax(f"{token!r} is misplaced, or is not closed")
    return parse_class(token) if token.startswith("[") else parse_literal(token)


def _as_gbnf_operators(token: str) -> list[str]:
    if re.match(r"~\s*\d", token):
        return ["{" + token[1:].replace("..", ",") + "}"]
    return {"[": ["("], "]": [")", "?"]}.get(token, [token])


def _parse_lark_atom(token: str) -> Expression:
    if re.fullmatch(STRING, token):
        return parse_literal(token)
    if ends := re.fullmatch(rf"({STRING})\s*\.\.\s*({STRING})", token):
        return parse_class(f"[{ends[1][1:-1]}-{ends[2][1:-1]}]".replace("[^", r"[\^"))
    if len(token) > 2 and token[0] == token[-1] == "/":
        return parse_tokens(regex_tokens(token[1:-1]), _parse_unicode_regex_atom)
    raise UnsupportedSyntax(f"{token!r:.40} is an extension")


def _parse_unicode_regex_atom(token: str) -> Character:
    r"""In a grammar, `\d` and `\w` also match characters outside ASCII."""
    character = parse_regex_atom(token)
    return Character(character.members | NON_ASCII, token) if re.search(r"\\[dDwW]", token) else character


class _LarkWriter:
    def __init__(self, start: Expression) -> None:
        self._in_parser, self.is_exact = parser_nodes(start)
        self._names: dict[Expression, str] = {}
        self._pending: list[Expression] = []
        lines = [f"start: {self._name(start)}"]
        while self._pending:
            node = self._pending.pop()
            lines.append(f"{self._names[node]}: {self._body(node)}")
        self.text = "\n".join(lines)

    def _name(self, node: Expression) -> str:
        """Lark tells a rule from a terminal by the case of its name."""
        if node not in self._names:
            self._names[node] = f"{'rule' if node in self._in_parser else 'TERMINAL'}_{len(self._names)}"
            self._pending.append(node)
        return self._names[node]

    def _body(self, node: Expression) -> str:
        if isinstance(node, Character):
            return f"/{node.regex or class_regex(node.members)}/"
        if isinstance(node, Repetition):
            return self._part(node.child, node) + quantifier(node.minimum, node.maximum)
        if isinstance(node, Concatenation):
            if node not in self._in_parser and (text := _fixed_text(node)) is not None:
                return literal(text)
            return " ".join(self._part(child, node) for child in node.children)
        options = node.children
        if node in self._in_parser:  # the parser limits the number of alternatives, so those of the lexer become one
            in_lexer = [option for option in options if option not in self._in_parser]
            options = [option for option in options if option in self._in_parser]
            options += [Alternation(in_lexer)] if in_lexer else []
        return " | ".join(self._part(option, node) for option in options)

    def _part(self, node: Expression, parent: Expression) -> str:
        """llguidance limits the depth of parentheses, so every group has a name."""
        is_inline = isinstance(node, Character) or (isinstance(node, Concatenation) and isinstance(parent, Alternation))
        if is_inline and (node in self._in_parser) == (parent in self._in_parser):
            return self._body(node)
        return self._name(node)


def _fixed_text(node: Concatenation) -> str | None:
    sets = [child.members if isinstance(child, Character) else 0 for child in node.children]
    if all(members > 0 and members.bit_count() == 1 for members in sets):
        return "".join(chr(members.bit_length() - 1) for members in sets)
    return None
