"""The priors that `evidence` accepts integrate to one, and those that do not are refused."""

from contextlib import nullcontext
from functools import partial
from itertools import product

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from fits import sample
from pymc.distributions.transforms import Interval, Ordered, ordered
from pytensor.compile.mode import Mode
from scipy import stats

from pymc_pmmh import evidence
from pymc_pmmh.analysis.comparison import prior_bounds
from pymc_pmmh.analysis.comparison.prior_bounds import bounds_of, log_mass
from pymc_pmmh.analysis.comparison.priors import check_normalised
from pymc_pmmh.analysis.comparison.supports import NORMALISED
from pymc_pmmh.model.layout import Layout
from pymc_pmmh.model.structure import Structure
from pymc_pmmh.process.graphs import detached, rebuild

COV = np.array([[1.0, 0.3], [0.3, 0.8]])
normal, gamma = pm.Normal.dist, partial(pm.Gamma.dist, 3, 2)


def prior(kind, *args, **kwargs):
    return lambda: kind("a", *args, **kwargs)


def custom(function):
    return prior(pm.CustomDist, dist=function)


def only_a_density(*name, **kwargs):
    make = pm.CustomDist if name else pm.CustomDist.dist
    return make(
        *name, logp=lambda x: -(x**2), random=lambda rng, size: rng.normal(size=size), **kwargs
    )


