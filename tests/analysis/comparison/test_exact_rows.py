"""Data that read no latent value are scored at their own time, or with their own group."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from fits import sample
from scipy import stats

from pymc_pmmh import MarkovProcess, compute_group_log_likelihood, lfo
from pymc_pmmh.analysis.comparison.exact_rows import place_exact_rows, times_of_exact_rows
from pymc_pmmh.estimators.likelihood import Likelihood
from pymc_pmmh.model.layout import UNPLACED

QUIET = {"random_seed": 0, "progressbar": False}
TIME = np.arange(6.0)
ROW_TIME = np.array([4, 0, 2, 2, 5, 1, 3, 4])


def walk(**options):
    return MarkovProcess("x", pm.Normal.dist(), pm.Normal.dist, **options)


def observe(name, mean, places, gaps=(), **options):
    """Each datum is the number of the place where it belongs."""
    data = np.array(places, float)
    data.flat[list(gaps)] = np.nan
    pm.Normal(name, mean, observed=data, **options)


def assert_placed(model, along, expected, latent=None):
    """`expected` has the places of each variable's exact rows, which its data must bear out."""
    likelihood = Likelihood(model, latent)
    places = place_exact_rows(likelihood, likelihood.layouts[0], along)
    names = np.array([rows.term.name for rows in likelihood.exact_terms.rows for _ in rows.flat])
    assert {name: sorted(places[names == name]) for name in names} == expected
    densities, placed = likelihood.exact_terms.by_row(np.empty(0)), places != UNPLACED
    np.testing.assert_allclose(densities[placed], stats.norm.logpdf(places[placed]))


def test_times_in_one_series():
    coords = {"time": range(6), "row": range(8), "later": range(4), "site": range(6), "kind": "ab"}
    with pm.Model(coords={dim: list(labels) for dim, labels in coords.items()}) as model:
        x, twice = walk(dims="time"), np.c_[TIME, TIME]
        observe("shut", pt.switch(TIME % 3 == 2, 0, x), TIME, gaps=[1, 2])
        observe("design", np.eye(6, k=-2) @ x, TIME, dims="time")
        observe("long", pt.switch(np.arange(8) < 3, 0, x[ROW_TIME]), ROW_TIME, dims="row")
        observe("late", x[2:], TIME[2:], gaps=[1], dims="later")
        observe("stream", 0, TIME, dims="time")
        observe("gappy", 0, TIME, gaps=[0, 3], dims="time")
        observe("wide", 0, twice.T, gaps=[1, 6, 7], dims=("kind", "time"))
        observe("beside_long", 0, ROW_TIME, gaps=[0], dims="row")
        observe("beside_late", 0, TIME[2:], dims="later")
        observe("survey", 0, TIME, dims="site")
        observe("single", 0, 3)
    everywhere = list(range(6))
    expected = {
        "shut": [5], "design": [0, 1], "long": [0, 2, 4], "stream": everywhere,
        "gappy": [1, 2, 4, 5], "wide": [0, 2, 2, 3, 3, 4, 4, 5, 5],
        "beside_long": sorted(ROW_TIME[1:]), "beside_late": [2, 3, 4, 5], "survey": [UNPLACED] * 6,
        "single": [UNPLACED],
    }  # fmt: skip
    assert_placed(model, "time", expected)


@pytest.mark.parametrize("along", ["time", "unit"])
def test_times_and_series_in_a_panel(along):
    """It has as many series as times, so that only the dims tell the axes apart."""
    places = np.indices((3, 3))[int(along == "time")]
    is_shut = np.array([[0, 0, 1], [0, 0, 0], [0, 1, 0]], bool)
    with pm.Model(coords={"town": list("abc"), "time": range(3)}) as model:
        x = walk(dims=("town", "time"), panel="town")
        observe("shut", pt.switch(is_shut, 0, x), places, gaps=[0])
        observe("design", pt.stack([x[0], pt.zeros(3), x[2]]), places, dims=("town", "time"))
        observe("turned", 0, places.T, gaps=[1], dims=("time", "town"))
        observe("of_time", 0, range(3), dims="time")
        observe("of_town", 0, range(3), dims="town")
    own, other = ("of_time", "of_town")[:: 1 if along == "time" else -1]
    expected = {
        "shut": sorted(places[is_shut]), "design": sorted(places[1]), own: [0, 1, 2],
        "turned": sorted(np.delete(places.T, 1)), other: [UNPLACED] * 3,
    }  # fmt: skip
    assert_placed(model, along, expected)


