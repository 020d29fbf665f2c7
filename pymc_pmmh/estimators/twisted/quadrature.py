"""Passes forwards in time over a fitted guide: its smoothed law, and quadrature under that law.

In the terms of `backward`, the guide makes the path Gaussian. Each step's previous state and noise
then have a joint law, on whose *nodes* the model's own kernels run in place of particles.
"""

import math
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from pymc_pmmh.estimators.loop import LOOK_AHEAD, PROPAGATE, WEIGH, Plan, run_stage
from pymc_pmmh.estimators.twisted.stencils import (
    MEAN,
    NOMINAL,
    REACH,
    SCALE,
    SPREAD,
    WIDE,
    Fitting,
    Kind,
    of_noise,
    of_state,
    step_at,
)
from pymc_pmmh.numerics.elementary import exp, log
from pymc_pmmh.numerics.matrices import add_multiple, fill
from pymc_pmmh.numerics.native import VECTOR, entry, inline, pointer, shift, store, where
from pymc_pmmh.numerics.resampling import exponentiate

GAUSS_HERMITE = {1: 8, 2: 4, 3: 3}
"""The nodes along each axis of a product rule, by the number of axes."""
JOINT_SHARE = 0.25
"""Of the marginal sds that a stencil spans, if data read several coordinates at once.

Across whole ones its errors can outweigh the flattest direction, and the fit then runs away.
"""


class Rule(NamedTuple):
    """A quadrature for one kind of step, and the memory in which it works."""

    nodes: np.ndarray  # A row for each state and then each noise, in standard units.
    weights: np.ndarray
    base: np.ndarray  # Each node's log weight before the model: see `_normalise`.
    is_product: bool
    before: np.ndarray  # The frame of the transition.
    after: np.ndarray  # That of the data.
    work: np.ndarray


def new_rule(size: int, states: int, noises: int, rows: int, coordinates: int) -> Rule:
    """A step reads `states` of the `size`. Many axes get two nodes each, exact for a cubic."""
    axes = states + noises
    if is_product := axes in GAUSS_HERMITE:
        points, masses = np.polynomial.hermite_e.hermegauss(GAUSS_HERMITE[axes])
        nodes = np.array([*product(points, repeat=axes)]).T
        weights = np.prod([*product(masses / masses.sum(), repeat=axes)], axis=1)
    else:
        nodes = REACH * np.c_[np.zeros(axes), np.eye(axes), -np.eye(axes)]
        weights = np.r_[1 - axes / 3, np.full(2 * axes, 1 / 6)]
    weights = np.pad(weights, (0, padding := -len(weights) % WIDE))
    frames = (np.zeros((height, len(weights))) for height in (rows, rows, 3 * coordinates + 1))
    nodes = np.ascontiguousarray(np.pad(nodes, [(size - states, 0), (0, padding)]))
    with np.errstate(divide="ignore"):
        base = (nodes[size:] ** 2).sum(axis=0) / 2 + (np.log(weights) if is_product else 0)
    return Rule(nodes, weights, base, is_product, *frames)


@inline
def _predict(kind: Kind, out: Any, u: Any, m: Any, d: int, width: int) -> None:
    """m = A u, for rows of this width."""
    fill(m, 0.0, d * width)
    for n in range(kind.state_slopes):
        i, c = of_state(kind, n, d)
        add_multiple(shift(m, i * width), out[kind.at.slopes + n], shift(u, c * width), width)


@inline
def _combine(out: Any, law: Any, nodes: Any, terms: int, width: int) -> None:
    """A mean plus multiples of the first rows of the nodes."""
    if terms > 2:
        fill(out, law[0], width)
        for c in range(terms):
            add_multiple(out, law[1 + c], shift(nodes, c * width), width)
        return
    mean, first, second = law[0], law[1], law[2] * (terms - 1)
    for n in range(width):
        out[n] = mean + first * nodes[n] + second * nodes[(terms - 1) * width + n]


@inline
def _triangulate(u: Any, root: Any, size: int, width: int) -> None:
    """The first column of u, and then a Cholesky factor of what its other columns span."""
    for i in range(size):
        row = shift(root, i * width)
        fill(row, 0.0, width)
        row[0] = u[i * width]
        for j in range(i + 1):
            whole = 0.0
            for c in range(1, width):
                whole += u[i * width + c] * u[j * width + c]
            left = whole
            for c in range(1, 1 + j):
                left -= row[c] * root[j * width + c]
            if j == i:
                row[1 + j] = math.sqrt(left) if left > 1e-12 * whole else 0.0
            elif root[j * width + 1 + j] > 0.0:
                row[1 + j] = left / root[j * width + 1 + j]


@inline
def _length(row: Any, width: int) -> float:
    total = 0.0
    for c in range(1, width):
        total += row[c] * row[c]
    return math.sqrt(total)


