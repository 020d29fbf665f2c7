"""Fitting the twisting functions at one θ: one pass backwards in time around a reference path.

A step turns the previous state and standard normal noise e into new coordinates. Measured from the
reference in units of its spread, those are about u = m + B e, where m = gap + A u_before. The
density of the data from there on is taken as exp(p'u - u'Pu / 2). Then the best noise is Gaussian,
with precision LL' = I + B'PB and centre `mean - gain m`. Integrating it out leaves the twisting
function ψ = exp(q'm - m'Qm / 2). P is kept positive semidefinite, so ψ cannot run away.

A poor fit costs variance, never bias: the weights undo whatever the guide does.
"""

import math
from typing import Any

import numpy as np

from pymc_pmmh.estimators.twisted.stencils import (
    Fitting,
    Kind,
    has_data,
    of_noise,
    of_state,
    step_at,
)
from pymc_pmmh.numerics.matrices import add_multiple, fill
from pymc_pmmh.numerics.native import inline, pointer, shift, stack

NARROW = math.sqrt(0.5)
"""Noise narrowed to this can give weights of infinite variance, so its series is defended."""


@inline
def add_concave_part(H: Any, r: int, read: np.ndarray, P: Any, d: int) -> None:
    """By a Cholesky factorisation that drops what would make H indefinite."""
    for b in range(r):
        pivot = H[b * r + b]
        if pivot > 1e-13:
            for a in range(b + 1, r):
                bound = math.sqrt(max(H[a * r + a], 0.0) * pivot)
                H[a * r + b] = min(max(H[a * r + b], -bound), bound)
            for a in range(b, r):
                for c in range(b, (a + 1) * (H[a * r + b] != 0.0)):
                    product = H[a * r + b] * H[c * r + b] / pivot if c > b else H[a * r + b]
                    i, j = read[a] * (d > 1), read[c] * (d > 1)
                    P[i * d + j] = P[j * d + i] = P[i * d + j] + product
                    H[a * r + c] -= product * (c > b)


@inline
def _integrate_noise(
    kind: Kind, size: int, p: Any, P: Any, L: Any, out: Any, d: int, k: int
) -> None:
    """Store the law of the best noise. Then p and P become q and Q, and are stored too."""
    at, g = kind.at, kind.gaussians
    v, V = shift(out, at.mean), shift(out, at.gain)  # First B'p and B'P, and then L⁻¹ times those.
    fill(v, 0.0, k), fill(V, 0.0, k * d), fill(L, 0.0, k * k)
    for n in range(kind.state_slopes, len(kind.slopes)):
        i, j = of_noise(kind, n, d, size)
        v[j] += out[at.slopes + n] * p[i]
        add_multiple(shift(V, j * d), out[at.slopes + n], shift(P, i * d), d)
    for n in range(kind.state_slopes, len(kind.slopes)):
        i, c = of_noise(kind, n, d, size)
        for j in range(k):
            L[j * k + c] += V[j * d + i] * out[at.slopes + n]
    for j in range(k):  # The diagonal of L holds reciprocals.
        for c in range(j + 1):
            total = L[j * k + c]
            for b in range(c):
                total -= L[j * k + b] * L[c * k + b]
            L[j * k + c] = total * L[c * k + c] if c < j else 1.0 / math.sqrt(1.0 + max(total, 0.0))
        for c in range(j):
            v[j] -= L[j * k + c] * v[c]
            add_multiple(shift(V, j * d), -L[j * k + c], shift(V, c * d), d)
        v[j] *= L[j * k + j]
        for i in range(d):
            V[j * d + i] *= L[j * k + j]
    for i in range(d):
        for j in range(k):
            p[i] -= V[j * d + i] * v[j]
            add_multiple(shift(P, i * d), -V[j * d + i], shift(V, j * d), d)
        out[at.q + i] = p[i]
        for c in range(i):
            out[at.Q + i * d + c] = P[i * d + c]
        out[at.Q + i * d + i] = 0.5 * P[i * d + i]
    root, whitener = shift(out, at.root), shift(out, at.whitener)
    for j in range(k - 1, -1, -1):  # Back substitution gives the mean, the gain and L'⁻¹.
        for c in range(j + 1, k):
            v[j] -= L[c * k + j] * v[c]
            add_multiple(shift(V, j * d), -L[c * k + j], shift(V, c * d), d)
        v[j] *= L[j * k + j]
        for i in range(d):
            V[j * d + i] *= L[j * k + j]
        if j < g:
            fill(shift(root, j * g), 0.0, g)
            root[j * g + j], whitener[j * g + j] = L[j * k + j], 1.0 / L[j * k + j]
            for c in range(j + 1, min(g, k)):
                whitener[j * g + c] = L[c * k + j]
                add_multiple(
                    shift(root, j * g), -L[c * k + j] * L[j * k + j], shift(root, c * g), g
                )


