"""The request fields that ask for an output format: `response_format`, `structured_outputs` and `guided_*`."""

from typing import Any

from crosswind.entrypoints.openai.protocol import GUIDED_FIELDS, GenerationRequest, ResponseFormat
from crosswind.errors import InputError
from crosswind.structured_outputs import StructuredOutputsParams

OutputFormats = dict[str, dict[str, Any]]
"""The fields of a `StructuredOutputsParams`, by the name of the request field that asks for them."""


def requested_formats(body: GenerationRequest) -> OutputFormats:
    formats = {name: {name.removeprefix("guided_"): getattr(body, name)} for name in GUIDED_FIELDS}
    formats |= {"structured_outputs": body.structured_outputs or {}, "response_format": _fields(body.response_format)}
    given = {name: {key: value for key, value in each.items() if value is not None} for name, each in formats.items()}
    return {name: fields for name, fields in given.items() if fields}


def structured_outputs_for(body: GenerationRequest, formats: OutputFormats) -> StructuredOutputsParams | None:
    if not formats:
        return None
    name, *others = formats
    if others:
        raise InputError(f"{name} and {others[0]} each set the output's format. Leave one of them out.", name)
    fields: dict[str, Any] = {"whitespace_pattern": body.guided_whitespace_pattern, **formats[name]}
    try:
        return StructuredOutputsParams(**fields)
    except InputError as error:
        raise InputError(str(error), name) from None


def _fields(given: ResponseFormat | None) -> dict[str, Any]:
    if given is None or given.type == "text":
        return {}
    schema = given.json_schema.schema if given.json_schema else given.schema
    if schema is not None:
        return {"json": schema}
    if given.type == "json_schema":
        raise InputError('response_format needs "json_schema": {"name": ..., "schema": {...}}.', "response_format")
    return {"json_object": True}
