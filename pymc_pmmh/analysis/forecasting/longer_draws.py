"""Drawing an observed variable again, with as many rows as longer data give its parameters."""

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.op import RandomVariable

from pymc_pmmh.analysis.forecasting.carried import Replacements
from pymc_pmmh.process.graphs import is_draw, rebuild
from pymc_pmmh.process.pymc_internals import CustomSymbolicDistRV
from pymc_pmmh.process.values import Values


def _resized(draw: Variable, size: tuple[int, ...]) -> Variable:
    op = draw.owner.op
    if not isinstance(op, CustomSymbolicDistRV):
        return change_dist_size(draw, size)
    # PyMC would resize it with the parameters that it was declared with, and not the new ones.
    inputs = [pt.as_tensor(size, dtype="int64"), *draw.owner.inputs[1:]]
    blanks = [v.type() for v in op.inner_inputs]
    return rebuild(op.fgraph.bind(blanks), dict(zip(blanks, inputs, strict=True)))[draw.index]


def longer_draw(
    rv: Variable, shape: tuple[int, ...], old: Replacements, new: Replacements, trial: Values,
    growth: set[tuple[int, int]],
) -> tuple[Variable, tuple[int, ...]]:  # fmt: skip
    """A draw of an observed variable, with as many rows as its parameters now have, and its shape.

    `old` and `new` replace the model's variables by what they are in the fit, and in the forecast.
    `growth` has any length that is known to change, before and after.
    """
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
        return rebuild([rv.owner.clone().outputs[rv.index]], new)[0], shape
    [(before, after)] = growth
    for axis in (axis for axis, length in enumerate(shape) if length == before):
        longer = (*shape[:axis], after, *shape[axis + 1 :])
        size = longer[: len(shape) - rv.owner.op.ndim_supp]
        pairs = (pair for own in batches for pair in zip(own[::-1], size[::-1], strict=False))
        if all(length in (1, wanted) for length, wanted in pairs):
            resized = _resized(draw, size)
            if stale := [v.name for v in ancestors([resized]) if is_draw(v) and v in old]:
                raise ValueError(f"PyMC would draw {stale} again for the CustomDist within it.")
            return resized, longer
    raise ValueError(f"its parameters would have the shapes {batches}.")
