"""The data's terms in the likelihood. Missing values are left out of it, and drawn afterwards."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile.ops import TypeCastingOp
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Dot, Sum
from pytensor.tensor.random.op import RandomVariable

from pymc_pmmh.model import partial_rows, truncated
from pymc_pmmh.process.graphs import detached
from pymc_pmmh.process.pymc_internals import PartialObservedRV
from pymc_pmmh.process.values import Values


class Term(NamedTuple):
    """A log density, of which each element is a row of data."""

    name: str
    logp: Variable
    present: Any = np.True_
    """Which rows have data."""
    data: np.ndarray | None = None


def split_sums(name: str, logp: Variable) -> list[Term]:
    """Take a summed log density, such as a Potential, apart into terms that still have rows."""
    node = logp.owner
    if node is None:
        return [Term(name, logp)]
    op = getattr(node.op, "scalar_op", None) if logp.ndim == 0 else None
    if isinstance(node.op, Dot) and all(logp.broadcastable):
        return [Term(name, node.inputs[0] * node.inputs[1].T)]
    adds_its_inputs = isinstance(op, ps.Add | ps.Identity)
    if adds_its_inputs or isinstance(node.op, Sum | TypeCastingOp | DimShuffle):
        return [term for part in node.inputs for term in split_sums(name, part)]
    if isinstance(op, ps.Sub):
        return split_sums(name, node.inputs[0]) + split_sums(name, -node.inputs[1])
    if isinstance(op, ps.Neg | ps.Mul | ps.TrueDiv):  # These distribute over one factor's sum.
        for i, factor in enumerate(node.inputs[: 1 if isinstance(op, ps.TrueDiv) else None]):
            parts = split_sums(name, factor)
            if [part.logp for part in parts] != [factor]:
                rest = node.inputs
                return [Term(name, node.op(*rest[:i], part.logp, *rest[i + 1 :])) for part in parts]
    return [Term(name, logp)]


def with_gaps(
    rv: Variable, placeholders: Mapping[Variable, Variable], trial: Values
) -> tuple[Variable, np.ndarray, np.ndarray]:
    """An observed variable's distribution, its data with zeros in the gaps, and the gaps."""
    dist = detached(rv, placeholders)
    value = placeholders[rv]
    data = np.asarray(trial[value])
    if isinstance(dist.owner.op, PartialObservedRV):
        dist, mask = dist.owner.inputs
        missing = np.asarray(trial[mask])
        full = np.zeros(missing.shape + data.shape[1:], data.dtype)
        full[~missing] = data
        return dist, full, np.broadcast_to(missing.T, full.T.shape).T
    # A cast to integers has hidden the NaN that `pm.set_data` was given.
    sources = [np.asarray(trial[root], float) for root in graph_inputs([value])]
    hidden = [np.isnan(source) for source in sources if source.shape == data.shape]
    missing = np.isnan(data) | np.any(hidden, axis=0)
    return dist, np.where(missing, 0, data), missing


def _check_rows(name: str, dist: Variable, rows: tuple[int, ...], trial: Values) -> None:
    """`pm.set_data` may have changed the length of the data and not that of the parameters."""
    op = dist.owner.op
    for parameter in op.dist_params(dist.owner) if isinstance(op, RandomVariable) else ():
        own = trial.shape(parameter)[: dist.ndim - op.ndim_supp]
        if any(n not in (1, whole) for n, whole in zip(own[::-1], rows[::-1], strict=False)):
            raise ValueError(f"'{name}' has {rows} rows of data, but a parameter for {own} rows.")


def observed_terms(
    name: str, rv: Variable, placeholders: Mapping[Variable, Variable], trial: Values
) -> list[Term]:
    dist, data, missing = with_gaps(rv, placeholders, trial)
    core = tuple(range(-getattr(dist.owner.op, "ndim_supp", 0), 0))
    _check_rows(name, dist, data.shape[: data.ndim - len(core)], trial)
    if (missing.any(axis=core) != missing.all(axis=core)).any():
        logp = partial_rows.logp(name, dist, data, ~missing)
    elif isinstance(dist.owner.op, pm.TruncatedNormal):
        logp = truncated.logp(pt.as_tensor(data), *dist.owner.op.dist_params(dist.owner))
    else:
        logp = pm.logp(dist, pt.as_tensor(data))
    if logp.ndim < data.ndim - len(core) and not missing.any():
        return split_sums(name, logp)
    return [Term(name, logp, ~missing.all(axis=core), data)]


def imputed_draw(
    unobserved: Variable,
    observed: Variable,
    placeholders: Mapping[Variable, Variable],
    trial: Values,
) -> Variable:
    """A draw of a variable's missing values, given the state and the rest of their rows."""
    draw = detached(unobserved, placeholders)
    if not isinstance(draw.owner.op, PartialObservedRV) or not draw.owner.op.ndim_supp:
        return draw
    dist, data, missing = with_gaps(observed, placeholders, trial)
    if (missing.any(axis=-1) == missing.all(axis=-1)).all():
        return draw
    return partial_rows.draw_rest(observed.name, dist, data, ~missing)[missing]
