"""A schema's grammar accepts every instance in every usual spelling, and nothing that `jsonschema` refuses."""

import itertools
import json
import random
import re
from decimal import Decimal

import jsonschema
import pytest

CHARACTERS = 'ab Z09/"\\\n\t\x00\x7f<øÿ你\u2028\uffff🌶\U0010ffff'
SHORT_ESCAPES = {'"': '"', "\\": "\\", "/": "/", "\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}
ANY_SPACE = r"[ \t\r\n]+"
STRING, INTEGER = {"type": "string"}, {"type": "integer"}


def spell_string(text, rng, is_free):
    """Where only plain ASCII fits, it has no other spelling."""

    def spell(character):
        units = re.findall("....", character.encode("utf-16-be").hex())
        options = [character] if character >= " " and character not in '"\\' else []
        if is_free or not options or character == "/" or character > "~":
            options.append("".join(r"\u" + rng.choice([unit, unit.upper()]) for unit in units))
        return rng.choice(options + (["\\" + SHORT_ESCAPES[character]] if character in SHORT_ESCAPES else []))

    return '"' + "".join(map(spell, text)) + '"'


def spell_number(number, rng):
    exact = Decimal(repr(number))
    padded = f"{exact:f}" + ("0" if "." in f"{exact:f}" else ".00")
    return rng.choice([repr(number), f"{exact:f}", padded, *([f"{exact:e}", f"{exact:E}"] if number else [])])


def random_text(rng, low=0, high=4):
    return "".join(rng.choices(CHARACTERS, k=rng.randint(low, high)))


def random_schema(rng, depth=2):
    """A schema, and a function that writes one of its instances."""

    def join(opening, items, closing):
        parts = [opening, *[part for item in items for part in (",", *item)][1:], closing]
        return parts[0] + "".join(rng.choice(["", "", " ", "\r\n\t  "]) + part for part in parts[1:])

    kind = rng.choice(["string", "pattern", "enum", "integer", "number", "any", *["array", "object", "anyOf"] * depth])
    if kind == "string":
        low, high = sorted(rng.choices(range(5), k=2))
        limits = rng.choice([{}, {"minLength": low, "maxLength": high}])
        return STRING | limits, lambda: spell_string(random_text(rng, low, high), rng, True)
    if kind == "pattern":
        return STRING | {"pattern": "^[^x]{2,}$"}, lambda: spell_string(random_text(rng, 2), rng, True)
    if kind == "enum":
        values = [random_text(rng), random_text(rng), None, True, 2**63 + 1, 0.25]
        texts = [spell_string(value, rng, False) if isinstance(value, str) else json.dumps(value) for value in values]
        return {"enum": values}, lambda: rng.choice(texts)
    if kind == "integer":
        low, high = sorted(rng.randint(-(10**digits), 10**digits) for digits in rng.choices(range(18), k=2))
        return INTEGER | {"minimum": low, "maximum": high}, lambda: str(rng.choice([low, high, rng.randint(low, high)]))
    if kind == "number":
        numbers = sorted(round(rng.uniform(-1, 1), 4) * 10.0 ** rng.randint(-7, 7) for _ in range(4))
        bounds = dict(rng.sample([("minimum", numbers[0]), ("maximum", numbers[-1])], rng.randint(0, 2)))
        return {"type": "number"} | bounds, lambda: spell_number(rng.choice(numbers), rng)
    if kind == "any":
        return {}, lambda: rng.choice(["-1.5E+3", "null", r'{"\/": [[], "\u00f8"]}'])

    schemas, writers = zip(*(random_schema(rng, depth - 1) for _ in range(rng.randint(1, 4))), strict=True)
    if kind == "anyOf":
        return {"anyOf": list(schemas)}, lambda: rng.choice(writers)()
    if kind == "array":
        low, high = sorted(rng.choices(range(5), k=2))
        schema = {"type": "array", "prefixItems": list(schemas[:-1]), "items": schemas[-1], "minItems": low}
        each = [*writers, *[writers[-1]] * 4]
        limit = rng.choice([{}, {"maxItems": high}])
        return schema | limit, lambda: join("[", [[write()] for write in each[: rng.randint(low, high)]], "]")

    names = [f"{random_text(rng)}{index}" for index in range(len(schemas))]
    required, is_open = [name for name in names if rng.random() < 0.5], rng.random() < 0.3

    def write_object():
        order = list(required)
        for index, name in enumerate(names):
            if name not in required and rng.random() < 0.7:
                earliest = max((order.index(each) + 1 for each in names[:index] if each in required), default=0)
                order.insert(rng.randint(earliest, len(order)), name)
        members = [[spell_string(name, rng, False), ":", writers[names.index(name)]()] for name in order]
        return join("{", members + [[spell_string("other/", rng, True), ":", "1"]] * is_open, "}")

    properties = dict(zip(names, schemas, strict=True))
    extra = {"additionalProperties": INTEGER if is_open else False}
    return {"type": "object", "properties": properties, "required": required} | extra, write_object


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_every_spelling_of_an_instance_is_accepted_and_every_accepted_text_is_an_instance(language, seed):
    rng = random.Random(seed)
    for _ in range(25):
        schema, write = random_schema(rng)
        validator, texts = jsonschema.Draft202012Validator(schema), language(json=schema, whitespace_pattern=ANY_SPACE)
        for text in (write() for _ in range(8)):
            validator.validate(json.loads(text))
            assert text in texts, schema
        for text in filter(None, (texts.sample(rng) for _ in range(4))):
            validator.validate(json.loads(text))


@pytest.mark.slow
def test_a_number_is_accepted_exactly_if_it_is_within_the_bound(language):
    limits = [0, 1, -1, 0.5, -0.05, 99, 100, 2.5e-7, -1234.5]
    tests = {"minimum": "__ge__", "exclusiveMinimum": "__gt__", "maximum": "__le__", "exclusiveMaximum": "__lt__"}
    rng = random.Random(0)
    for limit, (keyword, test) in itertools.product(limits, tests.items()):
        texts = language(json={"type": "number", keyword: limit})
        for number in [*limits, limit * 1.01, limit * 0.99, limit * 10, limit / 10, 3e20, -3e-20]:
            text = spell_number(number or 0, rng)
            assert (text in texts) == getattr(Decimal(text), test)(Decimal(repr(limit))), (keyword, limit, text)


@pytest.mark.slow
@pytest.mark.parametrize(
    "pattern", [r"^\w+$", r"a|^b$", r"^(?:[^\s/]|\.){1,3}?$", r"^[ø-你🌶]*\d?$", r"\\|^\S.$", r"^[a\-\x00-\x09]+", "^$"]
)
def test_a_pattern_sees_through_escapes(language, pattern):
    rng, texts = random.Random(0), language(json=STRING | {"pattern": pattern, "maxLength": 3})
    reference = re.compile(pattern.replace("$", r"\Z").replace(r"\w", "[0-9A-Za-z_]"))
    for text in (random_text(rng) for _ in range(150)):
        assert (spell_string(text, rng, False) in texts) == bool(len(text) <= 3 and reference.search(text)), text


def optional(count):
    return {"type": "object", "properties": {f"p{index}": INTEGER for index in range(count)}}


A_THEN_B = {"properties": {"a": INTEGER, "b": INTEGER}, "required": ["a"]}
TREE = {"type": "object", "properties": {"name": STRING, "children": {"type": "array", "items": {"$ref": "#"}}}}
TAGGED = [{"type": "object", "properties": {"tag": {"const": tag}, "x": STRING}, "required": ["tag"]} for tag in "ab"]


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"properties": {"city": STRING}}, r'{"city": "Troms\u00f8"}', r'{"city": "\ud83d"}'),
        (STRING, r'"http:\/\/a"', r'"\a"'),
        ({"enum": ["Tromsø"]}, r'"Troms\u00F8"', r'"Troms\u007f"'),
        ({"type": "number", "minimum": 0, "maximum": 1}, "1e-05", "1e+05"),
        ({"type": "integer", "minimum": 0}, "0", "-0"),
        ({"const": 2**53 + 1}, "9007199254740993", "9007199254740992"),
        ({"type": "string", "enum": ["a", 1]}, '"a"', "1"),
        (optional(2), '{"p1": 1, "p0": 0}', '{"p1": 1, "p1": 0}'),
        (optional(48), '{"p47": 1, "p0": 0}', '{"p47": 1,}'),
        (optional(501), '{"p0": 0, "p7": 7, "p500": 1}', '{"p501": 0}'),
        (optional(99) | {"required": ["p40", "p98"]}, '{"p3":0,"p40":0,"p41":0,"p98":0}', '{"p3":0,"p41":0,"p98":0}'),
        (A_THEN_B, '{"a": 1, "b": 2}', '{"b": 2, "a": 1}'),
        (A_THEN_B | {"additionalProperties": True}, '{"a": 1, "c": ""}', r'{"a": 1, "\u0062": ""}'),
        (TREE, r'{"children": [{"name": "\/"}], "name": ""}', '{"children": [1]}'),
        ({"oneOf": TAGGED}, r'{"tag": "b", "x": "\/"}', '{"tag": "c"}'),
        ({"allOf": [TAGGED[0], {"required": ["x"]}]}, r'{"tag": "a", "x": "\/"}', '{"tag": "a"}'),
        ({"items": [{"format": "date"}, STRING]}, r'["2024-02-29", "\/"]', '["2024-02-30"]'),
        ({"patternProperties": {"^a": STRING}}, r'{"a": "\u00f8"}', '{"a": 1}'),
        (STRING | {"pattern": r"^\p{Lu}$"}, '"Ø"', '"ø"'),
        ({"properties": {"a": INTEGER | {"minimum": 2, "maximum": 1}, "b": False}}, "{}", '{"a": 1}'),
    ],
    ids=lambda value: json.dumps(value)[:40],
)
def test_a_schema_accepts_one_text_and_not_the_other(language, schema, good, bad):
    texts = language(json=schema)
    assert good in texts and bad not in texts


def test_a_schema_inside_a_grammar_is_treated_alike(language):
    texts = language(grammar='start: "%json {" %json {"type": "string"} /%json {2}/  // %json {')
    assert r'%json {"\/\u00f8"%json  ' in texts


@pytest.mark.slow
def test_long_arrays_and_wide_objects_stay_within_the_parsers_limits(language):
    for count in (256, 1200):
        value = {f"p{index}": 0 for index in range(count)}
        assert json.dumps(value) in language(json=optional(count) | {"required": list(value)[1:]})
    assert json.dumps(value) in language(json=A_THEN_B | {"required": [], "additionalProperties": True})
    for limits in ({}, {"minItems": 2500, "maxItems": 3000}):
        assert json.dumps([0] * 2500) in language(json={"items": INTEGER} | limits)
