"""The mass that is left of a prior when Potentials and transforms cut some of it away.

PyMC's `ordered` keeps the density of two like elements, but only half of their space. The evidence
is that of the prior which such bounds leave, scaled as a whole to integrate to one.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable, equal_computations
from pytensor.tensor.random.op import RandomVariable

from pymc_pmmh.model.independence import is_independent, is_random
from pymc_pmmh.model.observations import split_sums
from pymc_pmmh.model.parameters import Parameters, has_custom_transform
from pymc_pmmh.model.structure import connected
from pymc_pmmh.process.graphs import copied, draws_in
from pymc_pmmh.process.pymc_internals import LKJCholeskyCovRV, default_transform
from pymc_pmmh.process.values import Values

BOUNDING = ("ordered", "interval", "log", "logodds", "log_exp_m1")
"""These transforms map the reals one to one onto a set, outside which their inverse is NaN."""
IMPOSSIBLE = -50.0
"""A Potential this low is as good as -inf."""
BATCH, MOST_DRAWS, FEWEST_INSIDE = 2000, 300_000, 20
TARGET_SE = 0.005


class Bound(NamedTuple):
    label: str
    log_factor: Variable
    """In terms of the model's variables. Each element is 0 within the bound, and -inf beyond."""
    log_mass: float | None = None
    """If it is known, and is the same whatever the parents of the variable `rv` are."""
    rv: Variable | None = None


def added_transforms(model: pm.Model, rv: Variable) -> tuple[list[Any], bool]:
    """Those that a variable has beyond its default, and whether it keeps that one as its first."""
    transform, default = model.rvs_to_transforms[rv], default_transform(rv.owner.op, rv)
    if not has_custom_transform(model, rv):
        return [], transform is not None
    first, *rest = chain = getattr(transform, "transform_list", [transform])
    graphs = [[own.forward(rv, *rv.owner.inputs)] for own in (first, default) if own]
    is_default = len(graphs) == 2 and equal_computations(*graphs)
    return (rest, True) if is_default else (chain, False)


def bounds_of(parameters: Parameters) -> list[Bound]:
    model, bounds = parameters.model, []
    for potential in parameters.potentials:
        terms = split_sums(potential.name, potential)
        bounds += [Bound(f"the Potential '{term.name}'", term.logp) for term in terms]
    for rv in parameters.rvs:
        if isinstance(rv.owner.op, LKJCholeskyCovRV):
            inside = rv.owner.inputs[-1] >= 0
            bounds.append(Bound(f"the `sd_dist` of '{rv.name}'", pt.switch(inside, 0, -np.inf)))
        if added := added_transforms(model, rv)[0]:
            outside = pt.isnan(model.rvs_to_transforms[rv].forward(rv, *rv.owner.inputs))
            label, log_mass = f"the transform of '{rv.name}'", None
            if [own.name for own in added] == ["ordered"] and not added[0].positive:
                log_mass = _log_chance_of_an_order(rv, parameters)
            bounds.append(Bound(label, pt.switch(outside, -np.inf, 0), log_mass, rv))
    return bounds


def _log_chance_of_an_order(rv: Variable, parameters: Parameters) -> float | None:
    """Elements that have one distribution are as likely in any order."""
    op = rv.owner.op
    if not isinstance(op, RandomVariable) or op.ndim_supp or not rv.ndim:
        return None
    for parameter in op.dist_params(rv.owner):
        is_shared = parameter.broadcastable[-1]
        if not is_shared and (is_random(parameter) or np.ptp(Values({})[parameter], -1).any()):
            return None
    *batch, length = parameters.trial.shape(parameters.placeholders[rv])
    return -math.prod(batch) * math.lgamma(length + 1)


def log_mass(bounds: Sequence[Bound], rng: np.random.Generator) -> tuple[float, float]:
    """The log of the prior's probability of all its bounds, and the Monte Carlo error of that."""
    draws = [
        {own.log_factor, *(draws_in([own.log_factor]) if own.log_mass is None else [own.rv])}
        for own in bounds
    ]
    total = variance = 0.0
    for group in connected(draws):
        tied = [bound for bound in bounds if bound.log_factor in group]
        known = tied[0].log_mass if len(tied) == 1 else None
        level, spread = _simulated(tied, rng) if known is None else (known, 0.0)
        total, variance = total + level, variance + spread
    return total, math.sqrt(variance)


def _simulated(bounds: Sequence[Bound], rng: np.random.Generator) -> tuple[float, float]:
    """The log of the share of the prior's draws that lie within some bounds, and its variance."""
    factors = pt.concatenate([bound.log_factor.ravel() for bound in bounds])
    if len(bounds) > 1 or not is_independent(bounds[0].log_factor, 0):
        factors = factors.sum(keepdims=True)
    draw = pm.compile([], copied([factors])[0], random_seed=int(rng.integers(2**63)))
    labels = " and ".join(dict.fromkeys(bound.label for bound in bounds))
    inside = np.zeros(1)
    for count in range(BATCH, MOST_DRAWS + 1, BATCH):
        values = np.array([draw() for _ in range(BATCH)])
        if ((values != 0) & (values > IMPOSSIBLE)).any():
            raise ValueError(
                f"The evidence needs a prior that is normalised, which it can be if {labels} only "
                "bounds it, by being 0 or -inf. Write anything else as a distribution, or compare "
                "by `lfo`."
            )
        inside = inside + (values == 0).sum(axis=0)
        variance = float((1 / np.maximum(inside, 1) - 1 / count).sum())
        if variance < TARGET_SE**2:
            break
    if inside.min() < FEWEST_INSIDE:
        raise ValueError(
            f"The prior cannot be normalised: only {inside.min():.0f} of {count:,} draws from it "
            f"lie within {labels}. Use `pm.Truncated` for a bound so far out."
        )
    return float(np.log(inside / count).sum()), variance
