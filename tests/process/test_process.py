"""A process is an ordinary variable of a PyMC model."""

import cloudpickle
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from pymc.model.transform.optimization import freeze_dims_and_data
from scipy import stats
from truth import assert_follows, assert_likelihood, kalman

from pymc_pmmh import MarkovProcess, compile_likelihood, euler_multinomial
from pymc_pmmh.process.density import NoDensityError

Y = np.array([0.4, -0.6, 1.1, 0.9])
DRAWS = 4000


def walk(name=""):
    with pm.Model(name, coords={"time": [2001, 2002, 2003, 2004]}) as model:
        sigma, u = pm.HalfNormal("sigma"), pm.Data("u", Y / 2, dims="time")

        def move(x, index):
            return pm.Normal.dist(x + u[index], sigma)

        x = MarkovProcess("x", pm.Normal.dist(1, 2), move, dims="time")
        pm.Deterministic("level", pt.exp(x), dims="time")
        pm.Normal("y", x, observed=pm.Data("data", Y, dims="time"), dims="time")
    return model


def epidemic():
    with pm.Model(coords={"day": [1, 2, 4]}) as model:
        rate = pm.HalfNormal("rate")

        def move(x, dt):
            [gone] = euler_multinomial(x.I, [rate], dt)
            return {"I": x.I - gone, "C": x.C + gone, "clock": x.clock + dt}

        x = MarkovProcess(
            "x", {"I": 50, "C": 0, "clock": 0}, move,
            dims="day", times=[1, 2, 4], t0=0, max_dt=0.3, reset="C",
        )  # fmt: skip
        pm.Poisson("y", x.C + 0.1, observed=[12, 9, 13], dims="day")
    return model


def test_prior_predictive():
    with pm.do(walk(), {"sigma": 0.5}):
        prior = pm.sample_prior_predictive(DRAWS, random_seed=0)
    x = prior.prior.x
    assert x.dims == ("chain", "draw", "time")
    assert_follows(x.sel(time=2001), stats.norm(1, 2))
    assert_follows(x.diff("time") - Y[1:] / 2, stats.norm(0, 0.5))
    assert_follows(prior.prior_predictive.y - x, stats.norm())
    np.testing.assert_allclose(prior.prior["level"], np.exp(x))


def test_simulating_named_states_with_substeps_and_a_counter():
    model = pm.do(epidemic(), {"rate": 0.3})
    alive, counted, clock = pm.draw([model["x_I"], model["x_C"], model["x_clock"]], DRAWS, 0)
    assert (alive.dtype, clock.dtype) == (np.int64, np.float64)
    assert_follows(alive[:, 2], stats.binom(50, np.exp(-1.2)))
    np.testing.assert_array_equal(counted, -np.diff(alive, prepend=50))
    np.testing.assert_allclose(clock[0], [1, 2, 4])


def test_simulating_a_panel():
    with pm.Model(coords={"town": range(3), "time": range(2)}):
        x = MarkovProcess(
            "x", lambda unit: pm.Normal.dist(unit), lambda x, dt: pm.Normal.dist(x, pt.sqrt(dt)),
            dims=("town", "time"), panel="town", times=[[0, 1], [0], [1, 4]],
        )  # fmt: skip
    paths = pm.draw(x, DRAWS, 0)
    assert_follows(paths[:, :, 0] - np.arange(3), stats.norm())
    assert_follows(paths[:, 2, 1] - paths[:, 0, 1], stats.norm(2, 6**0.5))


def test_posterior_predictive_keeps_the_path():
    draws = {"sigma": (("chain", "draw"), np.ones((1, 500)))}
    draws["x"] = ("chain", "draw", "time"), np.tile(100 * Y, (1, 500, 1))
    model = walk()
    posterior = xr.Dataset(
        draws, {"chain": [0], "draw": range(500), "time": [*model.coords["time"]]}
    )
    predicted = pm.sample_posterior_predictive(posterior, model, random_seed=0, progressbar=False)
    assert_follows(predicted.posterior_predictive.y - 100 * Y, stats.norm())


