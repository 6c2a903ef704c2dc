import sys
from importlib.metadata import entry_points

import pytest

from crosswind.backend.registry import Registry
from tests.support.distributions import install

OPTIONS = "@dataclass\nclass Options:\n    {}\nDevice.options = Options"


@pytest.fixture
def load(tmp_path, monkeypatch):
    """The registry with a plugin `odd`, changed by some code, and a sound one that loads after it."""

    def load(then):
        install(tmp_path, "odd", then)
        install(tmp_path, "sound")
        monkeypatch.syspath_prepend(tmp_path)
        return Registry.load(entry_points(group="crosswind"))

    yield load
    for name in ("plugin_odd", "plugin_sound"):
        sys.modules.pop(name, None)


def test_a_plugin_brings_its_device_and_its_options(load):
    registry = load(OPTIONS.format("odd_lanes: int = option(2, 'Lanes.')"))
    assert not registry.rejected
    assert registry.packages["odd"] == "acme-odd"
    assert registry.option_owners()["odd_lanes"] == "odd"
    assert registry.probe("odd") is None


@pytest.mark.parametrize(
    ("then", "words"),
    [
        ("import a_missing_driver", "No module named 'a_missing_driver'"),
        ("def broken(:", "SyntaxError"),
        ("raise SystemExit('no licence')", "no licence"),
        ("Device.contract_version = 99", "version 99 of the backend contract"),
        ("Device.contract_version = 0", "version 0 of the backend contract"),
        ("del Device.contract_version", "contract_version"),
        ("Device.name = 'cpu'", "'cpu' is taken by crosswind"),
        ("Device.name = 'auto'", "'auto' is taken"),
        ("Device.name = None", "must be a word"),
        ("Device.name = 'odd:0'", "must be a word"),
        ("@hookimpl\ndef crosswind_backends(): return [Device(), Device()]", "'odd' is taken by acme-odd"),
        ("@hookimpl\ndef crosswind_backends(): return [Device]", "instances of Backend"),
        ("@hookimpl\ndef crosswind_backends(): raise OSError('no bus')", "no bus"),
        ("@hookimpl\ndef crosswind_backend(): return []", "unknown hook 'crosswind_backend'"),
        ("@hookimpl\ndef crosswind_families(): return [Family(None, print, {})]", "named by a string"),
        (OPTIONS.format("dtype: str = option('', 'Ours.')"), "'dtype' is taken"),
        (OPTIONS.format("tensor_parallel_size: int = option(1, 'Ours.')"), "'tensor_parallel_size' is taken"),
        (OPTIONS.format("port: int = option(1, 'A flag of serve.')"), "'port' must start with odd_"),
        (OPTIONS.format("odd_lanes: int = 2"), "declared with crosswind.backend.option"),
        (OPTIONS.format("odd_lanes: 'Missing' = option(2, 'Lanes.')"), "Missing"),
        (OPTIONS.format("odd_lanes: int = option('two', 'Lanes.')"), "odd_lanes must be a whole number"),
    ],
)
def test_a_faulty_plugin_is_left_out_whole_with_the_reason_and_harms_no_other(load, then, words):
    registry = load(then)
    ((plugin, package, reason),) = registry.rejected
    assert (plugin, package) == ("odd", "acme-odd")
    assert words in reason
    assert "acme-odd" not in registry.packages.values()
    assert registry.packages["cpu"] == "crosswind"
    assert registry.packages["sound"] == "acme-sound"
    assert "llama" in registry.families


def test_an_outside_family_format_or_parser_wins_over_a_built_in_one_and_its_backend_stays(load):
    registry = load("""
        @hookimpl
        def crosswind_families(): return [Family('gemma2', print, {})]
        @hookimpl
        def crosswind_weight_formats(): return [type('Own', (), {'name': 'awq'})]
        @hookimpl
        def crosswind_tool_parsers(): return [type('Own', (), {'name': 'hermes'})()]
    """)
    assert not registry.rejected and registry.packages["odd"] == "acme-odd"
    assert registry.families["gemma2"].describe is print
    assert registry.weight_formats["awq"].__name__ == type(registry.tool_parsers["hermes"]).__name__ == "Own"
    assert (
        "Both crosswind and acme-odd offer the model type 'gemma2'. The one from acme-odd is used." in registry.clashes
    )


def test_of_two_outside_families_the_first_wins_and_both_backends_stay(tmp_path, load):
    offer = "@hookimpl\ndef crosswind_families(): return [Family('own', {}, {{}})]"
    install(tmp_path, "other", offer.format("repr"))
    registry = load(offer.format("print"))
    del sys.modules["plugin_other"]
    assert registry.families["own"].describe is print and {"odd", "other"} <= set(registry.backends)
    assert registry.clashes == [
        "Both acme-odd and acme-other offer the model type 'own'. The one from acme-odd is used."
    ]


@pytest.mark.parametrize(
    ("body", "words"),
    [("1 / 0", "ZeroDivisionError"), ("__import__('sys').exit(3)", "SystemExit"), ("'no card'", "not 'no card'")],
)
def test_a_faulty_probe_makes_its_device_unusable(load, body, words):
    assert words in load(f"Device.probe = lambda self: {body}").probe("odd").reason
