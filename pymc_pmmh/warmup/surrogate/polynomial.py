"""What both kinds of fit share: standardised features, monomials, and the surrogate they make."""

from collections.abc import Callable
from functools import partial
from itertools import permutations
from typing import NamedTuple, Self

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from pymc_pmmh.mcmc.surrogate import Surrogate, flat
from pymc_pmmh.numerics.native import entry
from pymc_pmmh.warmup.constants import FLATTEST, MARGIN, WARPS

type Monomials = list[tuple[int, ...]]


def standardised(
    features: np.ndarray, typical: np.ndarray, warps: np.ndarray | None
) -> tuple[Surrogate, np.ndarray]:
    """A flat surrogate that suits the `typical` rows, and z: a row for each feature, then ones."""
    centre, warp = features[typical].mean(axis=0), np.zeros(features.shape[1])
    z = features - centre
    if warps is not None and warps.any():
        warp[warps] = _least_skewed(z[typical][:, warps])
        z[:, warp != 0] = np.expm1((z * warp)[:, warp != 0]) / warp[warp != 0]
    offset, spread = z[typical].mean(axis=0), z[typical].std(axis=0)
    scale = 1 / np.where(spread > 0, spread, 1)
    blank = flat(len(centre))._replace(centre=centre, warp=warp, offset=offset, scale=scale)
    return blank, np.vstack([((z - offset) * scale).T, np.ones(len(z))])


@np.errstate(all="ignore")
def _least_skewed(away: np.ndarray) -> np.ndarray:
    """A Box–Cox power for each column."""
    warped = np.array([np.expm1(warp * away) / warp if warp else away for warp in WARPS])
    warped -= warped.mean(axis=1, keepdims=True)
    skews = (warped * warped * warped).mean(axis=1) / warped.std(axis=1) ** 3
    return WARPS[np.nan_to_num(abs(skews) + 0.05 * abs(WARPS[:, None]), nan=np.inf).argmin(axis=0)]


@entry
def _multiply(z: np.ndarray, factors: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
    for n in range(len(factors)):
        a, b, c, d = z[factors[n, 0]], z[factors[n, 1]], z[factors[n, 2]], z[factors[n, 3]]
        for i in range(len(weights)):
            out[n, i] = a[i] * b[i] * c[i] * d[i] * weights[i]


def padded(monomials: Monomials, one: int) -> np.ndarray:
    return np.array([own + (one,) * (4 - len(own)) for own in monomials], np.uint32).reshape(-1, 4)


def columns_of(z: np.ndarray, monomials: Monomials | np.ndarray, weights: np.ndarray) -> np.ndarray:
    """A row for each monomial, with its weighted value at each point."""
    factors = monomials if isinstance(monomials, np.ndarray) else padded(monomials, len(z) - 1)
    out = np.empty((len(factors), len(weights)))
    _multiply(np.ascontiguousarray(z), factors, weights, out)
    return out


def solver(gram: np.ndarray, ridge: np.ndarray | float) -> Callable[[np.ndarray], np.ndarray]:
    """Of the normal equations."""
    gram[np.diag_indices_from(gram)] += ridge
    factor = cho_factor(gram, overwrite_a=True, check_finite=False)
    return partial(cho_solve, factor, check_finite=False)


def scaled_bowl(scaling: np.ndarray, curvature: np.ndarray, z: np.ndarray) -> np.ndarray:
    """The term of a surrogate by which some features scale its whole curvature."""
    return scaling @ z[:-1] * (z[:-1] * (curvature @ z[:-1])).sum(axis=0) / 2


class Polynomial(NamedTuple):
    linear: np.ndarray
    curvature: np.ndarray
    factors: np.ndarray  # Of the monomials above the second degree.
    coefficients: np.ndarray

    @classmethod
    def of(cls, factors: np.ndarray, coefficients: np.ndarray, size: int) -> Self:
        higher, products = factors[:, 2] < size, np.zeros((size + 1, size + 1))
        products[factors[~higher, 0], factors[~higher, 1]] = coefficients[~higher]
        curvature = -products[:size, :size] - products[:size, :size].T
        return cls(products[:size, size].copy(), curvature, factors[higher], coefficients[higher])

    def at(self, z: np.ndarray) -> np.ndarray:
        quadratic = self.linear @ z[:-1] - (z[:-1] * (self.curvature @ z[:-1])).sum(axis=0) / 2
        return quadratic + self.coefficients @ columns_of(z, self.factors, z[-1].copy())

    def concave(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean slope and curvature over some points, with the curvature made positive."""
        moments = z @ z.T / z.shape[1]
        hessian = np.zeros_like(moments)
        for a, b, c, d in permutations(self.factors.T):
            np.add.at(hessian, (a, b), self.coefficients * moments[c, d] / 2)
        values, axes = np.linalg.eigh(self.curvature - hessian[:-1, :-1])
        # Features that move together spread far along one axis, so its floor is that much lower.
        values = values.clip(FLATTEST / (axes.T @ z[:-1]).var(axis=1).clip(1))
        # A cubic's last factor is 1, so that row holds its mean slopes.
        return self.linear + hessian[-1, :-1], (axes * values) @ axes.T

    def beyond(
        self, blank: Surrogate, concave: tuple[np.ndarray, np.ndarray], z: np.ndarray
    ) -> Surrogate:
        """A concave quadratic, and the rest as a correction that is bounded by its range over z."""
        linear, curvature = concave
        z = z[:, :: 1 + z.shape[1] // 1000]
        rest = self._replace(linear=self.linear - linear, curvature=self.curvature - curvature)
        low, high = np.quantile(
            rest.at(z) + scaled_bowl(blank.scaling, curvature, z), [0.005, 0.999]
        )
        return blank._replace(
            linear=np.array([linear, rest.linear]), curvature=np.array([curvature, rest.curvature]),
            factors=rest.factors, coefficients=rest.coefficients,
            bounds=np.array([low, high, MARGIN * (high - low) + 0.1]),
        )  # fmt: skip
