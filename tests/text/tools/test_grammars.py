"""A grammar admits calls as the model writes them, and whatever it admits reads as valid arguments."""

import functools
import json
import random

import jsonschema
import pytest
from llguidance import LLMatcher

from crosswind.structured_outputs import StructuredOutputsParams
from crosswind.text.grammar.lark_syntax import json_layout, split_at_special_tokens
from crosswind.text.grammar.to_lark import GrammarWriter
from crosswind.text.grammar.token_table import SPECIAL, ll_tokenizer, new_matcher
from crosswind.text.tools.grammars import CallGrammars, Tool
from tests.support.tool_formats import TOKEN, WRITERS, parser_of, read

pytestmark = pytest.mark.slow

PLACE = {
    "type": "object",
    "properties": {"at": {"type": "integer"}, "to": {"type": "string"}},
    "required": ["at", "to"],
}
PROPERTIES = {  # in the order of the alphabet, because Gemma's template sorts them
    "code": {"type": "string"},
    "count": {"type": "integer", "minimum": 1, "maximum": 20},
    "either": {"anyOf": [{"type": "string", "maxLength": 8}, {"type": "number", "minimum": 10}, {"type": "array"}]},
    "is_on": {"type": "boolean"},
    "mode": {"enum": ["fast", "a b", None]},
    "places": {"type": "array", "items": {"$ref": "#/$defs/Place"}, "maxItems": 2},
    "zip": {"type": "string", "pattern": "^[0-9]{4}$"},
}
EDIT = {"type": "object", "properties": PROPERTIES, "required": ["code", "count"], "$defs": {"Place": PLACE}}
PING = {"properties": {"host": {"type": "string", "format": "ipv4"}, "even": {"type": "integer", "multipleOf": 2}}}
ODD = {"properties": {'a "key"': {"const": "1"}}, "required": ['a "key"']}
SCHEMAS = {"edit": EDIT, "edit_all": {"properties": {}}, "ping": PING | {"required": ["host", "even"]}, "o:d d": ODD}
TOOLS = [Tool(name, schema, strict=True) for name, schema in SCHEMAS.items()]
LEAST = {"code": "", "count": 1}
MOST = {"code": '\n  a < "b"\n', "count": 20, "either": 10.5, "is_on": True, "mode": None}
MOST |= {"places": [{"at": 1, "to": "é"}], "zip": "0042"}
VALID = [("edit", MOST), ("edit_all", {}), ("edit", LEAST | {"either": "5 apples", "mode": "a b"})]
WRONG = [{"count": 21}, {"count": "a"}, {"mode": "slow"}, {"zip": "42"}, {"places": [{"at": 1}]}, {"zz": 1}]
INVALID = [("edit", {"code": "a"}), ("edit_all", {"a": 1}), *(("edit", LEAST | each) for each in WRONG)]


