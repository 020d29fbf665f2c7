"""Straightening a curved ridge, as when data fix a product of parameters but neither factor."""

from dataclasses import dataclass
from typing import Self

import numpy as np

KNOTS = 12


def _hats(knots: np.ndarray, at: np.ndarray) -> np.ndarray:
    """The weights that interpolate linearly between the knots, and extrapolate beyond them."""
    left = np.clip(knots.searchsorted(at) - 1, 0, KNOTS - 2)
    share, rows = (at - knots[left]) / np.diff(knots)[left], np.arange(len(at))
    weights = np.zeros((len(at), KNOTS))
    weights[rows, left], weights[rows, left + 1] = 1 - share, share
    return weights


@dataclass(frozen=True, eq=False)
class Bend:
    """Shifts the other coordinates by a piecewise linear function of one. Volumes do not change."""

    driver: int
    knots: np.ndarray
    shifts: np.ndarray

    def shift(self, x: np.ndarray) -> np.ndarray:
        knots, at = self.knots, x[self.driver]
        left = min(max(int(knots.searchsorted(at)) - 1, 0), KNOTS - 2)
        share = (at - knots[left]) / (knots[left + 1] - knots[left])
        return (1 - share) * self.shifts[left] + share * self.shifts[left + 1]

    def straighten(self, draws: np.ndarray) -> np.ndarray:
        return draws - _hats(self.knots, draws[:, self.driver]) @ self.shifts

    @classmethod
    def fit(cls, draws: np.ndarray) -> Self | None:
        """The bend that most shrinks the volume of the draws, if one shrinks it clearly."""
        draws = np.unique(draws, axis=0)
        count, size = draws.shape
        if size < 2 or count < KNOTS * size or (np.ptp(draws, axis=0) == 0).any():
            return None
        draws = draws - (mean := draws.mean(axis=0))
        roughness = np.diff(np.eye(KNOTS), 2, axis=0)
        best, least = None, _log_volume(draws) - 0.1 - 2 * KNOTS * size / count
        for driver, at in enumerate(draws.T):
            knots = np.linspace(at.min(), at.max(), KNOTS)
            hats = _hats(knots, at)
            # The penalty on roughness carries the curve through stretches with few draws.
            curve = np.linalg.solve(hats.T @ hats + roughness.T @ roughness, hats.T @ draws)
            shifts = curve - np.outer(
                knots, at @ draws / at.dot(at)
            )  # The covariance has the slope.
            shifts[:, driver] = 0
            if (volume := _log_volume(draws - hats @ shifts)) < least:
                best, least = cls(driver, knots + mean[driver], shifts), volume
        return best

    def pack(self) -> np.ndarray:
        return np.r_[self.driver + 1, self.knots, self.shifts.ravel()]

    @staticmethod
    def packed_size(size: int) -> int:
        return 1 + KNOTS * (1 + size)

    @classmethod
    def unpack(cls, numbers: np.ndarray) -> Self | None:
        """None from zeros."""
        shifts = numbers[1 + KNOTS :].reshape(KNOTS, -1)
        return cls(int(numbers[0]) - 1, numbers[1 : 1 + KNOTS], shifts) if numbers[0] else None


def _log_volume(draws: np.ndarray) -> float:
    return float(np.log(abs(np.diag(np.linalg.qr(draws, mode="r"))) + 1e-300).sum())
