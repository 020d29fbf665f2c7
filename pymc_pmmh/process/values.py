"""Evaluating graphs in NumPy, without compiling them, to learn shapes and constants."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import graph_inputs, toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import AllocEmpty
from pytensor.tensor.random.op import RandomVariable

from pymc_pmmh.process.jumps import JumpsRV


class Values:
    """The value of any variable, given those of some. Checks are skipped, and draws are ones."""

    def __init__(self, given: Mapping[Variable, Any]) -> None:
        self.known = dict(given)

    def __getitem__(self, variable: Variable) -> Any:
        if variable in self.known:
            return self.known[variable]
        if isinstance(variable, Constant):
            return variable.data
        if isinstance(variable, SharedVariable):
            value = variable.get_value(borrow=True)
            # `pm.set_data` stores NaN as a mask.
            return np.ma.filled(value.astype(float), np.nan) if np.ma.isMA(value) else value
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            for node in toposort([variable], blockers=self.known):
                results = self._run(node, [self[v] for v in node.inputs])
                for output, result in zip(node.outputs, results, strict=True):
                    self.known.setdefault(output, result)
        return self.known[variable]

    def shape(self, variable: Variable) -> tuple[int, ...]:
        static = getattr(variable.type, "shape", ())
        return static if None not in static else np.shape(self[variable])

    def _run(self, node: Apply, inputs: list[Any]) -> list[Any]:
        op = node.op
        if isinstance(op, CheckAndRaise):
            return [inputs[0]]
        if isinstance(op, AllocEmpty):
            return [np.zeros(inputs, op.dtype)]
        if isinstance(op, RandomVariable):
            shapes = [np.shape(value) for value in inputs]
            [_, shape] = op.infer_shape(node, [None, None, *shapes[2:]])
            lengths = [int(self[n] if isinstance(n, Variable) else n) for n in shape]
            return [inputs[0], np.ones(lengths, node.outputs[1].dtype)]
        if isinstance(op, JumpsRV):
            return [inputs[-1], np.ones_like(inputs[0])]
        if isinstance(op, OpFromGraph):
            placeholders = [v.type() for v in node.inputs]
            inner = Values(dict(zip(placeholders, inputs, strict=True)))
            return [inner[output] for output in op.fgraph.bind(placeholders)]
        storage = {  # A `scan` takes no NumPy scalar for a tensor.
            v: [np.asarray(value) if isinstance(v.type, pt.TensorType) else value]
            for v, value in zip(node.inputs, inputs, strict=True)
        }
        storage |= {v: [None] for v in node.outputs}
        try:
            op.make_thunk(node, storage, {v: [v in node.inputs] for v in storage}, [], impl="py")()
        except np.linalg.LinAlgError:  # A matrix made of a trial state may well be singular.
            shapes = op.infer_shape(node, [np.shape(value) for value in inputs])
            return [np.full([int(self[pt.as_tensor(n)]) for n in s], np.nan) for s in shapes]
        return [storage[v][0] for v in node.outputs]


def shape_of(variable: Variable) -> tuple[int, ...]:
    """With the model's present data, and zeros for the placeholders of the state and the clock."""
    roots = (v for v in graph_inputs([variable]) if not isinstance(v, Constant | SharedVariable))
    return Values({v: np.zeros(v.type.shape, v.dtype) for v in roots}).shape(variable)
