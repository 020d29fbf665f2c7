"""Fitting the twisting functions at one θ: one pass backwards in time around a reference path.

A step turns the previous state and standard normal noise e into new coordinates. Measured from the
reference in units of its spread, those are about u = m + B e, where m = gap + A u_before. The
density of the data from there on is taken as exp(p'u - u'Pu / 2). Then the best noise is Gaussian,
with precision LL' = I + B'PB and centre `mean - gain m`. Integrating it out leaves the twisting
function ψ = exp(q'm - m'Qm / 2). P is kept positive semidefinite, so ψ cannot run away.

Slopes and curvatures come from the model's own kernels, run on a stencil of points in place of
particles. A poor fit costs variance, never bias: the weights undo whatever the guide does.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from pymc_pmmh.estimators.loop import LOOK_AHEAD, STAGES, WEIGH, Plan, run_stage
from pymc_pmmh.estimators.twisted.coordinates import Columns
from pymc_pmmh.numerics.elementary import exp, log
from pymc_pmmh.numerics.matrices import add_multiple, fill
from pymc_pmmh.numerics.native import inline, pointer, shift

REACH = math.sqrt(3)
"""Three points this many spreads apart give the least-squares parabola under a Gaussian."""
NARROW = math.sqrt(0.5)
"""Noise narrowed to this can give weights of infinite variance, so its series is defended."""
NOMINAL = 1e-3
"""The spread, as a share of a value's size, that makes a stencil give plain derivatives."""
MEAN, SPREAD, SCALE = range(3)
"""The last axis of a reference. The scale is the reciprocal of the spread, or zero."""


class Kind(NamedTuple):
    """The initial steps, or the later ones."""

    noises: int
    gaussians: int  # The other noises are the shifts of counts.
    slopes: np.ndarray  # Those of A and then of B that may be nonzero: coordinate, row of frame.
    state_slopes: int  # How many of them are of A.
    at: Columns
    coefficients: np.ndarray  # A row for each step.
    stencil: np.ndarray  # A frame.


class Fitting(NamedTuple):
    """What the passes read, and the memory in which they work."""

    plan: Plan  # Its look-ahead stage predicts the coordinates, and its last weighs them.
    env: np.ndarray
    reference: np.ndarray  # By step, for each coordinate and then each noise.
    logged: np.ndarray
    rows: np.ndarray  # Of the coordinates in the frame.
    read: np.ndarray  # The coordinates that data read.
    pairs: np.ndarray  # Of places in `read`, whose curvature may be nonzero.
    probe: np.ndarray  # A frame.
    vectors: np.ndarray
    matrices: np.ndarray


@inline
def _place(frame: np.ndarray, row: int, point: int, reference: Any, logged: bool) -> None:
    """Put a row at its reference, but for a step up at `point` and a step down at the next."""
    mean, reach = reference[MEAN], REACH * reference[SPREAD]
    centre, up, down = mean, mean + reach, mean - reach
    if logged:
        centre, up, down = exp(centre), exp(up), exp(down)
    values = shift(pointer(frame), row * frame.shape[1])
    fill(values, centre, frame.shape[1])
    values[point], values[point + 1] = up, down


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
                    i, j = read[a], read[c]
                    P[i * d + j] = P[j * d + i] = P[i * d + j] + product
                    H[a * r + c] -= product * (c > b)


