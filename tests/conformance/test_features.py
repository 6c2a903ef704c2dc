import pytest

from crosswind.backend import Feature
from crosswind.conformance import check
from crosswind.conformance.features import FEATURE_CHECKS
from crosswind.runtime import FEATURES
from tests.support import planted
from tests.support.planted import Planted

RANKS = {"ranks", "ranks-gemma2", "ranks-minimax", "ranks-experts", "stages"}
BUGS = [
    (planted.AssumesSymmetricCodes, "int4", "add_linear (down)"),
    (planted.AssumesSymmetricCodes, "int8", "generation"),
    (planted.SharesAnIntegerScale, "int8-inputs", "add_linear (down)"),
    (planted.SharesAnIntegerScale, "experts-int8-inputs", "add_experts"),
    (planted.IgnoresActOrder, "act-order", "mlp_input"),
    (planted.SharesATable, "tables", "add_linear (attention_out)"),
    (planted.SharesAScale, "fp8-rows", "add_linear (down)"),
    (planted.UsesTheFirstGroupsScale, "fp8-groups", "add_linear (down)"),
    (planted.PartsShareAnOrder, "stacked", "attend, prompts, then decoding"),
    (planted.SharesAnFp4Scale, "nvfp4", "add_linear (down)"),
    (planted.SharesAnFp4Scale, "mxfp4", "mlp_input"),
    (planted.AdaptsOnlyTheLayers, "adapters-vocabulary", "one adapter"),
    (planted.MistakesNormalise, "experts", "add_experts"),
    (planted.MistakesNormalise, "experts-normalised", "generation"),
    (planted.AssumesSymmetricCodes, "experts-int4", "add_experts"),
    (planted.UsesTheFirstGroupsScale, "experts-fp8", "add_experts"),
    (planted.KeepsTheMean, "gpt2", "head"),
    (planted.CountsPositionsAfresh, "gpt2", "add_positions"),
    (planted.WindowOneTooWide, "window", "attend, chunks"),
    (planted.HasOneAttention, "mixed-windows", "attend, chunks, layer 1"),
    (planted.IgnoresTheSoftCap, "gemma2", "attend, chunks"),
    (planted.ScalesByHeadSize, "gemma3", "attend, chunks"),
    (planted.NormsAfterAdding, "gemma3-int4", "add_norm"),
    (planted.ProjectsWithoutAdapters, "adapters-gemma2", "two adapters and the base model in one batch"),
    (planted.CommitsDrafts, "qwen3.5", "drafts that leave the state unchanged"),
    (planted.ForgetsTheConvolution, "qwen3-next", "attend, chunks"),
    (planted.IgnoresGroups, "deepseek-v3", "add_experts, layer 1"),
    (planted.IgnoresGroups, "deepseek-v2", "add_all_experts, layer 1"),
    (planted.IgnoresSinks, "gpt-oss", "attend, chunks"),
    (planted.DropsExpertBiases, "gpt-oss-mxfp4", "add_experts"),
    (planted.ReadsFreedBlocks, "gemma4", "attend, chunks"),
    (planted.SkipsLayerInputs, "gemma4-small", "generation"),
    (planted.HasOneEpsilon, "muse-glimmer", "add_norm"),
    (planted.HalvesTheMeanSquare, "minimax", "attend, prompts, then decoding"),
    (planted.IgnoresThePositionScale, "ministral", "attend, prompts, then decoding"),
    (planted.IgnoresTheIndexer, "glm5", "attend, chunks, layer 1"),
    (planted.ForgetsEarlierTokens, "qwen4", "generation"),
    (planted.AdaptsNoSharedExpert, "adapters-qwen3-next", "one adapter"),
    (planted.WritesTheOtherFp8, "fp8-cache", "attend, chunks"),
    (planted.TakesTwoBytesForFp8, "fp8-cache", "bytes_per_block"),
    (planted.SaturatesAt240, "fp8-saturation", "attend, prompts, then decoding"),
    (planted.AdaptsTheBaseModelToo, "adapters", "two adapters and the base model in one batch"),
    (planted.KeepsAnEvictedAdapter, "adapters-int4", "a larger rank, and slots that change hands"),
    (planted.IgnoresRopeRows, "media", "two items in each prompt, in chunks and then decoding"),
    (planted.RotatesPatchesBackwards, "media", "rotate_patches"),
    (planted.AttendsCausallyInImages, "media-bidirectional", "two items in each prompt, in chunks and then decoding"),
    (planted.MasksOnlyOnItsSlowPath, "masks", "plain draws"),
    (planted.MasksTheFirstRows, "masks", "with penalties, bias and logprobs"),
    (planted.ProcessesACopy, "processors", "in a batch"),
    (planted.WakesWithoutItsHead, "sleep", "generation after waking"),
    (planted.UpdatesOnlyFirstParts, "updates", "generation after an update"),
    (planted.ReportsRawLogprobs, "processed-logprobs", "top-k"),
    (planted.LosesTheLastNewToken, "beams", "beams that fork across the end of a block"),
    (planted.LosesTheLastNewToken, "drafts", "drafts that are accepted, and drafts that are replaced"),
    (planted.SavesOnlyTheLastToken, "mtp", "the head's drafts"),
    (planted.SavesOnlyTheLastToken, "eagle3", "the head's drafts"),
    (planted.ReversesItsEmbeddings, "pooling", "prompts that take several steps"),
    (planted.ReversesItsEmbeddings, "encoder", "prompts that take several steps"),
    (planted.SlotOffByOne, "transformers", "generation"),
    (planted.KnowsAWeightByItsAddress, "offloading", "generation"),
]


