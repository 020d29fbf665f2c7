"""Scalar expressions: what one particle computes at one step, or for one row of data.

Every value is a float, integers and booleans too. Constants fold as expressions are built. A
constant that differs from row to row is a *column*.

A *fault* is an invalid draw, an index out of range or a failed check. It starts as NaN, which most
operations pass on, but which some, such as a comparison, hide. So each expression keeps a note of
the faults behind it. The notes cost a kernel nothing until `exposed` finds one that may be hidden.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from enum import IntEnum
from functools import reduce
from hashlib import blake2b
from typing import Any

import numpy as np

UNROLL = 8
"""The longest axis that a kernel writes out in full, if PyTensor or a table could do the work."""
LOG_OF_SMALLEST = -709.0
"""Below this, exp(x) counts as zero: its reciprocal would overflow."""


class Level(IntEnum):
    """How often a value changes, and so in which loop it is computed."""

    THETA = 0
    ROW = 1
    PARTICLE = 2


def _flag(condition: str) -> str:
    return f"where({condition}, 1.0, 0.0)"


# These templates are valid for NumPy arrays, which folds them, and for Numba scalars.
ARITHMETIC = {
    "add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "div": "{0} / {1}", "neg": "-{0}",
    "floordiv": "{0} // {1}", "mod": "{0} % {1}", "abs": "abs({0})",
    "lt": _flag("{0} < {1}"), "le": _flag("{0} <= {1}"), "eq": _flag("{0} == {1}"),
    "gt": _flag("{0} > {1}"), "ge": _flag("{0} >= {1}"), "neq": _flag("{0} != {1}"),
    "and": _flag("({0} != 0.0) & ({1} != 0.0)"), "or": _flag("({0} != 0.0) | ({1} != 0.0)"),
    "isnan": _flag("{0} != {0}"), "isinf": _flag("abs({0}) == np.inf"),
    "switch": "where({0} != 0.0, {1}, {2})",
    "maximum": "where(({0} > {1}) | ({0} != {0}), {0}, {1})",
    "minimum": "where(({0} < {1}) | ({0} != {0}), {0}, {1})",
    "sign": "where({0} > 0.0, 1.0, where({0} < 0.0, -1.0, {0}))",
    "float32": "np.float64(np.float32({0}))",
} | {name: f"np.{name}({{0}})" for name in ("sqrt", "floor", "ceil", "trunc", "rint")}  # fmt: skip
FALSE_OF_NAN = ("lt", "le", "eq", "gt", "ge")
HIDING = (*FALSE_OF_NAN, "neq", "and", "or", "isnan", "isinf", "power", "switch", "special", "env")
"""The operations that may give a number when an argument is NaN."""


class Expr:
    """An operation on other expressions. Two with the same `key` are the same value.

    `faults` holds, by their keys, conditions under each of which the value is invalid. `shown`
    holds the keys of those that are sure to make it NaN.
    """

    __slots__ = ("args", "faults", "key", "level", "op", "shown", "value")

    def __init__(
        self, op: str, args: Sequence["Expr"] = (), value: Any = None, level: Level = Level.THETA
    ) -> None:
        self.op, self.args, self.value = op, tuple(args), value
        self.level: Level = max([level, *(arg.level for arg in args)])
        detail = value.tobytes() if isinstance(value, np.ndarray) else repr(value).encode()
        parts = [op.encode(), detail, *(arg.key for arg in args)]
        self.key: bytes = blake2b(b"|".join(parts), digest_size=16).digest()
        self.faults: dict[bytes, Expr] = {k: f for arg in args for k, f in arg.faults.items()}
        self.shown: set[bytes] = {k for arg in args for k in arg.shown if op not in HIDING}

    @property
    def known(self) -> bool:
        """Whether the value is at hand while the kernel is being written."""
        return self.op in ("constant", "column")

    def equals(self, number: float) -> bool:
        return self.op == "constant" and self.value == number

    def __add__(self, other: Any) -> "Expr":
        return apply("add", self, other)

    def __sub__(self, other: Any) -> "Expr":
        return apply("sub", self, other)

    def __mul__(self, other: Any) -> "Expr":
        return apply("mul", self, other)

    def __truediv__(self, other: Any) -> "Expr":
        return apply("div", self, other)

    def __neg__(self) -> "Expr":
        return apply("neg", self)


def constant(value: Any) -> Expr:
    """A number, or an array with one for each row."""
    if isinstance(value, Expr):
        return value
    array = np.asarray(value, float).ravel()
    if len(array) == 1 or (array == array[0]).all() or np.isnan(array).all():
        return Expr("constant", value=float(array[0]))
    return Expr("column", value=array, level=Level.ROW)


def apply(op: str, *operands: Any) -> Expr:
    """An operation on expressions or numbers, simplified, with a note of its operands' faults."""
    args = [constant(operand) for operand in operands]
    result = _simplified(op, args)
    if not any(arg.faults for arg in args):
        return result
    if op == "switch":
        return _noted(result, *_faults_of_switch(*args))
    if op == "power" and args[1].op == "constant" and not args[1].faults and args[1].value:
        return _noted(result, args[0].faults, args[0].shown)
    as_written = Expr(op, args)
    return _noted(result, as_written.faults, as_written.shown)


