"""One-step predictions and filtered states, against Kalman filters and enumeration."""

from copy import copy
from functools import cache

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from fits import RHO, Autoregression, assert_mean, sample
from matplotlib import pyplot
from scipy import stats
from switching import Switching, using

from pymc_pmmh import MarkovProcess, one_step_ahead
from pymc_pmmh.analysis.one_step import filtering
from pymc_pmmh.estimators.protocol import Method

QUIET = {"random_seed": 0, "progressbar": False}


def assert_moments(draws, mean, variance):
    standard = (np.asarray(draws) - mean) / np.sqrt(variance)
    assert_mean(standard, 0, 0.06)
    assert_mean(standard**2, 1, 0.2)


@cache
def panel(integers, reals):
    """Three series with gaps, substeps and uneven lengths."""
    form = "named" if integers and reals else "scalar"
    return Switching(np.random.default_rng(1), integers, reals, form, True, True, noise=0.3)


@pytest.mark.parametrize(
    ("integers", "reals", "method"),
    [
        (1, 0, Method.FORWARD),
        (0, 1, Method.KALMAN),
        (0, 1, Method.TWISTED),
        (1, 1, Method.RAO_BLACKWELL),
        (1, 1, Method.BOOTSTRAP),
    ],
)
def test_each_method_on_a_panel(integers, reals, method, monkeypatch):
    truth = panel(integers, reals)
    monkeypatch.setattr(filtering, "best_at", lambda own, *args: own.learn(method, *args))
    with using(method):
        result = one_step_ahead({"mu": 0.3}, model=truth.model, **QUIET)
    _, first, second = (own[0, :, :-1] for own in truth.solve(0.3))
    # A regime that is all but certain would leave no standard error.
    jitter = np.random.default_rng(0).normal(0, 0.3, (1, 1000, 1, 1))
    filtered = truth.signal(result.filtered).values + jitter
    assert_moments(filtered, first, second - first**2 + 0.09)
    for time in range(5):
        blind = copy(truth)
        blind.y = np.where(np.arange(5) < time, truth.y, np.nan)
        _, first, second = (own[0, :, time] for own in blind.solve(0.3))
        draws = result.posterior_predictive.y[..., time]
        assert_moments(draws, 0.3 + first, second - first**2 + truth.noise**2)


def conditional(cov, y, noise, ahead):
    """The mean and variance of each element of a Gaussian series, given the data `ahead` back."""
    moments = []
    for time in range(len(y)):
        seen = np.flatnonzero(~np.isnan(y[: time + 1 - ahead]))
        spread = cov[np.ix_(seen, seen)] + noise**2 * np.eye(len(seen))
        gain = np.linalg.solve(spread, cov[seen, time])
        moments.append((gain @ y[seen], cov[time, time] - gain @ cov[seen, time]))
    return np.transpose(moments)


@pytest.fixture(scope="module")
def series():
    truth = Autoregression(12, 0.3, gaps=[0, 4, 5])
    return truth, truth.model()


def test_over_a_posterior_as_it_stands(series):
    truth, model = series
    idata, sigmas = sample(model, 10, tune=10), [0.3, 2.0]
    idata.posterior["sigma"].values[:] = np.c_[sigmas]
    result = one_step_ahead(idata, model=model, **QUIET)
    for draws, ahead in ((result.filtered.x, 0), (result.posterior_predictive.y, 1)):
        each = [conditional(truth.covariance(s, 12), truth.y, 0.3, ahead) for s in sigmas]
        means, variances = np.swapaxes(each, 0, 1)
        mixed = np.random.default_rng(0).permutation(draws.values, axis=1)
        assert_moments(mixed, means.mean(0), variances.mean(0) + means.var(0) + 0.09 * ahead)


def test_a_guide_of_the_user_does_not_leak_the_data_that_it_reads(series):
    truth, model = series
    y = pt.as_tensor(np.nan_to_num(truth.y))
    guide = {"x": lambda x, index: pm.Normal.dist((RHO * x + y[index]) / 2, 1.0)}
    result = one_step_ahead({"sigma": 0.8}, model=model, guide=guide, **QUIET)
    mean, variance = conditional(truth.covariance(0.8, 12), truth.y, 0.3, 1)
    assert_moments(result.posterior_predictive.y, mean, variance + 0.09)


