"""Future rows as users hold them give what a clean array does."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import polars as pl
import pymc as pm
import pytest
from fits import sample

from pymc_pmmh import MarkovProcess, forecast
from pymc_pmmh.analysis.forecasting.future_times import Continuation, time_labels
from pymc_pmmh.analysis.forecasting.labelled_rows import rows_for

MONTHS = pd.date_range("2000-07", periods=24, freq="MS", name="date")
TABLE = pd.DataFrame({"u": np.arange(24.0), "v": 100.0 * np.arange(24), "note": "a"}, MONTHS)
WIDE = pd.DataFrame({"b": 0.5 * np.arange(24), "a": 0.0}, MONTHS).rename_axis(columns="town")
YEARS, DAYS = pd.Index(np.arange(1990, 2014)), pd.bdate_range("2001", periods=26).delete([3, 11])


@pytest.fixture(scope="module")
def run():
    with pm.Model(coords={"date": MONTHS[:6], "town": ["a", "b"]}) as model:
        u, v = pm.Data("u", TABLE.u[:6], dims="date"), pm.Data("v", TABLE.v[:6].to_numpy())
        w = pm.Data("w", np.zeros((2, 6)), dims=("town", "date"))
        x = MarkovProcess("x", pm.Normal.dist(), pm.Normal.dist, dims="date")
        pm.Normal("y", x + pm.Normal("level"), observed=np.zeros(6), dims="date")
        pm.Deterministic("total", u + v + w[1] + 0 * x, dims="date")
    idata = sample(model, 5, chains=1, tune=5)

    def run(data, **options):
        future = forecast(idata, 2, data=data, model=model, progressbar=False, **options)
        return list(future.predictions.total.values[0, 0])

    return run


@pytest.mark.parametrize(
    "data",
    [
        {"u": TABLE.u[::-1], "v": TABLE.v.to_xarray(), "w": WIDE},
        {"u": TABLE.u.reset_index(drop=True)[6:8], "v": [600, 700], "w": WIDE.T},
    ],
)
def test_rows_are_found_by_label(run, data):
    assert run(data) == [609, 710.5]


def test_frames_numbers_and_origins(run):
    for frame in (TABLE, TABLE.reset_index(), pl.DataFrame(TABLE.reset_index().to_dict("list"))):
        assert run(frame, origin="2000-08") == [202, 303]
    assert run(WIDE.stack().to_frame("w"), origin="2000-08") == [203, 304.5]
    assert run({"u": 1.0, "v": np.float64(2), "w": 4}) == [7, 7]
    with pytest.raises(ValueError, match=r"'u' in `data` has no row for 2001-01-01.*to_numpy"):
        run(TABLE.loc["2002":][:2])
    with pytest.raises(KeyError, match="has the columns"):
        run(TABLE[["note"]])


def rows(fitted, index):
    """The positions in an index of the three times that follow ten."""
    timeline = SimpleNamespace(times=np.arange(10.0)[None], length=10)
    layout = SimpleNamespace(time_lengths={"time": 10}, timeline=timeline)
    process = Continuation(layout, 9, np.array([[10.0, 11, 12]]))
    times = time_labels([process], {"time": tuple(fitted[:10])}, True)["time"]
    return list(np.arange(len(index))[rows_for("u", index, times, True)])


@pytest.mark.parametrize(
    ("fitted", "index"),
    [
        (MONTHS, MONTHS.to_period("M")),
        (MONTHS.to_period("M"), MONTHS + pd.Timedelta(days=14)),
        (MONTHS, MONTHS.strftime("%Y-%m-%d")),
        (MONTHS.date, pd.Index(MONTHS.date)),
        (MONTHS.tz_localize("Asia/Tokyo"), MONTHS),
        (MONTHS.tz_localize("Asia/Tokyo"), MONTHS.tz_localize("Asia/Tokyo").tz_convert("UTC")),
        (YEARS, YEARS),
        (YEARS, pd.RangeIndex(1990, 2014)),
        (range(24), pd.RangeIndex(24, name="day")),
        (1990 + np.arange(24) / 12, pd.Index((1990 + np.arange(24) / 12).round(4))),
        (pd.to_timedelta(range(24), "h"), pd.to_timedelta(range(24), "h")),
        (DAYS, DAYS),
        (DAYS.date, DAYS),
    ],
)
def test_each_kind_of_label(fitted, index):
    assert rows(fitted, index) == [10, 11, 12]
    assert rows(fitted, index[[12, 10, 11]]) == [1, 2, 0]
    with pytest.raises(ValueError, match=r"has no row for|lacks some"):
        rows(fitted, index[20:23])
    with pytest.raises(ValueError, match="several rows"):
        rows(fitted, index[[10, 10, 11, 12]])


@pytest.mark.parametrize(
    ("fitted", "index"),
    [
        (MONTHS, pd.RangeIndex(3)),
        (range(1, 11), pd.RangeIndex(10, 13)),
        (YEARS, pd.Index([10, 12, 14])),
        (YEARS, MONTHS[:3]),
        (MONTHS, pd.Index(["a", "b", "c"])),
        (list("abcdefghij"), MONTHS[:3]),
    ],
)
def test_other_labels_are_read_by_position(fitted, index):
    assert rows(fitted, index) == [0, 1, 2]
