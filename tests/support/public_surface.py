"""Writes docs/public.txt, the list of what is public, from the code: `python -m tests.support.public_surface`."""

import argparse
import ast
import dataclasses
import inspect
import json
import re
import sys
import tempfile
from importlib import import_module, metadata
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

import crosswind
from crosswind.backend import hooks
from crosswind.backend.registry import installed
from crosswind.config import EngineConfig
from crosswind.engine.messages import EngineInfo
from crosswind.entrypoints import cli
from crosswind.entrypoints.flags import VLLM_DEST, add_engine_flags, declared_options
from crosswind.entrypoints.openai.settings import Settings
from crosswind.entrypoints.openai.vllm_flags import _RefuseFlag
from crosswind.entrypoints.parser import Parser
from crosswind.vllm_options import EMPTY_VALUES, IGNORED_OPTIONS, UNSUPPORTED_OPTIONS
from tests.support.server import Server, paced_model
from tests.support.signatures import exports, signature, value

ROOT = Path(__file__).parents[2]
FILE = ROOT / "docs" / "public.txt"
HEADER = """\
What is public in Crosswind. Every line is a promise, and so is the order of parameters and fields.
What is not here is internal, whatever its name. CONTRIBUTING.md says how this file is written and checked.
"""
NOT_PROMISED = {VLLM_DEST + name for name, idle in UNSUPPORTED_OPTIONS.items() if idle is EMPTY_VALUES}
"""Flags that exist only to be refused, and those that work only as the server's own."""
NOT_PROMISED |= {VLLM_DEST + name for name in ("served_model_name", "shutdown_timeout", "stream_interval")}
VLLM_MODULES = ("beam_search", "inputs", "lora", "lora.request", "outputs", "pooling_params", "sampling_params")
INFO = "device dtype vocab_size max_model_len block_size num_blocks num_host_blocks prefix_caching"
BUILT_IN_BACKENDS = ("cpu", "cuda", "npu")
UNDESCRIBED_ROUTES = (("HEAD", "/health"), ("GET", "/docs"), ("GET", "/redoc"), ("GET", "/openapi.json"))


def render():
    routes, bodies, metrics = http()
    sections = {
        "Python": exports("crosswind"),
        "The same names at vLLM's import paths": vllm_paths(),
        "What `LLM.info` and `AsyncLLM.info` hold": info(),
        "Engine options": engine_options(),
        "Commands": commands(),
        "HTTP routes": routes,
        "HTTP request bodies": bodies,
        "Metrics": metrics,
        "Environment variables": variables(),
        "Packaging and hooks": packaging(),
        "The backend contract": exports("crosswind.backend"),
        "Its PyTorch defaults": exports("crosswind.runtime"),
        "Describing a family of models": exports("crosswind.families"),
        "Its conformance suite": exports("crosswind.conformance"),
    }
    return HEADER + "".join(f"\n# {title}\n" + "\n".join(lines) + "\n" for title, lines in sections.items())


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


def info():
    """Its other fields are for Crosswind's own front ends."""
    return [f"info.{field.name}" for field in dataclasses.fields(EngineInfo) if field.name in INFO.split()]


def option_classes():
    return [EngineConfig, *(installed().backends[name].options for name in BUILT_IN_BACKENDS)]


def engine_options():
    for option, _ in (each for kind in option_classes() for each in declared_options(kind)):
        yield option.name + ("" if option.default is dataclasses.MISSING else f" = {value(option.default)}")
    yield from (f"{name}  [vLLM's, ignored]" for name in sorted(IGNORED_OPTIONS))
    for name, idle in sorted(UNSUPPORTED_OPTIONS.items()):
        if idle is not EMPTY_VALUES:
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
    for action in (action for action in dict.fromkeys(parser.actions.values()) if action.dest not in foreign):
        if isinstance(action, _RefuseFlag) or action.dest in NOT_PROMISED:
            continue
        default = defaults.get(action.dest) if action.default is argparse.SUPPRESS else action.default
        note = f" = {value(default)}" if default or type(default) in (int, float) else ""
        note += "  [repeatable]" * (not parser.repeatable.isdisjoint(action.option_strings))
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
    return positional | dict(sorted(named.items()))


def takes(action, word):
    word = "{" + ",".join(map(str, action.choices)) + "}" if action.choices else word
    return {0: "", None: word, 2: f"{word} {word}", "?": f"[{word}]", "*": f"[{word}...]", "+": f"{word}..."}[
        action.nargs
    ]


def http():
    """Routes, bodies and metrics, as a real server gives them."""
    with tempfile.TemporaryDirectory() as folder:
        options = [*paced_model(folder), "--skip-tokenizer-init", "--allow-runtime-lora-updating"]
        with Server(folder, *options, key="key") as server:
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