class Model:
    """Its tokens are single bytes, and if `has_special_tags` also the format's tags."""

    def __init__(self, writer, has_special_tags):
        self.write, self.parser = WRITERS[writer], parser_of(writer)
        tags = sorted({"<|other|>", *TOKEN.findall(" ".join(self.parser.tags) * has_special_tags)})
        self.special = {tag: 255 + index for index, tag in enumerate(tags)}
        self.table = [*(bytes([byte]) for byte in range(255)), *(SPECIAL + tag.encode() for tag in tags), b""]
        self.eos = len(self.table) - 1
        self.tokenizer = ll_tokenizer(self.table, len(self.table), [self.eos])

    def matcher(self, write_grammar, tools=TOOLS, parallel=True) -> LLMatcher:
        grammar = write_grammar(CallGrammars(tools, self.parser.formats, parallel, json_layout(None), self.special))
        source = GrammarWriter(self.tokenizer, self.special).write(StructuredOutputsParams(grammar=grammar), False)
        return new_matcher(self.tokenizer, source)

    def accepts(self, matcher, text):
        parts = split_at_special_tokens(text, self.special)
        tokens = [
            token for part in parts for token in ([self.special[part]] if part in self.special else part.encode())
        ]
        matcher = matcher.deep_copy()
        return all(matcher.compute_logit_bias()[each] and matcher.consume_token(each) for each in [*tokens, self.eos])

    def sample(self, matcher, draw):
        """It likes the characters that end a value, or would mislead the parser."""
        matcher, text = matcher.deep_copy(), b""
        ends = "".join(self.parser.tags).encode()
        while True:
            allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
            wanted = [token for token in allowed if token > 254 or token in b"\"'<]})"]
            wanted += [
                ends[at] for at in range(1, len(ends)) if ends[at] in allowed and text.endswith(ends[at - 1 : at])
            ]
            token = draw.choice(draw.choice([allowed, wanted or allowed]))
            tokens = [token]
            if len(allowed) > 100 and draw.random() < 0.3 and (closing := self._closing(matcher)):
                tokens = closing
            if tokens == [self.eos]:
                return text.decode()
            assert matcher.consume_tokens(tokens), text
            text += b"".join(self.table[each].removeprefix(SPECIAL) for each in tokens)

    def _closing(self, matcher):
        syntax = self.parser.formats[0].arguments
        tag = getattr(syntax, "quote", None) or getattr(syntax, "padding", "") + getattr(syntax, "after_value", '"')
        parts = split_at_special_tokens(tag, self.special)
        tokens = [
            token for part in parts for token in ([self.special[part]] if part in self.special else part.encode())
        ]
        return tokens if matcher.validate_tokens(tokens) == len(tokens) else None


@pytest.fixture(params=[(writer, special) for writer in WRITERS for special in (False, True)], ids=str)
def model(request):
    return Model(*request.param)


def test_required_calls_are_in_the_models_own_format_and_follow_their_schemas(model):
    accepts = functools.partial(model.accepts, model.matcher(CallGrammars.required))
    assert accepts(model.write(VALID))
    assert [call for call in [*INVALID, ("other", {})] if accepts(model.write([call]))] == []
    assert not accepts("Hello.") and not accepts("")
    only_one = model.matcher(CallGrammars.required, TOOLS[1:2], parallel=False)
    assert [model.accepts(only_one, model.write(VALID[1:2] * count)) for count in (1, 2)] == [True, False]


def test_whatever_is_admitted_reads_as_valid_arguments(model):
    matcher, draw, names = model.matcher(CallGrammars.required), random.Random(0), set()
    for _ in range(16):
        text = model.sample(matcher, draw)
        _, content, calls, are_whole = read(model.parser, SCHEMAS, [text])
        assert (content.strip(), are_whole) == ("", True), text
        for name, arguments in calls:
            jsonschema.validate(json.loads(arguments), SCHEMAS[name], format_checker=jsonschema.FormatChecker())
            names.add(name)
    assert len(names) > 2


def test_in_free_text_only_a_strict_tool_is_held_to_its_schema(model):
    accepts = functools.partial(
        model.accepts, model.matcher(CallGrammars.free_text, [*TOOLS[:2], Tool("lax", EDIT, False)])
    )
    assert accepts("") and accepts("Any <|other|> text [a], {b} <c>.")
    assert accepts(f"So:\n{model.write([*VALID, ('lax', {'count': '[not JSON', 'zz': [1]})])}\nDone.")
    for call in INVALID:
        assert not accepts("So:\n" + model.write([call])), call
    assert not accepts(model.write([("lax", {}), INVALID[0]]))


@pytest.mark.parametrize(("writer", "opening"), [("hermes", "<tool_call>"), ("llama3_json", "")])
def test_white_space_does_not_free_a_strict_tool_from_its_schema(writer, opening):
    model, space = Model(writer, has_special_tags=False), "\n" * 20
    start = f'{opening}{space}{{{space}"name"{space}:{space}"edit", "arguments": '
    end, matcher = "}" + opening.replace("<", "</"), model.matcher(CallGrammars.free_text)
    assert [model.accepts(matcher, start + json.dumps(each) + end) for each in (LEAST, {})] == [True, False]
