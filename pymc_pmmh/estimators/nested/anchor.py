"""Learning what the guide for nested effects starts from. The seeds are fixed, so θ rebuilds it."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from pymc_pmmh.estimators.nested.sampling import Walk
from pymc_pmmh.estimators.nested.workspace import Anchor, NestedSampler
from pymc_pmmh.estimators.protocol import Method, Settings
from pymc_pmmh.model.layout import Layout

PATHS, ROUNDS = 24, 10
"""From which the guide's shifts are learnt, and how often at most."""
QUIET, MANY, RUNS = 0.05, 1024, 10
"""A variance of a unit's log Ẑ that needs no second look, and the particles and runs of one."""


def learn_anchor(
    sampler: Callable[[Settings], NestedSampler], walk: Walk, layout: Layout, theta: np.ndarray
) -> Anchor:
    rng, few = np.random.default_rng(0), min(4 ** (int(walk.first_noise[-1]) + 1), MANY)
    zeros = np.zeros((len(walk.variable), np.diff(walk.first_noise).max()))  # By step and noise.
    nowhere, is_outer = np.zeros(len(zeros), bool), np.isin(range(len(zeros)), walk.parent)

    def sample(anchor: Anchor, particles: int, runs: int) -> tuple[np.ndarray, np.ndarray]:
        """log Ẑ by run and unit, and the mean of the logistic draws behind the paths."""
        workspace, log_z, draws = sampler(Settings(particles, Method.TWISTED, anchor)), [], zeros
        for seeds in rng.integers(2**63, size=(runs, layout.units)):
            run = workspace.run(theta, seeds, range(layout.units), layout.size + zeros.shape[1])
            log_z.append(run.log_z.clip(-1e100))
            draws = draws + np.asarray(run.lineage)[:, layout.size :]
        return np.array(log_z), draws / runs

    modes = sampler(Settings(1, Method.TWISTED, Anchor(theta, zeros, zeros, nowhere))).modes(theta)
    anchor = Anchor(theta, modes, zeros, nowhere)
    for _ in range(ROUNDS):
        log_z, error = sample(anchor, few, PATHS)
        # Less than this may be chance, and a lattice hardly feels it.
        if not (is_off := is_outer[:, None] & (abs(error) > 1)).any():
            break
        anchor = replace(anchor, shifts=anchor.shifts + is_off * error)
    if log_z.var(axis=0).max() < QUIET:
        return anchor
    # The noisier an unbiased estimate, the lower the mean of its log.
    wide = Anchor(theta, modes, zeros, ~nowhere)
    gains = sample(wide, MANY, RUNS)[0] - sample(anchor, MANY, RUNS)[0]
    is_better = gains.mean(axis=0) > 0.1 + 3 * gains.std(axis=0) / RUNS**0.5
    is_wide = np.repeat(is_better, layout.timeline.steps_in_unit)
    return Anchor(theta, modes, anchor.shifts * ~is_wide[:, None], is_wide)
