"""The mixture proposal's random numbers."""

import numpy as np
import pytest

from pymc_pmmh.mcmc.mixture import Mixture, _key


def test_a_generator_of_short_words_gives_long_keys():
    rng = np.random.Generator(np.random.MT19937(1))
    assert max(_key(rng) for _ in range(20)) > 2**50


@pytest.mark.parametrize(("size", "correlation"), [(1, -0.5), (3, -0.4), (7, -0.15), (12, 0.03)])
def test_an_antithetic_draw_is_opposite_and_reversible_for_a_skewed_mixture(size, correlation):
    rng, roots = np.random.default_rng(0), np.tri(size) * np.array([1, 0.4])[:, None, None]
    mixture = Mixture(np.array([0.6, 0.4]), np.outer([0, 1], np.ones(size)), roots)
    before = mixture.draws(20_000, rng)
    after = np.array([mixture.draw_antithetic(x, rng)[0] for x in before])
    assert np.corrcoef(before[:, -1], after[:, -1])[0, 1] < correlation
    x, y = np.tanh(before), np.tanh(after)
    for flow in (x - y, x**2 - y**2, x**2 * y[:, ::-1] - y**2 * x[:, ::-1]):
        assert (abs(flow.mean(axis=0)) < 4 * flow.std(axis=0) / len(flow) ** 0.5).all()
