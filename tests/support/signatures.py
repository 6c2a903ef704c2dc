"""A module's exports as lines of text, which hold no annotation and so are the same in every version of Python."""

import ast
import dataclasses
import enum
import inspect
import textwrap
from functools import cached_property
from importlib import import_module

import crosswind

PROTOCOL_METHODS = ("__call__", "__enter__", "__exit__", "__getitem__", "__iter__", "__len__")


def exports(module_name):
    module = import_module(module_name)
    for name in sorted(module.__all__):
        path, thing = f"{module_name}.{name}", getattr(module, name)
        if inspect.isfunction(thing):
            yield path + signature(thing)
        elif not is_ours(thing):
            yield f"{path} = {value(thing)}" if isinstance(thing, int | float | tuple | frozenset) else path
        elif module is not crosswind and name in crosswind.__all__:
            yield f"{path} is crosswind.{name}"
        elif name != thing.__name__ and thing.__name__ in module.__all__:
            yield f"{path} is {module_name}.{thing.__name__}"
        else:
            yield from a_class(path, thing)


def a_class(path, kind):
    bases = [base.__name__ for base in kind.__mro__[1:] if is_exported(base) or base.__name__.endswith("Error")]
    yield f"class {path}" + (f"({', '.join(bases)})" if bases else "")
    if issubclass(kind, enum.Enum):
        yield from (f"{path}.{member.name}" for member in kind)
    else:
        yield from members(path, kind)


def members(path, kind):
    """Its fields in order, and then the rest by name. What a public base class gives it stands there."""
    fields = dict(fields_of(kind))
    yield from (f"{path}.{name}{note}" for name, note in fields.items() if not name.startswith("_"))
    found = {}
    for owner in reversed([base for base in kind.__mro__ if base is kind or (is_ours(base) and not is_exported(base))]):
        node = ast.parse(textwrap.dedent(inspect.getsource(owner))).body[0]
        found |= dict.fromkeys([*inspect.get_annotations(owner), *attributes_set_on_self(node)], "")
        found |= {name: a_member(vars(owner)[name]) for name in names_defined(node) if name in vars(owner)}
    inherited = {name for base in kind.__mro__[1:] if is_exported(base) for name in dir(base)} - {"__init__"}
    for name, note in sorted(found.items()):
        is_public = not name.startswith("_") or name in ("__init__", *PROTOCOL_METHODS)
        if is_public and name not in fields and not (name in inherited and note.startswith("(")):
            yield f"{path}.{name}{note}"


def fields_of(kind):
    if dataclasses.is_dataclass(kind):
        for field in dataclasses.fields(kind):
            default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
            note = "" if default is dataclasses.MISSING else f" = {value(default)}"
            yield field.name, note + ("  [field, by keyword]" if field.kw_only else "  [field]")
    for name in getattr(kind, "_fields", ()):
        note = f" = {value(kind._field_defaults[name])}" if name in kind._field_defaults else ""
        yield name, f"{note}  [field of a tuple]"


def names_defined(node):
    for statement in node.body:
        match statement:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name):
                yield name
            case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)):
                yield name


def attributes_set_on_self(node):
    for inner in ast.walk(node):
        match inner:
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name


def a_member(member):
    if isinstance(member, property | cached_property):
        return ""
    function = getattr(member, "__func__", member)
    if not inspect.isfunction(function):
        return f" = {value(member)}"
    notes = {
        "abstract": getattr(member, "__isabstractmethod__", False),
        "async": inspect.iscoroutinefunction(function),
        "on the class": isinstance(member, classmethod | staticmethod),
    }
    return signature(function) + "".join(f"  [{note}]" for note, holds in notes.items() if holds)


def signature(function):
    words = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.name not in ("self", "cls"):
            default = parameter.empty if parameter.default is parameter.empty else Shown(value(parameter.default))
            words.append(parameter.replace(annotation=parameter.empty, default=default))
    return str(inspect.Signature(words))


class Shown(str):
    """A default as it is to be printed."""

    __repr__ = str.__str__


def value(thing):
    if isinstance(thing, enum.Enum):
        return f"{type(thing).__name__}.{thing.name}"
    if isinstance(thing, set | frozenset):
        return "{" + ", ".join(sorted(map(value, thing))) + "}"
    return getattr(thing, "__name__", None) or repr(thing)


def is_ours(thing):
    return isinstance(thing, type) and thing.__module__.startswith("crosswind.") and not hasattr(thing, "__origin__")


def is_exported(kind):
    modules = (crosswind, import_module("crosswind.backend"), import_module("crosswind.runtime"))
    return any(getattr(module, name) is kind for module in modules for name in module.__all__)
