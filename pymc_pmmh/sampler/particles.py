"""Choosing each filter's guide and particle count, for the lowest cost of an effective sample."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from pymc_pmmh.estimators.filter import Filter
from pymc_pmmh.estimators.guide import costs, learn_reference
from pymc_pmmh.estimators.likelihood import Likelihood, Tuning
from pymc_pmmh.estimators.protocol import Settings

MOVE_OVERHEAD = 120_000
"""Rough nanoseconds that a move costs beside its filters, its share of storing a draw included."""
COUNTS = np.unique([8, *(16 * np.round(2 ** np.arange(0, 10.7, 0.125)))]).astype(int)
"""The particle counts from which warm-up chooses: 8 to about 25,000."""
RIVAL_PARTICLES = 256
"""With which the bootstrap filter is tried against a guide that is in use."""
REPEATS, RECHECKS = 4, 8
GROUPS_FELT = 20
"""With held seeds, noise slows a chain about as much as that of this many groups would."""


class Noise(NamedTuple):
    settings: Settings
    variances: np.ndarray
    """Of each unit's log Ẑ: its mean over the points, moved towards its value at the worst."""
    levels: np.ndarray
    """The log of the mean Ẑ at each point."""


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


def _upper_variance(log_z: np.ndarray) -> np.ndarray:
    """Without the lowest quarter, and scaled to be right for a Gaussian.

    An estimate far too high makes the chain stick. One far too low costs only a rejection.
    """
    return variance(np.sort(log_z, axis=0)[len(log_z) // 4 :]) / 0.6


def measure(
    estimator: Filter, thetas: Sequence[np.ndarray], settings: Settings, rng: np.random.Generator
) -> Noise:
    """The noise across some points. The worst is measured afresh, as it may be mere bad luck."""
    repeats = REPEATS if len(thetas) > 1 else RECHECKS
    log_z = np.stack(
        [sample_log_z(estimator, theta, settings, repeats, rng) for theta in thetas], axis=1
    )
    by_point = _upper_variance(log_z)
    # One wild point is weighed by the recheck, and must not also set the mean.
    ceiling = 8 * np.median(by_point, axis=0)
    variances = np.minimum(by_point, ceiling).mean(axis=0)
    if len(thetas) > 1:
        worst = sample_log_z(
            estimator, thetas[int(by_point.sum(axis=1).argmax())], settings, RECHECKS, rng
        )
        upper = 0.8 * variances + 0.2 * np.minimum(_upper_variance(worst), 2 * ceiling)
        variances = max(variances, upper, key=np.sum)
    return Noise(settings, variances, logsumexp(log_z.sum(axis=2), axis=0) - np.log(repeats))


def _falls_short(guided: Noise, plain: Noise) -> bool:
    """Whether a guide misses some of the likelihood, such as a mode, however quiet it looks.

    The log of an unbiased Ẑ is low by up to half its variance. More is mass that only a rare, huge
    estimate would make up for.
    """
    with np.errstate(invalid="ignore"):
        shortfall = (
            np.nan_to_num(plain.levels - guided.levels, neginf=-1e3, posinf=1e3)
            .clip(-1e3, 1e3)
            .mean()
        )
    variances = guided.variances.sum(), plain.variances.sum()
    error = np.sqrt(sum(variances) / (REPEATS * len(plain.levels)))
    return bool(shortfall > variances[0] / 2 + 3 * error + 0.5)


def inefficiency(variance: np.ndarray) -> np.ndarray:
    """The log of the moves that an effective sample takes, for one of an exact sampler.

    The curve is fitted to an independence sampler with a perfect proposal. A real proposal's own
    misfit counts as some further variance. We measure the noise towards the posterior's edge, and
    take 0.7 of that as its average.
    """
    return 1.2 * np.sqrt(0.7 * variance + 0.4) + 0.35 * variance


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
        self._misled: set[Filter] = set()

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
            COUNTS.searchsorted(min(0.3 * fixed / each, 64), "right"),
            COUNTS.searchsorted(most, "right"),
        )
        counts = (
            np.array([self.particles])
            if self.particles
            else COUNTS[max(min(cheap, allowed) - 1, 0) : allowed]
        )
        cost = np.log(fixed + each * counts) + inefficiency(felt / counts)
        return float(cost.min()), int(counts[cost.argmin()])

    def _refine(
        self, estimator: Filter, thetas: Sequence[np.ndarray], settings: Settings, most: int
    ) -> Noise:
        """The noise near the best count. Only small noise falls as 1 / N, so jumps are checked."""
        noise = measure(estimator, thetas, settings, self.rng)
        for _ in range(4 * (len(thetas) > 1)):
            measured, (_, count) = noise.settings.particles, self._best(estimator, noise, most)
            if 0.4 < count / measured < 2.5:
                break
            settings = settings._replace(particles=min(max(count, measured // 4), 4 * measured))
            noise = measure(estimator, thetas, settings, self.rng)
        return noise

    def _choose(
        self,
        estimator: Filter,
        thetas: Sequence[np.ndarray],
        old: Settings,
        most: int,
        guides: bool,
    ) -> Noise:
        """The noise of the better of a newly learnt guide and none."""
        rival = RIVAL_PARTICLES // (8 if estimator.is_iid else 1)
        plain = Settings(self.particles or (rival if old.reference else old.particles))
        reference = (
            learn_reference(estimator, thetas[0])
            if guides and estimator not in self._misled
            else None
        )
        if reference is None:
            return self._refine(estimator, thetas, plain, most)
        count = self.particles or (min(old.particles, 256) if old.reference else 16)
        guided = measure(estimator, thetas, Settings(count, reference, self.look_ahead), self.rng)
        if old.reference and guided.variances.mean() > 0.5:  # Learning may have gone badly.
            earlier = measure(estimator, thetas, old._replace(particles=count), self.rng)
            guided = max(guided, earlier, key=lambda noise: np.median(noise.levels))
        if old.reference and len(thetas) == 1 and guided.variances.max() < 0.5:
            return guided  # Its trial across the posterior is yet to come.
        unguided = measure(
            estimator, thetas[::3], plain._replace(particles=max(plain.particles, rival)), self.rng
        )
        if _falls_short(guided._replace(levels=guided.levels[::3]), unguided):
            self._misled.update([estimator] * (len(thetas) > 1))
            return self._refine(estimator, thetas, plain, most)
        # A guide judged at one point may fail elsewhere, and so keep the chain from going there.
        margin = np.log(2 if len(thetas) == 1 else 1.2)
        cost, count = self._best(estimator, guided, most)
        wins = cost + margin < self._best(estimator, unguided, most)[0]
        if wins and (count < 2.5 * guided.settings.particles or len(thetas) == 1):
            return guided
        # That was a glance. Anything short of a clear win takes both at their best counts.
        if wins:
            guided = self._refine(
                estimator, thetas, guided.settings._replace(particles=count // 2), most
            )
        unguided = self._refine(estimator, thetas, plain, most)
        wins = (
            self._best(estimator, guided, most)[0] + margin
            < self._best(estimator, unguided, most)[0]
        )
        return guided if wins and not _falls_short(guided, unguided) else unguided

    def _tune(
        self,
        estimator: Filter,
        thetas: Sequence[np.ndarray],
        old: Settings,
        most: int,
        guides: bool,
    ) -> Settings:
        noise = self._choose(estimator, thetas, old, most, guides)
        _, count = self._best(estimator, noise, most)
        self._variances[estimator] = noise.variances.sum() * noise.settings.particles / count
        return noise.settings._replace(particles=count)
