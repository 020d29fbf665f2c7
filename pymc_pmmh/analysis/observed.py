"""Observed variables in the shape that the user declared, and draws of them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.basic import Alloc
from pytensor.tensor.subtensor import AdvancedSubtensor

from pymc_pmmh.analysis.evaluator import Draws, Evaluator
from pymc_pmmh.model.names import declared_name, dims_in_fit
from pymc_pmmh.model.observations import with_gaps
from pymc_pmmh.model.structure import Structure
from pymc_pmmh.process.graphs import detached, in_order, rebuild
from pymc_pmmh.process.pymc_internals import PartialObservedRV


class Observed(NamedTuple):
    """An observed variable. If it has gaps, PyMC's `rv` is only the part that was seen."""

    name: str
    dims: tuple[str, ...]
    rv: Variable
    whole: Variable
    """Its distribution, gaps included, in terms of the model's variables."""
    data: np.ndarray
    """NaN in the gaps."""

    @property
    def can_be_drawn(self) -> bool:
        """PyMC gives a CustomDist that has only a density a `random` that raises."""
        random = getattr(self.whole.owner.op, "_random_fn", None)
        return not getattr(random, "__qualname__", "").startswith("default_not_implemented")


def observed_variables(structure: Structure) -> list[Observed]:
    """Each comes after those that it reads, and otherwise as it was declared."""
    model, found = structure.model, []
    in_turn = (own for rv in model.observed_RVs for own in in_order(_with_parents(structure, rv)))
    for rv in dict.fromkeys(in_turn):
        name = declared_name(model, rv)
        data = _data(structure, name, rv)
        whole = rv if name == rv.name else _unmasked(rv, data.shape)
        found.append(Observed(name, dims_in_fit(model, name, data.ndim), rv, whole, data))
    return found


def _with_parents(structure: Structure, rv: Variable) -> list[Variable]:
    return [v for v in ancestors([rv]) if v in structure.model.observed_RVs]


def _data(structure: Structure, name: str, rv: Variable) -> np.ndarray:
    if name == rv.name:
        _, data, missing = with_gaps(rv, structure.placeholders, structure.trial)
        return np.where(missing, np.nan, data) if missing.any() else data
    packed = np.asarray(structure.trial[structure.placeholders[rv]])
    numbers = unpacked(structure, name, np.arange(packed.size).reshape(packed.shape))
    return np.append(packed, np.nan)[numbers]


def unpacked(structure: Structure, name: str, numbers: np.ndarray) -> np.ndarray:
    """PyMC packs the data of a variable with gaps. This puts `numbers` back, with -1 between."""
    model, placeholders = structure.model, structure.placeholders
    observed, imputed = model[f"{name}_observed"], model[f"{name}_unobserved"]
    gaps = np.full(structure.trial.shape(placeholders[imputed]), -1, imputed.dtype)
    numbered = {observed: pt.as_tensor(numbers.astype(observed.dtype)), imputed: pt.as_tensor(gaps)}
    [whole] = rebuild([model[name]], placeholders | numbered)
    return np.asarray(structure.trial[whole], int)


def _unmasked(rv: Variable, shape: tuple[int, ...]) -> Variable:
    """The distribution of a variable with missing data, from the observed part that PyMC made."""
    if isinstance(rv.owner.op, PartialObservedRV):
        return rv.owner.inputs[0]
    op = rv.owner.op
    parameters = []
    for parameter in op.dist_params(rv.owner):
        node = parameter.owner
        # PyMC indexes by the mask, or by its nonzero places if the parameter is broadcast.
        if node and isinstance(node.op, AdvancedSubtensor):
            parameter = node.inputs[0]
            while parameter.owner and isinstance(parameter.owner.op, Alloc):
                parameter = parameter.owner.inputs[0]
        parameters.append(parameter)
    size = shape[: len(shape) - op.ndim_supp]
    return op(*parameters, size=size, return_next_rng=True, rng=rv.owner.inputs[0])[1]


def redrawn(
    structure: Structure, variables: Sequence[Observed], thetas: np.ndarray, latents: Draws,
    seed: int, afresh: Sequence[tuple[Variable, Variable]] = (),
) -> dict[str, np.ndarray]:  # fmt: skip
    """Draws of observed variables, given the values of the model's latent variables.

    One that reads another reads its data, unless the reader and the other are a pair in `afresh`.
    """
    placeholders = structure.placeholders
    graphs: dict[Variable, Variable] = {}
    for own in variables:
        parents = {rv: graphs[rv] for reader, rv in afresh if reader is own.rv and rv in graphs}
        graphs[own.rv] = detached(own.whole, placeholders | parents)
    if not graphs:
        return {}
    inputs = {placeholders[rv]: values for rv, values in latents.items()}
    draws = Evaluator(structure.parameters, [*graphs.values()], [*inputs])(thetas, inputs, seed)
    return {own.name: values for own, values in zip(variables, draws, strict=True)}