STANDARD = {
    pm.AsymmetricLaplace: {"kappa": 2, "mu": 0, "b": 2}, pm.Beta: {"alpha": 2, "beta": 3},
    pm.Cauchy: {"alpha": 1, "beta": 2}, pm.ExGaussian: {"mu": 1, "sigma": 2, "nu": 3},
    pm.Exponential: {"lam": 2}, pm.Gamma: {"alpha": 2, "beta": 3}, pm.Gumbel: {"mu": 1, "beta": 2},
    pm.HalfCauchy: {"beta": 2}, pm.HalfNormal: {"sigma": 2}, pm.HalfStudentT: {"nu": 3, "sigma": 2},
    pm.Interpolated: {"x_points": np.arange(3.0), "pdf_points": np.array([1.0, 5, 2])},
    pm.InverseGamma: {"alpha": 2, "beta": 3}, pm.Kumaraswamy: {"a": 2, "b": 3},
    pm.KroneckerNormal: {"mu": np.zeros(2), "covs": [COV, 2 * np.eye(1)], "sigma": 0.5},
    pm.Laplace: {"mu": 1, "b": 2}, pm.Logistic: {"s": 2}, pm.LogNormal: {"sigma": 2},
    pm.MatrixNormal: {"mu": np.zeros((2, 1)), "rowcov": COV, "colcov": 2 * np.eye(1)},
    pm.Moyal: {"sigma": 2}, pm.MvNormal: {"cov": COV}, pm.MvStudentT: {"nu": 4, "scale": COV},
    pm.Normal: {"sigma": 2}, pm.Pareto: {"alpha": 2, "m": 3}, pm.Rice: {"nu": 2, "sigma": 3},
    pm.SkewNormal: {"sigma": 2, "alpha": 3}, pm.SkewStudentT: {"a": 2, "b": 3, "sigma": 2},
    pm.StudentT: {"nu": 3, "sigma": 2}, pm.Triangular: {"lower": 1, "c": 2, "upper": 5},
    pm.TruncatedNormal: {"lower": 1, "upper": 4}, pm.Uniform: {"lower": 1, "upper": 4},
    pm.VonMises: {"kappa": 9, "default_transform": None}, pm.Wald: {"mu": 2, "lam": 3, "alpha": 1},
    pm.Weibull: {"alpha": 2, "beta": 3}, pm.Bernoulli: {"p": 0.3}, pm.Poisson: {"mu": 3},
    pm.BetaBinomial: {"n": 5, "alpha": 2, "beta": 3}, pm.Binomial: {"n": 5, "p": 0.3},
    pm.Categorical: {"p": [0.2, 0.8]}, pm.DirichletMultinomial: {"n": 3, "a": [1, 2]},
    pm.DiscreteUniform: {"lower": -2, "upper": 3}, pm.DiscreteWeibull: {"q": 0.8, "beta": 2},
    pm.Geometric: {"p": 0.4}, pm.HyperGeometric: {"N": 9, "k": 4, "n": 6},
    pm.Multinomial: {"n": 3, "p": [0.2, 0.8]}, pm.NegativeBinomial: {"mu": 2, "alpha": 3},
    pm.Dirichlet: {"a": [2, 3, 4]}, pm.StickBreakingWeights: {"alpha": 2, "K": 2},
    pm.LKJCorr: {"n": 2, "eta": 2},
    pm.Wishart: {"nu": 4, "V": COV}, pm.ZeroSumNormal: {"sigma": 2, "shape": 3},
}  # fmt: skip
ACCEPTED = {kind.__name__: prior(kind, **options) for kind, options in STANDARD.items()} | {
    "mixture": prior(pm.Mixture, [0.3, 0.7], [gamma(), pm.LogNormal.dist()]),
    "normal mixture": prior(pm.NormalMixture, [0.3, 0.7], mu=[0, 2], sigma=1),
    "zero-inflated": prior(pm.ZeroInflatedPoisson, 0.4, 3),
    "hurdle": prior(pm.HurdlePoisson, 0.4, 3),
    "truncated": prior(pm.Truncated, gamma(), 1, 3),
    "truncated count": prior(pm.Truncated, pm.Poisson.dist(3), 2),
    "censored count": prior(pm.Censored, pm.Poisson.dist(3), 2, 4),
    "walk": prior(pm.GaussianRandomWalk, 0.5, 2, init_dist=normal(), shape=2),
    "AR": prior(pm.AR, [0.5], 2, init_dist=normal(), shape=2),
    "SDE": prior(pm.EulerMaruyama, 0.5, lambda x, a: (-x, a), (1,), init_dist=normal(), shape=2),
    "logit-normal": prior(pm.LogitNormal, 0, 0.5),
    "untransformed": prior(pm.Gamma, 3, 2, default_transform=None),
    "wider bounds": prior(pm.Triangular, 0, 1, 0.5, default_transform=Interval(-1, 2)),
    "exp": custom(lambda size: 1 - 2 * pt.exp(normal(size=size) / 2)),
    "abs": custom(lambda size: abs(normal(2, size=size))),
    "tanh": custom(lambda size: pt.tanh(normal(0, 0.3, size=size))),
    "sinh": custom(lambda size: pt.sinh(normal(size=size))),
    "log": custom(lambda size: pt.log(gamma(size=size))),
    "sqrt": custom(lambda size: pt.sqrt(gamma(size=size))),
    "inverse": custom(lambda size: 2 / gamma(size=size)),
    "cumsum": custom(lambda size: normal(size=2).cumsum()),
    "shifted count": custom(lambda size: 2 + pm.Poisson.dist(3, size=size)),
    "narrower bounds": prior(pm.Uniform, 0, 10, default_transform=Interval(0, 4)),
    "further bounds": prior(pm.Normal, 0, [1, 2], transform=Interval(-1, 2)),
    "fixed bounds": lambda: pm.Uniform(
        "a", 0, 1 + pm.Beta("b", 2, 2), default_transform=Interval(0, 1)
    ),
    "ordered": prior(pm.Normal, shape=3, transform=ordered),
    "ordered apart": prior(pm.Normal, [0, 1], transform=ordered),
    "ordered scales": prior(pm.Gamma, 3, 2, shape=2, transform=ordered),
    "ordered in bounds": prior(pm.Uniform, 1, 3, shape=2, transform=ordered),
    "ordered shares": prior(pm.Dirichlet, [2, 3, 4], transform=ordered),
    "ordered and positive": prior(pm.Normal, 1, shape=2, transform=Ordered(positive=True)),
    "ordered around a bounded mean": lambda: pm.Normal(
        "a", pm.Normal("b", transform=Interval(-1, 1)), shape=2, transform=ordered
    ),
    "bounded scale": lambda: pm.Normal("a", 0, pm.Normal("b", 1, transform=Interval(0.5, 2))),
    "LKJ": prior(pm.LKJCholeskyCov, n=2, eta=2, sd_dist=gamma()),
    "hierarchy": lambda: pm.Uniform("a", 0, 1 + pm.Beta("top", 2, 2)),
}  # fmt: skip


