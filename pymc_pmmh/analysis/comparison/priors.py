"""Whether a model's priors are known to integrate to one, as the evidence needs.

A sampler never notices a missing constant, so PyMC leaves some out. The lists here hold only those
distributions whose log density was found to be complete. Any other is refused.
"""

from collections.abc import Iterator, Sequence
from enum import Enum, auto

import numpy as np
import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.pytensorf import find_rng_nodes, reseed_rngs
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.shape import SpecifyShape

from pymc_pmmh.analysis.comparison.prior_bounds import BOUNDING, added_transforms, bounds_of
from pymc_pmmh.model.layout import Layout
from pymc_pmmh.model.parameters import Parameters
from pymc_pmmh.process.graphs import detached, draws_in, in_order, is_draw, read_by_value, rebuild
from pymc_pmmh.process.op import MarkovProcessRV
from pymc_pmmh.process.pymc_internals import (
    AutoRegressiveRV,
    BaseMixtureRV,
    CheckParameterValue,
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

PRIOR_DRAWS, MOST_INVALID = 1000, 0.01
"""Losing this share of the prior's mass shifts the log evidence by half its standard error."""


def check_normalised(parameters: Parameters, layouts: Sequence[Layout]) -> None:
    """Raise a `ValueError` that names each prior which, bounds apart, may not integrate to one."""
    reasons = [*_parameter_faults(parameters), *_guided_faults(parameters, layouts)]
    if reasons:
        raise ValueError(
            f"The evidence needs a proper prior that is normalised, and {' and '.join(reasons)} "
            "may make it improper or not normalised. Use standard distributions and transforms, or "
            "compare by `lfo`."
        )
    bounds = [bound.log_factor for bound in bounds_of(parameters)]
    for rv in in_order(parameters.rvs):
        if (share := _invalid_share(rv, parameters, bounds)) > MOST_INVALID:
            raise ValueError(
                f"The evidence needs a prior that is normalised, but '{rv.name}' has invalid "
                f"parameters in {share:.0%} of draws from the prior, whose mass is lost. Keep "
                "them valid by their own priors, as `pm.HalfNormal` does a scale."
            )


def _parameter_faults(parameters: Parameters) -> Iterator[str]:
    for rv in parameters.rvs:
        support = _support(detached(rv, parameters.placeholders))
        transform = parameters.model.rvs_to_transforms[rv]
        added, has_default = added_transforms(parameters.model, rv)
        if support in (None, Support.MIXED):
            yield f"the distribution of '{rv.name}'"
        elif support is Support.SURFACE and not has_default:
            yield f"the lack of its usual transform for '{rv.name}'"
        # A circular transform covers the circle more than once.
        for own in getattr(transform, "transform_list", [transform] * bool(transform)):
            if own.name == "circular" or (own in added and own.name not in BOUNDING):
                yield f"the '{own.name}' transform of '{rv.name}'"


def _guided_faults(parameters: Parameters, layouts: Sequence[Layout]) -> Iterator[str]:
    """Latent variables are drawn from their prior, but a user's guide brings in both densities."""
    for latent in (own for layout in layouts for own in layout.latents if own.has_user_guide):
        rv, name = next(iter(latent.cells)), latent.dynamics.name
        if isinstance(rv.owner.op, MarkovProcessRV):
            priors = draws_in(rv.owner.op.template.step)
        else:
            priors = [detached(rv, parameters.placeholders)]
        if not all(map(_support, priors)):
            yield f"the distribution of '{name}'"
        guides = draws_in([latent.whole] if latent.is_iid else latent.dynamics.step)
        if not all(map(_support, guides)):
            yield f"the guide of '{name}'"


def _support(dist: Variable) -> Support | None:
    """That over which a distribution is known to integrate to one, or None."""
    if not is_draw(dist):
        return _support_of_function(dist)
    op, inputs = dist.owner.op, dist.owner.inputs
    is_integer = not dist.dtype.startswith("float")
    atoms = Support.INTEGERS if is_integer else Support.MIXED
    parts = [v for v in inputs if is_draw(v)]
    if any(_is_random(v) for v in inputs if v not in parts):
        return None
    if isinstance(op, pm.GARCH11):  # Its density has no term for `init_dist`.
        return Support.REALS
    if isinstance(op, BaseMixtureRV | RandomWalkRV | AutoRegressiveRV | EulerMaruyamaRV):
        supports = set(map(_support, parts))
        if isinstance(op, AutoRegressiveRV | EulerMaruyamaRV):
            supports.add(Support.REALS)
        if len(supports) > 1 or (isinstance(op, RandomWalkRV) and Support.SURFACE in supports):
            return None if None in supports else Support.MIXED
        return supports.pop()
    if isinstance(op, LKJCholeskyCovRV):
        return Support.SURFACE if _support(inputs[-1]) is Support.REALS else None
    if isinstance(op, pm.Censored):
        return _support(inputs[0]) and atoms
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
        return _support(op.base_rv_op.make_node(*own).default_output())
    if getattr(op, "inline_logprob", False):  # A CustomDist with a `dist` and no `logp`.
        return _support(op.fgraph.bind(inputs)[dist.index])
    return SUPPORTS.get(type(op))


def _support_of_function(value: Variable) -> Support | None:
    """The same for a function of one draw, which PyMC must invert."""
    random = [v for v in value.owner.inputs if _is_random(v)] if value.owner else []
    if len(random) != 1:
        return None
    [operand], op = random, value.owner.op
    support = _support(operand)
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


def _is_random(variable: Variable) -> bool:
    """Whether it reads a draw's value, and not only its shape."""
    return any(map(is_draw, read_by_value(variable)))


def _is_whole(bound: Variable) -> bool:
    """PyMC takes the mass below an integer's lower bound to be that up to the bound less one."""
    if not bound.dtype.startswith("float"):
        return True
    value = getattr(bound, "data", np.nan)
    return bool(np.all(value == np.round(value)))


def _invalid_share(rv: Variable, parameters: Parameters, bounds: Sequence[Variable]) -> float:
    """How often other parameters, within their bounds, make this one's prior invalid."""
    variables = {parameters.placeholders[v]: v for v in parameters.model.free_RVs}
    own = parameters.placeholders[rv]
    logp = pm.logp(detached(rv, parameters.placeholders), own)
    checks = (node for node in toposort([logp]) if isinstance(node.op, CheckParameterValue))
    conditions = [v for node in checks for v in node.inputs[1:] if own not in ancestors([v])]
    if not (parents := [v for v in ancestors(conditions) if v in variables]):
        return 0.0

    def allowing_ties(node: Apply) -> Sequence[Variable] | None:
        """A vague prior puts a real number on its bound only by underflow."""
        loose = {ps.GT: pt.ge, ps.LT: pt.le}.get(type(getattr(node.op, "scalar_op", None)))
        return [loose(*node.inputs)] if loose else None

    if all(parent.dtype.startswith("float") for parent in parents):
        conditions = rebuild(conditions, {}, allowing_ties)
    valid = pt.all([pt.as_tensor(v).all() for v in rebuild(conditions, variables)])
    causes = set(draws_in([valid]))
    bounds = [own for own in bounds if causes & set(drawn := draws_in([own])) and rv not in drawn]
    outputs = [valid, pt.all([np.array(True), *(pt.eq(own, 0).all() for own in bounds)])]
    draw = pm.compile([], outputs, random_seed=0, mode="FAST_COMPILE")  # In Python, with no wait.
    outcomes = []
    for seed in range(PRIOR_DRAWS):
        try:
            with np.errstate(all="ignore"):
                outcomes.append(draw())
        except ValueError:  # A parent's own parameters were invalid, and its draw would repeat.
            reseed_rngs(find_rng_nodes(outputs), seed + 1)
    invalid = [not is_valid for is_valid, is_inside in outcomes if is_inside]
    return sum(invalid) / max(len(invalid), 1)