@pytest.mark.parametrize(("make", "point"), [(walk, {"sigma": 0.5}), (epidemic, {"rate": 0.3})])
def test_copies_of_a_model_give_the_same_estimate(make, point):
    model = make()
    loglik = compile_likelihood(model)
    copies = [
        model.copy(),
        cloudpickle.loads(cloudpickle.dumps(model)),
        freeze_dims_and_data(model),
    ]
    others = [*map(compile_likelihood, copies), cloudpickle.loads(cloudpickle.dumps(loglik))]
    assert [other(point, 3) for other in others] == pytest.approx([loglik(point, 3)] * 4, rel=1e-12)
    assert compile_likelihood(pm.do(model, point))({}, 3) == pytest.approx(loglik(point, 3))


def test_observe():
    with pm.Model() as model:
        pm.Normal("y", MarkovProcess("x", pm.Normal.dist(), pm.Normal.dist, shape=4))
    assert_likelihood(pm.observe(model, {"y": Y}), {}, kalman(Y, 0, 1, 1, 1, 1, 1))


def test_a_path_that_is_set_or_observed_is_scored_exactly():
    scores = stats.norm.logpdf(Y, -Y).sum()
    fixed = compile_likelihood(pm.do(walk(), {"x": -Y}), latent=[])
    assert fixed({"sigma": 0.5}) == pytest.approx(scores)
    scores += stats.norm.logpdf(-Y, np.r_[1, Y[1:] / 2 - Y[:-1]], [2, 0.5, 0.5, 0.5]).sum()
    seen = compile_likelihood(pm.observe(walk(), {"x": -Y}), latent=[])
    assert seen({"sigma": 0.5}) == pytest.approx(scores)


@pytest.mark.parametrize("change", [pm.do, pm.observe])
def test_one_named_state_cannot_be_fixed_alone(change):
    with pytest.raises(ValueError, match="Only some states of 'x'"):
        compile_likelihood(change(epidemic(), {"x_I": np.array([30, 20, 10])}))


def test_descriptions():
    model = walk()
    assert "x ~ MarkovProcess(" in model.str_repr()
    assert "MarkovProcess" in epidemic().str_repr(formatting="latex")
    source = pm.model_to_graphviz(model).source
    assert all(edge in source for edge in ("sigma -> x", "u -> x", "x -> y"))


def test_a_nested_model():
    model = walk("outer")
    run = compile_likelihood(model, latent=model["x"]).run({"outer::sigma": 0.5}, 3)
    assert run.log_z_hat == compile_likelihood(walk())({"sigma": 0.5}, 3)


def test_named_states_in_nested_models_keep_apart():
    with pm.Model() as model:
        for name, shift in (("first", 0), ("second", 1)):
            with pm.Model(name):
                x = MarkovProcess("x", {"a": shift}, lambda x: {"a": x.a + 1}, shape=4)
                pm.Normal("y", x.a, observed=Y)
    run = compile_likelihood(model).run({})
    assert run.log_z_hat == pytest.approx(stats.norm.logpdf(Y, [range(4), range(1, 5)]).sum())


def density(transition, path, init=None, **options):
    with pm.Model() as model:
        init = pm.Normal.dist(shape=np.shape(path)[1:]) if init is None else init
        MarkovProcess("x", init, transition, shape=np.shape(path), **options)
    return model.compile_logp(mode="FAST_COMPILE")({"x": path})


PAIRS, SIZES = np.c_[Y, Y[::-1]], np.array([9, 7, 7, 2])


def test_the_density_where_each_state_has_a_draw_of_its_own():
    def normal(mean, scale=1.0, path=Y):
        return stats.norm.logpdf(path[0]).sum() + stats.norm.logpdf(path[1:], mean, scale).sum()

    found = density(lambda x, dt: x / 2 + dt * pm.Normal.dist(), Y, times=[0, 1, 3, 6])
    assert found == pytest.approx(normal(Y[:-1] / 2, [1, 2, 3]))
    found = density(lambda x: pt.stack([pm.Normal.dist(x[1]), pm.Normal.dist(x[0])]), PAIRS)
    assert found == pytest.approx(normal(PAIRS[:-1, ::-1], path=PAIRS))
    found = density(lambda x: x * pt.exp(pm.Normal.dist()), np.exp(Y), pm.LogNormal.dist())
    assert found == pytest.approx(normal(Y[:-1]) - Y.sum())
    found = density(lambda n: n - pm.Binomial.dist(n, 0.3), SIZES, pm.Poisson.dist(8))
    deaths = stats.binom.logpmf(-np.diff(SIZES), SIZES[:-1], 0.3)
    assert found == pytest.approx(stats.poisson.logpmf(9, 8) + deaths.sum())
    assert density(lambda x: pm.Normal.dist(), Y) == pytest.approx(normal(0))
    assert density(pm.Normal.dist, Y[:1]) == pytest.approx(stats.norm.logpdf(Y[0]))


