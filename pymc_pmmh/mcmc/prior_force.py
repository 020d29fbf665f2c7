"""The part of the log posterior that needs no estimate, with its gradient, for compiled code."""

import math
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from numba import NumbaError
from pymc.pytensorf import rewrite_pregrad
from pytensor import Out
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors, graph_inputs

from pymc_pmmh.estimators.differences import by_differences
from pymc_pmmh.estimators.likelihood import Likelihood
from pymc_pmmh.estimators.protocol import Derivatives
from pymc_pmmh.model.cut import narrowest_cut
from pymc_pmmh.model.hierarchy import hierarchical_effects
from pymc_pmmh.model.parameters import end_to_end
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

        count, spans = len(self.warps), dict(zip(cut, end_to_end(sizes), strict=True))
        self._starts: dict[Variable, int] = {}
        point = {v: self._read(span.start, v.type.shape) for v, span in own_spans.items()}
        whole = {v: pt.round(point[v]) for v, t in zip(values, typed, strict=True) if t is not v}
        standard, position, log_jacobian = dict(point), dict(point), pt.zeros(())
        self.basis, self.is_standard = np.eye(count), np.zeros(size, bool)
        self.hyper = parameters.in_priors.copy()
        """Which coordinates set the location or the scale of others."""
        self.images = np.full(size, -1)
        """For each standard coordinate that moves only one feature, that feature."""
        for effects, basis in hierarchical_effects(parameters, values, natural, cut, exact, trial):
            value, span, shape = effects.value, spans[effects.image], effects.value.type.shape
            data = (self._read(size + i * count + span.start, shape) for i in range(2))
            mean, sd = substitute(effects.conditional(*data), point | whole)
            turned, back = point[value], mean + sd * point[value]
            self.is_standard[own_spans[value]] = True
            for read in set(ancestors(effects[2:])) & set(values):
                self.hyper[own_spans[read]] = True
            if basis is None:
                self.images[own_spans[value]] = np.arange(count)[span]
            else:
                turned, back = turned @ basis, back @ basis.T
                self.basis[span, span] = np.kron(np.eye(math.prod(shape[:-1])), basis)
            standard[value], position[value] = (turned - mean) / sd, back
            log_jacobian += pt.log(sd).sum()

        self._point, self._natural, self._position = [*point.values()], natural, position | whole
        pulled = (self._read(size + 2 * count + spans[v].start, trial.shape(v)) for v in cut)
        self._pulled = _product(cut, pulled)
        self.standardise = self._compiled(self._of_values([*standard.values()]))
        self.to_features = self._compiled(self._of_values([*cut, *position.values(), log_jacobian]))
        self.pull_back = self._with_gradient(pt.add(log_prior, log_jacobian, *exact), self._pulled)

    def _read(self, start: int, shape: tuple[int, ...]) -> Variable:
        """A part of the vector. As an input of its own it costs PyTensor no Op to compile."""
        self._starts[part := pt.tensor(dtype="float64", shape=shape)] = start
        return part

    def _of_values(self, graphs: list[Variable]) -> list[Variable]:
        """As graphs of the vector alone, with the data as they now stand."""
        graphs, trial = substitute(graphs, self._position), self.parameters.trial
        shared = (v for v in graph_inputs(graphs) if isinstance(v, SharedVariable))
        frozen = {v: pt.as_tensor(trial[v]) for v in shared if hasattr(v, "dtype")}
        return substitute(graphs, frozen)

    def _compiled(self, results: list[Variable]) -> Any:
        inputs = [v for v in graph_inputs(results) if v in self._starts]
        function = pm.compile(inputs, [Out(v, borrow=True) for v in results], mode="NUMBA")
        jitted, key = numba_funcify_ensure_cache(function.maker.fgraph)
        places = [(self._starts[v], v.type.shape) for v in inputs]
        return vector_function(jitted, key, places, len(results))

    def _with_gradient(self, total: Variable, more: Variable) -> Any:
        """The function that gives a scalar, and the gradient of it plus `more`."""
        total, more = rewrite_pregrad(copied(self._of_values([total, more])))
        gradient = pt.grad(total + more, self._point, disconnected_inputs="ignore")
        return self._compiled([total, *gradient])

    @cached_property
    def gradients(self) -> tuple[list[Derivatives], Any] | None:
        """Each estimator's, if all have one, and a function of the vector followed by theirs.

        It gives the log density of masked rows, and the likelihood's gradient less the features'.
        """
        found = [own.derivatives or by_differences(own) for own in self.likelihood.estimators]
        if len(derivatives := [own for own in found if own]) < len(found):
            return None
        inputs = [v for own in derivatives for v in (*self.parameters.inputs, *own.tables)]
        shapes, first = [*map(self.parameters.trial.shape, inputs)], self.size + 3 * len(self.warps)
        spans = zip(end_to_end(map(math.prod, shapes)), shapes, strict=True)
        given = _product(inputs, (self._read(first + span.start, shape) for span, shape in spans))
        masked, given = substitute([self.likelihood.exact_terms.masked, given], self._natural)
        with _if_differentiable():
            return derivatives, self._with_gradient(masked, given - self._pulled)
        return None

    @property
    def has_cheap_gradients(self) -> bool:
        return all(own.derivatives for own in self.likelihood.estimators) and bool(self.gradients)


def _product(left: Iterable[Variable], right: Iterable[Variable]) -> Variable:
    return sum(((a * b).sum() for a, b in zip(left, right, strict=True)), pt.zeros(()))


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
