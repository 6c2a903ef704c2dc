import pytest
import transformers

from crosswind.config import EngineConfig
from crosswind.weights.finding.overrides import apply_overrides
from tests.support.reference import SMALL_CONFIG, decide, write_config

LINEAR, YARN = {"rope_type": "linear", "factor": 2.0}, {"type": "yarn", "factor": 4.0}
SPELLINGS = {
    "old": {"rope_theta": 500.0, "rope_scaling": YARN | {"original_max_position_embeddings": 32}},
    "new": {"rope_parameters": YARN | {"rope_theta": 500.0, "original_max_position_embeddings": 32}},
}


def spec_of(folder, config, **options):
    return decide(write_config(folder, **config), load_format="dummy", **options).setup.whole


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize(
    ("options", "same_as"),
    [
        ({"rope_scaling": LINEAR}, {"rope_theta": 500, "rope_scaling": LINEAR}),
        ({"rope_scaling": YARN}, {"rope_theta": 500, "rope_scaling": YARN}),
        ({"rope_theta": 70}, SPELLINGS["old"] | {"rope_theta": 70}),
        ({"rope_theta": 70, "rope_scaling": LINEAR}, {"rope_theta": 70, "rope_scaling": LINEAR}),
        ({"hf_overrides": {"rope_scaling": None}}, {"rope_theta": 500}),
        ({"hf_overrides": {"rope_parameters": LINEAR}}, {"rope_theta": 500, "rope_scaling": LINEAR}),
        ({"hf_overrides": {"rope_parameters": {"rope_theta": 70}}}, {"rope_theta": 70}),
        ({"hf_overrides": {"num_hidden_layers": 5}}, SPELLINGS["old"] | {"num_hidden_layers": 5}),
    ],
)
def test_an_option_is_as_if_the_file_had_said_so(tmp_path, spelling, options, same_as):
    changed = spec_of(tmp_path, SPELLINGS[spelling], **options)
    assert changed == spec_of(tmp_path, same_as) != spec_of(tmp_path, SPELLINGS[spelling])


def gemma3(full=None, sliding=None, spelling="new", **changes):
    """With a RoPE for each type of layer, and neither of them the default."""
    full, sliding = {"rope_theta": 500.0} | (full or YARN), {"rope_theta": 50.0} | (sliding or {})
    tables = {"rope_parameters": {"full_attention": full, "sliding_attention": sliding}}
    if spelling == "old":
        tables = {"rope_theta": full.pop("rope_theta"), "rope_scaling": full, "rope_local_base_freq": 50.0}
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8, "head_dim": 8}
    return SMALL_CONFIG | {"model_type": "gemma3_text", "tie_word_embeddings": True} | layers | tables | changes


@pytest.mark.parametrize("nested", [False, True], ids=["text", "nested"])
@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize(
    ("overrides", "same_as"),
    [
        ({"rope_scaling": LINEAR}, gemma3(LINEAR)),
        ({"rope_scaling": None}, gemma3({"rope_type": "default"})),
        ({"rope_theta": 70}, gemma3(YARN | {"rope_theta": 70})),
        ({"rope_parameters": {"full_attention": LINEAR}}, gemma3(LINEAR)),
        ({"rope_parameters": {"sliding_attention": {"rope_theta": 9}}}, gemma3(sliding={"rope_theta": 9})),
        ({"sliding_window": 5}, gemma3(sliding_window=5)),
        ({"tie_word_embeddings": False}, gemma3(tie_word_embeddings=False)),
    ],
)
def test_an_override_reaches_a_nested_config_and_keeps_the_other_layers_rope(
    tmp_path, nested, spelling, overrides, same_as
):
    stored, expected = gemma3(spelling=spelling), spec_of(tmp_path, same_as)
    if nested:
        stored = {"model_type": "gemma3", "text_config": stored, "tie_word_embeddings": True}
        assert spec_of(tmp_path, stored, hf_overrides={"text_config": overrides}) == expected
    assert spec_of(tmp_path, stored, hf_overrides=overrides) == expected != spec_of(tmp_path, stored)


def test_transformers_reads_an_overridden_config_in_the_same_way():
    stored = {"model_type": "gemma3", "text_config": gemma3()}
    config = apply_overrides(stored, EngineConfig("test", rope_scaling=LINEAR, hf_overrides={"sliding_window": 5}))
    text = transformers.Gemma3Config.from_dict(config).text_config
    assert text.sliding_window == 5
    assert text.rope_parameters["full_attention"] == LINEAR | {"rope_theta": 500}
    assert text.rope_parameters["sliding_attention"] == {"rope_type": "default", "rope_theta": 50}


def test_rope_for_a_type_of_layer_that_the_model_lacks_is_refused(tmp_path):
    with pytest.raises(ValueError, match="no RoPE settings for 'local'"):
        spec_of(tmp_path, gemma3(), hf_overrides={"rope_parameters": {"local": LINEAR}})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rope_theta": 70, "hf_overrides": {"rope_theta": 80}}, "Give it once"),
        ({"hf_overrides": {"rope_scaling": "yarn"}}, "rope_scaling must be a table"),
        ({"rope_scaling": {"rope_type": "spiral"}}, "spiral"),
        ({"rope_scaling": {"factor": 2}}, "needs a rope_type"),
    ],
)
def test_a_senseless_override_is_refused(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        spec_of(tmp_path, {}, **options)
