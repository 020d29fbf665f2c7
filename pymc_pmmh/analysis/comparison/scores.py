"""Scoring windows of data by adaptive importance sampling.

The score of a window is a ratio of evidences: of the data to its end, and of the data before it. A
filter that does not look ahead estimates the likelihood of every prefix in one run, so one pool of
importance samples serves them all. Where its weights fail, the density is refitted and the pool is
added to. The windows are scored from the last to the first, so a batch runs only as far as is still
needed.

A density is too high at the draws that it was fitted to, so their weights would be too low. It is
therefore fitted to a second pool, which gives no score.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from pymc_pmmh.analysis.comparison.importance import (
    GOOD_K,
    Density,
    pareto_smoothed,
    posterior_density,
)
from pymc_pmmh.analysis.comparison.prefixes import Prefixes, Stage
from pymc_pmmh.analysis.output import with_progress
from pymc_pmmh.warmup.importance import Pool, effective_size, standard_error

MOST_BATCHES = 25
"""That give scores, in one stage."""
ENOUGH = 0.3
"""The effective sample size that each prefix needs, as a share of one batch."""


class Prefix(NamedTuple):
    """What a pool knows of one prefix. `size` is the effective sample size of its weights."""

    log_evidence: float
    se: float
    size: float
    pareto_k: float

    @classmethod
    def of(cls, log_weights: np.ndarray) -> "Prefix":
        """The density never learns of a stray huge weight among these, so they are smoothed.

        Such a weight does show mass that is poorly known, so it still counts in the error.
        """
        smoothed, k = pareto_smoothed(log_weights)
        size = float(effective_size(smoothed))
        return cls(logsumexp(smoothed), standard_error(log_weights), size, k)

    def is_good(self, enough: float) -> bool:
        return self.size >= enough and self.pareto_k <= GOOD_K


class Window(NamedTuple):
    score: float
    pareto_k: float
    is_poor: bool


class Scorer:
    """`draws` is the size of a batch. The first and last prefixes get `at_ends` effective ones."""

    def __init__(
        self, prefixes: Prefixes, horizon: int, draws: int, at_ends: float, progressbar: bool
    ) -> None:
        self.prefixes, self.horizon, self.draws = prefixes, horizon, draws
        self.enough, self.at_ends, self.progressbar = ENOUGH * draws, at_ends, progressbar
        self.windows: dict[int, Window] = {}
        """By the length of the prefix before each."""
        self.evidences: dict[int, Prefix] = {}
        """By the length of each prefix, the most precise estimate of its evidence."""
        self.refits: list[int] = []
        """The lengths of the prefixes at which a further batch was aimed."""
        self.batches = 0

    def run(self, stages: list[Stage]) -> None:
        ends = stages[0].first, stages[-1].last
        density = posterior_density(self.prefixes.fit, self.prefixes.rng)
        for stage in reversed(stages):
            scoring = training = None
            while True:
                scoring = self._added_to(scoring, density, stage)
                stage, waiting = self._score(scoring, stage, ends)
                if not waiting:
                    break
                if not all(own.is_good(max(self.enough, scoring.size / 5)) for own in waiting):
                    training = self._added_to(training, density, stage)
                    density = self._refitted(density, training, stage, self._aim(scoring, stage))
            if stage.first > ends[0]:  # The next stage has new pools, so may learn from this one.
                density = self._refitted(density, scoring, stage, stage.first)

    def _added_to(self, pool: Pool | None, density: Density, stage: Stage) -> Pool:
        """With one more batch, and a column for each prefix of the stage."""
        # A shorter prefix may know nothing of a parameter, such as the effect of a later law.
        wide = density.widened(1.0)
        batch, self.batches = wide.draws(self.draws, self.prefixes.rng), self.batches + 1
        runs = with_progress(batch, f"Leave-future-out, batch {self.batches}", self.progressbar)
        new = Pool.of(wide, batch, np.array([self.prefixes.log_joint(own, stage) for own in runs]))
        return new if pool is None else pool.with_columns(new.log_joint.shape[1]).joined(new)

    def _score(self, pool: Pool, stage: Stage, ends: tuple[int, int]) -> tuple[Stage, list[Prefix]]:
        """Score windows while the pool will do. Return what is left, and the next one's ends."""
        log_weights = pool.log_weights
        prefix = cache(lambda length: Prefix.of(log_weights[:, length - stage.first]))
        # A refitted density finds the tails over several batches, and looks good before it has.
        at_first = max(self.at_ends, 3 * self.enough * bool(self.refits))
        needed = {ends[0]: at_first, ends[1]: self.at_ends}
        for last in range(stage.last, stage.first + self.horizon - 1, -1):
            pair = {length: prefix(length) for length in (last - self.horizon, last)}
            is_poor = not all(own.is_good(self.enough) for own in pair.values())
            is_rough = any(pair[end].size < size for end, size in needed.items() if end in pair)
            if (is_poor or is_rough) and len(pool.batches) < MOST_BATCHES:
                return stage._replace(last=last), list(pair.values())
            before, after = pair.values()
            score = after.log_evidence - before.log_evidence
            k = max(before.pareto_k, after.pareto_k)
            self.windows[last - self.horizon] = Window(score, k, is_poor)
            for length, own in pair.items():
                if length not in self.evidences or own.se < self.evidences[length].se:
                    self.evidences[length] = own
        return stage._replace(last=stage.first), []

    def _aim(self, pool: Pool, stage: Stage) -> int:
        """As far back as the pool can still see, so that one batch mends many prefixes."""
        log_weights, latest = pool.log_weights, stage.last - self.horizon
        for length in np.unique(np.linspace(stage.first, latest, 20).astype(int)).tolist():
            own = Prefix.of(log_weights[:, length - stage.first])
            if own.size >= self.enough / 5 and not own.is_good(self.enough):
                return length
        return latest

    def _refitted(self, density: Density, pool: Pool, stage: Stage, length: int) -> Density:
        self.refits.append(length)
        log_weights = pool.log_weights[:, length - stage.first]
        return density.aimed(pool.positions, log_weights, self.prefixes.rng)

    def scores(self, starts: list[int]) -> tuple[np.ndarray, float]:
        """Those of the windows after these prefixes, and the Monte Carlo error of their sum.

        A window is most precise with both its ends from one pool. But their sum is most precise
        with one estimate for each prefix, as all but the outermost then cancel. So the difference
        between the two sums is spread over the windows.
        """
        scores = np.array([self.windows[start].score for start in starts])
        total = sum(
            self.evidences[start + self.horizon].log_evidence - self.evidences[start].log_evidence
            for start in starts
        )
        errors = self.evidences[starts[0]].se, self.evidences[starts[-1] + self.horizon].se
        correction = (total - scores.sum()) / len(starts) if np.isfinite(total) else 0.0
        return scores + correction, min(self.horizon, len(starts)) * float(np.hypot(*errors))
