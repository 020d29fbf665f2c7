"""The noise-free approximation is exact for linear Gaussian models, and close for others."""

from functools import cache

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats
from truth import forward, kalman, quadrature

from pymc_pmmh import MarkovProcess
from pymc_pmmh.estimators.likelihood import Likelihood
from pymc_pmmh.estimators.noise import sample_log_z
from pymc_pmmh.estimators.protocol import Settings

pytestmark = pytest.mark.usefixtures("only_twisted")

normal = pm.Normal.dist
RNG = np.random.default_rng(0)
Y = RNG.normal(size=(2, 12)).cumsum(axis=1)
Y[0, [0, 4, 5]] = Y[1, -2:] = np.nan
X = RNG.normal(size=(12, 3))
ANCHOR, ELSEWHERE = np.array([0.6, 0.8, 0.5]), np.array([0.4, 1.1, 0.7])


def panel(a):
    """With gaps, and a table of θ."""
    x = MarkovProcess(
        "x", normal(a[2], 2), lambda x, unit: normal(a[0] * x, a[1 + unit]), panel="series",
        dims=("series", "time"),
    )  # fmt: skip
    pm.Normal("y", x + pt.cumsum(X @ a), a[2], observed=Y)
    return lambda a: sum(
        kalman(y - np.cumsum(X @ a), a[2], 4, a[0], a[1 + unit] ** 2, 1, a[2] ** 2)
        for unit, y in enumerate(Y)
    )


def substeps(a):
    """From a start that is known."""
    x = MarkovProcess(
        "x", a[2], lambda x: normal(a[0] * x, a[1]), times=np.arange(12), max_dt=0.5, dims="time"
    )
    pm.Normal("y", x, a[2], observed=Y[1])
    return lambda a: kalman(Y[1], a[2], 0, a[0] ** 2, a[1] ** 2 * (1 + a[0] ** 2), 1, a[2] ** 2)


def trend(a):
    """Two states and one noise, which a product rule takes."""
    x = MarkovProcess(
        "x", normal(0, 2, shape=2), lambda x: pt.stack([x[0] + x[1], normal(a[0] * x[1], a[1])]),
        shape=(12, 2),
    )  # fmt: skip
    pm.Normal("y", x[:, 0] + a[0] * x[:, 1], a[2], observed=Y[0])
    return lambda a: kalman(
        Y[0], [0, 0], 4 * np.eye(2), [[1, 1], [0, a[0]]], np.diag([0, a[1] ** 2]), [[1, a[0]]],
        a[2] ** 2,
    )  # fmt: skip


def lags(a):
    """The data read a signal."""
    weights = np.array([1, 0.5, 0.3, 0.2])
    x = MarkovProcess(
        "x", normal(0, 2, shape=4),
        lambda x: pt.concatenate([normal(a[0] * (x @ weights) / 2, a[1])[None], x[:-1]]),
        shape=(12, 4),
    )  # fmt: skip
    pm.Normal("y", x @ weights + a[1], a[2], observed=Y[0])
    return lambda a: kalman(
        Y[0] - a[1], np.zeros(4), 4 * np.eye(4), np.r_[[a[0] * weights / 2], np.eye(4)[:-1]],
        np.diag([a[1] ** 2, 0, 0, 0]), [weights], a[2] ** 2,
    )  # fmt: skip


COUNTS = RNG.poisson(np.exp(RNG.normal(0.5, 0.7, (8, 1)) + 0.3 * X[:3, 0]))


def integrated(law, rate):
    points, weights = quadrature(law)
    rows = stats.poisson.logpmf(COUNTS, rate(points[:, None, None])).sum(axis=2)
    return special.logsumexp(rows, b=weights[:, None], axis=0).sum()


def groups(a):
    z = pm.Normal("z", a[0], a[1], shape=(8, 1))
    pm.Poisson("y", pt.exp(z + a[2] * X[:3, 0]), observed=COUNTS)
    return lambda a: integrated(stats.norm(a[0], a[1]), lambda z: np.exp(z + a[2] * X[:3, 0]))


def positive_groups(a):
    z = pm.LogNormal("z", a[0], a[1], shape=(8, 1))
    pm.Poisson("y", z + a[2], observed=COUNTS)
    return lambda a: integrated(stats.lognorm(a[1], scale=np.exp(a[0])), lambda z: z + a[2])


