import re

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
    done = crosswind(tmp_path, "check", *flags, *["--odd-bug"] * bug, then="assert 'transformers' not in sys.modules")
    assert done.returncode == bug and "Traceback" not in done.stderr, done.stderr
    (row,) = re.findall(r"^llama, float16, blocks of 32 +4/4 +(.*)", done.stdout, re.MULTILINE)
    assert ("FAIL" in row) == bug
    assert ("FAILED sample [llama, float16, blocks of 32] top_p" in done.stdout) == bug
    assert done.stderr.count("a_missing_driver") == 1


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
    done = crosswind(tmp_path, "check", "--device", "unplugged")
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.endswith("cannot be used. Plug it in.\n")
