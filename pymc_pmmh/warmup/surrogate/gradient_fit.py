"""Fitting the surrogate to gradients of the log likelihood, by least squares.

A point gives a slope in every feature, so a few points for each feature fix the whole quadratic.
"""

from collections import defaultdict
from itertools import compress

import numpy as np

from pymc_pmmh.mcmc.surrogate import Surrogate
from pymc_pmmh.warmup.constants import CLEARLY, MOST_MONOMIALS, PASSES, SLIGHT
from pymc_pmmh.warmup.surrogate.polynomial import (
    Monomials,
    Polynomial,
    columns_of,
    padded,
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
    features: np.ndarray, slopes: np.ndarray, weights: np.ndarray, warps: np.ndarray, bends: bool
) -> Surrogate:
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

    first, second = np.triu_indices(size)
    strongest = np.argsort(-abs(quadratic(slopes)[1][first, second]))[:MOST_MONOMIALS]
    pairs: set[tuple[int, ...]] = {
        *zip(first[strongest].tolist(), second[strongest].tolist(), strict=True)
    }
    pairs |= {(i,) * degree for i in range(size) for degree in (2, 3)}
    room = min(size * (typical.sum() - 1.5 * size) // 12, MOST_MONOMIALS)
    monomials: Monomials = []
    coefficients, higher = np.zeros(0), np.zeros_like(slopes)
    for passes_left in range(PASSES * (bends and room > 0), 0, -1):
        if passes_left > 1:
            seeds = sorted(pairs | {own for own in monomials if len(own) == 3})
            found = _promising(seeds, apart(columns_of(z, seeds, weights)), left - apart(higher))
            monomials = [*dict.fromkeys(monomials + found)][: int(room + len(monomials)) // 2]
        terms = _derivatives(monomials)
        columns = {i: columns_of(z, own, weights) * powers for i, (_, own, powers) in terms.items()}
        gram, pull = np.zeros((len(monomials),) * 2), np.zeros(len(monomials))
        for i, (places, *_) in terms.items():
            own = apart(columns[i])
            gram[np.ix_(places, places)] += precisions[i] * own @ own.T
            pull[places] += precisions[i] * own @ left[i]
        coefficients = solver(gram, precisions.min())(pull) if monomials else pull
        higher[:] = 0
        for i, (places, *_) in terms.items():
            higher[i] = coefficients[places] @ columns[i]
        if passes_left > 1:
            kept = coefficients**2 > SLIGHT / 10
            monomials = [*compress(monomials, kept)]
    fitted = Polynomial(*quadratic(slopes - higher), padded(monomials, size), coefficients)
    return fitted.beyond(blank, fitted.concave(z[:, typical]), z[:, typical])


def _promising(seeds: Monomials, columns: np.ndarray, residuals: np.ndarray) -> Monomials:
    """A seed that follows what is left of a feature's slope, times that feature. The best first."""
    explained = (columns @ residuals.T) ** 2 / ((columns**2).sum(axis=1)[:, None] + 1e-300)
    explained /= (count := columns.shape[1])
    rows, features = np.nonzero(explained > SLIGHT + CLEARLY**2 * residuals.var(axis=1) / count)
    order = np.argsort(-(explained / (residuals.var(axis=1) + 1e-3))[rows, features])
    best = order[: 3 * MOST_MONOMIALS]
    return [tuple(sorted((*seeds[rows[k]], int(features[k])))) for k in best]


def _derivatives(monomials: Monomials) -> dict[int, tuple[list[int], Monomials, np.ndarray]]:
    """For each feature: which monomials have it, what they are without it, and its power."""
    found = defaultdict(list)
    for place, own in enumerate(monomials):
        for i in set(own):
            found[i].append((place, own[: own.index(i)] + own[own.index(i) + 1 :], own.count(i)))
    return {
        i: ([own[0] for own in rows], [own[1] for own in rows], np.array([own[2:] for own in rows]))
        for i, rows in found.items()
    }
