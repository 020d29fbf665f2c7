"""Coordinates in which hierarchical normal effects have no funnel, whether centred or not.

If the data say of each effect what a normal observation would, its law given the other parameters
is normal too. Measured from that mean, in that sd, it hardly depends on them (Kleppe, 2019).
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pymc_pmmh.model.parameters import Parameters
from pymc_pmmh.process.graphs import rebuild, substitute
from pymc_pmmh.process.values import Values


class Effects(NamedTuple):
    """A normal parameter that the data read only through `image`, which is `shift + slope × it`.

    The last four are graphs of other parameters, and of none that are `Effects`.
    """

    value: Variable
    image: Variable
    mu: Variable
    sigma: Variable
    shift: Variable
    slope: Variable

    def conditional(self, precision: Variable, pull: Variable) -> tuple[Variable, Variable]:
        """The mean and sd under the log likelihood `pull × image − precision × image² / 2`."""
        variance = self.sigma**2 / (1 + precision * (self.sigma * self.slope) ** 2)
        unexplained = pull - precision * (self.shift + self.slope * self.mu)
        return self.mu + variance * self.slope * unexplained, variance**0.5


def hierarchical_effects(
    parameters: Parameters, values: Sequence[Variable], natural: Mapping[Variable, Variable],
    cut: Sequence[Variable], exact: Sequence[Variable], trial: Values,
) -> list[Effects]:  # fmt: skip
    """`cut` and `exact` are the graphs of `values` that estimators read, and that none do."""
    inputs = [given for rv in parameters.rvs for given in rv.owner.inputs]
    elsewhere = substitute(
        rebuild([*inputs, *parameters.potentials], parameters.placeholders), natural
    )
    taken = set(ancestors([*exact, *elsewhere]))
    found: list[Effects] = []
    for effects in _candidates(parameters, values, natural, cut, trial):
        read = set(ancestors(effects[2:])) & set(values)
        if read and effects.value not in taken and not read & {own.value for own in found}:
            found.append(effects)
            taken |= {effects.value, *read}
    return found


def _candidates(
    parameters: Parameters, values: Sequence[Variable], natural: Mapping[Variable, Variable],
    cut: Sequence[Variable], trial: Values,
) -> Iterator[Effects]:  # fmt: skip
    """Any mean and sd give a valid change of coordinates, so one trial of the form is enough."""
    for rv, value in zip(parameters.rvs, values, strict=True):
        images = [v for v in cut if value in ancestors([v])]
        is_normal = (
            isinstance(rv.owner.op, pm.Normal) and parameters.model.rvs_to_transforms[rv] is None
        )
        if not (is_normal and len(images) == 1 and trial.shape(images[0]) == value.type.shape):
            continue
        test = np.random.default_rng(0).normal(size=value.type.shape)
        points = np.zeros_like(test), np.ones_like(test), test
        shift, one, tested = (substitute(images, {value: pt.as_tensor(at)})[0] for at in points)
        if np.allclose(trial[tested], trial[shift] + (trial[one] - trial[shift]) * test):
            given = rebuild(rv.owner.op.dist_params(rv.owner), parameters.placeholders)
            mu, sigma = substitute(given, natural)
            yield Effects(value, images[0], mu, sigma, shift, one - shift)
