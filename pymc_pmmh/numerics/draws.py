"""Exact binomial, Poisson and gamma draws for a block of particles.

Each takes pointers to outputs and parameters, their `count`, which is a multiple of `VECTOR` up to
`LANES`, and a key. Invalid parameters give NaN.

Counts with a small mean invert the CDF for all particles in lockstep. The rest use rejection, in
vectorised rounds over the particles that are still pending.
"""

import math
from typing import Any

import numpy as np

from pymc_pmmh.numerics.elementary import exp, log, log1p, small_log1p, stirling_error
from pymc_pmmh.numerics.native import (
    LANES,
    VECTOR,
    from_bits,
    inline,
    padded,
    routine,
    stack,
    stack_array,
    to_bits,
    where,
)
from pymc_pmmh.numerics.random import fill_normal, split, uniform

INVERSION_LIMIT = 40.0
"""The mean from which rejection takes over."""
PENDING = -1.0
PADDED = LANES + VECTOR
BINOMIAL, POISSON, GAMMA = range(3)


@routine
def _invert(out: Any, mass: Any, rise: Any, fall: Any, count: int, key: int) -> None:
    """Add to `out` a draw with P(0) = mass and P(k) / P(k - 1) = rise / k - fall.

    A particle whose mass is zero is left as it is.
    """
    left = stack(LANES)
    for i in range(count):
        left[i] = where(mass[i] > 0.0, uniform(key, i), 0.0)
    # The bound only ends a search that rounding has left short of 1: the mass there is below 1e-30.
    for k in range(0, 4 * int(INVERSION_LIMIT), 4):
        a, b, c, d = 1.0 / (k + 1), 1.0 / (k + 2), 1.0 / (k + 3), 1.0 / (k + 4)
        searching = np.int64(0)
        for i in range(count):
            p, u, passed = mass[i], left[i], 0.0
            for inverse in (a, b, c, d):
                u -= p
                passed += where(u > 0.0, 1.0, 0.0)
                p *= rise[i] * inverse - fall[i]
            mass[i], left[i] = where(u > 0.0, p, 0.0), u
            out[i] += passed
            searching |= np.int64(u > 0.0)
        if not searching:
            return


@inline
def _log_mass(k: float, centre: float) -> float:
    """log(centre**k exp(-centre) / k!) + log(2 pi centre) / 2, free of cancellation."""
    gap = k + 1.0 - centre
    return gap - (k + 0.5) * log1p(gap / centre) - stirling_error(k + 1.0)


@inline
def _try_binomial(n: float, p: float, u: float, v: float, thorough: bool) -> float:
    """One attempt of Hörmann's BTRS (1993), for p <= 1/2."""
    spread = math.sqrt(n * p * (1.0 - p))
    b = 1.15 + 2.53 * spread
    a = -0.0873 + 0.0248 * b + 0.01 * p
    inverse = 1.0 / (0.5 - abs(u))
    k = np.floor((2.0 * a * inverse + b) * u + n * p + 0.5)
    if not thorough:
        return where((abs(u) <= 0.43) & (v * b <= 0.92 * b - 4.2), k, PENDING)
    below = np.floor((n + 1.0) * p) + 1.0  # One more than the mode.
    above = n + 2.0 - below
    ratio = (
        _log_mass(k, below)
        + _log_mass(n - k, above)
        + (k + 1.0 - below) * log(p * above / ((1.0 - p) * below))
        + stirling_error(below)
        + stirling_error(above)
    )
    accepted = v * (2.83 * b + 5.1) * spread <= exp(ratio) * b * (a * inverse * inverse + b)
    return where(accepted & (k >= 0.0) & (k <= n), k, PENDING)


@inline
def _try_poisson(mean: float, u: float, v: float, thorough: bool) -> float:
    """One attempt of Hörmann's PTRS (1993)."""
    spread = math.sqrt(mean)
    b = 0.931 + 2.53 * spread
    a = -0.059 + 0.02483 * b
    inverse = 1.0 / (0.5 - abs(u))
    k = np.floor((2.0 * a * inverse + b) * u + mean + 0.43)
    if not thorough:
        return where((abs(u) <= 0.43) & (v * (b - 2.0) <= 0.9277 * (b - 2.0) - 3.6224), k, PENDING)
    hat = (1.1239 + 1.1328 / (b - 3.4)) * spread * math.sqrt(2 * math.pi)
    accepted = v * hat <= exp(_log_mass(k, mean)) * (a * inverse * inverse + b)
    return where(accepted & (k >= 0.0), k, PENDING)


@inline
def _try_gamma(shape: float, z: float, v: float, thorough: bool) -> float:
    """One attempt of Marsaglia and Tsang's method (2000), for shape >= 1."""
    d = shape - 1.0 / 3.0
    x = z / math.sqrt(9.0 * d)
    if thorough:
        accepted = log(v) < 0.5 * z * z + d * (3.0 * log1p(x) - x * (3.0 + x * (3.0 + x)))
    else:
        accepted = v < 1.0 - 0.0331 * (z * z) * (z * z)
    return where(accepted, d * (1.0 + x) * (1.0 + x) * (1.0 + x), PENDING)