def check_features(*parts, names=(), features=FEATURES, dtype="float16"):
    return check(Planted(*parts, dtypes=(dtype,), features=features), parts=["features"], features=names)


def named(report, outcome):
    return {result.trial.partition(",")[0] for result in report.results if result.outcome == outcome}


@pytest.mark.slow
@pytest.mark.parametrize(("bug", "name", "case"), BUGS)
def test_a_planted_bug_is_caught_and_named(bug, name, case):
    report = check_features(bug, names=[name])
    assert f"FAILED features [{name}, float16, blocks of 16] {case}: " in str(report)
    assert not any("Error" in failure.detail for failure in report.failures), "a wrong answer, and no crash"


def test_each_feature_has_a_check_and_each_check_a_planted_bug():
    assert {feature for each in FEATURE_CHECKS.values() for feature in each.needs} == set(Feature)
    assert {name for _, name, _ in BUGS} == set(FEATURE_CHECKS) - RANKS  # tests/plugins installs a bug for those


@pytest.mark.slow
def test_the_defaults_pass_even_in_the_coarsest_dtype():
    report = check_features(dtype="bfloat16")
    report.assert_passed()
    assert named(report, "skipped") == RANKS
    assert "only a backend that is installed" in str(report)


@pytest.mark.slow
def test_inputs_may_be_rounded_for_fp8_weights():
    check_features(planted.RoundsInputsToFp8, names=["fp8-rows", "fp8-groups"]).assert_passed()


@pytest.mark.slow
def test_what_is_not_claimed_is_skipped_by_name():
    report = check_features(features=frozenset({Feature.EXPERTS}))
    assert named(report, "passed") == {"experts", "experts-normalised", "beams"}
    assert not report.failures
    for feature in FEATURES - {Feature.EXPERTS}:
        assert feature.value in str(report)


def test_a_feature_that_is_newer_than_the_backend_is_not_checked_whatever_it_claims():
    backend = Planted(dtypes=("float16",), features=FEATURES)
    backend.contract_version = 1
    assert check(backend, parts=["features"], features=["gemma2", "mixed-windows"]).results == []
