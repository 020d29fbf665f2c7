"""How each kind of Op gives one element of its output. A rule returns None if it cannot."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np
from pytensor.compile.ops import TypeCastingOp
from pytensor.graph.basic import Apply, Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import basic, extra_ops, subtensor
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.linalg.solvers.triangular import SolveTriangular
from pytensor.tensor.math import Argmax, Dot
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.shape import Reshape, SpecifyShape

from pymc_pmmh.graph.expressions import Expr, apply, constant, dot, fold, switch
from pymc_pmmh.graph.scalar_ops import scalar_op

if TYPE_CHECKING:
    from pymc_pmmh.graph.scalariser import Flat, Scalariser

UNROLL = 8
"""The longest axis over which we unroll, where PyTensor or a table could do the work."""

READS = (subtensor.Subtensor, subtensor.AdvancedSubtensor)
WRITES = (subtensor.IncSubtensor, subtensor.AdvancedIncSubtensor)
SAME_ORDER = (
    TypeCastingOp, Reshape, SpecifyShape, JoinDims, SplitDims,
    basic.ScalarFromTensor, basic.TensorFromScalar,
)  # fmt: skip
REORDER = (DimShuffle, basic.ExtractDiag, basic.Split, extra_ops.Repeat, *READS)


def _indices(node: Apply) -> tuple[Any, ...]:
    first = 1 if isinstance(node.op, READS) else 2
    return subtensor.unflatten_index_variables(node.inputs[first:], node.op.idx_list)


def shape_inputs(node: Apply) -> list[Variable]:
    """The inputs whose values decide which elements the output has."""
    if isinstance(node.op, READS + WRITES):
        slices = [index for index in _indices(node) if isinstance(index, slice)]
        bounds = [v for s in slices for v in (s.start, s.stop, s.step) if v is not None]
        return bounds + [v for v in _indices(node) if getattr(v, "dtype", "") == "bool"]
    if isinstance(node.op, basic.Alloc | Reshape | extra_ops.Repeat | basic.Split):
        return node.inputs[1:]
    ragged = basic.ARange | basic.AllocEmpty | basic.Nonzero | extra_ops.Unique | basic.Eye
    return node.inputs if isinstance(node.op, ragged) else []


def is_small(s: Scalariser, node: Apply) -> bool:
    """Whether one element of the output needs few of the input."""
    op = node.op.core_op if isinstance(node.op, Blockwise) else node.op
    if isinstance(op, CAReduce | Argmax):
        return s.ids(node.inputs[0]).size <= UNROLL * s.ids(node.outputs[0]).size
    if isinstance(op, extra_ops.CumOp):
        return s.shape(node.inputs[0])[op.axis] <= UNROLL
    return not isinstance(op, (Dot, *MATRIX_RULES)) or s.shape(node.inputs[0])[-1] <= UNROLL


def choose(values: Sequence[Expr], positions: np.ndarray) -> Expr:
    """`values[position]` for each row."""
    first, *others = np.unique(positions[positions >= 0])
    result = values[first]
    for position in others:
        result = switch(positions == position, values[position], result)
    return result


def scalarise(s: Scalariser, variable: Variable, flat: Flat) -> Expr | None:
    node, op = variable.owner, variable.owner.op
    if any(s.depends(v) for v in shape_inputs(node)):
        return None
    if isinstance(op, SAME_ORDER):
        return s.element(node.inputs[0], flat)
    if isinstance(op, CheckAndRaise):
        conditions = [s.element(v, np.zeros(1, int)) for v in node.inputs[1:]]
        return switch(fold("and", conditions), s.element(node.inputs[0], flat), np.nan)
    if isinstance(op, READS) and any(s.depends(v) for v in node.inputs[1:]):
        return _variable_index(s, node, flat)
    if isinstance(op, REORDER):
        where = s.once(variable, lambda: _reordered(s, variable))
        return s.pick(node.inputs[0], where, flat)
    core_op = op.core_op if isinstance(op, Blockwise) else op
    if isinstance(core_op, Dot):
        return _dot(s, node, flat)
    if type(core_op) in MATRIX_RULES:
        return _matrix(s, node, core_op, flat)
    rule = next((rule for kind, rule in RULES.items() if isinstance(op, kind)), None)
    return rule and rule(s, node, flat)


def _reordered(s: Scalariser, variable: Variable) -> np.ndarray:
    """Run an Op that only moves elements on their flat indices, to see where each goes."""
    node = variable.owner
    outputs: list[Any] = [[None] for _ in node.outputs]
    node.op.perform(node, [s.ids(node.inputs[0]), *(s.trial[v] for v in node.inputs[1:])], outputs)
    return np.asarray(outputs[variable.index][0])


def _broadcast(s: Scalariser, node: Apply, variable: Variable, flat: Flat) -> Expr:
    return s.pick(variable, np.broadcast_to(s.ids(variable), s.shape(node.outputs[0])), flat)


def _elemwise(s: Scalariser, node: Apply, flat: Flat) -> Expr | None:
    name, inputs = type(node.op.scalar_op).__name__, node.inputs
    if name == "Second":
        return _broadcast(s, node, inputs[1], flat)
    if name == "Switch" and (condition := _broadcast(s, node, inputs[0], flat)).known:
        # A row does not read the branch that it does not take, which may be at another time.
        taken = np.asarray(condition.value) != 0
        yes, no = (np.where(rows, flat, -1) for rows in (taken, ~taken))
        return switch(
            condition, _broadcast(s, node, inputs[1], yes), _broadcast(s, node, inputs[2], no)
        )
    args = [_broadcast(s, node, v, flat) for v in inputs]
    if all(arg.known for arg in args):
        with np.errstate(invalid="ignore"):
            known = [
                np.asarray(arg.value).astype(v.dtype) for arg, v in zip(args, inputs, strict=True)
            ]
        return constant(s.trial[Elemwise(node.op.scalar_op)(*known)])
    return scalar_op(node, args, s.env)


def _join(s: Scalariser, node: Apply, flat: Flat) -> Expr:
    def layout() -> tuple[np.ndarray, np.ndarray]:
        ids, axis = [np.atleast_1d(s.ids(v)) for v in node.inputs], getattr(node.op, "axis", 0)
        sources = [np.full(part.shape, number) for number, part in enumerate(ids)]
        return np.concatenate(sources, axis), np.concatenate(ids, axis)

    sources, where = s.once(node, layout)
    source = np.where(flat >= 0, sources.flat[flat], -1)
    parts = {
        k: s.pick(node.inputs[k], where, np.where(source == k, flat, -1))
        for k in set(source) - {-1}
    }
    return choose(parts, source)  # type: ignore[arg-type]


def _concrete(s: Scalariser, indices: Sequence[Any], values: dict[int, Any]) -> tuple[Any, ...]:
    """NumPy indices, with some of them replaced."""

    def value(index: Any) -> Any:
        if isinstance(index, slice):
            return slice(*map(value, (index.start, index.stop, index.step)))
        return index if index is None else s.trial[index]

    return tuple(values.get(i, value(index)) for i, index in enumerate(indices))


def _write(s: Scalariser, node: Apply, flat: Flat) -> Expr | None:
    old, new = node.inputs[:2]
    if any(s.depends(v) for v in node.inputs[2:]):
        return None
    targets = np.asarray(s.ids(old)[_concrete(s, _indices(node), {})])
    sources, targets = np.broadcast_to(s.ids(new), targets.shape).ravel(), targets.ravel()
    terms = []
    while True:  # An increment may reach one element many times.
        written, last = np.full(s.ids(old).size, -1), np.full(s.ids(old).size, -1)
        written[targets], last[targets] = sources, np.arange(targets.size)
        hit = (flat >= 0) & (written[flat] >= 0)
        if node.op.set_instead_of_inc:
            return switch(hit, s.pick(new, written, flat), s.element(old, np.where(hit, -1, flat)))
        if not hit.any():
            return fold("add", [s.element(old, flat), *terms])
        terms.append(switch(hit, s.pick(new, written, flat), 0))
        sources, targets = (np.delete(array, last[last >= 0]) for array in (sources, targets))


def _variable_index(s: Scalariser, node: Apply, flat: Flat) -> Expr:
    """Indexing by the clock, by θ or by the state."""
    array, indices, ids = node.inputs[0], _indices(node), s.ids(node.inputs[0])
    varying = [i for i, v in enumerate(indices) if not isinstance(v, slice) and s.depends(v)]
    zeros = {i: np.zeros(s.shape(indices[i]), int) for i in varying}
    base = np.where(flat >= 0, np.asarray(ids[_concrete(s, indices, zeros)]).flat[flat], -1)
    widths = [v.ndim if getattr(v, "dtype", "") == "bool" else 1 for v in indices]
    unknown = []
    for i in varying:
        axis, own = sum(widths[:i]), s.ids(indices[i])
        length, stride = ids.shape[axis], math.prod(ids.shape[axis + 1 :])
        # Indexing an array that counts along this axis shows which index each output element uses.
        counting = np.arange(own.size).reshape(-1, *[1] * (ids.ndim - axis - 1))
        counting = np.broadcast_to(counting, (*ids.shape[:axis], own.size, *ids.shape[axis + 1 :]))
        index = s.pick(
            indices[i], np.asarray(counting[_concrete(s, indices, zeros | {i: own})]), flat
        )
        index = switch(apply("lt", index, 0), index + length, index)
        if not index.known:
            unknown.append((index, length, stride))
            continue
        position = np.asarray(index.value, int)
        if ((base >= 0) & ((position < 0) | (position >= length))).any():
            raise IndexError(
                f"index {position.max()} is out of bounds for an axis of size {length}"
            )
        base = np.where(base >= 0, base + position * stride, -1)
    if not unknown:
        return s.element(array, base)

    if math.prod(length for _, length, _ in unknown) > UNROLL and s.is_shared(array):
        inside = fold(
            "and", (apply("and", apply("ge", i, 0), apply("lt", i, n)) for i, n, _ in unknown)
        )
        offset = switch(inside, fold("add", (index * stride for index, _, stride in unknown)), 0)
        return switch(inside, s.look_up(array, base, offset), np.nan)
    result = constant(np.nan)
    for values in product(*(range(length) for _, length, _ in unknown)):
        pairs = list(zip(values, unknown, strict=True))
        there = np.where(base >= 0, base + sum(k * stride for k, (_, _, stride) in pairs), -1)
        matches = fold("and", (apply("eq", index, k) for k, (index, _, _) in pairs))
        result = switch(matches, s.element(array, there), result)
    return result


def _along_axes(s: Scalariser, node: Apply, flat: Flat) -> list[Expr]:
    """The elements that a reduction takes in."""
    ids = s.ids(node.inputs[0])
    axes = range(ids.ndim) if node.op.axis is None else node.op.axis
    ids = np.moveaxis(ids, list(axes), range(len(axes)))
    return [
        s.pick(node.inputs[0], np.asarray(ids[i]), flat) for i in np.ndindex(ids.shape[: len(axes)])
    ]


def _reduce(s: Scalariser, node: Apply, flat: Flat) -> Expr | None:
    name = type(node.op.scalar_op).__name__.lower()
    empty = {"add": 0, "mul": 1, "and": 1, "or": 0, "maximum": -np.inf, "minimum": np.inf}
    return fold(name, [*_along_axes(s, node, flat), empty[name]]) if name in empty else None


def _argmax(s: Scalariser, node: Apply, flat: Flat) -> Expr:
    best, *others = _along_axes(s, node, flat)
    result = constant(0)
    for position, value in enumerate(others, 1):
        result, best = (
            switch(apply("gt", value, best), position, result),
            apply("maximum", value, best),
        )
    return result


def _accumulate(s: Scalariser, node: Apply, flat: Flat) -> Expr:
    ids, axis, identity = s.ids(node.inputs[0]), node.op.axis, int(node.op.mode == "mul")
    stride = math.prod(ids.shape[axis + 1 :])
    position = np.where(flat >= 0, flat // stride % ids.shape[axis], -1)
    terms = [
        switch(
            k <= position,
            s.element(node.inputs[0], np.where(k <= position, flat + (k - position) * stride, -1)),
            identity,
        )
        for k in range(position.max() + 1)
    ]
    return fold(node.op.mode, terms)


def _dot(s: Scalariser, node: Apply, flat: Flat) -> Expr:
    """One row times one column. Only the nonzeros of a design matrix read the other factor."""
    output, length = s.shape(node.outputs[0]), s.shape(node.inputs[0])[-1]
    left, right = (s.ids(v) for v in node.inputs)
    lines = [left[..., :, None, :], np.swapaxes(right, -1, -2)[..., None, :, :]]
    place = np.unravel_index(np.maximum(flat, 0), output)
    lines = [np.broadcast_to(line, (*output, length))[place] for line in lines]
    used = np.broadcast_to(flat[:, None] >= 0, lines[0].shape)
    for variable, line in zip(node.inputs, lines, strict=True):
        if not s.depends(variable):
            used = used & (np.ravel(s.trial[variable])[line] != 0)
    order = np.argsort(~used, axis=1, kind="stable")[:, : used.sum(axis=1).max()]
    lines = [np.take_along_axis(np.where(used, line, -1), order, axis=1) for line in lines]
    factors = [
        [s.element(v, k) for k in line.T] for v, line in zip(node.inputs, lines, strict=True)
    ]
    terms = zip(lines[0].T, *factors, strict=True)
    return fold("add", [0, *(switch((k >= 0) | (flat < 0), a * b, 0) for k, a, b in terms)])


def _matrix(s: Scalariser, node: Apply, op: Any, flat: Flat) -> Expr:
    """Linear algebra, unrolled over the core axes."""
    ndims = (
        [len(axes) for axes in node.op.inputs_sig]
        if op is not node.op
        else [v.ndim for v in node.inputs]
    )
    batch_ndim, output = node.inputs[0].ndim - ndims[0], s.shape(node.outputs[0])
    batch, core = output[:batch_ndim], output[batch_ndim:]
    place = np.where(flat >= 0, flat // math.prod(core), -1)

    def solve() -> list[Expr]:
        args = [s.core(v, n, batch, place) for v, n in zip(node.inputs, ndims, strict=True)]
        return list(MATRIX_RULES[type(op)](op, *args).flat)

    return choose(
        s.once((node, place.tobytes()), solve), np.where(flat >= 0, flat % math.prod(core), -1)
    )


def _cholesky(op: Cholesky, matrix: np.ndarray) -> np.ndarray:
    matrix, root = matrix if op.lower else matrix.T, np.full(matrix.shape, constant(0))
    for i, j in zip(*np.tril_indices(len(matrix)), strict=True):
        rest = matrix[i, j] - dot(root[i, :j], root[j, :j])
        root[i, j] = apply("sqrt", rest) if i == j else rest / root[j, j]
    return root if op.lower else root.T


def _solve_triangular(op: SolveTriangular, matrix: np.ndarray, right: np.ndarray) -> np.ndarray:
    order = slice(None, None, 1 if op.lower else -1)
    matrix, solution = matrix[order, order], right.reshape(len(right), -1)[order].copy()
    for i, j in np.ndindex(solution.shape):
        rest = solution[i, j] - dot(matrix[i, :i], solution[:i, j])
        solution[i, j] = rest if op.unit_diagonal else rest * apply("div", 1, matrix[i, i])
    return solution[order]


MATRIX_RULES: dict[type, Any] = {Cholesky: _cholesky, SolveTriangular: _solve_triangular}
RULES: dict[Any, Callable[[Scalariser, Apply, Flat], Expr | None]] = {
    Elemwise: _elemwise,
    basic.Alloc: lambda s, node, flat: _broadcast(s, node, node.inputs[0], flat),
    (basic.Join, basic.MakeVector): _join,
    WRITES: _write,
    CAReduce: _reduce,
    Argmax: _argmax,
    extra_ops.CumOp: _accumulate,
}
