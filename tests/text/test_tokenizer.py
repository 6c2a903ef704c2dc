import base64
import json
import subprocess
import sys

import pytest
import transformers

from crosswind.config import EngineConfig
from crosswind.text.tokenizer import Tokenizer
from tests.support.checkpoints import SMOLLM2
from tests.support.front_end import KINDS, small_tokenizer

TEXTS = ["the quick brown fox", " 123 dogs\n\nHi", "<s>你好 🌶</s>"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("model_type", ["llama", "qwen2", "qwen3", None])
@pytest.mark.parametrize("named", ["PreTrainedTokenizerFast", "LlamaTokenizerFast", "Qwen2Tokenizer", None])
def test_the_class_and_the_ids_are_those_of_transformers_even_if_the_files_name_the_wrong_class(
    tmp_path, kind, model_type, named
):
    small_tokenizer(kind).save_pretrained(tmp_path)
    settings = tmp_path / "tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"tokenizer_class": named}))
    if model_type or not named:
        (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type or "llama"}))
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path)
    loaded = Tokenizer.load(EngineConfig(str(tmp_path))).hf
    assert type(loaded) is type(expected)
    assert loaded(TEXTS)["input_ids"] == expected(TEXTS)["input_ids"]


@pytest.mark.parametrize(("own", "expected"), [(None, "{{ 'processor' }}"), ("{{ 'own' }}", "{{ 'own' }}")])
def test_a_tokenizer_without_a_template_takes_that_of_the_models_processor(tmp_path, own, expected):
    small_tokenizer("byte-level", chat_template=own).save_pretrained(tmp_path)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "{{ 'processor' }}"}))
    assert Tokenizer.load(EngineConfig(str(tmp_path))).hf.chat_template == expected


def test_kimis_tokenizer_is_not_replaced_by_a_generic_one(tmp_path):
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "TikTokenTokenizer"}))
    with pytest.raises(ValueError, match=r"only as its authors' code.* trust_remote_code=True"):
        Tokenizer.load(EngineConfig(str(tmp_path)))


@pytest.mark.slow
def test_loading_imports_no_model_of_transformers():
    script = f"""
import sys
from crosswind.config import EngineConfig
from crosswind.text.tokenizer import Tokenizer
Tokenizer.load(EngineConfig({SMOLLM2!r}))
assert "transformers.models.llama.configuration_llama" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    "meddling", [{}, {"truncation": True, "max_length": 2}, {"padding": True}, {"split_special_tokens": True}]
)
def test_a_users_own_call_of_the_tokenizer_changes_no_prompt(meddling):
    hf = small_tokenizer("byte-level", pad_token="<unk>")
    tokenizer, expected = Tokenizer(hf), hf(TEXTS, add_special_tokens=False)["input_ids"]
    hf(TEXTS, **meddling)
    assert tokenizer.encode(TEXTS, add_special_tokens=False) == expected


def test_a_tokenizer_class_with_steps_of_its_own_keeps_them():
    class Lowering(transformers.PreTrainedTokenizerFast):
        def __call__(self, text, **options):
            return super().__call__([each.lower() for each in text], **options)

    hf = Lowering(tokenizer_object=small_tokenizer("byte-level").backend_tokenizer)
    assert Tokenizer(hf).encode(["THE DOG"]) == [hf.encode("the dog")]


def test_a_mistral_folder_loads_although_mistral_common_is_installed(tmp_path, monkeypatch):
    """With that package and a tekken.json, transformers would return a tokenizer of another kind."""
    mistral = pytest.importorskip("transformers.integrations.mistral.tokenizer")
    monkeypatch.setattr(mistral, "is_mistral_common_available", lambda: True)
    hf = small_tokenizer("byte-level")
    hf.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "mistral"}')
    (tmp_path / "tekken.json").write_text("{}")
    assert Tokenizer.load(EngineConfig(str(tmp_path))).encode(TEXTS[:1]) == [hf.encode(TEXTS[0])]


def test_a_folder_with_only_tekken_json_gets_its_bos_and_eos(tmp_path):
    pytest.importorskip("transformers.integrations.mistral.tokenizer")
    vocab = [{"rank": byte, "token_bytes": base64.b64encode(bytes([byte])).decode()} for byte in range(256)]
    special = [{"rank": i, "token_str": name, "is_control": True} for i, name in enumerate(["<unk>", "<s>", "</s>"])]
    config = {"pattern": r"\S+|\s+", "default_vocab_size": 259, "default_num_special_tokens": 3, "version": "v7"}
    (tmp_path / "tekken.json").write_text(json.dumps({"config": config, "vocab": vocab, "special_tokens": special}))
    (tmp_path / "config.json").write_text('{"model_type": "mistral"}')
    loaded = Tokenizer.load(EngineConfig(str(tmp_path)))
    assert (loaded.encode(["Hi"]), loaded.eos_token_ids) == ([[1, 3 + ord("H"), 3 + ord("i")]], [2])
