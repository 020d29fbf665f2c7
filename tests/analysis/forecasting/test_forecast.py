"""Forecasts continue each draw's own path."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from fits import Autoregression, assert_mean, sample

from pymc_pmmh import MarkovProcess, forecast

QUIET = {"random_seed": 0, "progressbar": False}


@pytest.mark.parametrize(
    ("noise", "guide"), [(1.0, "auto"), (1.0, None), (0.15, "auto"), (0.15, None)]
)
def test_means_and_spreads(noise, guide):
    truth = Autoregression(12, noise, gaps=[4] * (guide is None))
    model = truth.model(pd.date_range("2020-01-31", periods=12, freq="ME"))
    future = forecast(sample(model, guide=guide), 3, model=model, **QUIET).predictions
    first, second = (moments[-3:] for moments in truth.path_moments(ahead=3))
    assert list(future.indexes["time"]) == list(
        pd.to_datetime(["2021-01-31", "2021-02-28", "2021-03-31"])
    )
    for draws, extra in ((future.x, 0), (future.y, noise**2)):
        assert_mean(draws, first, 0.06)
        assert_mean(draws**2, second + extra, 0.2)


@pytest.fixture(scope="module")
def driven():
    """Two towns that a covariate drives with no noise, so that the future is known exactly."""
    with pm.Model(coords={"town": ["a", "b"], "day": [1.0, 2.0, 4.0]}) as model:
        push, scale = (
            pm.Data("push", [1.0, 2.0, 3.0], dims="day"),
            pm.Data("scale", np.ones(3), dims="day"),
        )
        speed = pm.Normal("speed", dims="town")

        def move(x, dt, index, unit):
            step = speed[unit] * push[index] * dt
            return {"place": x.place + step, "gone": x.gone + step}

        x = MarkovProcess(
            "x", {"place": pm.Normal.dist(), "gone": 0.0}, move, times=[1, 2, 4], t0=0, max_dt=0.5,
            reset=["gone"], panel="town", dims=("town", "day"),
        )  # fmt: skip
        y = [[0, np.nan, 1], [1, 2, 3]]
        pm.Normal("y", x.place * scale, 1.0, observed=y, dims=("town", "day"))
        pm.ZeroInflatedPoisson("count", psi=0.5, mu=pt.exp(x.gone[0] / 9), observed=[0, 1, 2])
    return model, sample(model, 200, tune=50)


def test_covariates_panels_and_counters(driven):
    model, idata = driven
    data = {"push": pd.Series([10, 20]), "scale": [0, 100]}
    future = forecast(idata, times=[5, 8], data=data, model=model, **QUIET).predictions
    gone = idata.posterior.speed.values[..., None] * [10, 60]
    np.testing.assert_allclose(future.x_gone, gone)
    np.testing.assert_allclose(
        future.x_place, idata.posterior.x_place.values[..., -1:] + gone.cumsum(-1)
    )
    assert_mean((future.y - future.x_place * np.array([0, 100])) ** 2, 1, 0.15)
    assert list(future.day) == [5, 8]
    assert future["count"].shape == (2, 200, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"times": [5], "data": {"scale": [1]}}, "future rows in `data`: 1 of 'push'"),
        ({"times": [5], "data": {"push": [1]}}, "future rows in `data`: 1 of 'scale'"),
        ({"times": [5], "data": {"push": [1, 2]}}, "'push' must have 1 rows"),
        ({"times": [3]}, "after the last time"),
        ({"periods": 2}, "uneven"),
        ({}, "either"),
    ],
)
def test_what_is_missing_is_named(driven, options, message):
    with pytest.raises(ValueError, match=message):
        forecast(driven[1], **options, model=driven[0], **QUIET)


def test_an_autoregression_keeps_its_lags():
    with pm.Model() as model:
        sigma = pm.HalfNormal("sigma", 1e-6)
        x = pm.AR("x", [0.3, 0.5, -0.4], sigma, constant=True, init_dist=pm.Normal.dist(), shape=5)
        pm.Normal("y", x, observed=np.arange(5.0))
    idata = sample(model, 20, tune=20, latent=[x])
    future = forecast(idata, 2, model=model, latent=[x], **QUIET).predictions
    path = np.concatenate([idata.posterior.x, future.x], axis=-1)
    np.testing.assert_allclose(
        path[..., 5:], 0.3 + 0.5 * path[..., 4:6] - 0.4 * path[..., 3:5], atol=1e-4
    )


def short_fit(model):
    return sample(model, 100, chains=1, tune=10, guide=None, num_particles=20, moves_per_draw=1)


def walk(**options):
    sigma = pm.HalfNormal("sigma", 1)
    return MarkovProcess("x", pm.Normal.dist(), lambda x: pm.Normal.dist(x, sigma), **options)


def test_gaps_beside_a_parameter_for_each_column():
    y, noise = np.zeros((6, 3)), np.array([0.5, 5, 50])
    y[[1, 4], [0, 2]] = np.nan
    with pm.Model(coords={"time": range(6), "series": range(3)}) as model:
        pm.Normal("y", walk(dims="time")[:, None], noise, observed=y, dims=("time", "series"))
    future = forecast(short_fit(model), 4, model=model, **QUIET).predictions
    np.testing.assert_allclose((future.y - future.x).std(("draw", "time"))[0], noise, rtol=0.2)


def test_trading_days_go_on_past_a_holiday():
    model = Autoregression(19).model(pd.bdate_range("2020-01-06", periods=20).delete(10))
    future = forecast(short_fit(model), 2, model=model, **QUIET).predictions
    assert list(future.indexes["time"]) == list(pd.to_datetime(["2020-02-03", "2020-02-04"]))


def test_uneven_dates_follow_the_times():
    days = np.array([0, 3, 10])
    with pm.Model(coords={"time": pd.Timestamp(2020, 1, 1) + pd.to_timedelta(days, "D")}) as model:
        pm.Normal("y", walk(times=days, dims="time"), observed=np.zeros(3), dims="time")
    future = forecast(short_fit(model), times=[12, 31], model=model, **QUIET).predictions
    assert list(future.indexes["time"]) == list(pd.to_datetime(["2020-01-13", "2020-02-01"]))


def test_a_constant_that_cannot_grow_is_named():
    with pm.Model() as model:
        pm.Binomial("y", n=[4, 5, 6], logit_p=walk(shape=3), observed=[1, 2, 3])
    with pytest.raises(ValueError, match="'y' cannot be carried"):
        forecast(short_fit(model), 2, model=model, **QUIET)


def test_a_custom_distribution_reads_the_continued_path():
    with pm.Model() as model:
        pm.LogitNormal("y", walk(shape=3), 1e-3, observed=[0.4, 0.5, 0.6])
    future = forecast(short_fit(model), 2, model=model, **QUIET).predictions
    np.testing.assert_allclose(np.log(future.y / (1 - future.y)), future.x, atol=0.01)
    assert (np.log(future.y / (1 - future.y)).values - future.x.values).std() > 5e-4


def test_data_with_only_a_density_are_left_out():
    with pm.Model() as model:
        pm.CustomDist("y", walk(shape=3), logp=lambda y, x: -((y - x) ** 2), observed=np.zeros(3))
    with pytest.warns(UserWarning, match="leaves out 'y'"):
        future = forecast(short_fit(model), 2, model=model, **QUIET).predictions
    assert list(future.data_vars) == ["x"]


PAST, FUTURE = np.array([0.3, -1.2, 2.0, 0.7, -0.4, 1.1]), np.array([4.0, -3.0, 9.0])
WHOLE = np.r_[PAST, FUTURE]
SUMMARIES = {
    "standard": (lambda u, x: (u - u.mean()) / u.std(), (WHOLE - PAST.mean()) / PAST.std()),
    "ranged": (lambda u, x: (u - u.min()) / u.max(), (WHOLE - PAST.min()) / PAST.max()),
    "median": (lambda u, x: u - pt.median(u), WHOLE - np.median(PAST)),
    "from_last": (lambda u, x: u - u[-1], WHOLE - PAST[-1]),
    "high": (lambda u, x: u > u.max() + 1, 1.0 * (PAST.max() + 1 < WHOLE)),
    "trend": (lambda u, x: pt.arange(x.shape[0]) / x.shape[0], np.arange(9) / 6),
    "columns": (
        lambda u, x: (pt.stack([u, u**2], 1) - pt.stack([u, u**2], 1).mean(axis=0)) @ [1.0, 2.0],
        WHOLE - PAST.mean() + 2 * (WHOLE**2 - (PAST**2).mean()),
    ),
}


def test_summaries_of_the_past_keep_their_fitted_values():
    with pm.Model(coords={"time": range(6)}) as model:
        u, knots = pm.Data("u", PAST, dims="time"), pm.Data("knots", np.arange(6.0))
        b = pm.Normal("b")

        def move(x, t, index):
            return {
                "indexed": b * ((u - u.mean()) / u.std())[index],
                "interpolated": pt.interp(t + 0.5, knots, u - u.mean()),
                "late": pm.Normal.dist(t / u.shape[0], 1e-9),
            }

        start = dict.fromkeys(["indexed", "interpolated", "late"], 0.0)
        x = MarkovProcess("x", start, move, dims="time")
        for name, (formula, values) in SUMMARIES.items():
            mean = 0 * x.late + formula(u, x.late)
            pm.Normal(name, mean, 1e-6, observed=values[:6], dims="time")
    idata = sample(model, 5, chains=1, tune=0, guide=None, num_particles=2, moves_per_draw=1)
    data = {"u": FUTURE, "knots": [6, 7, 8]}
    future = forecast(idata, 3, data=data, model=model, **QUIET).predictions.isel(chain=0, draw=-1)
    expected = {name: values[6:] for name, (_, values) in SUMMARIES.items()} | {
        "x_indexed": idata.posterior.b.values[0, -1] * SUMMARIES["standard"][1][6:],
        "x_interpolated": (WHOLE[5:-1] + WHOLE[6:]) / 2 - PAST.mean(),
        "x_late": np.arange(5, 8) / 6,
    }
    for name, values in expected.items():
        np.testing.assert_allclose(future[name], values, atol=1e-4, err_msg=name)


def towns(memory=1.0):
    with pm.Model(coords={"town": ["c", "a", "b"], "time": range(5)}) as model:
        drift = pm.Normal("drift", [1, 2, 3], 0.1, dims="town")
        push = pm.Data("push", np.zeros((3, 5)), dims=("town", "time"))

        def move(x, unit, index):
            return memory * x + drift[unit] + push[unit, index]

        x = MarkovProcess("x", pm.Normal.dist(0, 20), move, panel="town", dims=("town", "time"))
        pm.Normal("y", x, 5, observed=np.outer([0, 20, -20], np.ones(5)), dims=("town", "time"))
    return model


@pytest.fixture(scope="module")
def panel():
    model = towns()
    return model, short_fit(model)


def next_state(model, idata, push=((0,), (0,), (0,))):
    return forecast(idata, 1, data={"push": push}, model=model, **QUIET).predictions.x.isel(time=0)


def test_a_fit_and_its_future_data_are_read_by_label(panel):
    model, idata = panel
    shuffled = idata.sel(town=["a", "b", "c"], time=[4, 3, 2, 1, 0], draw=[7, 3, 50])
    push = xr.DataArray([[10, 20, 30]], {"town": ["b", "c", "a"]}, ("time", "town"))
    expected = shuffled.posterior.x.sel(time=4) + shuffled.posterior.drift + push.isel(time=0)
    assert abs(next_state(model, shuffled, push) - expected).max() < 1e-9


def test_parameters_are_those_of_the_posterior_as_it_stands(panel):
    model, idata = panel
    last, edited = idata.posterior.x.sel(time=4), idata.copy(deep=True)
    edited.posterior["drift"] = edited.posterior.drift * 0 + 50
    np.testing.assert_allclose(next_state(model, edited), last + 50)
    del edited.posterior["drift"]
    np.testing.assert_allclose(next_state(model, edited), last + idata.posterior.drift)


def test_another_model_or_a_fit_cut_short_is_refused(panel):
    model, idata = panel
    with pytest.raises(ValueError, match=r"model.*differs"):
        next_state(towns(memory=0.3), idata)
    with pytest.raises(ValueError, match=r"along 'time'.*cut short"):
        next_state(model, idata.sel(time=slice(3)))
