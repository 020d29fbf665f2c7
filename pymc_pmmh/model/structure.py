"""Splitting a model into parameters, latent variables and the terms of its likelihood."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import filterfalse, product
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
from pymc.distributions.distribution import support_point
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors, toposort

from pymc_pmmh.model.latents import Latent, Placeholders, is_process
from pymc_pmmh.model.loops import is_loop
from pymc_pmmh.model.names import declared_name, variable_names
from pymc_pmmh.model.observations import Term, imputed_draw, observed_terms, split_sums
from pymc_pmmh.model.parameters import Parameters, has_custom_transform
from pymc_pmmh.model.readings import check_effects, readings
from pymc_pmmh.model.rewrites import ADVICE, Rewrite, has_loop
from pymc_pmmh.model.same_times import check_same_times
from pymc_pmmh.process.graphs import detached, in_order, read_by_value, rebuild, substitute
from pymc_pmmh.process.op import MarkovProcessRV
from pymc_pmmh.process.pymc_internals import MinibatchOp, PartialObservedRV
from pymc_pmmh.process.schedule import check_times
from pymc_pmmh.process.values import Values


class Reading(NamedTuple):
    """Latent variables that must be integrated out together, and the data that read them."""

    latents: Sequence[Latent]
    terms: list[Term]


type Part = list[Reading]
"""The readings that some variables' shapes allow. Only the compiler can tell which of them hold."""


