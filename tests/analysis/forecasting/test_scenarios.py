"""Forecasts from an earlier origin, under changed parameters, and with data that feed back."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from fits import assert_mean, sample
from scipy import stats

from pymc_pmmh import MarkovProcess, forecast, plot_states

QUIET = {"random_seed": 0, "progressbar": False}
SHORT = {"chains": 1, "tune": 10, "moves_per_draw": 1}
WEEKS = pd.date_range("2024-01-07", periods=6, freq="W")
PUSH = np.array([1.0, 3, 2, 5, 4, 6])


@pytest.fixture(scope="module")
def towns():
    """A Gaussian panel with substeps, a gap and a covariate, and counts beside it."""
    with pm.Model(coords={"town": ["b", "a"], "week": WEEKS}) as model:
        push = pm.Data("push", PUSH, dims="week")
        speed, size = pm.Normal("speed", dims="town"), pm.LogNormal("size", 3, 0.1)
        first = pm.Normal("first")

        def move(x, dt, index, unit):
            return pm.Normal.dist(x + speed[unit] * (push - push.mean())[index] * dt, 0.4 * dt**0.5)

        x = MarkovProcess(
            "x", pm.Normal.dist(first), move, max_dt=0.5, panel="town", dims=("town", "week")
        )
        y = np.array([[0, 1, np.nan, 1, 2, 1], [1, 0, 0, 1, 0, 0]])
        y = pm.Normal("y", x, 0.3, observed=y, dims=("town", "week"))
        pm.Poisson("count", size * pt.sigmoid(x[0]), observed=[9, 15, 12, 14, 18, 15])
        pm.Deterministic("total", (size * x).sum(0), dims="week")
        pm.Deterministic("rise", pt.diff(x[0]))
        pm.Deterministic("miss", y - x, dims=("town", "week"))
        pm.Deterministic("peak", x.max())
        pm.Deterministic("double", 2 * size)
    return model, sample(model, 500, **SHORT)


def run(fitted, *args, **options):
    return forecast(fitted[1], *args, model=fitted[0], **QUIET | options).predictions


@pytest.mark.parametrize(
    ("periods", "given"), [(2, None), (2, [9.0, -4.0]), (4, [9.0, -4.0, 0.0, 7.0])]
)
def test_a_scenario_goes_on_from_the_origin(towns, periods, given):
    posterior, data = towns[1].posterior, {"push": given} if given else {}
    speed = xr.DataArray([0.5, -1], {"town": ["a", "b"]})
    future = run(towns, periods, origin="2024-01-21", do={"speed": speed, "size": 7}, data=data)
    assert list(future.indexes["week"]) == list(
        pd.date_range("2024-01-28", periods=periods, freq="W")
    )
    pushed = np.cumsum(np.subtract(given or PUSH[3:5], PUSH.mean()))
    start = posterior.x.values[..., 2:3]
    mean, variance = start + np.outer([-1, 0.5], pushed), 0.16 * np.arange(1, periods + 1)
    for draws, noise in ((future.x, 0), (future.y, 0.09)):
        standard = (draws.values - mean) / np.sqrt(variance + noise)
        assert_mean(standard, 0, 0.08)
        assert_mean(standard**2, 1, 0.12)
    assert_mean(future["count"].values - 7 / (1 + np.exp(-future.x.values[:, :, 0])), 0, 0.2)
    np.testing.assert_allclose(future.total, 7 * future.x.sum("town"))
    np.testing.assert_allclose(future.rise, np.diff(future.x, prepend=start)[:, :, 0])
    np.testing.assert_allclose(future.miss, future.y - future.x)
    assert (future.double == 14).all()
    assert "peak" not in future


def test_a_series_in_do_is_read_by_label(towns):
    speeds = pd.Series({"a": 0.5, "b": -1}), [-1, 0.5]
    xr.testing.assert_equal(*(run(towns, 1, origin=WEEKS[2], do={"speed": s}) for s in speeds))


def test_scenarios_under_one_seed_share_their_randomness(towns):
    posterior, data = towns[1].posterior, {"push": [PUSH.mean() + 1] * 3}
    plain = run(towns, 3, data=data)
    more = {
        "speed": posterior.speed.isel(draw=slice(None, None, -1)) + 0.1,
        "size": posterior["size"] * 1.5,
    }
    changed = run(towns, 3, data=data, do=more)
    for name in ("x", "y"):
        np.testing.assert_allclose(changed[name] - plain[name] - [0.1, 0.2, 0.3], 0, atol=1e-9)
    assert (changed["count"] >= plain["count"]).all()
    assert (changed["count"] > plain["count"]).mean() > 0.9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"origin": "2024-01-22"}, "label of one fitted time"),
        ({"origin": WEEKS[4]}, "future rows in `data`: 2 of 'push'"),
        ({"do": {"x": 0}}, "parameters are"),
        ({"do": {"first": 0}}, "nothing after the origin reads"),
        ({"do": {"speed": [1, 2, 3]}}, r"'speed' has shape \(2,\)"),
        ({"do": {"size": np.nan}}, "no NaN"),
        ({"periods": None, "times": [0.5, 1]}, "`times` differ.*'push'"),
    ],
)
def test_what_cannot_be_done_is_named(towns, options, message):
    with pytest.raises((ValueError, KeyError), match=message):
        run(towns, **{"periods": 2, "origin": WEEKS[0]} | options)


@pytest.mark.parametrize("backend", ["matplotlib", "plotly", "bokeh"])
def test_scenarios_are_drawn_from_their_origin(towns, backend):
    model, idata = towns
    futures = {
        name: forecast(idata, 2, origin=WEEKS[1], do={"size": size}, model=model, **QUIET)
        for name, size in (("low", 1), ("high", 50))
    }
    plots = plot_states(idata, "total", forecast=futures, model=model, backend=backend)
    if backend == "matplotlib":
        total, counts = (plots.get_target(title, {}) for title in ("total", "count[b]"))
        assert [text.get_text() for text in total.get_legend().get_texts()] == ["low", "high"]
        assert total.get_shared_x_axes().joined(total, counts)
        [fitted], (_, low, high) = counts.lines, total.lines
        np.testing.assert_array_equal(low.get_xdata(), WEEKS[2:4])
        np.testing.assert_allclose(fitted.get_ydata(), idata.observed_data["count"], atol=4)
        np.testing.assert_allclose(high.get_ydata(), 50 * low.get_ydata())
    plt.close("all")


def test_an_early_origin_within_the_start_of_an_autoregression():
    with pm.Model() as model:
        x = pm.AR("x", [0.5, -0.4, 0.2], 1e-7, init_dist=pm.Normal.dist(), shape=6)
        pm.Normal("y", x, scale := pm.HalfNormal("scale"), observed=np.arange(6.0))
        pm.Deterministic("so_far", (scale * x).cumsum())
    idata = sample(model, 5, latent=[x], guide=None, num_particles=8, **SHORT)
    with pytest.warns(UserWarning, match="'so_far' accumulates a function of 'scale'"):
        future = run((model, idata), 3, origin=2, do={"scale": 1})
    np.testing.assert_allclose(future.x, idata.posterior.x[..., 3:], atol=1e-4)


GROWTH = np.array([0.5, -0.3, 1.2, 2.0, 1.6, -0.4, 0.1, 1.5])
MEANS, SLOPES = np.array([-0.5, 1.0]), np.array([0.7, -0.3])


@pytest.fixture(scope="module")
def regimes():
    """An autoregression of order two with regimes, which also reads its data to switch."""
    with pm.Model(coords={"time": range(6)}) as model:
        y = pm.Data("growth", GROWTH)
        scale = pm.HalfNormal("scale")

        def switch(s, index):
            return pm.Bernoulli.dist(0.1 + 0.4 * s + 0.4 * (y[index + 1] > 0))

        s = MarkovProcess("s", pm.Bernoulli.dist(0.5), switch, dims="time")
        mean = pt.as_tensor(MEANS)[s] + SLOPES[0] * y[1:-1] + SLOPES[1] * y[:-2]
        pm.Normal("y", mean, scale, observed=y[2:], dims="time")
    return model, sample(model, 1500, **SHORT)


@pytest.mark.parametrize("origin", [5, 3, 1])
def test_draws_feed_back(regimes, origin):
    """Given the draws before it, each regime and each datum has the model's own law."""
    future = run(regimes, 3, origin=origin, do={"scale": 0.6})
    past = np.broadcast_to(GROWTH[origin + 1 : origin + 3], (1, 1500, 2))
    y = np.concatenate([past, future.y], axis=-1)
    s = np.concatenate([regimes[1].posterior.s[..., [origin]], future.s], axis=-1)
    noise = (
        y[..., 2:] - MEANS[s[..., 1:]] - SLOPES[0] * y[..., 1:-1] - SLOPES[1] * y[..., :-2]
    ) / 0.6
    assert stats.kstest(noise.ravel(), "norm").pvalue > 0.001
    surprise = s[..., 1:] - (0.1 + 0.4 * s[..., :-1] + 0.4 * (y[..., 1:-1] > 0))
    assert_mean(surprise * (y[..., 1:-1] > 0), 0, 0.02)
    assert_mean(surprise * (y[..., 1:-1] < 0), 0, 0.02)
    assert_mean(noise[..., 1:] * noise[..., :-1], 0, 0.04)


