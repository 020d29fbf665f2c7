"""Fitting the surrogate likelihood to the record of estimates, by least squares.

A unit that reads few features is fitted in those alone. So a panel, or a model with an effect for
each of many groups, needs about as many estimates as one of its units would.
"""

from collections.abc import Iterator, Sequence
from itertools import combinations_with_replacement, compress, islice
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from pymc_pmmh.mcmc.surrogate import Surrogate
from pymc_pmmh.warmup.constants import MOST_NEW, PASSES, SIGNIFICANT, SLIGHT
from pymc_pmmh.warmup.surrogate.polynomial import (
    Monomials,
    Polynomial,
    columns_of,
    padded,
    scaled_bowl,
    solver,
    standardised,
)


class Groups(NamedTuple):
    """The features that any unit may read, and sets of units with further features of their own."""

    shared: list[int]
    local: list[list[int]]
    members: csr_array  # By unit and group.

    @property
    def size(self) -> int:
        """The most features that one group reads."""
        return len(self.shared) + max(map(len, self.local), default=0)

    @property
    def terms(self) -> int:
        """The coefficients in the largest quadratic that one set of estimates must fix."""
        return (self.size + 1) * (self.size + 2) // 2


def find_groups(reads: np.ndarray) -> Groups:
    """From which features each unit reads. The most read are shared, as many as serves best."""
    order = np.argsort(-reads.sum(axis=0), kind="stable")
    count, best = len(order), (len(order), len(order), np.zeros(0, int))
    together = reads.T.astype(np.float32) @ reads.astype(np.float32) > 0
    for shared in range(count):
        if shared + 1 >= best[0]:
            break
        rest = order[shared:]
        labels = connected_components(together[np.ix_(rest, rest)])[1]
        if labels.max() and (size := shared + int(np.bincount(labels).max())) < best[0]:
            best = size, shared, labels
    _, shared, labels = best
    local = [order[shared:][labels == label].tolist() for label in np.unique(labels)]
    members = np.array([reads[:, own].any(axis=1) for own in local], float).reshape(-1, len(reads))
    return Groups(sorted(order[:shared].tolist()), local, csr_array(members.T))


def _promising(
    z: np.ndarray,
    monomials: Monomials,
    columns: np.ndarray,
    by: list[int],
    residual: np.ndarray,
    least: float,
) -> Iterator[tuple[int, ...]]:
    """These monomials times a feature or its square, by how well they follow a residual."""
    powers = np.vstack([z[by], z[by] ** 2 - 1]) * residual
    scores = abs(columns @ powers.T) / np.sqrt(np.einsum("ij,ij->i", columns, columns))[:, None]
    scores /= np.sqrt((powers**2).mean(axis=1)) + 1e-300
    rows, places = np.nonzero(scores > least)
    for k in np.argsort(-scores[rows, places]):
        power, feature = divmod(places[k], len(by))
        if 2 < len(product := monomials[rows[k]] + (by[feature],) * (1 + power)) <= 4:
            yield tuple(sorted(product))


def _ridge(monomials: Monomials, count: int) -> np.ndarray:
    """A slight one serves features that are tied. Higher terms are shrunk by one point's worth."""
    return np.array([1.0 if len(own) > 2 else 1e-10 * count for own in monomials])


def fit_to_values(
    features: np.ndarray, log_z: np.ndarray, weights: np.ndarray, groups: Groups,
    warps: np.ndarray | None = None,
) -> Surrogate:  # fmt: skip
    """`log_z` has a column for each unit. Without `warps` it is one quadratic, of any shape."""
    count, size = features.shape
    typical = weights >= min(weights.max(), 0.5)
    blank, z = standardised(features, typical, warps)
    is_diagonal = count < groups.terms
    room = 0 if warps is None else (count - groups.terms) / 2

    def quadratic(own: Sequence[int], others: Sequence[int]) -> Monomials:
        if is_diagonal:
            return [(i,) * degree for i in own for degree in (1, 2)]
        pairs = [*combinations_with_replacement(own, 2), *((i, j) for i in own for j in others)]
        return [*((i,) for i in own), *pairs]

    common = [(), *quadratic(groups.shared, ())]
    shared = columns_of(z, common, weights)
    solve = solver(shared @ shared.T, _ridge(common, count))

    def apart(columns: np.ndarray) -> np.ndarray:
        """What the shared quadratic leaves of them."""
        return columns - solve(shared @ columns.T).T @ shared

    def stepwise(
        terms: Monomials, seeds: Monomials, by: list[int], target: np.ndarray
    ) -> tuple[Monomials, np.ndarray, np.ndarray]:
        """These terms and those of higher degree that matter, their coefficients, and their sum."""
        fixed, target = len(terms), apart(target)
        known = shared if seeds is common else columns_of(z, seeds, weights)
        columns = apart(columns_of(z, terms, weights))
        for passes_left in range(PASSES * (room > 0), -1, -1):
            inverse = np.linalg.inv(columns @ columns.T + np.diag(_ridge(terms, count)))
            values = inverse @ (columns @ target)
            residual = target - values @ columns
            if not passes_left:
                break
            errors = np.sqrt(abs(np.diag(inverse)) * (residual @ residual) / (count - groups.terms))
            least = max(SIGNIFICANT, np.sqrt(SLIGHT * count / (residual.var() + 1e-300)))
            kept = (np.arange(len(terms)) < fixed) | (abs(values) > errors * least)
            tried, terms = set(terms), [*compress(terms, kept)]
            found = _promising(z, seeds, known, by, residual, least) if passes_left > 1 else ()
            new = [own for own in dict.fromkeys(islice(found, 4 * MOST_NEW)) if own not in tried]
            new = new[: int(np.clip((room - len(terms) + fixed) / 2, 0, min(MOST_NEW, len(seeds))))]
            if not new and kept.all():
                break
            terms += new
            columns = np.vstack([columns[kept], apart(columns_of(z, new, weights))])
        return terms, values, values @ columns_of(z, terms, weights)

    log_z = (log_z - log_z.mean(axis=0)) * weights[:, None]
    left = log_z.sum(axis=1)
    values: list[np.ndarray] = []
    monomials: Monomials = []
    for own, target in zip(groups.local, (log_z @ groups.members).T, strict=True):
        terms = quadratic(own, groups.shared)
        terms, found, total = stepwise(terms, terms, own + groups.shared, target)
        left, monomials, values = left - total, monomials + terms, [*values, found]
    if groups.shared:
        terms, found, total = stepwise([], common, groups.shared, left)
        left, monomials, values = left - total, monomials + terms, [*values, found]
    factors = padded(monomials + common, size)

    def with_shared_terms(target: np.ndarray) -> Polynomial:
        return Polynomial.of(factors, np.concatenate([*values, solve(shared @ target)]), size)

    fitted = with_shared_terms(left)
    if warps is None:
        return blank._replace(linear=fitted.linear[None], curvature=fitted.curvature[None])
    concave = fitted.concave(z[:, typical])
    # A variance or a dispersion scales the curvature in all the other features at once.
    if room > 3 * len(groups.shared):
        columns = scaled_bowl(np.eye(size)[groups.shared], concave[1], z) * weights
        rest = apart(columns)
        blank.scaling[groups.shared] = scaling = solver(rest @ rest.T, 1.0)(rest @ left)
        fitted = with_shared_terms(left - scaling @ columns)
    return fitted.beyond(blank, concave, z[:, typical])
