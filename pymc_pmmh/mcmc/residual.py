"""What a surrogate leaves of the log likelihood, by the estimators' smooth approximations."""

import math
from typing import Any

import numpy as np

from pymc_pmmh.compiler.callbacks import Callback
from pymc_pmmh.mcmc.prior_force import PriorForce
from pymc_pmmh.mcmc.trajectories import SurrogatePosterior
from pymc_pmmh.numerics.native import call_vector, entry

OVERHEAD = 60_000
"""Rough nanoseconds of an evaluation, beside those of the approximations."""


@entry
def _call(address: int, argument: np.ndarray, out: np.ndarray) -> None:
    call_vector(address, argument, out)


class Residual:
    """It is a function of the position alone, and of the θ at which it was anchored."""

    pending = Callback.pending
    """Compiled code calls this object for a kick, and leaves here what it raises."""
    target: SurrogatePosterior
    """That of the trajectory that is being kicked."""

    def __init__(self, force: PriorForce, theta: np.ndarray, records: bool = False) -> None:
        assert force.gradients is not None
        self.force, self.theta, self.records = force, theta, records
        derivatives, self._pull_back = force.gradients
        self._parts = [own.anchored_at(theta) for own in derivatives]
        self.cost = OVERHEAD + sum(own.cost for own in derivatives)
        self.evaluations = 0
        self.seen: list[tuple[Any, ...]] = []
        """If it `records`: the target's arguments at each evaluation, the level, the log
        likelihood and the gradient."""

    def evaluate(self, t: SurrogatePosterior) -> tuple[float, np.ndarray]:
        """At the target's latest point: the whole log density, and the residual's gradient.

        Both are in standard coordinates.
        """
        level, gradients = float(t.result[0]), [t.arguments]
        self.evaluations += 1
        if math.isfinite(level):
            theta = self.force.parameters.constrain(t.position)[2]
            for value, gradient in (own.evaluate(theta) for own in self._parts):
                level, gradients = level + value, [*gradients, gradient]
        if math.isfinite(level):
            _call(self._pull_back.address, np.concatenate(gradients), found := t.result.copy())
            masked, gradient = found[0], found[1:]
            if math.isfinite((level := level + float(masked)) + gradient.sum()):
                if self.records:
                    self.seen.append((t.arguments.copy(), level, level - t.result[0], gradient))
                return level, gradient
        return -np.inf, np.full(self.force.size, np.nan)

    def __call__(self) -> None:
        self.target.kick[:] = self.evaluate(self.target)[1]

    def anchor_here(self) -> None:
        for own in self._parts:
            own.anchor_here()