@inline
def _attempt(kind: int, a: float, b: float, u: float, v: float, thorough: bool) -> float:
    if kind == BINOMIAL:
        return _try_binomial(a, b, u, v, thorough)
    return _try_poisson(a, u, v, thorough) if kind == POISSON else _try_gamma(a, u, v, thorough)


@inline
def _randomise(kind: int, u: np.ndarray, v: np.ndarray, key: int) -> None:
    """The two random numbers of an attempt, for each entry of u."""
    if kind == GAMMA:
        fill_normal(u, key)
    else:
        for i in range(u.size):
            u[i] = uniform(key, i) - 0.5
    for i in range(u.size):
        v[i] = uniform(key, PADDED + i)


def _rejection(kind: int) -> Any:
    """Make the function that draws for each particle whose output is `PENDING`.

    A cheap test of the whole block accepts most attempts. The rest are gathered for thorough ones.
    """

    @routine
    def fill_pending(out: Any, first: Any, second: Any, count: int, key: int) -> None:
        lane, a, b = stack(PADDED), stack(PADDED), stack(PADDED)
        u, v, tried = stack_array(PADDED), stack_array(PADDED), stack(PADDED)
        key = split(key, -2)
        _randomise(kind, u[:count], v, key)
        for i in range(count):
            cheap = _attempt(kind, first[i], second[i], u[i], v[i], False)
            out[i] = where(out[i] == PENDING, cheap, out[i])
        pending = 0
        for i in range(count):
            lane[pending] = from_bits(i)
            pending += out[i] == PENDING
        for i in range(pending):
            j = np.uint64(to_bits(lane[i]))
            a[i], b[i], u[i], v[i] = first[j], second[j], u[j], v[j]
        while pending:
            for i in range(pending, padded(pending)):
                a[i], b[i] = a[0], b[0]
            for i in range(padded(pending)):
                tried[i] = _attempt(kind, a[i], b[i], u[i], v[i], True)
            count, pending, key = pending, 0, split(key, -2)
            for i in range(count):
                out[to_bits(lane[i])] = tried[i]
                lane[pending], a[pending], b[pending] = lane[i], a[i], b[i]
                pending += tried[i] == PENDING
            _randomise(kind, u[: padded(pending)], v, key)

    return fill_pending


_reject_binomial, _reject_poisson, _reject_gamma = map(_rejection, (BINOMIAL, POISSON, GAMMA))


@routine
def binomial(out: Any, n: Any, p: Any, count: int, key: int) -> None:
    rare, mass, rise, fall = stack(LANES), stack(LANES), stack(LANES), stack(LANES)
    any_small = any_large = np.int64(0)
    for i in range(count):
        rare[i] = q = where(p[i] > 0.5, 1.0 - p[i], p[i])
        valid = (q >= 0.0) & (n[i] >= 0.0) & (n[i] <= 2.0**53) & (np.floor(n[i]) == n[i])
        large = n[i] * q >= INVERSION_LIMIT
        out[i] = where(valid, where(large, PENDING, 0.0), np.nan)
        any_small |= np.int64(valid & ~large & (n[i] * q > 0.0))
        any_large |= np.int64(valid & large)
    if any_small:
        for i in range(count):  # Short loops overlap their iterations.
            mass[i] = n[i] * small_log1p(-rare[i])
        for i in range(count):
            mass[i] = where(out[i] == 0.0, exp(mass[i]), 0.0)
            fall[i] = rare[i] / (1.0 - rare[i])
            rise[i] = fall[i] * (n[i] + 1.0)
        _invert(out, mass, rise, fall, count, key)
    if any_large:
        _reject_binomial(out, n, rare, count, key)
    for i in range(count):
        k = where(out[i] > n[i], n[i], out[i])
        out[i] = where(p[i] > 0.5, n[i] - k, k)


@routine
def poisson(out: Any, mean: Any, count: int, key: int) -> None:
    mass, fall = stack(LANES), stack(LANES)
    any_large = np.int64(0)
    for i in range(count):
        valid = (mean[i] >= 0.0) & (mean[i] <= 2.0**62)
        large = valid & (mean[i] >= INVERSION_LIMIT)
        mass[i], fall[i] = where(valid & ~large, exp(-mean[i]), 0.0), 0.0
        out[i] = where(large, PENDING, where(valid, 0.0, np.nan))
        any_large |= np.int64(large)
    _invert(out, mass, mean, fall, count, key)
    if any_large:
        _reject_poisson(out, mean, mean, count, key)


@routine
def gamma(out: Any, shape: Any, count: int, key: int) -> None:
    """Draws of scale 1. For a shape below 1 it is the draw's log, as the draw may underflow."""
    raised, any_small = stack(LANES), np.int64(0)
    for i in range(count):
        out[i] = where((shape[i] >= 0.0) & (shape[i] < 1e300), PENDING, np.nan)
        raised[i] = shape[i] + where(shape[i] < 1.0, 1.0, 0.0)
        any_small |= np.int64(shape[i] < 1.0)
    _reject_gamma(out, raised, raised, count, key)
    for i in range(count * any_small):
        shrinkage = log(uniform(key, i)) / abs(shape[i])  # A shape of zero may be -0.0.
        out[i] = where(shape[i] < 1.0, log(out[i]) + shrinkage, out[i])
