"""`diagnose`, the plots, and ArviZ's own functions on our fits."""

import arviz as az
import matplotlib
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from fits import Autoregression, sample
from scipy.signal import lfilter
from switching import using

import pymc_pmmh
from pymc_pmmh import MarkovProcess, diagnose, forecast
from pymc_pmmh.analysis.diagnosis.diagnose import _mixing_findings
from pymc_pmmh.estimators.protocol import Method

pytestmark = pytest.mark.usefixtures("only_twisted")

matplotlib.use("Agg")
QUIET = {"random_seed": 0, "progressbar": False}


@pytest.fixture(scope="module")
def healthy():
    model = Autoregression(60, gaps=[5]).model(pd.date_range("2020-01-01", periods=60))
    return model, sample(model, 600)


def test_a_healthy_run_passes(healthy):
    verdict = diagnose(healthy[1], model=healthy[0], **QUIET)
    assert verdict.ok
    assert "sampler shows no fault" in str(verdict)
    assert verdict.noise.max() < 1


def test_a_sticky_run_is_flagged():
    model = Autoregression(200).model()
    idata = sample(model, 400, tune=50, num_particles=5, guide=None, moves_per_draw=1)
    verdict = diagnose(idata, model=model, **QUIET)
    assert not verdict.ok
    assert verdict.longest_stuck > 50
    assert "num_particles=" in str(verdict)


def test_an_outlier_is_flagged():
    truth = Autoregression(60)
    truth.y[41] += 9
    verdict = diagnose(sample(model := truth.model(), 400), model=model, **QUIET)
    assert not verdict.ok
    assert 41 in verdict.hard_times
    assert set(verdict.hard_times) <= {41, 42}


@pytest.mark.parametrize("chains, fault", [(2, "one time"), (2, "slow"), (1, "slow")])
def test_a_path_that_has_not_converged_is_flagged(healthy, chains, fault):
    model, idata = healthy[0], healthy[1].isel(chain=slice(chains)).copy(deep=True)
    path = idata.posterior.x.values
    if fault == "slow":
        path[:] = path[:, ::100].repeat(100, axis=1)
    else:
        path[0, :, 33] += 1
    [problem] = diagnose(idata, model=model, **QUIET).problems
    assert "'x' have not converged" in problem
    assert fault == "slow" or "at time 2020-02-03" in problem


@pytest.mark.parametrize("guide", ["auto", None])
def test_more_particles_are_advised_only_where_there_are_particles(guide):
    with Autoregression().model() as model, using(Method.KALMAN):
        idata = sample(model, 8, chains=1, tune=0, guide=guide, moves_per_draw=1)
        [problem] = (text for text in diagnose(idata, **QUIET).problems if "'x' have not" in text)
    assert ("particles" in problem) == (guide is None)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("chains", [1, 2, 4])
def test_many_values_and_constant_ones_raise_no_alarm(chains):
    """Each chain is worth 70 independent draws, which is little more than `diagnose` asks for."""
    noise = np.random.default_rng(0).normal(size=(chains, 550, 10_000))
    values = lfilter([1], [1, -0.75], noise, axis=1)[:, 50:]
    values[..., :3000] = values[..., :3000] > 5  # Rare events, which some chains never see.
    values[..., 3000:4000] = 7
    [finding] = _mixing_findings(xr.DataArray(values, dims=("chain", "draw", "time"), name="x"))
    assert not finding.is_problem
    values[0, :, 3500] = 8
    flags = [f.is_problem for f in _mixing_findings(xr.DataArray(values, name="x"))]
    assert any(flags) == (chains > 1)


def seasonal_trend(y):
    """The state is a level, a slope and three seasonal effects, of which nothing is known."""
    matrix = np.zeros((5, 5))
    matrix[0, :2], matrix[1, 1], matrix[2, 2:], matrix[3, 2], matrix[4, 3] = 1, 1, -1, 1, 1
    with pm.Model(coords={"time": range(len(y)), "part": range(5)}) as model:
        scales = pm.LogNormal("sigma", -1.2, 0.1) * np.array([1, 0.5, 1, 0.1, 0.1])
        start = pm.Normal.dist(0, pm.Data("vagueness", 1.0), shape=5)
        x = MarkovProcess(
            "x", start, lambda x: pm.Normal.dist(matrix @ x, scales), dims=("time", "part")
        )
        pm.Normal("y", x[:, 0] + x[:, 2], 0.2, observed=pm.Data("data", y), dims="time")
    return model


@pytest.mark.parametrize("vagueness, outlier", [(10, 0), (30, 0), (100, 0), (1, 6)])
def test_a_vague_start_is_not_taken_for_outliers(vagueness, outlier):
    time = np.arange(80)
    y = 0.05 * time + np.resize([0.3, 0, -0.3, 0], 80) + outlier * (time == 50)
    with seasonal_trend(y + np.random.default_rng(0).normal(0, 0.2, 80)) as model:
        pm.set_data({"vagueness": vagueness})
    # So few plain particles would stick at any sigma that makes the outlier less bad.
    options = {} if outlier else {"guide": None, "num_particles": 200}
    idata = sample(model, 10, chains=1, tune=30, moves_per_draw=1, **options)
    for seed in range(4):
        hard = diagnose(idata, model=model, random_seed=seed, progressbar=False).hard_times
        assert hard[:1] == ([50] if outlier else [])


