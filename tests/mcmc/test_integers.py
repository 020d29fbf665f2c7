"""Hops claim a Hastings ratio of one, so they must be symmetric."""

from types import SimpleNamespace

import numpy as np
from scipy import stats

from pymc_pmmh.mcmc.integers import hop


def test_a_hop_moves_one_integer_as_often_up_as_down():
    rng, old, strides = np.random.default_rng(0), np.array([0.3, 7.2]), np.array([0.0, 4.0])
    hops = [hop(old, strides, SimpleNamespace(ranges={}), rng) for _ in range(4000)]
    held, steps = np.array([new - old for new, _ in hops]).round(9).T
    assert not held.any() and not any(log_ratio for _, log_ratio in hops)
    assert (steps == steps.round()).all() and steps.all()
    for size in (1, 2, 3):
        assert stats.binomtest(sum(steps == size), sum(abs(steps) == size)).pvalue > 1e-3
