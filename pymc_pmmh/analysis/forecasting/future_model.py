"""A model's transitions and observed variables as they are in a forecast."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.scan.op import Scan
from pytensor.tensor import TensorVariable
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.extra_ops import CumOp

from pymc_pmmh.analysis.evaluator import Draws
from pymc_pmmh.analysis.forecasting.carried import Carried, FutureRows, Replacements
from pymc_pmmh.analysis.forecasting.knots import check_knots
from pymc_pmmh.analysis.forecasting.longer_draws import longer_draw
from pymc_pmmh.analysis.forecasting.readers import Reader, RefusedError
from pymc_pmmh.analysis.observed import observed_variables
from pymc_pmmh.model.latents import Latent
from pymc_pmmh.model.layout import time_lengths
from pymc_pmmh.model.structure import Structure
from pymc_pmmh.process.dynamics import Dynamics
from pymc_pmmh.process.graphs import draws_in, is_draw, read_by_value, rebuild
from pymc_pmmh.process.schedule import check_times, schedule
from pymc_pmmh.process.values import Values

type TimeAxis = Callable[[str, tuple[int, ...]], tuple[int, np.ndarray] | None]
"""`placement.time_axis`, for the model."""


class FutureModel:
    """A fitted model whose paths go on, waiting to be given longer data.

    `futures` pairs each process with its future times, a row for each unit, which follow all but
    the last `back` of its fitted times. `draws` holds the draws of each parameter and latent
    variable, and the parameters in `changed` have other values than they had in the past.
    """

    def __init__(
        self, structure: Structure, futures: Sequence[tuple[Latent, np.ndarray]], draws: Draws,
        back: int = 0, changed: Sequence[Variable] = (), time_axis: TimeAxis = lambda *_: None,
    ) -> None:  # fmt: skip
        self.structure, self.draws, self.back = structure, draws, back
        self.changed, self.time_axis = changed, time_axis
        self.observed = observed_variables(structure)
        self.periods: int = futures[0][1].shape[1]
        self.extra = max(self.periods - back, 0)
        """How many times the forecast adds to the fitted ones."""
        self.lengths = {structure.trial.shape(own.dynamics.times)[1] for own, _ in futures}
        """How many times each process has. A path may be shorter than its process."""
        self.time_lengths = time_lengths(structure.model, [own for own, _ in futures])
        placeholders = structure.placeholders
        # A coefficient of zero would hide a change in its covariate, so there are two points.
        self.points = [
            {placeholders[rv]: structure.trial[placeholders[rv]] for rv in structure.imputed}
            | {placeholders[rv]: extreme(values, axis=0) for rv, values in draws.items()}
            for extreme in (np.max, np.min)
        ]
        self.paths: dict[Variable, Variable] = {}
        """The placeholder of each path with its continuation."""
        for latent, _ in futures:
            for point in self.points:
                point |= {v: np.ones(v.type.shape, v.dtype) for v in latent.hidden}
            for v, cells in (latent.cells | latent.hidden).items() if latent.time_axes else ():
                axis = latent.time_axes[0] if v in placeholders else cells.time_axis
                shape = (n + self.extra * (a == axis) for a, n in enumerate(cells.time.shape))
                self.paths[v] = self._longer(v, tuple(shape))
        self.wholes: dict[tuple[str, tuple[int, ...]], Variable] = {}
        """The same for each observed variable, by its name and its longer shape."""
        self.transitions = [self._transition(latent.dynamics, times) for latent, times in futures]

    def _longer(self, variable: Variable, shape: tuple[int, ...]) -> Variable:
        [fitted] = rebuild([variable], self.structure.placeholders)
        blank = pt.tensor(dtype=variable.dtype, shape=shape)
        for point in self.points:
            point[blank] = _padded(Values(point)[fitted], shape)
        return blank

    def inputs(self, posterior: Callable[[str], np.ndarray], graphs: Sequence[Variable]) -> Draws:
        """The draws of all but θ that some graphs read, with room for the future."""
        structure, read = self.structure, set(ancestors(graphs))
        count, placeholders = len(next(iter(self.draws.values()))), structure.placeholders
        inputs = {placeholders[rv]: self.draws[rv] for rv in structure.latents}
        inputs |= {
            placeholders[v]: posterior(v.name) for v in structure.imputed if placeholders[v] in read
        }
        longer = {blank: self.draws[rv] for rv, blank in self.paths.items() if rv in self.draws}
        for own in self.observed:
            for blank in (
                v for (name, _), v in self.wholes.items() if name == own.name and v in read
            ):
                is_whole = own.name == own.rv.name
                longer[blank] = np.array([own.data] * count) if is_whole else posterior(own.name)
        for blank, values in longer.items():
            inputs[blank] = _padded(values, (count, *blank.type.shape)).astype(
                blank.dtype, copy=False
            )
        return inputs

    def _reader(self, *arguments: Any) -> Reader:
        return replace(Reader(*arguments), rewritten=self.lengths if self.back else ())

    def _transition(self, process: Dynamics, future: np.ndarray) -> Reader:
        trial = self.structure.trial
        times, t0 = trial[process.times], trial[process.t0]
        times = times[:, : times.shape[1] - self.back]
        last = np.nanmax(times, axis=1)
        grid = np.column_stack([last, future])
        check_times(process.name, grid, last, process.max_dt)

        def steps(times: np.ndarray, t0: np.ndarray, first: int) -> dict[Variable, np.ndarray]:
            clock = schedule(times, t0, process.max_dt).clock
            clock = clock._replace(index=clock.index + first)
            return dict(zip(process.clock, clock, strict=True))

        # The probes take each draw as one more state, and each of its parameters as an output.
        given = {v: _typical(v, v.type.shape) for v in (*process.states, *process.clock)}
        shapes = Values(self.points[0] | given)
        draws = {draw: draw.type() for draw in draws_in(process.step)}
        given |= {own: _typical(draw, shapes.shape(draw)) for draw, own in draws.items()}
        states = [*process.states, *draws.values()]
        probes = rebuild([*process.step, *_parameters(list(draws))], draws)
        # One value of the state may hide an operand, as `switch` does, so those are probes too.
        random = set(states)
        for node in toposort(list(probes)):
            if random.intersection(node.inputs):
                random.update(node.outputs)
                if isinstance(node.op, Elemwise):
                    probes += [v for v in node.inputs if v not in random]
        probes = [v for v in dict.fromkeys(probes) if _reads_data(v)]
        return self._reader(
            f"the transition of '{process.name}'", process.step, probes, {},
            [point | given for point in self.points], states, steps(times, t0, 0),
            steps(grid, last, times.shape[1] - 1),
        )  # fmt: skip

    def carried(self, longer: Replacements, timed: set[Variable]) -> Carried:
        """The graphs on the `longer` data, of which those in `timed` vary with time."""
        model, placeholders = self.structure.model, self.structure.placeholders
        paths = {placeholders.get(v, v): path for v, path in self.paths.items()}
        carried = Carried(longer, dict(paths), {}, {}, {}, [])

        def replacements(reader: Reader, new: Replacements) -> dict[Variable, Variable]:
            check_knots(reader, new, timed)
            graphs, values = reader.carried(new)
            carried.values.extend(values)
            return dict(zip(reader.graphs, graphs, strict=True))

        def replaced(name: str, graphs: list[Variable]) -> dict[Variable, Variable]:
            reader = self._reader(f"'{name}'", graphs, graphs, placeholders, self.points)
            own = replacements(reader, new)
            self._check_no_history(name, list(own.values()))
            return own

        for reader in self.transitions:
            with _blaming(reader.label):
                carried.steps.update(replacements(reader, {**longer, **paths}))

        new = {**longer, **self.paths}
        for observed in self.observed:
            name, whole, shape = observed.name, observed.whole, observed.data.shape
            with _blaming(f"'{name}'"):
                blockers = set(placeholders) - {whole}
                read = _parameters(draws_in([whole], blockers))
                own = replaced(name, [v for v in read if v in blockers or not is_draw(v)])
                trial, now = Values(self.points[0]), placeholders | new | own
                found = longer_draw(whole, shape, placeholders, now, trial, set())
            if length := self._falls_short(name, found[1]):
                # Its parameters have not grown. They may be the same at every time.
                try:
                    growth = {(length, length + self.extra)}
                    found = longer_draw(whole, shape, placeholders, now, trial, growth)
                    trial[found[0]]
                except (ValueError, AssertionError):
                    carried.left_out[name] = "what it reads must be a `pm.Data`, with future rows."
                    continue
            if not len((rows := self._rows(name, shape, *found)).positions):
                continue
            if not observed.can_be_drawn:
                carried.left_out[name] = "give its CustomDist a `random` or a `dist`."
                continue
            carried.rows[name] = rows
            if (name, rows.shape) not in self.wholes:
                self.wholes[name, rows.shape] = self._longer(model[name], rows.shape)
            new[model[name]] = self.wholes[name, rows.shape]

        for variable in model.deterministics:
            if (name := variable.name) not in [own.name for own in self.observed]:
                try:
                    with _blaming(f"'{name}'"):
                        [graph] = replaced(name, [variable]).values()
                        carried.deterministics.update(self._deterministic(variable, graph))
                except ValueError as error:
                    carried.left_out[name] = str(error)
        return carried

    def _deterministic(self, variable: Variable, graph: Variable) -> dict[str, FutureRows]:
        """Its future rows, or all of it if it reads only θ. A summary of the past is left out."""
        trial, name = Values(self.points[0]), variable.name
        [fitted] = rebuild([variable], self.structure.placeholders)
        shape = np.shape(trial[fitted])
        rows = self._rows(name, shape, graph, np.shape(trial[graph]))
        if self._falls_short(name, rows.shape):
            raise ValueError("it does not grow with time.")
        varying = {*self.structure.latents, *(own.rv for own in self.observed)}
        is_fixed = not varying.intersection(ancestors([variable], self.structure.placeholders))
        return {name: rows} if len(rows.positions) or is_fixed else {}

    def _falls_short(self, name: str, shape: tuple[int, ...]) -> int | None:
        """The length of a variable's dim of time, if that has not grown with the paths."""
        dims = self.structure.model.named_vars_to_dims.get(name, ())
        lengths = (
            n for dim, n in zip(dims, shape, strict=False) if self.time_lengths.get(dim) == n
        )
        return next(lengths, None) if self.extra else None

    def _rows(
        self, name: str, fitted: tuple[int, ...], graph: Variable, shape: tuple[int, ...]
    ) -> FutureRows:
        """A variable's rows after the origin: all new ones, and fitted ones up to the horizon."""
        grown = [axis for axis in range(len(shape)) if shape[axis] != fitted[axis]]
        if len(grown) > 1:
            raise ValueError("it grows along several axes.")
        rows = FutureRows(graph, shape)
        if grown:
            rows = FutureRows(graph, shape, grown[0], np.arange(fitted[grown[0]], shape[grown[0]]))
        if not self.back:
            return rows
        if found := self.time_axis(name, fitted):
            axis, times = found
        else:  # A difference has one row fewer than the times, and ends with them.
            axes = grown or [a for a, n in enumerate(fitted) if {n, n + 1} & self.lengths]
            if len(axes) != 1:
                return rows
            axis, times = axes[0], np.arange(-fitted[axes[0]], 0) + max(self.lengths)
        steps = times + self.back - min(self.lengths, key=lambda n: abs(n - 1 - times.max()))
        within = np.flatnonzero((steps >= 0) & (steps < self.periods) & (times >= 0))
        return FutureRows(graph, shape, axis, np.r_[within, rows.positions])

    def _check_no_history(self, name: str, graphs: Sequence[Variable]) -> None:
        """A sum or a recursion over time would apply a changed parameter to the past as well."""
        trial, lengths = Values(self.points[0]), {n + self.extra for n in self.lengths}
        for node in toposort(graphs if self.changed else []):
            if isinstance(node.op, CumOp | Scan):
                length = np.shape(trial[node.outputs[0]])[getattr(node.op, "axis", 0) or 0]
                read = [v.name for v in ancestors(node.inputs) if v in self.changed]
                if read and {length - 1, length, length + 1} & lengths:
                    raise RefusedError(
                        f"'{name}' accumulates a function of '{read[0]}' over time, so `do` would "
                        "change its past too. Keep that total in the state."
                    )


