import json
import re
from importlib import metadata

import pytest

from tests.support.distributions import crosswind, install

BUG_BY_FLAG = """
@dataclass
class Options:
    odd_bug: bool = option(False, "Ignore top-p.")

def executor(self, setup):
    from tests.support.planted import IgnoresTopP, Planted
    return Planted(*[IgnoresTopP] * setup.options.odd_bug).executor(setup)

Device.options, Device.executor = Options, executor
Device.device_details = lambda self, options: {"chip": "Odd 1"}
"""

RANKS_SHARE_A_SLICE = """
from dataclasses import replace
from crosswind.backend import Capabilities, Feature

sound = Device.executor
Device.capabilities = lambda self, options: Capabilities(features=frozenset({Feature.TENSOR_PARALLELISM}))
Device.executor = lambda self, setup: sound(self, replace(setup, rank=0))
"""


def test_backends_lists_each_with_its_package_and_state_without_importing_torch(tmp_path):
    install(tmp_path, "sound")
    install(tmp_path, "unplugged", "Device.probe = lambda self: Unusable('Plug it in.')")
    install(tmp_path, "broken", "import a_missing_driver")
    done = crosswind(tmp_path, "backends", then="assert 'torch' not in sys.modules")
    assert done.returncode == 0, done.stderr
    for line in (
        r"cpu +crosswind +yes$",
        r"cuda +crosswind +(yes|no\. \w)",
        r"npu +crosswind +(yes|no\. \w)",
        r"sound +acme-sound +yes, with --device sound$",
        r"unplugged +acme-unplugged +no\. Plug it in\.$",
        r"The plugin 'broken' of acme-broken is left out: .*a_missing_driver",
    ):
        assert re.search("^" + line, done.stdout, re.MULTILINE), done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("bug", [False, True])
def test_check_takes_a_plugins_own_flag_and_exits_by_the_outcome(tmp_path, bug):
    install(tmp_path, "odd", BUG_BY_FLAG)
    install(tmp_path, "broken", "import a_missing_driver")
    flags = ["--device=odd", "--dtype=half", "--block-size=32", "--models", "llama", "--parts", "cache", "sample"]
    flags += ["--odd-bug", "--report", str(tmp_path / "report.json")] * bug
    done = crosswind(tmp_path, "check", *flags, then="assert 'transformers' not in sys.modules")
    assert done.returncode == bug and "Traceback" not in done.stderr, done.stderr
    (row,) = re.findall(r"^llama, float16, blocks of 32 +4/4 +(.*)", done.stdout, re.MULTILINE)
    assert ("FAIL" in row) == bug
    assert ("FAILED sample [llama, float16, blocks of 32] top_p" in done.stdout) == bug
    assert done.stderr.count("a_missing_driver") == 1
    if bug:
        assert_report_says_it_all(json.loads((tmp_path / "report.json").read_text()), done.stdout)


def assert_report_says_it_all(report, printed):
    assert report["finished"] and report["options"]["odd_bug"]
    assert report["backend"] == {"name": "odd", "package": "acme-odd", "devices": None, "chip": "Odd 1"}
    assert report["packages"]["torch"] == metadata.version("torch")
    assert ["a_missing_driver" in warning for warning in report["warnings"]] == [True]
    outcomes = [result["outcome"] for result in report["results"]]
    assert f"{outcomes.count('passed')} passed, {outcomes.count('failed')} failed" in printed
    assert all(result["detail"] in printed for result in report["results"])
    assert len(report["timing"]["milliseconds_per_step"]) == 4


@pytest.mark.slow
def test_check_tries_two_ranks_of_an_installed_backend_and_skips_what_it_does_not_claim(tmp_path):
    install(tmp_path, "odd", RANKS_SHARE_A_SLICE)
    done = crosswind(tmp_path, "check", "--device=odd", "--parts=features", "--features", "window", "beams", "ranks")
    assert done.returncode == 1, done.stderr
    cells = re.findall(r"^(\w+), float16, blocks of 16 +(.*)", done.stdout, re.MULTILINE)
    assert cells == [("window", "skipped"), ("beams", "1/1"), ("ranks", "0/1 FAIL")]
    assert "generation: at position 13" in done.stdout


@pytest.mark.slow
def test_check_on_an_unusable_device_gives_the_remedy(tmp_path):
    install(tmp_path, "unplugged", "Device.probe = lambda self: Unusable('Plug it in.')")
    done = crosswind(tmp_path, "check", "--device", "unplugged", "--report", str(tmp_path / "report.json"))
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.endswith("cannot be used. Plug it in.\n")
    report = json.loads((tmp_path / "report.json").read_text())
    assert not report["finished"] and report["error"].endswith("Plug it in.") and report["machine"]["python"]
