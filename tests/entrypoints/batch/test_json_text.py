import json
import math
import pickle
import random

import pytest

from crosswind.entrypoints.batch.json_text import from_json, reads_back_as, to_json


def random_json(rng, depth=0):
    """Text in the spacing of `json.dumps`, with numbers in any spelling that JSON allows."""

    def digits():
        return "".join(rng.choices("0123456789", k=rng.choice([1, 2, 3, 25])))

    kind = rng.randrange(5 if depth < 3 else 3)
    if kind == 0:
        return rng.choice(["true", "null", '"é\\n1.10"', "0.5"])
    if kind < 3:
        exponent = rng.choice(["e", "E", "e-", "E+"]) + digits()
        parts = [["", "-"], ["0", "7" + digits()], ["", "." + digits()], ["", exponent]]
        return "".join(map(rng.choice, parts))
    items = [random_json(rng, depth + 1) for _ in range(rng.randrange(4))]
    if kind == 3:
        return f"[{', '.join(items)}]"
    return "{" + ", ".join(f'"键{index}": {item}' for index, item in enumerate(items)) + "}"


def test_json_has_pythons_values_and_is_written_back_as_it_was():
    rng = random.Random(0)
    for text in (random_json(rng) for _ in range(500)):
        value = pickle.loads(pickle.dumps(from_json(text)))  # as on its way to a replica
        assert value == json.loads(text) and to_json(value) == text


def test_a_value_matches_what_any_release_stored_for_it():
    value = from_json('{"a": [1e999, 1.10, NaN, -0]}') | {"b": [("c", math.nan)]}
    first_release = '{"a": [Infinity, 1.1, NaN, 0], "b": [["c", NaN]]}'
    assert reads_back_as(value, json.loads(first_release)) and reads_back_as(value, json.loads(to_json(value)))
    for old, new in (("1.1", "1.2"), ("NaN", "7"), (", 0]", "]"), ('"b"', '"d"')):
        assert not reads_back_as(value, json.loads(first_release.replace(old, new)))


def test_a_whole_number_that_python_cannot_convert_is_refused():
    with pytest.raises(ValueError, match="too many digits"):
        from_json("1" * 5000)


def test_the_deepest_value_that_is_read_can_be_written():
    text = '{"a": [' * 150 + "1.10" + "]}" * 150
    assert to_json(from_json(text)) == text
    with pytest.raises(ValueError, match="nested more than 300"):
        from_json(f"[{text}]")


def test_floats_that_json_lacks_are_written_as_json():
    assert to_json({"a": [math.nan, ("b", math.inf), -math.inf]}) == '{"a": [null, ["b", 1e999], -1e999]}'
