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
from pymc_pmmh.estimators.twisted.backward import (
    MEAN,
    SCALE,
    SPREAD,
    Fitting,
    Kind,
    backward,
    step_at,
)
from pymc_pmmh.numerics.elementary import log
from pymc_pmmh.numerics.matrices import fill
from pymc_pmmh.numerics.native import VECTOR, entry, inline, pointer, routine, stack

SHARES = (1.0, 0.3, 0.06, 0.0)
"""Of a Gauss–Newton step, tried side by side in the lanes of one vector."""
NEAR = 0.5
"""The mean squared distance, in spreads, from the reference at which a fit still stands.

Within it the anchor is the safer: it averages over many paths, where a step finds one mode.
"""
IMPOSSIBLE = -1e9
"""The log density that counts for a step whose data a path cannot explain."""
SHORT = 30
"""Steps of a series that is always defended."""


class Centring(NamedTuple):
    anchor: np.ndarray  # The reference from which every θ starts.
    varies: np.ndarray  # By step and coordinate: 1 if the spread is more than a nominal one.
    floors: np.ndarray  # For each coordinate: a bound that its stencil must not pass, or -inf.
    seen: np.ndarray  # For each unit: the step from which it looks only to the next data.
    trials: np.ndarray  # The paths that are tried, by step of a unit, and coordinate or noise.
    frame: np.ndarray
    moved: np.ndarray  # Whether each unit's reference has left the anchor.


@inline
def _predict(kind: Kind, out: Any, u: Any, m: Any, d: int) -> None:
    """m = A u"""
    fill(m, 0.0, d)
    for n in range(kind.state_slopes):
        m[kind.slopes[n, 0]] += out[kind.at.slopes + n] * u[kind.slopes[n, 1]]


@inline
def _pull(kind: Kind, out: Any, j: int, m: Any, d: int) -> float:
    total = 0.0
    for i in range(d):
        total += out[kind.at.gain + j * d + i] * m[i]
    return total


@inline
def _distance(f: Fitting, c: Centring, kinds: tuple[Kind, Kind], unit: int, size: int) -> float:
    """How far the mean of the fitted law is from the reference. No coordinate counts above 1."""
    d, first = size or len(f.rows), f.plan.first_step[unit]
    u, m, e = pointer(f.vectors[0]), pointer(f.vectors[1]), pointer(f.vectors[2])
    total = count = 0.0
    for step in range(first, f.plan.first_step[unit + 1]):
        kind, out = step_at(kinds, unit, step, first)
        _predict(kind, out, u, m, d)
        for i in range(d):
            u[i] = m[i] + out[kind.at.gap + i]
        for j in range(kind.noises):
            e[j] = out[kind.at.mean + j] - _pull(kind, out, j, u, d)
        for n in range(kind.state_slopes, len(kind.slopes)):
            u[kind.slopes[n, 0]] += out[kind.at.slopes + n] * e[kind.slopes[n, 1] - f.plan.size - 1]
        for i in range(d):
            total += c.varies[step, i] * min(u[i] * u[i], 1.0)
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
        kind, out = step_at(kinds, unit, step, first)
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
def _defend(kinds: tuple[Kind, Kind], unit: int, first: int, last: int, wholly: bool) -> None:
    """Leave a share of the initial normal draws, or `wholly` of all, to the model itself.

    That bounds the weights, and finds paths that the guide has missed. It wastes about four
    particles' worth of a series.
    """
    share = 4 / (last - first + 39)
    for step in range(first, last if wholly else first + 1):
        kind, out = step_at(kinds, unit, step, first)
        if kind.gaussians:
            out[kind.at.defence] = share


@cache
def fitter(size: int, noises: int) -> Any:
    """The fit for a number of coordinates and of noises. Zero stands for any."""

    @entry
    def fit(
        f: Fitting, c: Centring, kinds: tuple[Kind, Kind], start: int, stop: int, rounds: int,
        near: float, far: bool,
    ) -> float:  # fmt: skip
        """Take up to `rounds` steps for each unit, and return what they gained."""
        gain = 0.0
        for unit in range(start, stop):
            first, last = f.plan.first_step[unit], f.plan.first_step[unit + 1]
            if c.moved[unit]:
                anchor, reference = pointer(c.anchor[first]), pointer(f.reference[first])
                for i in range((last - first) * f.reference[0].size):
                    reference[i] = anchor[i]
                c.moved[unit] = False
            left, is_final = rounds, False
            while not is_final:
                seen = c.seen[unit] if left == 0 else last
                narrow = backward(f, kinds, unit, seen, far, size, noises)
                is_final = left == 0
                if not is_final and _distance(f, c, kinds, unit, size) < near:
                    left, is_final = 0, c.seen[unit] == last - 1
                elif not is_final:
                    step_gain = _improve(f, c, kinds, unit, far)
                    left, gain = (left - 1) * (step_gain > 1.0), gain + step_gain
            _defend(kinds, unit, first, last, narrow or last - first <= SHORT)
        return gain

    return fit
