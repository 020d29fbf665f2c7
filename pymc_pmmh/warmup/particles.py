"""Choosing each filter's guide and particle count, for the lowest cost of an effective sample."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pymc_pmmh.estimators.likelihood import Likelihood, Tuning
from pymc_pmmh.estimators.noise import Noise, falls_short, measure, unguided
from pymc_pmmh.estimators.protocol import Estimator, Method, Settings
from pymc_pmmh.mcmc.moves import MOVES_PER_REFRESH
from pymc_pmmh.warmup.constants import (
    COUNTS,
    MOVE_OVERHEAD,
    QUIET_GUIDE,
    RIVAL_PARTICLES,
    SPARE_COST,
    SPARE_FACTOR,
)


def inefficiency(variance: np.ndarray) -> np.ndarray:
    """The log of the moves that an effective sample takes, for one of an exact sampler.

    The curve is fitted to an independence sampler with a perfect proposal. A real proposal's own
    misfit counts as some further variance. We measure the noise towards the posterior's edge, and
    take 0.7 of that as its average. Antithetic proposals save a fixed number of moves.
    """
    independent = 1.2 * np.sqrt(0.7 * variance + 0.4) + 0.35 * variance
    return independent + np.log1p(-1.3 * np.exp(-independent))


def with_spare_particles(likelihood: Likelihood, tuning: Tuning) -> Tuning:
    raised = list(tuning)
    for i, own in enumerate(tuning[: len(likelihood.layouts)]):
        if not own.method.is_exact:
            spare = SPARE_COST / len(tuning) / likelihood.estimators[i].cost(own.method)[1]
            most = min(own.particles + spare, SPARE_FACTOR * own.particles)
            raised[i] = own._replace(particles=int(COUNTS[abs(COUNTS - most).argmin()]))
    return tuple(raised)


class Tuner:
    """Tunes the estimators.

    `particles` fixes their count. `can_hold` says that iid groups may keep their seeds, and
    `together` that some move runs all of a panel's filters at once.
    """

    def __init__(
        self, likelihood: Likelihood, particles: int | None, rng: np.random.Generator, *,
        can_hold: bool = True, together: bool = True,
    ) -> None:  # fmt: skip
        self.likelihood = likelihood
        self.particles = particles
        self.rng = rng
        self.can_hold = can_hold
        self.together = together
        self.strictness = 1.0
        """How much noise matters. A search can do with more of it than a chain."""
        self.misled: set[Estimator] = set()
        """Filters whose guide has missed some of the likelihood. They get no other."""
        self.variances: dict[Estimator, float] = {}

    def tune(
        self, thetas: Sequence[np.ndarray], old: Tuning, most: int, guides: bool = True
    ) -> Tuning:
        """Settings for these points, of which the first is the most central."""
        if not self.likelihood.layouts:
            return old
        tuning = []
        for estimator, settings in zip(self.likelihood.estimators, old, strict=False):
            if (method := estimator.methods[0]).is_exact:
                tuning.append(Settings(self.particles or 1, method))
                continue
            trial = _Trial(self, estimator, thetas, most)
            may_guide = (
                guides and Method.TWISTED in estimator.methods and estimator not in self.misled
            )
            noise, count = trial.settled(trial.winner(settings, may_guide))
            self.variances[estimator] = noise.variances.sum() * noise.settings.particles / count
            tuning.append(noise.settings._replace(particles=count))
        return tuple(tuning)

    @property
    def variance(self) -> float:
        """Of log Ẑ under the latest settings, in a move that draws all of its seeds anew."""
        return sum(self.variances.values()) * (self.together and not self.keeps_seeds)

    @property
    def keeps_seeds(self) -> bool:
        return sum(total for f, total in self.variances.items() if f.is_smooth) > 0.5

    def felt_variance(self, estimator: Estimator, noise: Noise) -> float:
        """What a move feels of the noise in a filter's units, if the other filters are alike."""
        variances = noise.variances
        felt = variances.sum() if self.together else variances.max()
        if estimator.is_smooth and self.can_hold:
            # What kept seeds leave of the noise lasts until they are next refreshed.
            felt = min(felt, MOVES_PER_REFRESH * noise.drift + np.quantile(variances, 0.99))
        return felt * self.strictness * len(self.likelihood.estimators)


class _Choice(NamedTuple):
    log_cost: float
    """Of an effective sample."""
    particles: int


