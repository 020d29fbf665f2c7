"""Expanding the model around a reference path: the slopes and curvatures that `backward` reads.

They come from the model's own kernels, run on a stencil of points in place of particles.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from pymc_pmmh.estimators.loop import LOOK_AHEAD, STAGES, WEIGH, Plan, run_stage
from pymc_pmmh.estimators.twisted.coordinates import Columns, columns
from pymc_pmmh.numerics.elementary import exp, log
from pymc_pmmh.numerics.matrices import fill
from pymc_pmmh.numerics.native import VECTOR, inline, pointer, shift, where

REACH = math.sqrt(3)
"""Three points this many spreads apart give the least-squares parabola under a Gaussian."""
NOMINAL = 1e-3
"""The spread, as a share of a value's size, that makes a stencil give plain derivatives."""
MEAN, SPREAD, SCALE = range(3)
"""The last axis of a reference. The scale is the reciprocal of the spread, or zero."""
WIDE = 2 * VECTOR
"""Stencils are padded to this, as some CPUs would take fewer points one by one."""
BATCH, BATCH_FLOATS = 16, 2048
"""The most steps, and numbers, whose stencils run together, so that none waits for another."""

_columns = inline(columns)


class Kind(NamedTuple):
    """The initial steps, or the later ones."""

    noises: int
    gaussians: int  # The other noises are the shifts of counts.
    slopes: np.ndarray  # Those of A and then of B that may be nonzero: coordinate, row of frame.
    state_slopes: int  # How many of them are of A.
    at: Columns
    coefficients: np.ndarray  # A row for each step.
    steps: np.ndarray
    stencils: np.ndarray  # A frame for each step of a batch.


class Fitting(NamedTuple):
    """What the passes read, and the memory in which they work."""

    plan: Plan  # Its look-ahead stage predicts the coordinates, and its last weighs them.
    env: np.ndarray
    reference: np.ndarray  # By step, for each coordinate and then each noise.
    logged: np.ndarray
    rows: np.ndarray  # Of the coordinates in the frame.
    read: np.ndarray  # The coordinates that data read.
    pairs: np.ndarray  # Of places in `read`, whose curvature may be nonzero.
    probes: np.ndarray  # Frames for the data, as the `stencils` are for the transition.
    vectors: np.ndarray
    matrices: np.ndarray
    bent: np.ndarray  # One flag, which is raised where the data's log density is not concave.


