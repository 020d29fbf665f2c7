"""Proposals for a block of the position: a random walk, mixed with independent Student-t draws."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy.linalg import solve_triangular


@dataclass(frozen=True, eq=False)
class Proposal:
    """A fit to the posterior, with a lower-triangular root of its covariance."""

    mean: np.ndarray
    root: np.ndarray
    step: float = 1.0
    """The random walk's step, relative to the best one for a Gaussian of this covariance."""
    share: float = 0.0
    """Of moves that are independent draws."""

    @classmethod
    def from_axes(cls, mean: np.ndarray, axes: np.ndarray) -> Self:
        """From any square root of the covariance. QR keeps the digits that squaring would lose."""
        root = np.linalg.qr(axes.T, mode="r").T
        return cls(mean, root * np.where(np.diag(root) < 0, -1, 1))

    @cached_property
    def whitener(self) -> np.ndarray:
        return solve_triangular(self.root, np.eye(len(self.mean)), lower=True)

    @cached_property
    def freedom(self) -> float:
        """In many dimensions a heavy tail is mostly a miss, so the tail lightens with the size."""
        return 4.0 + len(self.mean) / 2

    def _log_kernel(self, white: np.ndarray) -> float:
        return -(self.freedom + len(white)) / 2 * math.log1p(white.dot(white) / self.freedom)

    def draw(self, rng: np.random.Generator) -> tuple[np.ndarray, float]:
        """An independent draw, and its log density up to `log_normaliser`."""
        white = rng.standard_normal(len(self.mean)) * math.sqrt(
            self.freedom / rng.chisquare(self.freedom)
        )
        return self.mean + self.root.dot(white), self._log_kernel(white)

    @property
    def log_normaliser(self) -> float:
        size, nu = len(self.mean), self.freedom
        constant = (
            math.lgamma((nu + size) / 2) - math.lgamma(nu / 2) - size / 2 * math.log(nu * math.pi)
        )
        return constant - float(np.log(np.diag(self.root)).sum())

    def propose(
        self, current: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, float, bool]:
        """A new value, the log of its Hastings ratio, and whether it is an independent draw."""
        if rng.random() < self.share:
            new, log_density = self.draw(rng)
            return new, self._log_kernel(self.whitener.dot(current - self.mean)) - log_density, True
        length = self.step * 2.38 / math.sqrt(len(current) or 1)
        return current + self.root.dot(length * rng.standard_normal(len(current))), 0.0, False

    def refit(self, draws: np.ndarray, effective: float) -> Self:
        """Fit to draws worth `effective` independent ones, keeping what they cannot tell apart.

        The covariance shrinks to the present one by the share of their difference that sampling
        error would explain, as in Ledoit and Wolf's estimator.
        """
        size, mean = len(self.mean), draws.mean(axis=0)
        white = (draws - mean) @ self.whitener.T
        sample, target = white.T @ white / len(draws), min(self.step, 1.0) ** 2 * np.eye(size)
        error = (np.trace(sample) ** 2 + (sample**2).sum()) / effective
        kept = np.clip(
            error / (((sample - target) ** 2).sum() + 1e-300), size / (size + 10 * effective), 1
        )
        root = self.root @ np.linalg.cholesky(kept * target + (1 - kept) * sample)
        return replace(self, mean=mean, root=root, step=1.0)

    def pack(self) -> np.ndarray:
        return np.r_[self.step, self.share, self.mean, self.root[np.tril_indices(len(self.mean))]]

    @staticmethod
    def packed_size(size: int) -> int:
        return 2 + size * (size + 3) // 2

    @classmethod
    def unpack(cls, numbers: np.ndarray, size: int) -> Self:
        root = np.zeros((size, size))
        root[np.tril_indices(size)] = numbers[2 + size :]
        return cls(numbers[2 : 2 + size], root, float(numbers[0]), float(numbers[1]))
