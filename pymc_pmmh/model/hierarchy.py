"""Coordinates in which hierarchical effects have no funnel, whether centred or not.

If the data say of a normal effect what a normal observation would, its law given the other
parameters is normal too. Measured from that mean, in that sd, it hardly depends on them (Kleppe,
2019). Effects with other tails are treated alike.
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
from pymc_pmmh.process.pymc_internals import RandomWalkRV, ZeroSumNormalRV
from pymc_pmmh.process.values import Values

LOCATION_SCALE = pm.Normal, pm.StudentT, pm.Laplace, pm.Cauchy, pm.Logistic

type Basis = np.ndarray | None
"""For a random walk, the orthonormal directions along its last axis to which `Effects` refer."""


class Effects(NamedTuple):
    """A parameter that the data read only through `image`, which is `shift + slope × it`.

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
) -> list[tuple[Effects, Basis]]:  # fmt: skip
    """`cut` and `exact` are the graphs of `values` that estimators read, and that none do."""
    inputs = [given for rv in parameters.rvs for given in rv.owner.inputs]
    elsewhere = substitute(
        rebuild([*inputs, *parameters.potentials], parameters.placeholders), natural
    )
    taken = set(ancestors([*exact, *elsewhere]))
    found: list[tuple[Effects, Basis]] = []
    for effects, basis in _candidates(parameters, values, natural, cut, trial):
        read = set(ancestors(effects[2:])) & set(values)
        if read and effects.value not in taken and not read & {own.value for own, _ in found}:
            found.append((effects, basis))
            taken |= {effects.value, *read}
    return found


def _candidates(
    parameters: Parameters, values: Sequence[Variable], natural: Mapping[Variable, Variable],
    cut: Sequence[Variable], trial: Values,
) -> Iterator[tuple[Effects, Basis]]:  # fmt: skip
    """Any mean and sd give a valid change of coordinates, so one trial of the form is enough."""
    for rv, value in zip(parameters.rvs, values, strict=True):
        images = [v for v in cut if value in ancestors([v])]
        if len(images) != 1 or trial.shape(images[0]) != (shape := value.type.shape):
            continue
        transform = getattr(parameters.model.rvs_to_transforms[rv], "name", None)
        if not (law := _law(rv, transform, shape)) or (law[2] is not None and images != [value]):
            continue
        test = np.random.default_rng(0).normal(size=shape)
        points = np.zeros_like(test), np.ones_like(test), test
        shift, one, tested = (substitute(images, {value: pt.as_tensor(at)})[0] for at in points)
        if np.allclose(trial[tested], trial[shift] + (trial[one] - trial[shift]) * test):
            mu, sigma = substitute(rebuild(law[:2], parameters.placeholders), natural)
            yield Effects(value, images[0], mu, sigma, shift, one - shift), law[2]


def _law(
    rv: Variable, transform: str | None, shape: tuple[int, ...]
) -> tuple[Variable, Variable, Basis] | None:
    """The location and scale of what PyMC stores, in a basis in which it is independent."""
    op = rv.owner.op
    is_plain = isinstance(op, LOCATION_SCALE) and transform is None
    if is_plain or (isinstance(op, pm.LogNormal) and transform == "log"):
        *_, location, scale = op.dist_params(rv.owner)
        return location, scale, None
    if isinstance(op, ZeroSumNormalRV) and transform == "zerosum":
        return pt.zeros(()), op.dist_params(rv.owner)[0], None
    if not (isinstance(op, RandomWalkRV) and op.ndim_supp == 1 and transform is None):
        return None
    if not isinstance((step := op.dist_params(rv.owner)[1].owner).op, LOCATION_SCALE):
        return None
    drift, sd = (own.mean(axis=0)[..., None] for own in step.op.dist_params(step)[-2:])
    differences = np.diff(np.eye(shape[-1]), axis=0)
    precisions, basis = np.linalg.eigh(differences.T @ differences)
    # The first direction is the level, of which the steps say nothing.
    scales = pt.switch(np.arange(shape[-1]) > 0, sd / np.sqrt(np.r_[1, precisions[1:]]), 1.0)
    return drift * (np.arange(shape[-1]) @ basis), scales, basis
