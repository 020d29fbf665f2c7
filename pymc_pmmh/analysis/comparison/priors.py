"""Refusing a prior that is not known to integrate to one, as the evidence needs."""

from collections.abc import Iterator, Sequence

import numpy as np
import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.pytensorf import find_rng_nodes, reseed_rngs
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import ancestors, toposort

from pymc_pmmh.analysis.comparison.prior_bounds import BOUNDING, added_transforms, bounds_of
from pymc_pmmh.analysis.comparison.supports import (
    Support,
    support_of,
)
from pymc_pmmh.model.layout import Layout
from pymc_pmmh.model.parameters import Parameters
from pymc_pmmh.process.graphs import detached, draws_in, in_order, rebuild
from pymc_pmmh.process.op import MarkovProcessRV
from pymc_pmmh.process.pymc_internals import (
    CheckParameterValue,
)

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
        support = support_of(detached(rv, parameters.placeholders))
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
        if not all(map(support_of, priors)):
            yield f"the distribution of '{name}'"
        guides = draws_in([latent.whole] if latent.is_iid else latent.dynamics.step)
        if not all(map(support_of, guides)):
            yield f"the guide of '{name}'"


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
