"""The format that a request's output must have."""

import json
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from crosswind.checks import items, rejecting_unknown_keywords, switch, text, wrong
from crosswind.errors import InputError

KINDS = ("json", "regex", "choice", "grammar", "json_object")
BACKENDS = ("auto", "guidance", "xgrammar", "outlines", "lm-format-enforcer")
"""vLLM's names for its grammar backends. All are accepted, and llguidance is used for each."""


@rejecting_unknown_keywords(
    backend=BACKENDS,
    backend_was_auto=(True, False),
    disable_fallback=(True, False),
    disable_additional_properties=(True, False),
    structural_tag=(),
)
@dataclass
class StructuredOutputsParams:
    """Give exactly one of the first five fields."""

    json: Any = None
    """A JSON schema: a dict, its text or a pydantic class. It is kept as text."""
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    """In Lark, with a `start` rule, or in GBNF, with a `root` rule."""
    json_object: bool | None = None
    """Any JSON object."""
    _: KW_ONLY
    disable_any_whitespace: bool = False
    """JSON is written on one line, with one space after each comma and colon."""
    whitespace_pattern: str | None = None
    """A regular expression for the white space between JSON tokens."""
    reasoning: tuple[str, str] | None = None
    """Markers, such as `("<think>", "</think>")`, between which the model may first write freely."""

    def __post_init__(self) -> None:
        if self.json_object is not None:
            self.json_object = switch("json_object", self.json_object) or None
        if len(given := kinds_of(self)) != 1:
            message = (
                f"Structured output takes exactly one of {', '.join(KINDS)}, but got {' and '.join(given) or 'none'}."
            )
            raise InputError(message, "structured_outputs")
        if self.json is not None:
            self.json = _schema_text(self.json)
        if self.choice is not None:
            self.choice = [text("choice", option) for option in items("choice", self.choice)]
            if not self.choice:
                raise InputError("choice must hold at least one string.", "choice")
        for name in ("regex", "grammar", "whitespace_pattern"):
            if (value := getattr(self, name)) is not None:
                setattr(self, name, text(name, value))
        self.disable_any_whitespace = switch("disable_any_whitespace", self.disable_any_whitespace)
        if self.reasoning is not None:
            markers = [text("reasoning", marker) for marker in items("reasoning", self.reasoning)]
            if len(markers) != 2 or not all(markers):
                raise wrong("reasoning", "an opening and a closing marker", self.reasoning)
            self.reasoning = markers[0], markers[1]

    @classmethod
    def from_optional(cls, **fields: Any) -> "StructuredOutputsParams | None":
        """None if the fields ask for no format."""
        given = {name: value for name, value in fields.items() if value is not None}
        return cls(**given) if any(given.get(kind, False) is not False for kind in KINDS) else None


GuidedDecodingParams = StructuredOutputsParams
"""Its older name in vLLM."""


def kinds_of(params: StructuredOutputsParams) -> list[str]:
    """Those of `KINDS` that are given."""
    return [kind for kind in KINDS if getattr(params, kind) is not None]


def read_structure(given: Any, name: str) -> StructuredOutputsParams:
    """A checked copy of a `StructuredOutputsParams`, or of a dict of its fields."""
    fields = vars(given) if isinstance(given, StructuredOutputsParams) else given
    if not (isinstance(fields, Mapping) and all(isinstance(key, str) for key in fields)):
        raise wrong(name, "a StructuredOutputsParams", given)
    return StructuredOutputsParams(**fields)


def _schema_text(schema: Any) -> str:
    if isinstance(schema, str):
        return text("json", schema)
    if not (isinstance(schema, Mapping) or hasattr(schema, "model_json_schema")):
        raise wrong("json", "a JSON schema, as a dict, a string or a pydantic class", schema)
    try:
        fields = dict(schema) if isinstance(schema, Mapping) else schema.model_json_schema()
        return text("json", json.dumps(fields, ensure_ascii=False, allow_nan=False))
    except (TypeError, ValueError, RuntimeError) as error:  # pydantic's errors and RecursionError are among them
        raise InputError(f"json cannot be written as a JSON schema: {error}", "json") from None
