"""A noise-free approximation to the log likelihood, with its gradient, for proposals to follow.

The guide is fitted again around its own smoothed moments until they stand still, which gives
about the best Gaussian law for the path. `quadrature` then integrates each step under that law.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pymc_pmmh.compiler.codegen import Kernel
from pymc_pmmh.compiler.derivatives import adjoints
from pymc_pmmh.compiler.expressions import Expr, apply, load, ordered, switch
from pymc_pmmh.compiler.program import Program
from pymc_pmmh.estimators.loop import Plan
from pymc_pmmh.estimators.plan import Calls, make_plan
from pymc_pmmh.estimators.protocol import Method, NotApplicableError, Settings
from pymc_pmmh.estimators.twisted.quadrature import collect, new_rule, passes
from pymc_pmmh.estimators.twisted.reference import FOLLOWING_ROUNDS, starts
from pymc_pmmh.estimators.twisted.stencils import MEAN, NOMINAL, SCALE, SPREAD
from pymc_pmmh.estimators.twisted.workspace import Anchor, Parts, TwistedFilter
from pymc_pmmh.numerics.native import VECTOR

MOST_STATES = 40
"""The work of a step grows as the cube of their number."""
FAR = 30.0
"""The distance, as `centring` measures it, from which a step to the mean needs a line search."""
SETTLED, LOOSELY_SETTLED = 0.03, 1.0
"""The distance at which the moments stand. A product rule corrects independent groups in full."""


class Adjoints(NamedTuple):
    """Kernels that add the gradient to the second half of their `env`."""

    program: Program
    plan: Plan
    calls: list[Calls]  # They own the constants to which the plan points.
    rows: int  # Of their frame.


def compile_adjoints(
    parts: Parts, predictions: Sequence[Sequence[Expr]], densities: Sequence[Expr]
) -> Adjoints:
    frame, environment = parts.frame, parts.program.environment
    varies = np.zeros(environment.size, bool)
    varies[environment.varying] = True

    def is_parameter(node: Expr) -> bool:
        return node.op == "env" and bool(varies[np.asarray(node.args[0].value, int)].any())

    reads = ordered([*densities, *(expr for own in predictions for expr in own)])
    if frame.size > MOST_STATES or any(
        node.op == "callback" or (node.op == "env" and not node.args[0].known) for node in reads
    ):
        raise NotApplicableError
    weight = load("frame", frame.size)
    seeds = [load("frame", frame.predicted + i) for i in range(frame.coordinates)]
    found = [adjoints(own, seeds, is_parameter) for own in predictions]
    found += [
        adjoints([own], [weight], lambda node: node.op == "frame" or is_parameter(node))
        for own in densities
    ]
    found = [sorted(own, key=lambda pair: pair[0].op) for own in found]
    # A node of weight zero may hold anything.
    outputs = [
        [switch(apply("lt", apply("abs", a), np.inf), a, 0) for _, a in own] for own in found
    ]
    try:
        kernels = [dict(enumerate(own, frame.rows)) for own in outputs]
        program = Program(environment, kernels, parts.layout.name)
    except ValueError as error:  # With its derivatives, the model is too large to compile.
        raise NotApplicableError from error

    places = {"env": len(program.new_env()) + np.arange(environment.size)}
    places["frame"] = np.zeros(frame.rows, int)
    places["frame"][frame.coordinate_rows] = frame.predicted + np.arange(frame.coordinates)
    computing, collecting = [], []
    for like, kernel, own in zip([*parts.moves, *parts.data], program.kernels, found, strict=True):
        head = frame.rows, sum(read.op == "env" for read, _ in own), len(own)
        ends = (places[read.op][np.asarray(read.args[0].value, int)] for read, _ in own)
        rows = np.column_stack(np.broadcast_arrays(*head, *ends)).astype(float)
        computing.append(like._replace(kernel=kernel))
        collecting.append(like._replace(kernel=Kernel(collect, rows, 0.0)))
    plan, second = (make_plan(parts.layout, own) for own in (computing, collecting))
    in_turn = np.stack([plan.calls, second.calls], axis=1).reshape(-1, plan.calls.shape[1])
    plan = plan._replace(first_call=2 * plan.first_call, calls=in_turn)
    return Adjoints(program, plan, [*computing, *collecting], frame.rows + max(map(len, found)))


def approximation_at(
    parts: Parts, stencil_plan: Plan, adjoints: Adjoints, logged: np.ndarray, theta: np.ndarray
) -> "GaussianApproximation":
    """From the start that settles on the highest value."""
    found = [
        GaussianApproximation(parts, stencil_plan, adjoints, start)
        for start in starts(parts, stencil_plan, logged, theta)
    ]
    return max(found, key=lambda own: own.value if own.value < np.inf else -np.inf)


class GaussianApproximation:
    """Its value at one θ is a function of that θ, and of the one at which it was last anchored."""

    def __init__(self, parts: Parts, stencil_plan: Plan, adjoints: Adjoints, start: Anchor) -> None:
        layout, frame, self._adjoints = parts.layout, parts.frame, adjoints
        self._start = moments = start.moments
        moments[..., SPREAD] = np.where(moments[..., SPREAD] > 0, moments[..., SPREAD], NOMINAL)
        moments[..., SCALE] = 1 / moments[..., SPREAD]
        self._varies = np.zeros_like(start.varies)
        # Counts are taken as normal, with their own mean and variance.
        parts = parts._replace(gaussians=parts.noises)
        settings = Settings(1, Method.TWISTED, replace(start, varies=self._varies))
        self._guide = TwistedFilter(parts, stencil_plan, settings)
        self._kinds = self._guide.kinds[0], self._guide.kinds[-1]
        self._rules = tuple(
            new_rule(frame.size, states, kind.noises, adjoints.rows, frame.coordinates)
            for states, kind in zip((0, frame.size), self._kinds, strict=True)
        )
        width = -(-(1 + frame.size + frame.noises) // VECTOR) * VECTOR
        self._laws = np.zeros((layout.timeline.steps, frame.size + frame.noises, width))
        self._work, self._smoothed = np.zeros((frame.coordinates, width)), moments.copy()
        self._env = np.r_[adjoints.program.new_env(), np.zeros(adjoints.program.environment.size)]
        self._passes = passes(*parts.unrolled)
        is_corrected = not layout.is_process and self._rules[0].is_product
        self._settled = LOOSELY_SETTLED if is_corrected else SETTLED
        self.value = np.nan
        """Of the latest evaluation."""
        for _ in range(2):
            self.evaluate(start.theta)
            self.anchor_here()

    def anchor_here(self) -> None:
        if np.isfinite(self.value + self._smoothed.sum()):
            self._start = self._smoothed.copy()
        means, spreads = (self._start[:, : self._varies.shape[1], i] for i in (MEAN, SPREAD))
        self._varies[:] = (spreads != NOMINAL) & (spreads != NOMINAL * abs(means))

    def evaluate(self, theta: np.ndarray) -> tuple[float, np.ndarray]:
        guide, (smooth, integrate), program = self._guide, self._passes, self._adjoints.program
        fitting, environment = guide.fitting, program.environment
        guide.program.fill(fitting.env, theta)
        guide.fit_from(self._start, FOLLOWING_ROUNDS, FAR)
        for rounds_left in range(FOLLOWING_ROUNDS, -1, -1):
            distance = smooth(fitting, self._kinds, self._laws, self._work, self._smoothed)
            if not (distance > self._settled and rounds_left):
                break
            guide.fit_from(self._smoothed, 0)
        program.fill(self._env, theta)
        gradient = self._env[-environment.size :]
        gradient[:] = 0.0
        plan = self._adjoints.plan
        self.value = integrate(fitting, self._kinds, self._laws, self._rules, plan, self._env)
        return self.value, gradient[environment.varying]
