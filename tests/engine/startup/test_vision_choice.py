"""Whatever keeps a model from seeing, it still serves text, and says why."""

import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from crosswind.errors import InputError
from crosswind.models.vision import towers
from crosswind.runtime import TorchExecutor
from tests.support.oracle import Oracle
from tests.support.reference import ReferenceBackend, assert_greedy, decide, edit_config, generate, running
from tests.support.seeing import WIDE, Seeing
from tests.support.vision import picture, write_vision

pytestmark = pytest.mark.slow
PROMPTS = [[50, 60, 70]]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_vision(tmp_path_factory.mktemp("vision"), "qwen3_vl")


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original.folder, tmp_path / "model")


@pytest.fixture
def warnings(monkeypatch):
    lines = []
    monkeypatch.setattr("crosswind.log.logger.warning", lambda message, *values: lines.append(message % values))
    return lines


@pytest.fixture
def assert_serves_text(original, folder, warnings):
    def check(reason, *backends, **options):
        with running(folder, *backends, **options) as engine:
            assert_greedy(Oracle(original.model), PROMPTS, generate(engine, PROMPTS, max_tokens=2))
            assert engine.info.vision is None and engine._executor.runner.media.tower is None
            assert reason in engine.info.why_no_images
        assert [reason in line for line in warnings] == [True]

    return check


def test_without_the_processors_file(folder, assert_serves_text):
    (folder / "preprocessor_config.json").unlink()
    assert_serves_text("no preprocessor_config.json")


def test_with_a_processor_that_does_not_load(folder, assert_serves_text, warnings):
    (folder / "preprocessor_config.json").write_text('{"image_processor_type": "NoSuchProcessor"}')
    assert_serves_text("image processor did not load")
    assert "pip install --upgrade" in warnings[0]


def test_with_a_transformers_that_is_too_old(assert_serves_text, monkeypatch):
    monkeypatch.setattr("crosswind.models.vision.loading.transformers.__version__", "4.56.0")
    assert_serves_text("4.56.0 is too old for it. Run `pip install --upgrade")


@pytest.mark.parametrize("fault", ["lacks", "has no place in the tower for"])
def test_with_wrong_tensors(folder, assert_serves_text, fault):
    tensors = load_file(folder / "model.safetensors")
    name = next(name for name in tensors if name.endswith("visual.merger.norm.bias"))
    tensors[name.replace("bias", "other")] = tensors.pop(name) if fault == "lacks" else torch.ones(1)
    save_file(tensors, folder / "model.safetensors")
    assert_serves_text(fault)


def test_with_a_wrong_config(folder, original, assert_serves_text):
    edit_config(folder, vision_config=original.model.config.vision_config.to_dict() | {"patch_size": "large"})
    assert_serves_text("patch_size")


def test_on_a_backend_that_was_written_before_images(assert_serves_text):
    assert_serves_text("This backend does not support images", ReferenceBackend(contract_version=3))


def test_if_the_tower_does_not_fit(assert_serves_text, monkeypatch):
    def load_tower(*arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(towers, "load_tower", load_tower)
    assert_serves_text("does not fit")


def test_if_the_tower_leaves_no_room_for_the_cache(assert_serves_text, monkeypatch):
    monkeypatch.setattr(TorchExecutor, "cache_budget", lambda self: 0 if self.runner.media.tower else 1 << 23)
    assert_serves_text("too little memory", num_gpu_blocks_override=None)


def test_if_an_image_that_cannot_be_cut_is_longer_than_a_step(tmp_path, warnings):
    write_vision(tmp_path, "gemma3")
    assert decide(tmp_path, max_num_batched_tokens=25).setup.vision
    assert decide(tmp_path, max_num_batched_tokens=24).setup.vision is None
    assert ["Raise max_num_batched_tokens to at least 25" in line for line in warnings] == [True]


def test_language_model_only_imports_nothing_of_the_tower_and_warns_of_nothing(original):
    script = (
        "import sys; from crosswind import LLM;"
        "LLM(sys.argv[1], device='cpu', skip_tokenizer_init=True, language_model_only=True).close();"
        "sys.exit('transformers' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script, original.folder], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "text only" not in done.stderr


def test_the_engines_processor_settings_bound_those_of_a_request(original):
    with running(original.folder, mm_processor_kwargs={"max_pixels": 16 * 16}) as engine:
        processor = Seeing(engine, original, "qwen3_vl").processor
    assert processor.process(picture(64, 64)).num_tokens == 4
    assert processor.process(picture(64, 64), {"max_pixels": 64}).num_tokens == 1
    assert processor.process(picture(8, 8), {"min_pixels": 1 << 27}).num_tokens == 4
    for options, message in [
        ({"max_pixels": 1024}, "reserved memory for 256"),
        ({"max_pixels": "many"}, "max_pixels"),
        ({"image_mean": [0, 0, 0]}, "takes min_pixels, max_pixels, size; not 'image_mean'"),
    ]:
        with pytest.raises(InputError, match=message):
            processor.process(WIDE, options)
    with pytest.raises(InputError, match=r"cannot take this 1000x2 image: .* aspect ratio"):
        processor.process(picture(1000, 2))
    with pytest.raises(InputError, match="2 image placeholders, but 1 image"):
        processor.expand([processor.placeholder_id] * 2, [processor.process(WIDE)])
    with pytest.raises(ValueError, match="mm_processor_kwargs takes"):
        decide(original.folder, mm_processor_kwargs={"fps": 2})
