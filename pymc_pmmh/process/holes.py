"""Rows that were dropped from a regular calendar, over which a process would take a single step."""

import warnings
from typing import Any

import numpy as np
import pandas as pd

CALENDARS = {
    "year": (365.25, 4.5),
    "quarter": (91.31, 4.5),
    "month": (30.44, 4.5),
    "week": (7, 1.1),
}
"""The days in a step, and by how many a gap may be off, as between the last weekdays of months."""


def warn_of_holes(name: str, dim: str, coordinate: Any, takes_times: bool = True) -> None:
    """Daily dates are left alone: trading days and the like are rightly taken as even steps."""
    labels = pd.Index(coordinate or ())
    gaps = _gaps_in_days(labels)
    for unit, (days, slack) in CALENDARS.items():
        steps = np.round(gaps / days).astype(int)
        holes = np.flatnonzero(steps > 1)
        is_regular = (steps > 0).all() and (abs(gaps - steps * days) <= slack).all()
        if len(holes) and is_regular and np.bincount(steps).argmax() == 1:
            before, after = (str(labels[holes[0] + i]).removesuffix(" 00:00:00") for i in (0, 1))
            count = f" (the first of {len(holes)} gaps)" if len(holes) > 1 else ""
            advice = " Or give `times`: `range(len(dates))` if even steps are meant." * takes_times
            warnings.warn(
                f"The coordinate '{dim}' is {unit}ly, but goes from {before} to {after}{count}. "
                f"'{name}' takes these {steps[holes[0]]} {unit}s as one step. Keep a row for each "
                f"{unit}, with NaN for missing data, as `df.asfreq` or `df.reindex` do.{advice}",
                stacklevel=3,
            )
            return


def _gaps_in_days(labels: pd.Index) -> np.ndarray:
    """Between dates, periods or whole numbers that look like years. Other labels have none."""
    if isinstance(labels, pd.PeriodIndex):
        labels = labels.to_timestamp()
    if labels.inferred_type.startswith("date"):
        return np.asarray(pd.to_datetime(labels, utc=True).diff()[1:] / pd.Timedelta(days=1))
    if labels.dtype.kind in "iuf" and labels.isin(range(1500, 2200)).all():
        return 365.25 * np.diff(labels)
    return np.zeros(0)
