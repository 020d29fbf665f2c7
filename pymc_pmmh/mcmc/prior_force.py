"""The part of the log posterior that needs no estimate, with its gradient, for compiled code."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from numba import NumbaError
from pymc.pytensorf import rewrite_pregrad
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors, graph_inputs

from pymc_pmmh.estimators.differences import by_differences
from pymc_pmmh.estimators.likelihood import Likelihood
from pymc_pmmh.estimators.protocol import Derivatives
from pymc_pmmh.model.cut import narrowest_cut
from pymc_pmmh.model.hierarchy import hierarchical_effects
from pymc_pmmh.model.parameters import compiled, end_to_end
from pymc_pmmh.numerics.native import vector_function
from pymc_pmmh.numerics.pytensor_internals import numba_funcify_ensure_cache
from pymc_pmmh.process.graphs import copied, substitute
from pymc_pmmh.process.values import Values


class PriorForce:
    """The prior and the exact terms, and the *features*: the values at the narrowest cut.

    Trajectories run in *standard* coordinates, which are a position but for hierarchical effects.
    Each function reads the start of one vector: a point; for each column of `basis`, the precision
    and then the pull of a normal likelihood; and a gradient in the features.

    - `standardise` gives the standard coordinates of a position.
    - `to_features` gives from those the features, the position and the log Jacobian.
    - `pull_back` gives their log density and the whole gradient.
    """

    def __init__(self, likelihood: Likelihood) -> None:
        parameters, structure = likelihood.parameters, likelihood.structure
        self.likelihood, self.parameters = likelihood, parameters
        self.size = size = len(parameters.discrete)
        values = [pt.tensor(dtype="float64", shape=shape) for shape in parameters.value_shapes]
        typed = [v.astype(own.dtype) for v, own in zip(values, parameters.value_vars, strict=True)]
        natural, log_prior, _ = parameters.log_prior(typed)
        trial = Values({v: np.zeros(v.type.shape) for v in values} | structure.trial.known)
        cut = values
        if likelihood.layouts:
            graphs, random = _latent_graphs(likelihood)
            cut = narrowest_cut(substitute(graphs, natural), values, random, trial)
        exact = [pt.switch(term.present, term.logp, 0).sum() for term in structure.exact_terms]
        exact = substitute(exact, natural)
        own_spans = dict(zip(values, parameters.value_spans, strict=True))
        sizes = [math.prod(trial.shape(v)) for v in cut]
        self.warps = np.repeat(
            [v in own_spans and parameters.bounded[own_spans[v]].all() for v in cut], sizes
        ).astype(bool)
        """Which features are the log, or log odds, of a parameter."""

        self._flat, count = pt.dvector(), len(self.warps)
        spans = dict(zip(cut, end_to_end(sizes), strict=True))
        point = {v: self._flat[span].reshape(v.type.shape) for v, span in own_spans.items()}
        whole = {
            v: pt.round(point[v]) for v, own in zip(values, typed, strict=True) if own is not v
        }
        standard, position, log_jacobian = dict(point), dict(point), pt.zeros(())
        self.basis, self.is_standard = np.eye(count), np.zeros(size, bool)
        self.hyper = parameters.in_priors.copy()
        """Which coordinates set the location or the scale of others."""
        self.images = np.full(size, -1)
        """For each standard coordinate that moves only one feature, that feature."""
        for effects, basis in hierarchical_effects(parameters, values, natural, cut, exact, trial):
            value, span = effects.value, spans[effects.image]
            data = (self._flat[size + i * count :][span].reshape(value.type.shape) for i in (0, 1))
            mean, sd = substitute(effects.conditional(*data), point | whole)
            turned, back = point[value], mean + sd * point[value]
            self.is_standard[own_spans[value]] = True
            for read in set(ancestors(effects[2:])) & set(values):
                self.hyper[own_spans[read]] = True
            if basis is None:
                self.images[own_spans[value]] = np.arange(count)[span]
            else:
                turned, back = turned @ basis, back @ basis.T
                self.basis[span, span] = np.kron(np.eye(math.prod(value.type.shape[:-1])), basis)
            standard[value], position[value] = (turned - mean) / sd, back
            log_jacobian += pt.log(sd).sum()

        self._natural, self._position = natural, position | whole
        log_density, self._features = self._of_values([pt.add(log_prior, *exact), _joined(cut)])
        log_jacobian, standard, position = self._of_values(
            [log_jacobian, _joined(standard.values()), _joined(position.values())]
        )
        results = standard, _joined([self._features, position, log_jacobian])
        both = _joined(self._with_gradient(log_density + log_jacobian, 0, 1))
        self.standardise, self.to_features, self.pull_back = (
            _compiled(self._flat, result, size + 3 * count) for result in (*results, both)
        )

    def _of_values(self, graphs: list[Variable]) -> list[Variable]:
        """As graphs of the vector alone, with the data as they now stand."""
        graphs, trial = substitute(graphs, self._position), self.parameters.trial
        shared = (v for v in graph_inputs(graphs) if isinstance(v, SharedVariable))
        return substitute(
            graphs, {v: pt.as_tensor(trial[v]) for v in shared if hasattr(v, "dtype")}
        )

    def _with_gradient(self, total: Variable, more: Any, sign: int) -> list[Variable]:
        """A scalar, and the gradient of it and `more`, plus or minus that in the features."""
        count = len(self.warps)
        total, more, features = rewrite_pregrad(copied([total, pt.as_tensor(more), self._features]))
        pulled = pt.vector(dtype="float64", shape=(count,))
        cost = total + more + sign * (features * pulled).sum()
        gradient = pt.grad(cost, self._flat, disconnected_inputs="ignore")[: self.size]
        return substitute([total, gradient], {pulled: self._flat[self.size + 2 * count :]})

    @cached_property
    def gradients(self) -> tuple[list[Derivatives], Callable[..., Any]] | None:
        """Each estimator's, if all have one, and a function of the vector and of what they give.

        It gives the log density of masked rows, and the likelihood's gradient less the features'.
        """
        found = [own.derivatives or by_differences(own) for own in self.likelihood.estimators]
        if len(derivatives := [own for own in found if own]) < len(found):
            return None
        inputs = _joined(v for own in derivatives for v in (*self.parameters.inputs, *own.tables))
        graphs = substitute([self.likelihood.exact_terms.masked, inputs], self._natural)
        (masked, inputs), given = self._of_values(graphs), pt.dvector()
        with _if_differentiable():
            results = self._with_gradient(masked, (inputs * given).sum(), -1)
            return derivatives, compiled([self._flat, given], results, trust_input=True)
        return None

    @property
    def has_cheap_gradients(self) -> bool:
        return all(own.derivatives for own in self.likelihood.estimators) and bool(self.gradients)


def _joined(variables: Iterable[Variable]) -> Variable:
    return pt.concatenate([pt.zeros(0), *(v.ravel() for v in variables)])


@contextmanager
def _if_differentiable() -> Iterator[None]:
    """Give up if PyTensor cannot differentiate a graph, or Numba cannot compile it."""
    with (
        warnings.catch_warnings(),
        suppress(NotImplementedError, TypeError, UserWarning, NumbaError),
    ):
        warnings.filterwarnings("error", "Numba will use object mode")
        yield


def prior_force(likelihood: Likelihood) -> PriorForce | None:
    with _if_differentiable():
        force = PriorForce(likelihood)
        _ = force.has_cheap_gradients  # Compiled now, before PyMC forks its chains.
        return force
    return None


def _latent_graphs(likelihood: Likelihood) -> tuple[list[Variable], list[Variable]]:
    """All that the estimators compute, and the inputs that differ between particles or steps."""
    structure = likelihood.structure
    graphs, random = [], [structure.placeholders[rv] for rv in structure.latents]
    for layout in likelihood.layouts:
        graphs += [rows.term.logp for rows in (*layout.rows, *layout.masked_rows)]
        for latent in layout.latents:
            graphs += [*latent.dynamics.init, *latent.dynamics.step]
            random += [*latent.dynamics.states, *latent.dynamics.clock, *latent.hidden]
    return graphs, random


def _compiled(argument: Variable, result: Variable, size: int) -> Any:
    function = pm.compile([argument], result, mode="NUMBA", on_unused_input="ignore")
    jitted, key = numba_funcify_ensure_cache(function.maker.fgraph)
    return vector_function(jitted, key, size)
