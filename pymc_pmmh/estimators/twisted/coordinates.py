"""What a guide is a function of, where that lies in the frame, and which of its slopes are zero.

Its *coordinates* are the components of the state, followed by the signals.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pymc_pmmh.compiler.expressions import Expr, load, ordered, transform
from pymc_pmmh.compiler.system import System
from pymc_pmmh.compiler.transitions import Transition
from pymc_pmmh.estimators.twisted.signals import rows_read, signals_by_step, take_rows
from pymc_pmmh.estimators.twisted.transitions import count_sites


class Frame(NamedTuple):
    """The rows: state, log weight, noise, signals, log ψ, the noise's centre, the prediction."""

    size: int
    signals: int
    noises: int

    @property
    def coordinates(self) -> int:
        return self.size + self.signals

    @property
    def noise(self) -> int:
        return self.size + 1

    @property
    def log_twist(self) -> int:
        return self.coordinates + 1 + self.noises

    @property
    def centre(self) -> int:
        return self.log_twist + 1

    @property
    def predicted(self) -> int:
        return self.centre + self.noises

    @property
    def rows(self) -> int:
        return self.predicted + self.coordinates

    @property
    def coordinate_rows(self) -> np.ndarray:
        return np.r_[: self.size, self.log_twist - self.signals : self.log_twist]


class Columns(NamedTuple):
    """Where each of a step's coefficients begins. `backward` says what they are."""

    noise: int
    defence: int
    scale: int
    offset: int
    q: int
    Q: int
    mean: int
    gain: int
    root: int
    whitener: int
    gap: int
    slopes: int
    end: int


def columns(d: int, k: int, slopes: int) -> Columns:
    """For this many coordinates, noises and nonzero slopes."""
    scale = k + 2
    mean = scale + 3 * d + d * d
    root = mean + k + k * d
    gap = root + 2 * k * k
    return Columns(
        0, k, scale, scale + d, scale + 2 * d, scale + 3 * d, mean, mean + k, root, root + k * k,
        gap, gap + d, gap + d + slopes,
    )  # fmt: skip


def with_signals(system: System) -> tuple[Frame, list[Transition], list[Expr]]:
    """The frame, transitions that also give the signals, and densities that read those."""
    layout = system.layout
    noises = max(own.noises + len(count_sites(own)) for own in system.steerable)
    first_row = layout.size + 1 + noises
    found: list[Expr] = []
    densities = []
    for rows, density in zip(layout.rows, system.densities, strict=True):
        signals, slots, by_slot = signals_by_step(layout, rows, density)
        places = first_row + len(found) + slots * len(signals)
        stored = {signal.key: load("frame", places + j) for j, signal in enumerate(signals)}
        densities += transform([density], lambda node, _, new=stored: new.get(node.key))  # type: ignore[misc]
        found += [signal for own in by_slot for signal in own]
    transitions = [
        own._replace(state=[*own.state, *_of_state(take_rows(found, steps), own.state)])
        for own, steps in zip(system.steerable, layout.timeline.steps_by_kind, strict=True)
    ]
    return Frame(layout.size, len(found), noises), transitions, densities


def _of_state(exprs: Sequence[Expr], state: Sequence[Expr]) -> list[Expr]:
    return transform(exprs, lambda n, args: state[int(args[0].value)] if n.op == "frame" else None)


def nonzero_slopes(predicted: Sequence[Expr]) -> np.ndarray:
    """Pairs of a coordinate and a row of the frame that it depends on, in order of the rows."""
    reads: dict[bytes, frozenset[int]] = {}
    for node in ordered(predicted):
        own = np.ravel(node.args[0].value).astype(int).tolist() if node.op == "frame" else ()
        reads[node.key] = frozenset(own).union(*(reads[arg.key] for arg in node.args))
    pairs = sorted((row, i) for i, expr in enumerate(predicted) for row in reads[expr.key])
    return np.array(pairs, np.int64).reshape(-1, 2)[:, ::-1].copy()


def read_by_data(frame: Frame, densities: Sequence[Expr]) -> tuple[np.ndarray, np.ndarray]:
    """The coordinates that data read, and the pairs of places in that list that one row reads."""
    together = np.zeros((frame.log_twist, frame.log_twist), bool)
    for density in densities:
        rows = np.unique(np.column_stack(np.broadcast_arrays(*rows_read([density]), [-1])), axis=0)
        together[rows[:, :-1, None], rows[:, None, :-1]] = True
    together = together[np.ix_(frame.coordinate_rows, frame.coordinate_rows)]
    read = np.flatnonzero(together.diagonal())
    return read, np.argwhere(np.tril(together[np.ix_(read, read)], -1)).copy()


def multiplicative(system: System, frame: Frame, transition: Transition) -> np.ndarray:
    """The coordinates that are best guided on a log scale if positive: their noise is a factor."""
    layout, logged = system.layout, np.zeros(frame.coordinates, bool)
    if not layout.is_process:
        for rv, cells in layout.cells.items():
            name = getattr(layout.model.rvs_to_transforms[rv], "name", "")
            logged[cells.component] = name == "log"
        return logged
    logged[:] = [_has_noisy_factor(expr, frame.size) for expr in transition.state]
    return logged


def _has_noisy_factor(expr: Expr, size: int) -> bool:
    if expr.op == "exp":
        return any(row.max() > size for row in rows_read([expr]))
    is_product = expr.op in ("mul", "div", "switch")
    return is_product and any(_has_noisy_factor(arg, size) for arg in expr.args)
