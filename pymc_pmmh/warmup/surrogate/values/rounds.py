"""What every round does: draw points from a surrogate posterior, estimate there, and fit again."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pymc_pmmh.mcmc.prior_force import PriorForce
from pymc_pmmh.mcmc.surrogate import Surrogate
from pymc_pmmh.mcmc.trajectories import Leapfrog, log_density, surrogate_posterior, walk
from pymc_pmmh.warmup.constants import EXCESS, FEWEST, LEAN
from pymc_pmmh.warmup.surrogate import metric
from pymc_pmmh.warmup.surrogate.values.fit import Groups, fit_to_values
from pymc_pmmh.warmup.surrogate.values.record import (
    Record,
    evaluate,
    exact_part,
    features_and_slopes,
)
from pymc_pmmh.warmup.tuning_chain import TuningChain, Work


class Rounds(NamedTuple):
    chain: TuningChain
    force: PriorForce
    groups: Groups
    probed: np.ndarray
    """The scale that each feature had at the start."""

    @property
    def length(self) -> int:
        """The estimates that fix a whole quadratic."""
        return max(math.ceil(EXCESS * self.groups.terms), FEWEST)

    def design(
        self,
        surrogate: Surrogate,
        leapfrog: Leapfrog,
        start: np.ndarray,
        count: int,
        leans: bool = False,
    ) -> np.ndarray:
        """Points from a surrogate posterior. They must differ, but need not be independent.

        If it `leans`, every other stretch is pushed along one feature, most often a scale. Draws
        from the surrogate alone would never show where it is too low.
        """
        ratio = self.chain.cost / metric.cost(surrogate_posterior(self.force, surrogate), leapfrog)
        length = max(leapfrog.length * np.clip(ratio / 2, 0.25, 1), leapfrog.step)
        rng, short = self.chain.rng, leapfrog._replace(length=length)
        shared, warps = self.groups.shared, self.force.warps
        points = [start[None]]
        for number, length in enumerate(np.diff([*range(0, count, LEAN), count])):
            linear = surrogate.linear.copy()
            if leans and shared and number % 2:
                odds = 1 + 4.0 * warps[shared]
                linear[0, rng.choice(shared, p=odds / odds.sum())] += rng.choice([-1.7, 1.7])
            target = surrogate_posterior(self.force, surrogate._replace(linear=linear))
            points.append(metric.draws(target, short, points[-1][-1], length, rng))
        drawn = np.vstack(points[1:])
        for i in 1 + np.flatnonzero((np.diff(drawn, axis=0) == 0).all(axis=1)):
            step = leapfrog.step * rng.normal(size=len(start)) @ leapfrog.root
            drawn[i] = walk(target, drawn[i], step)[0]
        return drawn

    def evaluate(self, positions: np.ndarray) -> Work[Record]:
        """Without the estimates that are zero."""
        record = yield from evaluate(self.chain, self.force, positions)
        return record[record.lp > -np.inf]

    def evaluate_widely(self, positions: np.ndarray, surrogate: Surrogate) -> Work[Record]:
        """With hierarchical effects spread enough for the likelihood to show, whatever their prior.

        Otherwise a round in the neck of a funnel would learn nothing of the way out.
        """
        force, plain = self.force, self.force.images >= 0
        features, slopes = features_and_slopes(force, positions)
        precision = np.diag(surrogate.curvature[0]) * surrogate.scale**2
        lacking = np.minimum(self.probed**2, 0.25 / (precision + 1e-300)) - features.var(axis=0)
        pushes = self.chain.rng.normal(size=slopes.shape) * np.sqrt(lacking.clip(0))
        moved = positions.copy()
        moved[:, plain] += (pushes / np.where(slopes, slopes, np.inf))[:, force.images[plain]]
        record = yield from evaluate(self.chain, force, moved)
        # The chain goes on from where the prior would have it, and rounds are compared there.
        exact = exact_part(force)
        lp = [log_density(exact, own) for own in positions] + record.log_z.sum(axis=1)
        return replace(record, positions=positions, lp=lp)[record.lp > -np.inf]

    def fit(self, pool: Record, typical: Record, warps: np.ndarray | None = None) -> Surrogate:
        """Points far below the `typical` ones count for less, so that they cannot steer the fit."""
        low, median = np.quantile(typical.log_z.sum(axis=1), [0.25, 0.5])
        depths = (median - pool.log_z.sum(axis=1)) / (4 * (median - low) + 2)
        kept = depths < 100
        weights = 1 / depths[kept].clip(1) ** 2
        features, log_z = pool.features[kept], pool.log_z[kept]
        return fit_to_values(features, log_z, weights, self.groups, warps)
