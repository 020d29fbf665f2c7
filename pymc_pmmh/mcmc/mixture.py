"""A heavy-tailed density fitted to draws: a mixture of Student-t distributions."""

import math
from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Self

import numpy as np
from arviz_stats.base import array_stats
from scipy.special import softmax

from pymc_pmmh.numerics import student

LOCAL_COMPONENTS, LOCAL_UP_TO = 6, 10
"""Components that follow skew, funnels and curved ridges, and the most dimensions that get them."""
DRAWS_PER_NUMBER = 6
"""Effective draws that each number in a local component needs, or it would fit their noise."""
GLOBAL_WEIGHT, SCOUT_WEIGHT = 0.3, 0.1


def effective_sizes(draws: np.ndarray) -> np.ndarray:
    """The bulk ESS of each column of one chain's draws."""
    sizes, moving = np.ones(draws.shape[1]), np.ptp(draws, axis=0) > 0
    if len(draws) >= 8 and moving.any():
        sizes[moving] = array_stats.ess(draws.T[moving, None], chain_axis=1, draw_axis=2)
    return np.clip(sizes, 1, len(draws))


def choose(weights: np.ndarray, rng: np.random.Generator) -> int:
    return bisect(list(accumulate(weights.tolist()[:-1])), rng.random())


def triangular(axes: np.ndarray) -> np.ndarray:
    """The Cholesky factor of `axes @ axes.T`. QR keeps the digits that squaring would lose."""
    root = np.linalg.qr(axes.T, mode="r").T
    return root * np.where(np.diag(root) < 0, -1, 1)


