"""A model's data and observed variables, carried past their last rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc import Model
from pymc.distributions.distribution import PartialObservedRV
from pymc.distributions.shape_utils import change_dist_size
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.basic import Alloc
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.subtensor import AdvancedSubtensor

from pymc_pmmh.process.graphs import is_draw, rebuild
from pymc_pmmh.process.values import Values


def longer_data(
    model: Model, data: Mapping[str, Any], time_dims: set[str]
) -> dict[Variable, Variable]:
    """Each `pm.Data` with its future rows added, and the lengths of the dims that have grown."""
    longer = {}
    for name, rows in data.items():
        variable = model.named_vars.get(name)
        if variable is None or variable not in model.data_vars:
            known = [v.name for v in model.data_vars]
            raise KeyError(f"`data` names '{name}', but the model's `pm.Data` are {known}.")
        dims = model.named_vars_to_dims.get(name, ())
        axis = next((axis for axis, dim in enumerate(dims) if dim in time_dims), 0)
        past = np.asarray(Values({})[variable])
        future = np.ma.filled(np.ma.asarray(rows, float), np.nan)
        others = [a.shape[:axis] + a.shape[axis + 1 :] for a in (past, future)]
        if not 0 < past.ndim == future.ndim or others[0] != others[1]:
            raise ValueError(
                f"`data` must hold future rows of '{name}', whose shape is {past.shape}, but has "
                f"shape {future.shape}."
            )
        if np.isnan(future).any() or (past.dtype.kind != "f" and (future % 1).any()):
            raise ValueError(
                f"The future rows of '{name}' must be of type {past.dtype}, with none missing."
            )
        longer[variable] = pt.as_tensor(np.concatenate([past, future.astype(past.dtype)], axis))
        if dims and dims[axis]:
            total = past.shape[axis] + future.shape[axis]
            longer[model.dim_lengths[dims[axis]]] = pt.as_tensor(np.int64(total))
    return longer


def unmasked(rv: Variable, shape: tuple[int, ...]) -> Variable:
    """The distribution of a whole variable, from the part that PyMC kept for its data."""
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


def future_rows(
    rv: Variable, shape: tuple[int, ...], old: Mapping[Variable, Variable],
    new: Mapping[Variable, Variable], trial: Values,
) -> tuple[Variable, int] | None:  # fmt: skip
    """A draw of an observed variable's new rows, and their axis, if its parameters have new rows.

    `old` and `new` replace the model's variables by what they are in the fit, and in the forecast.
    """
    growth: set[tuple[int, int]] = set()
    batches: list[tuple[int, ...]] = []

    def with_new_parameters(draw: Variable) -> Variable:
        inputs = []
        for v in draw.owner.inputs:
            if is_draw(v) and v not in new:
                inputs.append(with_new_parameters(v))
                continue
            inputs += rebuild([v], new)
            if hasattr(v.type, "shape"):
                shapes = trial.shape(rebuild([v], old)[0]), np.shape(trial[inputs[-1]])
                growth.update((a, b) for a, b in zip(*shapes, strict=True) if a != b)
        # Its size is stale, so this node is only a record for `change_dist_size` to rebuild from.
        op = draw.owner.op
        node = Apply(op, inputs, [v.type() for v in draw.owner.outputs])
        if draw is rv and isinstance(op, RandomVariable):
            for parameter, core in zip(op.dist_params(node), op.ndims_params, strict=True):
                batches.append(np.shape(trial[parameter])[: parameter.ndim - core])
        return node.outputs[draw.index]

    draw = with_new_parameters(rv)
    if not growth:
        return None
    [(before, after)] = growth
    for axis in (axis for axis, length in enumerate(shape) if length == before):
        size = (*shape[:axis], after, *shape[axis + 1 :])[: len(shape) - rv.owner.op.ndim_supp]
        pairs = (pair for own in batches for pair in zip(own[::-1], size[::-1], strict=False))
        if all(length in (1, wanted) for length, wanted in pairs):
            rows = (slice(None),) * axis + (slice(before, None),)
            return change_dist_size(draw, size)[rows], axis
    raise ValueError(f"its parameters would have the shapes {batches}.")
