"""Moving the reference to the smoothed path at this θ, by Gauss–Newton steps on the path's noise.

A backward pass gives a Gaussian law for the path. If its mean is near the reference, the fit
stands. Otherwise the model is run along the way to that mean, as in the iterative linear-quadratic
regulator (Li and Todorov, 2004), and the pass is repeated around the best such path. The start is
always the same, so the result is a function of θ alone.
"""

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from pymc_pmmh.estimators.loop import LOOK_AHEAD, WEIGH, run_stage
from pymc_pmmh.estimators.twisted.backward import backward
from pymc_pmmh.estimators.twisted.stencils import (
    BATCH,
    MEAN,
    SCALE,
    SPREAD,
    Fitting,
    Kind,
    expand,
    of_noise,
    of_state,
    step_at,
)
from pymc_pmmh.numerics.elementary import log, log_of_normal
from pymc_pmmh.numerics.matrices import fill
from pymc_pmmh.numerics.native import VECTOR, entry, inline, pointer, routine, stack

SHARES = (1.0, 0.3, 0.06, 0.0)
"""Of a Gauss–Newton step, tried side by side in the lanes of one vector."""
NEAR = 0.5
"""The `_distance` from the reference at which a fit still stands.

Within it the anchor is the safer: it averages over many paths, where a step finds one mode.
"""
IMPOSSIBLE = -1e9
"""The log density that counts for a step whose data a path cannot explain."""
SHORT = 30
"""Steps of a series that is always defended."""
DEFENCE, LIGHT_DEFENCE = 4.0, 0.4
"""For a path that may have several modes, and for one whose tails alone need it."""


class Centring(NamedTuple):
    anchor: np.ndarray  # The reference from which every θ starts.
    varies: np.ndarray  # By step and coordinate: 1 if the spread is more than a nominal one.
    floors: np.ndarray  # For each coordinate: a bound that its stencil must not pass, or -inf.
    seen: np.ndarray  # For each unit: the step from which it looks only to the next data.
    trials: np.ndarray  # The paths that are tried, by step of a unit, and coordinate or noise.
    frame: np.ndarray
    moved: np.ndarray  # Whether each unit's reference has left the anchor.
    defence: float  # The particles' worth of a series that may be wasted on it.


@inline
def _predict(kind: Kind, out: Any, u: Any, m: Any, d: int) -> None:
    """m = A u"""
    fill(m, 0.0, d)
    for n in range(kind.state_slopes):
        i, c = of_state(kind, n, d)
        m[i] += out[kind.at.slopes + n] * u[c]


@inline
def _pull(kind: Kind, out: Any, j: int, m: Any, d: int) -> float:
    total = 0.0
    for i in range(d):
        total += out[kind.at.gain + j * d + i] * m[i]
    return total


@inline
def _distance(
    f: Fitting, c: Centring, kinds: tuple[Kind, Kind], unit: int, size: int, noises: int
) -> float:
    """How far the mean of the fitted law is from the reference, on average.

    At u spreads from its reference, a parabola's curvature is wrong by a multiple of u, and its
    slope by one of u² / 2. So a few far coordinates can cause most of the noise.
    """
    d, first = size or len(f.rows), f.plan.first_step[unit]
    u, m, e = pointer(f.vectors[0]), pointer(f.vectors[1]), pointer(f.vectors[2])
    if size:
        u, m, e = stack(2), stack(2), stack(2)
    total = count = 0.0
    for step in range(first, f.plan.first_step[unit + 1]):
        kind, out = step_at(kinds, unit, step, first, d, noises)
        _predict(kind, out, u, m, d)
        for i in range(d):
            u[i] = m[i] + out[kind.at.gap + i]
        for j in range(kind.noises):
            e[j] = out[kind.at.mean + j] - _pull(kind, out, j, u, d)
        for n in range(kind.state_slopes, len(kind.slopes)):
            i, j = of_noise(kind, n, d, f.plan.size)
            u[i] += out[kind.at.slopes + n] * e[j]
        for i in range(d):
            total += c.varies[step, i] * min(u[i] * u[i] * (1.0 + 0.25 * u[i] * u[i]), 1e6)
            count += c.varies[step, i]
    return total / max(count, 1.0)


@routine
def _try_paths(
    f: Fitting, c: Centring, kinds: tuple[Kind, Kind], unit: int, length: float, scores: Any
) -> None:
    """Run the noise-free model along shares of a step, and score each path's log density."""
    d, size, first, frame = len(f.rows), f.plan.size, f.plan.first_step[unit], c.frame
    u, m = pointer(f.vectors[0]), pointer(f.vectors[1])
    fill(scores, 0.0, VECTOR)
    for step in range(first, f.plan.first_step[unit + 1]):
        kind, out = step_at(kinds, unit, step, first, d, np.int64(0))
        at, trial = kind.at, c.trials[step - first]
        for lane in range(VECTOR):
            for i in range(size * (step > first)):
                was = f.reference[step - 1, i]
                away = (c.trials[step - first - 1, i, lane] - was[MEAN]) * was[SCALE]
                u[i] = away if math.isfinite(away) else 0.0
            _predict(kind, out, u, m, d)
            share = length * SHARES[lane]
            for i in range(d):
                m[i] += share * out[at.gap + i]
            for j in range(kind.noises):
                noise = (1 - share) * out[at.noise + j] + share * out[at.mean + j]
                noise -= _pull(kind, out, j, m, d)
                frame[size + 1 + j, lane] = trial[d + j, lane] = noise
                scores[lane] -= 0.5 * noise * noise
        run_stage(f.plan, f.env, step, LOOK_AHEAD, frame, 0)
        for i in range(d):
            for lane in range(VECTOR):
                frame[f.rows[i], lane] = value = frame[len(frame) - d + i, lane]
                trial[i, lane] = log(value) if f.logged[i] else value
        fill(pointer(frame[size]), 0.0, VECTOR)
        run_stage(f.plan, f.env, step, WEIGH, frame, 0)
        for lane in range(VECTOR):
            scores[lane] += frame[size, lane] if abs(frame[size, lane]) < np.inf else IMPOSSIBLE