@dataclass(frozen=True, eq=False)
class Mixture:
    """The first component spans all the draws. Roots are lower triangular."""

    weights: np.ndarray
    means: np.ndarray
    roots: np.ndarray

    @classmethod
    def from_axes(cls, mean: np.ndarray, axes: np.ndarray) -> Self:
        return cls(np.ones(1), mean[None], triangular(axes)[None].copy())

    @classmethod
    def joined(cls, parts: Sequence[Self], masses: np.ndarray) -> Self:
        """A mixture of mixtures, each cut to its first component if room is short."""
        kept = slice(None if parts[0].room >= sum(len(own.weights) for own in parts) else 1)
        pairs = zip(parts, masses / masses.sum(), strict=True)
        return cls(
            np.concatenate([m * own.weights[kept] / own.weights[kept].sum() for own, m in pairs]),
            np.concatenate([own.means[kept] for own in parts]),
            np.concatenate([own.roots[kept] for own in parts]),
        )

    @property
    def size(self) -> int:
        return self.means.shape[1]

    @property
    def room(self) -> int:
        """The most components that can be stored."""
        return self._most_components(self.size)

    @cached_property
    def whiteners(self) -> np.ndarray:
        return np.linalg.inv(self.roots)

    @cached_property
    def _components(self) -> student.Components:
        # In many dimensions a heavy tail is mostly a miss, so the tail lightens with the size.
        nu, half = 6 + self.size // 5 * 2, self.size / 2
        constant = math.lgamma(nu / 2 + half) - math.lgamma(nu / 2) - half * math.log(nu * math.pi)
        peaks = constant + np.log(self.weights) - _log_volumes(self.roots)
        means, roots = np.ascontiguousarray(self.means), np.ascontiguousarray(self.roots)
        return student.Components(self.weights, means, roots, self.whiteners, peaks, nu)

    def draws(self, count: int, rng: np.random.Generator) -> np.ndarray:
        student.draw(self._components, _key(rng), new := np.empty((count, self.size)))
        return new

    def draw_antithetic(self, x: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, float]:
        """A draw opposite x, and the log of its Hastings ratio.

        In many dimensions that gains little, and a company of two makes it a plain draw.
        """
        points = np.empty((student.MOST_COMPANY if len(x) <= LOCAL_UP_TO else 2, len(x)))
        work = np.empty(len(self.weights))
        row, log_ratio = student.draw_antithetic(self._components, x, _key(rng), points, work)
        return points[row], log_ratio

    def at(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log density at each point, and each component's share of it."""
        out, shares = np.empty(len(points)), np.empty((len(points), len(self.weights)))
        student.log_densities(self._components, np.ascontiguousarray(points), out, shares)
        return out, shares

    def log_density(self, points: np.ndarray) -> np.ndarray:
        return self.at(points)[0]

    def refit(self, draws: np.ndarray, effective: np.ndarray, shrink: float = 1.0) -> Self:
        """Fit to draws whose columns have these effective sizes.

        The covariance stays near the present one, times `shrink` squared, by the share of their
        difference that sampling error would explain, as in Ledoit and Wolf's estimator.
        """
        size, mean, count = self.size, draws.mean(axis=0), float(effective.mean())
        white = (draws - mean) @ self.whiteners[0].T / shrink
        sample = white.T @ white / len(draws)
        kept = size * (size + 1) / count / (((sample - np.eye(size)) ** 2).sum() + 1e-300)
        kept = np.clip(kept, size / (size + 10 * count), max(0.5, 1 - 1 / size))
        values, axes = np.linalg.eigh(sample)
        values = np.maximum(values, 0.01) ** (1 - kept)
        turn = np.linalg.cholesky(axes * values @ axes.T)
        root = shrink * self.roots[0] @ turn
        # Local shape is learnt sooner than a slow chain crosses the posterior.
        count = max(count, np.diff(draws, axis=0).any(axis=1).sum() / (2 * size))
        affordable = int(count / _numbers(size) / DRAWS_PER_NUMBER)
        components = min(self._most_components(size) // 2, affordable)
        if components < 2:
            return type(self)(np.ones(1), mean[None], root[None])
        white = np.linalg.solve(turn, white.T).T
        weights, means, roots = _local_components(white, components, count)
        scout_means, scout_roots = _scouts(means, roots)
        return type(self)(
            np.r_[
                GLOBAL_WEIGHT,
                (1 - GLOBAL_WEIGHT - SCOUT_WEIGHT) * weights,
                np.full(components, SCOUT_WEIGHT / components),
            ],
            np.vstack([mean, mean + np.vstack([means, scout_means]) @ root.T]),
            np.vstack([root[None], root @ np.vstack([roots, scout_roots])]),
        )

    @staticmethod
    def _most_components(size: int) -> int:
        return 1 + 2 * LOCAL_COMPONENTS * (size <= LOCAL_UP_TO)

    def pack(self) -> np.ndarray:
        triangles = self.roots[:, *np.tril_indices(self.size)]
        rows = np.column_stack([self.weights, self.means, triangles])
        return np.pad(rows.ravel(), (0, self.packed_size(self.size) - rows.size))

    @classmethod
    def packed_size(cls, size: int) -> int:
        return cls._most_components(size) * _numbers(size)

    @classmethod
    def unpack(cls, numbers: np.ndarray, size: int) -> Self:
        rows = numbers.reshape(cls._most_components(size), -1)
        rows = rows[rows[:, 0] > 0]
        roots = np.zeros((len(rows), size, size))
        roots[:, *np.tril_indices(size)] = rows[:, 1 + size :]
        return cls(rows[:, 0].copy(), rows[:, 1 : 1 + size].copy(), roots)


def _numbers(size: int) -> int:
    """In one component: its weight, mean and root."""
    return (size + 1) * (size + 2) // 2


def _key(rng: np.random.Generator) -> int:
    return int(rng.random() * 2**53)  # `integers` is ten times as slow, and raw words may be short.


def _log_volumes(roots: np.ndarray) -> np.ndarray:
    return np.log(np.diagonal(roots, 0, 1, 2)).sum(axis=1)


def _local_components(
    white: np.ndarray, components: int, effective: float
) -> tuple[np.ndarray, ...]:
    """Expectation–maximisation on whitened draws, from slices along their skew."""
    white = white[:: len(white) // 2000 + 1]
    direction = (white**2).sum(axis=1) @ white
    slices = np.argsort(np.argsort(white @ direction)) * components // len(white)
    shares = np.eye(components)[:, slices]
    for _ in range(12):
        weights = shares.mean(axis=1) + 1e-9
        means = shares @ white / (len(white) * weights[:, None])
        gaps = white - means[:, None]
        scatters = (gaps * shares[..., None]).swapaxes(1, 2) @ gaps / len(white)
        # A few draws' worth of the pooled covariance keeps a small component from collapsing.
        prior = (white.shape[1] + 1) / effective
        pooled = scatters.sum(axis=0) + 1e-6 * np.eye(white.shape[1])
        roots = np.linalg.cholesky((scatters + prior * pooled) / (weights + prior)[:, None, None])
        distances = ((gaps @ np.linalg.inv(roots).swapaxes(1, 2)) ** 2).sum(axis=2)
        log_peaks = np.log(weights) - _log_volumes(roots)
        shares = softmax(log_peaks[:, None] - distances / 2, axis=0)
    return weights / weights.sum(), means, roots


def _scouts(means: np.ndarray, roots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each component, moved and stretched away from the centre along its own long axis.

    These reach round the bend of a ridge, or down a tail, to mass that the draws have not yet met.
    """
    covariances = roots @ roots.swapaxes(1, 2)
    reach = np.einsum("kij,kjl,kl->ki", covariances, covariances, means)
    reach /= np.linalg.norm(np.linalg.solve(roots, reach[..., None]), axis=1) + 1e-300
    stretched = 1.3 * covariances + 3 * reach[:, :, None] * reach[:, None]
    return means + 2 * reach, np.linalg.cholesky(stretched)
