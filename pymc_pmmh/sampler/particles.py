"""Choosing each filter's guide and particle count, for the lowest cost of an effective sample."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pymc_pmmh.estimators.filter import Filter
from pymc_pmmh.estimators.guide import costs, learn_reference
from pymc_pmmh.estimators.likelihood import Likelihood, Tuning
from pymc_pmmh.estimators.protocol import Settings

MOVE_OVERHEAD = 100_000
"""Rough nanoseconds that a move costs beside its filters, its share of storing a draw included."""
COUNTS = np.unique(16 * np.round(2 ** np.arange(0, 10.7, 0.125))).astype(int)
"""The particle counts from which warm-up chooses: 16 to about 25,000."""
REPEATS, RECHECKS = 3, 8
GROUPS_FELT = 20
"""With held seeds, noise slows a chain about as much as that of this many groups would."""


class Noise(NamedTuple):
    settings: Settings
    variances: np.ndarray
    """Of each unit's log Ẑ: the larger of its mean over the points and its value at the worst."""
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
    finite = np.isfinite(log_z)
    lowest = np.where(finite, log_z, np.inf).min(axis=0)
    spread = np.where(finite, log_z, np.where(finite.any(axis=0), lowest - 4, 0)).var(
        axis=0, ddof=1
    )
    return np.where(finite.any(axis=0), spread, 10.0)


def measure(
    estimator: Filter, thetas: Sequence[np.ndarray], settings: Settings, rng: np.random.Generator
) -> Noise:
    """The noise across some points. The worst is measured afresh, or bad luck would pass for noise."""
    repeats = REPEATS if len(thetas) > 1 else 2 * REPEATS
    log_z = np.stack(
        [sample_log_z(estimator, theta, settings, repeats, rng) for theta in thetas], axis=1
    )
    by_point = variance(log_z)
    variances = by_point.mean(axis=0)
    if len(thetas) > 1:
        worst = variance(
            sample_log_z(estimator, thetas[by_point.sum(axis=1).argmax()], settings, RECHECKS, rng)
        )
        variances = max(variances, (variances + worst) / 2, key=np.sum)
    return Noise(settings, variances, log_z.sum(axis=2).mean(axis=0))


def inefficiency(variance: np.ndarray) -> np.ndarray:
    """The log of the moves that an effective sample takes, for one of an exact sampler.

    The curve is fitted to an independence sampler with a perfect proposal. A real proposal's own
    misfit counts as some further variance.
    """
    return 1.2 * np.sqrt(variance + 0.4) + 0.5 * variance


class Tuner:
    """Tunes the estimators. `particles` fixes their count; `together` says that some move runs all."""

    def __init__(
        self,
        likelihood: Likelihood,
        particles: int | None,
        together: bool,
        rng: np.random.Generator,
    ) -> None:
        self.likelihood, self.particles, self.together, self.rng = (
            likelihood,
            particles,
            together,
            rng,
        )
        self.counts: dict[tuple[Filter, bool], int] = {}
        """The latest count for each filter, with a guide and without."""
        self.variances: dict[Filter, float] = {}
        self.strictness = 1.0
        """How much noise matters. A search can do with more of it than a chain."""

    def tune(
        self, thetas: Sequence[np.ndarray], old: Tuning, most: int, guides: bool = True
    ) -> Tuning:
        """Settings for these points, of which the first is the most central."""
        guides &= self.likelihood.learns_guide
        pairs = zip(self.likelihood.filters, old, strict=False)
        return tuple(self._tune(f, thetas, settings, most, guides) for f, settings in pairs) or old

    @property
    def holds_seeds(self) -> bool:
        return sum(v for f, v in self.variances.items() if f.is_iid) > 0.5

    def _felt(self, estimator: Filter, variances: np.ndarray) -> float:
        """The variance that slows the chain."""
        total = variances.sum() if self.together else variances.max()
        if estimator.is_iid:
            total = min(total, GROUPS_FELT * variances.mean() + np.quantile(variances, 0.99))
        return float(total) * len(self.likelihood.filters) * self.strictness

    def _best_count(
        self, estimator: Filter, noise: Noise, felt: float, most: int
    ) -> tuple[float, int]:
        """The lowest log cost of an effective sample, and the count that has it."""
        counts = (
            np.array([self.particles])
            if self.particles
            else COUNTS[: COUNTS.searchsorted(most, "right")]
        )
        fixed, each = costs(estimator, noise.settings.reference is not None)
        cost = np.log(MOVE_OVERHEAD + fixed + each * counts) + inefficiency(
            felt * noise.settings.particles / counts
        )
        return float(cost.min()), int(counts[cost.argmin()])

    def _tune(
        self,
        estimator: Filter,
        thetas: Sequence[np.ndarray],
        old: Settings,
        most: int,
        guides: bool,
    ) -> Settings:
        references = [None]
        if guides and (learnt := learn_reference(estimator, thetas[0])):
            references.insert(0, learnt)
        noises = []
        for reference in references:
            key = estimator, reference is not None
            count = self.particles or min(
                self.counts.get(key, 16 if reference else old.particles), most
            )
            noises.append(measure(estimator, thetas, Settings(count, reference), self.rng))

        best = None
        highest = np.max([noise.levels for noise in noises], axis=0)
        for noise in noises:
            # A guide that misses a mode looks quiet, but its estimates fall short of the other's.
            with np.errstate(invalid="ignore"):
                shortfall = np.nan_to_num(highest - noise.levels, posinf=20.0).mean()
            error = np.sqrt(
                sum(other.variances.sum() for other in noises) / (REPEATS * len(thetas))
            )
            hidden = max(1.0, 2 * (shortfall - 3 * error) / (noise.variances.sum() + 1e-9))
            cost, count = self._best_count(
                estimator, noise, hidden * self._felt(estimator, noise.variances), most
            )
            self.counts[estimator, noise.settings.reference is not None] = count
            if best is None or cost < best[0]:
                best = cost, count, noise
        assert best is not None
        _, count, noise = best
        for _ in range(
            3
        ):  # Variance falls as 1 / N only once it is small, so a long jump is checked.
            if 0.4 < count / noise.settings.particles < 2.5 or len(thetas) == 1:
                break
            count = int(np.clip(count, noise.settings.particles // 4, noise.settings.particles * 8))
            noise = measure(estimator, thetas, noise.settings._replace(particles=count), self.rng)
            _, count = self._best_count(
                estimator, noise, self._felt(estimator, noise.variances), most
            )
        self.counts[estimator, noise.settings.reference is not None] = count
        self.variances[estimator] = noise.variances.sum() * noise.settings.particles / count
        return noise.settings._replace(particles=count)