def _simplified(op: str, args: Sequence[Expr]) -> Expr:
    if op in ARITHMETIC and all(arg.known for arg in args):
        names = {f"x{i}": np.asarray(arg.value) for i, arg in enumerate(args)}
        with np.errstate(all="ignore"):
            return constant(
                eval(ARITHMETIC[op].format(*names), {"np": np, "where": np.where}, names)
            )
    first, last = args[0], args[-1]
    if op == "switch" and (first.op == "constant" or args[1].key == last.key):
        return args[1] if first.op != "constant" or first.value else last
    if (op in ("add", "sub") and last.equals(0)) or (op in ("mul", "div") and last.equals(1)):
        return first
    if (op == "add" and first.equals(0)) or (op == "mul" and first.equals(1)):
        return last
    return _cheaper(op, args) or Expr(op, args)


def _cheaper(op: str, args: Sequence[Expr]) -> Expr | None:
    """An equal expression that calls fewer costly functions, or None if there is none."""
    first, last = args[0], args[-1]
    match op, first.op:
        case "log", "exp":
            return first.args[0]
        case "log", "mul" if first.args[1].op == "exp":  # A rate with a log link.
            return apply("log", first.args[0]) + first.args[1].args[0]
        case "log", "div" if first.args[1].op == "constant" and first.args[1].value > 0:
            above = _cheaper("log", first.args[:1])
            return above and above - np.log(first.args[1].value)
        case "div", "constant" | "column" if last.op == "exp":  # Data over a log-linked scale.
            return first * apply("exp", -last.args[0])
        case "gt", "exp" if last.equals(0):
            return apply("gt", first.args[0], LOG_OF_SMALLEST)
        case "le" | "ge", "sigmoid" if last.equals(op == "le"):  # A check that only NaN can fail.
            return apply("eq", first.args[0], first.args[0])
        case "lt", "abs" | "exp" if last.equals(0):
            return constant(0)
        case "abs", "neg" | "abs":
            return apply("abs", first.args[0])
        case "abs", "mul" if first.args[0].op == "constant":
            return apply("abs", first.args[0]) * apply("abs", first.args[1])
        case "switch", _ if args[1].op == last.op in ("neg", "softplus", "log"):
            return apply(last.op, switch(first, args[1].args[0], last.args[0]))
        case "power", _ if last.op == "constant":
            return _fixed_power(first, last.value)
        case "power", _ if first.equals(2):
            return apply("exp2", last)
    return None


def _fixed_power(base: Expr, exponent: float) -> Expr:
    if exponent not in (0.5, -0.5, *range(-8, 9)):
        return Expr("power", [base, constant(exponent)])
    if exponent < 0:
        return apply("div", 1, _fixed_power(base, -exponent))
    return apply("sqrt", base) if exponent == 0.5 else fold("mul", [1, *[base] * int(exponent)])


def _noted(expr: Expr, faults: dict[bytes, Expr], shown: set[bytes]) -> Expr:
    """The same value, with another note of faults."""
    expr = copy(expr)
    expr.faults, expr.shown = faults, shown
    return expr


def _bare(expr: Expr) -> Expr:
    return _noted(expr, {}, set())


def _any(conditions: Sequence[Expr]) -> Expr:
    return fold("or", conditions or [0])


def _falsified_by(condition: Expr) -> set[bytes]:
    """The faults that are sure to make a condition false."""
    if condition.op == "and":
        return {key for arg in condition.args for key in _falsified_by(arg)}
    return {key for arg in condition.args for key in arg.shown if condition.op in FALSE_OF_NAN}


