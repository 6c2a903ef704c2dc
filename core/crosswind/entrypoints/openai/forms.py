"""The three spellings in which a request may say what form its output must have."""

from typing import Any

from crosswind.entrypoints.openai.protocol import GUIDED_FIELDS, GenerationRequest, ResponseFormat
from crosswind.errors import InputError
from crosswind.structured_outputs import StructuredOutputsParams

Form = tuple[str, dict[str, Any]]
"""The request's field that asks for it, and the fields of `StructuredOutputsParams`."""


def asked_forms(body: GenerationRequest) -> list[Form]:
    forms = [(name, {name.removeprefix("guided_"): getattr(body, name)}) for name in GUIDED_FIELDS]
    forms += ("structured_outputs", body.structured_outputs or {}), ("response_format", _fields(body.response_format))
    given = ((name, {key: value for key, value in fields.items() if value is not None}) for name, fields in forms)
    return [(name, fields) for name, fields in given if fields]


def read_form(body: GenerationRequest, forms: list[Form], **defaults: Any) -> StructuredOutputsParams | None:
    if not forms:
        return None
    (name, fields), *others = forms
    if others:
        raise InputError(f"{name} and {others[0][0]} each give the output a form. Leave one of them out.", name)
    defaults["whitespace_pattern"] = body.guided_whitespace_pattern
    try:
        return StructuredOutputsParams(**defaults | fields)
    except InputError as error:
        raise InputError(str(error), name) from None


def form_names(forms: list[Form]) -> dict[str, str]:
    """What the request calls `structured_outputs`."""
    return {"structured_outputs": forms[0][0]} if forms else {}


def _fields(given: ResponseFormat | None) -> dict[str, Any]:
    if given is None or given.type == "text":
        return {}
    schema = given.json_schema.schema if given.json_schema else given.schema
    if schema is not None:
        return {"json": schema}
    if given.type == "json_schema":
        raise InputError('response_format needs "json_schema": {"name": ..., "schema": {...}}.', "response_format")
    return {"json_object": True}
