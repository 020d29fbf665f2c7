"""Fitting the surrogate to gradients of the log likelihood, by least squares.

A point gives a slope in every feature, so a few points for each feature fix the whole quadratic.
"""

from collections import defaultdict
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


class _Design:
    """Weighted points in z, on which each feature's slope is regressed."""

    def __init__(self, z: np.ndarray, weights: np.ndarray, slopes: np.ndarray) -> None:
        self.z, self.weights, self.linear = z, weights, z * weights
        self.gram = self.linear @ self.linear.T + 1e-10 * len(weights) * np.eye(len(z))
        self.projection = solver(self.gram.copy(), 0)(self.linear).T
        self.precisions = 1 / (self.apart(slopes).var(axis=1) + 1e-3)

    def apart(self, columns: np.ndarray) -> np.ndarray:
        """What a linear function leaves of them."""
        return columns - columns @ self.projection @ self.linear

    def quadratic(self, slopes: np.ndarray, sparse: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Its slope and curvature. If `sparse`, only the clear products of features are fitted."""
        fitted, size = slopes @ self.projection, len(slopes)
        if sparse:
            spare = max(len(self.weights) - size, 1)
            noise = (self.apart(slopes) ** 2).sum(axis=1) / spare + 1e-12
            scores = fitted / np.sqrt(np.outer(noise, (self.projection**2).sum(axis=0)))
            is_clear = abs(scores[:, :-1] + scores[:, :-1].T) > CLEARLY * np.sqrt(2)
            moments, fitted = slopes @ self.linear.T, np.zeros_like(fitted)
            for i, kept in enumerate(np.c_[is_clear | np.eye(size, dtype=bool), [True] * size]):
                fitted[i, kept] = np.linalg.solve(self.gram[np.ix_(kept, kept)], moments[i, kept])
        # Two features' slopes tell of their product. The better fitted one counts for more.
        weighted = fitted[:, :-1] * self.precisions[:, None]
        return fitted[:, -1], -(weighted + weighted.T) / np.add.outer(*[self.precisions] * 2)


def fit_to_gradients(
    features: np.ndarray, values: np.ndarray, slopes: np.ndarray, weights: np.ndarray,
    warps: np.ndarray, bends: bool,
) -> Surrogate:  # fmt: skip
    """Unless it `bends`, it has no terms above the second degree."""
    size, typical = features.shape[1], weights >= 0.5
    blank, z = standardised(features, typical, warps)
    slopes = (slopes / blank.scale / np.exp(blank.warp * (features - blank.centre))).T * weights
    design, monomials, coefficients = _Design(z, weights, slopes), padded([], size), np.zeros(0)

    def closest(slopes: np.ndarray, values: np.ndarray) -> tuple[Polynomial, np.ndarray]:
        """With the sparse or the dense quadratic, whichever the values bear out, and its errors."""
        tried = []
        for sparse in (False, True):
            fitted = Polynomial(*design.quadratic(slopes, sparse), monomials, coefficients)
            errors = values - fitted.at(z)
            tried.append((fitted, (errors - np.average(errors, weights=weights**2)) * weights))
        return min(tried, key=lambda own: own[1].var())

    fitted, _ = closest(slopes, values)
    concave = fitted.concave(z[:, typical])
    if (room := min(size * (2 * typical.sum() - 3 * size) // 24, MOST_MONOMIALS)) > 0 and bends:
        blank.scaling[:], scaled = _scaling(design, concave[1], slopes)
        monomials, coefficients, higher = _higher_terms(design, concave[1], slopes - scaled, room)
        bowl = scaled_bowl(blank.scaling, concave[1], z)
        fitted, errors = closest(slopes - scaled - higher, values - bowl)
        # An approximate gradient may be biased. Stein's factor spares a true one.
        noise = design.apart(errors).var() * size / (len(errors) - size)
        tilt = errors @ design.projection
        fitted.linear[:] += tilt[:-1] * max(1 - noise / ((tilt @ design.linear).var() + 1e-300), 0)
    return fitted.beyond(blank, concave, z[:, typical])


def _scaling(
    design: _Design, curvature: np.ndarray, slopes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """How a few features, such as a variance, scale the whole curvature, and the slopes of that."""
    z, precisions, scaling = design.z[:-1], design.precisions[:, None], np.zeros(len(slopes))
    pulls, weighted = curvature @ z * design.weights, design.apart(slopes) * precisions
    bowl = (pulls * z).sum(axis=0) / 2
    chosen = np.argsort(-abs(z @ (weighted * pulls).sum(axis=0) + weighted @ bowl))[:SCALINGS]
    columns = z[chosen, None] * pulls
    columns[np.arange(len(chosen)), chosen] += bowl
    own = (design.apart(columns) * np.sqrt(precisions)).reshape(len(chosen), -1)
    scaling[chosen] = solver(own @ own.T, 1.0)((columns * weighted).sum(axis=(1, 2)))
    return scaling, np.tensordot(scaling[chosen], columns, 1)


def _higher_terms(
    design: _Design, curvature: np.ndarray, slopes: np.ndarray, room: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Monomials that grow from the strongest products, their coefficients, and their slopes."""
    first, second = np.triu_indices(size := len(slopes))
    strongest = np.argsort(-abs(curvature[first, second]))[: 300 + 3 * size]
    seeds: Monomials = [*zip(first[strongest].tolist(), second[strongest].tolist(), strict=True)]
    seeds += [(i,) * degree for i in range(size) for degree in (2, 3)]
    monomials: Monomials = []
    coefficients, higher, left = np.zeros(0), np.zeros_like(slopes), design.apart(slopes)
    for _ in range(PASSES - 1):
        monomials = [*compress(monomials, coefficients**2 > SLIGHT / 10)]
        tried = [*dict.fromkeys(seeds + [own for own in monomials if len(own) == 3])]
        columns = columns_of(design.z, tried, design.weights)
        found = _promising(tried, columns, left - design.apart(higher))
        monomials = [*dict.fromkeys(monomials + found)][: (room + len(monomials)) // 2]
        coefficients, higher = _least_squares(design, monomials, left)
    return padded(monomials, size), coefficients, higher


def _promising(seeds: Monomials, columns: np.ndarray, residuals: np.ndarray) -> Monomials:
    """A seed that follows what is left of a feature's slope, times that feature. The best first."""
    count, noise = columns.shape[1], residuals.var(axis=1)
    explained = (columns @ residuals.T / count) ** 2 / (columns.var(axis=1)[:, None] + 1e-300)
    rows, features = np.nonzero(explained > SLIGHT + CLEARLY**2 * noise / count)
    best = np.argsort(-(explained / (noise + 1e-3))[rows, features])[: 3 * MOST_MONOMIALS]
    return [tuple(sorted((*seeds[rows[k]], int(features[k])))) for k in best]


def _least_squares(
    design: _Design, monomials: Monomials, left: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The monomials' coefficients, and the slopes that they give."""
    lowered: dict[tuple[int, ...], int] = {}
    terms = defaultdict(list)
    for place, own in enumerate(monomials):
        for i in set(own):
            without = own[: own.index(i)] + own[own.index(i) + 1 :]
            terms[i].append((place, lowered.setdefault(without, len(lowered)), own.count(i)))
    columns, precisions = columns_of(design.z, [*lowered], design.weights), design.precisions
    bare = design.apart(columns)
    gram, pull = np.zeros((len(monomials),) * 2), np.zeros(len(monomials))
    entries = {i: np.transpose(own) for i, own in terms.items()}
    for i, (places, rows, powers) in entries.items():
        derivatives = bare[rows] * powers[:, None]
        gram[np.ix_(places, places)] += precisions[i] * (derivatives @ derivatives.T)
        pull[places] += precisions[i] * (derivatives @ left[i])
    coefficients, slopes = solver(gram, precisions.min())(pull), np.zeros_like(left)
    for i, (places, rows, powers) in entries.items():
        slopes[i] = coefficients[places] * powers @ columns[rows]
    return coefficients, slopes
