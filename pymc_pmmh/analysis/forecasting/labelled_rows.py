"""Future rows as users hold them: in tables, and under labels that say which time each is for."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_pmmh.analysis.forecasting.future_times import TimeLabels


def columns_of(frame: Any, names: Collection[str], time_dims: Collection[str]) -> dict[str, Any]:
    """Those columns of a data frame that have these names. A column may hold its times."""
    if not isinstance(frame, pd.DataFrame):
        frame = pd.DataFrame({name: np.asarray(frame[name]) for name in frame.columns})
    if times := [dim for dim in time_dims if dim in frame and dim not in frame.index.names]:
        frame = frame.set_index(times[0], drop=False)
    if not (columns := {name: frame[name] for name in names if name in frame}):
        raise KeyError(
            f"`data` has the columns {list(frame)}, but the model's `pm.Data` are {list(names)}."
        )
    return columns


def as_labelled(
    given: Any, dims: Sequence[str | None], axis: int, coords: Mapping[str, Any]
) -> tuple[Any, pd.Index | None]:
    """The values with their other axes in the model's order, and any labels along `axis`."""
    if isinstance(given, pd.Series) and len(dims) > 1 and set(given.index.names) == set(dims):
        given = given.to_xarray()
    if isinstance(given, pd.DataFrame) and len(dims) == 2:
        others = list(coords.get(dims[1 - axis] or "") or ())
        if axis and (holds_any(given.index, others) or not holds_any(given.columns, others)):
            given = given.T
        given = given[others] if holds_any(given.columns, others) else given
        return (given.T if axis else given), given.index
    if isinstance(given, xr.DataArray) and given.ndim == len(dims):
        given = given.transpose(*dims) if set(given.dims) == set(dims) else given
        shared = (d for i, d in enumerate(dims) if d and i != axis and d in given.indexes)
        given = given.sel({dim: list(coords[dim]) for dim in shared if coords.get(dim)})
        return given, given.indexes.get(given.dims[axis])
    return given, given.index if isinstance(given, pd.Series) else None


def holds_any(index: pd.Index, labels: Sequence[Any] | None) -> bool:
    return not _is_plain(index) and bool(index.isin(labels or ()).any())


def rows_for(name: str, index: pd.Index, times: TimeLabels, may_skip: bool) -> np.ndarray | slice:
    """Where the forecast's times are in an index. All of it, if it holds no times of their kind."""
    if (alike := _alike(index, times.fitted, times.known)) is None:
        return slice(None)
    index, fitted, wanted = alike
    if unknown := times.periods - len(wanted):
        if not times.in_step:
            return slice(None)
        # The calendar is irregular, so only the rows themselves can tell which times come next.
        later = fitted[-1:].append(index[index > fitted[-1]].unique().sort_values()[:unknown])
        if len(later) <= unknown or (_gaps(later) > 1.5 * _gaps(fitted).max()).any():
            raise _refusal(name, f"lacks some of the {unknown} times that follow {fitted[-1]}")
        wanted = wanted.append(later[1:])
    if "f" in (index.dtype.kind, wanted.dtype.kind):  # Twelfths of a year, say, are rounded.
        slack = 0.01 * abs(_gaps(fitted.append(wanted).unique())).min()
        nearest = wanted[[abs(wanted - label).argmin() for label in index.fillna(np.inf)]]
        index = index.astype(float).where(~(abs(nearest - index.to_numpy()) < slack), nearest)
    if len(missing := wanted[~wanted.isin(index)]):
        raise _refusal(
            name,
            f"has no row for {missing[0]}. The forecast is for {wanted[0]} to {wanted[-1]}, and "
            f"the rows are for {index.min()} to {index.max()}",
        )
    rows = np.flatnonzero(index.isin(wanted))
    if (found := index[rows]).has_duplicates:
        raise _refusal(name, f"has several rows for {found[found.duplicated()][0]}")
    if len(rows) < len(index) and not may_skip:
        raise _refusal(name, "may be read at a lag or a lead, so it must hold the future rows only")
    return rows[found.get_indexer(wanted)]


def _refusal(name: str, reason: str) -> ValueError:
    return ValueError(
        f"'{name}' in `data` {reason}. It is read by its labels: to have it read by position, "
        "give `.to_numpy()`."
    )


def _gaps(labels: pd.Index) -> np.ndarray:
    return np.diff(labels.astype("int64") if isinstance(labels, pd.PeriodIndex) else labels.values)


def _is_plain(index: pd.Index) -> bool:
    """`set_index` makes a RangeIndex of years too, but gives it a name."""
    return isinstance(index, pd.RangeIndex) and index.name is None


def _are_row_numbers(index: pd.Index, fitted: pd.Index) -> bool:
    """Such as a slice or a filter of a table leaves. Years are too large to be taken for them."""
    if index.name is not None or index.dtype.kind == "f":
        return False
    if index.equals(pd.RangeIndex(len(index))):
        return True
    return bool(index.max() < fitted.min()) if fitted.min() > len(fitted) else _is_plain(index)


def _alike(index: pd.Index, fitted: pd.Index, wanted: pd.Index) -> Sequence[pd.Index] | None:
    """The three in one type, or None if the index is of another kind than the times."""
    if index.dtype.kind in "iuf" and fitted.dtype.kind in "iuf":
        return None if _are_row_numbers(index, fitted) else (index, fitted, wanted)
    if isinstance(fitted, pd.DatetimeIndex | pd.PeriodIndex):
        if index.inferred_type in ("date", "datetime", "string"):
            with suppress(ValueError):
                index = pd.to_datetime(index, format="ISO8601")
        three: Sequence[Any] = index, fitted, wanted
        if not isinstance(index, pd.DatetimeIndex | pd.PeriodIndex):
            return None
        if not all(getattr(own, "tz", None) for own in three):
            three = tuple(own.tz_localize(None) if hasattr(own, "tz") else own for own in three)
        else:
            three = index.tz_convert(fitted.tz), fitted, wanted
        if periods := [own for own in three if isinstance(own, pd.PeriodIndex)]:
            return [own.to_period(periods[0].freq) if hasattr(own, "tz") else own for own in three]
        return three
    if isinstance(index, pd.TimedeltaIndex) and isinstance(fitted, pd.TimedeltaIndex):
        return index, fitted, wanted
    return None
