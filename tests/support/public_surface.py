"""Writes docs/public.txt, the list of what is public, from the code: `python -m tests.support.public_surface`.

It prints no annotation and no help text, so rewording changes no line, and neither does the version of Python.
"""

import argparse
import ast
import dataclasses
import enum
import inspect
import json
import re
import sys
import tempfile
import textwrap
from functools import cached_property
from importlib import import_module, metadata
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

import crosswind
from crosswind.backend import hooks
from crosswind.backend.registry import installed
from crosswind.config import EngineConfig
from crosswind.engine.messages import EngineInfo, EngineStats
from crosswind.entrypoints import cli
from crosswind.entrypoints.flags import Parser, add_engine_flags, declared_options
from crosswind.entrypoints.openai.settings import Settings
from crosswind.entrypoints.openai.vllm_flags import UNSUPPORTED as REFUSED_FLAGS
from crosswind.vllm_options import IGNORED_OPTIONS, UNSUPPORTED_OPTIONS
from tests.support.server import CONFIG, Server

ROOT = Path(__file__).parents[2]
FILE = ROOT / "docs" / "public.txt"
HEADER = """\
What is public in Crosswind. Every line is a promise, and so is the order of parameters and fields.
What is not here is internal, whatever its name. CONTRIBUTING.md says how this file is written and checked.
"""
VLLM_MODULES = ("beam_search", "inputs", "lora", "lora.request", "outputs", "pooling_params", "sampling_params")
INFO = (
    "device",
    "dtype",
    "vocab_size",
    "max_model_len",
    "block_size",
    "num_blocks",
    "num_host_blocks",
    "prefix_caching",
)
BUILT_IN_BACKENDS = ("cpu", "cuda", "npu")
PROTOCOL_METHODS = ("__call__", "__enter__", "__exit__", "__getitem__", "__iter__", "__len__")
UNDESCRIBED_ROUTES = (("HEAD", "/health"), ("GET", "/docs"), ("GET", "/redoc"), ("GET", "/openapi.json"))


def render():
    routes, bodies, metrics = http()
    sections = {
        "Python": exports("crosswind"),
        "The same names at vLLM's import paths": vllm_paths(),
        "What `info` and `stats()` hold": reports(),
        "Engine options": engine_options(),
        "Commands": commands(),
        "HTTP routes": routes,
        "HTTP request bodies": bodies,
        "Metrics": metrics,
        "Environment variables": variables(),
        "Packaging and hooks": packaging(),
        "The backend contract": exports("crosswind.backend"),
        "Its PyTorch defaults": exports("crosswind.runtime"),
        "Its conformance suite": exports("crosswind.conformance"),
    }
    return HEADER + "".join(f"\n# {title}\n" + "\n".join(lines) + "\n" for title, lines in sections.items())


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


def vllm_paths():
    """A module offers the public names that it defines, and those of its `__all__`."""
    for short in VLLM_MODULES:
        module = import_module(f"crosswind.{short}")
        own = ast.parse(inspect.getsource(module))
        names = {node.name for node in own.body if isinstance(node, ast.ClassDef)}
        names |= {node.id for top in own.body if isinstance(top, ast.Assign) for node in targets(top)}
        names |= set(getattr(module, "__all__", ()))
        yield from (f"{module.__name__}.{name}" for name in sorted(names) if name in crosswind.__all__)


def targets(assignment):
    return (node for target in assignment.targets for node in ast.walk(target) if isinstance(node, ast.Name))


def reports():
    yield from (f"info.{name}" for name, _ in fields_of(EngineInfo) if name in INFO)
    yield from (f"stats().{name}" for name, _ in fields_of(EngineStats))


def option_classes():
    return [EngineConfig, *(installed().backends[name].options for name in BUILT_IN_BACKENDS)]


def engine_options():
    for option, _ in (each for kind in option_classes() for each in declared_options(kind)):
        yield option.name + ("" if option.default is dataclasses.MISSING else f" = {value(option.default)}")
    yield from (f"{name}  [vLLM's, ignored]" for name in sorted(IGNORED_OPTIONS))
    for name, idle in sorted(UNSUPPORTED_OPTIONS.items()):
        yield from (f"{name}={each!r}  [vLLM's, asks for nothing]" for each in idle)


def commands():
    shared = flags(add_engine_flags, {})
    yield from (f"ENGINE FLAGS: {line}" for line in shared.values())
    yield "crosswind --version"
    server_defaults = {field.name: field.default for field in dataclasses.fields(Settings)}
    for name in cli.COMMANDS:
        own = flags(import_module(f"crosswind.entrypoints.{name}").add_arguments, server_defaults)
        takes_all = own.keys() >= shared.keys()
        yield f"crosswind {name}" + (" ENGINE FLAGS" if takes_all else "")
        yield from (f"crosswind {name} {line}" for key, line in own.items() if not takes_all or line != shared.get(key))
    yield from (f"crosswind {alias} is crosswind {name}" for alias, name in cli.ALIASES.items())
    for module in ("crosswind", "crosswind.entrypoints.openai.api_server"):
        yield f"python -m {import_module(module).__name__}"


