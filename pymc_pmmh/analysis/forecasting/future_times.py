"""The times that a forecast keeps, and their labels."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from pymc_pmmh.analysis.fits.fit import Fit
from pymc_pmmh.estimators.likelihood import check_count
from pymc_pmmh.model.layout import Layout
from pymc_pmmh.process.schedule import as_times


class Continuation(NamedTuple):
    """A process, and the later `times` at which to keep its state, with a row for each unit."""

    layout: Layout
    start: int
    """The position of the origin in its path."""
    times: np.ndarray


class TimeLabels(NamedTuple):
    """The labels of a time dim, by which future rows of data are found."""

    fitted: pd.Index
    future: Any
    """Those that the forecast gets, which may be guesses, or mere positions."""
    known: pd.Index
    """The first of those, as far as they are sure to be what the coordinate would have."""
    in_step: bool
    """Whether the forecast goes on in the steps of the fit."""

    @property
    def periods(self) -> int:
        return len(self.future)


def continuations(
    fit: Fit, origin: Any, periods: int | None, times: Any
) -> tuple[list[Continuation], int]:
    """Each with its origin and future times, and the number of fitted times after the origin."""
    processes = []
    for layout in fit.likelihood.processes:
        start = _origin_position(fit.labels(layout.time_dim, layout.timeline.length), origin)
        for dim, length in layout.time_lengths.items():
            if layout.timeline.length - length > start:
                raise ValueError(f"`origin` must be no earlier than the first time of '{dim}'.")
        processes.append(Continuation(layout, start, _future_times(layout, start, periods, times)))
    backs = {own.layout.timeline.length - 1 - own.start for own in processes}
    if len(backs) > 1:
        raise ValueError("For an `origin`, the processes must have the same times after it.")
    return processes, backs.pop()


def _origin_position(labels: pd.Index, origin: Any) -> int:
    if origin is None:
        return len(labels) - 1
    with suppress(KeyError, TypeError, ValueError, pd.errors.InvalidIndexError):
        label = origin.values[()] if isinstance(origin, xr.DataArray) else origin
        if labels.inferred_type in ("date", "datetime", "datetime64"):
            labels, label = pd.DatetimeIndex(labels), pd.Timestamp(label)
        positions = np.atleast_1d(np.arange(len(labels))[labels.get_loc(label)])
        if len(positions) == 1:
            return int(positions[0])
    raise ValueError(
        f"`origin` must be the label of one fitted time, from {labels[0]} to {labels[-1]}, but is "
        f"{origin!r}."
    )


def _future_times(process: Layout, start: int, periods: int | None, times: Any) -> np.ndarray:
    """The times after the position `start` at which to keep the state, with a row for each unit."""
    past = process.timeline.times
    if periods is None:
        future = np.atleast_1d(as_times(times, process.name.strip("'"), "times"))
        if not (future[..., 0] > (last := np.nanmax(past[:, : start + 1], axis=1))).all():
            origin = "last time" if start + 1 == past.shape[1] else "origin"
            raise ValueError(
                f"`times` must begin after the {origin} of {process.name}, {last.max():g}."
            )
        return np.broadcast_to(future, (len(past), future.shape[-1]))
    periods, rows = check_count(periods, "periods", 10**6), []
    for row in (row[~np.isnan(row)] for row in past):
        fitted = row[start + 1 :][:periods]
        later = _next_labels(row, periods - len(fitted)) if len(fitted) < periods else []
        if later is None:
            raise ValueError(
                f"The times of {process.name} are uneven, so give `times` in place of `periods`."
            )
        rows.append(np.r_[fitted, later])
    return np.array(rows)


def leaves_the_fitted_times(past: np.ndarray, start: int, future: np.ndarray) -> bool:
    """Whether a position after the origin stands for another time than it did in the fit."""
    fitted = past[:, start + 1 :][:, : future.shape[1]]
    return not (np.isclose(fitted, future[:, : fitted.shape[1]], 1e-14, 0) | np.isnan(fitted)).all()


def time_labels(
    processes: Sequence[Continuation], coords: Mapping[str, Any], regular: bool
) -> dict[str, TimeLabels]:
    found = {}
    for layout, start, times in processes:
        for dim, length in layout.time_lengths.items():
            past, labels = layout.timeline.times[:, -length:], coords.get(dim)
            own_start = start + length - layout.timeline.length
            future = future_labels(labels, past, own_start, times, regular)
            fitted = _as_index(labels or ())
            found[dim] = TimeLabels(fitted, future, _known(fitted, past[0], future), regular)
    return found


def _known(fitted: pd.Index, past: np.ndarray, future: Any) -> pd.Index:
    if not len(fitted):
        return fitted
    if np.array_equal(fitted, past):
        return pd.Index(future)
    sure, count = set(fitted), len(future)
    if _dates_at(fitted, past, past) is not None and _as_index(future).dtype.kind == "M":
        return _as_index(future)
    has_holidays = fitted.dtype.kind == "M" and not pd.DatetimeIndex(fitted, freq="infer").freq
    if not has_holidays and (later := _next_labels(fitted, count)) is not None:
        sure.update(later)
    known = list(takewhile(sure.__contains__, _as_index(future)))
    return _as_index(known) if known else fitted[:0]


def _as_index(labels: Any) -> pd.Index:
    index = pd.Index(list(labels))
    return pd.DatetimeIndex(index) if index.inferred_type in ("date", "datetime") else index


def future_labels(
    labels: Any, past: np.ndarray, start: int, future: np.ndarray, regular: bool
) -> Any:
    """Labels for the times after the origin: the fitted ones, as far as those go."""
    count = future.shape[1]
    if labels is None:
        return start + 1 + np.arange(count)
    if leaves_the_fitted_times(past, start, future):
        return _later_labels(labels[: start + 1], past[:, : start + 1], future, False)
    fitted = list(labels[start + 1 :][:count])
    if len(fitted) == count:
        return fitted
    later = _later_labels(labels, past, future[:, len(fitted) :], regular)
    if fitted and pd.Index(fitted).inferred_type == "date":
        fitted = list(pd.DatetimeIndex(fitted))
    return [*fitted, *(map(str, later) if fitted and isinstance(fitted[0], str) else later)]


def _later_labels(labels: Any, past: np.ndarray, future: np.ndarray, regular: bool) -> Any:
    """The coordinate continued, or else the future times or their positions.

    `regular` says that the future times go on in the even steps of the past ones.
    """
    count = future.shape[1]
    positions = past.shape[1] + np.arange(count)
    steps = _next_labels(past[0], count)
    shared = (future == future[0]).all()
    in_step = regular or (steps is not None and np.allclose(steps, future[0]))
    if in_step and (continued := _next_labels(labels, count)) is not None:
        return continued
    if shared and (dates := _dates_at(labels, past[0], future[0])) is not None:
        return dates
    own_clock = np.array_equal(labels, past[0])
    return future[0] if own_clock or (shared and future[0, 0] > np.nanmax(past)) else positions


def _next_labels(labels: Sequence[Any], count: int) -> Any:
    """The next labels of regular dates, periods, durations or numbers, or else None."""
    index = _as_index(labels)
    if isinstance(index, pd.PeriodIndex):
        return pd.period_range(index[-1], periods=count + 1)[1:]
    if isinstance(index, pd.DatetimeIndex):
        step = pd.DatetimeIndex(index, freq="infer").freq
        if step is None and _are_trading_days(index):
            step = pd.offsets.BusinessDay()
        return step and pd.date_range(index[-1], periods=count + 1, freq=step)[1:]
    if isinstance(index, pd.TimedeltaIndex) and len(steps := index.diff()[1:].unique()) == 1:
        return index[-1] + steps[0] * pd.RangeIndex(1, count + 1)
    if index.dtype.kind not in "iuf":
        return None
    gaps = np.diff(index) if len(index) > 1 else np.ones(1, int)
    step = gaps[-1] if index.dtype.kind != "f" else gaps.mean()
    if not np.allclose(gaps, step, rtol=1e-4):
        return None
    return index[-1] + step * np.arange(1, count + 1)


def _are_trading_days(dates: pd.DatetimeIndex) -> bool:
    """Whether these are weekdays in order, but for a few holidays."""
    weekdays = pd.bdate_range(dates[0], dates[-1], normalize=False)
    return bool(dates.isin(weekdays).all()) and 5 < 0.85 * len(weekdays) <= len(dates)


def _dates_at(labels: Sequence[Any], past: np.ndarray, future: np.ndarray) -> Any:
    """The dates of future times, or None unless the labels are dates that the times count from."""
    dates = pd.Index(list(labels))
    if not isinstance(dates, pd.DatetimeIndex) or len(dates) < 2:
        return None
    seconds = np.asarray((dates - dates[0]).total_seconds())
    unit = seconds[-1] / (past[-1] - past[0])
    if not np.allclose(seconds, unit * (past - past[0])):
        return None
    return dates[-1] + pd.to_timedelta(np.round(unit * (future - past[-1]), 3), "s")