@dataclass
class _Trial:
    """One filter's trial at some points. A single point is the search's, and gets only a glance."""

    tuner: Tuner
    estimator: Estimator
    thetas: Sequence[np.ndarray]
    most: int

    def winner(self, old: Settings, may_guide: bool) -> Noise:
        """The noise of the better of a guide and none."""
        rival = RIVAL_PARTICLES // (8 if self.estimator.is_smooth else 1)
        count = self.tuner.particles or (rival if old.reference else old.particles)
        plain = unguided(self.estimator, count)
        if guided := may_guide and self._guided(old):
            if old.reference and len(self.thetas) == 1 and guided.variances.max() < 0.5:
                return guided  # Its trial across the posterior is yet to come.
            # A few points usually settle it, and the bootstrap filter is the dearer to run.
            glance = self._measure(plain._replace(particles=max(plain.particles, rival)), every=3)
            if falls_short(guided._replace(levels=guided.levels[::3]), glance):
                if len(self.thetas) > 1:
                    self.tuner.misled.add(self.estimator)
                guided = None
            elif self._beats(guided, glance):
                near_best = self.best(guided).particles < 2.5 * guided.settings.particles
                if near_best or len(self.thetas) == 1:
                    return guided
                guided = self._refined(guided)
        other = self._refined(self._measure(plain))
        if guided and self._beats(guided, other) and not falls_short(guided, other):
            return guided
        return other

    def settled(self, noise: Noise) -> tuple[Noise, int]:
        """The best count, with the measurement that it rests on."""
        count, tried = self.best(noise).particles, noise.settings.particles
        if not (self.estimator.is_smooth and noise.settings.reference and count < tried):
            return noise, count
        # The noise of a lattice grows far faster than 1 / N as its points thin out.
        fewer = self._measure(noise.settings._replace(particles=count))
        count = self.best(fewer).particles
        return (fewer, count) if count < tried else (noise, tried)

    def best(self, noise: Noise) -> _Choice:
        """The count that makes an effective sample cheapest, if variance falls as 1 / N."""
        fixed, each = self.estimator.cost(noise.settings.method)
        fixed += MOVE_OVERHEAD
        allowed = COUNTS[: COUNTS.searchsorted(self.most, "right")]
        # Particles that cost little beside the rest of a move insure against noise not yet seen.
        cheap = allowed.searchsorted(min(0.3 * fixed / each, 64), "right")
        given = self.tuner.particles
        counts = np.array([given]) if given else allowed[max(cheap - 1, 0) :]
        felt = self.tuner.felt_variance(self.estimator, noise) * noise.settings.particles
        # Fewer than a dozen particles save nothing, as each step waits on the last.
        log_costs = np.log(fixed + each * counts.clip(12)) + inefficiency(felt / counts)
        return _Choice(float(log_costs.min()), int(counts[log_costs.argmin()]))

    def _measure(self, settings: Settings, every: int = 1) -> Noise:
        return measure(self.estimator, self.thetas[::every], settings, self.tuner.rng)

    def _guided(self, old: Settings) -> Noise | None:
        """The noise of a guide learnt now, or of the old one if learning has gone badly."""
        count = self.tuner.particles or (min(old.particles, 256) if old.reference else 16)
        if old.reference and len(self.thetas) == 1 and self.estimator not in self.tuner.variances:
            kept = self._measure(old._replace(particles=count))
            if self.tuner.felt_variance(self.estimator, kept) * count < QUIET_GUIDE:
                return kept
        if (new := self.estimator.learn(Method.TWISTED, self.thetas[0], count)) is None:
            return None
        fresh = self._measure(new)
        if not old.reference:
            return fresh
        # A guide around the wrong mode of the path is quiet, and only its low level shows.
        kept = self._measure(old._replace(particles=count))
        lead = (kept.levels.clip(-1e100) - fresh.levels.clip(-1e100)).mean()
        return kept if lead > (0 if fresh.variances.mean() > 0.5 else 0.5) else fresh

    def _refined(self, noise: Noise) -> Noise:
        """The noise near the best count. Only small noise falls as 1 / N, so jumps are checked."""
        for _ in range(4 * (len(self.thetas) > 1)):
            measured, count = noise.settings.particles, self.best(noise).particles
            if 0.4 < count / measured < 2.5:
                break
            count = min(max(count, measured // 4), 4 * measured)
            noise = self._measure(noise.settings._replace(particles=count))
        return noise

    def _beats(self, guided: Noise, unguided: Noise) -> bool:
        # A guide judged at one point may fail elsewhere, and so keep the chain from going there.
        margin = np.log(2 if len(self.thetas) == 1 else 1.2)
        return self.best(guided).log_cost + margin < self.best(unguided).log_cost
