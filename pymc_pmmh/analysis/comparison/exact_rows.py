"""The time, or the group, at which to score rows of data that read no latent value."""

import warnings
from collections.abc import Hashable

import numpy as np

from pymc_pmmh.analysis.placement import Axis, axes_of, places_by_axis
from pymc_pmmh.estimators.likelihood import Likelihood
from pymc_pmmh.model.layout import UNPLACED, Layout, Rows
from pymc_pmmh.model.parameters import end_to_end
from pymc_pmmh.model.structure import Structure
from pymc_pmmh.process.schedule import are_dates


def place_exact_rows(likelihood: Likelihood, layout: Layout, along: str) -> np.ndarray:
    """The `"time"` or `"unit"` of each exact row, or `UNPLACED` if its whole variable has none.

    A row belongs where the branch that it skips would read; or else at its label along the latent
    variable's dims; or else with the rows that have its index along some other axis.
    """
    structure, is_time = likelihood.structure, along == "time"
    place, dims = ("time", layout.time_dims) if is_time else ("group", layout.unit_dims)
    count = layout.timeline.length if is_time else layout.units
    tables = places_by_axis(structure, layout, along, count)
    suspect_lengths = {count, *map(len, tables.values())}
    places = [np.zeros(0, int)]
    for rows in likelihood.exact_terms.rows:
        owners = [own for own in likelihood.layouts if any(rows is r for r in own.masked_rows)]
        found = np.full(len(rows.flat), UNPLACED)
        if owners in ([], [layout]):
            axes, options = axes_of(structure, rows), [getattr(rows, along)]
            if all(dim in axes for dim in dims):
                lengths, indices = zip(*(axes[dim] for dim in dims), strict=True)
                options.append(np.ravel_multi_index(indices, lengths))
            options += [tables[key][axis.of_row] for key, axis in axes.items() if key in tables]
            if not owners and len(options) == 1 and _unnamed_lengths(axes) & suspect_lengths:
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
    for key, axis in axes_of(structure, rows).items() if rows.is_timeless.any() else ():
        is_time = key in layout.time_dims or _unnamed_lengths({key: axis}) == {
            layout.timeline.length
        }
        if is_time and axis.of_row[rows.is_timeless].any():
            raise ValueError(
                f"Rows of '{rows.term.name}' follow the times of {layout.name}, but read only an "
                "effect that has no time. Make that effect a named state that keeps its value."
            )


def _check_timeless(structure: Structure, rows: Rows) -> None:
    """Dates show that data lie in time. Without dims, nothing shows that they do not."""
    axes, name = axes_of(structure, rows), rows.term.name
    advice = "give it the time dim of the process, with NaN at the times that it lacks"
    for dim in axes:
        if are_dates(structure.model.coords.get(dim) or ()):
            raise ValueError(
                f"'{name}' has dates along '{dim}', but reads no state, so `lfo` cannot tell "
                f"which of its rows lie in the future: {advice}."
            )
    if _unnamed_lengths(axes):
        warnings.warn(
            f"'{name}' reads no state and has no time, so `lfo` conditions on all of it and scores "
            f"none. If that is right, give it a dim of its own. If it is a series, {advice}.",
            stacklevel=5,
        )


def _unnamed_lengths(axes: dict[Hashable, Axis]) -> set[int]:
    """The lengths, above one, of the axes that have no dim."""
    return {axis.length for key, axis in axes.items() if not isinstance(key, str)} - {1}
