"""The kernels with which a twisted filter guides each particle. `backward` fits their rows.

They are loops, so that their code does not grow with the state. Each is compiled for its sizes.
"""

import math
from functools import cache
from typing import Any

import numpy as np

from pymc_pmmh.estimators.twisted.coordinates import Frame, columns
from pymc_pmmh.numerics.elementary import exp, log
from pymc_pmmh.numerics.matrices import FULL, LOWER, UPPER, fill, matrix_product
from pymc_pmmh.numerics.native import LANES, inline, shift, stack, store, where
from pymc_pmmh.numerics.random import split, uniform

SOFTNESS = 4.0
"""The size of log ψ from which a softened one grows like a logarithm."""
WIDEST = 3.0
"""With the size of the state: the range to which a defended series clips log ψ."""


def _lanes(rows: int) -> int:
    """How many particles to take at a time, so that this many rows of them stay in the cache."""
    return LANES if rows <= 8 else 16


@inline
def _finite(value: float) -> float:
    return where(abs(value) < 1e100, value, 0.0)


@inline
def _small_product(
    out: Any, x: Any, matrix: Any, rows: int, columns: int, shape: int, lanes: int, count: int
) -> None:
    """`matrix_product` in vectors as wide as those of the loops that wait for it."""
    for i in range(rows):
        for n in range(count):
            total = 0.0
            for j in range(columns):
                if shape == FULL or (j >= i if shape == UPPER else j <= i):
                    total += matrix[i * columns + j] * x[j * lanes + n]
            out[i * lanes + n] = total


@cache
def reference_noise(frame: Frame, noises: int) -> Any:
    first = frame.noise

    def kernel(env: Any, row: Any, particles: Any, width: int, key: int) -> None:
        for j in range(noises):
            fill(shift(particles, (first + j) * width), row[j], width)

    return kernel


@cache
def look_ahead(frame: Frame, k: int, logged: tuple[bool, ...], softened: bool) -> Any:
    """From the predicted coordinates: log ψ, which joins the log weight, and the noise's centre.

    The future of a count is skewed, and a parabola overstates how fast its chance falls. So with
    counts, ψ is `softened` to the tails of a Student-t, and the steering with it.
    """
    d, size, twist, predicted = frame.coordinates, frame.size, frame.log_twist, frame.predicted
    at, lanes, is_logged = columns(d, k, 0), _lanes(max(d, k)), np.array(logged)
    room, any_logged = max(d, k) * lanes, any(logged)
    multiply = _small_product if d <= 2 else matrix_product

    def kernel(env: Any, row: Any, particles: Any, width: int, key: int) -> None:
        m, product, log_twist, shrink = stack(room), stack(room), stack(LANES), stack(LANES)
        for start in range(0, width, lanes):
            count, block = min(lanes, width - start), shift(particles, start)
            for i in range(d):
                own, scale, offset = shift(m, i * lanes), row[at.scale + i], row[at.offset + i]
                store(shift(block, (predicted + i) * width), own, count)
                for n in range(count * (any_logged and is_logged[i])):
                    own[n] = log(own[n])
                for n in range(count):
                    own[n] = _finite(own[n] * scale - offset)
            multiply(product, m, shift(row, at.Q), d, d, LOWER, lanes, count)
            fill(log_twist, 0.0, count)
            for i in range(d):
                for n in range(count):
                    log_twist[n] += (row[at.q + i] - product[i * lanes + n]) * m[i * lanes + n]
            for n in range(count):
                # Far from the reference, its size would swamp the digits of the weights.
                value = _finite(log_twist[n])
                value = math.copysign(where(abs(value) < 1e6, value, 1e6), value)
                if softened:
                    stretch = 1.0 + abs(value) * (1 / SOFTNESS)
                    value, shrink[n] = math.copysign(SOFTNESS * log(stretch), value), 1.0 / stretch
                log_twist[n], product[n] = value, block[size * width + n] + value
            store(log_twist, shift(block, twist * width), count)
            store(product, shift(block, size * width), count)
            multiply(product, m, shift(row, at.gain), k, d, FULL, lanes, count)
            for j in range(k):
                own = shift(product, j * lanes)
                for n in range(count):
                    own[n] = _finite(row[at.mean + j] - own[n]) * (shrink[n] if softened else 1.0)
                store(own, shift(block, (twist + 1 + j) * width), count)
        if row[at.defence] > 0.0:
            log_weights, log_twists = (
                shift(particles, size * width),
                shift(particles, twist * width),
            )
            _clip(log_weights, log_twists, width, WIDEST + size)

    return kernel