@inline
def _step_back(kind: Kind, p: Any, P: Any, w: Any, T: Any, out: Any, d: int) -> None:
    """Turn q and Q into the p and P of the previous coordinates."""
    values = shift(out, kind.at.slopes)
    for i in range(d):
        w[i], p[i] = p[i], 0.0
    for i in range(d):
        add_multiple(w, -out[kind.at.gap + i], shift(P, i * d), d)
    fill(T, 0.0, d * d)
    for n in range(kind.state_slopes):
        i, c = of_state(kind, n, d)
        p[c] += values[n] * w[i]
        add_multiple(shift(T, c * d), values[n], shift(P, i * d), d)
    for i in range(d):
        for j in range(i):
            T[i * d + j], T[j * d + i] = T[j * d + i], T[i * d + j]
    fill(P, 0.0, d * d)
    for n in range(kind.state_slopes):
        i, c = of_state(kind, n, d)
        add_multiple(shift(P, c * d), values[n], shift(T, i * d), d)


@inline
def backward(
    f: Fitting, kinds: tuple[Kind, Kind], unit: int, seen: int, size: int, noises: int
) -> bool:
    """Fit a unit's expanded steps, which look no further than the next data from step `seen` on.

    It returns whether a transition's noise is narrowed so much that the series must be defended.
    """
    d, first, narrow = size or len(f.rows), f.plan.first_step[unit], False
    p, w = pointer(f.vectors[0]), pointer(f.vectors[1])
    P, work = pointer(f.matrices[0]), pointer(f.matrices[1])
    if size:
        p, w, P, work = stack(2), stack(2), stack(4), stack(4)
    r = 1 if d == 1 else len(f.read)
    fill(p, 0.0, d), fill(P, 0.0, d * d)
    for step in range(f.plan.first_step[unit + 1] - 1, first - 1, -1):
        kind, out = step_at(kinds, unit, step, first, d, noises)
        k, at = kind.noises, kind.at
        if has_data(f.plan, step):
            if step >= seen:
                fill(p, 0.0, d), fill(P, 0.0, d * d)
            for a in range(r):
                p[f.read[a] * (d > 1)] += out[at.q + a]
            add_concave_part(shift(out, at.Q), r, f.read, P, d)
        for _ in range(2):
            _integrate_noise(kind, f.plan.size, p, P, work, out, d, k)
            total = 0.0
            for j in range(min(kind.gaussians, k)):
                total += out[at.whitener + j * (kind.gaussians + 1)]
            for i in range(d):
                total += abs(p[i]) + abs(P[i * d + i]) + abs(out[at.offset + i])
            if total < 1e100:
                break
            # The fit has broken down: leave this step unguided.
            fill(out, 0.0, at.end), fill(p, 0.0, d), fill(P, 0.0, d * d)
        if step > first:
            for j in range(min(kind.gaussians, k)):
                narrow |= out[at.root + j * (kind.gaussians + 1)] < NARROW
            _step_back(kind, p, P, w, work, out, d)
    return narrow
