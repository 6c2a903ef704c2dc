"""Classifiers, rerankers and reward models on tiny checkpoints, against transformers and sentence-transformers."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from crosswind import InputError, PoolingParams
from crosswind.llm.offline import InternalLLM
from crosswind.models.encoder.families import ENCODERS
from crosswind.runtime import TorchExecutor, TorchModelRunner
from tests.support.embedding import unit_states, write_encoder
from tests.support.front_end import cpu_llm, small_tokenizer
from tests.support.reference import ReferenceBackend, decide, edit_config, random_prompts, write_config
from tests.support.scoring import (
    DOCUMENTS,
    QUERY,
    QWEN3_OVERRIDES,
    SCORE_TEMPLATE,
    logits_of,
    scores,
    write_decoder,
    yes_probabilities,
)

RAW = {"pooling_params": PoolingParams(use_activation=False), "use_tqdm": False}
CLASSIFIER = transformers.AutoModelForSequenceClassification
PROMPTS = random_prompts(1, 40, 7, 100)


def reference_llm(folder, *backends, **options):
    return InternalLLM(decide(folder, *backends, **{"dtype": "float32", "num_gpu_blocks_override": 32} | options))


def probs(outputs):
    return [output.outputs.probs for output in outputs]


def write_cross_encoder(folder, model_type="bert", **overrides):
    """Its tokenizer joins a pair as BERT's does, with token types, or else as RoBERTa's."""
    from tokenizers.processors import TemplateProcessing

    names = ["input_ids", "token_type_ids"] if model_type == "bert" else ["input_ids"]
    tokenizer = small_tokenizer("byte-level", model_input_names=names, chat_template=None)
    pair = "<s> $A </s> $B:1 </s>:1" if model_type == "bert" else "<s> $A </s> </s> $B </s>"
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<s> $A </s>", pair, [("<s>", 1), ("</s>", 2)])
    tokenizer.save_pretrained(folder)
    padding_id = 1 if model_type == "mpnet" else 0  # transformers' MPNet always takes 1, whatever its config says
    settings = {"num_labels": 1, "vocab_size": len(tokenizer), "pad_token_id": padding_id} | overrides
    return write_encoder(folder, model_type, CLASSIFIER, **settings), tokenizer


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ENCODERS)
def test_a_cross_encoder_matches_transformers(tmp_path, model_type):
    model, tokenizer = write_cross_encoder(tmp_path, model_type)
    query = f"{QUERY} </s> a"  # a separator within the query does not begin the second type
    expected = torch.cat(logits_of(model, [tokenizer(query, document) for document in DOCUMENTS]))
    with reference_llm(tmp_path) as llm:
        outputs = llm.score(query, DOCUMENTS, use_tqdm=False)
        np.testing.assert_allclose(scores(outputs), expected.sigmoid(), atol=1e-5)
        assert outputs[0].prompt_token_ids == tokenizer(query, DOCUMENTS[0]).input_ids
        np.testing.assert_allclose(scores(llm.score([query] * 4, DOCUMENTS, **RAW)), expected, atol=2e-5)
        np.testing.assert_allclose(probs(llm.classify(PROMPTS, **RAW)), logits_of(model, PROMPTS), atol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "options"), [("llama", {}), ("gpt2", {}), ("gemma2", {}), ("llama", {"model_impl": "transformers"})]
)
def test_a_decoder_classifies_at_its_last_token_that_is_not_padding(tmp_path, model_type, options):
    soft_caps = {"attn_logit_softcapping": None} if model_type == "gemma2" else {}
    model, _ = write_decoder(tmp_path, model_type, num_labels=3, pad_token_id=2, **soft_caps)
    prompts = [*PROMPTS, [5, 2, 7, 2, 2], [2, 2]]
    expected = torch.stack(logits_of(model, prompts))
    with reference_llm(tmp_path, max_num_batched_tokens=32, **options) as llm:
        np.testing.assert_allclose(probs(llm.classify(prompts, use_tqdm=False)), expected.softmax(1), atol=1e-5)
        rewards = llm.encode(prompts, pooling_task="classify", **RAW)
        np.testing.assert_allclose(torch.stack([each.outputs.data for each in rewards]), expected, atol=2e-5)
        assert rewards[3].num_cached_tokens > 0
        with pytest.raises(InputError, match="3 labels, and a score needs one"):
            llm.score("a", "b")
        with pytest.raises(InputError, match="start it with runner='pooling'"):
            llm.embed("a")
        with pytest.raises(InputError, match="is a classifier, and cannot generate"):
            llm.generate("a")


@pytest.mark.slow
@pytest.mark.parametrize("tied", [True, False])
def test_qwen3_reranker_as_its_model_card_serves_it_and_converted(tmp_path, tied):
    original, converted = tmp_path / "original", tmp_path / "converted"
    model, tokenizer = write_decoder(original, auto_class=transformers.AutoModelForCausalLM, tie_word_embeddings=tied)
    classifier = CLASSIFIER.from_pretrained(original, num_labels=1)
    classifier.config.use_sep_token = False  # as vLLM's script writes it
    no, yes = model.lm_head.weight[tokenizer.convert_tokens_to_ids(["n", "y"])]
    classifier.score.weight.data = (yes - no)[None].detach()
    classifier.save_pretrained(converted)
    tokenizer.save_pretrained(converted)

    joined = yes_probabilities(model, tokenizer, [QUERY + document for document in DOCUMENTS])
    texts = [f"Query: {QUERY}\nDocument: {document}</s>Answer:" for document in DOCUMENTS]
    for folder, options in ((original, {"runner": "pooling", "hf_overrides": QWEN3_OVERRIDES}), (converted, {})):
        with reference_llm(folder, **options) as llm:
            np.testing.assert_allclose(scores(llm.score(QUERY, DOCUMENTS, use_tqdm=False)), joined, atol=1e-5)
            outputs = llm.score(QUERY, DOCUMENTS, chat_template=SCORE_TEMPLATE, use_tqdm=False)
            np.testing.assert_allclose(scores(outputs), yes_probabilities(model, tokenizer, texts), atol=1e-5)


@pytest.mark.slow
def test_two_ranks_on_the_cpu_backend_give_the_same_rewards(tmp_path):
    model, _ = write_decoder(tmp_path, num_labels=1)
    with cpu_llm(str(tmp_path), tensor_parallel_size=2, skip_tokenizer_init=True, enforce_eager=True) as llm:
        np.testing.assert_allclose(probs(llm.classify(PROMPTS, **RAW)), logits_of(model, PROMPTS), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["encoder", "decoder", "language model"])
def test_what_a_cross_encoder_saved_scores_as_it_does_there_without_flags(tmp_path, kind):
    from sentence_transformers import CrossEncoder

    if kind == "encoder":
        _, tokenizer = write_cross_encoder(tmp_path)
        settings = {"activation_fn": torch.nn.Tanh(), "max_length": 24}
    elif kind == "decoder":
        (_, tokenizer), settings = write_decoder(tmp_path, "llama", num_labels=1, pad_token_id=0), {}
    else:
        causal, template = transformers.AutoModelForCausalLM, {"chat_template": SCORE_TEMPLATE}
        model, tokenizer = write_decoder(tmp_path, auto_class=causal, tokenizer=template)
        tokenizer.add_tokens(["yes", "no"])
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        model.save_pretrained(tmp_path)
        settings = {"prompts": {"query": "Find it."}, "default_prompt_name": "query"}
    tokenizer.pad_token = "<unk>"
    tokenizer.model_input_names.append("attention_mask")
    tokenizer.save_pretrained(tmp_path)
    theirs = CrossEncoder(str(tmp_path), device="cpu", **settings)
    theirs.save(str(tmp_path / "saved"), create_model_card=False)
    with reference_llm(tmp_path / "saved") as llm:
        ours = scores(llm.score(QUERY, DOCUMENTS, truncate_prompt_tokens=-1, use_tqdm=False))
    np.testing.assert_allclose(ours, theirs.predict([(QUERY, each) for each in DOCUMENTS], batch_size=1), atol=1e-5)


@pytest.mark.slow
def test_with_runner_pooling_a_classifier_also_embeds_even_if_its_head_is_missing(tmp_path):
    model, _ = write_cross_encoder(tmp_path)

    def assert_embeds(llm):
        vectors = [output.outputs.embedding for output in llm.embed(PROMPTS, use_tqdm=False)]
        np.testing.assert_allclose(vectors, unit_states(model, PROMPTS, 0), atol=1e-5)
        (short,) = llm.embed(PROMPTS[0], PoolingParams(dimensions=4), use_tqdm=False)
        assert np.linalg.norm(short.outputs.embedding) == pytest.approx(1)

    with reference_llm(tmp_path, runner="pooling") as llm:
        assert_embeds(llm)
        np.testing.assert_allclose(probs(llm.classify(PROMPTS, **RAW)), logits_of(model, PROMPTS), atol=2e-5)
    tensors = load_file(tmp_path / "model.safetensors")
    save_file({name: tensors[name] for name in tensors if "classifier" not in name}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"lacks the tensor classifier\.weight"):
        decide(tmp_path)
    with reference_llm(tmp_path, runner="pooling") as llm:
        assert_embeds(llm)
        with pytest.raises(InputError, match="has no classifier's head"):
            llm.classify("a")


@pytest.mark.slow
def test_a_released_backend_with_an_encoder_of_its_own_classifies_and_is_given_no_token_types(tmp_path):
    class OwnRunner(TorchModelRunner):
        def __init__(self, setup, device):
            self.inner = TorchModelRunner(setup, device)
            self.weight_bytes, self.forward_tensor = self.inner.weight_bytes, self.inner.forward_tensor

    backend = ReferenceBackend(contract_version=1)
    backend.executor = lambda setup: type("Own", (TorchExecutor,), {"runner_class": OwnRunner})(setup, "cpu")
    model, _ = write_cross_encoder(tmp_path)
    with reference_llm(tmp_path, backend) as llm:
        np.testing.assert_allclose(probs(llm.classify(PROMPTS, **RAW)), logits_of(model, PROMPTS), atol=2e-5)
        with pytest.raises(InputError, match="reference backend does not support token types"):
            llm.score("a", "b")


@pytest.mark.parametrize(
    ("settings", "activation"),
    [
        ({}, "softmax"),
        ({"num_labels": 1}, "sigmoid"),
        ({"num_labels": 1, "problem_type": "regression"}, "identity"),
        ({"num_labels": 1, "problem_type": "single_label_classification"}, "sigmoid"),
        ({"problem_type": "multi_label_classification"}, "sigmoid"),
        ({"sentence_transformers": {"activation_fn": "torch.nn.modules.linear.Identity"}}, "identity"),
        ({"sbert_ce_default_activation_function": "torch.nn.modules.activation.Sigmoid"}, "sigmoid"),
    ],
)
def test_the_activation_follows_the_config(tmp_path, settings, activation):
    write_config(tmp_path, architectures=["LlamaForSequenceClassification"], **settings)
    classifier, logits = decide(tmp_path, load_format="dummy").classifier, torch.tensor([-900.0, 0.5, 900.0, 899.0])
    expected = {"softmax": logits.softmax(0), "sigmoid": logits.sigmoid(), "identity": logits}[activation]
    np.testing.assert_allclose(classifier.activate(logits.double().numpy()), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("changed", "options", "error"),
    [
        ({"sbert_ce_default_activation_function": "my.Function"}, {}, "activation function must be one of"),
        ({"problem_type": "ranking"}, {}, "problem_type is 'ranking'"),
        ({"id2label": ["a"]}, {}, "id2label must be an object"),
        ({"auto_map": {"AutoModelForSequenceClassification": "own.Model"}}, {}, "classifies with code of its own"),
        (
            {"classifier_from_token": ["no", "y"]},
            {"runner": "pooling"},
            "one token, as tokenizer.json spells it, not 'no'",
        ),
        ({"classifier_from_token": "y"}, {}, "classifier_from_token must be a list"),
        ({"classifier_from_token": ["y"], "method": "from_2_way_softmax"}, {}, "method is 'from_2_way_softmax'"),
        ({}, {"task": "reward", "convert": "embed"}, "both to embed and to classify"),
    ],
)
def test_what_a_classifier_cannot_do_is_refused_by_name(tmp_path, changed, options, error):
    write_config(tmp_path, vocab_size=1000, architectures=["LlamaForSequenceClassification"])
    small_tokenizer("byte-level").save_pretrained(tmp_path)
    edit_config(tmp_path, **changed)
    with pytest.raises(ValueError, match=error):
        decide(tmp_path, load_format="dummy", **options)


def test_an_embedding_model_that_was_made_from_a_classifier_only_embeds(tmp_path):
    write_config(tmp_path, architectures=["LlamaForSequenceClassification"])
    modules = [("Transformer", ""), ("Pooling", "pool")]
    listed = [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in modules]
    (tmp_path / "modules.json").write_text(json.dumps(listed))
    (tmp_path / "pool").mkdir()
    (tmp_path / "pool" / "config.json").write_text('{"pooling_mode": "mean"}')
    launch = decide(tmp_path, load_format="dummy")
    assert (launch.classifier, launch.setup.pooling.modes) == (None, ("mean",))
