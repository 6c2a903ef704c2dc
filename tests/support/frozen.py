"""The first release's examples and snippets, as pytest parameters beside today's. Equal copies run only once."""

from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FROZEN = ROOT / "tests" / "compatibility" / "frozen"


def example_versions(name):
    """The paths of a file in `examples/`."""
    today, frozen = ROOT / "examples" / name, FROZEN / "examples" / name
    return _versions(today, frozen, today.read_bytes() == frozen.read_bytes())


def snippet_versions(today, name):
    """The texts of a snippet of the README."""
    frozen = (FROZEN / "readme" / name).read_text(encoding="utf-8")
    return _versions(today, frozen, today == frozen)


def _versions(today, frozen, are_equal):
    return [pytest.param(today, id="today"), *([] if are_equal else [pytest.param(frozen, id="frozen")])]
