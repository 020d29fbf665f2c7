"""Giving like kernels the same code, as when many streams of data have one form.

The constants in which they differ become columns. Their source is then equal, and compiles once.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from pymc_pmmh.compiler.codegen import Outputs
from pymc_pmmh.compiler.expressions import Expr, Level, ordered

SEVERAL = 4
"""The fewest like kernels that share their code. Fewer keep the constants, which LLVM can fold."""


def made_alike(kernels: Sequence[Outputs]) -> list[Outputs]:
    """Kernels that give the same values. One with no column stays so: it may be given no row."""
    result = list(kernels)
    groups: dict[Hashable, dict[int, list[Expr]]] = defaultdict(dict)
    for number, outputs in enumerate(kernels if len(kernels) >= SEVERAL else ()):
        nodes = [node for node in ordered(outputs.values()) if node.op != "constant"]
        if any(node.op == "column" for node in nodes):
            groups[_form(outputs, nodes)][number] = nodes
    for group in (group for group in groups.values() if len(group) >= SEVERAL):
        constants = [
            [arg.key for node in nodes for arg in node.args if arg.op == "constant"]
            for nodes in group.values()
        ]
        differs = [len(set(keys)) > 1 for keys in zip(*constants, strict=True)]
        for number, nodes in group.items():
            result[number] = _with_columns(kernels[number], nodes, iter(differs))
    return result


def _form(outputs: Outputs, nodes: Sequence[Expr]) -> Hashable:
    """All about a kernel but the numbers in its columns and in its constant arguments."""
    places = {node.key: place for place, node in enumerate(nodes)}
    steps = [
        (node.op, None if node.known else node.value, *(places.get(arg.key) for arg in node.args))
        for node in nodes
    ]
    return *steps, *((row, places.get(expr.key, expr.key)) for row, expr in outputs.items())


def _with_columns(outputs: Outputs, nodes: Sequence[Expr], differs: Iterator[bool]) -> Outputs:
    """`differs` says of each constant argument, in turn, whether it becomes a column."""
    rows = max(len(node.value) for node in nodes if node.op == "column")
    new: dict[bytes, Expr] = {}

    def argument(old: Expr) -> Expr:
        if old.op == "constant" and next(differs):
            return Expr("column", value=np.full(rows, old.value), level=Level.ROW)
        return new.get(old.key, old)

    for node in nodes:
        new[node.key] = Expr(node.op, list(map(argument, node.args)), node.value, node.level)
    return {row: new.get(expr.key, expr) for row, expr in outputs.items()}
