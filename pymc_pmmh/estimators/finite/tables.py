"""Laying out the tables of transition probabilities and of densities.

A particle filter calls a kernel for one row and many particles. Here a kernel is called for one
*item*, a branch or a state, and many rows, so that it is vectorised however few the states are.
Rows that are alike are computed once. Steps are taken in *windows*, whose tables are small.
"""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from pymc_pmmh.compiler.codegen import BLOCKS
from pymc_pmmh.compiler.environment import Environment
from pymc_pmmh.compiler.expressions import ARITHMETIC, Expr, Level, load, ordered, transform
from pymc_pmmh.compiler.program import Outputs, Program
from pymc_pmmh.compiler.sharing import made_alike
from pymc_pmmh.estimators.finite.passes import CARRIED, FEW, FIRST, ORIGIN, Job
from pymc_pmmh.estimators.finite.reachable import INVALID, Kind, distinct_rows
from pymc_pmmh.model.layout import Layout
from pymc_pmmh.numerics.native import VECTOR

WINDOW = 2**20
"""About how many floats a window's tables hold. Ctrl-C is heard between windows."""


def _turned(value: Expr) -> tuple[list[np.ndarray], Outputs, Outputs]:
    """An expression's columns, and two kernels that read those in the frame and an item in `row`.

    The first computes what depends on the columns but not on the item.
    """
    nodes = ordered([value])
    columns = [node for node in nodes if node.op == "column"]
    read = (arg for node in nodes if node.level == Level.PARTICLE for arg in node.args)
    shared = {arg.key: arg for arg in read if arg.level == Level.ROW and not arg.known}
    rows = {node.key: row for row, node in enumerate([*columns, *shared.values()])}

    def turn(stored: int, node: Expr, args: list[Expr]) -> Expr | None:
        if rows.get(node.key, stored) < stored:
            return load("frame", rows[node.key])
        if node.op == "frame":
            return load("row", args[0])
        level = Level.PARTICLE if node.op in BLOCKS else Level.THETA
        return None if node.op in ARITHMETIC else Expr(node.op, args, node.value, level)

    first = transform(shared.values(), partial(turn, len(columns)))
    [second] = transform([value], partial(turn, len(rows)))
    return [c.value for c in columns], dict(enumerate(first, len(columns))), {len(rows): second}


class Block(NamedTuple):
    """A kind of step, or a density, with all the rows at which it is needed."""

    function: int
    items: np.ndarray
    places: np.ndarray
    height: int
    steps: np.ndarray  # Of each row, in increasing order.
    rows: np.ndarray  # For each, the first row of the function that is like it.


class Window(NamedTuple):
    first: int
    jobs: list[Job]
    size: int  # Of the table.
    steps: np.ndarray
    """For each: the start and stride of its column, its kind, its set of data, and its twin."""
    runs: np.ndarray
    """A unit, its first step here, one past its last, the belief before, and see `_twins`."""
    ends: np.ndarray  # Of each distinct set of data, in `data`.
    data: np.ndarray  # For each row, its column's start and stride.


