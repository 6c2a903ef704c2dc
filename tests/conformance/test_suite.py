import numpy as np
import pytest
import torch

from crosswind.backend.registry import installed
from crosswind.config import EngineConfig
from crosswind.conformance import check
from crosswind.conformance.checkpoints import write_checkpoint
from crosswind.conformance.models import MODELS
from crosswind.conformance.reference import Context, Reference
from crosswind.conformance.suite import MODEL_PARTS
from crosswind.engine.startup import prepare
from crosswind.runtime import TorchExecutor
from tests.support import planted
from tests.support.oracle import Oracle
from tests.support.planted import Planted
from tests.support.reference import ReferenceBackend


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("bug", "part", "words"),
    [
        (planted.SlotOffByOne, "forward_tensor", "with [0] tokens cached and [1] new"),
        (planted.SwapDropsValues, "cache", "swap out, then in"),
        (planted.IgnoresTopP, "sample", "{'top_p': 0.5}"),
        slow(planted.SlotOffByOne, "ops", "attend, one sequence"),
        slow(planted.SwapDropsValues, "generation", "preemption by swap"),
        slow(planted.IgnoresTopP, "generation", "should have been filtered out"),
        slow(planted.WritesTheNextSlotToo, "ops", "numbers in the cache"),
        slow(planted.ReadsPastTheEnd, "forward_tensor", "has nan"),
        slow(planted.ForgetsBeyond2048, "forward_tensor", "a long context"),
        slow(planted.DropsATileTail, "ops", "tokens has 0 at ["),
        slow(planted.WritesPastItsBuffer, "ops", "writes outside argument 0"),
        slow(planted.SquaresInFloat16, "ops", "mlp_input: the output for 2 tokens"),
        slow(planted.CopiesOneLayer, "cache", "copy: forward_tensor"),
        slow(planted.SwapsInFirst, "cache", "reuse each other's blocks"),
        slow(planted.UnderstatesItsBlocks, "cache", "bytes_per_block"),
        slow(planted.TopKOffByOne, "sample", "'top_k': 2"),
        slow(planted.PenalisesThePrompt, "sample", "frequency_penalty"),
        slow(planted.PenalisesTheFirst2048, "sample", "penalties: at position 21"),
        slow(planted.OwnNoise, "sample", "the noise picks"),
        slow(planted.LosesSampledTokens, "generation", "one request at a time"),
        slow(planted.BindsItsProfilingCache, "memory", "steps after it: at position 4"),
        slow(planted.KeepsItsCache, "memory", "still holds the KV cache"),
    ],
)
def test_a_planted_bug_is_caught_and_named_even_within_the_loosest_bound(bug, part, words):
    report = check(Planted(bug, dtypes=("bfloat16",)), parts=[part], models=["llama"])
    with pytest.raises(AssertionError) as caught:
        report.assert_passed()
    assert f"FAILED {part} [llama, bfloat16, blocks of 16]" in str(caught.value)
    assert words in str(caught.value)
    assert not any("Error at" in failure.detail for failure in report.failures), "a wrong answer, and no crash"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bug", "model", "part", "case"),
    [
        (planted.AssumesAnEpsilon, "awkward", "ops", "mlp_input"),
        (planted.CapsTopK, "qwen2", "sample", "a top_k of thousands"),
    ],
)
def test_a_bug_that_takes_an_unusual_model_is_caught_by_that_one(bug, model, part, case):
    report = check(Planted(bug, dtypes=("bfloat16",)), parts=[part], models=[model])
    assert case in {failure.case for failure in report.failures}


@pytest.mark.slow
def test_the_defaults_pass_with_every_model_dtype_and_block_size_that_they_claim():
    report = check(Planted(dtypes=("float32", "bfloat16", "float16"), block_sizes=(16, 8, 256)), parts=MODEL_PARTS)
    report.assert_passed()
    assert {result.outcome for result in report.results} == {"passed"}
    assert {result.part for result in report.results} == set(MODEL_PARTS)
    tried = {word for result in report.results for word in result.trial.split(", ")}
    assert tried == {*MODELS, "float32", "bfloat16", "float16", "blocks of 16", "blocks of 8", "blocks of 256"}


@pytest.mark.slow
def test_a_delta_nets_row_that_nearly_cancels_does_not_fail_a_right_backend():
    backend = ReferenceBackend(dtypes=("float16",), block_sizes=(128,))
    check(backend, parts=["features"], features=["qwen3.5"]).assert_passed()


@pytest.mark.slow
def test_a_backend_is_held_to_what_it_claims_and_no_more():
    modest = Planted(planted.NeitherMixesNorPages, mixed_batches=False, paged_prefill=False, swap=False)
    report = check(modest, models=["llama"])
    report.assert_passed()
    assert all(f"does not claim {name}" in str(report) for name in ("mixed_batches", "paged_prefill", "swap"))

    boastful = check(Planted(planted.NeitherMixesNorPages), parts=["forward_tensor"], models=["llama"])
    assert {"chunks", "a mixed batch"} <= {failure.case for failure in boastful.failures}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sampler", "case"),
    [
        (planted.OwnNoise, None),
        (planted.IgnoresTopP, "top_p"),
        (planted.TooHot, "the distribution under {'temperature': 0.8}"),
        (planted.SeedsByBatchIndex, "a seed holds in any batch"),
    ],
)
def test_a_sampler_with_its_own_noise_is_exempt_from_nothing_else(sampler, case):
    report = check(Planted(sampler, shared_noise=False), parts=["sample"], models=["llama"])
    failed = [failure.case for failure in report.failures]
    assert case in failed if case else not failed


def test_a_backend_that_cannot_start_fails_each_part_with_the_place():
    class Broken(TorchExecutor):
        def load(self):
            raise OSError("no firmware")

    report = check(Planted(Broken), parts=["cache", "sample"], models=["llama"])
    assert [failure.part for failure in report.failures] == ["cache", "sample"]
    assert all("OSError at test_suite.py" in failure.detail for failure in report.failures)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"parts": ["smaple"]}, "no part 'smaple'"),
        ({"models": ["gpt2"]}, "no model 'gpt2'"),
        ({"features": ["awq"]}, "no feature 'awq'"),
        ({"parts": ["features"], "block_size": 32}, "block_size on planted"),
        ({"dtype": "float16"}, "has no float16"),
        ({"block_size": 32}, "block_size on planted"),
        ({"max_num_seqs": 4}, "sets max_num_seqs itself"),
        ({"planted_speed": 1}, "planted_speed"),
    ],
)
def test_a_mistaken_argument_raises_rather_than_fail_the_backend(arguments, words):
    with pytest.raises(ValueError, match=words):
        check(Planted(), **arguments)


@pytest.mark.slow
@pytest.mark.parametrize("model", [*MODELS, "mistral", "mixtral", "qwen3_moe", "gpt2"])
def test_the_reference_agrees_with_transformers_on_the_suites_own_checkpoints(model, tmp_path):
    folder = tmp_path / model
    write_checkpoint(folder, model, installed().families, "float32")
    reference = Reference(prepare(EngineConfig(str(folder), device="cpu")).setup)
    token_ids, context = np.random.default_rng(0).integers(1, 1000, 50), Context()
    logits = np.concatenate([reference.forward(context, part, len(part)) for part in np.split(token_ids, [30, 31])])
    expected = Oracle(str(folder)).logprobs(token_ids.tolist())
    torch.testing.assert_close(torch.from_numpy(logits).log_softmax(-1), expected, atol=1e-3, rtol=0)
