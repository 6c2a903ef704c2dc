import numpy as np
import pytest
import torch
from scipy import stats

from crosswind.sampler.noise import noise_keys, token_noise

UNLIKELY = 1e-4
COUNT = 40_000


def noise(seeds, positions, token_ids):
    seeds, positions = np.broadcast_arrays(np.atleast_1d(seeds), np.atleast_1d(positions))
    keys = torch.from_numpy(noise_keys(seeds, positions).astype(np.int64))
    return token_noise(keys, torch.as_tensor(token_ids).reshape(1, -1)).double().numpy()


def independence(first, second):
    cells = [np.minimum(stats.gumbel_r.cdf(values.ravel()) * 12, 11).astype(int) for values in (first, second)]
    return stats.chisquare(np.bincount(cells[0] * 12 + cells[1], minlength=144)).pvalue


ALONG = {
    "seeds": lambda values: noise(values, 5, 3),
    "large seeds": lambda values: noise(2**63 - 1 - values, 5, 3),
    "positions": lambda values: noise(0, values, 0),
    "tokens": lambda values: noise(0, 0, values),
}


@pytest.mark.parametrize("axis", ALONG)
def test_the_noise_is_gumbel(axis):
    assert stats.kstest(ALONG[axis](np.arange(COUNT)).ravel(), "gumbel_r").pvalue > UNLIKELY


@pytest.mark.parametrize("distance", [1, 2, 256, 65536])
@pytest.mark.parametrize("axis", ALONG)
def test_neighbours_are_independent(axis, distance):
    values = np.arange(2 * COUNT)
    values = values[values & distance == 0]
    assert independence(ALONG[axis](values), ALONG[axis](values + distance)) > UNLIKELY


@pytest.mark.parametrize("pair", [(0, 1), (2, 3), (7, 65543), (0, 65537), (1, 131073), (100, 151935)], ids=str)
def test_two_tokens_are_independent_from_draw_to_draw(pair):
    assert independence(*noise(1, np.arange(COUNT), pair).T) > UNLIKELY


def test_no_seed_replays_another_at_a_different_position():
    seeds, positions = np.divmod(np.arange(300 * 300), 300)
    assert len(np.unique(noise_keys(seeds, positions).view(np.uint64))) == len(seeds)


@pytest.mark.slow
def test_rare_tokens_of_a_large_vocabulary_get_their_share():
    """One token has 0.9 of the mass, and each of 150,000 others under a millionth."""
    rare, draws = 150_000, 800
    logits = torch.full((rare + 1,), np.log(0.1 / rare))
    logits[0] = np.log(0.9)
    winners = np.array([(logits.numpy() + noise(3, at, torch.arange(rare + 1))).argmax() for at in range(draws)])
    assert stats.binomtest(int((winners > 0).sum()), draws, 0.1).pvalue > UNLIKELY
    assert stats.kstest(winners[winners > 0] / rare, "uniform").pvalue > UNLIKELY


def test_the_far_tail_is_finite_and_as_heavy_as_it_should_be():
    values = noise(np.arange(16), 0, torch.arange(150_000))
    assert np.isfinite(values).all()
    for level in (6, 9, 11):
        assert stats.binomtest(int((values > level).sum()), values.size, stats.gumbel_r.sf(level)).pvalue > UNLIKELY
