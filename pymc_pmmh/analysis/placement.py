"""Which axes of a variable follow the times, or the groups, of the latent variables."""

from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from pymc_pmmh.analysis.observed import unpacked
from pymc_pmmh.estimators.likelihood import Likelihood
from pymc_pmmh.model.layout import UNPLACED, Layout, Rows
from pymc_pmmh.model.observations import Term
from pymc_pmmh.model.structure import Structure


class Axis(NamedTuple):
    length: int
    of_row: np.ndarray


def time_axis(
    likelihood: Likelihood, name: str, shape: tuple[int, ...]
) -> tuple[int, np.ndarray] | None:
    """The axis along which a variable follows time, and the time of each position, if one does."""
    structure = likelihood.structure
    dims = structure.model.named_vars_to_dims.get(name) or [None] * len(shape)
    for process in likelihood.processes:
        for axis in (axis for axis, dim in enumerate(dims) if dim in process.time_lengths):
            return axis, np.arange(-shape[axis], 0) + process.timeline.length
    for process in likelihood.processes:
        tables = places_by_axis(structure, process, "time", process.timeline.length)
        terms = [rows.term for rows in process.rows if rows.term.name == name]
        for axis, dim in enumerate(dims):
            for key in [dim, *((id(term), axis) for term in terms)]:
                if key in tables:
                    return axis, tables[key]
    return None


def places_by_axis(
    structure: Structure, layout: Layout, along: str, count: int
) -> dict[Hashable, np.ndarray]:
    """The place of each index, for those axes whose index fixes the place that a row reads."""
    known = defaultdict(list)
    for rows in (*layout.rows, *layout.masked_rows):
        places = getattr(rows, along)
        for key, (length, index) in axes_of(structure, rows).items():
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


def axes_of(structure: Structure, rows: Rows) -> dict[Hashable, Axis]:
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
    if f"{term.name}_unobserved" in model.named_vars:
        packed = structure.placeholders[model[f"{term.name}_observed"]]
        if trial.shape(packed) == shape:
            return unpacked(structure, term.name, numbers)
    return numbers