def test_the_density_of_series_of_two_lengths_that_read_arrays_by_the_clock():
    level, push = pt.as_tensor([0.3, -0.2]), pt.as_tensor([0.0, 0.1, 0.7])

    def step(x, t, dt, index, unit):
        return pm.Normal.dist(x + t + level[unit] + push[index], dt)

    with pm.Model(coords={"unit": range(2), "time": range(3)}) as model:
        options = {"dims": ("unit", "time"), "panel": "unit", "times": [[1, 3, 6], [2, 6]]}
        MarkovProcess("x", pm.Normal.dist(), step, **options)
    x = np.array([[0.5, 1.0, 4.0], [-1.0, 2.0, 99.0]])
    means = [0, 0.5 + 1 + 0.3 + 0.1, 1.0 + 3 + 0.3 + 0.7, 0, -1.0 + 2 - 0.2 + 0.1]
    exact = stats.norm.logpdf(x.ravel()[:5], means, [1, 2, 3, 1, 4]).sum()
    assert model.compile_logp(mode="FAST_COMPILE")({"x": x}) == pytest.approx(exact)


def test_the_density_of_a_panel_of_named_states():
    with pm.Model(coords={"unit": range(2), "time": range(2)}) as model:
        MarkovProcess(
            "x", lambda: {"a": pm.Normal.dist(), "b": pm.Exponential.dist(1)},
            lambda x, unit: {"a": pm.Normal.dist(x.b + unit), "b": pm.Exponential.dist(x.b)},
            dims=("unit", "time"), panel="unit",
        )  # fmt: skip
    a, b = Y.reshape(2, 2), np.exp(Y).reshape(2, 2)
    exact = stats.norm.logpdf(a, np.c_[[0, 0], b[:, 0] + [0, 1]])
    exact += stats.expon.logpdf(b, scale=np.c_[[1, 1], 1 / b[:, 0]])
    found = model.compile_logp(mode="FAST_COMPILE")({"x_a": a, "x_b": b})
    assert found == pytest.approx(exact.sum())


@pytest.mark.parametrize(
    ("transition", "path", "options"),
    [
        (lambda x: pt.stack([x[0] - (d := pm.Normal.dist()), x[1] + d]), PAIRS, {}),
        (lambda x: x + pm.Normal.dist(), PAIRS, {}),
        (lambda x: x + pm.Normal.dist(shape=1), PAIRS, {}),
        (lambda x: pm.Normal.dist(x, pm.Gamma.dist(2, 1)), Y, {}),
        (lambda x: pm.Censored.dist(pm.Normal.dist(x), pm.Normal.dist(), None), Y, {}),
        (lambda x: pt.maximum(pm.Normal.dist(x), 0), Y, {}),
        (lambda x: x + pm.Poisson.dist(1), Y, {}),
        (lambda x: x / 2, Y, {}),
        (pm.Normal.dist, Y, {"max_dt": 0.5}),
        (pm.Normal.dist, Y, {"t0": -1}),
        (pm.Normal.dist, Y, {"init": 0.0}),
    ],
)
def test_no_density_where_it_would_be_wrong(transition, path, options):
    with pytest.raises(NoDensityError, match="PMMH"):
        density(transition, path, **options)


@pytest.mark.parametrize(
    "fit",
    [
        lambda: pm.sample(5, tune=5, chains=1, progressbar=False),
        lambda: pm.sample(5, tune=5, chains=1, step=pm.Metropolis(), progressbar=False),
        lambda: pm.find_MAP(progressbar=False),
        lambda: pm.fit(5, progressbar=False),
    ],
)
def test_other_methods_stop_with_our_message(fit):
    with pm.Model():
        sigma = pm.HalfNormal("sigma")
        x = MarkovProcess("x", 0.0, lambda x: abs(pm.Normal.dist(x, sigma)), shape=4)
        pm.Normal("y", x, observed=Y)
        with pytest.raises(NoDensityError, match=r"'x' can be simulated.*PMMH"):
            fit()


def test_the_other_terms_of_a_model_without_a_density_can_be_scored():
    model = epidemic()
    logp = model.compile_logp([model["rate"]], jacobian=False, mode="FAST_COMPILE")
    assert logp(model.initial_point()) == pytest.approx(stats.halfnorm.logpdf(1))
