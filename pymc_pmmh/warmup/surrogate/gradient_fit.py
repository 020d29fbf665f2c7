"""Fitting the surrogate to gradients of the log likelihood, by least squares.

A point gives a slope in every feature, so a few points for each feature fix the whole quadratic.
"""

from collections import defaultdict
from collections.abc import Callable
from itertools import compress

import numpy as np

from pymc_pmmh.mcmc.surrogate import Surrogate
from pymc_pmmh.warmup.constants import CLEARLY, MOST_MONOMIALS, PASSES, SCALINGS, SLIGHT
from pymc_pmmh.warmup.surrogate.polynomial import (
    Monomials,
    Polynomial,
    columns_of,
    padded,
    scaled_bowl,
    solver,
    standardised,
)


def local_quadratic(features: np.ndarray, slopes: np.ndarray) -> Surrogate:
    """From a cloud of points so tight that the slopes are linear in them."""
    blank, z = standardised(features, np.ones(len(features), bool), None)
    fitted = solver(z @ z.T, 1e-10)(z @ (slopes / blank.scale))
    values, axes = np.linalg.eigh((fitted[:-1] + fitted[:-1].T) / 2)
    return blank._replace(linear=fitted[-1:].copy(), curvature=(axes * abs(values) @ axes.T)[None])


def fit_to_gradients(
    features: np.ndarray, values: np.ndarray, slopes: np.ndarray, weights: np.ndarray,
    warps: np.ndarray, bends: bool,
) -> Surrogate:  # fmt: skip
    """Unless it `bends`, it has no terms above the second degree."""
    (count, size), typical = features.shape, weights >= 0.5
    blank, z = standardised(features, typical, warps)
    slopes = (slopes / blank.scale / np.exp(blank.warp * (features - blank.centre))).T * weights
    linear = z * weights
    projection = solver(linear @ linear.T, 1e-10 * count)(linear).T

    def apart(columns: np.ndarray) -> np.ndarray:
        """What a linear function leaves of them."""
        return columns - columns @ projection @ linear

    left = apart(slopes)
    precisions = 1 / (left.var(axis=1) + 1e-3)

    def quadratic(of: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Two features' slopes tell of their product. The better fitted one counts for more."""
        fitted = of @ projection
        weighted = fitted[:, :-1] * precisions[:, None]
        return fitted[:, -1], -(weighted + weighted.T) / (precisions + precisions[:, None])

    plain = Polynomial(*quadratic(slopes), padded([], size), np.zeros(0))
    concave, coefficients = plain.concave(z[:, typical]), np.zeros(0)
    monomials: Monomials = []
    room = min(size * (2 * typical.sum() - 3 * size) // 24, MOST_MONOMIALS) * bends
    if room > 0:
        blank.scaling[:], scaled = _scaling(z[:-1], concave[1], weights, precisions, left, apart)
        slopes, left = slopes - scaled, left - apart(scaled)
        first, second = np.triu_indices(size)
        strongest = np.argsort(-abs(plain.curvature[first, second]))[: 300 + 3 * size]
        seeds: Monomials = [
            *zip(first[strongest].tolist(), second[strongest].tolist(), strict=True)
        ]
        seeds += [(i,) * degree for i in range(size) for degree in (2, 3)]
        higher = np.zeros_like(slopes)
        for _ in range(PASSES - 1):
            monomials = [*compress(monomials, coefficients**2 > SLIGHT / 10)]
            tried = [*dict.fromkeys(seeds + [own for own in monomials if len(own) == 3])]
            found = _promising(tried, columns_of(z, tried, weights), left - apart(higher))
            monomials = [*dict.fromkeys(monomials + found)][: (room + len(monomials)) // 2]
            coefficients, higher = _least_squares(monomials, z, weights, precisions, left, apart)
        slopes = slopes - higher
    fitted = Polynomial(*quadratic(slopes), padded(monomials, size), coefficients)
    if room > 0:  # An approximate gradient may be biased. Stein's factor spares a true one.
        errors = values - fitted.at(z) - scaled_bowl(blank.scaling, concave[1], z)
        errors = (errors - np.average(errors, weights=weights**2)) * weights
        noise, tilt = apart(errors).var() * size / (count - size), errors @ projection
        fitted.linear[:] += tilt[:-1] * max(1 - noise / ((tilt @ linear).var() + 1e-300), 0)
    return fitted.beyond(blank, concave, z[:, typical])


type Apart = Callable[[np.ndarray], np.ndarray]


def _scaling(
    z: np.ndarray, curvature: np.ndarray, weights: np.ndarray, precisions: np.ndarray,
    left: np.ndarray, apart: Apart,
) -> tuple[np.ndarray, np.ndarray]:  # fmt: skip
    """How a few features, such as a variance, scale the whole curvature, and the slopes of that."""
    pulls, scaling = curvature @ z * weights, np.zeros(len(z))
    bowl, weighted = (pulls * z).sum(axis=0) / 2, left * precisions[:, None]
    chosen = np.argsort(-abs(z @ (weighted * pulls).sum(axis=0) + weighted @ bowl))[:SCALINGS]
    columns = z[chosen, None] * pulls
    columns[np.arange(len(chosen)), chosen] += bowl
    own = (apart(columns) * np.sqrt(precisions)[:, None]).reshape(len(chosen), -1)
    scaling[chosen] = solver(own @ own.T, 1.0)((columns * weighted).sum(axis=(1, 2)))
    return scaling, np.tensordot(scaling[chosen], columns, 1)


def _promising(seeds: Monomials, columns: np.ndarray, residuals: np.ndarray) -> Monomials:
    """A seed that follows what is left of a feature's slope, times that feature. The best first."""
    count, noise = columns.shape[1], residuals.var(axis=1)
    explained = (columns @ residuals.T / count) ** 2 / (columns.var(axis=1)[:, None] + 1e-300)
    rows, features = np.nonzero(explained > SLIGHT + CLEARLY**2 * noise / count)
    best = np.argsort(-(explained / (noise + 1e-3))[rows, features])[: 3 * MOST_MONOMIALS]
    return [tuple(sorted((*seeds[rows[k]], int(features[k])))) for k in best]


def _least_squares(
    monomials: Monomials, z: np.ndarray, weights: np.ndarray, precisions: np.ndarray,
    left: np.ndarray, apart: Apart,
) -> tuple[np.ndarray, np.ndarray]:  # fmt: skip
    """The monomials' coefficients, and the slopes that they give."""
    lowered: dict[tuple[int, ...], int] = {}
    terms = defaultdict(list)
    for place, own in enumerate(monomials):
        for i in set(own):
            without = own[: own.index(i)] + own[own.index(i) + 1 :]
            terms[i].append((place, lowered.setdefault(without, len(lowered)), own.count(i)))
    bare = apart(columns := columns_of(z, [*lowered], weights))
    gram, pull = np.zeros((len(monomials),) * 2), np.zeros(len(monomials))
    for i, (places, rows, powers) in (
        entries := {i: np.transpose(terms[i]) for i in terms}
    ).items():
        derivatives = bare[rows] * powers[:, None]
        gram[np.ix_(places, places)] += precisions[i] * (derivatives @ derivatives.T)
        pull[places] += precisions[i] * (derivatives @ left[i])
    coefficients, slopes = solver(gram, precisions.min())(pull), np.zeros_like(left)
    for i, (places, rows, powers) in entries.items():
        slopes[i] = coefficients[places] * powers @ columns[rows]
    return coefficients, slopes
