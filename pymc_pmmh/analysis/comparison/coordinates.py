"""Standard coordinates, in which the posterior of hierarchical normal effects has no funnel.

A density that is fitted to positions as they stand misses the neck of a funnel, and its weights
need not show that. `model/hierarchy.py` has the idea. Here, what the data say of each effect is
estimated from draws, so that the posterior given any part of the data has coordinates of its own.
"""

from typing import NamedTuple, Self

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.traversal import ancestors

from pymc_pmmh.estimators.likelihood import Likelihood
from pymc_pmmh.model.cut import narrowest_cut
from pymc_pmmh.model.hierarchy import Effects, hierarchical_effects
from pymc_pmmh.process.graphs import detached, rebuild, substitute
from pymc_pmmh.process.values import Values

PRECISIONS = np.r_[0, np.geomspace(0.02, 20, 30)]
"""Those that are tried for the data of an effect, in units of the precision of its draws."""


class Hierarchy:
    """A model's hierarchical effects, and the `columns` of a position that hold them."""

    def __init__(self, likelihood: Likelihood) -> None:
        self.parameters = parameters = likelihood.parameters
        layout = zip(parameters.value_vars, parameters.value_shapes, strict=True)
        values = [pt.tensor(dtype=own.dtype, shape=shape) for own, shape in layout]
        self._spans = dict(zip(values, parameters.value_spans, strict=True))
        has_normals = any(isinstance(rv.owner.op, pm.Normal) for rv in parameters.rvs)
        found = _effects(likelihood, values) if has_normals else []
        self.columns = np.r_[np.zeros(0, int), *(self._spans[own.value] for own in found)]
        self._batches = {v: pt.tensor(dtype=v.dtype, shape=(None, *v.type.shape)) for v in values}
        self._graphs = [vectorize_graph(list(own), self._batches) for own in found]

    def at(self, positions: np.ndarray) -> Effects:
        """With numbers for graphs: a row for each position, and a column for each effect."""
        count = len(positions)
        nearest = np.where(self.parameters.discrete, positions.round(), positions)
        given = {
            batch: nearest[:, self._spans[v]].reshape(count, *v.type.shape).astype(v.dtype)
            for v, batch in self._batches.items()
        }
        values = Values(self.parameters.trial.known | given)
        parts = [np.zeros((len(Effects._fields), count, 0))]
        for graphs in self._graphs:
            arrays = [np.broadcast_to(values[graph], values[graphs[0]].shape) for graph in graphs]
            parts.append(np.reshape(arrays, (len(graphs), count, -1)))
        return Effects(*np.concatenate(parts, axis=2))


def _effects(likelihood: Likelihood, values: list[pt.TensorVariable]) -> list[Effects]:
    """The data read them at the narrowest cut. Centred ones may also be taken as they are."""
    structure, parameters, model = likelihood.structure, likelihood.parameters, likelihood.model
    natural, *_ = parameters.log_prior(values)
    trial = Values({v: np.zeros(v.type.shape, v.dtype) for v in values} | structure.trial.known)
    rvs, placeholders = [*structure.latents, *model.observed_RVs], structure.placeholders
    graphs = [detached(rv, placeholders) for rv in rvs] + rebuild(model.potentials, placeholders)
    reals = [v for v in values if v.dtype.startswith("float")]
    random = [placeholders[rv] for rv in structure.latents]
    found, centred = (
        [
            own
            for own, basis in hierarchical_effects(parameters, values, natural, cut, [], trial)
            if basis is None
        ]
        for cut in (narrowest_cut(substitute(graphs, natural), reals, random, trial), reals)
    )
    read = set(ancestors([v for own in found for v in own]))
    return found + [own for own in centred if own.value not in read]


class Coordinates(NamedTuple):
    """Each effect from its conditional mean, in its conditional sd. The rest stay as they are."""

    hierarchy: Hierarchy
    precision: np.ndarray
    pull: np.ndarray

    @classmethod
    @np.errstate(all="ignore")
    def fitted(cls, hierarchy: Hierarchy, draws: np.ndarray) -> Self:
        """By maximum likelihood. For each precision, the best pull is a least squares fit."""
        effects = hierarchy.at(draws)
        precisions, pulls, misfits = np.outer(PRECISIONS, 1 / effects.image.var(axis=0)), [], []
        for precision in precisions:
            mean, sd = effects.conditional(precision, 0)
            residual, reach = (effects.value - mean) / sd, effects.slope * sd
            pulls.append((reach * residual).sum(axis=0) / (reach**2).sum(axis=0))
            misfits.append(((residual - reach * pulls[-1]) ** 2 / 2 + np.log(sd)).sum(axis=0))
        best = np.nan_to_num(misfits, nan=np.inf).argmin(axis=0), np.arange(len(hierarchy.columns))
        return cls(hierarchy, *np.nan_to_num([precisions[best], np.array(pulls)[best]]))

    @np.errstate(all="ignore")
    def _moments(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """They read no effect, so either kind of point will do. Any will serve where they fail."""
        mean, sd = self.hierarchy.at(points).conditional(self.precision, self.pull)
        is_valid = np.isfinite(mean) & np.isfinite(np.log(sd))
        return np.where(is_valid, mean, 0), np.where(is_valid, sd, 1)

    def standardise(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The standard coordinates of each position, and the log Jacobian of the way back."""
        (mean, sd), columns, standard = (
            self._moments(positions),
            self.hierarchy.columns,
            positions.copy(),
        )
        standard[:, columns] = (positions[:, columns] - mean) / sd
        return standard, np.log(sd).sum(axis=1)

    def positions(self, standard: np.ndarray) -> np.ndarray:
        (mean, sd), columns, positions = (
            self._moments(standard),
            self.hierarchy.columns,
            standard.copy(),
        )
        positions[:, columns] = mean + sd * standard[:, columns]
        return positions
