"""Proposals for a block of the position: a random walk, mixed with independent draws."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from pymc_pmmh.mcmc.mixture import Mixture, choose, effective_sizes, triangular
from pymc_pmmh.mcmc.shear import ShearMap

FAR_SHARE, STRETCH, MOST_RAYS = 0.18, 4, 20
"""The share of exploring draws that go far, by how many sds, and in how many directions."""


@dataclass(frozen=True, eq=False)
class Proposal:
    fit: Mixture
    """To the straightened posterior. Independent draws come from it; the walk takes its shapes."""
    shear: ShearMap | None = None
    step: float = 1.0
    """The walk's step, relative to the best one for a Gaussian of that shape."""
    share: float = 0.0
    """Of moves that are independent draws."""

    @cached_property
    def _walks(self) -> np.ndarray:
        return self.fit.roots * (self.step * 2.38 / math.sqrt(self.fit.size or 1))

    def shift(self, points: np.ndarray) -> np.ndarray | float:
        """By which the shear map moves one point or several, before it or after."""
        return self.shear.shift(points) if self.shear else 0.0

    def draws(self, count: int, rng: np.random.Generator) -> np.ndarray:
        straight = self.fit.draws(count, rng)
        return straight + self.shift(straight)

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """Of independent draws."""
        return self.fit.log_density(points - self.shift(points))

    def propose(
        self, current: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, float, bool]:
        """A new value, the log of its Hastings ratio, and whether it is an independent draw."""
        current = current - self.shift(current)
        if rng.random() < self.share:
            # Landing on the opposite side offsets the correlation that rejections bring.
            new, log_ratio = self.fit.draw_antithetic(current, rng)
            return new + self.shift(new), log_ratio, True
        # The walk takes the shape of a component that covers this place. The ratio allows for it.
        here = self.fit.at(current[None])[1][0]
        k = choose(here, rng)
        new = current + self._walks[k].dot(rng.standard_normal(len(current)))
        there = self.fit.at(new[None])[1][0, k]
        return new + self.shift(new), math.log(there / here[k]) if there > 0 else -np.inf, False

    def step_in(self, free: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """A symmetric step of the `free` coordinates, in the fit's shape given the others."""
        root = np.linalg.qr(self.fit.whiteners[0][:, free], mode="r")
        return np.linalg.solve(root, rng.normal(0, 2.38 / math.sqrt(len(root)), len(root)))

    def scaled(self, factor: float) -> Self:
        return replace(self, fit=replace(self.fit, roots=self.fit.roots * factor))

    def widened(self, factor: float) -> Self:
        """For exploring: wider all round, and now and then far wider along one coordinate."""
        if not (size := self.fit.size):
            return self
        fit = self.scaled(factor ** min(3 / size, 1)).fit
        root = fit.roots[0]
        rays = np.array_split(np.diag(np.linalg.norm(root, axis=1)), min(size, MOST_RAYS))
        if self.shear:
            white = root.T @ self.shear.driver
            rays += [(root @ white / np.linalg.norm(white) / 2)[None]] * len(rays)
        roots = [triangular(np.hstack([root, STRETCH * own.T])) for own in rays]
        weights = np.r_[(1 - FAR_SHARE) * fit.weights, np.full(len(rays), FAR_SHARE / len(rays))]
        means = np.vstack([fit.means, np.tile(fit.means[0], (len(rays), 1))])
        return replace(self, fit=Mixture(weights, means, np.vstack([fit.roots, roots])))

    def refit(
        self, draws: np.ndarray, effective: np.ndarray | None = None, may_shear: bool = True
    ) -> Self:
        """Fit to a chain's draws, or to others whose columns have the `effective` sizes."""
        shear = ShearMap.fit(draws) if may_shear else None
        draws = draws if shear is None else shear.straighten(draws)
        effective = effective_sizes(draws) if effective is None else effective
        # A walk that had to shorten its step, and still got nowhere, was fitted too wide.
        stalled, step = effective.max() < 2 * self.fit.size, min(self.step, 1.0)
        fit = self.fit.refit(draws, effective, shrink=step if stalled else 1.0)
        return replace(self, fit=fit, shear=shear, step=1.0 if stalled else step)

    def pack(self) -> np.ndarray:
        shear = self.shear.pack() if self.shear else np.zeros(ShearMap.packed_size(self.fit.size))
        return np.r_[self.step, self.share, shear, self.fit.pack()]

    @staticmethod
    def packed_size(size: int) -> int:
        return 2 + ShearMap.packed_size(size) + Mixture.packed_size(size)

    @classmethod
    def unpack(cls, numbers: np.ndarray, size: int) -> Self:
        (step, share), shear, fit = np.split(numbers, [2, 2 + ShearMap.packed_size(size)])
        return cls(
            Mixture.unpack(fit, size), ShearMap.unpack(shear, size), float(step), float(share)
        )
