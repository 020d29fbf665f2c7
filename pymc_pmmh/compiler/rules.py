"""How each kind of Op gives one element of its output. A rule returns None if it cannot."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from pytensor.compile.ops import TypeCastingOp
from pytensor.conditional.op import IfElse
from pytensor.graph.basic import Apply, Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import basic, extra_ops
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.linalg.solvers.core import SolveBase
from pytensor.tensor.math import Argmax, Dot
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.shape import Reshape, SpecifyShape
from pytensor.tensor.signal.conv import Convolve1d

from pymc_pmmh.compiler import indexing, linalg, refusals
from pymc_pmmh.compiler.dependence import shape_inputs
from pymc_pmmh.compiler.expressions import (
    UNROLL,
    Expr,
    apply,
    choose,
    constant,
    exposed,
    fold,
    invalid_if_nan,
    invalid_where,
    switch,
)
from pymc_pmmh.compiler.rewrites import READS, WRITES, Checked, Output
from pymc_pmmh.compiler.scalar_ops import in_dtype, scalar_op
from pymc_pmmh.compiler.scalariser import Flat, Scalariser
from pymc_pmmh.process.graphs import core_op

type OpRule = Callable[[Scalariser, Apply, Flat], Expr | None]

MAX_KNOTS = 200
"""The longest sorted array that is searched by comparing with all of it."""

SAME_ORDER = (
    TypeCastingOp, Reshape, SpecifyShape, JoinDims, SplitDims,
    basic.ScalarFromTensor, basic.TensorFromScalar,
)  # fmt: skip
REORDER = (DimShuffle, basic.ExtractDiag, basic.Split, extra_ops.Repeat, *READS)


def _is_small(s: Scalariser, node: Apply) -> bool:
    """Whether one element of the output needs few enough of the input to write them all out."""
    op = core_op(node)
    if isinstance(op, CAReduce | Argmax):
        return s.ids(node.inputs[0]).size <= UNROLL * s.ids(node.outputs[0]).size
    if isinstance(op, extra_ops.CumOp):
        return s.shape(node.inputs[0])[op.axis] <= UNROLL
    return not isinstance(op, tuple(BATCHED_RULES)) or s.shape(node.inputs[0])[-1] <= UNROLL


def scalarise(s: Scalariser, variable: Variable, flat: Flat) -> Expr | None:
    """Element `flat` of a variable, by the rule for the Op that makes it."""
    node, op = variable.owner, variable.owner.op
    if isinstance(op, Output):
        s.once(node, lambda: refusals.check(s, variable))
        return exposed(s.element(node.inputs[0], flat))
    if isinstance(op, Checked):
        return invalid_if_nan(s.element(node.inputs[0], flat))
    if s.is_shared(variable) and not _is_small(s, node) and not indexing.may_go_astray(s, variable):
        return None  # PyTensor computes it once for all particles.
    if isinstance(op, WRITES):
        return indexing.write(s, node, flat)
    if isinstance(op, SAME_ORDER):
        return s.element(node.inputs[0], flat)
    if isinstance(op, REORDER) and any(map(s.depends, shape_inputs(node))):
        return None
    if isinstance(op, IfElse):
        yes, no = (s.element(v, flat) for v in node.inputs[1 + variable.index :: op.n_outs])
        return switch(s.element(node.inputs[0], np.minimum(flat, 0)), yes, no)
    if isinstance(op, CheckAndRaise):
        holds = fold("and", [s.element(v, np.zeros(1, int)) for v in node.inputs[1:]])
        value = switch(holds, s.element(node.inputs[0], flat), np.nan)
        return invalid_where(apply("eq", holds, 0), value)
    if isinstance(op, READS) and any(s.depends(v) for v in node.inputs[1:]):
        return indexing.read_at_variable_index(s, node, flat)
    if isinstance(op, REORDER):
        where = s.once(variable, lambda: _reordered(s, variable))
        return s.pick(node.inputs[0], where, flat)
    rules = BATCHED_RULES if hasattr(op, "core_op") else RULES | BATCHED_RULES
    op = core_op(node)
    rule = next((rule for kind, rule in rules.items() if isinstance(op, kind)), None)
    return rule and rule(s, node, flat)


def _reordered(s: Scalariser, variable: Variable) -> np.ndarray:
    """Run an Op that only moves elements on their flat indices, to see where each goes."""
    node = variable.owner
    outputs: list[Any] = [[None] for _ in node.outputs]
    node.op.perform(node, [s.ids(node.inputs[0]), *(s.trial[v] for v in node.inputs[1:])], outputs)
    return np.asarray(outputs[variable.index][0])


def _broadcast(s: Scalariser, node: Apply, variable: Variable, flat: Flat) -> Expr:
    """The element of an input that broadcasting pairs with element `flat` of the output."""
    return s.pick(variable, np.broadcast_to(s.ids(variable), s.shape(node.outputs[0])), flat)


def _elemwise(s: Scalariser, node: Apply, flat: Flat) -> Expr | None:
    name = type(node.op.scalar_op).__name__
    inputs = node.inputs
    if name == "Second":
        return _broadcast(s, node, inputs[1], flat)
    if name == "Switch" and (condition := _broadcast(s, node, inputs[0], flat)).known:
        # A row does not read the branch that it does not take, which may be at another time.
        taken = np.asarray(condition.value) != 0
        yes = _broadcast(s, node, inputs[1], np.where(taken, flat, -1))
        no = _broadcast(s, node, inputs[2], np.where(taken, -1, flat))
        return switch(condition, yes, no)
    args = [_broadcast(s, node, v, flat) for v in inputs]
    # NumPy refuses an integer's negative power, even in a row that does not need it.
    is_whole_power = name == "Pow" and "int" in node.outputs[0].dtype
    if all(arg.known and not arg.faults for arg in args) and not (
        is_whole_power and np.any(args[1].value < 0)
    ):
        with np.errstate(invalid="ignore"):
            known = [
                np.asarray(arg.value).astype(v.dtype) for arg, v in zip(args, inputs, strict=True)
            ]
        return constant(s.trial[Elemwise(node.op.scalar_op)(*known)])
    return scalar_op(node, args, s.env)


def _join(s: Scalariser, node: Apply, flat: Flat) -> Expr:
    def layout() -> tuple[np.ndarray, np.ndarray]:
        ids = [np.atleast_1d(s.ids(v)) for v in node.inputs]
        axis = getattr(node.op, "axis", 0)
        sources = [np.full(part.shape, number) for number, part in enumerate(ids)]
        return np.concatenate(sources, axis), np.concatenate(ids, axis)

    sources, where = s.once(node, layout)
    source = np.where(flat >= 0, sources.flat[flat], -1)
    parts = {
        k: s.pick(node.inputs[k], where, np.where(source == k, flat, -1))
        for k in set(source) - {-1}
    }
    return choose(parts, source)


def _along_axes(s: Scalariser, node: Apply, flat: Flat) -> list[Expr]:
    """The elements that a reduction takes in."""
    ids = s.ids(node.inputs[0])
    axes = range(ids.ndim) if node.op.axis is None else node.op.axis
    ids = np.moveaxis(ids, list(axes), range(len(axes)))
    places = np.ndindex(ids.shape[: len(axes)])
    return [s.pick(node.inputs[0], np.asarray(ids[place]), flat) for place in places]


def _reduce(s: Scalariser, node: Apply, flat: Flat) -> Expr | None:
    name = type(node.op.scalar_op).__name__.lower()
    empty = {"add": 0, "mul": 1, "and": 1, "or": 0, "maximum": -np.inf, "minimum": np.inf}
    if name not in empty or (name in ("and", "or") and node.outputs[0].dtype != "bool"):
        return None
    total = fold(name, [*_along_axes(s, node, flat), empty[name]])
    return in_dtype(total, node) if name in ("add", "mul") else total


def _argmax(s: Scalariser, node: Apply, flat: Flat) -> Expr:
    best, *others = _along_axes(s, node, flat)
    result = switch(best, 0, 0)  # Zero, but invalid if `best` is.
    for position, value in enumerate(others, 1):
        # As in NumPy, the first NaN wins.
        stays = apply("or", apply("le", value, best), apply("isnan", best))
        result = switch(stays, result, position)
        best = apply("maximum", value, best)
    return result


def _accumulate(s: Scalariser, node: Apply, flat: Flat) -> Expr:
    length, *later_axes = s.shape(node.inputs[0])[node.op.axis :]
    stride = math.prod(later_axes)
    position = np.where(flat >= 0, flat // stride % length, -1)
    identity = int(node.op.mode == "mul")
    terms = []
    for k in range(position.max() + 1):
        reached = k <= position
        value = s.element(node.inputs[0], np.where(reached, flat + (k - position) * stride, -1))
        terms.append(switch(reached, value, identity))
    return fold(node.op.mode, terms)


def _search(s: Scalariser, node: Apply, flat: Flat) -> Expr | None:
    """`searchsorted`, which `pt.interp` uses, as a count of the knots below the value."""
    knots, value, *sorter = node.inputs
    if sorter or s.shape(knots)[-1] > MAX_KNOTS:
        return None
    batch, place, _ = s.split(node, 0, flat)
    below = "lt" if core_op(node).side == "left" else "le"
    found = _broadcast(s, node, value, flat)
    passed = [apply(below, knot, found) for knot in s.core(knots, 1, batch, place)]
    return switch(apply("isnan", found), len(passed), fold("add", [0, *passed]))  # NaN sorts last.


def _convolve(s: Scalariser, node: Apply, flat: Flat) -> Expr:
    """Each element reads only its own window of the longer input, such as a few times of a path."""
    batch, place, position = s.split(node, 0, flat)
    short, long = sorted(node.inputs[:2], key=lambda v: s.shape(v)[-1])
    weights, length = s.core(short, 1, batch, place), s.shape(long)[-1]
    ids = np.broadcast_to(s.ids(long), (*batch, length)).reshape(-1, length)
    end = position + (0 if np.all(s.trial[node.inputs[2]]) else len(weights) - 1)
    terms = []
    for lag, weight in enumerate(weights):
        inside = (flat >= 0) & (end >= lag) & (end - lag < length)
        value = s.element(long, np.where(inside, ids[place, (end - lag) % length], -1))
        terms.append(switch(inside | (flat < 0), weight * value, 0))
    return in_dtype(fold("add", terms), node)


BATCHED_RULES: dict[Any, OpRule] = {
    Dot: linalg.product,
    tuple(linalg.UNROLLED): linalg.unrolled,
    SolveBase: linalg.solve,
    extra_ops.SearchsortedOp: _search,
    Convolve1d: _convolve,
}
"""These also serve a `Blockwise` of the Op."""
RULES: dict[Any, OpRule] = {
    Elemwise: _elemwise,
    basic.Alloc: lambda s, node, flat: _broadcast(s, node, node.inputs[0], flat),
    (basic.Join, basic.MakeVector): _join,
    CAReduce: _reduce,
    Argmax: _argmax,
    extra_ops.CumOp: _accumulate,
}
