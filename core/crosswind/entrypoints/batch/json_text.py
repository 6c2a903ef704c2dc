"""Reads and writes JSON so that each number keeps its spelling. As a float, 1e999 would come back as Infinity."""

import itertools
import json
from typing import Any

MAX_DEPTH = 300  # far from Python's limit, so a value that is read can also be written, pickled and read back
NON_FINITE = {"nan": "null", "inf": "1e999", "-inf": "-1e999"}
"""How to write the floats that JSON lacks, which a Parquet file may hold."""
CONTAINERS = (dict, list, tuple)


class ExactNumber(float):
    """A number that Python would write in another way, such as 1.10. It works as the nearest float."""

    text: str


def from_json(text: str) -> Any:
    """The message of its `ValueError` goes after a subject, as in "It is not JSON"."""
    try:
        value = decode_exactly(text)
        if text.count("[") + text.count("{") <= MAX_DEPTH or _depth(value) <= MAX_DEPTH:
            return value
    except json.JSONDecodeError as error:
        raise ValueError(f"is not JSON: {error.msg.removesuffix(' at')} at character {error.pos + 1}") from None
    except ValueError:
        raise ValueError("has a whole number with too many digits") from None
    except RecursionError:
        pass
    raise ValueError(f"is nested more than {MAX_DEPTH} deep")


def to_json(value: Any) -> str:
    if isinstance(value, ExactNumber):
        return value.text
    if not _holds_exact_number(value):
        try:
            return _encode(value)
        except ValueError:
            if isinstance(value, float):
                return NON_FINITE[repr(value)]
    if isinstance(value, dict):
        return "{" + ", ".join(map("{}: {}".format, map(_encode, value), map(to_json, value.values()))) + "}"
    return "[" + ", ".join(map(to_json, value)) + "]"


def reads_back_as(value: Any, stored: Any) -> bool:
    """Whether `stored` is what `json.loads` gives for a written `value`. A NaN may have been written as NaN or null."""
    if isinstance(value, dict):
        same_keys = isinstance(stored, dict) and stored.keys() == value.keys()
        return same_keys and all(map(reads_back_as, value.values(), map(stored.get, value)))
    if isinstance(value, list | tuple):
        return isinstance(stored, list) and len(stored) == len(value) and all(map(reads_back_as, value, stored))
    return stored == value or (value != value and (stored is None or stored != stored))


def _parse_int(text: str) -> int | ExactNumber:
    return _exact_number(text) if text == "-0" else int(text)


def _parse_float(text: str) -> float:
    return number if repr(number := float(text)) == text else _exact_number(text)


def _exact_number(text: str) -> ExactNumber:
    number = ExactNumber(text)
    number.text = text
    return number


def _holds_exact_number(value: Any) -> bool:
    if not isinstance(value, CONTAINERS):
        return False
    items = value.values() if isinstance(value, dict) else value
    types = set(map(type, items))  # quick even for an embedding
    return ExactNumber in types or (not types.isdisjoint(CONTAINERS) and any(map(_holds_exact_number, items)))


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [each.values() if isinstance(each, dict) else each for each in level if type(each) in (dict, list)]:
        depth, level = depth + 1, list(itertools.chain.from_iterable(level))
    return depth


decode_exactly = json.JSONDecoder(parse_float=_parse_float, parse_int=_parse_int, parse_constant=_exact_number).decode
_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode
