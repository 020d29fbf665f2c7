"""Data that the model reads again at later times, for which a forecast reads its own draws."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pytensor.scalar as ps
from pytensor.compile.ops import TypeCastingOp
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.shape import SpecifyShape
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from pymc_pmmh.analysis.forecasting.carried import Carried
from pymc_pmmh.analysis.forecasting.future_data import FutureData, Rows
from pymc_pmmh.analysis.forecasting.future_model import FutureModel
from pymc_pmmh.analysis.observed import Observed
from pymc_pmmh.process.graphs import read_by_value, rebuild, scalar_op_of
from pymc_pmmh.process.values import Values

SELECTIONS = (Subtensor, AdvancedSubtensor, DimShuffle, SpecifyShape, TypeCastingOp)


class Feed(NamedTuple):
    data: Variable
    cells: np.ndarray
    """For each future element of an observed variable, its flat index in the longer `data`."""


def carried_with_feedback(future_data: FutureData, rows: Rows) -> tuple[Carried, dict[str, Feed]]:
    """The graphs of the forecast, and by name where the draws of observed variables go."""
    future = future_data.future
    sources = [(own, data) for own, data in _sources(future) if data not in rows]
    if not sources:
        return future_data.carried(rows), {}
    try:
        for own, data in sources:
            future_data.fed[data] = _growing_axis(future, own, data)
        carried = future_data.carried(rows)
        feeds = {own.name: Feed(data, _cells(future, carried, own, data)) for own, data in sources}
        for data in future_data.fed:
            cells = [own.cells for own in feeds.values() if own.data is data]
            _check_covered(future_data, data, cells)
        return carried, feeds
    except ValueError as error:
        if future.back:  # The fitted rows would stand in for the draws, unnoticed.
            raise
        future_data.fed.clear()  # The forecast may be too short to read them.
        try:
            return future_data.carried(rows), {}
        except ValueError:
            raise error from None


def _sources(future: FutureModel) -> Iterator[tuple[Observed, Variable]]:
    """Each observed variable whose value is made from one `pm.Data`, which the model also reads."""
    model, placeholders = future.structure.model, future.structure.placeholders
    graphs = [v for own in future.observed for v in own.whole.owner.inputs]
    blanks = {rv: rv.type() for rv in placeholders}
    graphs = rebuild([*graphs, *model.deterministics], blanks)
    graphs += [step for reader in future.transitions for step in reader.graphs]
    read = set().union(*map(read_by_value, graphs))
    for own in future.observed:
        roots = [v for v in ancestors([placeholders[own.rv]]) if v in model.data_vars and v.ndim]
        if len(roots) == 1 and roots[0] in read:
            yield own, roots[0]


def _refusal(data: Variable, reason: str) -> ValueError:
    return ValueError(
        f"The model reads '{data.name}', but the forecast cannot feed its draws back, as {reason}. "
        f"Give the future rows of '{data.name}' in `data`."
    )


def _indices(
    future: FutureModel, own: Observed, data: Variable, shape: tuple[int, ...]
) -> np.ndarray:
    """The flat index of each observed element, if the data had this shape."""
    value = part = future.structure.placeholders[own.rv]
    while node := part.owner:
        if not isinstance(node.op, SELECTIONS) and not isinstance(scalar_op_of(node), ps.Cast):
            raise _refusal(data, f"'{own.name}' observes a function of it, and not a slice")
        part = node.inputs[0]
    return np.asarray(Values({data: np.arange(np.prod(shape)).reshape(shape)})[value], int)


def _growing_axis(future: FutureModel, own: Observed, data: Variable) -> int:
    """The axis of the data that the observed variable's time runs along."""
    shape = Values({}).shape(data)
    axis = found[0] if (found := future.time_axis(own.name, own.data.shape)) else 0
    indices = np.unravel_index(_indices(future, own, data, shape), shape)
    return int(np.argmax([np.ptp(index, axis).any() for index in indices]))


def _cells(future: FutureModel, carried: Carried, own: Observed, data: Variable) -> np.ndarray:
    indices = _indices(future, own, data, carried.data[data].type.shape)
    if (rows := carried.rows.get(own.name)) is None:
        raise _refusal(data, f"it has no draws of '{own.name}'")
    if indices.shape != rows.shape:
        raise _refusal(data, f"the slice that '{own.name}' observes does not grow with it")
    return indices.take(rows.positions, rows.axis)


def _check_covered(future_data: FutureData, data: Variable, cells: list[np.ndarray]) -> None:
    """Each row that is new, or that is drawn in part, must be drawn in whole."""
    axis, shape = future_data.fed[data], list(Values({}).shape(data))
    shape[axis] += future_data.extra
    drawn = np.zeros(shape, bool)
    for own in cells:
        drawn.flat[own] = True
    by_row = np.moveaxis(drawn, axis, 0).reshape(shape[axis], -1)
    is_new = np.arange(shape[axis]) >= shape[axis] - future_data.extra
    if not by_row[is_new | by_row.any(axis=1)].all():
        raise _refusal(data, "some of its elements are not observed")
