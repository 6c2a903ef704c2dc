import pytest

from tests.support.reference import decide, write_config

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