@pytest.mark.parametrize("methods", [[Method.KALMAN], [Method.TWISTED], []], ids=str)
def test_an_outlier_is_found_after_a_vague_start_by_any_filter_that_keeps_the_data(methods):
    time = np.arange(80)
    y = 0.05 * time + np.resize([0.3, 0, -0.3, 0], 80) + 6 * (time == 50)
    with seasonal_trend(y + np.random.default_rng(0).normal(0, 0.2, 80)) as model, using(*methods):
        pm.set_data({"vagueness": 1000.0})
        idata = sample(model, 5, chains=1, tune=0, guide=None, num_particles=50, moves_per_draw=1)
        verdict = diagnose(idata, guide=None, **QUIET)
    assert verdict.hard_times[:1] == [50] * len(methods)
    assert ("loses the data" in str(verdict)) == (not methods)
    assert ('"auto"` would use the Kalman filter' in str(verdict)) == (Method.KALMAN in methods)


@pytest.mark.parametrize("name", ["diagnose", "plot_estimator"])
def test_noise_is_not_measured_under_another_guide_than_the_fit_had(name):
    model = Autoregression().model()
    guide = {"x": lambda x: pm.Normal.dist(0.8 * x, 1.5)}
    idata = sample(model, 20, chains=1, tune=10, guide=guide, num_particles=50)
    measure = getattr(pymc_pmmh, name)
    measure(idata, model=model, guide=guide, **QUIET)
    with pytest.raises(ValueError, match="`guide` differs from the fit's"):
        measure(idata, model=model, **QUIET)


@pytest.mark.parametrize("backend", ["matplotlib", "plotly", "bokeh"])
def test_plots(healthy, backend):
    model, idata = healthy
    future = forecast(idata, 10, model=model, **QUIET)
    states = pymc_pmmh.plot_states(idata, forecast=future, model=model, backend=backend)
    estimator = pymc_pmmh.plot_estimator(idata, model=model, backend=backend, **QUIET)
    assert list(states.viz["plot"].data_vars) == ["x and y"]
    assert len(estimator.viz["plot"].data_vars) == 3
    if backend == "matplotlib":
        axes = states.get_target("x and y", {})
        assert list(axes.lines[0].get_ydata()) == list(idata.posterior.x.median(("chain", "draw")))
        assert [len(line.get_ydata()) for line in axes.lines] == [60, 10]


def test_arviz_reads_our_fits():
    with Autoregression().model() as model:
        idata = sample(model, 200)
        pm.sample_posterior_predictive(idata, extend_inferencedata=True, **QUIET)
    assert az.summary(idata, var_names=["sigma"], round_to="none")["ess_bulk"].item() > 100
    assert "trace" in az.plot_trace(idata, var_names=["sigma"]).viz.children
    assert "predictive_dist" in az.plot_ppc_dist(idata).viz.children


def test_plots_show_neither_imputed_values_nor_forecasts_in_the_past():
    counts = np.ma.masked_equal([0, 0, -1, 0], -1)
    with pm.Model(coords={"year": [1990, 1991, 1995, 1996]}) as model:
        start = pm.Normal.dist(pm.Normal("level", -30, 1))
        x = MarkovProcess("x", start, lambda x: pm.Normal.dist(x), dims="year")
        pm.Poisson("y", pm.math.exp(x), observed=counts, dims="year")
        idata = sample(model, 20, tune=10, guide=None)
        plots = pymc_pmmh.plot_states(idata, forecast=forecast(idata, 2, **QUIET))
    axes = plots.get_target("y", {})
    assert list(axes.collections[0].get_offsets()[:, 0].compressed()) == [1990, 1991, 1996]
    assert list(axes.lines[0].get_xdata()) == [1998, 2000]


def test_a_season_that_is_missing_at_the_start_is_no_outlier_when_first_seen():
    time = np.arange(40)
    y = 0.05 * time + np.resize([0.3, 0, -0.3, 0], 40) + 6 * (time == 25)
    y[[2, 6]] = np.nan
    matrix = np.eye(4)[[1, 2, 3, 0]]
    with pm.Model(coords={"time": time, "season": range(4)}) as model, using(Method.KALMAN):
        sigma, start = pm.LogNormal("sigma", -1.2, 0.1), pm.Normal.dist(0, 1e6, shape=4)
        x = MarkovProcess(
            "x", start, lambda x: pm.Normal.dist(matrix @ x, sigma / 2), dims=("time", "season")
        )
        pm.Normal("y", x[:, 0], sigma, observed=y, dims="time")
        idata = sample(model, 5, chains=1, tune=0, moves_per_draw=1)
        assert diagnose(idata, **QUIET).hard_times[0] == 25
