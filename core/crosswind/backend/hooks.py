"""The hooks of the entry-point group `crosswind`. They run once, to register things; none runs in a step."""

from collections.abc import Iterable

import pluggy

from crosswind.backend.contract import Backend
from crosswind.backend.family import Family
from crosswind.backend.formats import WeightFormat
from crosswind.backend.reasoning_parser import ReasoningParser
from crosswind.backend.tool_parser import ToolParser

GROUP = "crosswind"

hookspec = pluggy.HookspecMarker(GROUP)
hookimpl = pluggy.HookimplMarker(GROUP)


@hookspec
def crosswind_backends() -> Iterable[Backend]:
    """The devices that this plugin adds."""
    return ()


@hookspec
def crosswind_families() -> Iterable[Family]:
    """The kinds of checkpoint that this plugin can describe."""
    return ()


@hookspec
def crosswind_weight_formats() -> Iterable[type[WeightFormat]]:
    """The quantised formats that this plugin can read. Users choose one by `name`, as `quantization`."""
    return ()


@hookspec
def crosswind_tool_parsers() -> Iterable[ToolParser]:
    """The ways of writing tool calls that this plugin can read. Users choose one by `name`, as `tool_call_parser`."""
    return ()


@hookspec
def crosswind_reasoning_parsers() -> Iterable[ReasoningParser]:
    """The tags in which models reason. Users choose one by `name`, as `reasoning_parser`."""
    return ()
