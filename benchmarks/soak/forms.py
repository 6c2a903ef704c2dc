"""Each kind of structured output and tool call, with a judge that shares no code with the server."""

import copy
import json
import random
import re
from collections.abc import Callable
from functools import partial
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from benchmarks.soak.evidence import Choice, Json

Form = tuple[Json, Callable[[Choice], object]]
"""A request's fields, and what raises `ValueError` for a choice that does not obey them."""


# Every value is bounded, so that a random model comes to an end.
class Pet(BaseModel, extra="forbid", strict=True):
    name: Annotated[str, Field(max_length=6)]
    age: Annotated[int, Field(ge=0, le=30)]
    tame: bool | None


class Order(BaseModel, extra="forbid", strict=True):
    size: Literal["small", "groß", "大"]
    counts: Annotated[list[Annotated[int, Field(ge=-9, le=99)]], Field(min_length=1, max_length=3)]


TOOLS: dict[str, type[BaseModel]] = {"adopt": Pet, "order": Order}
MOST_BUDGETED_CHARACTERS = 100  # far more than three tokens have
SCHEMAS = {name: model.model_json_schema() for name, model in TOOLS.items()}


def json_schema(rng: random.Random) -> Form:
    name = rng.choice(list(TOOLS))
    standard = {"response_format": {"type": "json_schema", "json_schema": {"name": name, "schema": SCHEMAS[name]}}}
    fields = rng.choice([standard, _spelt(rng, "json", SCHEMAS[name])])
    return fields, lambda choice: TOOLS[name].model_validate_json(choice.text)


def json_object(rng: random.Random) -> Form:
    def judge(choice: Choice) -> None:
        if not isinstance(json.loads(choice.text), dict):
            raise ValueError("It is not an object.")

    return {"response_format": {"type": "json_object"}}, judge


def regex(rng: random.Random) -> Form:
    """There are more patterns than the server keeps. The repeats give drafts something to guess."""
    pattern = rng.choice([f"[a-f]{{2,5}}-{rng.randrange(500)}-[0-9]{{3}}", f"(tick tock ){{{rng.randint(2, 6)}}}[é中]"])
    return _spelt(rng, "regex", pattern), partial(_match, pattern)


def one_of(rng: random.Random) -> Form:
    options = rng.sample(["yes", "yes please", "no", "maybe", "naïve", "是的", "a.b"], 3)
    return _spelt(rng, "choice", options), partial(_match, "|".join(map(re.escape, options)))


def lark(rng: random.Random) -> Form:
    grammar = 'start: NUMBER ("+" NUMBER)? "=" NUMBER\nNUMBER: /[0-9]{1,4}/'
    return _spelt(rng, "grammar", grammar), partial(_match, r"[0-9]{1,4}(\+[0-9]{1,4})?=[0-9]{1,4}")


def gbnf(rng: random.Random) -> Form:
    """In the second, a rule may end wherever the next can begin."""
    grammar, pattern = rng.choice(
        [
            ('root ::= "(" item ("," item)? ")"\nitem ::= [a-c] [0-9]', r"\([a-c][0-9](,[a-c][0-9])?\)"),
            ('root ::= word word "." root?\nword ::= [a-c]{1,3}', r"([a-c]{2,6}\.)+"),
        ]
    )
    return _spelt(rng, "grammar", grammar), partial(_match, pattern)


def named_tool(rng: random.Random) -> Form:
    name = rng.choice(list(TOOLS))
    fields = {"tools": _tools(), "tool_choice": {"type": "function", "function": {"name": name}}}
    return fields, partial(_calls, [name], 1)


def required_tool(rng: random.Random) -> Form:
    parallel = rng.random() < 0.5
    fields = {"tools": _tools(), "tool_choice": "required", "parallel_tool_calls": parallel}
    return fields, partial(_calls, list(TOOLS), None if parallel else 1)


def parsed_tool(rng: random.Random) -> Form:
    """A random model never calls a tool by itself, so a pattern puts the call into its mouth."""
    call = r'<tool_call>\{"name": "order", "arguments": \{"size": "small", "counts": \[[1-9]\]\}\}</tool_call>'
    return {"tools": _tools(), "guided_regex": f"[a-z]{{0,6}}{call}"}, partial(_calls, ["order"], 1)


def strict_tool(rng: random.Random) -> Form:
    """The model is free to call nothing."""
    return {"tools": _tools(strict=True)}, lambda choice: choice.calls and _calls(list(TOOLS), None, choice)


def allowed_tools(rng: random.Random) -> Form:
    name = rng.choice(list(TOOLS))
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": name}}]}
    tool_choice = {"type": "allowed_tools", "allowed_tools": allowed}
    return {"tools": _tools(), "tool_choice": tool_choice, "parallel_tool_calls": False}, partial(_calls, [name], 1)


def relaxed_tool(rng: random.Random) -> Form:
    """No grammar can enforce `uniqueItems`. Without `strict`, the rest of the schema must still hold."""
    tools = copy.deepcopy(_tools())
    tools[1]["function"]["parameters"]["properties"]["counts"]["uniqueItems"] = True
    return {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}, partial(_calls, list(TOOLS), 1)


def tools_or_schema(rng: random.Random) -> Form:
    def judge(choice: Choice) -> object:
        return _calls(list(TOOLS), None, choice) if choice.calls else Order.model_validate_json(choice.text)

    response_format = {"type": "json_schema", "json_schema": {"name": "order", "schema": SCHEMAS["order"]}}
    return {"tools": _tools(strict=True), "response_format": response_format}, judge


def thinking_budget(rng: random.Random) -> Form:
    def judge(choice: Choice) -> None:
        if len(choice.reasoning) > MOST_BUDGETED_CHARACTERS:
            raise ValueError(f"Its reasoning has {len(choice.reasoning)} characters.")
        _match("yes|no", choice)

    opening = {"chat_template_kwargs": {"opening": "<think>"}}
    return {"thinking_token_budget": rng.randint(0, 3), "guided_choice": ["yes", "no"], **opening}, judge


FORMS = {
    "JSON schema": json_schema,
    "JSON object": json_object,
    "regex": regex,
    "choice": one_of,
    "Lark grammar": lark,
    "GBNF grammar": gbnf,
}
CHAT_FORMS = {
    "named tool": named_tool,
    "required tool": required_tool,
    "parsed tool": parsed_tool,
    "strict tool": strict_tool,
    "allowed tools": allowed_tools,
    "relaxed tool": relaxed_tool,
    "tools or a schema": tools_or_schema,
    "thinking budget": thinking_budget,
}


def _spelt(rng: random.Random, kind: str, value: object) -> Json:
    return rng.choice([{f"guided_{kind}": value}, {"structured_outputs": {kind: value}}])


def _tools(**more: bool) -> list[Json]:
    return [{"type": "function", "function": {"name": name, "parameters": SCHEMAS[name], **more}} for name in TOOLS]


def _match(pattern: str, choice: Choice) -> None:
    if not re.fullmatch(pattern, choice.text):
        raise ValueError(f"It does not match {pattern}.")


def _calls(names: list[str], most: int | None, choice: Choice) -> None:
    if not choice.calls or (most and len(choice.calls) > most):
        raise ValueError(f"It has {len(choice.calls)} calls.")
    for call in choice.calls:
        if call["name"] not in names:
            raise ValueError(f"It calls {call['name']!r}.")
        TOOLS[call["name"]].model_validate_json(call["arguments"])
