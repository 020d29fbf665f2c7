"""Refusing a forecast that interpolates a covariate past its last knot."""

from collections.abc import Iterator, Sequence

import numpy as np
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.extra_ops import SearchsortedOp
from pytensor.tensor.sort import ArgSortOp

from pymc_pmmh.analysis.forecasting.carried import Replacements
from pymc_pmmh.analysis.forecasting.readers import Reader, RefusedError
from pymc_pmmh.process.graphs import core_op, rebuild


def check_knots(reader: Reader, longer: Replacements, timed: set[Variable]) -> None:
    """Refuse to interpolate a `pm.Data` past its last knot, where `interp` would hold it level.

    Data vary with time if they are among `timed`, or are read at points that only increase.
    """
    for at, knots, tables in _interpolations(reader.probes, reader.fitted):
        if not (data := [v for v in tables if isinstance(v, SharedVariable) and v.ndim]):
            continue
        [[past, *_]], _ = reader.evaluate(rebuild([at], reader.fitted), reader.past)
        carried = rebuild([at, knots], {**reader.fitted, **longer})
        (future, ends), _ = reader.evaluate(carried, reader.future)
        reach, end = max((a.max(), b.max()) for a, b in zip(future, ends, strict=True))
        follows_time = (past < reach).all() and (np.diff(past.ravel()) >= 0).all()
        if reach > end + 1e-9 * abs(end) and (follows_time or timed.intersection(data)):
            names = " and ".join(f"'{v.name}'" for v in data)
            raise RefusedError(
                f"The forecast of {reader.label} interpolates {names} at {reach:g}, but the "
                f"knots end at {end:g}. Make the knots a `pm.Data` too, and give the future "
                "knots and their values in `data`."
            )


def _interpolations(
    graphs: Sequence[Variable], blockers: Replacements
) -> Iterator[tuple[Variable, Variable, list[Variable]]]:
    """For each `pt.interp`: where it is read, its knots, and all that its values are made from.

    It leaves no Op of its own. It sorts the knots and the values alike, and searches the knots.
    """
    nodes = list(toposort(graphs, blockers=blockers))
    for search in nodes:
        if not isinstance(core_op(search), SearchsortedOp):
            continue
        knots, at = search.inputs[:2]
        for order in ancestors([knots], blockers):
            if order.owner and isinstance(order.owner.op, ArgSortOp):
                tables = {node.inputs[0] for node in nodes if order in node.inputs[1:]}
                yield at, knots, list(ancestors(tables - {order.owner.inputs[0]}, blockers))
