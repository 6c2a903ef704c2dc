"""Lark terminals for JSON's strings and numbers, in the spellings that serialisers and models use."""

import functools
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from decimal import Decimal
from typing import Any

from crosswind.text.grammar.expressions import (
    Alternation,
    Character,
    CharSet,
    Expression,
    Repetition,
    char_range,
    char_set,
    class_regex,
    parse_regex_atom,
    parse_tokens,
    quantifier,
    ranges,
    regex_tokens,
)
from crosswind.text.grammar.lark_syntax import literal

SHORT_ESCAPES = {'"': '"', "\\": r"\\", "/": r"\/", "\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}
PYTHON_ESCAPES = {"'": "'", "\\": r"\\", "\n": "n", "\r": "r", "\t": "t"}
MUST_BE_ESCAPED = char_range(0, 0x1F) | char_set('"\\')
PLAIN_ASCII = char_range(0x20, 0x7E) & ~char_set('"\\/')
HEX_DIGITS = "0123456789abcdef"

INTEGER = r"-?(0|[1-9][0-9]*)"
MANTISSA = r"[1-9](\.[0-9]{1,17})?"  # bounded, because a number that is out of range cannot end before its exponent
EXPONENTS = range(-307, 308)  # outside these, a reader would round the number to zero or infinity
BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")


def string_terminal(schema: Mapping[str, Any]) -> str:
    """Raises `UnsupportedSyntax` for a pattern that it cannot translate."""
    return _string(schema, '"', _character)


def text_terminal(schema: Mapping[str, Any]) -> str:
    """As `string_terminal`, for a string that is written without quotes and escapes."""
    return _string(schema, "", class_regex)


def single_quoted_terminal(schema: Mapping[str, Any]) -> str:
    """As `string_terminal`, for a string as Python prints it."""

    def spell(members: CharSet) -> str:
        escapes = [rf"\\{escape}" for each, escape in PYTHON_ESCAPES.items() if members >> ord(each) & 1]
        return f"({'|'.join([class_regex(members & ~char_set(''.join(PYTHON_ESCAPES))), *escapes])})"

    return _string(schema, "'", spell)


def may_contain(pattern: str, character: str) -> bool:
    """False if no string that matches a schema's pattern contains the character. May raise `UnsupportedSyntax`."""
    return "x" in _search(pattern, lambda members: "x" if members & char_set(character) else "")


def other_key_terminal(names: Iterable[str]) -> str:
    """Any string that is not a spelling of one of `names`."""
    spellings = ["".join(_character(1 << ord(each), always_escapable=True) for each in name) for name in names]
    return string_terminal({}) + (f' & ~/"({"|".join(spellings)})"/' if spellings else "")


def constant_terminal(value: str | float | bool | None) -> str:
    if isinstance(value, float):
        return f"{literal(json.dumps(value))} | {literal(_positional(Decimal(repr(value))))}"
    if isinstance(value, str) and char_set(value) & ~PLAIN_ASCII:
        return f'/"{"".join(_character(1 << ord(each)) for each in value)}"/'
    return literal(json.dumps(value))


def number_terminal(schema: Mapping[str, Any], is_integer: bool) -> str:
    """With a bound, an exponent needs exactly one digit before the point, or no regular expression could compare."""
    bounds = [_bound(name, Decimal(repr(schema[name])), not is_integer) for name in BOUNDS if name in schema]
    syntax = INTEGER
    if not is_integer and bounds:
        syntax += rf"(\.[0-9]+)?|-?{MANTISSA}{_exponent(EXPONENTS)}"
    elif not is_integer:
        syntax += r"(\.[0-9]+)?([eE][+-]?[0-9]+)?"
    return " & ".join([f"/{syntax}/", *bounds])


def _string(schema: Mapping[str, Any], quote: str, spell: Callable[[CharSet], str]) -> str:
    length = quantifier(schema.get("minLength", 0), schema.get("maxLength"))
    any_text = f"/{quote}{spell(-1)}{length}{quote}/"
    if "pattern" not in schema:
        return any_text
    matching = f"/{quote}{_search(schema['pattern'], spell)}{quote}/"
    return matching + (f" & {any_text}" if length != quantifier(0, None) else "")


@functools.lru_cache(4096)
def _character(members: CharSet, always_escapable: bool = False) -> str:
    """A regular expression for one of these characters in a JSON string.

    Where only plain ASCII fits, no escape is offered. Nobody writes one there, and a model cannot begin one by mistake.
    """
    options = [class_regex(members & ~MUST_BE_ESCAPED)] if members & ~MUST_BE_ESCAPED else []
    if always_escapable or members & ~PLAIN_ASCII:
        if short := "".join(escape for each, escape in SHORT_ESCAPES.items() if members >> ord(each) & 1):
            options.append(rf"\\[{short}]")
        options += [escape for first, last in ranges(members) for escape in _unicode_escapes(first, last)]
    return f"({'|'.join(options or [class_regex(0)])})"


def _unicode_escapes(first: int, last: int) -> Iterator[str]:
    if first <= 0xFFFF:
        yield rf"\\u{_hex(first, min(last, 0xFFFF))}"
    if last > 0xFFFF:
        for high, low in _split(max(first, 0x10000) - 0x10000, min(last, sys.maxunicode) - 0x10000, 0x400):
            yield rf"\\u{_hex(0xD800 + high[0], 0xD800 + high[1])}\\u{_hex(0xDC00 + low[0], 0xDC00 + low[1])}"


def _hex(first: int, last: int, width: int = 4) -> str:
    if not width:
        return ""
    options = []
    for (low, high), rest in _split(first, last, 16 ** (width - 1)):
        digits = HEX_DIGITS[low : high + 1]
        options.append(f"[{digits}{digits.upper().lstrip('0123456789')}]{_hex(*rest, width - 1)}")
    return f"({'|'.join(options)})"


def _split(first: int, last: int, unit: int) -> Iterator[tuple[tuple[int, int], tuple[int, int]]]:
    """Covers a range of numbers with pairs of ranges: one of quotients by `unit`, and one of remainders."""
    while first <= last:
        quotient, remainder = divmod(first, unit)
        whole_units = 0 if remainder else (last + 1 - first) // unit
        end = first + whole_units * unit - 1 if whole_units else min(first - remainder + unit - 1, last)
        yield (quotient, end // unit), (remainder, end % unit)
        first = end + 1


def _search(pattern: str, spell: Callable[[CharSet], str]) -> str:
    """A schema's pattern may match anywhere in the string, unless it is anchored."""
    alternatives: list[list[str]] = [[]]
    depth = 0
    for token in regex_tokens(pattern):
        depth += (token == "(") - (token == ")")
        if token == "|" and not depth:
            alternatives.append([])
        else:
            alternatives[-1].append(token)
    options = []
    for tokens in alternatives:
        tokens = tokens[1:] if tokens[:1] == ["^"] else [r"[\s\S]", "*", *tokens]
        tokens = tokens[:-1] if tokens[-1:] == ["$"] else [*tokens, r"[\s\S]", "*"]
        options.append(_spelt(parse_tokens(tokens, parse_regex_atom), spell))
    return f"({'|'.join(options)})"


def _spelt(node: Expression, spell: Callable[[CharSet], str]) -> str:
    if isinstance(node, Character):
        return spell(node.members)
    if isinstance(node, Repetition):
        return f"({_spelt(node.child, spell)}{quantifier(node.minimum, node.maximum)})"
    parts = [_spelt(child, spell) for child in node.children]
    return f"({'|'.join(parts)})" if isinstance(node, Alternation) else "".join(parts)


def _bound(keyword: str, limit: Decimal, with_exponents: bool) -> str:
    """Of all numbers, it matches those within the bound. An upper bound is a lower bound with the signs swapped."""
    exclusive, is_lower = keyword.startswith("exclusive"), keyword.endswith("inimum")
    sign, other_sign, limit = ("", "-", limit) if is_lower else ("-", "", limit.copy_negate())
    if limit > 0 or (limit == 0 and exclusive):
        return f"/{sign}{_above(limit.copy_abs(), not exclusive, with_exponents)}/"
    if limit == 0 and is_lower:
        return "/[0-9].*/"  # not even -0, which is an error for a reader of unsigned numbers
    return f"~/{other_sign}{_above(limit.copy_abs(), exclusive, with_exponents)}/"


def _above(limit: Decimal, or_equal: bool, with_exponents: bool = False) -> str:
    """Of all numbers without a sign, it matches those above `limit`."""
    whole, _, fraction = _positional(limit).partition(".")
    options = [f"[1-9][0-9]{{{len(whole)}}}[0-9.]*", rf"{whole}\.{fraction}0*[1-9][0-9]*"]
    for index, digit in enumerate(whole):
        if digit != "9":
            options.append(rf"{whole[:index]}[{int(digit) + 1}-9][0-9]{{{len(whole) - index - 1}}}(\.[0-9]+)?")
    for index, digit in enumerate(fraction):
        if digit != "9":
            options.append(rf"{whole}\.{fraction[:index]}[{int(digit) + 1}-9][0-9]*")
    if or_equal:
        options.append(rf"{whole}\.{fraction}0*" if fraction else rf"{whole}(\.0+)?")
    if with_exponents and limit:
        power = limit.adjusted()
        options.append(MANTISSA + _exponent(range(power + 1, EXPONENTS.stop)))
        options.append(_above(limit.scaleb(-power), or_equal) + _exponent([power]))
    elif with_exponents:
        options.append(f"{MANTISSA}[eE].*")
    return f"({'|'.join(options)})"


def _exponent(powers: Iterable[int]) -> str:
    powers = list(powers)
    by_sign = {r"\+?": [each for each in powers if each >= 0], "-": [-each for each in powers if each <= 0]}
    options = [f"{sign}0{{0,2}}({'|'.join(map(str, values))})" for sign, values in by_sign.items() if values]
    return f"[eE]({'|'.join(options or [class_regex(0)])})"


def _positional(number: Decimal) -> str:
    digits = format(number, "f")
    return digits.rstrip("0").removesuffix(".") if "." in digits else digits