@inline
def _add_data(f: Fitting, step: int, here: Any, p: Any, P: Any, H: Any, d: int, far: bool) -> None:
    """Add the slope, and the concave part of the curvature, of a step's log density.

    `far` from the data, convexity is taken for concavity, as in reweighted least squares.
    """
    probe, r = f.probe, 1 if d == 1 else len(f.read)
    for a in range(r):
        i = f.read[a]
        _place(probe, f.rows[i], 1 + 2 * a, shift(here, 3 * i), f.logged[i])
    pairs = 0 if d == 1 else len(f.pairs)
    for n in range(pairs):
        for side in range(2):
            a = f.pairs[n, side]
            row, point = f.rows[f.read[a]], 1 + 2 * (r + n)
            probe[row, point], probe[row, point + 1] = probe[row, 1 + 2 * a], probe[row, 2 + 2 * a]
    values = shift(pointer(probe), f.plan.size * probe.shape[1])
    fill(values, 0.0, probe.shape[1])
    run_stage(f.plan, f.env, step, WEIGH, probe, 0)
    total = 0.0
    for point in range(1 + 2 * (r + pairs)):
        total += values[point]
    if not math.isfinite(total):
        return
    fill(H, 0.0, r * r)
    for a in range(r):
        p[f.read[a]] += (values[1 + 2 * a] - values[2 + 2 * a]) * (0.5 / REACH)
        H[a * r + a] = (2 * values[0] - values[1 + 2 * a] - values[2 + 2 * a]) * (1 / REACH**2)
    for n in range(pairs):
        a, b, point = f.pairs[n, 0], f.pairs[n, 1], 1 + 2 * (r + n)
        both = (2 * values[0] - values[point] - values[point + 1]) * (1 / REACH**2)
        H[a * r + b] = 0.5 * (both - H[a * r + a] - H[b * r + b])
    for a in range(r * far):
        H[a * r + a] = abs(H[a * r + a])
    add_concave_part(H, r, f.read, P, d)


@inline
def _linearise(
    f: Fitting, kind: Kind, step: int, here: Any, before: Any, out: Any, d: int, k: int
) -> None:
    """Store the reference noise, the way from a predicted coordinate to m, the gap and A and B."""
    frame, at, size = kind.stencil, kind.at, f.plan.size
    states = size * (kind.state_slopes > 0)
    for i in range(states):
        _place(frame, i, 1 + 2 * (k + i), shift(before, 3 * i), f.logged[i])
    for j in range(k):
        _place(frame, size + 1 + j, 1 + 2 * j, shift(here, 3 * (d + j)), False)
        out[at.noise + j] = here[3 * (d + j) + MEAN]
    run_stage(f.plan, f.env, step, LOOK_AHEAD, frame, 0)
    width = frame.shape[1]
    predicted = shift(pointer(frame), (len(frame) - d) * width)
    for i in range(d):
        out[at.scale + i] = here[3 * i + SCALE]
        out[at.offset + i] = here[3 * i + MEAN] * here[3 * i + SCALE]
    for n in range(len(kind.slopes)):
        i, row = kind.slopes[n, 0], kind.slopes[n, 1]
        point = i * width + 1 + 2 * (k + row if row < size else row - size - 1)
        up, down = predicted[point], predicted[point + 1]
        slope = (log(up / down) if f.logged[i] else up - down) * out[at.scale + i] * (0.5 / REACH)
        slope = slope if math.isfinite(slope) else 0.0
        if row > size:
            slope *= here[3 * (d + row - size - 1) + SCALE]
            out[at.offset + i] += slope * out[at.noise + row - size - 1]
        out[at.slopes + n] = slope
    for i in range(d):
        centre = log(predicted[i * width]) if f.logged[i] else predicted[i * width]
        gap = centre * out[at.scale + i] - out[at.offset + i]
        out[at.gap + i] = gap if math.isfinite(gap) else 0.0


@inline
def _integrate_noise(
    kind: Kind, size: int, p: Any, P: Any, L: Any, out: Any, d: int, k: int
) -> None:
    """Store the law of the best noise. Then p and P become q and Q, and are stored too."""
    at, g = kind.at, kind.gaussians
    v, V = shift(out, at.mean), shift(out, at.gain)  # First B'p and B'P, and then L⁻¹ times those.
    fill(v, 0.0, k), fill(V, 0.0, k * d), fill(L, 0.0, k * k)
    for n in range(kind.state_slopes, len(kind.slopes)):
        i, j = kind.slopes[n, 0], kind.slopes[n, 1] - size - 1
        v[j] += out[at.slopes + n] * p[i]
        add_multiple(shift(V, j * d), out[at.slopes + n], shift(P, i * d), d)
    for n in range(kind.state_slopes, len(kind.slopes)):
        i, c = kind.slopes[n, 0], kind.slopes[n, 1] - size - 1
        for j in range(c, k):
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
    root, whitener, log_height, height = shift(out, at.root), shift(out, at.whitener), 0.0, 1.0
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
            height *= whitener[j * g + j]
            if height > 1e100:
                log_height, height = log_height + log(height), 1.0
    out[at.defence], out[at.defence + 1] = 0.0, log_height + log(height)


