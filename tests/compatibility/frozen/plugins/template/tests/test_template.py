import pytest

from crosswind import DeviceError
from crosswind.conformance import PARTS, check


@pytest.mark.parametrize("part", PARTS)
def test_conforms(part):
    report = check("template", parts=[part], models=["qwen3"], dtype="float32", block_size=16)
    assert {result.outcome for result in report.results} == {"passed"}, report


def test_a_device_that_torch_lacks_is_named():
    with pytest.raises(DeviceError, match="torch cannot use 'abacus'"):
        check("template", template_device="abacus")
