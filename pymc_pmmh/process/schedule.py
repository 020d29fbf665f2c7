"""When a process moves: its times, checked, and the substeps between them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pytensor.tensor as pt

MAX_STEPS = 10**7


class Clock(NamedTuple):
    """What a transition may ask for by name: one step's values, or those of all steps."""

    t: Any
    dt: Any
    index: Any  # type: ignore[assignment]
    unit: Any


def new_clock() -> Clock:
    return Clock(pt.dscalar("t"), pt.dscalar("dt"), pt.lscalar("index"), pt.lscalar("unit"))


class Schedule(NamedTuple):
    clock: Clock
    """Arrays with an entry for each call of the transition, the units one after another."""
    opens_gap: np.ndarray
    """Whether each call is the first since one of the process's `times`."""
    counts: np.ndarray
    """The number of calls in the gap that ends at each (unit, time)."""


def as_times(values: Any, name: str, argument: str) -> np.ndarray:
    """Floats from a list, column or masked array. Missing values become NaN."""
    if isinstance(values, list | tuple) and values and np.ndim(values[0]):
        rows = [as_times(row, name, argument) for row in values]
        width = max(map(len, rows))
        padded = [np.pad(row, (0, width - len(row)), constant_values=np.nan) for row in rows]
        return np.array(padded)
    array = np.asanyarray(values)
    if array.dtype == np.float32:  # Read 0.1 as 0.1, or rounding would add a substep.
        array = array.astype(str)
    try:
        if array.dtype.kind not in "mM":
            return np.ma.filled(array.astype(float), np.nan)
    except (TypeError, ValueError):
        pass
    raise TypeError(
        f"`{argument}` of '{name}' must be numbers, none missing: not dates, durations or text. "
        "Convert dates to a unit, as in `(dates - dates[0]) / pd.Timedelta('1D')`; the dates "
        "themselves can stay as the coordinate."
    )


def _count_substeps(times: np.ndarray, t0: np.ndarray, max_dt: float | None) -> np.ndarray:
    """The number of steps in the gap before each (unit, time), as floats that cannot overflow."""
    gaps = np.diff(times, prepend=t0[:, None])
    rounding = 1e-8 * gaps + 1e-15 * abs(times)
    return np.where(gaps > 0, np.maximum(np.ceil((gaps - rounding) / (max_dt or np.inf)), 1), 0)


def check_times(name: str, times: np.ndarray, t0: np.ndarray, max_dt: float | None) -> None:
    """Refuse missing or unsorted times, and too many steps. `times` has a row for each unit."""
    if not times.size:
        raise ValueError(f"'{name}' has no times: it needs at least one.")
    missing = ~np.isfinite(times)
    is_padding = np.isnan(times) & np.logical_and.accumulate(missing[:, ::-1], axis=1)[:, ::-1]
    if (missing & ~is_padding).any() or missing[:, 0].any() or missing[:, -1].all():
        raise ValueError(
            f"`times` of '{name}' holds NaN or infinity at position {np.argwhere(missing)[0, 1]}. "
            "Drop those rows. Only a panel's shorter series may end in NaN."
        )
    if len(wrong := np.argwhere(np.diff(times) <= 0)):
        unit, position = wrong[0]
        raise ValueError(
            f"`times` of '{name}' must be strictly increasing, but {times[unit, position]:g} is "
            f"followed by {times[unit, position + 1]:g}. Sort them and drop repeats: with `times, "
            "row_time = np.unique(times, return_inverse=True)`, observe `x[row_time]`."
        )
    if not (np.isfinite(t0) & (t0 <= times[:, 0])).all():
        raise ValueError(
            f"`t0` of '{name}' must be a number no later than the first time, "
            f"{times[:, 0].min():g}."
        )
    check_steps(name, _count_substeps(times, t0, max_dt).sum())


def are_dates(labels: Any) -> bool:
    """Periods and durations count too."""
    return pd.Index(labels).inferred_type.startswith(("date", "period", "timedelta"))


def check_labels(name: str, dim: str, coords: Mapping[str, Any], has_times: bool) -> None:
    """Refuse a time coordinate that does not increase: the process moves from row to row.

    Where the process has `times`, numbers may be mere labels, such as the week of the year.
    """
    labels = pd.Index(coords.get(dim) or ())
    is_dated = are_dates(labels)
    if not is_dated and (has_times or labels.dtype.kind not in "iuf"):
        return
    if len(wrong := np.flatnonzero(~(labels[1:] > labels[:-1]))):
        advice = "" if is_dated else " If these numbers are only labels, make them strings."
        raise ValueError(
            f"The coordinate '{dim}' is the time of '{name}' and must be strictly increasing, but "
            f"{labels[wrong[0]]} is followed by {labels[wrong[0] + 1]}. Sort the data by time, and "
            f"give each time once.{advice}"
        )


def check_steps(name: str, steps: float) -> None:
    if steps > MAX_STEPS:
        raise ValueError(
            f"'{name}' would take {steps:.3g} steps or substeps, and the limit is {MAX_STEPS:,}. "
            "Raise `max_dt`, and check that it is in the unit of `times`."
        )


def schedule(times: np.ndarray, t0: np.ndarray, max_dt: float | None) -> Schedule:
    """Cut each gap into equal substeps. `times` has a row, and `t0` an entry, for each unit."""
    counts = _count_substeps(times, t0, max_dt).astype(np.int64)
    gap, substep = substeps(counts)
    starts = np.column_stack([t0, times[:, :-1]]).ravel()[gap]
    dt = (times.ravel()[gap] - starts) / counts.ravel()[gap]
    unit, index = np.divmod(gap, times.shape[1])
    return Schedule(Clock(starts + substep * dt, dt, index, unit), substep == 0, counts)


def substeps(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each step, its gap as a flat index into `counts`, and its number within that gap."""
    gap = np.repeat(np.arange(counts.size), counts.ravel())
    return gap, np.arange(len(gap)) - (counts.cumsum() - counts.ravel())[gap]