@inline
def _add_twist(
    kind: Kind, out: Any, rule: Rule, sign: float, log_weights: Any, d: int, width: int
) -> None:
    """Add or subtract a step's log ψ at the coordinates before it, and keep its slope in m."""
    u, m, slope = pointer(rule.work), pointer(rule.work[d]), pointer(rule.work[2 * d])
    if d == 1:  # In one loop, which is twice as fast.
        A, gap = out[kind.at.slopes] * kind.state_slopes, out[kind.at.gap]
        q, Q = out[kind.at.q], out[kind.at.Q]
        for n in range(width):
            ahead = A * u[n] + gap
            slope[n] = q - 2 * Q * ahead
            log_weights[n] += sign * (q - Q * ahead) * ahead
        return
    _predict(kind, out, u, m, d, width)
    for i in range(d):
        for n in range(width):
            m[i * width + n] += out[kind.at.gap + i]
        fill(shift(slope, i * width), out[kind.at.q + i], width)
        for c in range(i + 1):
            Q = out[kind.at.Q + i * d + c]
            add_multiple(shift(slope, i * width), -Q, shift(m, c * width), width)
            add_multiple(shift(slope, c * width), -Q, shift(m, i * width), width)
    for i in range(d):
        for n in range(width):
            mean_slope = 0.5 * (out[kind.at.q + i] + slope[i * width + n])
            log_weights[n] += sign * mean_slope * m[i * width + n]


@inline
def _normalise(rule: Rule, log_weights: np.ndarray, out: np.ndarray) -> tuple[float, float]:
    """Put the nodes' weights in `out`. Return a and b, such that the step's factor is exp(a) b.

    A product rule corrects the guide's law by the ratio of the model's density to it. The other
    rule has a negative weight, so it averages the log of that ratio, as a variational bound does.
    """
    if not rule.is_product:
        total = 0.0
        for n in range(len(out)):
            out[n] = rule.weights[n]
            total += out[n] * log_weights[n]
        return total, 1.0
    for n in range(len(out)):
        log_weights[n] = where(log_weights[n] > -np.inf, log_weights[n], -np.inf)
    top, total, _ = exponentiate(log_weights, out)
    for n in range(len(out)):
        out[n] *= 1.0 / total
    return top, total


