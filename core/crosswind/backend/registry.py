"""Finds the installed plugins. One that is broken is noted, and breaks nothing else."""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from importlib.metadata import EntryPoint, entry_points
from typing import Any, NamedTuple

import pluggy

from crosswind.backend import hooks
from crosswind.backend.contract import CONTRACT_VERSION, Backend, Unusable
from crosswind.backend.family import Family
from crosswind.backend.formats import WeightFormat
from crosswind.backend.tool_parser import ToolParser
from crosswind.config import OPTION_NAMES
from crosswind.options import check_options
from crosswind.vllm_options import IGNORED_OPTIONS, UNSUPPORTED_OPTIONS


class Rejected(NamedTuple):
    plugin: str
    package: str
    reason: str


@dataclass
class Registry:
    backends: dict[str, Backend] = field(default_factory=dict)
    packages: dict[str, str] = field(default_factory=dict)
    """The distribution that each backend came from."""
    families: dict[str, Family] = field(default_factory=dict)
    weight_formats: dict[str, type[WeightFormat]] = field(default_factory=dict)
    tool_parsers: dict[str, ToolParser] = field(default_factory=dict)
    rejected: list[Rejected] = field(default_factory=list)

    @classmethod
    def load(cls, points: Iterable[EntryPoint]) -> "Registry":
        registry = cls()
        # Crosswind's own plugins go first, so that a stranger cannot take their names.
        for point in sorted(points, key=lambda point: (_package(point) != "crosswind", _package(point), point.name)):
            try:
                registry._add(point.load(), _package(point))
            except (Exception, SystemExit) as error:
                registry.rejected.append(Rejected(point.name, _package(point), f"{type(error).__name__}: {error}"))
        return registry

    def probe(self, name: str) -> Unusable | None:
        try:
            verdict = self.backends[name].probe()
        except (Exception, SystemExit) as error:
            return Unusable(f"Its probe raised {type(error).__name__}: {error}")
        if not isinstance(verdict, Unusable | None):
            return Unusable(f"Its probe must return None or an Unusable, not {verdict!r}.")
        return verdict

    def option_owners(self) -> dict[str, str]:
        """For each option that a backend declares, that backend's name."""
        return {option.name: name for name, backend in self.backends.items() for option in fields(backend.options)}

    def add_backend(self, backend: Backend, package: str) -> None:
        self._check(backend)
        self.backends[backend.name] = backend
        self.packages[backend.name] = package

    def _add(self, plugin: object, package: str) -> None:
        manager = pluggy.PluginManager(hooks.GROUP)
        manager.add_hookspecs(hooks)
        manager.register(plugin)
        manager.check_pending()  # a misspelt hook is an error
        backends = [backend for offered in manager.hook.crosswind_backends() for backend in offered]
        families = _extended(self.families, manager.hook.crosswind_families(), "model_type", "model type")
        formats = _extended(self.weight_formats, manager.hook.crosswind_weight_formats(), "name", "weight format")
        parsers = _extended(self.tool_parsers, manager.hook.crosswind_tool_parsers(), "name", "tool-call parser")
        staged = Registry(self.backends.copy(), self.packages.copy())  # a plugin is taken whole or not at all
        for backend in backends:
            staged.add_backend(backend, package)
        self.backends, self.packages = staged.backends, staged.packages
        self.families, self.weight_formats, self.tool_parsers = families, formats, parsers

    def _check(self, backend: Backend) -> None:
        if not isinstance(backend, Backend):
            raise TypeError(f"crosswind_backends must return instances of Backend, not {backend!r}")
        if backend.contract_version != CONTRACT_VERSION:
            raise ValueError(
                f"{backend.name!r} is written for version {backend.contract_version} of the backend contract, "
                f"and this Crosswind has version {CONTRACT_VERSION}; upgrade the older of the two"
            )
        if not isinstance(backend.name, str) or not re.fullmatch(r"[\w-]+", backend.name):
            raise TypeError(f"a backend's name must be a word, not {backend.name!r}")
        if backend.name in (*self.backends, "auto"):
            owner = self.packages.get(backend.name, "crosswind")
            raise ValueError(f"the device name {backend.name!r} is taken by {owner}")
        self._check_options(backend)

    def _check_options(self, backend: Backend) -> None:
        """Every command makes flags of them, beside its own, so a faulty declaration has to stop here."""
        check_options(backend.options())
        prefix = backend.name.replace("-", "_") + "_"
        for option in fields(backend.options):
            if "help" not in option.metadata:
                raise TypeError(f"the option {option.name!r} must be declared with crosswind.backend.option")
            if option.name in (*OPTION_NAMES, *IGNORED_OPTIONS, *UNSUPPORTED_OPTIONS, *self.option_owners()):
                raise ValueError(f"the option {option.name!r} is taken")
            if not option.name.startswith(prefix):
                raise ValueError(f"the option {option.name!r} must start with {prefix}, or it may clash with a flag")


@functools.cache
def installed() -> Registry:
    return Registry.load(entry_points(group=hooks.GROUP))


def _extended(table: dict[str, Any], offers: Iterable[Iterable[Any]], key: str, what: str) -> dict[str, Any]:
    """A copy of the table, with each thing offered under the name in its attribute `key`."""
    table = table.copy()
    for offered in offers:
        for entry in offered:
            if (name := getattr(entry, key)) in table:
                raise ValueError(f"the {what} {name!r} is taken")
            table[name] = entry
    return table


def _package(point: EntryPoint) -> str:
    return point.dist.name if point.dist else "an unknown package"