class Tables:
    """A kind's block has a line for each pair of states, then one for each state's invalid moves.

    The pairs that end in state j begin in the states `sources[ends[kind, j] : ends[kind, j + 1]]`.
    """

    def __init__(
        self, layout: Layout, env: Environment, probabilities: Sequence[Expr],
        densities: Sequence[Expr], states: np.ndarray, kinds: Sequence[Kind], kind_of: np.ndarray,
    ) -> None:  # fmt: skip
        self.layout, self.states = layout, states
        densities = [own[0] for own in made_alike([{0: density} for density in densities])]
        self.columns, shared, own = zip(*map(_turned, [*probabilities, *densities]), strict=True)
        self.heights = [max(outputs) + 1 for outputs in own]
        self.program = Program(env, [*shared, *own], layout.name)
        self.shared, self.own = (self.program.kernels[i : i + len(own)] for i in (0, len(own)))
        timeline, count = layout.timeline, len(states)
        steps = timeline.steps_by_kind + [timeline.kept[r.unit, r.time] for r in layout.rows]
        alike = [
            np.take(*distinct_rows(c, len(s))) for c, s in zip(self.columns, steps, strict=True)
        ]

        def block(function: int, rows: Any, items: Any, places: Any, height: int) -> Block:
            at, like = steps[function][rows], alike[function][rows]
            return Block(function, np.ascontiguousarray(items), places, height, at, like)

        self.blocks, all_pairs = [], []
        for number, (law, branches, sources, targets) in enumerate(kinds):
            codes = targets * count + sources
            pairs = np.arange(count**2) if count <= FEW else np.unique(codes[targets != INVALID])
            spoilt = len(pairs) + sources
            place = np.where(targets == INVALID, spoilt, np.searchsorted(pairs, codes))
            rows = np.flatnonzero(kind_of[steps[law]] == number)
            self.blocks.append(block(law, rows, branches, np.c_[place, spoilt], len(pairs) + count))
            all_pairs.append(pairs)
        for function in range(len(probabilities), len(steps)):
            rows = np.argsort(steps[function], kind="stable")
            self.blocks.append(block(function, rows, states, np.empty((0, 2), np.int64), count))
        self.sources = (np.concatenate(all_pairs) % count).astype(np.uint32)
        ends = np.array([np.searchsorted(own, count * np.arange(count + 1)) for own in all_pairs])
        self.ends = ends + (ends[:, -1].cumsum() - ends[:, -1])[:, None]

        self._load, self.cost = self._work()

    def _work(self) -> tuple[np.ndarray, float]:
        """How much of a window each step takes up, and rough nanoseconds for all of them."""
        count, steps = len(self.states), self.layout.timeline.steps
        load, cost = np.full(steps, float(count)), 3.0 * count * steps
        for own in self.blocks:
            is_new = np.zeros(len(own.rows))
            is_new[np.unique(own.rows, return_index=True)[1]] = 1
            size = max(own.height, len(own.items))
            # Once a table outgrows a window, a row that recurs may have to be computed again.
            changes = is_new if is_new.sum() * size < WINDOW else np.diff(own.rows, prepend=-1) != 0
            np.add.at(load, own.steps, size * changes + own.height / 128)
            each = len(own.items) * (self.own[own.function].cost + 1)
            cost += 2000 + (changes.sum() + 2 * VECTOR) * each + 0.7 * len(own.steps) * own.height
        return load, float(cost)

    def windows(self, units: range) -> list[Window]:
        first, last = self.layout.timeline.first_step[[units.start, units.stop]]
        cuts = np.flatnonzero(np.diff(self._load[first:last].cumsum() // WINDOW)) + 1
        return [self._window(*span) for span in pairwise([first, *(first + cuts), last])]

    def _window(self, first: int, last: int) -> Window:
        jobs, size = [], 0
        steps = np.zeros((last - first, 5), np.int32)
        data: list[list[tuple[int, int]]] = [[] for _ in steps]
        for number, (function, items, places, height, at, rows) in enumerate(self.blocks):
            here = slice(*np.searchsorted(at, [first, last]))
            rows, column = np.unique(rows[here], return_inverse=True)
            if not (width := len(rows)):
                continue
            frame = np.zeros((self.heights[function], width + -width % VECTOR))
            for line, values in zip(frame, self.columns[function], strict=False):
                line[:] = np.resize(values[rows], len(line))
            addresses = self.shared[function].address, self.own[function].address
            jobs.append(Job(*addresses, frame, items, places, size, height, width))
            if number < len(self.ends):
                steps[at[here] - first, 0] = size + column
                steps[at[here] - first, 1:3] = width, number
            else:
                for step, start in zip(at[here] - first, (size + column).tolist(), strict=True):
                    data[step].append((start, width))
            size += height * width
        sets: dict[tuple[tuple[int, int], ...], int] = {}
        steps[:, 3] = [sets.setdefault(tuple(own), len(sets)) for own in data]
        ends = np.cumsum([0, *map(len, sets)])
        flat = np.array([row for own in sets for row in own], np.int64).reshape(-1, 2)

        opening = self.layout.timeline.first_step
        units = np.arange(
            np.searchsorted(opening, first, "right") - 1, np.searchsorted(opening, last)
        )
        spans = np.clip([opening[units], opening[units + 1]], first, last) - first
        runs = np.column_stack([units, *spans, np.where(opening[units] < first, CARRIED, ORIGIN)])
        steps[:, 4], fresh = _twins(steps, runs)
        return Window(int(first), jobs, size, steps, np.c_[runs, fresh], ends, flat)


def _twins(steps: np.ndarray, runs: np.ndarray) -> tuple[list[int], list[int]]:
    """For each step the first with the same history, and for each run its first step with no twin.

    Many units of a panel begin alike, as animals do that are not yet marked.
    """
    found: dict[tuple[int, ...], int] = {}
    twins, fresh = list(range(len(steps))), runs[:, 1].tolist()
    for run, (_, first, last, before) in enumerate(runs[:-1].tolist()):  # The last may go on.
        twin = before - FIRST
        for step, own in enumerate(steps[first:last].tolist(), first):
            twins[step] = twin = found.setdefault((twin, *own), step)
            fresh[run] += twin != step
    return twins, fresh
