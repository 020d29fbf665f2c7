"""The future rows that a user gives for a model's `pm.Data`: none missing, and none ignored."""

import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors, graph_inputs
from pytensor.tensor.sharedvar import TensorSharedVariable

from pymc_pmmh.analysis.forecasting.carried import Carried
from pymc_pmmh.analysis.forecasting.future_model import FutureModel
from pymc_pmmh.analysis.forecasting.future_times import TimeLabels
from pymc_pmmh.analysis.forecasting.labelled_rows import as_labelled, columns_of, rows_for
from pymc_pmmh.analysis.forecasting.readers import RefusedError
from pymc_pmmh.process.values import Values

type Rows = dict[Variable, np.ndarray]
"""The future rows of each `pm.Data`, along its first axis."""


class FutureData:
    """Joins future rows to a model's data.

    Future rows of a series take the place of any fitted ones after the origin.
    """

    def __init__(self, future: FutureModel) -> None:
        self.future, self.time_lengths, self.periods = future, future.time_lengths, future.periods
        self.model, self.extra = future.structure.model, future.extra
        self.fed: dict[Variable, int] = {}
        """The data that take the forecast's own draws, each with its axis of time."""

    @property
    def past(self) -> Rows:
        data = (v for v in self.model.data_vars if v.ndim)
        return {v: np.moveaxis(Values({})[v], self._axis(v), 0) for v in data}

    def _dims(self, variable: Variable) -> tuple[str | None, ...]:
        return self.model.named_vars_to_dims.get(variable.name) or (None,) * variable.ndim

    def _axis(self, variable: Variable) -> int:
        """The axis that grows: that of time, or else the first."""
        timed = (i for i, dim in enumerate(self._dims(variable)) if dim in self.time_lengths)
        return self.fed.get(variable, next(timed, 0))

    def _dim(self, variable: Variable) -> str | None:
        return self._dims(variable)[self._axis(variable)]

    def _back(self, variable: Variable) -> int:
        """How many fitted rows lie after the origin. Data that are no series only grow."""
        dim = self._dim(variable)
        is_series = dim in self.time_lengths or (dim is None and self._time_dim(variable))
        return self.future.back * bool(is_series or self._is_observed(variable))

    def _is_observed(self, variable: Variable) -> bool:
        return variable in ancestors(self.model.rvs_to_values.values())

    def _time_dim(self, variable: Variable) -> str | None:
        """The time that a variable follows. Read at a lag or a lead, it may be a row off."""
        dim, coords = self._dim(variable), self.model.coords
        if dim in self.time_lengths:
            return dim
        if labels := coords.get(dim):
            ends = (own for own in self.time_lengths if (coords.get(own) or ())[-1:] == labels[-1:])
            return next(ends, None)
        off = {own: abs(len(self.past[variable]) - n) for own, n in self.time_lengths.items()}
        return min((own for own in off if off[own] <= 1), key=off.__getitem__, default=None)

    def _columns(self, frame: Any) -> dict[str, Any]:
        columns = columns_of(frame, [v.name for v in self.past], self.time_lengths)
        if observed := [name for name in columns if self._is_observed(self.model[name])]:
            warnings.warn(
                f"`data` has columns for {observed}, which are observed. The forecast reads them "
                "in place of its own draws: drop them, unless they are known in advance.",
                stacklevel=4,
            )
        return columns

    def _values(
        self, variable: Variable, given: Any, times: Mapping[str, TimeLabels]
    ) -> np.ndarray:
        """What was given for a variable, as an array with the forecast's times in order."""
        past, axis, time = self.past[variable], self._axis(variable), self._time_dim(variable)
        given, index = as_labelled(given, self._dims(variable), axis, self.model.coords)
        values = np.ma.filled(np.ma.asarray(given, float), np.nan)
        if time and not values.ndim:
            return np.moveaxis(np.full((self.periods, *past.shape[1:]), values), 0, axis)
        if index is None or index.empty or not time or values.ndim != past.ndim:
            return values
        is_aligned = bool(self.model.coords.get(self._dim(variable)))
        is_aligned |= len(past) == self.time_lengths[time]
        rows = rows_for(variable.name, index, times[time], may_skip=is_aligned)
        return values[(slice(None),) * axis + (rows,)]

    def read(self, data: Any, times: Mapping[str, TimeLabels]) -> Rows:
        """The argument `data` of `forecast`, checked."""
        rows = {}
        for name, given in (self._columns(data) if hasattr(data, "columns") else data).items():
            if (variable := self.model.named_vars.get(name)) not in self.past:
                known = [v.name for v in self.past]
                raise KeyError(f"`data` names '{name}', but the model's `pm.Data` are {known}.")
            past, dims, axis = self.past[variable], self._dims(variable), self._axis(variable)
            future = self._values(variable, given, times)
            if future.ndim != past.ndim or np.moveaxis(future, axis, 0).shape[1:] != past.shape[1:]:
                raise ValueError(
                    f"`data` must hold future rows of '{name}', whose shape is "
                    f"{Values({}).shape(variable)}, but has shape {future.shape}."
                )
            if np.isnan(future).any() or (past.dtype.kind != "f" and (future % 1).any()):
                raise ValueError(
                    f"The future rows of '{name}' must be of type {past.dtype}, with none missing."
                )
            if dims[axis] in self.time_lengths and future.shape[axis] != self.periods:
                raise ValueError(
                    f"'{name}' must have {self.periods} rows along '{dims[axis]}' in `data`, the "
                    f"future ones only, but has {future.shape[axis]}."
                )
            rows[variable] = np.moveaxis(future, axis, 0).astype(past.dtype)
        return rows

    def _constant(self, variable: Variable, rows: np.ndarray) -> Variable:
        return pt.as_tensor(np.moveaxis(rows, 0, self._axis(variable)).copy())

    def longer(self, rows: Rows) -> dict[Variable, Variable]:
        """What takes the place of each `pm.Data` that grows, and of the length of its dim."""
        lengths = {dim: length + self.extra for dim, length in self.time_lengths.items()}
        longer = {}
        later = {v: future[self._back(v) :] for v, future in rows.items()}
        later |= {v: self.past[v][[-1] * self.extra] for v in self.fed}
        for variable, future in later.items():
            whole = np.concatenate([self.past[variable], future])
            longer[variable] = self._constant(variable, whole)
            lengths.setdefault(self._dim(variable) or "", len(whole))
        return longer | {
            length: pt.as_tensor(np.int64(lengths[dim]))
            for dim, length in self.model.dim_lengths.items()
            if dim in lengths
        }

    def carried(self, rows: Rows) -> Carried:
        """The graphs of the forecast. It raises if rows are lacking, or would be ignored."""
        try:
            carried = self._attempt(rows)
        except RefusedError:
            raise
        except ValueError as error:
            if not (lacking := self._lacking(rows)):
                raise
            needs = [f"{count} of '{v.name}'" for v, count in lacking.items()]
            raise ValueError(
                "The forecast reads past the end of a `pm.Data`. It needs future rows in `data`: "
                f"{' and '.join(needs)}."
            ) from error
        read = set(ancestors(carried.graphs))
        for variable, future in rows.items():
            if self._back(variable):
                is_unread = carried.data[variable] not in read
            else:
                is_unread = self._is_same(carried, {v: rows[v] for v in rows if v is not variable})
            if is_unread:
                raise ValueError(
                    f"Nothing in the forecast reads the future rows of '{variable.name}'. Check "
                    "how the model reads it, or else leave it out of `data`."
                )
            # Given the whole series, a transition would take its past for the future.
            by_time = len(self.past[variable]) in self.time_lengths.values()
            fewer = rows | {variable: future[: self.periods]}
            if (
                by_time
                and len(future) > self.periods
                and (self._back(variable) or self._is_same(carried, fewer))
            ):
                raise ValueError(
                    f"'{variable.name}' must have {self.periods} rows in `data`, the future ones "
                    f"only. Nothing reads the other {len(future) - self.periods}."
                )
        return carried.replaced(self._rewritten(carried, rows))

    def _rewritten(self, carried: Carried, rows: Rows) -> dict[Variable, Variable]:
        """The data with the given rows in place of fitted ones, once the past has been checked."""
        rewritten = {}
        for variable, future in rows.items():
            if back := self._back(variable):
                if len(future) < min(back, self.periods):
                    raise ValueError(
                        f"'{variable.name}' must have {self.periods} rows in `data`, those after "
                        f"the origin, but has {len(future)}."
                    )
                past = self.past[variable]
                whole = np.concatenate([past[:-back], future, past[-back:][len(future) :]])
                rewritten[carried.data[variable]] = self._constant(variable, whole)
        return rewritten

    def check_all_given(self, carried: Carried, rows: Rows) -> None:
        """Refuse to read a fitted series by position, where positions now stand for other times."""
        given = {carried.data[v] for v in (*rows, *self.fed)}
        for root in graph_inputs(carried.graphs):
            if isinstance(root, pt.TensorConstant | TensorSharedVariable) and root not in given:
                gaps = np.subtract.outer(np.shape(Values({})[root]), [*self.time_lengths.values()])
                if (abs(gaps) <= 1).any():
                    name = f"'{root.name}'" if root.name else "a covariate"
                    raise ValueError(
                        "`times` differ from the fitted times after the origin, for which the "
                        f"model has {name}. Give `periods`, or else each covariate as a `pm.Data` "
                        "with its rows in `data`."
                    )

    def _attempt(self, rows: Rows) -> Carried:
        timed = {v for v in self.past if v in rows or self._dim(v) in self.time_lengths}
        return self.future.carried(self.longer(rows), timed)

    def _is_same(self, carried: Carried, rows: Rows) -> bool:
        """Whether other rows give the same forecast."""
        try:
            other = self._attempt(rows)
        except ValueError:
            return False
        same = map(partial(np.array_equal, equal_nan=True), carried.values, other.values)
        return len(carried.values) == len(other.values) and all(same)

    def _lacking(self, rows: Rows) -> dict[Variable, int]:
        """How many future rows each `pm.Data` needs, of those that have too few.

        It makes up rows for all data that may need some, and sees which it cannot do without.
        """
        growth = {len(self.past[v]): len(future) for v, future in rows.items()}
        growth |= dict.fromkeys(self.time_lengths.values(), self.periods)
        wanted = {}
        for variable, past in self.past.items():
            # A series that is read at a lag or a lead may be a row shorter, or longer.
            is_series = self._dim(variable) is None and len(past) + 1 >= min(
                self.time_lengths.values()
            )
            count = growth.get(len(past), self.periods * is_series)
            if count > len(rows.get(variable, ())) and variable not in self.fed:
                wanted[variable] = count

        def fits(counts: Mapping[Variable, int]) -> bool:
            try:
                self._attempt(rows | {v: self.past[v][[-1] * n] for v, n in counts.items()})
            except ValueError as error:
                return isinstance(error, RefusedError)
            return True

        if not fits(wanted):
            return {}
        return {
            variable: count
            for variable, count in wanted.items()
            if not fits({v: n for v, n in wanted.items() if v is not variable})
        }
