"""The engine on the contract's PyTorch defaults, whichever backends are installed."""

import contextlib
import json
import random
from pathlib import Path

from crosswind.backend import Backend, Capabilities
from crosswind.backend.features import CONTRACT_VERSION
from crosswind.backend.registry import Registry, installed
from crosswind.config import EngineConfig
from crosswind.engine.messages import NewRequest
from crosswind.engine.startup import prepare, start
from crosswind.models.families import crosswind_families
from crosswind.runtime import FEATURES, TorchExecutor
from crosswind.sampling_params import SamplingParams

GREEDY = SamplingParams(temperature=0)
SMALL_CONFIG = {
    "model_type": "llama",
    "vocab_size": 100,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}


class ReferenceBackend(Backend):
    def __init__(self, name="reference", accelerator=False, contract_version=CONTRACT_VERSION, **capabilities):
        self.name, self.accelerator, self.contract_version = name, accelerator, contract_version
        self._capabilities = Capabilities(**{"features": FEATURES} | capabilities)

    def probe(self):
        return None

    def capabilities(self, options):
        return self._capabilities

    def executor(self, setup):
        return TorchExecutor(setup, "cpu")


def decide(model, *backends, allow_fallback=True, **options):
    registry = Registry(
        backends={backend.name: backend for backend in backends or [ReferenceBackend()]},
        families={family.model_type: family for family in crosswind_families()},
        weight_formats=installed().weight_formats,
    )
    return prepare(EngineConfig.from_options(model=model, **options), registry, allow_fallback)


def running(model, *backends, **options):
    options = {"dtype": "float32", "num_gpu_blocks_override": 64} | options
    return contextlib.closing(start(decide(model, *backends, **options)))


def generate(engine, prompts, params=GREEDY, max_tokens=6, seeds=None, **fields):
    """Each prompt's list of `Token`s. `params` is one for all, or one for each."""
    for index, prompt in enumerate(prompts):
        own = params[index] if isinstance(params, list) else params
        engine.add(NewRequest(index, prompt, own, seeds[index] if seeds else index, max_tokens, **fields))
    outputs = [[] for _ in prompts]
    while engine.busy:
        progress = engine.step()
        assert not progress.failed
        for token in progress.tokens:
            outputs[token.request_id].append(token)
    return outputs


def ids(tokens):
    return [token.token_id for token in tokens]


def random_prompts(*lengths, vocab_size=100):
    rng = random.Random(0)
    return [[rng.randrange(vocab_size) for _ in range(length)] for length in lengths]


def assert_greedy(oracle, prompts, outputs):
    for prompt, tokens in zip(prompts, outputs, strict=True):
        oracle.assert_greedy(prompt, ids(tokens), [token.logprob for token in tokens])


def write_config(folder, **overrides):
    """A model with no weights, for `load_format="dummy"`."""
    (folder / "config.json").write_text(json.dumps(SMALL_CONFIG | overrides))
    return folder


def edit_config(folder, *removed, **changed):
    path = Path(folder) / "config.json"
    config = {key: value for key, value in json.loads(path.read_text()).items() if key not in removed}
    path.write_text(json.dumps(config | changed))
