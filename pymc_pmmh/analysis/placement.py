"""The time, or the group, of rows of data that read no latent value."""

import warnings
from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt

from pymc_pmmh.analysis.forecasting.future_times import time_dims
from pymc_pmmh.estimators.likelihood import Likelihood
from pymc_pmmh.model.layout import Layout, Rows
from pymc_pmmh.model.observations import Term
from pymc_pmmh.model.parameters import end_to_end
from pymc_pmmh.model.structure import Structure
from pymc_pmmh.process.graphs import rebuild
from pymc_pmmh.process.schedule import are_dates

UNPLACED = -1


class Axis(NamedTuple):
    length: int
    of_row: np.ndarray


def place_exact_rows(likelihood: Likelihood, layout: Layout, along: str) -> np.ndarray:
    """The `"time"` or `"unit"` of each exact row, or `UNPLACED` if its whole variable has none.

    A row belongs where the branch that it skips would read; or else at its label along the latent
    variable's dims; or else with the rows that have its index along some other axis.
    """
    structure, is_time = likelihood.structure, along == "time"
    place, dims = ("time", layout.time_dims) if is_time else ("group", layout.unit_dims)
    count = layout.timeline.length if is_time else layout.units
    tables = _places_by_axis(structure, layout, along, count)
    suspect_lengths = {count, *map(len, tables.values())}
    places = [np.zeros(0, int)]
    for rows in likelihood.exact_terms.rows:
        owners = [own for own in likelihood.layouts if any(rows is r for r in own.masked_rows)]
        found = np.full(len(rows.flat), UNPLACED)
        if owners in ([], [layout]):
            axes, options = _axes(structure, rows), [getattr(rows, along)]
            if all(dim in axes for dim in dims):
                lengths, indices = zip(*(axes[dim] for dim in dims), strict=True)
                options.append(np.ravel_multi_index(indices, lengths))
            options += [tables[key][axis.of_row] for key, axis in axes.items() if key in tables]
            if not owners and len(options) == 1 and _unnamed(axes) & suspect_lengths:
                raise ValueError(
                    f"'{rows.term.name}' has an unnamed axis that may or may not follow the "
                    f"{place}s of {layout.name}. Give it `dims`: those of the data that read "
                    f"{layout.name} if it does, and a dim of its own if not."
                )
            for option in options:
                found = np.where(found == UNPLACED, option, found)
            if (found == UNPLACED).any() and (owners or len(options) > 1):
                raise ValueError(
                    f"Some rows of '{rows.term.name}' read no value of {layout.name}, so they have "
                    f"no {place}. Give it the dims {dims}, or observe those rows in a variable of "
                    "their own."
                )
        places.append(found)
    return np.concatenate(places)


def times_of_exact_rows(likelihood: Likelihood) -> np.ndarray:
    """The time from which each exact row is known. Data that lie outside time are known at once."""
    structure, exact_rows = likelihood.structure, likelihood.exact_terms.rows
    times = np.max([place_exact_rows(likelihood, own, "time") for own in likelihood.processes], 0)
    for rows, span in zip(exact_rows, end_to_end(len(r.flat) for r in exact_rows), strict=True):
        if any(rows.term is term for term in structure.exact_terms) and times[span][0] == UNPLACED:
            _check_timeless(structure, rows)
    for layout in likelihood.processes:
        for rows in layout.rows:
            _check_kept_effects(structure, layout, rows)
    return times.clip(0)


def _check_kept_effects(structure: Structure, layout: Layout, rows: Rows) -> None:
    """Rows that read only a series' own effects count from its start, so must not lie in time."""
    for key, axis in _axes(structure, rows).items() if rows.is_timeless.any() else ():
        is_time = key in layout.time_dims or _unnamed({key: axis}) == {layout.timeline.length}
        if is_time and axis.of_row[rows.is_timeless].any():
            raise ValueError(
                f"Rows of '{rows.term.name}' follow the times of {layout.name}, but read only an "
                "effect that has no time. Make that effect a named state that keeps its value."
            )


