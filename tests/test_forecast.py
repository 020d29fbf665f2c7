"""Forecasts continue each draw's own path."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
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
        ({"times": [5], "data": {"scale": [1]}}, "past the end"),
        ({"times": [5], "data": {"push": [1]}}, "future rows in `data`"),
        ({"times": [5], "data": {"push": [1, 2]}}, "must have 1 rows"),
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