class Structure:
    """A model split into parameters, latent variables and terms of the likelihood.

    Its graphs hold a placeholder for each random variable of the model. `trial` evaluates them at
    typical values, which is how shapes and data are found without compiling anything.
    """

    def __init__(self, model: pm.Model, latent: Any, guides: Mapping[Any, Any]) -> None:
        self.model = model
        _refuse_minibatches(model)
        self.latents = self._find_latents(latent)
        self.placeholders = {rv: rv.type(rv.name) for rv in model.free_RVs}
        self.placeholders |= {rv: model.rvs_to_values[rv] for rv in model.observed_RVs}
        self.trial = Values({})
        for rv in in_order(model.free_RVs):
            self.trial.known[self.placeholders[rv]] = self._trial_value(rv)

        terms, potentials = self._terms(self.placeholders), model.potentials
        graphs = zip(potentials, rebuild(potentials, self.placeholders), strict=True)
        penalties = [potential for potential, logp in graphs if not self._reads(logp, self.latents)]
        self.imputed = self._find_imputed(terms, penalties)
        rvs = [rv for rv in model.free_RVs if rv not in self.latents and rv not in self.imputed]
        self._check_dependencies(rvs)
        rvs.sort(key=lambda rv: rv.name)
        self.parameters = Parameters(model, rvs, penalties, self.placeholders, self.trial)
        self.exact_terms = [term for term in terms if not self._reads(term.logp, self.latents)]
        self.parts = self._find_parts(terms, guides)

    def _terms(self, placeholders: Placeholders) -> list[Term]:
        """Those of the data, and of the Potentials that read a latent variable."""
        model, terms = self.model, []
        for rv in model.observed_RVs:
            terms += observed_terms(declared_name(model, rv), rv, placeholders, self.trial)
        for potential in model.potentials:
            if self._reads(rebuild([potential], self.placeholders)[0], self.latents):
                terms += split_sums(potential.name, rebuild([potential], placeholders)[0])
        return sorted((term for term in terms if np.any(term.present)), key=lambda term: term.name)

    def _free(self, name: str, argument: str) -> list[Variable]:
        """The free variable of this name, or all the named states of the process that holds it."""
        found = [
            rv
            for rv in self.model.free_RVs
            if name in (rv.name, getattr(getattr(rv.owner.op, "template", None), "name", None))
        ]
        if not found:
            raise ValueError(
                f"`{argument}` names '{name}', which is not a free variable of the model. For a "
                "Deterministic, name the random variable that it is made from."
            )
        return [rv for rv in found[0].owner.outputs if rv in self.model.free_RVs]

    def _find_latents(self, latent: Any) -> list[Variable]:
        found = {rv for rv in self.model.free_RVs if isinstance(rv.owner.op, MarkovProcessRV)}
        if latent is not None:
            found.update(rv for name in variable_names(latent) for rv in self._free(name, "latent"))
        for rv in found:
            if has_custom_transform(self.model, rv):
                raise ValueError(
                    f"'{rv.name}' cannot be integrated out: its transform may constrain it, and "
                    "draws from its prior would not. Drop the transform, or leave it a parameter."
                )
        return sorted(found, key=lambda rv: rv.name)

    def _trial_value(self, rv: Variable) -> np.ndarray:
        dist = detached(rv, self.placeholders)
        if isinstance(dist.owner.op, MarkovProcessRV):
            process, inputs = dist.owner.op.template, dist.owner.op.bind(dist.owner.inputs)
            times, t0 = (self.trial[v] for v in substitute([process.times, process.t0], inputs))
            check_times(process.name, times, t0, process.max_dt)
            shape = times.shape[not process.is_panel :]
            return np.zeros(shape + process.states[rv.index].type.shape, rv.dtype)
        try:
            return np.asarray(self.trial[support_point(dist)])
        except NotImplementedError:
            return np.asarray(self.trial[dist])

    def _reads(self, graph: Variable, rvs: Iterable[Variable]) -> list[Variable]:
        """Those of `rvs` whose values, and not only shapes, a graph reads."""
        read = read_by_value(graph)
        return [rv for rv in rvs if self.placeholders[rv] in read]

    def _find_imputed(
        self, terms: Sequence[Term], penalties: Sequence[Variable]
    ) -> dict[Variable, Variable]:
        """A draw for each variable of missing data. One that the model reads is a parameter."""
        imputed = {}
        named = self.model.named_vars
        readers = {term.name: term.logp for term in terms}
        readers |= {v.name: rebuild([v], self.placeholders)[0] for v in penalties}
        readers |= {rv.name: detached(rv, self.placeholders) for rv in self.model.free_RVs}
        for rv in self.model.free_RVs:
            name = rv.name.removesuffix("_unobserved")
            if name == rv.name or named.get(f"{name}_observed") not in self.model.observed_RVs:
                continue
            draw = imputed_draw(rv, named[f"{name}_observed"], self.placeholders, self.trial)
            reader = next((key for key, graph in readers.items() if self._reads(graph, [rv])), None)
            if reader is None:
                imputed[rv] = draw
            elif self._reads(draw, self.latents) or isinstance(rv.owner.op, PartialObservedRV):
                raise ValueError(
                    f"'{reader}' reads '{name}', whose missing values are imputed. The likelihood "
                    "cannot read an imputed value: make that quantity part of the state."
                )
        return imputed

    def _check_dependencies(self, parameters: Sequence[Variable]) -> None:
        for rv in parameters:
            for parent in self._reads(detached(rv, self.placeholders), self.latents):
                raise ValueError(
                    f"The free variable '{rv.name}' depends on '{parent.name}', which is "
                    f"integrated out. Name '{rv.name}' in `latent` too."
                )

    def _find_parts(self, terms: Sequence[Term], guides: Mapping[Any, Any]) -> list[Part]:
        guided = {self._free(variable_names(key)[0], "guide")[0]: q for key, q in guides.items()}
        if strays := [rv.name for rv in guided if rv not in self.latents]:
            raise ValueError(f"`guide` names {strays}, which are not integrated out: see `latent`.")
        reads = [self._reads(term.logp, self.latents) for term in terms]
        links = [set(read) for read in reads if read]
        for rv in self.latents:
            graphs = [detached(rv, self.placeholders)]
            if isinstance(guided.get(rv), Variable):
                graphs += rebuild([guided[rv]], self.placeholders)
            parents = [parent for graph in graphs for parent in self._reads(graph, self.latents)]
            links.append({*self._free(rv.name, "latent"), *parents})

        parts = []
        for group in sorted(connected(links), key=lambda group: min(rv.name for rv in group)):
            rvs = [rv for rv in self.latents if rv in group]
            own_terms = [term for term, read in zip(terms, reads, strict=True) if group & set(read)]
            parts.append(self._part(rvs, own_terms, guided))
        return parts

    def _part(
        self, rvs: Sequence[Variable], terms: list[Term], guides: Mapping[Variable, Any]
    ) -> Part:
        processes, effects = [*filter(is_process, rvs)], [*filterfalse(is_process, rvs)]
        guided = [rv.name for rv in effects if rv in guides]
        if not processes:  # Any axis may turn out to be that of a loop.
            shapes = [] if guided else [self.trial.shape(self.placeholders[rv]) for rv in rvs]
            lengths = {n for shape in shapes for n in shape if n > 1}
            part = [own for n in sorted(lengths)[::-1] for own in self._rewritten(rvs, n, guides)]
            try:
                options = self._options(effects, self.placeholders, guides)
                check_effects([own[0] for own in options], self.placeholders)
            except ValueError:
                if part:  # They are no independent effects, but may still be a process.
                    return part
                raise
            return part + [Reading(latents, terms) for latents in product(*options)]
        if guided:
            raise ValueError(f"{guided} move with a process, and can have no `guide` of their own.")
        options = self._options(processes, self.placeholders, guides)
        check_same_times(self.model, [own[0] for own in options], terms, self.trial)
        part = self._rewritten(rvs, self.trial.shape(options[0][0].dynamics.times)[1], guides)
        if not effects:
            return part + [Reading(latents, terms) for latents in product(*options)]
        if not part:
            raise ValueError(
                f"{[rv.name for rv in effects]} cannot be integrated out with "
                f"{[rv.name for rv in processes]}. {ADVICE}"
            )
        return part

    def _options(
        self, rvs: Sequence[Variable], placeholders: Placeholders, guides: Mapping[Variable, Any]
    ) -> list[list[Latent]]:
        """For each node, the ways in which its axes could be split into independent units."""
        nodes = {rv.owner: self._free(rv.name, "latent") for rv in rvs}
        with self.model:
            return [readings(v, placeholders, self.trial, guides.get(v[0])) for v in nodes.values()]

    def _rewritten(
        self, rvs: Sequence[Variable], length: int, guides: Mapping[Variable, Any]
    ) -> list[Reading]:
        """The readings in which effects and loops are processes with this many times."""
        processes, effects = [*filter(is_process, rvs)], [*filterfalse(is_process, rvs)]
        rewrite = Rewrite(rvs, length, self.placeholders, self.trial)
        for node in toposort([*self.model.observed_RVs, *self.model.potentials, *rvs]):
            if is_loop(node):
                rewrite.add_loop(node, rvs[0].name)
        if not (rewrite.has_lifted or (processes and effects) or any(map(has_loop, effects))):
            return []
        for rv in effects:
            rewrite.add_variable(rv)
        if not (processes or rewrite.has_lifted):
            return []
        terms = [term for term in self._terms(rewrite.placeholders) if rewrite.is_read(term.logp)]
        options = self._options(processes, rewrite.placeholders, guides)
        return [Reading(latents, terms) for latents in rewrite.readings(options)]


def _refuse_minibatches(model: pm.Model) -> None:
    for variable in [*model.basic_RVs, *model.potentials]:
        graphs = [variable, model.rvs_to_values.get(variable, variable)]
        others = [rv for rv in model.basic_RVs if rv is not variable]
        if any(v.owner and isinstance(v.owner.op, MinibatchOp) for v in ancestors(graphs, others)):
            raise ValueError(
                f"'{variable.name}' reads a `pm.Minibatch`, which does not give an unbiased "
                "estimate of the likelihood. Give it all the data, and drop `total_size`."
            )


def connected(links: Iterable[set[Variable]]) -> list[set[Variable]]:
    """Merge the sets that overlap."""
    groups: list[set[Variable]] = []
    for link in links:
        merged = link.union(*(group for group in groups if group & link))
        groups = [*(group for group in groups if not group & link), merged]
    return groups
