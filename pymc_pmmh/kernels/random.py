"""Counter-based random numbers: each is a pure function of a key and a position.

The generator is SplitMix64 (Steele, Lea and Flood, 2014), whose n-th output needs no earlier one.
An output also serves as the key of a further stream, which gives the tree seed, step, site, particle.
"""

import math

import numpy as np

from pymc_pmmh.kernels.elementary import ONE_BITS, log_of_normal, sin_pi
from pymc_pmmh.kernels.native import from_bits, high_bits, inline, plus, routine, times, to_bits

GOLDEN, FIRST_MIX, SECOND_MIX = (
    word - 2**64 for word in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)


@inline
def split(key: int, position: int) -> int:
    """The 64 bits at `position` in the stream of `key`."""
    z = plus(key, times(position + 1, GOLDEN))
    z = times(z ^ high_bits(z, 30), FIRST_MIX)
    z = times(z ^ high_bits(z, 27), SECOND_MIX)
    return z ^ high_bits(z, 31)


@inline
def _fraction(bits: int) -> float:
    return from_bits(high_bits(bits, 12) | ONE_BITS) - (1.0 - 2.0**-53)


@inline
def uniform(key: int, position: int) -> float:
    """A uniform draw that is neither 0 nor 1."""
    return _fraction(split(key, position))


@inline
def normal_pair(key: int, position: int) -> tuple[float, float]:
    """Two standard normal draws by Box and Muller's method, from positions 2n and 2n + 1."""
    radius = math.sqrt(-2.0 * log_of_normal(uniform(key, 2 * position), 0.0))
    bits = split(key, 2 * position + 1)
    angle = _fraction(bits) - 0.5
    # The angle covers half the circle; a bit that it did not use picks the half.
    signed = from_bits(to_bits(radius) | (bits << 63))
    return radius * sin_pi(angle), signed * sin_pi(0.5 - abs(angle))


@routine
def fill_normal(out: np.ndarray, key: int) -> None:
    """Fill a flat array of even length with standard normal draws."""
    half = out.size // 2
    first, second = out[:half], out[half:]
    for i in range(half):
        first[i], second[i] = normal_pair(key, i)
