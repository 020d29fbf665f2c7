"""A polynomial that stands for the log likelihood in proposals. It is never used to accept."""

import math
from typing import NamedTuple

import numpy as np

from pymc_pmmh.numerics.matrices import combine
from pymc_pmmh.numerics.native import entry


class Surrogate(NamedTuple):
    """In z, the features standardised: a concave quadratic, plus a bounded correction.

    The correction is a polynomial of degree four. Without its bounds, it would have false peaks
    wherever no estimate was made.
    """

    centre: np.ndarray
    warp: np.ndarray  # z is (exp(warp × (feature − centre)) − 1) / warp, less `offset`, scaled.
    offset: np.ndarray
    scale: np.ndarray
    linear: np.ndarray  # A row for the quadratic, and one for any correction.
    curvature: np.ndarray  # Minus the Hessian at zero, likewise.
    factors: np.ndarray  # Of each further monomial. One past the last feature stands for 1.
    coefficients: np.ndarray
    scaling: np.ndarray  # The correction also has `scaling @ z` times the quadratic's z'Cz / 2.
    bounds: np.ndarray  # Low and high, and how much further it may go as it levels off.


def flat(size: int, monomials: int = 0) -> Surrogate:
    """One that is zero everywhere."""
    zeros, factors = np.zeros(size), np.zeros((monomials, 4), np.uint32)
    polynomial = np.zeros((2, size)), np.zeros((2, size, size)), factors, np.zeros(monomials)
    return Surrogate(zeros, zeros, zeros, np.ones(size), *polynomial, zeros.copy(), np.zeros(3))


@entry
def evaluate(s: Surrogate, features: np.ndarray, gradient: np.ndarray, work: np.ndarray) -> float:
    """The value, and the gradient in the features. `work` has five rows, each one longer."""
    size = len(features)
    z, slopes, stretch, pulls = work[0], work[1], work[2], work[3:]
    z[size] = 1.0
    for i in range(size):
        away, stretch[i], gradient[i] = features[i] - s.centre[i], s.scale[i], 0.0
        if s.warp[i] != 0.0:
            away = math.expm1(s.warp[i] * away) / s.warp[i]
            stretch[i] *= 1.0 + s.warp[i] * away
        z[i] = (away - s.offset[i]) * s.scale[i]
    total = 0.0
    for part in range(len(s.linear)):
        pull = pulls[part]
        combine(s.curvature[part], z, pull)
        value = 0.0
        for i in range(size):
            value += (s.linear[part, i] - 0.5 * pull[i]) * z[i]
            slopes[i] = s.linear[part, i] - pull[i]
        if part:
            bowl = factor = 0.0
            for i in range(size):
                bowl += 0.5 * pulls[0, i] * z[i]
                factor += s.scaling[i] * z[i]
            value += bowl * factor
            for i in range(size):
                slopes[i] += bowl * s.scaling[i] + factor * pulls[0, i]
        for n in range(len(s.coefficients) * part):
            a, b, c, d = s.factors[n, 0], s.factors[n, 1], s.factors[n, 2], s.factors[n, 3]
            first, second = s.coefficients[n] * z[a] * z[b], s.coefficients[n] * z[c] * z[d]
            value += first * z[c] * z[d]
            slopes[a] += second * z[b]
            slopes[b] += second * z[a]
            slopes[c] += first * z[d]
            slopes[d] += first * z[c]
        inside = min(max(value, s.bounds[0]), s.bounds[1]) if part else value
        beyond = math.tanh((value - inside) / s.bounds[2]) if value != inside else 0.0
        total += inside + s.bounds[2] * beyond
        for i in range(size):
            gradient[i] += slopes[i] * stretch[i] * (1.0 - beyond * beyond)
    return total