def mass(model):
    """The integral of the prior over the sampler's positions, by a product rule, and its error."""
    parameters = Structure(model, None, {}).parameters
    check_normalised(parameters, [])
    position = pt.dvector()
    natural, log_density = parameters._natural(parameters._values(position))
    for rv in parameters.rvs:
        value = natural[parameters.placeholders[rv]]
        [dist] = rebuild([detached(rv, parameters.placeholders)], natural)
        log_density += pm.logp(dist, value).sum()
    size = len(parameters.discrete)
    # Nodes at sinh(z) reach far into the tails, and still lie close near zero.
    z, step = np.linspace(
        *{1: (-7, 7, 300), 2: (-3.5, 3.5, 24), 3: (-2.5, 2.5, 14)}[size], retstep=True
    )
    nodes, weights = np.sinh(z), np.cosh(z) * step
    if parameters.discrete.any():
        nodes, weights = np.arange(-3.0, 40 // size), np.ones(40 // size + 3)
    grid, volumes = (np.array(list(product(v, repeat=size))) for v in (nodes, weights))
    function = pm.compile([position], log_density, mode=Mode("py", None))
    with np.errstate(all="ignore"):
        total = np.nansum(np.exp([function(point) for point in grid]) * volumes.prod(axis=1))
    level, error = log_mass(bounds_of(parameters), np.random.default_rng(0))
    return total / np.exp(level), error


def test_each_listed_distribution_is_integrated_below():
    listed = {kind for kinds in NORMALISED.values() for kind in kinds}
    assert listed - set(STANDARD) == {pm.PolyaGamma}  # It needs another package.


@pytest.mark.parametrize("name", ACCEPTED)
def test_an_accepted_prior_integrates_to_one(name):
    with pm.Model() as model:
        ACCEPTED[name]()
    total, error = mass(model)
    assert total == pytest.approx(1, abs=0.01 + 3 * error)


REFUSED = {
    "CAR": prior(pm.CAR, np.zeros(3), 1 - np.eye(3), 0.5, 1.0),
    "half flat": prior(pm.HalfFlat),
    "circle": prior(pm.VonMises, 0, 1),
    "bare simplex": prior(pm.Dirichlet, [1, 2], default_transform=None),
    "flat component": prior(pm.Mixture, [0.5, 0.5], [normal(), pm.Flat.dist()]),
    "custom component": prior(pm.Mixture, [0.5, 0.5], [normal(), only_a_density()]),
    "atom": prior(pm.Mixture, [0.5, 0.5], [normal(), pm.Censored.dist(normal(), 0, 1)]),
    "flat start": prior(pm.GaussianRandomWalk, init_dist=pm.Flat.dist(), shape=3),
    "flat AR start": prior(pm.AR, [0.5], init_dist=pm.Flat.dist(), shape=3),
    "fractional bound": prior(pm.Truncated, pm.Poisson.dist(3), 1.5),
    "density": partial(only_a_density, "a"),
    "log of a real": custom(lambda size: pt.log(normal(size=size))),
    "clipped": custom(lambda size: pt.clip(normal(size=size), 0, 1)),
    "shared draw": custom(lambda size: normal() + np.zeros(2)),
    "wrapped flat": custom(lambda size: 2 * pm.Flat.dist(size=size)),
    "compound": custom(lambda size: normal(normal(), size=size)),
    "negative scale": lambda: pm.Normal("a", 0, pm.Normal("scale", 1, 1)),
    "scale of zero": lambda: pm.Normal("a", 0, pm.Bernoulli("on", 0.5)),
    "crossed bounds": lambda: pm.Uniform("a", pm.Normal("low"), 1),
}


@pytest.mark.parametrize("name", REFUSED)
def test_another_prior_is_refused_by_name(name):
    with pm.Model() as model:
        REFUSED[name]()
    with pytest.raises(ValueError, match=r"normalised.*'a'"):
        check_normalised(Structure(model, None, {}).parameters, [])


def test_scales_that_only_underflow_or_are_seldom_negative_are_accepted():
    with pm.Model() as model:
        pm.Normal("b", 0, pm.HalfNormal("scale", pm.Normal("top", 2.7, 1)))
        pm.MvNormal("c", cov=pm.gp.cov.Matern32(1, pm.Gamma("reach", 2, 2))(COV[:, :1]))
        pm.Normal("a", 0, pt.exp(pm.Normal("log_scale", 0, 1000)))
    assert check_normalised(Structure(model, None, {}).parameters, []) is None


@pytest.mark.parametrize(
    ("effect", "guide", "culprit"),
    [
        (pm.Flat, normal, "distribution of 'z'"),
        (
            pm.Normal,
            partial(
                pm.CustomDist.dist, dist=lambda size: normal(size=size), logp=lambda x: -(x**2)
            ),
            "guide of 'z'",
        ),
        (pm.Normal, partial(pm.StudentT.dist, 4), None),
    ],
)
def test_a_guided_effect_needs_both_densities_normalised(effect, guide, culprit):
    with pm.Model() as model:
        pm.Normal("y", effect("z", shape=2), observed=[0, 1])
        structure = Structure(model, "z", {"z": guide()})
    layouts = [Layout(model, structure.parts[0][0].latents, None, None)]
    with pytest.raises(ValueError, match=culprit) if culprit else nullcontext():
        check_normalised(structure.parameters, layouts)


def test_the_evidence_of_a_flat_likelihood_is_one():
    with pm.Model() as model:
        pm.ZeroSumNormal("effects", pm.Gamma("scale", 20, 20), shape=3)
        pm.Dirichlet("shares", [3, 4, 5])
        pm.Binomial("count", 9, 0.4)
    options = {"estimator": lambda point, rng: 0.0}
    idata = sample(model, 400, chains=1, **options)
    result = evidence(idata, model=model, draws=2000, random_seed=0, progressbar=False, **options)
    assert abs(result.log_evidence) < 4 * result.se < 0.2


def test_the_evidence_under_a_potential_and_an_order_matches_quadrature():
    with pm.Model() as model:
        a = pm.Normal("a", shape=2)
        pm.Potential("stable", pt.switch(a.sum() < 0.5, 0, -np.inf))
        pm.Normal("b", shape=5, transform=ordered, initval=np.arange(5) / 5)
        pm.Normal("y", a.sum(), 0.5, observed=0.3)
    idata = sample(model, 500, chains=1, latent=[])
    result = evidence(idata, model=model, draws=3000, random_seed=0, progressbar=False)
    total = stats.norm(0, 2**0.5)
    exact = total.expect(lambda s: stats.norm.pdf(0.3, s, 0.5), ub=0.5, conditional=True)
    assert abs(result.log_evidence - np.log(exact)) < 4 * result.se < 0.2


def test_many_bounds_that_are_independent_are_weighed_one_by_one():
    with pm.Model() as model:
        pm.Potential("signs", pt.switch(pm.Normal("a", 2, shape=400) > 0, 0, -1e10).sum())
        pm.LKJCholeskyCov("root", n=3, eta=3, sd_dist=normal())  # Its scales must be positive.
    bounds = bounds_of(Structure(model, None, {}).parameters)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(prior_bounds, "TARGET_SE", 0.05)
        level, error = log_mass(bounds, np.random.default_rng(0))
    assert abs(level - 400 * stats.norm.logcdf(2) - 3 * np.log(0.5)) < 4 * error < 0.3