@inline
def _step_back(kind: Kind, p: Any, P: Any, w: Any, T: Any, out: Any, d: int) -> None:
    """Turn q and Q into the p and P of the previous coordinates."""
    slopes, values = kind.slopes, shift(out, kind.at.slopes)
    for i in range(d):
        w[i], p[i] = p[i], 0.0
    for i in range(d):
        add_multiple(w, -out[kind.at.gap + i], shift(P, i * d), d)
    fill(T, 0.0, d * d)
    for n in range(kind.state_slopes):
        p[slopes[n, 1]] += values[n] * w[slopes[n, 0]]
        add_multiple(shift(T, slopes[n, 1] * d), values[n], shift(P, slopes[n, 0] * d), d)
    for i in range(d):
        for j in range(i):
            T[i * d + j], T[j * d + i] = T[j * d + i], T[i * d + j]
    fill(P, 0.0, d * d)
    for n in range(kind.state_slopes):
        add_multiple(shift(P, slopes[n, 1] * d), values[n], shift(T, slopes[n, 0] * d), d)


@inline
def step_at(kinds: tuple[Kind, Kind], unit: int, step: int, first: int) -> tuple[Kind, Any]:
    """A step's kind, and its row of coefficients."""
    kind = kinds[0] if step == first else kinds[1]
    row = unit if step == first else step - unit - 1
    return kind, shift(pointer(kind.coefficients), row * kind.at.end)


@inline
def backward(
    f: Fitting, kinds: tuple[Kind, Kind], unit: int, seen: int, far: bool, size: int, noises: int
) -> bool:
    """Fit a unit's steps, which look no further than the next data from step `seen` on.

    `size` and `noises` are constants that let LLVM unroll the algebra, or else zero. It returns
    whether the noise of a transition is narrowed so much that the series must be defended.
    """
    d, first, narrow = size or len(f.rows), f.plan.first_step[unit], False
    p, w = pointer(f.vectors[0]), pointer(f.vectors[1])
    P, work = pointer(f.matrices[0]), pointer(f.matrices[1])
    fill(p, 0.0, d), fill(P, 0.0, d * d)
    for step in range(f.plan.first_step[unit + 1] - 1, first - 1, -1):
        kind, out = step_at(kinds, unit, step, first)
        k, at, stage = noises or kind.noises, kind.at, STAGES * step + WEIGH
        here, before = pointer(f.reference[step]), pointer(f.reference[max(step - 1, first)])
        if f.plan.first_call[stage + 1] > f.plan.first_call[stage]:
            if step >= seen:
                fill(p, 0.0, d), fill(P, 0.0, d * d)
            _add_data(f, step, here, p, P, work, d, far)
        _linearise(f, kind, step, here, before, out, d, k)
        for _ in range(2):
            _integrate_noise(kind, f.plan.size, p, P, work, out, d, k)
            total = out[at.defence + 1]
            for i in range(d):
                total += abs(p[i]) + abs(P[i * d + i]) + abs(out[at.offset + i])
            if total < 1e100:
                break
            # The fit has broken down: leave this step unguided.
            fill(out, 0.0, at.end), fill(p, 0.0, d), fill(P, 0.0, d * d)
        for j in range(kind.gaussians * (step > first)):
            narrow |= out[at.root + j * (kind.gaussians + 1)] < NARROW
        if step > first:
            _step_back(kind, p, P, w, work, out, d)
    return narrow
