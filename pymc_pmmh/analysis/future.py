"""A model's graphs and coordinates, carried past the end of its data."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from pymc import Model
from pymc.distributions.distribution import PartialObservedRV
from pymc.distributions.shape_utils import change_dist_size
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.basic import Alloc
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.subtensor import AdvancedSubtensor

from pymc_pmmh.process.tracing import is_draw, rebuild
from pymc_pmmh.process.values import Values


def next_labels(labels: Sequence[Any], count: int) -> Any:
    """The next labels of regular dates, periods or numbers, or None if they are not regular."""
    index = pd.Index(list(labels))
    if index.inferred_type in ("date", "datetime"):
        index = pd.DatetimeIndex(index)
    if isinstance(index, pd.PeriodIndex):
        return pd.period_range(index[-1], periods=count + 1)[1:]
    if isinstance(index, pd.DatetimeIndex):
        step = pd.DatetimeIndex(index, freq="infer").freq
        if step is None and _are_trading_days(index):
            step = pd.offsets.BusinessDay()
        return step and pd.date_range(index[-1], periods=count + 1, freq=step)[1:]
    if index.dtype.kind not in "iuf":
        return None
    gaps = np.diff(index) if len(index) > 1 else np.ones(1, int)
    step = gaps[-1] if index.dtype.kind != "f" else gaps.mean()
    return (
        index[-1] + step * np.arange(1, count + 1) if np.allclose(gaps, step, rtol=1e-4) else None
    )


def _are_trading_days(dates: pd.DatetimeIndex) -> bool:
    """Whether these are weekdays in order, but for a few holidays."""
    weekdays = pd.bdate_range(dates[0], dates[-1], normalize=False)
    return bool(dates.isin(weekdays).all()) and 5 < 0.85 * len(weekdays) <= len(dates)


def dates_at(labels: Sequence[Any], past: np.ndarray, future: np.ndarray) -> Any:
    """The dates of future times, or None unless the labels are dates that the times count from."""
    dates = pd.Index(list(labels))
    if not isinstance(dates, pd.DatetimeIndex) or len(dates) < 2:
        return None
    seconds = np.asarray((dates - dates[0]).total_seconds())
    unit = seconds[-1] / (past[-1] - past[0])
    if not np.allclose(seconds, unit * (past - past[0])):
        return None
    return dates[-1] + pd.to_timedelta(np.round(unit * (future - past[-1]), 3), "s")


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
            longer[model.dim_lengths[dims[axis]]] = pt.as_tensor(
                np.int64(longer[variable].type.shape[axis])
            )
    return longer


def unmasked(rv: Variable, shape: tuple[int, ...]) -> Variable:
    """The distribution of a whole variable, from the part that PyMC kept for its data."""
    if isinstance(rv.owner.op, PartialObservedRV):
        return rv.owner.inputs[0]
    op, parameters = rv.owner.op, []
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
        node = Apply(op := draw.owner.op, inputs, [v.type() for v in draw.owner.outputs])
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
