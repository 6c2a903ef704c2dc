"""Adapters that change the embedding or the head. The judge is PEFT, on the files that it wrote and read back."""

import contextlib
import copy

import peft
import pytest
import torch

from crosswind.config import EngineConfig
from crosswind.engine.startup import start
from crosswind.weights.adapters.catalogue import AdapterCatalogue
from tests.support.adapters import PROMPT, check, lora_llm, save, with_adapter
from tests.support.checkpoints import write_tiny
from tests.support.front_end import greedy
from tests.support.oracle import Oracle
from tests.support.reference import ReferenceBackend, decide, running

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning:peft")]

BOTH = ["embed_tokens", "lm_head"]
STYLES = {
    "embedding": {"target_modules": ["q_proj", "embed_tokens"], "alpha_pattern": {"embed_tokens": 20}},
    "head": {"target_modules": ["lm_head"], "use_rslora": True},
    "both": {"target_modules": ["up_proj", *BOTH], "rank_pattern": {"lm_head": 2}},
    "saved embedding": {"modules_to_save": ["embed_tokens"]},
    "saved head": {"target_modules": ["embed_tokens"], "modules_to_save": ["lm_head"]},
    "saved both": {"modules_to_save": BOTH},
    "kept tied": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "saved and kept tied": {"modules_to_save": ["lm_head"], "ensure_weight_tying": True},
}


def saved(base, folder, trained_on=None, embedding_layers="auto", **options):
    """An oracle and its request."""
    request = save(
        with_adapter(trained_on or base, **copy.deepcopy(options)), folder, save_embedding_layers=embedding_layers
    )
    oracle = copy.copy(base)
    oracle.model = peft.PeftModel.from_pretrained(copy.deepcopy(base.model), folder).eval()
    return oracle, request


@pytest.fixture(scope="module", params=[False, True], ids=["untied", "tied"])
def model(request, tmp_path_factory):
    folder = write_tiny(tmp_path_factory.mktemp("model"), "llama", tie_word_embeddings=request.param, vocab_size=301)
    with lora_llm(folder, max_loras=3, max_num_batched_tokens=100) as llm:
        yield llm, Oracle(folder)


def test_each_kind_shares_batches_and_slots_with_the_base_model_and_a_plain_adapter(model, tmp_path):
    llm, base = model
    cases = [saved(base, tmp_path / name, seed=seed, **style) for seed, (name, style) in enumerate(STYLES.items())]
    check(llm, [(base, None), *cases, saved(base, tmp_path / "plain", seed=20), (base, None)])


def test_a_prompt_is_scored_through_the_adapted_head(model, tmp_path):
    llm, base = model
    (oracle, request), prompt = saved(base, tmp_path, seed=30, **STYLES["both"]), PROMPT["prompt_token_ids"] * 3
    (output,) = llm.generate([prompt], greedy(max_tokens=1, prompt_logprobs=0), lora_request=request, use_tqdm=False)
    found = [row[token].logprob for token, row in zip(prompt[1:], output.prompt_logprobs[1:], strict=True)]
    expected = oracle.logprobs(prompt)[range(len(prompt) - 1), prompt[1:]]
    torch.testing.assert_close(torch.tensor(found), expected, atol=2e-3, rtol=0)


def test_base_tables_that_were_changed_before_training_come_with_the_adapter(model, tmp_path):
    llm, base = model
    edited = copy.deepcopy(base)
    with torch.no_grad():
        edited.model.get_input_embeddings().weight[10:] *= 1.5
    cases = [
        saved(base, tmp_path / "targeted", edited, seed=40, **STYLES["embedding"]),
        saved(base, tmp_path / "asked for", edited, embedding_layers=True, seed=41),
    ]
    check(llm, cases)


def test_an_unchanged_copy_of_a_base_table_takes_no_memory_and_leaves_steps_replayable(tiny, tmp_path):
    base = Oracle(tiny())
    requests = [
        saved(base, tmp_path / "copies", embedding_layers=True)[1],
        saved(base, tmp_path / "lora", **STYLES["both"])[1],
    ]
    launch = decide(tiny(), enable_lora=True, dtype="float32", num_gpu_blocks_override=64)
    with contextlib.closing(start(launch)) as engine:
        catalogue, store = (
            AdapterCatalogue(engine.info.adapter_targets, launch.setup.config),
            launch.executor.runner.adapters,
        )
        for slot, request in enumerate(requests):
            store.load(slot, catalogue.find(request))
        assert {slot: [table.weight for table in tables.values()] for slot, tables in store._tables.items()} == {
            1: [None, None]
        }


def test_two_ranks_hold_unequal_shares_of_a_scaled_and_soft_capped_vocabulary_from_bfloat16(tmp_path):
    folder = write_tiny(tmp_path / "model", "gemma2", vocab_size=301)
    base = Oracle(folder)
    cases = [saved(base, tmp_path / name, **STYLES[name]) for name in ("both", "saved both")]
    oracle = cases[1][0]
    oracle.model.bfloat16()
    cases[1] = oracle, save(oracle, tmp_path / "bfloat16")
    oracle.model = peft.PeftModel.from_pretrained(copy.deepcopy(base.model), tmp_path / "bfloat16").eval()
    with lora_llm(folder, tensor_parallel_size=2) as llm:
        check(llm, [*cases, (base, None)])


def test_an_embedding_model_applies_the_embeddings_lora_and_has_no_use_for_the_heads(tiny, tmp_path):
    oracle, request = saved(Oracle(tiny()), tmp_path, **STYLES["both"])
    with torch.no_grad():
        states = oracle.model(torch.tensor([PROMPT["prompt_token_ids"]]), output_hidden_states=True).hidden_states[-1]
    with lora_llm(tiny(), runner="pooling") as llm:
        (output,) = llm.embed([PROMPT], lora_request=request, use_tqdm=False)
    expected = torch.nn.functional.normalize(states[0, -1], dim=0)
    torch.testing.assert_close(torch.tensor(output.outputs.embedding), expected, atol=1e-4, rtol=0)


def test_a_backend_of_the_first_release_still_refuses_them(tiny, tmp_path):
    _, request = saved(Oracle(tiny()), tmp_path, **STYLES["head"])
    with running(tiny(), ReferenceBackend(contract_version=1), enable_lora=True) as engine:
        catalogue = AdapterCatalogue(engine.info.adapter_targets, EngineConfig(tiny()))
    with pytest.raises(ValueError, match=r"lm_head.*no place"):
        catalogue.find(request)
