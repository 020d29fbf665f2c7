"""Adjoints agree with differences, on random expressions of every operation that has a rule."""

import numpy as np
import pytest
from scipy import special

from pymc_pmmh.compiler.derivatives import PARTIALS, adjoints
from pymc_pmmh.compiler.expressions import ARITHMETIC, apply, constant, load, ordered, switch

NUMPY = {"exp": np.exp, "log": np.log, "tanh": np.tanh, "arctan2": np.arctan2, "power": np.power}
NUMPY |= {"softplus": lambda x: np.logaddexp(0, x), "sigmoid": special.expit, "log1p": np.log1p}
NUMPY |= {"log_of_normal": lambda x, shift: np.log(x) + shift * np.log(2)}
INPUTS = [load("frame", i) for i in range(3)]
OPERATIONS = [*(op for op in PARTIALS if op != "float32"), "tanh", "arctan2", "power", "floor"]


@np.errstate(all="ignore")
def evaluated(expr, x):
    values = {}
    for node in ordered([expr]):
        args = [values[arg.key] for arg in node.args]
        if node.known or node.op == "frame":
            values[node.key] = np.float64(node.value) if node.known else x[int(args[0])]
        elif node.op in NUMPY:
            values[node.key] = NUMPY[node.op](*args)
        else:
            source = ARITHMETIC[node.op].format("a[0]", "a[1]", "a[2]")
            values[node.key] = eval(source, {"np": np, "where": np.where, "a": args})
    return values[expr.key]


def gradient(outputs, seeds, x):
    found = np.zeros(len(x))
    for node, adjoint in adjoints(outputs, [*map(constant, seeds)], lambda n: n.op == "frame"):
        found[int(node.args[0].value)] += evaluated(adjoint, x)
    return found


def applied(op, a, b):
    if op in ("sqrt", "log"):
        return apply(op, a * a + 0.5)
    if op in ("div", "mod"):
        return apply(op, a, b * b + 0.7)
    if op == "power":
        return apply(op, a * a + 0.5, apply("tanh", b))
    if op == "switch":
        return switch(apply("gt", a, 0.1), a * b, b)
    if op in ("add", "sub", "mul", "maximum", "minimum", "arctan2"):
        return apply(op, a, b + 0.3)
    return apply(op, a * 0.6 + 0.05)


@pytest.mark.parametrize("op", OPERATIONS)
def test_adjoints_are_derivatives(op):
    rng = np.random.default_rng(OPERATIONS.index(op))
    for _ in range(8):
        nodes = list(INPUTS)
        for own in rng.permutation([op, *rng.choice(OPERATIONS, 4)]):
            nodes.append(applied(str(own), *(nodes[i] for i in rng.integers(len(nodes), size=2))))
        outputs, seeds, x = [*nodes[2:], nodes[-1]], rng.normal(size=7), rng.normal(size=3)
        ups, downs = (
            np.array([[evaluated(own, x + step) for own in outputs] for step in h * np.eye(3)])
            for h in (1e-6, -1e-6)
        )
        expected = (ups - downs) @ seeds / 2e-6
        np.testing.assert_allclose(gradient(outputs, seeds, x), expected, rtol=1e-4, atol=1e-5)


def test_a_branch_that_is_not_taken_may_be_invalid():
    x, y, _ = INPUTS
    guarded = switch(apply("gt", x, 0), apply("sqrt", x) * y, x * y)
    np.testing.assert_array_equal(gradient([guarded], [1.0], np.array([-2.0, 3.0, 0])), [3, -2, 0])
