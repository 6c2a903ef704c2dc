"""Makes a row's prompt, and finds the sampling fields that it carries."""

import ast
import json
import re
import string
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from crosswind.entrypoints.batch.rows import Cells, listed, plain_name
from crosswind.entrypoints.openai.body import parse
from crosswind.entrypoints.openai.errors import ApiError
from crosswind.entrypoints.openai.forms import asked_forms, read_form
from crosswind.entrypoints.openai.protocol import GUIDED_FIELDS, GenerationRequest
from crosswind.entrypoints.openai.settings import Settings
from crosswind.errors import InputError
from crosswind.structured_outputs import StructuredOutputsParams

SAMPLING_COLUMNS = frozenset(
    """
    temperature top_p top_k min_p seed presence_penalty frequency_penalty repetition_penalty logit_bias stop
    stop_token_ids include_stop_str_in_output ignore_eos max_tokens min_tokens skip_special_tokens
    truncate_prompt_tokens bad_words allowed_token_ids
    """.split()  # noqa: SIM905
)
FORM_COLUMNS = frozenset((*GUIDED_FIELDS, "structured_outputs", "response_format"))
TEXT_COLUMNS = ("guided_regex", "guided_grammar", "guided_json")
DECIMAL_COMMA = re.compile(r",(?=\d\d?$)|(?<=^0),")  # 1,024 could be a thousand, and is refused
THOUSANDS_POINT = re.compile(r"[1-9]\d{0,2}\.\d{3}")  # so could 2.000 tokens


class Prompting:
    """The prompt is a template over columns, or one column, or else the row's `prompt` or `messages`."""

    def __init__(
        self, column: str | None = None, template: str | None = None, chat: bool = False, system: str | None = None
    ) -> None:
        self._template = None if template is None else _parse(template)
        self._chat = chat or system is not None
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self.wanted: Sequence[Sequence[str]] = [[column]] if column else [["prompt"], ["messages"]]
        """A row needs all the columns of one of these."""
        if self._template:
            self.wanted = [list(dict.fromkeys(name for _, name in self._template if name))]
        used = {plain_name(name) for names in self.wanted for name in names}
        self._sampling_columns = (SAMPLING_COLUMNS | FORM_COLUMNS) - used

    def prompt(self, cells: Cells) -> str | list[Any]:
        """A text, or a conversation."""
        if self._template:
            prompt = "".join(words + (_as_text(cells, name) if name else "") for words, name in self._template)
        else:
            given = [(name, value) for (name,) in self.wanted if not is_empty(value := find(cells, name))]
            if len(given) > 1:
                raise InputError("It has both 'prompt' and 'messages'. Choose one with --prompt-column.")
            if not given:
                raise _lacks(cells, [name for (name,) in self.wanted])
            ((name, value),) = given
            if plain_name(name) == "messages" or isinstance(value, list):
                messages = _messages(name, value)
                return messages if messages[0].get("role") == "system" else [*self._opening, *messages]
            if not isinstance(value, str):
                raise InputError(f"{name!r} must be a text or a list of messages, not {value!r:.80}.")
            prompt = value
        return [*self._opening, {"role": "user", "content": prompt}] if self._chat else prompt

    def is_sampling_column(self, column: str) -> bool:
        """One that goes into the prompt is not, even if it is called temperature."""
        return plain_name(column) in self._sampling_columns

    def sampling_fields(self, cells: Cells) -> dict[str, Any]:
        fields = {
            plain_name(column): _as_field(plain_name(column), value)
            for column, value in cells.items()
            if self.is_sampling_column(column) and not is_empty(value)
        }
        fields = {name: value for name, value in fields.items() if not is_empty(value)}  # the text NaN
        if not FORM_COLUMNS.isdisjoint(fields):
            fields["structured_outputs"] = _form({name: fields.pop(name) for name in FORM_COLUMNS & fields.keys()})
        return fields


def is_empty(value: Any) -> bool:
    return value in (None, "") or value != value  # NaN is how pandas spells a missing value


def find(cells: Cells, name: str) -> Any:
    if name in cells:
        return cells[name]
    return next((value for column, value in cells.items() if plain_name(column) == plain_name(name)), None)


def _form(fields: dict[str, Any]) -> StructuredOutputsParams | None:
    """In any of the spellings that the server takes."""
    try:
        body = parse(json.dumps(fields).encode(), GenerationRequest, Settings.max_json_depth)
    except ApiError as error:
        raise InputError(str(error), error.param) from None
    return read_form(body, asked_forms(body))


def _parse(template: str) -> list[tuple[str, str | None]]:
    """Pairs of fixed words and the column that follows them."""
    remedy = "Write a column as {name}, and a brace that is meant as one as {{ or }}."
    try:
        parts = list(string.Formatter().parse(template))
    except ValueError as error:
        raise ValueError(f"--template cannot be read: {error}. {remedy}") from None
    if odd := [name for _, name, spec, conversion in parts if name == "" or spec or conversion]:
        raise ValueError(f"--template has braces that hold more or less than a name, at {{{odd[0]}. {remedy}")
    if not any(name for _, name, _, _ in parts):
        raise ValueError(f"--template names no column, so every prompt would be the same. {remedy}")
    return [(words, name) for words, name, _, _ in parts]


def _lacks(cells: Cells, names: list[str]) -> InputError:
    wanted = " or ".join(map(repr, names))
    if set(map(plain_name, names)).isdisjoint(map(plain_name, cells)):
        return InputError(f"It has no {wanted}, only {listed(cells)}. See --prompt-column and --template.")
    return InputError(f"Its {wanted} is empty.")


def _as_text(cells: Cells, name: str) -> str:
    value = find(cells, name)
    if value != "" and is_empty(value):
        raise _lacks(cells, [name])
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _messages(name: str, value: Any) -> list[Any]:
    messages = _from_text(value)
    if not (isinstance(messages, list) and messages and isinstance(messages[0], dict)):
        raise InputError(f'{name!r} must be a list such as [{{"role": "user", "content": "Hi"}}], not {value!r:.80}.')
    return messages


def _as_field(name: str, value: Any) -> Any:
    """A table holds only text. There a field is written as in JSON, or as a spreadsheet writes TRUE, .5 and 0,5."""
    if not isinstance(value, str) or name in TEXT_COLUMNS:
        return value
    if name in ("stop", "bad_words"):
        return texts if isinstance(texts := _from_text(value), list) else [value]
    if name in FORM_COLUMNS:
        return _from_text(value)
    if name.endswith("_tokens") and THOUSANDS_POINT.fullmatch(value.strip()):
        return value
    if isinstance(parsed := _from_text(value.lower()), str):
        try:
            return float(DECIMAL_COMMA.sub(".", value))
        except ValueError:
            return value  # `SamplingParams` says what is wrong with it
    return parsed


def _from_text(value: Any) -> Any:
    """JSON, or a list or dict as pandas writes it to a table. Anything else stays as it is."""
    if not isinstance(value, str):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value)
    if value.startswith(("[", "{")):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            plain = json.loads(json.dumps(literal := ast.literal_eval(value)))
            if repr(literal) == value:  # Python would join the texts of NumPy's ['a' 'b']
                return plain
    return value
