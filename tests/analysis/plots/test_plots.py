"""`plot_states` puts each series of data beside its own state, whatever was done to the fit."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from fits import Autoregression, sample

from pymc_pmmh import MarkovProcess, forecast, plot_states

TOWNS, YEARS = ["c", "a", "b"], [2001, 2002, 2003, 2004, 2005]
LEVELS = np.array([[0.0], [0.1], [9]]) + np.arange(5) * 10  # Two of the towns are nearly alike.
TINY = {"chains": 1, "tune": 0, "guide": None, "num_particles": 2, "moves_per_draw": 1}


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def towns():
    """Paths with no noise, seen as a table `y` and as shuffled rows `z`."""
    town, year = np.divmod(np.random.default_rng(0).permutation(15), 5)
    with pm.Model(coords={"town": TOWNS, "year": YEARS}) as model:
        start = pm.Data("start", LEVELS[:, 0])
        x = MarkovProcess(
            "x", lambda unit: start[unit], lambda x: x + 10, panel="town", dims=("town", "year")
        )
        noise = pm.HalfNormal("noise")
        pm.Normal("y", x, noise, observed=LEVELS, dims=("town", "year"))
        pm.Normal("z", x[town, year], noise, observed=LEVELS[town, year])
    idata = sample(model, 3, **TINY)
    return model, idata, forecast(idata, 2, model=model, progressbar=False)


@pytest.mark.parametrize(
    ("selection", "coords", "shown", "years"),
    [
        ({}, {}, TOWNS, YEARS),
        ({"town": ["a", "b", "c"], "year": YEARS[::-1]}, {}, ["a", "b", "c"], YEARS),
        ({"town": ["b", "a"], "year": [2005, 2002, 2003]}, {}, ["b", "a"], [2002, 2003, 2005]),
        ({"town": "a"}, {}, ["a"], YEARS),
        ({"year": YEARS[::-1]}, {"town": ["b"], "year": slice(2002, 2004)}, ["b"], YEARS[1:4]),
    ],
)
def test_data_lie_on_their_own_state(towns, selection, coords, shown, years):
    model, idata, future = towns
    plots = plot_states(idata.sel(selection), forecast=future, coords=coords, model=model)
    titles = list(plots.viz["plot"].data_vars)
    for title, town in zip(titles, shown, strict=True):
        axes, level = plots.get_target(title, {}), LEVELS[TOWNS.index(town), 0]
        state, ahead = (line.get_xydata() for line in axes.lines)
        truth = {year: [year, level + 10 * (year - 2001)] for year in range(2001, 2008)}
        np.testing.assert_allclose(state, [truth[year] for year in years])
        np.testing.assert_allclose(ahead, [truth[2006], truth[2007]], atol=5)
        for dots in axes.collections[2:4]:
            np.testing.assert_allclose(sorted(dots.get_offsets().tolist()), state)


def test_a_forecast_of_one_period_can_be_seen(towns):
    model, idata, future = towns
    future = future.isel(year=[0])
    plots = plot_states(idata, forecast=future, coords={"town": "c"}, ci_probs=[1], model=model)
    [axes] = plots.viz["figure"].item().axes
    low, middle, high = np.sort(future.predictions["y"].sel(town="c").values.ravel())
    np.testing.assert_allclose(axes.lines[-1].get_xydata(), [[2006, low], [2006, high]])
    np.testing.assert_allclose(axes.collections[-1].get_offsets(), [[2006, middle]])


def test_two_processes_without_dims():
    with pm.Model() as model:
        x = MarkovProcess("x", 0.0, lambda x: x + 0.01, shape=4)
        w = MarkovProcess("w", 0.0, lambda w: w + 5, shape=4)
        pm.Normal("y", x + w, pm.HalfNormal("noise"), observed=5.01 * np.arange(4))
    idata = sample(model, 3, **TINY)
    plots = plot_states(idata, forecast=forecast(idata, 2, model=model), model=model)
    assert sorted(plots.viz["plot"].data_vars) == ["w and y", "x"]
    for title in ("w and y", "x"):
        lines = plots.get_target(title, {}).lines
        assert [list(line.get_xdata()) for line in lines] == [[0, 1, 2, 3], [4, 5]]


@pytest.mark.parametrize(
    ("labels", "axis"),
    [
        (
            pd.period_range("2020Q1", periods=4, freq="Q"),
            pd.date_range("2020", periods=6, freq="QS"),
        ),
        (pd.timedelta_range(0, periods=4, freq="12h"), np.arange(6) / 2),
    ],
    ids=["periods", "durations"],
)
def test_an_indicator_is_drawn_as_its_probability_at_the_right_times(labels, axis):
    with pm.Model(coords={"time": labels}) as model:
        on = MarkovProcess("on", pm.Bernoulli.dist(0.5), lambda on: 1 - on, dims="time")
        pm.Normal("y", on, pm.LogNormal("noise", 3, 0.1), observed=np.full(4, 9), dims="time")
    idata = sample(model, 30, **TINY)
    future = forecast(idata, 2, model=model, progressbar=False)
    assert list(future.predictions["on"].get_index("time").diff()[1:]) == [labels[1] - labels[0]]
    lines = plot_states(idata, forecast=future, model=model).get_target("on", {}).lines
    first = idata.posterior["on"].values[..., 0].mean()
    assert 0 < first < 1
    np.testing.assert_allclose(
        np.concatenate([own.get_ydata() for own in lines]), [first, 1 - first] * 3
    )
    np.testing.assert_array_equal(np.concatenate([own.get_xdata() for own in lines]), axis)


def test_times_that_are_strings_are_not_all_labelled():
    model = Autoregression(40).model([f"week {week}" for week in range(40)])
    axes = plot_states(sample(model, 3, **TINY), model=model).get_target("x", {})
    ticks = {at: axes.xaxis.get_major_formatter()(at) for at in axes.get_xticks() if 0 <= at < 40}
    assert 2 < len(ticks) < 8
    assert all(text == f"week {at:.0f}" for at, text in ticks.items())


def test_effects_have_no_path_to_plot():
    with pm.Model() as model:
        effect = pm.Normal("effect", pm.Normal("mu"), shape=3)
        pm.Normal("y", effect, observed=[0, 1, 2])
    with pytest.raises(ValueError, match="no latent process"):
        plot_states(sample(model, 3, latent=[effect], **TINY), model=model)
