"""Compares two versions of docs/public.txt, and finds the changes that would break a program written for the older."""

import ast
import re
from typing import NamedTuple

FIELD, KEYWORD_FIELD, TUPLE_FIELD = "field", "field, by keyword", "field of a tuple"
OBLIGATIONS = {"abstract", "required"}
IGNORED, IDLE = "vLLM's, ignored", "vLLM's, asks for nothing"
GROWING_VALUES = ("crosswind.runtime.FEATURES", "crosswind.conformance.PARTS", "crosswind check --")
"""Their values list all that there is. Any other value or default must stay as it is."""


class Line(NamedTuple):
    text: str
    name: str
    brackets: str
    """A function's parameters, a class's bases, a flag's choices or a metric's labels."""
    value: str | None
    tags: frozenset[str]

    @property
    def owner(self):
        """The class, request body or command that it belongs to."""
        return self.name.partition(" --")[0] if " --" in self.name else self.name.rpartition(".")[0]


def broken_promises(old_text, new_text):
    """A sentence for each."""
    old, new = _parse(old_text), _parse(new_text)
    problems = [f"Gone or changed: {line.text}" for line in old.values() if not _still_holds(line, new)]
    owners = {line.owner for line in old.values()} | {name.removeprefix("class ") for name in old}
    for line in (line for line in new.values() if line.name not in old and line.owner in owners):
        is_field = line.tags & {FIELD, KEYWORD_FIELD}
        if line.tags & (OBLIGATIONS | {TUPLE_FIELD}) or (is_field and line.value is None):
            problems.append(f"Old callers or subclasses do not expect: {line.text}")
    old_fields, new_fields = _positional_fields(old), _positional_fields(new)
    return problems + [
        f"The fields of {owner} no longer start with the old ones, in order"
        for owner, names in old_fields.items()
        if new_fields.get(owner, [])[: len(names)] != names
    ]


def _parse(text):
    lines = {}
    for line in text[text.index("#") :].splitlines():
        if line and not line.startswith("#"):
            rest, *tags = re.split(r"  \[(?=[a-z])", line)
            head, equals, value = rest.partition(" = ")
            tags = frozenset(tag.removesuffix("]") for tag in tags)
            found = None if IDLE in tags else re.search(r"\(.*\)$|\{.*\}", head)
            name, brackets = (head.replace(found[0], ""), found[0]) if found else (head, "")
            lines[name] = Line(line, name, brackets, value if equals else None, tags)
    return lines


def _positional_fields(lines):
    fields = {}
    for line in lines.values():
        if line.tags & {FIELD, TUPLE_FIELD}:
            fields.setdefault(line.owner, []).append(line.name)
    return fields


def _still_holds(old, lines):
    if old.tags & {IGNORED, IDLE}:  # the option may have started to work
        return old.name in lines or old.name.partition("=")[0] in lines
    if (new := lines.get(old.name)) is None:
        return False
    may_be_added = {FIELD, KEYWORD_FIELD, "repeatable"}  # a plain attribute may become a field
    if old.tags - new.tags - OBLIGATIONS or new.tags - old.tags - may_be_added:
        return False
    grows = old.name.startswith(GROWING_VALUES)
    if old.value not in (None, new.value) and not (grows and _members(old.value) <= _members(new.value or "")):
        return False
    if old.name.startswith("class ") or old.brackets.startswith("{"):
        return _members(old.brackets) <= _members(new.brackets)
    return old.brackets == new.brackets or bool(old.brackets and new.brackets and _takes_old_calls(old, new))


def _members(text):
    return set(re.findall(r"[\w.-]+", text))


def _takes_old_calls(old_line, new_line):
    old, new = (ast.parse(f"def f{line.brackets}: ...").body[0].args for line in (old_line, new_line))
    (old_positional, old_defaults), (new_positional, new_defaults) = _parameters(old), _parameters(new)
    return (
        new_positional[: len(old_positional)] == old_positional
        and len(new.posonlyargs) <= len(old.posonlyargs)
        and (not old.vararg or (new.vararg and new_positional == old_positional))
        and (not old.kwarg or new.kwarg)
        and all(
            name in new_defaults and default in (None, new_defaults[name]) for name, default in old_defaults.items()
        )
        and all(default is not None for name, default in new_defaults.items() if name not in old_defaults)
    )


def _parameters(arguments):
    """The names of the positional ones, and each one's default as text, or None."""
    positional = [*arguments.posonlyargs, *arguments.args]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults + arguments.kw_defaults
    pairs = zip([*positional, *arguments.kwonlyargs], defaults, strict=True)
    return [each.arg for each in positional], {each.arg: default and ast.unparse(default) for each, default in pairs}
