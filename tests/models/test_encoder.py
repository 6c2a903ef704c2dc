import numpy as np
import pytest
import transformers
from safetensors.torch import load_file, save_file

from crosswind.models.encoder.families import ENCODERS
from tests.support.embedding import embed, unit_states, write_encoder
from tests.support.reference import decide, edit_config, random_prompts, running

PROMPTS = [*random_prompts(1, 198, 7, 33, 32, 64, 150, 2), [0, 5, 1, 1, 9, 1, 2]]  # the last holds RoBERTa's padding


def edit_tensors(folder, edit):
    path = folder / "model.safetensors"
    save_file(edit(load_file(path)), path)


@pytest.mark.parametrize(
    "model_type", [pytest.param(kind, marks=[pytest.mark.slow] * (kind != "bert")) for kind in ENCODERS]
)
def test_an_encoder_matches_transformers_in_a_batch_of_mixed_lengths(tmp_path, model_type):
    model = write_encoder(tmp_path, model_type)
    with running(tmp_path, max_num_batched_tokens=400) as engine:
        np.testing.assert_allclose(embed(engine, PROMPTS), unit_states(model, PROMPTS, 0), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("activation", ["relu", "gelu_new"])
def test_a_checkpoint_may_have_a_head_old_names_and_another_activation(tmp_path, activation):
    model = write_encoder(tmp_path, auto_class=transformers.AutoModelForMaskedLM, hidden_act=activation)
    edit_tensors(tmp_path, lambda old: {name.replace("Norm.weight", "Norm.gamma"): old[name] for name in old})
    with running(tmp_path) as engine:
        np.testing.assert_allclose(embed(engine, PROMPTS), unit_states(model, PROMPTS, 0), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 0.005), ("bfloat16", 0.04)])
def test_16_bits_come_close(tmp_path, dtype, tolerance):
    model = write_encoder(tmp_path, "mpnet")
    with running(tmp_path, dtype=dtype) as engine:
        np.testing.assert_allclose(embed(engine, PROMPTS), unit_states(model, PROMPTS, 0), atol=tolerance)


@pytest.mark.slow
def test_a_prompt_that_overflows_spoils_no_other(tmp_path):
    model = write_encoder(tmp_path)

    def poison(tensors):
        tensors["embeddings.word_embeddings.weight"][99] = float("nan")
        return tensors

    edit_tensors(tmp_path, poison)
    with running(tmp_path) as engine:
        vectors = embed(engine, [[99] * 20, [3, 4], [99] * 5, [5]])
    assert vectors[0] is vectors[2] is None
    np.testing.assert_allclose([vectors[1], vectors[3]], unit_states(model, [[3, 4], [5]], 0), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changed", "error"),
    [
        ({"num_hidden_layers": 3}, r"lacks the tensor encoder\.layer\.2"),
        ({"num_hidden_layers": 1}, r"no place in the model for the tensor encoder\.layer\.1"),
        ({"intermediate_size": 40}, r"encoder\.layer\.0\.intermediate\.dense\.(weight|bias) .* shape \[48\b"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(tmp_path, changed, error):
    write_encoder(tmp_path)
    edit_config(tmp_path, **changed)
    with pytest.raises(ValueError, match=error):
        running(tmp_path)


@pytest.mark.parametrize(
    ("changed", "options", "error"),
    [
        ({"position_embedding_type": "relative_key"}, {}, "position_embedding_type is 'relative_key'"),
        ({"is_decoder": True}, {}, "is_decoder is True"),
        ({"hidden_act": "swish"}, {}, "hidden_act is 'swish'"),
        ({"architectures": ["BertForTokenClassification"]}, {}, "does not run that head"),
        ({}, {"runner": "generate"}, "cannot generate"),
        ({}, {"enable_lora": True}, "is an encoder, and so cannot have LoRA"),
        ({}, {"tensor_parallel_size": 2}, "is an encoder, and so cannot have tensor parallelism"),
        ({}, {"quantization": "fp8"}, "is an encoder, and so cannot have quantised"),
        ({}, {"speculative_model": "[ngram]"}, "nothing to draft"),
        ({}, {"enable_prefix_caching": True}, "embeds each prompt as a whole"),
        ({}, {"max_num_batched_tokens": 100}, "a whole prompt must fit in one step"),
    ],
)
def test_what_an_encoder_cannot_do_is_refused_by_name(tmp_path, changed, options, error):
    transformers.BertConfig().save_pretrained(tmp_path)
    edit_config(tmp_path, **changed)
    with pytest.raises(ValueError, match=error):
        decide(tmp_path, **options)


@pytest.mark.slow
def test_random_weights_need_only_a_config(tmp_path):
    write_encoder(tmp_path, "roberta")
    (tmp_path / "model.safetensors").unlink()
    with running(tmp_path, load_format="dummy") as engine:
        assert engine.info.max_model_len == 198  # two of its positions lie before the first token's
        np.testing.assert_allclose(np.linalg.norm(embed(engine, PROMPTS), axis=1), 1, atol=1e-5)
