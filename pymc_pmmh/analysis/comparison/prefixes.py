"""Estimates of the likelihood of the data up to each time, and the filters that give them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pymc_pmmh.analysis.comparison.importance import fresh_tuning
from pymc_pmmh.analysis.fits.fit import Fit
from pymc_pmmh.estimators.likelihood import Tuning
from pymc_pmmh.estimators.noise import variance

POINTS, REPEATS = 4, 4
MOST_VARIANCE = 0.5
"""Of log Ẑ, within a stage."""
OVERHEAD = 1e5
"""Rough nanoseconds for a run, beside its filters."""
MULTIPLES = (4, 8, 16)
"""Of the particles that a guide needs if it sees all the data. A stage takes one of these."""


class Stage(NamedTuple):
    """Settings that serve the prefixes from `first` to `last` times long."""

    first: int
    last: int
    tuning: Tuning
    cost: float
    """Rough nanoseconds for a run."""


class Prefixes:
    """`times` are those of the exact rows."""

    def __init__(self, fit: Fit, times: np.ndarray, length: int, rng: np.random.Generator) -> None:
        self.fit, self.times, self.length, self.rng = fit, times, length, rng

    def log_joint(self, position: np.ndarray, stage: Stage) -> np.ndarray:
        """log p₀ + log Ẑ of each prefix of a stage."""
        likelihood, (first, last, tuning, _) = self.fit.likelihood, stage
        log_prior, _, theta = self.fit.parameters.constrain(position)
        if not np.isfinite(log_prior):
            return np.full(last - first + 1, -np.inf)
        exact = np.fmax(likelihood.exact_terms.by_row(theta), -np.inf)  # NaN is invalid, so zero.
        seeds = likelihood.new_seeds(self.rng)
        total = log_prior + np.bincount(self.times, exact, self.length).cumsum()[:last]
        for i, span in enumerate(likelihood.spans):
            workspace = likelihood.workspace(i, tuning[i])
            total += workspace.filtered(theta, seeds[span], length=last).log_z.sum(axis=0)
        if not (total < np.inf).all():
            raise likelihood.infinite(likelihood.estimate(theta, seeds, tuning))
        return total[first - 1 :]

    def stages(self, first: int, horizon: int) -> Iterator[Stage]:
        """Between them they hold both ends of every window after the `first` times.

        A guide may look ahead only to the end of the shortest prefix that it serves. After that its
        filter grows noisy, and quickly so if a state hardly moves. A new stage then takes over.
        """
        tuning = fresh_tuning(self.fit, self.rng)
        layouts = self.fit.likelihood.layouts
        guided = [own.is_process and s.reference for s, own in zip(tuning, layouts, strict=True)]
        while first + horizon <= self.length:
            options: list[Stage] = []
            for multiple in MULTIPLES if any(guided) else ():
                own = tuple(
                    s._replace(particles=s.particles * multiple, foresight=first)
                    if is_guided
                    else s
                    for s, is_guided in zip(tuning, guided, strict=True)
                )
                options.append(
                    self._stage(own, first, max(self._reach(own, first), first + horizon))
                )
                if options[-1].last == self.length:
                    break
            options = options or [self._stage(tuning, first, self.length)]
            yield (best := min(options, key=lambda s: s.cost / (s.last - horizon + 1 - s.first)))
            first = best.last - horizon + 1

    def _stage(self, tuning: Tuning, first: int, last: int) -> Stage:
        cost = OVERHEAD
        for estimator, settings in zip(self.fit.likelihood.estimators, tuning, strict=True):
            fixed, each = estimator.cost(settings.method)
            cost += fixed + each * settings.particles * last / self.length
        return Stage(first, last, tuning, cost)

    def _reach(self, tuning: Tuning, first: int) -> int:
        """The longest prefix up to which the estimates stay quiet."""
        stage, points = (
            self._stage(tuning, first, self.length),
            self.fit.positions[self.fit.spread(POINTS)],
        )
        runs = [[self.log_joint(position, stage) for position in points] for _ in range(REPEATS)]
        is_noisy = variance(np.array(runs)).mean(axis=0) > MOST_VARIANCE
        return first - 1 + int(np.argmax(np.r_[is_noisy, True]))
