"""The distributions that are known to integrate to one, and over what.

A sampler never notices a missing constant, so PyMC leaves some out. The lists here hold only those
distributions whose log density was found to be complete.
"""

from enum import Enum, auto

import numpy as np
import pymc as pm
import pytensor.scalar as ps
from pytensor.graph.basic import Variable
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.shape import SpecifyShape

from pymc_pmmh.model.independence import is_random
from pymc_pmmh.process.graphs import is_draw
from pymc_pmmh.process.pymc_internals import (
    AutoRegressiveRV,
    BaseMixtureRV,
    EulerMaruyamaRV,
    LKJCholeskyCovRV,
    RandomWalkRV,
    logcdf_rules,
)


class Support(Enum):
    """What a density integrates to one over."""

    REALS = auto()
    INTEGERS = auto()
    SURFACE = auto()
    """A set of lower dimension, such as the simplex, which only its transform lays out flat."""
    MIXED = auto()
    """Real numbers of which some have a probability of their own."""


POSITIVE = (
    pm.Beta, pm.Exponential, pm.Gamma, pm.HalfCauchy, pm.HalfNormal, pm.HalfStudentT,
    pm.InverseGamma, pm.Kumaraswamy, pm.LogNormal, pm.Pareto, pm.PolyaGamma, pm.Rice, pm.Wald,
    pm.Weibull,
)  # fmt: skip
NORMALISED = {
    Support.REALS: (
        *POSITIVE, pm.AsymmetricLaplace, pm.Cauchy, pm.ExGaussian, pm.Gumbel,
        pm.Interpolated, pm.KroneckerNormal, pm.Laplace, pm.Logistic, pm.MatrixNormal, pm.Moyal,
        pm.MvNormal, pm.MvStudentT, pm.Normal, pm.SkewNormal, pm.SkewStudentT, pm.StudentT,
        pm.Triangular, pm.TruncatedNormal, pm.Uniform, pm.VonMises,
    ),
    Support.INTEGERS: (
        pm.Bernoulli, pm.BetaBinomial, pm.Binomial, pm.Categorical, pm.DirichletMultinomial,
        pm.DiscreteUniform, pm.DiscreteWeibull, pm.Geometric, pm.HyperGeometric, pm.Multinomial,
        pm.NegativeBinomial, pm.Poisson,
    ),
    Support.SURFACE: (
        pm.Dirichlet, pm.LKJCorr, pm.StickBreakingWeights, pm.Wishart, pm.ZeroSumNormal,
    ),
}  # fmt: skip
SUPPORTS = {kind.rv_type: support for support, kinds in NORMALISED.items() for kind in kinds}

# The functions of a draw whose density PyMC derives rightly, by the draws that they serve.
OF_INTEGERS = (ps.Add, ps.Sub, ps.Neg)
OF_REALS = (*OF_INTEGERS, ps.Mul, ps.TrueDiv, ps.Abs, ps.Exp, ps.Sigmoid, ps.Sinh, ps.Tanh)
OF_POSITIVES = (*OF_REALS, ps.Log, ps.Sqrt, ps.Reciprocal)


def support_of(dist: Variable) -> Support | None:
    """That over which a distribution is known to integrate to one, or None."""
    if not is_draw(dist):
        return _support_of_function(dist)
    op, inputs = dist.owner.op, dist.owner.inputs
    is_integer = not dist.dtype.startswith("float")
    atoms = Support.INTEGERS if is_integer else Support.MIXED
    parts = [v for v in inputs if is_draw(v)]
    if any(is_random(v) for v in inputs if v not in parts):
        return None
    if isinstance(op, pm.GARCH11):  # Its density has no term for `init_dist`.
        return Support.REALS
    if isinstance(op, BaseMixtureRV | RandomWalkRV | AutoRegressiveRV | EulerMaruyamaRV):
        supports = set(map(support_of, parts))
        if isinstance(op, AutoRegressiveRV | EulerMaruyamaRV):
            supports.add(Support.REALS)
        if len(supports) > 1 or (isinstance(op, RandomWalkRV) and Support.SURFACE in supports):
            return None if None in supports else Support.MIXED
        return supports.pop()
    if isinstance(op, LKJCholeskyCovRV):
        return Support.SURFACE if support_of(inputs[-1]) is Support.REALS else None
    if isinstance(op, pm.Censored):
        return support_of(inputs[0]) and atoms
    if parts:  # A draw that the model does not name is a parameter.
        return None
    if isinstance(op, pm.DiracDelta):
        return atoms
    if isinstance(op, pm.Truncated):
        *own, lower, _ = inputs
        base = type(op.base_rv_op)
        has_users_cdf = base not in SUPPORTS and base in logcdf_rules.registry
        if has_users_cdf or (is_integer and not _is_whole(lower)):
            return None
        return support_of(op.base_rv_op.make_node(*own).default_output())
    if getattr(op, "inline_logprob", False):  # A CustomDist with a `dist` and no `logp`.
        return support_of(op.fgraph.bind(inputs)[dist.index])
    return SUPPORTS.get(type(op))


def _support_of_function(value: Variable) -> Support | None:
    """The same for a function of one draw, which PyMC must invert."""
    random = [v for v in value.owner.inputs if is_random(v)] if value.owner else []
    if len(random) != 1:
        return None
    [operand], op = random, value.owner.op
    support = support_of(operand)
    if support is None or isinstance(op, SpecifyShape):
        return support
    if (operand.dtype, operand.broadcastable) != (value.dtype, value.broadcastable):
        return None
    allowed = {Support.INTEGERS: OF_INTEGERS, Support.REALS: OF_REALS}.get(support, ())
    if isinstance(operand.owner.op, POSITIVE):
        allowed = OF_POSITIVES
    is_cumsum = isinstance(op, CumOp) and op.mode == "add"
    function = ps.add if is_cumsum else op.scalar_op if isinstance(op, Elemwise) else None
    return support if isinstance(function, allowed) else None


def _is_whole(bound: Variable) -> bool:
    """PyMC takes the mass below an integer's lower bound to be that up to the bound less one."""
    if not bound.dtype.startswith("float"):
        return True
    value = getattr(bound, "data", np.nan)
    return bool(np.all(value == np.round(value)))