def time_axis(
    likelihood: Likelihood, name: str, shape: tuple[int, ...]
) -> tuple[int, np.ndarray] | None:
    """The axis along which a variable follows time, and the time of each position, if one does."""
    structure = likelihood.structure
    dims = structure.model.named_vars_to_dims.get(name) or [None] * len(shape)
    for process in likelihood.processes:
        for axis in (axis for axis, dim in enumerate(dims) if dim in time_dims(process)):
            return axis, np.arange(-shape[axis], 0) + process.timeline.length
    for process in likelihood.processes:
        tables = _places_by_axis(structure, process, "time", process.timeline.length)
        terms = [rows.term for rows in process.rows if rows.term.name == name]
        for axis, dim in enumerate(dims):
            for key in [dim, *((id(term), axis) for term in terms)]:
                if key in tables:
                    return axis, tables[key]
    return None


def _check_timeless(structure: Structure, rows: Rows) -> None:
    """Dates show that data lie in time. Without dims, nothing shows that they do not."""
    axes, name = _axes(structure, rows), rows.term.name
    advice = "give it the time dim of the process, with NaN at the times that it lacks"
    for dim in axes:
        if are_dates(structure.model.coords.get(dim) or ()):
            raise ValueError(
                f"'{name}' has dates along '{dim}', but reads no state, so `lfo` cannot tell "
                f"which of its rows lie in the future: {advice}."
            )
    if _unnamed(axes):
        warnings.warn(
            f"'{name}' reads no state and has no time, so `lfo` conditions on all of it and scores "
            f"none. If that is right, give it a dim of its own. If it is a series, {advice}.",
            stacklevel=5,
        )


def _unnamed(axes: dict[Hashable, Axis]) -> set[int]:
    """The lengths, above one, of the axes that have no dim."""
    return {axis.length for key, axis in axes.items() if not isinstance(key, str)} - {1}


def _places_by_axis(
    structure: Structure, layout: Layout, along: str, count: int
) -> dict[Hashable, np.ndarray]:
    """The place of each index, for those axes whose index fixes the place that a row reads."""
    known = defaultdict(list)
    for rows in (*layout.rows, *layout.masked_rows):
        places = getattr(rows, along)
        for key, (length, index) in _axes(structure, rows).items():
            known[key, length].append(np.stack([index, places])[:, places != UNPLACED])
    tables = {}
    for (key, length), pairs in known.items():
        index, places = np.hstack(pairs)
        table = np.full(length, UNPLACED)
        if len(shifts := np.unique(places - index)) == 1 and length + min(shifts[0], 0) <= count:
            table = (np.arange(length) + shifts).clip(0, count - 1)
        table[index] = places
        if len(set(places)) > 1 and (table[index] == places).all():
            tables[key] = table
    return tables


def _axes(structure: Structure, rows: Rows) -> dict[Hashable, Axis]:
    """The axes of a variable, by dim. One without a dim has a key that no other variable shares."""
    name, numbers = rows.term.name, row_numbers(structure, rows.term)
    dims = structure.model.named_vars_to_dims.get(name) or [None] * numbers.ndim
    indices = np.argwhere(numbers >= 0)[np.argsort(numbers[numbers >= 0])][rows.flat]
    return {
        dim or (id(rows.term), axis): Axis(length, indices[:, axis])
        for axis, (dim, length) in enumerate(zip(dims, numbers.shape, strict=False))
    }


def row_numbers(structure: Structure, term: Term) -> np.ndarray:
    """The flat index of each row, in the shape that the user declared. A gap is -1."""
    model, trial = structure.model, structure.trial
    shape = trial.shape(term.logp)
    numbers = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    observed, imputed = (model.named_vars.get(f"{term.name}_{kind}observed") for kind in ("", "un"))
    if imputed is None or trial.shape(structure.placeholders[observed]) != shape:
        return numbers
    # PyMC has packed the data of a variable with gaps into a vector.
    gaps = np.full(trial.shape(structure.placeholders[imputed]), -1, imputed.dtype)
    numbered = {observed: pt.as_tensor(numbers.astype(observed.dtype)), imputed: pt.as_tensor(gaps)}
    [whole] = rebuild([model[term.name]], structure.placeholders | numbered)
    return np.asarray(trial[whole], int)
