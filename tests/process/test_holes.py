"""Dropped rows are taken as even steps, which a regular calendar should not be."""

import warnings

import pandas as pd
import pymc as pm
import pytest

from pymc_pmmh import MarkovProcess
from pymc_pmmh.model.structure import Structure


def dates(freq):
    return pd.date_range("2001-01-01", periods=12, freq=freq)


def declare(labels, **options):
    with pm.Model(coords={"date": labels}):
        MarkovProcess("x", 0.0, pm.Normal.dist, dims="date", **options)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (dates("MS"), "monthly, but goes from 2001-03-01 to 2001-06-01. 'x' takes these 3 months"),
        (dates("BME"), "monthly"),
        (dates("QE"), "quarterly"),
        (dates("YS"), "yearly"),
        (dates("W").tz_localize("Europe/Oslo"), "weekly"),
        (pd.Index(dates("W").date), "weekly"),
        (dates("MS").to_period("M"), "from 2001-03 to 2001-06"),
        (dates("YS").year, "from 2003 to 2006"),
    ],
)
def test_a_hole_is_named_unless_times_are_given(labels, message):
    with pytest.warns(UserWarning, match=f"{message}.*asfreq.*`times`") as caught:
        declare(labels.delete([3, 4]))
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        declare(labels)
        declare(labels.delete([3, 4]), times=range(10))


def test_irregular_calendars_are_even_steps():
    surveys = pd.Timestamp("2001") + pd.to_timedelta([0, 7, 14, 24, 31, 60], "D")
    with warnings.catch_warnings(action="error"):
        for labels in (dates("B").delete(3), dates("2W"), dates("6MS"), surveys, dates("W")[:1]):
            declare(labels)


def test_a_time_series_of_pymc_has_holes_too():
    with pm.Model(coords={"date": dates("MS").delete(3)}) as model:
        x = pm.GaussianRandomWalk("x", init_dist=pm.Normal.dist(), dims="date")
        pm.Normal("y", x, observed=range(11))
    with pytest.warns(UserWarning, match="2 months as one step"):
        Structure(model, "x", {})
