"""Strict stand-ins for MindIE, written from its source and from Huawei's adapters. They refuse any other call."""

import collections
import sys
from types import ModuleType

from crosswind_ascend.mindie import library
from tests.ascend.mindie import form_1, form_3

RELEASES = {
    "1.0.RC": (form_1.CandidateGenerator, [form_1.SamplingData, form_1.SamplingParam], []),
    "1.0.0": (form_1.Generator, [form_1.SamplingData, form_1.SamplingParam], []),
    "3.0": (form_3.Generator, [form_3.SamplingMetadata], [form_3.InferenceMode]),
}


FOR_WORKERS = """
import pytest
from tests.ascend.mindie import install

install("3.0", pytest.MonkeyPatch())
"""
"""As `mindie_llm.py` on a new process's path."""


def install(release, monkeypatch, transformers_version="4.57.1"):
    """Make `mindie_llm` importable as that release. Returns a counter of the calls that it gets.

    Unlike MindIE, the stand-ins also work under transformers 5, so the runner is told of another version.
    """
    monkeypatch.setattr(library, "version", {"transformers": transformers_version}.get)
    generator_class, sampling_classes, plugin_classes = RELEASES[release]
    calls = collections.Counter()
    monkeypatch.setattr(generator_class, "calls", calls, raising=False)
    monkeypatch.setitem(sys.modules, "mindie_llm.text_generator", ModuleType("mindie_llm.text_generator"))
    contents = {
        "adapter.generator_torch": {"GeneratorTorch": generator_class},
        "utils.sampling_metadata": {cls.__name__: cls for cls in sampling_classes},
        "plugins.plugin_utils": {cls.__name__: cls for cls in plugin_classes},
    }
    for name, members in contents.items():
        if members:
            module = ModuleType(f"mindie_llm.text_generator.{name}")
            vars(module).update(members)
            monkeypatch.setitem(sys.modules, module.__name__, module)
            package = module.__name__.rpartition(".")[0]
            monkeypatch.setitem(sys.modules, package, ModuleType(package))
    return calls