def herd(a):
    """Counts that survive and arrive."""
    y, n = np.array([31, 24, 20, 27, 18, 22]), np.arange(200)
    x = MarkovProcess(
        "x", pm.Poisson.dist(50), lambda x: pm.Binomial.dist(x, a[0]) + pm.Poisson.dist(20 * a[1]),
        shape=6,
    )  # fmt: skip
    pm.Poisson("y", a[2] * x, observed=y)

    def exact(a):
        arrivals = stats.poisson.pmf(n - n[:, None], 20 * a[1])
        moves = stats.binom.pmf(n, n[:, None], a[0]) @ arrivals
        return forward(stats.poisson.pmf(n, 50), moves, stats.poisson.pmf(y[:, None], a[2] * n))

    return exact


@cache
def built(build):
    with pm.Model(coords={"series": range(2), "time": range(12)}) as model:
        exact = build(pm.Flat("a", shape=3))
    [estimator] = Likelihood(model, ["z"] if "z" in model.named_vars else None, "auto").estimators
    return estimator, exact


def slopes(function, theta):
    return np.array([function(theta + h) - function(theta - h) for h in 1e-5 * np.eye(3)]).T / 2e-5


@pytest.mark.parametrize(
    ("build", "error"),
    [(own, 1e-6) for own in (panel, substeps, trend, lags)]
    + [(groups, 0.02), (positive_groups, 0.02), (herd, 0.1)],
)
def test_the_value_and_the_gradient(build, error):
    estimator, exact = built(build)
    approximation = estimator.derivatives.anchored_at(ANCHOR)
    tabulate = estimator._system.environment.tabulate
    for theta in (ANCHOR, ELSEWHERE):
        value, gradient = approximation.evaluate(theta)
        if estimator.derivatives.tables:
            jacobian = slopes(lambda theta: np.concatenate(tabulate(theta)), theta)
            gradient = gradient[:3] + gradient[3:] @ jacobian
        assert value == pytest.approx(exact(theta), abs=error)
        np.testing.assert_allclose(gradient, slopes(exact, theta), atol=10 * error)


def test_a_result_depends_only_on_theta_and_the_anchor():
    derivatives = built(groups)[0].derivatives
    used, fresh = (derivatives.anchored_at(ANCHOR) for _ in range(2))
    for theta in (5 * ANCHOR, -ANCHOR, np.full(3, np.nan)):
        used.evaluate(theta)
    before = fresh.evaluate(ELSEWHERE)
    np.testing.assert_equal(used.evaluate(ELSEWHERE), before)
    used.anchor_here()
    assert 0 < abs(used.evaluate(ELSEWHERE)[0] - before[0]) < 0.02


def test_an_evaluation_that_failed_does_not_become_the_anchor():
    estimator, exact = built(groups)
    approximation = estimator.derivatives.anchored_at(ANCHOR)
    approximation.evaluate(np.full(3, np.nan))
    approximation.anchor_here()
    assert approximation.evaluate(ANCHOR)[0] == pytest.approx(exact(ANCHOR), abs=0.02)


def test_a_regime_has_no_approximation():
    with pm.Model() as model:
        x = MarkovProcess("x", normal(), lambda x: normal(x * pm.Bernoulli.dist(0.9)), shape=12)
        pm.Normal("y", x, observed=Y[0])
    assert Likelihood(model, guide="auto").estimators[0].derivatives is None


def chaos(a):
    """A search from zero noise ends in a mode that is hundreds of nats too low."""
    rng, size, y = np.random.default_rng(1), 7.0, []
    for _ in range(100):
        size *= np.exp(3.8 - size + 0.3 * rng.normal())
        y.append(rng.poisson(10 * size))

    def grow(x):
        return normal(a[0] + x - pt.exp(x), a[1])

    x = MarkovProcess("x", grow(np.log(7.0)), grow, shape=100)
    pm.Poisson("y", a[2] * pt.exp(x), observed=y)


def test_a_chaotic_path_is_found():
    estimator, _ = built(chaos)
    plain, rng = estimator.workspace(Settings(10_000)), np.random.default_rng(0)
    for theta in [3.8, 0.3, 10] + [0.08, 0.04, 0.3] * rng.normal(size=(12, 3)):
        value, _ = estimator.derivatives.anchored_at(theta).evaluate(theta)
        assert value == pytest.approx(sample_log_z(plain, 1, theta, 1, rng).item(), abs=5)
