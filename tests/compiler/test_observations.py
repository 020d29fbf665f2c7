"""Any observed variable or Potential on the path is scored as PyMC scores it."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.tensor.signal import convolve1d
from scipy import stats
from truth import assert_scores_as_pymc

from pymc_pmmh import MarkovProcess, compile_likelihood

T = 6
RNG = np.random.default_rng(0)
REAL, ROWS = RNG.normal(size=T), RNG.normal(size=(T, 3))
POSITIVE, SHARE = np.exp(REAL), 1 / (1 + np.exp(REAL))
COUNT, LABEL = np.array([0, 3, 1, 0, 7, 2]), np.array([0, 2, 1, 1, 0, 2])
TALLIES = RNG.multinomial(5, [0.3, 0.3, 0.4], T)
SIMPLEX = RNG.dirichlet([2, 2, 2], T)
COV = np.array([[2.0, 0.5, 0.1], [0.5, 1.0, 0.3], [0.1, 0.3, 1.5]])
ROW_TIME, TABLE = np.array([4, 0, 0, 2, 5, 4]), RNG.normal(size=(40, T))
POINT = {"a": np.array(0.7), "b": np.array([0.3, -0.4, 1.2]), "k": np.array(3)}


def model_with(observe, kind):
    with pm.Model() as model:
        a, b, k = pm.HalfNormal("a"), pm.Normal("b", shape=3), pm.DiscreteUniform("k", 0, T)
        if kind == "label":
            x = MarkovProcess("x", 1, lambda z: pm.DiscreteUniform.dist(0, 2), shape=T)
        else:
            shape = (3,) if kind == "vector" else ()
            start = pm.Normal.dist(shape=shape)
            x = MarkovProcess("x", start, lambda x: pm.Normal.dist(x / 2), shape=(T, *shape))
        observe(x, a, b, k)
    return model


def normal(mean, data=REAL):
    return pm.Normal("y", mean, observed=data)


def softmax(x):
    return pm.math.softmax(x, axis=-1)


def scaled_cov(h):
    return pt.exp(h)[:, None, None] * COV


def continuous(h, a, b, k):
    scale = pt.exp(h)
    pm.StudentT("t", nu=a + 2, mu=h, sigma=a, observed=REAL)
    pm.Gamma("gamma", mu=scale, sigma=a, observed=POSITIVE)
    pm.Beta("beta", mu=pt.sigmoid(h), nu=5 * a, observed=SHARE)
    pm.Weibull("weibull", a, scale, observed=POSITIVE)
    pm.LogNormal("lognormal", h, a, observed=POSITIVE)


def unusual(h, a, b, k):
    pm.SkewNormal("skew", mu=h, alpha=a, observed=REAL)
    pm.VonMises("angle", h, pt.exp(h), observed=REAL)
    pm.ExGaussian("delay", mu=h, sigma=a, nu=1.0, observed=REAL)
    pm.AsymmetricLaplace("quantile", mu=h, b=a, q=0.2, observed=REAL)
    pm.Rice("rice", pt.exp(h), a, observed=POSITIVE)


def counts(h, a, b, k):
    pm.Poisson("poisson", a * pt.exp(h), observed=COUNT)
    pm.NegativeBinomial("negative", mu=pt.exp(h), alpha=a, observed=COUNT)
    pm.Binomial("binomial", COUNT + k, logit_p=h, observed=COUNT)
    pm.BetaBinomial("beta", n=9, alpha=pt.exp(h), beta=a, observed=COUNT)
    pm.Bernoulli("probit", pm.math.invprobit(h), observed=COUNT > 0)


def lag_in_data(h, a, b, k):
    first = pm.Normal("first", h, observed=REAL)
    normal(h[1:] + a * first[:-1], POSITIVE[1:])


def weighted_potential(h, a, b, k):
    logp = pm.logp(pm.Normal.dist(h, a), REAL)
    pm.Potential("p", 0.5 * logp.sum() - (h**2).mean() + pt.dot(h, REAL) + a)


SCALAR = {
    "continuous": continuous,
    "unusual": unusual,
    "counts": counts,
    "zero inflated": lambda h, a, b, k: pm.ZeroInflatedPoisson("y", a, pt.exp(h), observed=COUNT),
    "hurdle": lambda h, a, b, k: pm.HurdleGamma("y", a, 2, pt.exp(h), observed=COUNT * 1.5),
    "mixture": lambda h, a, b, k: pm.Mixture(
        "y", [a, 1 - a], [pm.Normal.dist(h), pm.Cauchy.dist(0, 3)], observed=REAL
    ),
    "normal mixture": lambda h, a, b, k: pm.NormalMixture(
        "y", softmax(b), mu=h[:, None] + b, sigma=[1, 2, 3], observed=REAL
    ),
    "censored": lambda h, a, b, k: pm.Censored(
        "y", pm.Normal.dist(h, a), -0.2, 0.3, observed=REAL.clip(-0.2, 0.3)
    ),
    "censored count": lambda h, a, b, k: pm.Censored(
        "y", pm.Poisson.dist(pt.exp(h)), None, 3, observed=COUNT.clip(0, 3)
    ),
    "truncated normal": lambda h, a, b, k: pm.TruncatedNormal("y", h, a, lower=0, observed=SHARE),
    "truncated": lambda h, a, b, k: pm.Truncated(
        "y", pm.Gamma.dist(2, pt.exp(h)), upper=1, observed=SHARE
    ),
    "ordered": lambda h, a, b, k: pm.OrderedLogistic("y", h, b[1:], observed=LABEL),
    "ordered probit": lambda h, a, b, k: pm.OrderedProbit("y", h, b[1:], observed=LABEL),
    "scaled covariance": lambda h, a, b, k: pm.MvNormal("y", b, scaled_cov(h), observed=ROWS),
    "replicates": lambda h, a, b, k: normal(h, ROWS.T),
    "outer product": lambda h, a, b, k: normal(pt.outer(h, b), ROWS),
    "slice": lambda h, a, b, k: normal(h[1:], REAL[1:]),
    "reversed": lambda h, a, b, k: normal(h[::-2], REAL[:3]),
    "last": lambda h, a, b, k: normal(h[-1], 0.3),
    "row time": lambda h, a, b, k: normal(h[ROW_TIME] + b[LABEL]),
    "row time as data": lambda h, a, b, k: normal(h[pm.Data("when", ROW_TIME)]),
    "mask": lambda h, a, b, k: normal(h[COUNT > 0], REAL[COUNT > 0]),
    "repeat": lambda h, a, b, k: normal(pt.repeat(h, 3) + pt.tile(b, T), ROWS.ravel()),
    "shifted": lambda h, a, b, k: normal(pt.concatenate([[a], h[:-1]])),
    "selection matrix": lambda h, a, b, k: normal(np.eye(T)[ROW_TIME] @ h),
    "regression": lambda h, a, b, k: normal(h + ROWS @ b + TABLE.T @ pt.tile(b, 14)[:40]),
    "change point": lambda h, a, b, k: normal(pt.switch(np.arange(T) < k, h, a * h)),
    "change point by slice": lambda h, a, b, k: normal(h + pt.zeros(T)[k:].set(a)),
    "change point by joining": lambda h, a, b, k: normal(
        h * pt.concatenate([pt.ones(k), pt.full(T - k, a)]) + b[:k].sum()
    ),
    "interpolation": lambda h, a, b, k: normal(pt.interp(h, [-1.0, 0, 2], b)),
    "rounding": lambda h, a, b, k: normal(pt.round(3 * h) % 2 + h // 0.3 + pt.clip(h, 0, a)),
    "lag in the data": lag_in_data,
    "potential": lambda h, a, b, k: pm.Potential("p", -a * h**2),
    "weighted potential": weighted_potential,
    "custom logp": lambda h, a, b, k: pm.CustomDist(
        "y", h, a, logp=lambda y, h, a: -abs(y - h) / a - pt.log(2 * a), observed=REAL
    ),
    "custom dist": lambda h, a, b, k: pm.CustomDist(
        "y", h, dist=lambda h, size: pt.exp(pm.Normal.dist(h, size=size)), observed=POSITIVE
    ),
    "scan": lambda h, a, b, k: normal(
        pytensor.map(lambda value, a: a * pt.sin(value), [h], [a], return_updates=False)
    ),
    "difference": lambda h, a, b, k: normal(pt.diff(h), REAL[1:]),
    "delays": lambda h, a, b, k: normal(convolve1d(b, h)[1:-1]),
    "correlated": lambda h, a, b, k: pm.MvNormal("y", h[:3], COV, observed=REAL[:3]),
    "recursion": lambda h, a, b, k: normal(
        pytensor.scan(lambda h, s, a: s * a + h, [h], [pt.zeros(())], [a], return_updates=False)
    ),
}
VECTOR = {
    "loadings": lambda x, a, b, k: normal(x @ b),
    "loading matrix": lambda x, a, b, k: normal(x @ (a * COV), ROWS),
    "varying coefficients": lambda x, a, b, k: normal((x * ROWS).sum(axis=1)),
    "einsum": lambda x, a, b, k: normal(pt.einsum("ti,ti->t", x, ROWS)),
    "long format": lambda x, a, b, k: normal(x[ROW_TIME, LABEL]),
    "component by parameter": lambda x, a, b, k: normal(x[:, k - 2]),
    "transposed": lambda x, a, b, k: normal(x.T.cumsum(axis=0), ROWS.T),
    "reductions": lambda x, a, b, k: normal(
        x.max(1) + x.prod(1) + x.std(1) + pt.logsumexp(x, 1) + x.argmin(1)
    ),
    "categorical": lambda x, a, b, k: pm.Categorical("y", logit_p=x, observed=LABEL),
    "multinomial": lambda x, a, b, k: pm.Multinomial("y", 5, softmax(x), observed=TALLIES),
    "dirichlet": lambda x, a, b, k: pm.Dirichlet("y", pt.exp(x), observed=SIMPLEX),
    "dirichlet multinomial": lambda x, a, b, k: pm.DirichletMultinomial(
        "y", 5, pt.exp(x), observed=TALLIES
    ),
    "multivariate normal": lambda x, a, b, k: pm.MvNormal("y", x, a * COV, observed=ROWS),
    "precision": lambda x, a, b, k: pm.MvNormal("y", x, tau=a * COV, observed=ROWS),
    "multivariate volatility": lambda x, a, b, k: pm.MvStudentT(
        "y", 4, mu=b, chol=pt.exp(x)[:, :, None] * np.linalg.cholesky(COV), observed=ROWS
    ),
    "solve": lambda x, a, b, k: normal(
        pt.linalg.solve(scaled_cov(x[:, 0]) + np.tri(3), x, b_ndim=1), ROWS
    ),
    "solve for all times": lambda x, a, b, k: normal(pt.linalg.solve(COV + b, x.T).T, ROWS),
    "determinant": lambda x, a, b, k: normal(pt.linalg.det(x[:, None] * COV + np.eye(3))),
    "delays of each": lambda x, a, b, k: normal(convolve1d(x.T, b[:2], "same").T, ROWS),
    "sort": lambda x, a, b, k: normal(pt.sort(x, axis=1), ROWS),
}
LABELS = {
    "small table": lambda z, a, b, k: normal(b[z]),
    "large table": lambda z, a, b, k: normal((a * TABLE[:, 0])[13 * z]),
    "table by time": lambda z, a, b, k: normal(pt.as_tensor(TABLE)[13 * z, np.arange(T)]),
    "emission matrix": lambda z, a, b, k: pm.Categorical("y", softmax(b * COV)[z], observed=LABEL),
    "switching regression": lambda z, a, b, k: normal(((a * COV)[z] * ROWS).sum(axis=1)),
    "switching covariance": lambda z, a, b, k: pm.MvNormal("y", b, scaled_cov(b)[z], observed=ROWS),
    "bitwise": lambda z, a, b, k: normal((z & 1) + (z | COUNT)),
}
CASES = {
    name: (observe, kind)
    for kind, cases in {"scalar": SCALAR, "vector": VECTOR, "label": LABELS}.items()
    for name, observe in cases.items()
}


@pytest.mark.parametrize("name", CASES)
def test_one_particle_gives_the_log_density_of_its_path(name):
    assert_scores_as_pymc(model_with(*CASES[name]), POINT)


MIXED = {
    "centred": lambda h, a, b, k: normal(h - h.mean()),
    "sorted": lambda h, a, b, k: normal(pt.sort(h)),
    "from the start": lambda h, a, b, k: normal(h - h[0]),
    "time by parameter": lambda h, a, b, k: normal(h[k], 0.3),
    "potential": lambda h, a, b, k: pm.Potential("y", -(h.sum() ** 2)),
}


@pytest.mark.parametrize("name", MIXED)
def test_an_observation_of_the_whole_series_is_refused_by_name(name):
    with pytest.raises(ValueError, match=r"'y' depends on 'x' over the whole series.*in the state"):
        compile_likelihood(model_with(MIXED[name], "scalar"))


@pytest.mark.parametrize(
    "mean", [lambda x, b, k: x[:, :k].sum(axis=1), lambda x, b, k: pt.sin(x[:, :1] * b[:k]).sum(1)]
)
def test_a_shape_that_depends_on_a_parameter_is_refused(mean):
    with pytest.raises(ValueError, match="'y' has a slice"):
        compile_likelihood(model_with(lambda x, a, b, k: normal(mean(x, b, k)), "vector"))


def test_a_parameter_that_depends_on_the_path_is_refused():
    with pytest.raises(ValueError, match="'w' depends on 'x'"):
        compile_likelihood(model_with(lambda h, a, b, k: pm.Normal("w", h[0]), "scalar"))


def test_an_unnamed_draw_in_an_observation_is_refused():
    with pytest.raises(ValueError, match="'y' depends on a draw"):
        compile_likelihood(model_with(lambda h, a, b, k: normal(h + pm.Normal.dist()), "scalar"))


def test_data_that_read_no_state_add_their_exact_term():
    def observe(h, a, b, k):
        normal(h)
        pm.Poisson("other", a, observed=COUNT)

    assert_scores_as_pymc(model_with(observe, "scalar"), POINT)


@pytest.mark.parametrize(
    ("lower", "upper", "y"),
    [(0, 1, 0.5), (-np.inf, -60, -60.01), (50, 50.1, 50.02), (0.3, 0.3 + 1e-6, 0.3), (0, 1, 2)],
)
def test_a_truncated_normal_keeps_its_precision_in_the_tails(lower, upper, y):
    with pm.Model() as model:
        x = MarkovProcess("x", pm.Normal("start"), lambda x: x, shape=1)
        pm.TruncatedNormal("y", x, 1.3, lower=lower, upper=upper, observed=[y])
    expected = stats.truncnorm((lower - 0.2) / 1.3, (upper - 0.2) / 1.3, 0.2, 1.3).logpdf(y)
    assert compile_likelihood(model)({"start": 0.2}) == pytest.approx(expected, abs=1e-8)
