"""Holding summaries over time, such as `u.mean()`, at the values that they had in the fit."""

from collections.abc import Collection, Sequence

import numpy as np
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor.elemwise import CAReduce, Elemwise
from pytensor.tensor.subtensor import IncSubtensor

from pymc_pmmh.analysis.forecasting.carried import Replacements
from pymc_pmmh.process.graphs import is_draw, rebuild
from pymc_pmmh.process.values import Values


def with_fitted_summaries(
    graphs: Sequence[Variable], fitted: Replacements, longer: Replacements, values: Values,
    varying: Collection[Variable], rewritten: Collection[int],
) -> list[Variable]:  # fmt: skip
    """The graphs on the longer data, but with the fit's value for each summary over time.

    A summary is a reduction along an axis that grows or is rewritten, or else a single number
    that enters real arithmetic, such as `u[-1]` or the `T` of `arange(T) / T`. `varying` differ
    between particles or steps, and `rewritten` are the lengths of the series that are rewritten.
    """
    new = {**fitted, **longer}
    nodes = list(toposort(graphs, blockers=new))
    variables = [v for node in nodes for v in (*node.inputs, *node.outputs)]
    old = dict(zip(variables, rebuild(variables, fitted), strict=True))
    moving = {*varying, *(v for v in old if is_draw(v) and v not in new)}

    def shapes(v: Variable) -> list[tuple[int, ...]]:
        return [np.shape(values[own]) for own in (old[v], new.get(v, v))]

    def has_grown(v: Variable) -> bool:
        return v not in moving and len(set(shapes(v))) > 1

    def is_number(v: Variable) -> bool:
        return v not in moving and all(np.prod(shape) == 1 for shape in shapes(v))

    def is_summary(node: Apply) -> bool:
        [series], [result] = node.inputs, node.outputs
        if has_grown(series):
            return not has_grown(result)
        has_time = [bool({*shapes(v)[0]} & {*rewritten}) for v in (series, result)]
        return has_time == [True, False]

    for node in nodes:
        op, output = node.op, node.outputs[0]
        is_real = isinstance(op, Elemwise) and any(
            v.dtype.startswith("float") for v in (output, *node.inputs)
        )
        inputs = [old[v] if is_real and is_number(v) else new.get(v, v) for v in node.inputs]
        if inputs != node.inputs:
            copy = node.clone_with_new_inputs(inputs, strict=False)
            new = dict(zip(node.outputs, copy.outputs, strict=True)) | new
        if moving.intersection([*node.inputs, *node.outputs]):
            moving.update(node.outputs)
        elif isinstance(op, CAReduce) and is_summary(node):
            new[output] = old[output]
        elif isinstance(op, IncSubtensor) and has_grown(output):
            from_end = any(values[position] < 0 for position in inputs[2:])
            if from_end and not has_grown(node.inputs[1]):
                # `linspace` sets its last element, which would then lie in the future.
                return rebuild(graphs, {**fitted, **longer})
    return [new.get(graph, graph) for graph in graphs]
