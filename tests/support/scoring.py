"""Tiny random classifiers and rerankers, and what transformers makes of them."""

import torch
import transformers

from tests.support.architectures import randomise
from tests.support.front_end import small_tokenizer

MS_MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "Where does the dog sleep?"
DOCUMENTS = ["the quick brown fox", "The dog sleeps in the sun, 你好.", "a", "1 2 3 " * 12]
QWEN3_OVERRIDES = {
    "architectures": ["Qwen3ForSequenceClassification"],
    "classifier_from_token": ["n", "y"],  # a tiny vocabulary has no "no" and "yes"
    "is_original_qwen3_reranker": True,
}
SCORE_TEMPLATE = (
    "{% for m in messages if m.role == 'system' %}Task: {{ m.content }}\n{% endfor %}"
    "{% for m in messages if m.role == 'query' %}Query: {{ m.content }}\n{% endfor %}"
    "{% for m in messages if m.role == 'document' %}Document: {{ m.content }}</s>{% endfor %}Answer:"
)


def write_decoder(folder, model_type="qwen3", auto_class=transformers.AutoModelForSequenceClassification, **overrides):
    """Returns the model and its tokenizer."""
    tokenizer = small_tokenizer("byte-level", **overrides.pop("tokenizer", {}))
    sizes = {"vocab_size": len(tokenizer), "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"max_position_embeddings": 128, "initializer_range": 0.2, "bos_token_id": 1, "eos_token_id": 2}
    if model_type != "gpt2":
        sizes |= {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 32}
    torch.manual_seed(0)
    model = randomise(auto_class.from_config(transformers.AutoConfig.for_model(model_type, **sizes | overrides)))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


@torch.no_grad()
def logits_of(model, prompts):
    """One prompt at a time, as a tokenizer encoded it or as token ids."""
    inputs = [{"input_ids": each} if isinstance(each, list) else each for each in prompts]
    return [model(**{key: torch.tensor([value]) for key, value in each.items()}).logits[0] for each in inputs]


def yes_probabilities(model, tokenizer, texts):
    """As the model card of Qwen3-Reranker computes them."""
    tokens = tokenizer.convert_tokens_to_ids(QWEN3_OVERRIDES["classifier_from_token"])
    return [float(logits[-1, tokens].softmax(0)[1]) for logits in logits_of(model, tokenizer(texts).input_ids)]


def scores(outputs):
    return [output.outputs.score for output in outputs]