def test_arviz_sees_no_gaps(series):
    truth, dates = series[0], pd.date_range("2001", periods=12, freq="MS")
    result = one_step_ahead({"sigma": 0.8}, model=truth.model(dates), draws=200, **QUIET)
    seen = ~np.isnan(truth.y)
    assert list(result.observed_data) == ["y_observed"]
    np.testing.assert_array_equal(result.observed_data.y_observed, truth.y[seen])
    np.testing.assert_array_equal(
        result.posterior_predictive.y_observed, result.posterior_predictive.y[..., seen]
    )
    assert result.observed_data.y_observed.indexes["y_observed_dim_0"].equals(dates[seen])
    az.plot_ppc_pit(result), az.plot_ppc_interval(result)
    pyplot.close("all")


def test_a_vague_start_and_states_that_hardly_move():
    """A filter that never looked ahead would be left with one value of the slope."""
    length, rng = 25, np.random.default_rng(0)
    y = 0.5 * np.arange(length) + 0.1 * rng.normal(size=length)
    with pm.Model() as model:
        start = pm.Normal.dist(0, 30, shape=2)
        x = MarkovProcess(
            "x", start, lambda x: pm.Normal.dist(x @ np.tri(2), 0.002), shape=(length, 2)
        )
        pm.Normal("y", x[:, 0], 0.1, observed=y)
    with using(Method.TWISTED):
        result = one_step_ahead({}, model=model, **QUIET)
    lags = np.subtract.outer(np.arange(length), np.arange(length))
    root = np.hstack([lags >= 0, lags.clip(0)]) * np.tile(np.r_[30, [0.002] * (length - 1)], 2)
    mean, variance = conditional(root @ root.T, y, 0.1, 1)
    assert_moments(result.posterior_predictive.y, mean, variance + 0.01)


@pytest.fixture(scope="module")
def counts():
    """Deaths are a share of the same day's cases, and tests follow the cases of the day before."""
    rng, x = np.random.default_rng(0), [0.0]
    for _ in range(299):
        x.append(0.8 * x[-1] + 0.4 * rng.normal())
    seen = rng.poisson(20 * np.exp(x))
    with pm.Model(coords={"day": range(300)}) as model:
        x = MarkovProcess("x", 0.0, lambda x: pm.Normal.dist(0.8 * x, 0.4), dims="day")
        cases = pm.Poisson("cases", pm.Gamma("size", 2, 1) * pt.exp(x), observed=seen, dims="day")
        pm.Binomial("deaths", cases, 0.5, observed=rng.binomial(seen, 0.5), dims="day")
        pm.Normal("tests", cases[:-1] + 0 * x[1:], 1e-3, observed=seen[:-1])
    return model, one_step_ahead({"size": 20}, model=model, draws=400, **QUIET)


@pytest.mark.parametrize("name", ["cases", "deaths"])
def test_pit_values_are_uniform(counts, name):
    draws, y = counts[1].posterior_predictive[name].values[0], counts[1].observed_data[name].values
    pit = (draws < y).mean(0) + np.random.default_rng(0).random(300) * (draws == y).mean(0)
    assert stats.kstest(pit, "uniform").pvalue > 0.01


def test_data_read_other_data_only_once_those_are_known(counts):
    draws, data = counts[1].posterior_predictive, counts[1].observed_data
    assert (draws.deaths <= draws.cases).all()
    assert abs(draws.tests - data.tests).max() < 0.01


def test_impossible_data_are_explained(counts):
    with pytest.raises(ValueError, match=r"cannot go on. At size=-1.*time 0"):
        one_step_ahead({"size": -1}, model=counts[0], num_particles=8, guide=None, **QUIET)


def test_too_few_particles_are_reported(counts):
    with pytest.warns(UserWarning, match="rests on few particles.*above 4"):
        one_step_ahead({"size": 20}, model=counts[0], draws=9, num_particles=4, guide=None, **QUIET)
