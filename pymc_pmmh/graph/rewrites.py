"""Preparing a graph to be taken apart into scalars."""

from collections.abc import Callable, Sequence

import numpy as np
import pytensor.tensor as pt
from pymc.logprob.utils import CheckParameterValue
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.tensor.basic import MakeVector, ScalarFromTensor
from pytensor.tensor.math import All

from pymc_pmmh.process.tracing import copied, rebuild


def prepare(outputs: Sequence[Variable], invalid: float = np.nan) -> list[Variable]:
    """Make parameter checks elementwise, stabilise as PyTensor would, and open nested graphs."""

    def check_each(node: Apply) -> list[Variable] | None:
        if not isinstance(node.op, CheckParameterValue):
            return None
        # PyMC reduces its conditions with `all`, so one bad row would spoil every other.
        value, *conditions = node.inputs
        for condition in (c for whole in conditions for c in _conditions(whole)):
            core_axes = tuple(range(value.ndim, condition.ndim))
            value = pt.switch(condition.all(core_axes) if core_axes else condition, value, invalid)
        return [value]

    def inline(node: Apply) -> list[Variable] | None:
        if isinstance(node.op, OpFromGraph):
            return open_nested(node, lambda inner: check_each(inner) or inline(inner))
        return None

    outputs = copied(rebuild(outputs, {}, check_each))
    outputs = rewrite_graph(outputs, include=("canonicalize", "stabilize"))
    return rebuild(outputs, {}, inline)


def open_nested(node: Apply, rule: Callable[[Apply], Sequence[Variable] | None]) -> list[Variable]:
    """The inner graph of a node, on the node's own inputs and with `rule` applied to it."""
    stand_ins = [variable.type() for variable in node.inputs]
    inner = node.op.fgraph.bind(stand_ins)
    return rebuild(inner, dict(zip(stand_ins, node.inputs, strict=True)), rule)


def _conditions(condition: Variable) -> list[Variable]:
    node = condition.owner
    if node and isinstance(node.op, ScalarFromTensor | MakeVector):
        return [part for variable in node.inputs for part in _conditions(variable)]
    if node and isinstance(node.op, All) and condition.ndim == 0:
        inner = node.inputs[0]
        return (
            _conditions(inner)
            if inner.owner and isinstance(inner.owner.op, MakeVector)
            else [inner]
        )
    return [pt.as_tensor(condition)]
