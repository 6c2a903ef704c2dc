"""The manual's reference tables say what the code does."""

import inspect
import re
from dataclasses import fields
from pathlib import Path

import pytest

from crosswind import backend, runtime
from crosswind.backend import Batch, Capabilities, Feature, hooks
from crosswind.models import families
from crosswind.models.encoder.families import ENCODERS
from crosswind.models.vision.families import VISION_FAMILIES
from crosswind.weights import formats
from crosswind_ascend.mindie.checkpoint import SCHEMES
from crosswind_ascend.mindie.models import MODELS

ROOT = Path(__file__).parents[1]


def read(page):
    return (ROOT / "docs" / page).read_text(encoding="utf-8")


def table(page, first_heading):
    """For each row, the names in backticks in each of its cells."""
    (found,) = re.findall(rf"^\| {re.escape(first_heading)} \|.*\n.*\n((?:\|.*\n)+)", read(page), flags=re.M)
    return [[re.findall(r"`([^`]+)`", cell) for cell in row.split("|")[1:-1]] for row in found.splitlines()]


def column(page, first_heading, index=0):
    return sorted(name for row in table(page, first_heading) for name in row[index])


def test_the_families_and_those_that_take_images():
    text_only, with_images = (column("models.md", "Models", index) for index in (1, 2))
    types = {family.model_type.removesuffix("_text") for family in families.crosswind_families()}
    assert sorted(text_only + with_images) == sorted(types)
    assert with_images == sorted(VISION_FAMILIES)


def test_the_encoders():
    assert column("models.md", "`model_type`") == sorted(ENCODERS)


def test_the_weight_formats():
    names = [each.name for each in formats.crosswind_weight_formats()]
    assert column("quantisation.md", "`quantization`") == sorted(names)


def test_mindies_models_and_schemes():
    paged, whole_prompts = (row[0] for row in table("ascend.md", "`model_type`"))
    assert paged == sorted(name for name, model in MODELS.items() if model.paged_prefill)
    assert whole_prompts == sorted(MODELS.keys() - paged)
    assert re.findall(r"\bW\d+A\d\w*", read("ascend.md").partition("## The MindIE")[2]) == [*map(str.upper, SCHEMES)]


def test_the_hooks():
    assert column("backends.md", "Hook") == [name for name in dir(hooks) if name.startswith("crosswind_")]


@pytest.mark.parametrize("version", sorted({feature.since for feature in Feature}))
def test_the_features_of_each_contract_version(version):
    names = [feature.name for feature in Feature if feature.since == version]
    assert column("backends.md", f"Version {version}") == sorted(names)


def test_the_capabilities_and_their_defaults():
    def spelt(value):
        return ", ".join(map(str, value)) if isinstance(value, tuple) else str(value)

    listed = {name: default for (name,), (default,), _ in table("backends.md", "Field")}
    assert listed == {field.name: spelt(field.default) for field in fields(Capabilities)}


def test_the_contracts_signatures_and_fields():
    calls = re.findall(r"`([A-Z]\w+)\.(\w+)\(([\w, ]*)\)`", read("backends.md"))
    assert len(calls) > 20
    for owner, method, arguments in calls:
        function = getattr(getattr(backend, owner, None) or getattr(runtime, owner), method)
        assert ", ".join(list(inspect.signature(function).parameters)[1:]) == arguments, (owner, method)
    assert set(column("backends.md", "`Batch` field")) <= {field.name for field in fields(Batch)}


def test_the_architecture_names_files_that_exist():
    names = re.findall(r"`(?!core/)(\w+/[\w/.]*)`", read("architecture.md"))
    assert len(names) > 20
    assert [name for name in names if not (ROOT / "core" / "crosswind" / name).exists()] == []
