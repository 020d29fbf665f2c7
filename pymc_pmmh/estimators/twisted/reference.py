"""Learning the anchor of a twisted filter: the mean and the spread of the path at one θ.

The seeds are fixed, so θ alone rebuilds the result.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pymc_pmmh.estimators.loop import Plan
from pymc_pmmh.estimators.protocol import Method, Settings
from pymc_pmmh.estimators.twisted.centring import LIGHT_DEFENCE
from pymc_pmmh.estimators.twisted.stencils import MEAN, NOMINAL, SPREAD
from pymc_pmmh.estimators.twisted.workspace import Anchor, Parts, TwistedFilter

SEARCH_STEPS, LEARNING_ROUNDS, FOLLOWING_ROUNDS = 60, 6, 8
PROBES = 2, -2, 5, -5, 12, -12, 30, -30
"""The spreads from the anchor, at random, at which to look for signs of another mode."""


class Sample(NamedTuple):
    """Runs under one anchor that explained the data, the best first."""

    anchor: Anchor
    log_z: np.ndarray
    paths: np.ndarray

    @property
    def level(self) -> float:
        return float(np.median(self.log_z)) if len(self.log_z) >= 3 else -np.inf

    @property
    def variance(self) -> float:
        is_tame = len(self.log_z) >= 3 and np.ptp(self.log_z) < 1e100
        return float(self.log_z.var()) if is_tame else np.inf


def learn_reference(
    parts: Parts, stencil_plan: Plan, logged: np.ndarray, theta: np.ndarray
) -> Anchor | None:
    """None if no path explains the data."""
    learner = _Learner(parts, stencil_plan, theta)
    steps, size, units = parts.layout.timeline.steps, parts.frame.coordinates, parts.layout.units
    paths = int(np.clip(8000 // steps // (1 + size // 16), 12, 48))
    unguided = learner.unguided(logged)
    # Particles find modes that a search does not, and a search starts where particles cannot.
    # A chaotic series often loses 64 of them. With a large state, more would be dear.
    explorers = 256 if parts.layout.is_process and size <= 8 else 64
    tried = (
        learner.sample(unguided, explorers, paths // 3),
        learner.sample(learner.mode(unguided), 16, paths // 3),
    )
    sample = max(tried, key=lambda own: own.level)
    if sample.level == -np.inf:
        return None
    for _ in range(LEARNING_ROUNDS):
        last, sample = sample, learner.sample(learner.moments(sample, logged), 16, paths)
        if not sample.level > last.level - 3 - 3 * min(last.variance, 1e4) ** 0.5:
            return None if last.anchor is unguided else last.anchor
        if sample.variance < 0.5 + 0.1 * units or abs(sample.level - last.level) < 2:
            break
    anchor = learner.moments(sample, logged)
    if learner.is_log_concave(anchor):
        return replace(learner.centred(anchor), defence=LIGHT_DEFENCE)
    # One path is a poor centre if the data leave the state in several modes.
    centred = learner.sample(learner.centred(anchor), 16, paths // 2)
    is_noisier = centred.variance > 2 * sample.variance + 0.1 * units
    falls_short = centred.level < sample.level - 1 - sample.variance**0.5
    return anchor if is_noisier or falls_short else centred.anchor


def starts(parts: Parts, stencil_plan: Plan, logged: np.ndarray, theta: np.ndarray) -> list[Anchor]:
    """A mode of the noise, with nominal spreads, and the learnt anchor if there may be more."""
    learner = _Learner(parts, stencil_plan, theta)
    mode = learner.mode(learner.unguided(logged))
    if not parts.layout.is_process or learner.is_log_concave(mode):
        return [mode]
    return [mode, *filter(None, [learn_reference(parts, stencil_plan, logged, theta)])]


class _Learner:
    def __init__(self, parts: Parts, stencil_plan: Plan, theta: np.ndarray) -> None:
        self.parts, self.stencil_plan, self.theta = parts, stencil_plan, theta
        self.frame, self.units = parts.frame, range(parts.layout.units)
        self.rng = np.random.default_rng(0)

    def unguided(self, logged: np.ndarray) -> Anchor:
        """With no spread there is no guide, and the filter runs the model's own transition."""
        steps, size = self.parts.layout.timeline.steps, self.frame.coordinates
        blank, floors = np.zeros((steps, size + self.frame.noises, 3)), np.full(size, -np.inf)
        return Anchor(self.theta, blank, logged, np.zeros((steps, size)), floors, 0)

    def filter(self, anchor: Anchor, particles: int) -> TwistedFilter:
        settings = Settings(particles, Method.TWISTED, anchor)
        run = TwistedFilter(self.parts, self.stencil_plan, settings, traces_all=True)
        run.program.fill(run.memory.env, self.theta)
        return run

    def sample(self, anchor: Anchor, particles: int, count: int) -> Sample:
        run, frame = self.filter(anchor, particles), self.frame
        rows = np.r_[frame.coordinate_rows, frame.noise : frame.noise + frame.noises]
        log_z, paths = [], []
        for seeds in self.rng.integers(2**63, size=(count, len(self.units))):
            factors = run.estimate(self.theta, seeds, self.units, with_path=True)
            if np.isfinite(total := factors.log_z.sum()):
                path = (
                    run.lineage(self.theta, seeds) if factors.lineage is None else factors.lineage
                )
                log_z.append(total)
                paths.append(path[:, rows])
        order = np.argsort(log_z)[::-1]
        return Sample(anchor, np.array(log_z)[order], np.array(paths)[order])

    def mode(self, unguided: Anchor) -> Anchor:
        """The most probable noise and its path, found from zero noise by plain derivatives."""
        size = self.frame.coordinates
        run = self.filter(replace(unguided, logged=np.zeros(size, bool)), 1)
        run.fit(self.units, 1, far=True)
        means = run.fitting.reference[..., MEAN]
        logged = unguided.logged & (means[:, :size] > 0).all(axis=0)
        means[:, np.flatnonzero(logged)] = np.log(means[:, np.flatnonzero(logged)])
        run = self.filter(
            anchor := replace(unguided, moments=unguided.moments.copy(), logged=logged), 1
        )
        for _ in range(SEARCH_STEPS):
            sizes = np.where(abs(means).max(axis=0) > 0, abs(means).max(axis=0), 1.0)
            spreads = NOMINAL * np.where(np.r_[logged, [True] * self.frame.noises], 1.0, sizes)
            positive = (means > 0).all(axis=0)
            anchor.moments[:] = _stacked(
                means, np.where(positive, spreads.clip(0, means / 2), spreads)
            )
            run.fitting.reference[:] = anchor.moments
            gain = run.fit(self.units, 1, far=True)
            means = run.fitting.reference[..., MEAN].copy()
            if not gain > 0.05 * len(self.units) ** 0.5:
                break
        anchor.moments[..., MEAN] = means
        return anchor

    def is_log_concave(self, anchor: Anchor) -> bool:
        """Whether the transition is linear, and the data's log density concave, far around it.

        The path then has one mode.
        """
        if not (self.parts.is_normal and self.parts.layout.is_process):
            return False
        run, moments, slopes = self.filter(anchor, 1), anchor.moments.copy(), []
        way = moments[..., SPREAD] * self.rng.normal(size=moments.shape[:2])
        for distance in PROBES:
            moments[..., MEAN] = anchor.moments[..., MEAN] + distance * way
            run.fit_from(moments, 0)
            by_kind = [own.coefficients[:, own.at.slopes :] for own in run.kinds]
            slopes.append(np.concatenate(by_kind, axis=None))
            if run.fitting.bent[0] or not np.allclose(slopes[-1], slopes[0], 1e-5, 1e-7):
                return False
        return True

    def centred(self, anchor: Anchor) -> Anchor:
        """Its mean freed from the chance of a few paths, and set to follow θ."""
        run = self.filter(anchor, 1)
        run.fit(self.units, 2)
        return replace(anchor, moments=run.fitting.reference, rounds=FOLLOWING_ROUNDS)

    @np.errstate(all="ignore")
    def moments(self, sample: Sample, logged: np.ndarray) -> Anchor:
        size, parts = self.frame.coordinates, self.parts
        # The path of a filter that has lost the data says nothing of where the state was.
        paths = sample.paths[: max((sample.log_z > sample.log_z[0] - 5 * len(self.units)).sum(), 4)]
        logged = logged & ((paths[..., :size] >= 0).all(axis=(0, 1)))
        paths = np.where(np.r_[logged, [False] * self.frame.noises], np.log(paths), paths)
        mean, spread = paths.mean(axis=0), paths.std(axis=0, ddof=1)
        whole = (paths[..., :size] == np.round(paths[..., :size])).all(axis=(0, 1))
        # A value that is certain at this θ may differ at another, and the guide must see that.
        varies = spread[:, :size] > 1e-12 * abs(mean[:, :size])
        nominal = NOMINAL * np.where(logged, 1.0, abs(mean[:, :size]))
        spread[:, :size] = np.where(varies, spread[:, :size], nominal)
        floors = np.full(size, -np.inf)
        if parts.noises != parts.gaussians:
            # Counts vary even where these few paths agree, and the stencil must not pass zero.
            counts = np.flatnonzero(whole & (paths[..., :size] >= 0).all(axis=(0, 1)))
            floors[counts] = 0.5
            mean[:, counts] = np.maximum(mean[:, counts], 0.5)
            spread[:, counts] = np.minimum(np.maximum(spread[:, counts], 0.5), mean[:, counts] / 2)
        else:  # These are labels, such as a regime, with nothing between them.
            labels = np.flatnonzero(whole)
            mean[:, labels], spread[:, labels], varies[:, labels] = np.round(mean[:, labels]), 0, 0
        for steps, gaussians in zip(
            parts.layout.timeline.steps_by_kind, parts.gaussians, strict=True
        ):
            mean[steps, size + gaussians :], spread[steps, size + gaussians :] = 0, 1
        return Anchor(self.theta, _stacked(mean, spread), logged, varies.astype(float), floors, 0)


@np.errstate(all="ignore")
def _stacked(mean: np.ndarray, spread: np.ndarray) -> np.ndarray:
    usable = (spread > 1e-12 * abs(mean)) & np.isfinite(spread)
    return np.stack([mean, np.where(usable, spread, 0), np.where(usable, 1 / spread, 0)], axis=-1)