@inline
def _clip(log_weights: Any, log_twists: Any, count: int, widest: float) -> None:
    """Raise each log ψ, and the log weight that includes it, to within `widest` of the highest.

    A stray particle then lives on, as it may have found another mode. So that it cannot take over,
    it is raised only until it would have about a fifth of the offspring.
    """
    highest, best, alive = -np.inf, -np.inf, 0
    for n in range(count):
        if log_weights[n] > -np.inf:
            highest, best, alive = max(highest, log_twists[n]), max(best, log_weights[n]), alive + 1
    ceiling = best + log(alive / 4)
    for n in range(count):
        rise = min(highest - widest - log_twists[n], ceiling - log_weights[n])
        if rise > 0.0:
            log_twists[n] += rise
            log_weights[n] += rise


@cache
def steer(frame: Frame, k: int, gaussians: int) -> Any:
    """Turn standard normal noise into the guide's, and weigh it by the ratio of their densities.

    A count gets only the centre of its noise, as the shift that tilts it. A defended step draws
    from a defensive mixture (Hesterberg, 1995) of the guide and the model.
    """
    size, twist, centre, g = frame.size, frame.log_twist, frame.centre, gaussians
    at, lanes = columns(frame.coordinates, k, 0), _lanes(g)
    room, multiply = max(g, 1) * lanes, _small_product if g <= 2 else matrix_product

    def kernel(env: Any, row: Any, particles: Any, width: int, key: int) -> None:
        white, noise, squares, log_ratio = stack(room), stack(room), stack(LANES), stack(LANES)
        share, log_height = row[at.defence], row[at.defence + 1]
        for start in range(0, width, lanes):
            count, block = min(lanes, width - start), shift(particles, start)
            for j in range(g):
                store(shift(block, (size + 1 + j) * width), shift(white, j * lanes), count)
                for n in range(0, count, 2):
                    white[j * lanes + n + 1] = -white[j * lanes + n]
            multiply(noise, white, shift(row, at.root), g, g, UPPER, lanes, count)
            if share > 0.0:  # `noise` is still measured from its centre.
                turn = uniform(split(key, 0), start)
                for n in range(count):
                    place = turn + n / count
                    squares[n] = where(place < 1.0, place, place - 1.0)
                for j in range(g):
                    for n in range(count):
                        plain = white[j * lanes + n] - block[(centre + j) * width + n]
                        noise[j * lanes + n] = where(
                            squares[n] < share, plain, noise[j * lanes + n]
                        )
                multiply(white, noise, shift(row, at.whitener), g, g, UPPER, lanes, count)
            fill(squares, 0.0, count), fill(log_ratio, log_height, count)
            for j in range(g):
                for n in range(count):
                    noise[j * lanes + n] = e = (
                        noise[j * lanes + n] + block[(centre + j) * width + n]
                    )
                    squares[n] += e * e
                    log_ratio[n] += 0.5 * (e * e - white[j * lanes + n] * white[j * lanes + n])
                store(shift(noise, j * lanes), shift(block, (size + 1 + j) * width), count)
            for j in range(g, k):
                store(
                    shift(block, (centre + j) * width), shift(block, (size + 1 + j) * width), count
                )
            for n in range(count * (share > 0.0)):
                held = where(log_ratio[n] < 200.0, log_ratio[n], 200.0)  # Or exp could overflow.
                log_ratio[n] += log(share + exp(held)) - held
            for n in range(count):
                log_weight = block[size * width + n] - block[twist * width + n] - log_ratio[n]
                # Noise this large has no mass under the model, and could overflow the transition.
                log_ratio[n] = where(squares[n] < 1e6, log_weight, -np.inf)
            store(log_ratio, shift(block, size * width), count)

    return kernel
