"""Straightening a curved ridge, as when data fix a product of parameters but neither factor."""

from dataclasses import dataclass
from typing import Self

import numpy as np

KNOTS = 12
STIFFNESS = np.array([0.002, 0.06, 2.0])
"""The penalties on roughness to choose from. A stiff curve shows in few draws."""
MARGIN = 1.5
"""Standard deviations beyond the draws for which a curve goes on turning."""
LEAST_GAIN = 0.08
"""In the log volume of the draws, beyond what chance would give, for a map to be worth having."""


def _hats(knots: np.ndarray, at: np.ndarray) -> np.ndarray:
    """The weights that interpolate linearly between the knots, and extrapolate beyond them."""
    left = np.clip(knots.searchsorted(at) - 1, 0, KNOTS - 2)
    share, rows = (at - knots[left]) / np.diff(knots)[left], np.arange(len(at))
    weights = np.zeros((len(at), KNOTS))
    weights[rows, left], weights[rows, left + 1] = 1 - share, share
    return weights


@dataclass(frozen=True, eq=False)
class ShearMap:
    """Shifts a point by a piecewise linear function of how far it lies along the `driver`.

    No shift moves a point along the driver, so volumes do not change.
    """

    driver: np.ndarray
    knots: np.ndarray
    shifts: np.ndarray

    def shift(self, x: np.ndarray) -> np.ndarray:
        if x.ndim > 1:
            return _hats(self.knots, x @ self.driver) @ self.shifts
        knots, at = self.knots, self.driver.dot(x)  # The same, and far faster for one point.
        left = min(max(int(knots.searchsorted(at)) - 1, 0), KNOTS - 2)
        share = (at - knots[left]) / (knots[left + 1] - knots[left])
        return (1 - share) * self.shifts[left] + share * self.shifts[left + 1]

    def straighten(self, draws: np.ndarray) -> np.ndarray:
        return draws - self.shift(draws)

    @classmethod
    def fit(cls, draws: np.ndarray) -> Self | None:
        """The map that most shrinks the volume of the draws, if one shrinks it clearly.

        The driver is a coordinate, or the direction in which the coordinates trade off most.
        """
        count, size = draws.shape
        stays = np.diff(np.flatnonzero(np.r_[True, np.diff(draws, axis=0).any(axis=1), True]))
        if size < 2 or len(stays) < KNOTS * size or (np.ptp(draws, axis=0) == 0).any():
            return None
        effective = count**2 / stays.dot(stays)
        mean, scales = draws.mean(axis=0), draws.std(axis=0)
        centred = draws - mean
        white, root = np.linalg.qr(centred)
        long_axis = np.linalg.svd(root / scales)[2][0]
        drivers = np.vstack([np.eye(size), long_axis]) / scales
        drivers /= (centred @ drivers.T).std(axis=0)[:, None]
        curves = [_curve(white, centred @ driver, effective) for driver in drivers]
        best = int(np.argmax([gain for gain, _, _ in curves]))
        (gain, knots, shifts), driver = curves[best], drivers[best]
        return cls(driver, knots + mean @ driver, shifts @ root) if gain > LEAST_GAIN else None

    def pack(self) -> np.ndarray:
        return np.r_[self.driver, self.knots, self.shifts.ravel()]

    @staticmethod
    def packed_size(size: int) -> int:
        return size + KNOTS * (1 + size)

    @classmethod
    def unpack(cls, numbers: np.ndarray, size: int) -> Self | None:
        """None from zeros."""
        driver, knots, shifts = np.split(numbers, [size, size + KNOTS])
        return cls(driver, knots, shifts.reshape(KNOTS, size)) if driver.any() else None


def _curve(
    white: np.ndarray, at: np.ndarray, effective: float
) -> tuple[float, np.ndarray, np.ndarray]:
    """The gain, knots and shifts of a penalised spline in `at`, for orthonormal columns.

    Repeated draws all count: where a chain lingers, the ridge has left the proposal.
    """
    count, size = white.shape
    knots = np.sinh(
        np.linspace(np.arcsinh(at.min() - MARGIN), np.arcsinh(at.max() + MARGIN), KNOTS)
    )
    hats, gaps = _hats(knots, at), np.diff(knots)[:, None]
    # Penalties on turning, and on changes in it, carry the curve through stretches with few draws.
    turns = np.diff(np.diff(np.eye(KNOTS), axis=0) / gaps, axis=0)
    rough = np.vstack([turns / 2, np.diff(turns * 2 / (gaps[1:] + gaps[:-1]), axis=0)])
    gram, penalty = hats.T @ hats, count / effective * rough.T @ rough
    inverses = np.linalg.inv(gram + STIFFNESS[:, None, None] * penalty)
    # The straight part is left to the covariance.
    moments = hats.T @ (white - np.outer(at, at @ white / count))
    shifts = inverses @ moments
    left = np.eye(size) - shifts.mT @ moments - moments.T @ shifts + shifts.mT @ gram @ shifts
    freedom = np.trace(inverses @ gram, axis1=1, axis2=2) - 2
    gains = -np.linalg.slogdet(left)[1] / 2 - 2 * (1 + freedom) * (size - 1) / effective
    best = gains.argmax()
    return float(gains[best]), knots, shifts[best]
