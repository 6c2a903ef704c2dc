"""How models write a call's arguments, if not in JSON. The parser and the grammar both read these descriptions."""

from msgspec import Struct

WORDS = {"true": True, "True": True, "false": False, "False": False, "null": None, "None": None}
"""Templates print these in JSON's spelling or in Python's, and models have learnt both."""
NUMBER = r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?"
KEY = r"""[^\s<>"'{}\[\](),:=]+"""
"""A key that needs no quotes."""


class Tagged(Struct, frozen=True, tag=True):
    """Each argument stands between tags. A string has no quotes, so only the tool's schema tells it from a number."""

    before_key: str
    after_key: str
    after_value: str
    padding: str = ""
    """It stands once at each end of a value, and is not part of it."""
    after_key_of_json: str | None = None
    """If the model marks the values that are not strings, this replaces `after_key` for them."""
    other_ends: tuple[str, ...] = ()
    """These end a value if the model forgets `after_value`."""


class Keywords(Struct, frozen=True, tag=True):
    """Keys without quotes, and values that are written much as in JSON or Python, with commas between them."""

    after_key: str
    quote: str | None = None
    """If given, it stands at each end of a string, which has no escapes. Keys inside values then have no quotes."""


ArgumentSyntax = Tagged | Keywords