def _padded(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """A copy, in which the last row is repeated."""
    return np.pad(
        values, [(0, new - old) for old, new in zip(values.shape, shape, strict=True)], "edge"
    )


@contextmanager
def _blaming(label: str) -> Iterator[None]:
    """Say whose graph has arrays that no longer fit together."""
    try:
        yield
    except RefusedError:
        raise
    except (ValueError, IndexError, AssertionError, NotImplementedError) as error:
        raise ValueError(
            f"{label[0].upper()}{label[1:]} cannot be carried into the future: {error}\nEverything "
            "that it reads and that varies with time must be a `pm.Data`, with its future rows in "
            "`data`."
        ) from error


def _typical(variable: Variable, shape: Any) -> np.ndarray:
    """Ones for a real number, which may be a factor, and zeros for what may be a position."""
    return np.full(shape, variable.dtype.startswith("float"), variable.dtype)


def _reads_data(graph: Variable) -> bool:
    """Whether it reads a `pm.Data`, or the length of a dim."""
    return any(isinstance(v, SharedVariable) for v in ancestors([graph]))


def _parameters(draws: Sequence[Variable]) -> list[Variable]:
    """The inputs of some draws, but for their generators and their sizes, which may well grow."""

    def is_size(v: Variable) -> bool:
        """A size is a vector of integers that is made of nothing but lengths and constants."""
        roots = [r for r in read_by_value(v) if not (r.owner or isinstance(r, Constant))]
        has_values = any(getattr(r, "ndim", 1) or r.dtype != "int64" for r in roots)
        return (v.dtype, v.ndim) == ("int64", 1) and v.type.shape != (None,) and not has_values

    inputs = (v for draw in draws for v in draw.owner.inputs if isinstance(v, TensorVariable))
    return [v for v in dict.fromkeys(inputs) if not is_size(v)]
