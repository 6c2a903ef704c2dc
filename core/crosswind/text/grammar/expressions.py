"""The syntax tree that regular expressions, GBNF and Lark share, and its parser."""

import re
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

CharSet = int
"""Bit `n` is set if code point `n` is in the set. A complement is a negative number, so it takes little memory."""


class UnsupportedSyntax(ValueError):
    """The text may be valid for llguidance, but Crosswind cannot translate it."""


@dataclass(eq=False)
class Character:
    members: CharSet
    regex: str | None = None
    """The class as the user wrote it, if llguidance gives it more members outside ASCII."""


@dataclass(eq=False)
class Concatenation:
    children: list["Expression"] = field(default_factory=list)


@dataclass(eq=False)
class Alternation:
    """A group, or a rule. A reference to a rule is that rule's node, so a grammar is a graph and may have cycles."""

    children: list["Expression"] = field(default_factory=list)


@dataclass(eq=False)
class Repetition:
    child: "Expression"
    minimum: int
    maximum: int | None


Expression = Character | Concatenation | Alternation | Repetition


def char_range(first: int, last: int) -> CharSet:
    return (2 << last) - (1 << first)


def char_set(characters: str) -> CharSet:
    return sum(1 << ord(character) for character in set(characters))


SURROGATES = char_range(0xD800, 0xDFFF)
DIGITS = char_set("0123456789")
CLASS_ESCAPES = {
    "d": DIGITS,
    "w": DIGITS | char_range(ord("a"), ord("z")) | char_range(ord("A"), ord("Z")) | char_set("_"),
    "s": char_set("\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000") | char_range(0x2000, 0x200A),
}
CONTROL_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v"}
SHORT_QUANTIFIERS = {"*": (0, None), "+": (1, None), "?": (0, 1)}

CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|[^\\]"
QUANTIFIER = r"[*+?]|\{\s*\d+\s*(?:,\s*\d*\s*)?\}"
# A class that uses Rust's nesting or set operators does not match, and so is reported as unsupported.
REGEX_CLASS = r"\[(?!\^?\])(?:\\.|(?!&&|--|~~)[^\[\]\\])+\]"
REGEX_TOKEN = re.compile(rf"({QUANTIFIER})\??|(\()\?:|({REGEX_CLASS}|{CHARACTER})", re.DOTALL)


def children(node: Expression) -> list[Expression]:
    return [] if isinstance(node, Character) else [node.child] if isinstance(node, Repetition) else node.children


def parse_tokens(tokens: Iterable[str], parse_atom: Callable[[str], Expression]) -> Alternation:
    """Handles parentheses, `|` and quantifiers, and gives every other token to `parse_atom`."""
    groups = [Alternation([Concatenation()])]
    for token in tokens:
        items = children(groups[-1].children[-1])
        if token == "(":
            groups.append(Alternation([Concatenation()]))
            items.append(groups[-1])
        elif token == ")" and len(groups) > 1:
            groups.pop()
        elif token == "|":
            groups[-1].children.append(Concatenation())
        elif not (token == ")" or re.fullmatch(QUANTIFIER, token)):
            items.append(parse_atom(token))
        elif token != ")" and items:
            items[-1] = Repetition(items[-1], *_bounds(token))
        else:
            raise UnsupportedSyntax(f"{token!r} is misplaced")
    if len(groups) > 1:
        raise UnsupportedSyntax("a parenthesis is not closed")
    return groups[0]


def regex_tokens(regex: str) -> list[str]:
    """Drops the `?` of a lazy quantifier and the `?:` of a group, which do not change what matches."""
    return ["".join(groups) for groups in REGEX_TOKEN.findall(regex)]


def parse_regex_atom(token: str) -> Character:
    r"""`\d` and `\w` are ASCII, as in JSON Schema."""
    if token in ("^", "$", "[", "{", r"\<", r"\>"):
        raise UnsupportedSyntax(f"{token!r} is not supported here")
    if token == ".":
        return Character(~char_set("\n"))
    return parse_class(token) if token.startswith("[") else Character(_members(token))


def parse_class(token: str) -> Character:
    """Of the form `[a-z_]` or `[^a-z_]`."""
    members = 0
    for first, last in re.findall(f"({CHARACTER})(?:-({CHARACTER}))?", token[1:-1].removeprefix("^"), re.DOTALL):
        if last and _code_point(first) > _code_point(last):
            raise UnsupportedSyntax(f"the range {first}-{last} is empty")
        members |= char_range(_code_point(first), _code_point(last)) if last else _members(first)
    return Character(~members if token.startswith("[^") else members)


def parse_literal(token: str) -> Concatenation:
    """A string in double quotes."""
    return Concatenation([Character(1 << _code_point(each)) for each in re.findall(CHARACTER, token[1:-1], re.DOTALL)])


def ranges(members: CharSet) -> Iterator[tuple[int, int]]:
    """The first and the last code point of each run, highest first. Surrogates are not characters, and are left out."""
    members &= ~SURROGATES
    edges = members ^ (members << 1)  # a bit at the start of each run, and one after its end
    is_start, last = members < 0, sys.maxunicode
    while edges:
        edge = edges.bit_length() - 1
        edges ^= 1 << edge
        if not is_start:
            last = edge - 1
        elif edge <= last:
            yield edge, last
        is_start = not is_start


def class_regex(members: CharSet) -> str:
    runs = "".join(
        rf"\x{{{first:x}}}" + (rf"-\x{{{last:x}}}" if last > first else "") for first, last in ranges(members)
    )
    return f"[{runs}]" if runs else r"[^\s\S]"


def quantifier(minimum: int, maximum: int | None) -> str:
    return f"{{{minimum},{'' if maximum is None else maximum}}}"


def _bounds(token: str) -> tuple[int, int | None]:
    if token in SHORT_QUANTIFIERS:
        return SHORT_QUANTIFIERS[token]
    counts = token[1:-1].split(",")
    return int(counts[0]), int(counts[-1]) if counts[-1].strip() else None


def _members(character: str) -> CharSet:
    if members := CLASS_ESCAPES.get(character[1:].lower()):
        return ~members if character[1].isupper() else members
    return 1 << _code_point(character)


def _code_point(character: str) -> int:
    if len(character) > 2:
        code_point = int(character[2:], 16)
        if code_point <= sys.maxunicode and not 0xD800 <= code_point <= 0xDFFF:
            return code_point
    elif len(character) == 1 or not character[1].isalnum():
        return ord(character[-1])
    elif character[1] in CONTROL_ESCAPES:
        return ord(CONTROL_ESCAPES[character[1]])
    raise UnsupportedSyntax(f"the escape {character} is not valid")
