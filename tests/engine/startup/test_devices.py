import dataclasses

import pytest
import torch

from crosswind.backend import DeviceError, Unusable, option
from tests.support.reference import ReferenceBackend, decide, write_config

CPU, CARD = ReferenceBackend("cpu"), ReferenceBackend("cuda", accelerator=True)


class Absent(ReferenceBackend):
    def probe(self):
        return Unusable("There is no card.")


class Driverless(ReferenceBackend):
    def probe(self):
        return Unusable("Install the driver.", hardware_present=True)


class FailsWhenAsked(ReferenceBackend):
    def capabilities(self, options):
        raise DeviceError("Install the driver.")


class Manual(ReferenceBackend):
    automatic = False


class Tunable(ReferenceBackend):
    @dataclasses.dataclass(frozen=True)
    class options:
        npu_lanes: int = option(2, "How many lanes.", at_least=1)


@pytest.fixture
def model(tmp_path):
    return write_config(tmp_path)


@pytest.fixture
def choose(model):
    return lambda *backends, **options: decide(model, *backends, load_format="dummy", **options)


def test_auto_prefers_an_accelerator(choose):
    assert choose(CPU, CARD).device == "cuda"
    assert choose(CPU, CARD, device="cpu").device == "cpu"


def test_auto_passes_over_an_absent_device_in_silence(choose, caplog):
    assert choose(Absent("npu", True), Manual("toy", True), CPU, allow_fallback=False).device == "cpu"
    assert not caplog.text


@pytest.mark.parametrize("kind", [Driverless, FailsWhenAsked])
def test_hardware_that_is_present_but_unusable_gets_a_warning_or_an_error(choose, caplog, kind):
    backends = CPU, kind("npu", True)
    assert choose(*backends).device == "cpu"
    assert "'npu' is present but cannot be used. Install the driver." in caplog.text
    with pytest.raises(DeviceError, match=r"Install the driver\. .* --device cpu"):
        choose(*backends, allow_fallback=False)
    with pytest.raises(DeviceError, match=r"'npu' cannot be used\. Install the driver"):
        choose(*backends, device="npu")


def test_with_no_usable_backend_the_installation_is_blamed(choose):
    with pytest.raises(DeviceError, match="No backend"):
        choose(Absent())


@pytest.mark.parametrize("device", ["gpu", "cuda:", "cuda:x", "cuda:-1", "auto:0", ""])
def test_an_unknown_device_is_told_the_choices(choose, device):
    with pytest.raises(ValueError, match="offer: auto, cpu, cuda"):
        choose(CPU, CARD, device=device)


@pytest.mark.parametrize("device", ["cuda:0", torch.device("cuda"), torch.device("cuda", 0)], ids=repr)
def test_the_first_card_may_be_named_by_its_index(choose, device):
    assert choose(CPU, CARD, device=device).device == "cuda"


@pytest.mark.parametrize(("device", "index"), [("cuda:1", 1), ("cuda:10", 10), (torch.device("cuda", 3), 3)], ids=repr)
def test_another_card_is_chosen_in_the_environment(choose, device, index):
    with pytest.raises(ValueError, match=f"CUDA_VISIBLE_DEVICES={index} "):
        choose(CPU, CARD, device=device)


def test_a_backend_gets_its_own_options_checked_and_the_others_ignore_them(choose):
    backends = CPU, Tunable("npu", True)
    assert choose(*backends).setup.options.npu_lanes == 2
    assert choose(*backends, npu_lanes=4).setup.options.npu_lanes == 4
    assert choose(*backends, npu_lanes=4, device="cpu").device == "cpu"
    with pytest.raises(ValueError, match="npu_lanes must be at least 1"):
        choose(*backends, npu_lanes=0)


@pytest.mark.parametrize(
    ("misspelt", "meant"),
    [("max_model_length", "max_model_len"), ("npu_lane", "npu_lanes"), ("tensor_paralel_size", "tensor_parallel_size")],
)
def test_a_misspelt_option_is_refused_with_a_guess(choose, misspelt, meant):
    with pytest.raises(ValueError, match=f"no option '{misspelt}'. Did you mean '{meant}'"):
        choose(Tunable(), **{misspelt: 8})