def flags(add_arguments, defaults):
    """Positional arguments in their order, and then flags by name. Those of other people's plugins are left out."""
    add_arguments(parser := Parser(add_help=False))
    foreign = {name for name, backend in installed().option_owners().items() if backend not in BUILT_IN_BACKENDS}
    positional, named = {}, {}
    for action in (action for action in parser._actions if action.dest not in foreign):
        default = defaults.get(action.dest) if action.default is argparse.SUPPRESS else action.default
        note = f" = {value(default)}" if default or type(default) in (int, float) else ""
        note += "  [repeatable]" * isinstance(action, argparse._AppendAction)
        if not action.option_strings:
            positional[action.dest] = takes(action, action.metavar or action.dest.upper()) + note
        note += "  [required]" * action.required
        for flag in action.option_strings:
            if not flag.startswith("--"):
                named[flag] = f"{flag} is {next(long for long in action.option_strings if long.startswith('--'))}"
            elif not isinstance(action, argparse.BooleanOptionalAction):
                named[flag] = f"{flag} {takes(action, 'VALUE')}".strip() + note
            elif not flag.startswith("--no-"):
                named[flag] = f"--[no-]{flag[2:]}{note}"
    return positional | {flag: named[flag] for flag in sorted(named) if flag not in REFUSED_FLAGS}


def takes(action, word):
    word = "{" + ",".join(map(str, action.choices)) + "}" if action.choices else word
    return {0: "", None: word, "?": f"[{word}]", "*": f"[{word}...]", "+": f"{word}..."}[action.nargs]


def http():
    """Routes, bodies and metrics, as a real server gives them."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        options = ("--device", "cpu", "--load-format", "dummy", "--skip-tokenizer-init", "--max-model-len", 64)
        with Server(folder, folder, *options, "--allow-runtime-lora-updating", key="key") as server:
            described = server.ask("/openapi.json").json
            routes = [
                (method.upper(), path, re.findall(r"schemas/(\w+)", json.dumps(operation.get("requestBody"))))
                for path, operations in described["paths"].items()
                for method, operation in operations.items()
            ]
            routes += [
                (*route, []) for route in UNDESCRIBED_ROUTES if server.ask(route[1], method=route[0]).status == 200
            ]
            route_lines = [
                " ".join([method, path, *body])
                + "  [needs no key]" * (server.ask(path, method=method, authorization="").status != 401)
                for method, path, body in sorted(routes)
            ]
            metrics = server.ask("/metrics").data.decode()
    return route_lines, list(bodies(described["components"]["schemas"])), sorted(metric_lines(metrics))


def bodies(schemas):
    for name, schema in sorted(schemas.items()):
        for field, form in sorted(schema["properties"].items()):
            note = "" if form.get("default") is None else f" = {json.dumps(form['default'])}"
            yield f"{name}.{field}{note}" + "  [required]" * (field in schema.get("required", ()))


def metric_lines(text):
    """Less prometheus-client's own."""
    for family in text_string_to_metric_families(text):
        if not family.name.startswith(("process_", "python_")) and not family.name.endswith("_created"):
            labels = sorted({label for sample in family.samples for label in sample.labels} - {"le"})
            yield f"{family.name}{'_total' * (family.type == 'counter')}{{{', '.join(labels)}}}  [{family.type}]"


def variables():
    """Crosswind's own, and those of vLLM that it reads. The variables of the libraries below it are theirs."""
    sources = [*ROOT.glob("core/**/*.py"), *ROOT.glob("backends/**/*.py")]
    return sorted(
        {name for path in sources for name in re.findall(r'"((?:CROSSWIND|VLLM)_\w+)"', path.read_text("utf-8"))}
    )


def packaging():
    package = metadata.distribution("crosswind")
    yield from (f"extra {name}" for name in sorted(package.metadata.get_all("Provides-Extra")))
    yield from (f"command {script.name}" for script in package.entry_points.select(group="console_scripts"))
    yield f"entry-point group {hooks.GROUP}"
    yield from (f"hook {name}{signature(hook)}" for name, hook in vars(hooks).items() if name.startswith("crosswind_"))
    yield from (f"device {installed().backends[name].name}" for name in BUILT_IN_BACKENDS)


if __name__ == "__main__":
    FILE.write_text(render(), encoding="utf-8")
    print(f"Wrote {FILE}. Read its diff: a line that went or changed is a broken promise.", file=sys.stderr)