def test_rows_that_are_given_take_the_place_of_the_draws(regimes):
    future = run(regimes, 2, data={"growth": [30, 0]}, do={"scale": 1e-6}).isel(time=1)
    np.testing.assert_allclose(future.y, MEANS[future.s] + SLOPES @ [30, GROWTH[-1]], atol=1e-4)


def test_counts_of_a_panel_feed_back_along_their_own_axis():
    with pm.Model() as model:
        cases = pm.Data("cases", [[3, 4, 6, 5], [20, 18, 25, 30]])
        x = MarkovProcess("x", 0.0, lambda x: pm.Normal.dist(0, 0.1), shape=3)
        mean = pm.LogNormal("r", 0, 0.1) * pt.exp(x) * cases[:, :-1]
        pm.Poisson("y", mean, observed=cases[:, 1:])
    future = run(
        (model, sample(model, 600, guide=None, num_particles=50, **SHORT)), 4, do={"r": 1.2}
    )
    assert_mean(future.y, np.outer([5, 30], (1.2 * np.exp(0.005)) ** np.arange(1, 5)), 2)


@pytest.mark.parametrize(
    ("mean", "observed", "message"),
    [
        (lambda y: y, lambda y: y, "has not drawn by then"),
        (lambda y: y[:-1], lambda y: pt.log(y[1:]), "function of it, and not a slice"),
        (lambda y: y[:-1], lambda y: y[1:4], "does not grow with it"),
    ],
)
def test_data_that_cannot_feed_back_are_refused(mean, observed, message):
    with pm.Model() as model:
        y = pm.Data("data", [1.0, 2, 4, 3])
        x = MarkovProcess("x", 0.0, lambda x: pm.Normal.dist(x), shape=len(mean(np.ones(4))))
        pm.Normal("y", x + mean(y) / 2, observed=observed(y))
    with pytest.raises(ValueError, match=message):
        run((model, sample(model, 5, **SHORT)), 2)
