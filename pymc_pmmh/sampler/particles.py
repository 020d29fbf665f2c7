"""Choosing each filter's guide and particle count, for the lowest cost of an effective sample."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pymc_pmmh.estimators.filter import Filter
from pymc_pmmh.estimators.guide import costs, learn_reference
from pymc_pmmh.estimators.likelihood import Likelihood, Tuning
from pymc_pmmh.estimators.protocol import Settings

MOVE_OVERHEAD = 120_000
"""Rough nanoseconds that a move costs beside its filters, its share of storing a draw included."""
COUNTS = np.unique(16 * np.round(2 ** np.arange(0, 10.7, 0.125))).astype(int)
"""The particle counts from which warm-up chooses: 16 to about 25,000."""
RIVAL_PARTICLES = 64
"""With which the bootstrap filter is tried against a guide that is in use."""
REPEATS, RECHECKS = 3, 8
GROUPS_FELT = 20
"""With held seeds, noise slows a chain about as much as that of this many groups would."""


class Noise(NamedTuple):
    settings: Settings
    variances: np.ndarray
    """Of each unit's log Ẑ: its mean over the points, moved towards its value at the worst."""
    levels: np.ndarray
    """The mean log Ẑ at each point."""


def sample_log_z(
    estimator: Filter, theta: np.ndarray, settings: Settings, repeats: int, rng: np.random.Generator
) -> np.ndarray:
    """Fresh estimates, with a row for each repeat and a column for each unit."""
    run, units = estimator.start(theta, settings), range(estimator.units)
    return np.array(
        [
            run.estimate(rng.integers(2**63, size=len(units)), units, False).log_z
            for _ in range(repeats)
        ]
    )


def variance(log_z: np.ndarray) -> np.ndarray:
    """Over the first axis. An estimate of zero counts as one that is far below the others."""
    finite = log_z > -1e100  # Or the square would overflow.
    lowest = np.where(finite, log_z, np.inf).min(axis=0)
    spread = np.where(finite, log_z, np.where(finite.any(axis=0), lowest - 4, 0)).var(
        axis=0, ddof=1
    )
    return np.where(finite.any(axis=0), spread, 10.0)


def measure(
    estimator: Filter, thetas: Sequence[np.ndarray], settings: Settings, rng: np.random.Generator
) -> Noise:
    """The noise across some points. The worst is measured afresh, or bad luck would pass for noise."""
    if len(thetas) == 1:
        log_z = sample_log_z(estimator, thetas[0], settings, 2 * REPEATS, rng)
        return Noise(settings, variance(log_z), log_z.sum(axis=1).mean(keepdims=True))
    log_z = np.stack(
        [sample_log_z(estimator, theta, settings, REPEATS, rng) for theta in thetas], axis=1
    )
    by_point = variance(log_z)
    worst = variance(
        sample_log_z(estimator, thetas[by_point.sum(axis=1).argmax()], settings, RECHECKS, rng)
    )
    # A rare estimate far too low swells the variance, but costs the chain only one rejection.
    ceiling = 8 * np.median(by_point, axis=0)
    usual = np.minimum(by_point, ceiling).mean(axis=0)
    upper = 0.7 * usual + 0.3 * np.minimum(worst, 2 * ceiling)
    return Noise(settings, max(usual, upper, key=np.sum), log_z.sum(axis=2).mean(axis=0))


def inefficiency(variance: np.ndarray) -> np.ndarray:
    """The log of the moves that an effective sample takes, for one of an exact sampler.

    The curve is fitted to an independence sampler with a perfect proposal. A real proposal's own
    misfit counts as some further variance.
    """
    return 1.2 * np.sqrt(variance + 0.4) + 0.5 * variance