def test_groups_with_two_dims_leave_the_rows_of_other_effects_alone():
    groups = np.arange(6).reshape(2, 3)
    with pm.Model(coords={"site": range(2), "year": range(3)}) as model:
        dims = "site", "year"
        observe("y", pm.Normal("a", dims=dims), groups, dims=dims)
        observe("stream", 0, groups.T, dims=dims[::-1])
        observe("other", pt.switch(groups < 2, 0, pm.Normal("b", dims=dims)), groups, dims=dims)
    assert_placed(model, "unit", {"stream": list(range(6)), "other": [UNPLACED] * 2}, ["a", "b"])


@pytest.mark.parametrize("case", ["no group", "gap in the rows", "as many", "as long"])
def test_rows_whose_place_cannot_be_told_are_refused(case):
    with pm.Model(coords={"row": range(8)}) as model:
        z = pm.Normal("z", shape=6)
        if case == "no group":
            observe("y", np.eye(12, 6) @ z, np.ones(12))
        elif case == "gap in the rows":
            observe("long", z[ROW_TIME], ROW_TIME, gaps=[3], dims="row")
            observe("y", 0, ROW_TIME, dims="row")
        else:
            observe("long", z[ROW_TIME], ROW_TIME)
            observe("y", 0, TIME if case == "as many" else ROW_TIME)
    likelihood = Likelihood(model, ["z"])
    with pytest.raises(ValueError, match=r"'y'.*dims"):
        place_exact_rows(likelihood, likelihood.layouts[0], "unit")


@pytest.mark.filterwarnings("error:.*reads no state")
def test_a_series_that_lfo_cannot_score_is_not_passed_over_in_silence():
    def times(length, labels=None):
        with pm.Model(coords={"time": range(6), "own": labels or range(length)}) as model:
            observe("seen", walk(dims="time"), TIME, dims="time")
            observe("y", 0, range(length), dims=labels and "own")
        return list(times_of_exact_rows(Likelihood(model)))

    assert times(6, list("abcdef")) == [0] * 6
    with pytest.warns(UserWarning, match="'y' reads no state"):
        assert times(3) == [0] * 3
    with pytest.raises(ValueError, match="'y' has an unnamed axis"):
        times(6)
    months = pd.date_range("2020", periods=3, freq="MS")
    for labels in (months, months.values, months.date, months.to_period()):
        with pytest.raises(ValueError, match="'y' has dates along 'own'"):
            times(3, list(labels))


def test_lfo_and_the_group_terms_score_such_rows_where_they_belong():
    y, other = np.random.default_rng(1).normal(size=(2, 3, 8))
    is_shut = np.arange(8) % 3 == 1
    with pm.Model(coords={"town": list("abc"), "time": range(8)}) as model:
        pm.Normal("unread")
        x = walk(dims=("town", "time"), panel="town")
        pm.Normal("y", pt.switch(is_shut, 0, x), observed=y, dims=("town", "time"))
        pm.Normal("other", observed=other, dims=("town", "time"))
        fit = sample(model, 50, chains=1, tune=50)
        scores = lfo(fit, 2, draws=200, **QUIET).elpd_i
        terms = compute_group_log_likelihood(fit, **QUIET).log_likelihood["y"]
    cov = np.outer(~is_shut, ~is_shut) * (1 + np.minimum.outer(range(8), range(8))) + np.eye(8)
    prefixes = [stats.multivariate_normal.logpdf(y[:, :t], cov=cov[:t, :t]) for t in range(2, 9)]
    prefixes += stats.norm.logpdf(other).cumsum(axis=1).T[1:]
    np.testing.assert_allclose(scores, np.diff(prefixes.sum(axis=1)))
    np.testing.assert_allclose(terms[0, -1], prefixes[-1])