@routine
def _improve(f: Fitting, c: Centring, kinds: tuple[Kind, Kind], unit: int, far: bool) -> float:
    """Move a unit's reference to the best path that a step finds, and return by how much it is."""
    first, steps = f.plan.first_step[unit], f.plan.first_step[unit + 1] - f.plan.first_step[unit]
    scores, best, length = stack(VECTOR), VECTOR - 1, 1.0
    while best == VECTOR - 1 and length > (1e-12 if far else 1e-3):
        _try_paths(f, c, kinds, unit, length, scores)
        for lane in range(VECTOR - 1):
            best = lane if scores[lane] > scores[best] else best
        # The whole step aims at the mean, whose density is a little below that at the mode.
        if not far and length == 1.0 and scores[0] > scores[best] - 0.5 - 0.1 * steps:
            best = 0
        length *= 0.3 * SHARES[-2]
    if not scores[best] > -np.inf:
        return 0.0
    d = len(f.rows)
    for offset in range(steps):
        here = f.reference[first + offset]
        for i in range(d + kinds[min(offset, 1)].noises):
            value = c.trials[offset, i, best]
            if math.isfinite(value) and (far or here[i, SPREAD] > 0.0):
                here[i, MEAN] = value
            if i < d and c.floors[i] > -np.inf and here[i, SPREAD] > 0.0:
                here[i, MEAN] = max(here[i, MEAN], c.floors[i])
                spread = min(c.anchor[first + offset, i, SPREAD], 0.5 * here[i, MEAN])
                here[i, SPREAD], here[i, SCALE] = spread, 1.0 / spread
    c.moved[unit] = True
    return scores[best] - scores[VECTOR - 1]


@inline
def _defend(
    f: Fitting, c: Centring, kinds: tuple[Kind, Kind], unit: int, wholly: bool, size: int,
    noises: int,
) -> None:  # fmt: skip
    """Leave a share of the initial normal draws, or `wholly` of all, to the model itself.

    That bounds the weights, and finds paths that the guide has missed. Beside the share goes the
    log of the height of the rest, the guide's density, over that of the model.
    """
    first, last = f.plan.first_step[unit], f.plan.first_step[unit + 1]
    for step in range(first, last):
        kind, out = step_at(kinds, unit, step, first, size or len(f.rows), noises)
        log_height, height = 0.0, 1.0
        for j in range(min(kind.gaussians, kind.noises)):
            height *= out[kind.at.whitener + j * (kind.gaussians + 1)]
            if height > 1e100:
                log_height, height = log_height + log(height), 1.0
        share = 0.0
        if kind.gaussians and (wholly or last - first <= SHORT or step == first):
            # Under a guide that is nearly as wide as the model, few of these draws are wasted.
            is_wide = height < 2.0 and log_height == 0.0
            share = c.defence / (min(last - first + 39, 400) if is_wide else last - first + 39)
        out[kind.at.defence] = share
        out[kind.at.defence + 1] = log_height + log_of_normal(height * (1.0 - share), 0.0)


@cache
def fitter(size: int, noises: int) -> Any:
    """The fit for a number of coordinates and of noises. Zero stands for any."""

    @entry
    def fit(
        f: Fitting, c: Centring, kinds: tuple[Kind, Kind], start: int, stop: int, rounds: int,
        near: float, far: bool,
    ) -> float:  # fmt: skip
        """Take up to `rounds` steps for each unit, and return what they gained."""
        for unit in range(start, stop):
            if c.moved[unit]:
                first, last = f.plan.first_step[unit], f.plan.first_step[unit + 1]
                anchor, reference = pointer(c.anchor[first]), pointer(f.reference[first])
                for i in range((last - first) * f.reference[0].size):
                    reference[i] = anchor[i]
                c.moved[unit] = False
        gain, expanded = 0.0, start
        for unit in range(start, stop):
            left, is_final, last = rounds, False, f.plan.first_step[unit + 1]
            while not is_final:
                if left < rounds or unit == expanded:  # Short units are first expanded together.
                    until = unit + 1 if left < rounds else min(unit + BATCH, stop)
                    expand(f, kinds, unit, until, far, size, noises)
                    expanded = max(expanded, until)
                narrow = backward(f, kinds, unit, c.seen[unit] if left == 0 else last, size, noises)
                is_final = left == 0
                if not is_final and _distance(f, c, kinds, unit, size, noises) < near:
                    left, is_final = 0, c.seen[unit] == last - 1
                elif not is_final:
                    step_gain = _improve(f, c, kinds, unit, far)
                    left, gain = (left - 1) * (step_gain > 1.0), gain + step_gain
            _defend(f, c, kinds, unit, narrow, size, noises)
        return gain

    return fit