class Tuner:
    """Tunes the estimators.

    `particles` fixes their count. `can_hold` says that iid groups may keep their seeds, and
    `together` that some move runs all of a panel's filters at once.
    """

    def __init__(
        self, likelihood: Likelihood, particles: int | None, rng: np.random.Generator, *,
        can_hold: bool = True, together: bool = True, look_ahead: bool = True,
    ) -> None:  # fmt: skip
        self.likelihood, self.particles, self.rng = likelihood, particles, rng
        self.can_hold, self.together, self.look_ahead = can_hold, together, look_ahead
        self.strictness = 1.0
        """How much noise matters. A search can do with more of it than a chain."""
        self._variances: dict[Filter, float] = {}

    def tune(
        self, thetas: Sequence[np.ndarray], old: Tuning, most: int, guides: bool = True
    ) -> Tuning:
        """Settings for these points, of which the first is the most central."""
        guides &= self.likelihood.learns_guide
        pairs = zip(self.likelihood.filters, old, strict=False)
        return tuple(self._tune(f, thetas, settings, most, guides) for f, settings in pairs) or old

    @property
    def holds_seeds(self) -> bool:
        return sum(total for f, total in self._variances.items() if f.is_iid) > 0.5

    def _best(self, estimator: Filter, noise: Noise, most: int) -> tuple[float, int]:
        """The lowest log cost of an effective sample, and the count that has it."""
        variances = noise.variances
        felt = variances.sum() if self.together else variances.max()
        if estimator.is_iid and self.can_hold:
            felt = min(felt, GROUPS_FELT * variances.mean() + np.quantile(variances, 0.99))
        felt *= self.strictness * len(self.likelihood.filters) * noise.settings.particles
        fixed, each = costs(estimator, noise.settings.reference is not None)
        fixed += MOVE_OVERHEAD
        # Particles that cost little beside the rest of a move insure against noise not yet seen.
        cheap, allowed = (
            COUNTS.searchsorted(min(0.4 * fixed / each, 64), "right"),
            COUNTS.searchsorted(most, "right"),
        )
        counts = (
            np.array([self.particles])
            if self.particles
            else COUNTS[max(min(cheap, allowed) - 1, 0) : allowed]
        )
        cost = np.log(fixed + each * counts) + inefficiency(felt / counts)
        return float(cost.min()), int(counts[cost.argmin()])

    def _choose_guide(
        self,
        estimator: Filter,
        thetas: Sequence[np.ndarray],
        old: Settings,
        most: int,
        guides: bool,
    ) -> Noise:
        """The noise of the better of a newly learnt guide and none."""
        reference = learn_reference(estimator, thetas[0]) if guides else None
        plain = Settings(self.particles or (RIVAL_PARTICLES if old.reference else old.particles))
        if reference is None:
            return measure(estimator, thetas, plain, self.rng)
        guided = Settings(
            self.particles or (old.particles if old.reference else 16), reference, self.look_ahead
        )
        noises = [measure(estimator, thetas, settings, self.rng) for settings in (guided, plain)]
        # A guide that misses a mode looks quiet, but its estimates fall short of the other's.
        highest = np.maximum(noises[0].levels, noises[1].levels)
        error = np.sqrt(sum(noise.variances.sum() for noise in noises) / (REPEATS * len(thetas)))
        for i, noise in enumerate(noises):
            with np.errstate(invalid="ignore"):
                shortfall = np.nan_to_num(highest - noise.levels, posinf=20.0).mean() - 3 * error
            if 2 * shortfall > noise.variances.sum():
                noises[i] = noise._replace(
                    variances=np.full(estimator.units, 2 * shortfall / estimator.units)
                )
        guided_cost, plain_cost = (self._best(estimator, noise, most)[0] for noise in noises)
        # A guide judged at one point may fail elsewhere, and so keep the chain from going there.
        margin = np.log(3 if len(thetas) == 1 else 1.2)
        return noises[0] if guided_cost + margin < plain_cost else noises[1]

    def _tune(
        self,
        estimator: Filter,
        thetas: Sequence[np.ndarray],
        old: Settings,
        most: int,
        guides: bool,
    ) -> Settings:
        noise = self._choose_guide(estimator, thetas, old, most, guides)
        _, count = self._best(estimator, noise, most)
        # Variance falls as 1 / N only once it is small, so a long jump is checked on the way.
        for _ in range(4 * (len(thetas) > 1)):
            measured = noise.settings.particles
            if 0.4 < count / measured < 2.5:
                break
            settings = noise.settings._replace(
                particles=min(max(count, measured // 4), 4 * measured)
            )
            noise = measure(estimator, thetas, settings, self.rng)
            _, count = self._best(estimator, noise, most)
        self._variances[estimator] = noise.variances.sum() * noise.settings.particles / count
        return noise.settings._replace(particles=count)
