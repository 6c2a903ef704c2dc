"""Tiny random encoders, and embeddings straight from an engine."""

import numpy as np
import torch
import transformers

from crosswind.engine.messages import NewRequest
from tests.support.architectures import randomise
from tests.support.reference import GREEDY

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def write_encoder(folder, model_type="bert", auto_class=transformers.AutoModel, **overrides):
    """Returns the model."""
    inner = {"hidden_dim" if model_type == "distilbert" else "intermediate_size": 48}
    sizes = {"vocab_size": 100, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4} | inner
    config = transformers.AutoConfig.for_model(
        model_type, **sizes | {"max_position_embeddings": 200, "initializer_range": 0.2} | overrides
    )
    torch.manual_seed(0)
    model = randomise(auto_class.from_config(config))
    model.save_pretrained(folder)
    return model


def embed(engine, prompts):
    """Each prompt's vector, or None if its request failed."""
    for index, prompt in enumerate(prompts):
        engine.add(NewRequest(index, prompt, GREEDY, seed=0, max_tokens=1))
    vectors = {}
    while engine.busy:
        progress = engine.step()
        vectors |= {embedded.request_id: np.frombuffer(embedded.vector, np.float32) for embedded in progress.embeddings}
    return [vectors.get(index) for index in range(len(prompts))]


@torch.no_grad()
def unit_states(model, prompts, index):
    """transformers' last hidden state at one token of each prompt, scaled to length 1."""
    states = [model.base_model(torch.tensor([prompt])).last_hidden_state[0, index] for prompt in prompts]
    return torch.nn.functional.normalize(torch.stack(states)).numpy()
