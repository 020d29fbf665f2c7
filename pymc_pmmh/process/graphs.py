"""Finding draws in PyTensor graphs, and copying graphs with parts replaced."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable, support_point
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import ancestors, graph_inputs, toposort, walk
from pytensor.tensor import TensorVariable
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.shape import Shape, Shape_i


def core_op(node: Apply | None) -> Any:
    """A node's Op, or that which its `Blockwise` repeats."""
    return node and getattr(node.op, "core_op", node.op)


def scalar_op_of(node: Apply | None) -> Any:
    """What an `Elemwise` node does to each element, or None for any other node."""
    return node.op.scalar_op if node and isinstance(node.op, Elemwise) else None


def takes_rng(node: Apply) -> bool:
    return any(isinstance(v.type, RandomType) for v in node.inputs)


def is_draw(variable: Variable) -> bool:
    return (
        isinstance(variable, TensorVariable)
        and variable.owner is not None
        and isinstance(variable.owner.op, RandomVariable | SymbolicRandomVariable)
    )


def draws_in(outputs: Iterable[Variable], blockers: Iterable[Variable] = ()) -> list[Variable]:
    blockers = set(blockers)
    return [v for v in ancestors(outputs, blockers) if is_draw(v) and v not in blockers]


def rngs_in(graphs: Sequence[Variable]) -> list[Variable]:
    return [root for root in graph_inputs(graphs) if isinstance(root.type, RandomType)]


def read_by_value(graph: Variable) -> set[Variable]:
    """The variables whose values, and not only shapes, a graph reads."""

    def operands(v: Variable) -> Any:
        return v.owner.inputs if v.owner and not isinstance(v.owner.op, Shape | Shape_i) else ()

    return set(walk([graph], operands))


def fixed_inputs(
    graphs: Sequence[Variable], varying: Iterable[Variable], blockers: Iterable[Variable] = ()
) -> list[Variable]:
    """The largest parts of graphs that read none of `varying`, other than constants and RNGs."""
    varying, used = set(varying), list(graphs)
    for node in toposort(graphs, blockers=blockers):
        if varying.intersection([*node.inputs, *node.outputs]):
            varying.update(node.outputs)
            used += node.inputs
    return [
        v
        for v in dict.fromkeys(used)
        if v not in varying
        and not isinstance(v.type, RandomType)
        and not all(isinstance(root, Constant) and root.name is None for root in graph_inputs([v]))
    ]


def without_draws(outputs: Sequence[Variable]) -> list[Variable]:
    """The same graphs, with a typical value for each draw."""
    outputs = list(outputs)
    while draws := draws_in(outputs):
        draw = draws[0]
        try:
            typical = support_point(draw)
        except NotImplementedError:
            typical = pt.zeros(tuple(draw.shape.eval(mode="FAST_COMPILE")), draw.dtype)
        outputs = substitute(outputs, {draw: typical})
    return outputs


def rebuild(
    outputs: Sequence[Variable],
    values: Mapping[Variable, Variable],
    rule: Callable[[Apply], Sequence[Variable] | None] = lambda node: None,
) -> list[Variable]:
    """Copy graphs with some variables replaced. `rule` may give new outputs for any node.

    What does not change is not copied, so model variables keep their identity.
    """
    new = dict(values)
    for old in toposort(outputs, blockers=values):
        inputs = [new.get(variable, variable) for variable in old.inputs]
        node = old if inputs == old.inputs else old.clone_with_new_inputs(inputs, strict=False)
        for before, after in zip(old.outputs, rule(node) or node.outputs, strict=True):
            new.setdefault(before, after)
    return [new.get(output, output) for output in outputs]


def copied(outputs: Sequence[Variable]) -> list[Variable]:
    """Copies of graphs, on the same inputs, which a rewrite may change in place."""
    return rebuild(outputs, {}, lambda node: node.clone().outputs)


def substitute(outputs: Sequence[Variable], values: Mapping[Variable, Any]) -> list[Variable]:
    """Replace variables by others, which are first given the same type."""
    return rebuild(outputs, {old: old.type.filter_variable(new) for old, new in values.items()})


def detached(rv: Variable, placeholders: Mapping[Variable, Variable]) -> Variable:
    """A model variable's distribution, with placeholders for the model variables that it reads."""
    inputs = rebuild(rv.owner.inputs, placeholders)
    return rv.owner.clone_with_new_inputs(inputs, strict=False).outputs[rv.index]


def in_order(variables: Sequence[Variable]) -> list[Variable]:
    """The variables, each after those that it depends on."""
    wanted = set(variables)
    return [output for node in toposort(variables) for output in node.outputs if output in wanted]
