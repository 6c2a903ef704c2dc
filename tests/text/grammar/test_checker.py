import json
import threading

import psutil
import pytest

from crosswind import InputError, StructuredOutputsParams
from crosswind.text.cancellation import Cancelled, cancel_on
from crosswind.text.grammar import checker as module
from crosswind.text.grammar.checker import GrammarChecker

CHAIN = {str(i): {"type": "array", "items": {"$ref": f"#/$defs/{i + 1}"}} for i in range(9000)} | {"9000": {}}


@pytest.fixture(scope="module")
def checker():
    return GrammarChecker(1000, {})


def check(checker, **fields):
    return checker.check(StructuredOutputsParams(**fields), False)


def checker_processes():
    return {
        child for child in psutil.Process().children() if "crosswind.text.grammar.checker_process" in child.cmdline()
    }


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"json": "{"}, "JSON schema cannot be used: it is not JSON"),
        ({"json": "[1]"}, "must be a JSON object"),
        ({"json": '{"const": "\\ud83d"}'}, "surrogate"),
        ({"json": "[" * 100_000}, "nested too deeply"),
        ({"json": {"type": "text"}}, "Invalid type: text"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"type": "integer", "minimum": 3, "maximum": 1}}, "Unsatisfiable"),
        ({"json": {"$ref": "#/$defs/absent"}}, "absent"),
        ({"json": {"$ref": "#"}}, "no token can come next"),
        ({"json": {"description": "a" * 2**20}}, "the limit is 1,048,576"),
        ({"json_object": True, "whitespace_pattern": "("}, "unclosed group"),
        ({"regex": "(?=a)b"}, "regex cannot be used.*look-around"),
        ({"grammar": "start: missing"}, 'unknown name: "missing"'),
        ({"grammar": "start: <|absent|>"}, "absent"),
        ({"grammar": "root ::= missing"}, "not valid GBNF.*missing"),
        ({"grammar": ""}, "grammar cannot be used"),
    ],
    ids=lambda value: json.dumps(value)[:40],
)
def test_a_grammar_that_cannot_be_used_is_refused_with_the_reason(checker, fields, reason):
    with pytest.raises(InputError, match=reason) as refusal:
        check(checker, **fields)
    assert refusal.value.param == "structured_outputs" and len(str(refusal.value)) < 500


@pytest.mark.slow
def test_a_grammar_that_crashes_the_compiler_or_never_ends_harms_nothing(monkeypatch):
    monkeypatch.setattr(module, "MAX_SECONDS", 1)
    checker = GrammarChecker(1000, {})
    with pytest.raises(InputError, match="nested too deeply"):
        check(checker, json={"$ref": "#/$defs/0", "$defs": CHAIN})
    with pytest.raises(InputError, match="within 1 s"):
        check(checker, regex="a?" * 100_000)
    assert check(checker, choice=[f"item {i}" for i in range(10_000)]).text


@pytest.mark.slow
def test_its_process_starts_on_demand_is_replaced_if_killed_and_ends_with_it():
    before, checker = checker_processes(), GrammarChecker(1000, {})
    assert checker_processes() == before
    first = check(checker, regex="a")
    (process,) = checker_processes() - before
    process.kill()
    process.wait()
    assert check(checker, regex="a") is first and checker_processes() == before
    assert check(checker, regex="b") and len(checker_processes() - before) == 1
    del checker
    assert checker_processes() == before


@pytest.mark.slow
def test_an_object_may_have_thousands_of_required_properties(checker):
    names = [f"p{index}" for index in range(2000)]
    assert check(checker, json={"properties": {name: {} for name in names}, "required": names}).text


@pytest.mark.slow
def test_a_cancelled_check_ends_its_process_and_is_not_remembered():
    before, checker, event = checker_processes(), GrammarChecker(1000, {}), threading.Event()
    threading.Timer(0.05, event.set).start()
    with cancel_on(event), pytest.raises(Cancelled):
        check(checker, regex="a?" * 100_000)
    assert checker_processes() == before
    with cancel_on(event), pytest.raises(Cancelled):
        check(checker, regex="a")
    assert check(checker, regex="a").text
