"""The particles of an independent group with few noises: a lattice, shifted at random.

Each particle has a logistic law about the guide's centre. Its tails are so much heavier than the
integrand's that the weights fade smoothly towards the faces of the unit cube. The mean over a
lattice then has a variance that falls far faster than 1 / N (Sloan and Joe, 1994).

A tenth of the particles are *scouts*, which cover the prior in case the guide has missed a mode.
Each place belongs to the kind of particle that is the denser there, and the other kind has no
weight in it (Veach and Guibas, 1995). So scouts add no noise where the guide is good.
"""

import math
from functools import cache
from typing import Any

import numpy as np

from pymc_pmmh.estimators.twisted.coordinates import Frame, columns
from pymc_pmmh.numerics.elementary import log_of_normal
from pymc_pmmh.numerics.native import LANES, shift, stack, store, where
from pymc_pmmh.numerics.random import lattice, uniform

MOST_NOISES, FEWEST_PARTICLES = 4, 8
"""Beyond these, normal draws are the quieter."""
WIDE, TIGHT, SCOUTING = 1.2, 0.7, 0.6
"""Logistic scales: for a lattice with about three points along each axis, for a sparser one, and
that which is most like a standard normal law."""
FARTHEST = 8.5
"""The sds that no normal draw exceeds. Beyond them the model could overflow."""


@cache
def _design(particles: int, noises: int) -> tuple[np.ndarray, float, int]:
    scouts = math.ceil(particles / 10)
    points = np.c_[lattice(particles - scouts, noises), lattice(scouts, noises)]
    return points, WIDE if particles - scouts >= 3**noises - 2 else TIGHT, scouts


def lay_out(frame: Frame, rows: np.ndarray, particles: int) -> None:
    """Fill the rows of a frame that only a series would use with the constants of `scatter`."""
    points, scale, scouts = _design(particles, k := frame.noises)
    rows[frame.centre : frame.centre + k, :particles] = points
    rows[frame.log_twist, : particles - scouts] = scale
    counts, scales = np.array([particles - scouts, scouts]), np.array([scale, SCOUTING])
    rows[frame.predicted, :2] = np.log(counts / particles * (math.sqrt(2 * math.pi) / scales) ** k)


@cache
def scatter(frame: Frame) -> Any:
    """The kernel that draws the noise, and weighs it by the ratio of the densities."""
    d, k, size = frame.coordinates, frame.noises, frame.size
    lattices, scales, constants = frame.centre, frame.log_twist, frame.predicted
    at, room = columns(d, k, 0), k * LANES

    def kernel(env: Any, row: Any, particles: Any, width: int, key: int) -> None:
        centre, turn, white, noise = stack(k), stack(k), stack(room), stack(room)
        log_density, log_weight = stack(LANES), stack(LANES)
        for j in range(k):
            centre[j], turn[j] = row[at.mean + j], uniform(key, -1 - j)
            for i in range(d):
                centre[j] -= row[at.gain + j * d + i] * row[at.gap + i]
        scale, log_height = particles[scales * width], row[at.defence + 1]
        guided, scouting = (
            particles[constants * width] + log_height,
            particles[constants * width + 1],
        )
        head_start = guided - scouting + k * math.log(math.sqrt(2 * math.pi) / SCOUTING)
        for start in range(0, width, LANES):
            count, block = min(LANES, width - start), shift(particles, start)
            for n in range(count):
                total = 0.0
                for j in range(k):
                    u = block[(lattices + j) * width + n] + turn[j]
                    u -= np.floor(u)
                    low, high = log_of_normal(u + 1e-300, 0.0), log_of_normal(1.0 - u, 0.0)
                    white[j * LANES + n], total = low - high, total + low + high
                log_density[n] = total
            for n in range(count):
                is_scout = block[scales * width + n] == 0.0
                lead, squares, guide_squares = head_start, 0.0, 0.0
                for j in range(k - 1, -1, -1):
                    e, t = centre[j], 0.0
                    for c in range(j, k):
                        e += row[at.root + j * k + c] * scale * white[c * LANES + n]
                    noise[j * LANES + n] = e = where(is_scout, SCOUTING * white[j * LANES + n], e)
                    for c in range(j, k):
                        t += row[at.whitener + j * k + c] * (noise[c * LANES + n] - centre[c])
                    # Any border is unbiased, so the two densities need only be rough.
                    lead += 0.5 * e * e - abs(t) * (1 / scale)
                    squares, guide_squares = squares + e * e, guide_squares + t * t
                is_near = min(squares, guide_squares) < k * FARTHEST**2
                own = log_density[n] + where(is_scout, scouting, guided) + 0.5 * squares
                counts = ((lead > 0.0) != is_scout) & is_near
                log_weight[n] = where(counts, block[size * width + n] - own, -np.inf)
            for j in range(k):
                store(shift(noise, j * LANES), shift(block, (size + 1 + j) * width), count)
            store(log_weight, shift(block, size * width), count)

    return kernel