def new_stencils(rows: int, directions: int) -> np.ndarray:
    width = -(-(1 + 2 * directions) // WIDE) * WIDE
    return np.zeros((np.clip(BATCH_FLOATS // (rows * width), 1, BATCH), rows, width))


@inline
def _sized(kind: Kind, d: int, noises: int) -> Kind:
    """The same, with sizes that may be constants, by which LLVM unrolls the algebra."""
    k, slopes = noises or kind.noises, kind.slopes
    return Kind(
        k, kind.gaussians, slopes, kind.state_slopes, _columns(d, k, len(slopes)),
        kind.coefficients, kind.steps, kind.stencils,
    )  # fmt: skip


@inline
def step_at(
    kinds: tuple[Kind, Kind], unit: int, step: int, first: int, d: int, noises: int
) -> tuple[Kind, Any]:
    """A step's kind, and its row of coefficients. Zero `noises` stand for any number."""
    kind = _sized(kinds[0] if step == first else kinds[1], d, noises)
    row = unit if step == first else step - unit - 1
    return kind, shift(pointer(kind.coefficients), row * kind.at.end)


@inline
def of_state(kind: Kind, n: int, d: int) -> tuple[int, int]:
    """The row and the column of a slope in A. Where they are constants, LLVM needs no memory."""
    return kind.slopes[n, 0] * (d > 1), kind.slopes[n, 1] * (d > 1)


@inline
def of_noise(kind: Kind, n: int, d: int, size: int) -> tuple[int, int]:
    """Likewise in B."""
    return kind.slopes[n, 0] * (d > 1), (kind.slopes[n, 1] - size - 1) * (kind.noises > 1)


@inline
def has_data(plan: Plan, step: int) -> bool:
    return plan.first_call[STAGES * step + WEIGH + 1] > plan.first_call[STAGES * step + WEIGH]


@inline
def _place(frame: np.ndarray, row: int, point: int, reference: Any, logged: bool) -> None:
    """Put a row at its reference, but for a step up at `point` and a step down at the next."""
    mean, reach = reference[MEAN], REACH * reference[SPREAD]
    centre, up, down = mean, mean + reach, mean - reach
    if logged:
        centre, up, down = exp(centre), exp(up), exp(down)
    values = shift(pointer(frame), row * frame.shape[1])
    for start in range(0, frame.shape[1], WIDE):  # A kernel would wait for scalar stores.
        for n in range(WIDE):
            at = start + n - point
            values[start + n] = where(at == 0, up, where(at == 1, down, centre))


@inline
def _run_data(f: Fitting, step: int, here: Any, probe: np.ndarray, r: int, pairs: int) -> None:
    for a in range(r):
        i = f.read[a]
        _place(probe, f.rows[i], 1 + 2 * a, shift(here, 3 * i), f.logged[i])
    for n in range(pairs):
        for side in range(2):
            a = f.pairs[n, side]
            row, point = f.rows[f.read[a]], 1 + 2 * (r + n)
            probe[row, point], probe[row, point + 1] = probe[row, 1 + 2 * a], probe[row, 2 + 2 * a]
    for start in range(0, probe.shape[1], WIDE):
        fill(shift(pointer(probe[f.plan.size]), start), 0.0, WIDE)
    run_stage(f.plan, f.env, step, WEIGH, probe, 0)


@inline
def _read_data(f: Fitting, values: Any, slope: Any, H: Any, r: int, pairs: int, far: bool) -> None:
    """The slope and the curvature of a step's log density, in the coordinates that it reads.

    `far` from the data, convexity is taken for concavity, as in reweighted least squares.
    """
    fill(slope, 0.0, r), fill(H, 0.0, r * r)
    for n in range(r + pairs):
        bulge = values[1 + 2 * n] + values[2 + 2 * n] - 2 * values[0]
        if not -np.inf < bulge < 1e-9 * (1.0 + abs(values[0])):
            f.bent[0] = True
            if not math.isfinite(bulge):
                return
    for a in range(r):
        slope[a] = (values[1 + 2 * a] - values[2 + 2 * a]) * (0.5 / REACH)
        H[a * r + a] = (2 * values[0] - values[1 + 2 * a] - values[2 + 2 * a]) * (1 / REACH**2)
    for n in range(pairs):
        a, b, point = f.pairs[n, 0], f.pairs[n, 1], 1 + 2 * (r + n)
        both = (2 * values[0] - values[point] - values[point + 1]) * (1 / REACH**2)
        H[a * r + b] = 0.5 * (both - H[a * r + a] - H[b * r + b])
    for a in range(r * far):
        H[a * r + a] = abs(H[a * r + a])


@inline
def _run_move(f: Fitting, kind: Kind, step: int, here: Any, frame: np.ndarray, d: int) -> None:
    size, k, before = f.plan.size, kind.noises, shift(here, -3 * f.reference.shape[1])
    for i in range(min(size, d) * (kind.state_slopes > 0)):
        _place(frame, i, 1 + 2 * (k + i), shift(before, 3 * i), f.logged[i])
    for j in range(k):
        _place(frame, size + 1 + j, 1 + 2 * j, shift(here, 3 * (d + j)), False)
    run_stage(f.plan, f.env, step, LOOK_AHEAD, frame, 0)


@inline
def _read_move(f: Fitting, kind: Kind, here: Any, frame: np.ndarray, out: Any, d: int) -> None:
    """Store the reference noise, the way from a predicted coordinate to m, the gap and A and B."""
    at, size, k, width = kind.at, f.plan.size, kind.noises, frame.shape[1]
    predicted = shift(pointer(frame), (len(frame) - d) * width)
    for j in range(k):
        out[at.noise + j] = here[3 * (d + j) + MEAN]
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
def expand(
    f: Fitting, kinds: tuple[Kind, Kind], start: int, stop: int, far: bool, size: int, noises: int
) -> None:
    """Expand the steps of some units. The data's slope and curvature wait in q and Q."""
    d, reference, pitch = size or len(f.rows), pointer(f.reference), 3 * f.reference.shape[1]
    r, pairs = (1, 0) if d == 1 else (len(f.read), len(f.pairs))
    for later in range(2):
        kind = _sized(kinds[later], d, noises)
        begin = f.plan.first_step[start] - start if later else start
        end = f.plan.first_step[stop] - stop if later else stop
        while begin < end:
            count = min(len(f.probes), len(kind.stencils), end - begin)
            for slot in range(count):
                step = kind.steps[begin + slot]
                here = shift(reference, step * pitch)
                if has_data(f.plan, step):
                    _run_data(f, step, here, f.probes[slot], r, pairs)
                _run_move(f, kind, step, here, kind.stencils[slot], d)
            for slot in range(count):
                step, out = kind.steps[begin + slot], pointer(kind.coefficients[begin + slot])
                if has_data(f.plan, step):
                    slope, H = shift(out, kind.at.q), shift(out, kind.at.Q)
                    _read_data(f, pointer(f.probes[slot, f.plan.size]), slope, H, r, pairs, far)
                _read_move(f, kind, shift(reference, step * pitch), kind.stencils[slot], out, d)
            begin += count
