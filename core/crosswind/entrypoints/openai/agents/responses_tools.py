"""The tools of a Responses request, as the functions of a chat."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct

from crosswind.entrypoints.openai.agents.translation import function_tool, paragraphs, read_typed
from crosswind.entrypoints.openai.protocol import AllowedTool, AllowedTools, FunctionName, NamedTool
from crosswind.entrypoints.openai.response_builder import Json
from crosswind.entrypoints.openai.tool_use import check_tool_count
from crosswind.errors import InputError

CUSTOM_INPUT = "input"
"""The model sees a custom tool as a function with one string argument of this name."""
CUSTOM_PARAMETERS = {"type": "object", "properties": {CUSTOM_INPUT: {"type": "string"}}, "required": [CUSTOM_INPUT]}


class FunctionTool(Struct):
    name: str
    description: str = ""
    parameters: dict[str, Any] | None = None
    strict: bool = False

    def as_function(self, name: str, introduction: str) -> Json:
        return function_tool(name, paragraphs(introduction, self.description), self.parameters, self.strict)


class CustomFormat(Struct):
    syntax: str = ""
    definition: str = ""


class CustomTool(Struct):
    name: str
    description: str = ""
    format: CustomFormat | None = None

    def as_function(self, name: str, introduction: str) -> Json:
        grammar = ""
        if self.format and self.format.definition:
            grammar = f"The {CUSTOM_INPUT} must follow this {self.format.syntax} grammar:\n{self.format.definition}"
        return function_tool(name, paragraphs(introduction, self.description, grammar), CUSTOM_PARAMETERS, False)


class ToolNamespace(Struct):
    name: Annotated[str, Meta(max_length=256)]  # it is repeated for each of its tools
    tools: list[dict[str, Any]]
    description: str = ""


class ToolReference(Struct):
    name: str
    namespace: str = ""


class ToolSubset(Struct):
    tools: list[dict[str, Any]]
    mode: Literal["auto", "required"] = "auto"


class OfferedTool(NamedTuple):
    function: Json
    """What the model sees."""
    name: str
    namespace: str
    is_custom: bool


TOOLS: dict[str, type[FunctionTool | CustomTool]] = {"function": FunctionTool, "custom": CustomTool}
TOP_LEVEL_TOOLS: dict[str, type[FunctionTool | CustomTool | ToolNamespace]] = {**TOOLS, "namespace": ToolNamespace}
REFERENCES = dict.fromkeys(TOOLS, ToolReference)
CHOICES: dict[str, type[ToolReference | ToolSubset]] = {**REFERENCES, "allowed_tools": ToolSubset}


def function_name(namespace: str, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def read_tools(given: list[Json]) -> Iterator[OfferedTool]:
    for index, each in enumerate(given):
        if str(each.get("type")).startswith("web_search"):
            remedy = 'Leave it out. In Codex, set web_search = "disabled".'
            raise InputError(f"tools[{index}] is web_search, which Crosswind does not support. {remedy}", "tools")
        tool = read_typed(each, TOP_LEVEL_TOOLS, f"tools[{index}]")
        if not isinstance(tool, ToolNamespace):
            yield _offer(tool, "", "")
            continue
        check_tool_count(len(tool.tools))
        for position, member in enumerate(tool.tools):
            introduction = "" if position else tool.description  # the model needs to read it only once
            yield _offer(read_typed(member, TOOLS, f"tools[{index}].tools[{position}]"), tool.name, introduction)


def read_tool_choice(given: Json) -> NamedTool:
    def name_of(reference: ToolReference) -> FunctionName:
        return FunctionName(function_name(reference.namespace, reference.name))

    choice = read_typed(given, CHOICES, "tool_choice")
    if isinstance(choice, ToolReference):
        return NamedTool(name_of(choice))
    references = (read_typed(each, REFERENCES, f"tool_choice.tools[{i}]") for i, each in enumerate(choice.tools))
    allowed = AllowedTools([AllowedTool(name_of(reference)) for reference in references], choice.mode)
    return NamedTool(type="allowed_tools", allowed_tools=allowed)


def _offer(tool: FunctionTool | CustomTool, namespace: str, introduction: str) -> OfferedTool:
    function = tool.as_function(function_name(namespace, tool.name), introduction)
    return OfferedTool(function, tool.name, namespace, isinstance(tool, CustomTool))
