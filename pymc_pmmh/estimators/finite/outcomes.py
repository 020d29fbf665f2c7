"""A transition as a function of the outcomes of its draws, with the probability of those outcomes.

After the state, the frame holds three numbers for each draw: its outcome, the share of the
probability that this outcome takes if the draw is invalid, and the log of a binomial coefficient.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.op import RandomVariable

from pymc_pmmh.compiler.draws import Draw
from pymc_pmmh.compiler.expressions import (
    Expr,
    apply,
    constant,
    fold,
    load,
    ordered,
    switch,
    transform,
)
from pymc_pmmh.compiler.rewrites import draws_in_a_loop
from pymc_pmmh.estimators.finite.passes import LOG_TINY
from pymc_pmmh.estimators.protocol import NotApplicableError
from pymc_pmmh.process.graphs import takes_rng
from pymc_pmmh.process.pymc_internals import TruncatedRV
from pymc_pmmh.process.values import Values

MAX_STATES = 500
TOO_MANY = f"it has more than {MAX_STATES} states"
LISTED = ("bernoulli", "categorical", "discrete_uniform")
COUNTS = ("poisson", "negative_binomial", "geometric", "binomial")
TRIALS = {"beta_binomial": 0, "hypergeometric": 2}
"""Which parameter of these draws is their largest value."""


def finite_form(node: Apply, trial: Values) -> Variable | None:
    """A draw as a primitive whose outcomes can be listed, or None if its usual form will do."""
    op = node.op
    if not isinstance(op, RandomVariable | TruncatedRV):
        if takes_rng(node) and (
            not isinstance(op, SymbolicRandomVariable) or draws_in_a_loop(node)
        ):
            raise NotApplicableError
        return None
    rv = node.default_output()
    shape = trial.shape(rv)
    if op.name in ("binomial", "multinomial"):
        return None
    if op.name in LISTED:
        return Draw(op.name, shape)(*(p.astype("float64") for p in op.dist_params(node)))
    if isinstance(op, TruncatedRV) and op.base_rv_op.name in COUNTS:
        bound = node.inputs[-1]
    elif op.name in TRIALS:
        bound = op.dist_params(node)[TRIALS[op.name]]
    else:
        name = type(op).__name__.removesuffix("RV")
        raise NotApplicableError(*[f"its {name} draw has no bound"] * (op.name in COUNTS))
    if any(map(_varies, ancestors([bound]))):
        raise NotApplicableError
    if not 0 <= (largest := np.max(trial[bound])) < MAX_STATES:
        raise NotApplicableError(TOO_MANY)
    counts = np.arange(int(largest) + 1).reshape(-1, *[1] * len(shape))
    masses = pt.exp(pm.logp(rv, counts, warn_rvs=False))
    return Draw("categorical", shape)(pt.moveaxis(masses, 0, -1))


def _varies(variable: Variable) -> bool:
    if variable.owner:
        return isinstance(variable.owner.op, Draw)
    return not isinstance(variable, Constant | SharedVariable)


class Site(NamedTuple):
    """A draw of a whole number from `low` to `high`. The rest is said of one such outcome."""

    low: Expr | int
    high: Expr | int
    is_valid: Expr
    is_possible: Expr
    """False only for an outcome that a valid draw cannot have."""
    mass: Expr | int = 1
    log_mass: Expr | int = 0
    """The probability is `mass * exp(log_mass)`."""


def _is_nonzero(found: dict[bytes, Expr], value: Expr) -> Expr:
    """A condition that fails only if `value` is 0 or NaN, and that needs few of its inputs.

    `found` keeps the condition of each node, as many draws may read one long sum.
    """
    for node in (node for node in ordered([value]) if node.key not in found):
        args = [found[arg.key] for arg in node.args]
        found[node.key] = plainly = apply("gt", apply("abs", node), 0)
        match node.op:
            case "mul":
                found[node.key] = fold("and", args)
            case "add" | "sub":
                found[node.key] = apply("and", plainly, fold("or", args))
            case "div" | "neg" | "expm1":
                found[node.key] = args[0]
            case "switch":
                found[node.key] = switch(node.args[0], *args[1:])
    return found[value.key]


def _site(
    kind: str, args: Sequence[Expr], k: Expr, log_ways: Expr, is_nonzero: Callable[[Expr], Expr]
) -> Site:
    if kind == "discrete_uniform":
        low, high = args
        is_valid = apply("le", low, high)
        return Site(low, high, is_valid, is_valid, apply("div", 1, high - low + 1))
    if kind == "categorical":
        total = fold("add", args)
        is_whole = apply("lt", apply("abs", total - 1), 1e-5)
        is_valid = fold("and", [is_whole, *(apply("ge", p, 0) for p in args)])
        mass = args[0]
        for outcome, p in enumerate(args[1:], 1):
            mass = switch(apply("eq", k, outcome), p, mass)
        return Site(0, len(args) - 1, is_valid, is_nonzero(mass), mass / total)
    n, p = args if kind == "binomial" else (constant(1), *args)
    q = apply("sigmoid", -p.args[0]) if p.op == "sigmoid" else -p + 1
    none, all_ = apply("eq", k, 0), apply("eq", k, n)
    is_count = apply("and", apply("ge", n, 0), apply("eq", apply("floor", n), n))
    is_valid = fold("and", [apply("ge", p, 0), apply("le", p, 1), is_count])
    is_possible = apply("and", apply("or", none, is_nonzero(p)), apply("or", all_, is_nonzero(q)))
    if kind == "bernoulli":
        return Site(0, 1, is_valid, is_possible, switch(none, q, p))
    hits, misses = k * apply("log", p), (n - k) * apply("log", q)
    log_mass = log_ways + switch(none, 0, hits) + switch(all_, 0, misses)
    return Site(0, n, is_valid, is_possible, log_mass=log_mass)


def by_outcome(state: Sequence[Expr], checked: bool = False) -> tuple[list[Expr], list[Site]]:
    """The next state and the draws, each after those it reads. If `checked`, invalid is NaN."""
    sites: list[Site] = []
    is_nonzero = partial(_is_nonzero, {})

    def read_outcome(node: Expr, args: list[Expr]) -> Expr | None:
        if node.op != "result" or args[0].op not in (*LISTED, "binomial"):
            return None
        k, _, log_ways = (load("frame", len(state) + 3 * len(sites) + i) for i in range(3))
        sites.append(_site(args[0].op, args[0].args, k, log_ways, is_nonzero))
        return switch(sites[-1].is_valid, k, np.nan) if checked else k

    return transform(state, read_outcome), sites


def probability(state: Sequence[Expr]) -> Expr:
    """Of the outcomes, as a wide number. It is NaN if they can occur and give an invalid state."""
    state, sites = by_outcome(state, checked=True)
    shares = (load("frame", len(state) + 3 * number + 1) for number in range(len(sites)))
    masses = (switch(s.is_valid, s.mass, share) for s, share in zip(sites, shares, strict=True))
    mass = fold("mul", [1, *masses])
    log_mass = fold("add", [0, *(switch(s.is_valid, s.log_mass, 0) for s in sites)])
    if not log_mass.equals(0):
        log_mass += apply("log", mass)
        is_tiny = apply("and", apply("lt", log_mass, LOG_TINY), apply("gt", log_mass, -np.inf))
        mass = switch(is_tiny, log_mass, apply("exp", log_mass))
    is_invalid = fold("or", [0, *(apply("isnan", value) for value in state)])
    return switch(apply("and", is_invalid, apply("neq", mass, 0)), np.nan, mass)
