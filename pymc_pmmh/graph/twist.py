"""The two kernels with which a twisted filter guides each particle. See `kernels.twist`."""

import math
from functools import cache

import numpy as np

from pymc_pmmh.graph.codegen import Kernel, write_kernel
from pymc_pmmh.graph.expressions import Expr, Level, apply, constant, dot, load, switch
from pymc_pmmh.kernels.twist import layout


def _coefficients(size: int, noises: int) -> dict[str, np.ndarray]:
    named, start = {}, 0
    for name, shape in layout(size, noises).items():
        entries = [load("row", start + i) for i in range(math.prod(shape))]
        named[name], start = np.array(entries).reshape(shape), start + len(entries)
    return named


def _finite(value: Expr, bound: float) -> Expr:
    return switch(apply("lt", apply("abs", value), bound), value, 0)


@cache
def look_kernel(logged: tuple[bool, ...], noises: int) -> Kernel:
    """From where the reference noise leads: minus the outlook, v - V m, and the resampling score."""
    size, c = len(logged), _coefficients(len(logged), noises)
    states = [load("source", i) for i in range(size)]
    states = [apply("log", x) if log else x for x, log in zip(states, logged, strict=True)]
    m = [_finite(x * c["scale"][i] - c["offset"][i], 1e100) for i, x in enumerate(states)]
    slopes = [
        c["q"][i] - m[i] * (c["Q"][i, i] * 0.5) - dot(c["Q"][i, :i], m[:i]) for i in range(size)
    ]
    # Far from the reference the parabola means nothing, and its size would swamp the weights' digits.
    outlook = apply("minimum", apply("maximum", _finite(dot(slopes, m), np.inf), -1e6), 1e6)
    outputs = {size + j: _finite(c["v"][j] - dot(c["V"][j], m), 1e100) for j in range(noises)}
    return write_kernel(
        {0: -outlook, **outputs, size + noises: load("source", size + noises) + outlook},
        "The guide",
    )


@cache
def steer_kernel(size: int, noises: int, defended: bool) -> Kernel:
    """Turn standard normal noise into the guide's, and weigh it by the ratio of their densities."""
    c = _coefficients(size, noises)
    root, (defence, log_height) = c["L"], c["defence"]
    plain = [load("target", size + j) for j in range(noises)]
    centre = [load("source", size + j) for j in range(noises)]
    noise, gaps = [constant(0)] * noises, plain
    for j in reversed(range(noises)):
        noise[j] = (centre[j] + plain[j] - dot(root[j + 1 :, j], noise[j + 1 :])) * root[j, j]
    if defended:
        defends = apply("lt", Expr("uniform", (), 0, Level.PARTICLE), defence)
        noise = [switch(defends, own, guided) for own, guided in zip(plain, noise, strict=True)]
        gaps = [
            noise[j] / root[j, j] + dot(root[j + 1 :, j], noise[j + 1 :]) - centre[j]
            for j in range(noises)
        ]
    log_ratio = log_height + (dot(noise, noise) - dot(gaps, gaps)) * 0.5
    if defended:
        held = apply("minimum", log_ratio, 200)  # Or the exponential could overflow.
        log_ratio = apply("log", defence + apply("exp", held)) + (log_ratio - held)
    log_weight = load("target", size + noises) - log_ratio
    return write_kernel(dict(enumerate([*noise, log_weight], size)), "The guide")
