import json

import numpy as np
import pytest
import torch

from crosswind import LLM
from tests.support.architectures import write_architecture
from tests.support.checkpoints import tiny_model
from tests.support.embedding import MINILM, embed, unit_states, write_encoder
from tests.support.front_end import small_tokenizer
from tests.support.reference import decide, random_prompts, running, write_config

TEXTS = ["the quick brown fox", "a", "Hi there, and The Dog sleeps. " * 4, "1 2 3", "the lazy dog " * 40]
PROMPTS = random_prompts(1, 50, 17, 64)


def write_modules(folder, *modules, **files):
    """`modules` are names of classes, and `files` gives what each folder's config.json holds."""
    listed = [
        {"type": name if "." in name else f"sentence_transformers.models.{name}", "path": name if index else ""}
        for index, name in enumerate(modules)
    ]
    (folder / "modules.json").write_text(json.dumps(listed))
    for name, settings in files.items():
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(settings))


def assert_matches(folder, theirs, texts=TEXTS, **options):
    with LLM(str(folder), dtype="float32", **options) as llm:
        outputs = llm.embed(texts, truncate_prompt_tokens=-1, use_tqdm=False)
    ours = [output.outputs.embedding for output in outputs]
    np.testing.assert_allclose(ours, theirs.encode(texts), atol=5e-5, rtol=1e-4)
    return outputs


@pytest.mark.slow
def test_minilm_matches_sentence_transformers():
    from sentence_transformers import SentenceTransformer

    texts = [*TEXTS, "", "  Ünïcode 你好 [SEP] 🌶 ", "word " * 900]
    outputs = assert_matches(MINILM, SentenceTransformer(MINILM, device="cpu"), texts)
    assert len(outputs[-1].prompt_token_ids) == 256  # its max_seq_length, of 512 positions


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "modes", "dense"),
    [
        ("bert", ("lasttoken", "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"), False),
        ("bert", "mean", True),
        ("qwen3", "lasttoken", True),
        ("gpt2", "weightedmean", False),
        ("gpt_neox", "mean", False),
    ],
)
def test_a_model_that_sentence_transformers_saved_embeds_as_it_does_there(tmp_path, model_type, modes, dense):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer

    write = write_encoder if model_type == "bert" else write_architecture
    hidden_size = write(tmp_path / "base", model_type, vocab_size=400).config.hidden_size
    small_tokenizer("byte-level", pad_token="<unk>", chat_template=None).save_pretrained(tmp_path / "base")
    modules = [Transformer(str(tmp_path / "base"), max_seq_length=70), Pooling(hidden_size, modes)]
    if dense:
        modules += [Dense(hidden_size, 24), Dense(24, 10, False, torch.nn.Identity()), Normalize()]
    theirs = SentenceTransformer(modules=modules, device="cpu")
    theirs.save(str(tmp_path / "saved"), create_model_card=False)
    assert_matches(tmp_path / "saved", theirs)


@pytest.mark.slow
@pytest.mark.parametrize("model_impl", ["native", "transformers"])
def test_any_decoder_embeds_by_its_last_token_in_chunks_and_from_the_prefix_cache(tmp_path, model_impl):
    model = tiny_model("llama").eval()
    model.save_pretrained(tmp_path)
    options = {"max_model_len": 64, "max_num_batched_tokens": 24, "model_impl": model_impl}
    with running(tmp_path, runner="pooling", **options) as engine:
        for _ in range(2):
            np.testing.assert_allclose(embed(engine, PROMPTS), unit_states(model, PROMPTS, -1), atol=1e-5)
        assert engine.stats().prefix_hits > 0


def test_the_older_spelling_of_the_files_is_read(tmp_path):
    modes = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True, "pooling_mode_max_tokens": False}
    write_modules(write_config(tmp_path), "Transformer", "Pooling", Pooling=modes)
    (tmp_path / "sentence_bert_config.json").write_text('{"max_seq_length": 40, "do_lower_case": true}')
    launch = decide(tmp_path, load_format="dummy")
    pooling = launch.setup.pooling
    assert (pooling.modes, pooling.width, pooling.normalise, pooling.lower_case) == (("cls", "mean"), 64, False, True)
    assert launch.setup.max_model_len == 40 and not launch.prefix_caching and not launch.chunked_prefill
    assert decide(tmp_path, load_format="dummy", max_model_len=200).setup.max_model_len == 200
    assert decide(tmp_path, load_format="dummy", runner="generate").setup.pooling is None


DENSE = {"in_features": 32, "out_features": 8}


@pytest.mark.parametrize(
    ("modules", "files", "error"),
    [
        (["Pooling", "LayerNorm"], {}, "lists Transformer, Pooling, LayerNorm"),
        (["Pooling", "Normalize", "Dense"], {}, "in this order"),
        (["own_code.Pooling"], {}, r"lists Transformer, own_code\.Pooling"),
        (["Pooling"], {"Pooling": {"pooling_mode": "median"}}, "pooling_mode is 'median'"),
        (["Pooling", "Dense"], {}, r"lacks Dense/config\.json"),
        (["Pooling", "Dense"], {"Dense": DENSE}, "lacks the weights of Dense"),
        (["Pooling", "Dense"], {"Dense": DENSE | {"use_residual": True}}, "use_residual=True"),
        (["Pooling", "Dense"], {"Dense": DENSE | {"in_features": 5}}, "in_features=5"),
        (["Pooling", "Dense"], {"Dense": DENSE | {"activation_function": "own.Tanh"}}, r"activation own\.Tanh"),
    ],
)
def test_a_module_that_would_not_be_reproduced_is_refused_by_name(tmp_path, modules, files, error):
    write_modules(write_config(tmp_path), "Transformer", *modules, **{"Pooling": {}} | files)
    with pytest.raises(ValueError, match=error):
        decide(tmp_path, load_format="dummy")


@pytest.mark.parametrize("content", ["{", "{}", "[1]", '[{"type": 1, "path": ""}]', '[{"type": "", "path": "../x"}]'])
def test_a_damaged_list_of_modules_is_named(tmp_path, content):
    (write_config(tmp_path) / "modules.json").write_text(content)
    with pytest.raises(ValueError, match=r"modules\.json"):
        decide(tmp_path, load_format="dummy")


def test_a_decoder_made_to_look_both_ways_is_refused(tmp_path):
    with pytest.raises(ValueError, match="not causal"):
        decide(write_config(tmp_path, is_causal=False), runner="pooling", load_format="dummy")


def test_a_model_that_embeds_with_code_of_its_own_is_not_taken_for_its_family(tmp_path):
    with pytest.raises(ValueError, match="code of its own"):
        decide(write_config(tmp_path, auto_map={"AutoModel": "own.Model"}), load_format="dummy", runner="pooling")
    write_modules(tmp_path, "Transformer", "Pooling", Pooling={})
    with pytest.raises(ValueError, match="code of its own"):
        decide(tmp_path, load_format="dummy")
    assert decide(tmp_path, load_format="dummy", hf_overrides={"auto_map": None}).setup.pooling