@cache
def passes(coordinates: int, noises: int) -> tuple[Any, Any]:
    """`smooth` and `integrate` for a number of coordinates and of noises. Zero stands for any."""
    # A system that small has no signals, so its coordinates are its states.
    columns = VECTOR if noises and coordinates + noises < VECTOR else 0

    @entry
    def smooth(
        f: Fitting, kinds: tuple[Kind, Kind], laws: np.ndarray, work: np.ndarray, new: np.ndarray
    ) -> float:
        """Put the smoothed moments in `new`, and return how far they lie from the reference.

        `laws` gets a row for each step's states and noises: the mean, then a covariance's root.
        """
        d, size = coordinates or len(f.rows), coordinates or f.plan.size
        width, u = columns or laws.shape[2], pointer(work)
        total, count, share = 0.0, 0.0, JOINT_SHARE if len(f.pairs) else 1.0
        for unit in range(len(f.plan.first_step) - 1):
            first = f.plan.first_step[unit]
            for step in range(first, f.plan.first_step[unit + 1]):
                (kind, out), law = step_at(kinds, unit, step, first, d, noises), pointer(laws[step])
                at, k, noise = kind.at, kind.noises, shift(law, size * width)
                _triangulate(u, law, size * (step > first), width)
                _predict(kind, out, law, u, d, width)
                for i in range(d):
                    u[i * width] += out[at.gap + i]
                for j in range(k):
                    e = shift(noise, j * width)
                    fill(e, 0.0, width)
                    e[0] = out[at.mean + j]
                    for c in range(j, k):
                        e[1 + size + c] = out[at.root + j * k + c]
                    for i in range(d):
                        add_multiple(e, -out[at.gain + j * d + i], shift(u, i * width), width)
                    new[step, d + j, MEAN] = e[0]
                    new[step, d + j, SPREAD] = spread = max(_length(e, width), 1e-9)
                    new[step, d + j, SCALE] = 1.0 / spread
                for n in range(kind.state_slopes, len(kind.slopes)):
                    i, j = of_noise(kind, n, d, size)
                    e = shift(noise, j * width)
                    add_multiple(shift(u, i * width), out[at.slopes + n], e, width)
                for i in range(d):
                    old, own = f.reference[step, i], shift(u, i * width)
                    ratio, mean = share * _length(own, width), old[MEAN] + old[SPREAD] * own[0]
                    spread = old[SPREAD] * ratio
                    if spread > 1e-12 * abs(mean):
                        total += (share * own[0]) ** 2 + abs(ratio * ratio - 1) * share**2
                        count += 1
                    else:  # A value that is certain at this θ may differ at another.
                        spread = NOMINAL * (1.0 if f.logged[i] or mean == 0.0 else abs(mean))
                    new[step, i, MEAN], new[step, i, SPREAD] = mean, spread
                    new[step, i, SCALE] = 1.0 / spread
        return total / max(count, 1.0)

    @entry
    def integrate(
        f: Fitting, kinds: tuple[Kind, Kind], laws: np.ndarray, rules: tuple[Rule, Rule],
        adjoints: Plan, env: np.ndarray,
    ) -> float:  # fmt: skip
        """The log likelihood. The kernels of `adjoints` add its gradient to their `env`.

        A step's part of that is the mean slope of its data's log density, and of the twisting
        function after it, with its noise held (Fisher's identity).
        """
        d, size, total = coordinates or len(f.rows), coordinates or f.plan.size, 0.0
        factor = 1.0  # Of the likelihood, whose log has yet to join the total.
        predicted = f.probes.shape[1] - d  # These rows also hold the coordinates' adjoints.
        for unit in range(len(f.plan.first_step) - 1):
            first, last = f.plan.first_step[unit], f.plan.first_step[unit + 1]
            for step in range(first, last):
                kind, out = step_at(kinds, unit, step, first, d, noises)
                rule, law = rules[0] if step == first else rules[1], laws[step]
                before, after, width = rule.before, rule.after, len(rule.weights)
                u, log_weights = pointer(rule.work), pointer(rule.work[3 * d])
                store(pointer(rule.base), log_weights, width)
                for i in range(size * (step == first), size + kind.noises):
                    row = shift(u, i * width) if i < size else pointer(before[i + 1])
                    terms = size + kind.noises if i >= size else i + 1
                    _combine(row, pointer(law[i]), pointer(rule.nodes), terms, width)
                    if i < size:
                        old, state = f.reference[step - 1, i], pointer(before[i])
                        for n in range(width):
                            state[n] = old[MEAN] + old[SPREAD] * row[n]
                        for n in range(width * f.logged[i]):
                            state[n] = exp(state[n])
                    else:
                        factor *= law[i, 1 + i]
                        for n in range(width):
                            log_weights[n] -= 0.5 * row[n] * row[n]
                if step > first:
                    _add_twist(kind, out, rule, -1.0, log_weights, d, width)

                run_stage(f.plan, f.env, step, LOOK_AHEAD, before, 0)
                for i in range(d):
                    here, value = f.reference[step, i], pointer(before[predicted + i])
                    own, state = shift(u, i * width), pointer(after[f.rows[i]])
                    for n in range(width):
                        own[n] = state[n] = value[n]
                    for n in range(width * f.logged[i]):
                        own[n] = log(own[n])
                    for n in range(width):
                        own[n] = (own[n] - here[MEAN]) * here[SCALE]
                weights, slopes = pointer(after[size]), pointer(after[predicted])
                fill(weights, 0.0, width), fill(slopes, 0.0, d * width)
                run_stage(f.plan, f.env, step, WEIGH, after, 0)
                for n in range(width):
                    log_weights[n] += weights[n]
                if step + 1 < last:
                    kind, out = step_at(kinds, unit, step + 1, first, d, noises)
                    _add_twist(kind, out, rule, 1.0, log_weights, d, width)
                    for n in range(kind.state_slopes):
                        i, c = of_state(kind, n, d)
                        pull = out[kind.at.slopes + n] * f.reference[step, c, SCALE]
                        slope = pointer(rule.work[2 * d + i])
                        for node in range(width):
                            slopes[c * width + node] += pull * slope[node]
                top, mass = _normalise(rule, rule.work[3 * d], after[size])
                total, factor = total + top, factor * mass
                if not 1e-50 < factor < 1e50:
                    total, factor = total + log(factor), 1.0

                for i in range(d):
                    own, state = shift(slopes, i * width), pointer(after[f.rows[i]])
                    for n in range(width):
                        own[n] *= weights[n]
                    for n in range(width * f.logged[i]):
                        own[n] /= state[n]
                run_stage(adjoints, env, step, WEIGH, after, 0)
                store(slopes, pointer(before[predicted]), d * width)
                run_stage(adjoints, env, step, PROPAGATE, before, 0)
        return total + log(factor)

    return smooth, integrate


def collect(env: Any, row: Any, frame: Any, width: int, key: int) -> None:
    """A kernel that adds rows of adjoints to their places, in `env` or else in the frame.

    `row` holds the first of those rows, how many go to `env`, how many in all, and their places.
    """
    for j in range(int(row[2])):
        adjoint, place = shift(frame, (int(row[0]) + j) * width), int(row[3 + j])
        if j < row[1]:
            total = 0.0
            for n in range(0, width, VECTOR):
                total += (adjoint[n] + adjoint[n + 1]) + (adjoint[n + 2] + adjoint[n + 3])
            env[place] += total
        else:
            add_multiple(shift(frame, place * width), 1.0, adjoint, width)