def _faults_of_switch(condition: Expr, yes: Expr, no: Expr) -> tuple[dict[bytes, Expr], set[bytes]]:
    """The condition's faults always count, and a branch's only where that branch is taken."""
    if condition.op == "constant":
        branch = yes if condition.value else no
        return condition.faults | branch.faults, branch.shown
    faults = condition.faults | {key: f for key, f in yes.faults.items() if key in no.faults}
    in_yes, in_no = (
        set(faults) if branch.op == "constant" and np.isnan(branch.value) else branch.shown
        for branch in (yes, no)
    )
    shown = in_no & (in_yes | _falsified_by(condition)) & set(faults)
    own = [{k: f for k, f in branch.faults.items() if k not in faults} for branch in (yes, no)]
    for is_shown in (True, False):
        either = [
            _any([fault for key, fault in found.items() if (key in branch.shown) == is_shown])
            for branch, found in zip((yes, no), own, strict=True)
        ]
        if not (taken := _bare(switch(_bare(condition), *either))).equals(0):
            faults[taken.key] = taken
            shown |= {taken.key} if is_shown else set()
    return faults, shown


def invalid_where(failed: Expr, value: Expr) -> Expr:
    """Note a new fault of `value`, which must already be NaN wherever `failed` holds."""
    if failed.equals(0):
        return value
    return _noted(value, value.faults | {failed.key: _bare(failed)}, value.shown | {failed.key})


def invalid_if_nan(value: Expr) -> Expr:
    """Note that any NaN in `value` is a fault. That one test covers all faults that show in it."""
    hidden = {key: fault for key, fault in value.faults.items() if key not in value.shown}
    return invalid_where(apply("isnan", value), _noted(value, hidden, set()))


def exposed(value: Expr) -> Expr:
    """`value`, but NaN wherever a fault behind it would otherwise be hidden."""
    hidden = [fault for key, fault in value.faults.items() if key not in value.shown]
    return switch(_any(hidden), np.nan, _bare(value))


def fold(op: str, operands: Iterable[Any]) -> Expr:
    """Combine operands from left to right."""
    return constant(reduce(lambda left, right: apply(op, left, right), operands))


def switch(condition: Any, yes: Any, no: Any) -> Expr:
    return apply("switch", condition, yes, no)


def choose(values: Sequence[Expr] | Mapping[int, Expr], positions: np.ndarray) -> Expr:
    """`values[position]`, where `positions` has an entry for each row, or -1 if any will do."""
    first, *others = np.unique(positions[positions >= 0])
    result = values[first]
    for position in others:
        result = switch(positions == position, values[position], result)
    return result


def dot(left: Iterable[Expr], right: Iterable[Expr]) -> Expr:
    """A sum of products that skips the zeros of a sparse matrix."""
    pairs = zip(left, right, strict=True)
    return fold("add", [0, *(a * b for a, b in pairs if not (a.equals(0) or b.equals(0)))])


def load(array: str, position: Any) -> Expr:
    """A kernel's read of an entry of `env` or `row`, or of a row of `frame`."""
    level = {"env": Level.THETA, "row": Level.ROW}.get(array, Level.PARTICLE)
    return Expr(array, [constant(position)], level=level)


def ordered(outputs: Iterable[Expr]) -> list[Expr]:
    """The distinct expressions behind `outputs`, each after its arguments."""
    done: dict[bytes, Expr] = {}
    stack = list(outputs)[::-1]
    while stack:
        waiting = [arg for arg in stack[-1].args if arg.key not in done]
        if waiting:
            stack += waiting[::-1]
        else:
            expr = stack.pop()
            done.setdefault(expr.key, expr)
    return list(done.values())


def transform(
    outputs: Iterable[Expr], rule: Callable[[Expr, list[Expr]], Expr | None]
) -> list[Expr]:
    """Copy expressions. `rule` gets each with its new arguments, and may give a replacement."""
    outputs = list(outputs)
    new: dict[bytes, Expr] = {}
    for node in ordered(outputs):
        args = [new[arg.key] for arg in node.args]
        if (result := rule(node, args)) is None:
            if all(arg is old for arg, old in zip(args, node.args, strict=True)):
                result = node
            elif node.op in ARITHMETIC:
                result = apply(node.op, *args)
            else:
                result = Expr(node.op, args, node.value, node.level)
        new[node.key] = result
    return [new[output.key] for output in outputs]
