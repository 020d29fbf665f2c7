"""Running a forecast's graphs for each draw.

Every random number has a fixed place, by draw, series and time. So two forecasts with one seed
differ by what was changed between them, and hardly by chance.
"""

import zlib
from collections.abc import Mapping

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pymc_pmmh.analysis.evaluator import Draws, Evaluator, along
from pymc_pmmh.analysis.fits.fit import Fit
from pymc_pmmh.analysis.forecasting.carried import Carried
from pymc_pmmh.analysis.forecasting.feedback import Feed
from pymc_pmmh.analysis.forecasting.future_model import FutureModel
from pymc_pmmh.analysis.forecasting.future_times import Continuation
from pymc_pmmh.analysis.forecasting.origin_states import origin_states
from pymc_pmmh.analysis.forecasting.row_sampler import RowSampler
from pymc_pmmh.analysis.output import with_progress
from pymc_pmmh.model.layout import Layout
from pymc_pmmh.process.graphs import draws_in
from pymc_pmmh.process.jumps import JumpsRV
from pymc_pmmh.process.values import Values

TRIAL_DRAWS = 50
"""With which feedback is checked for data that are read before they are drawn."""


class Projection:
    """A forecast, compiled. The `inputs` of its graphs are filled in as it goes."""

    def __init__(
        self, fit: Fit, processes: list[Continuation], future: FutureModel, carried: Carried,
        feeds: Mapping[str, Feed], progressbar: bool,
    ) -> None:  # fmt: skip
        self.fit, self.processes, self.future = fit, processes, future
        self.feeds, self.progressbar = feeds, progressbar
        self.inputs = future.inputs(fit.draws, carried.graphs)
        self.fed: dict[Variable, Variable] = {}
        """The input that stands for each `pm.Data` that is fed back."""
        for name, (data, _) in feeds.items():
            values = carried.data[data].data
            values = values.astype(np.result_type(values, carried.rows[name].graph.dtype))
            blank = self.fed.setdefault(data, pt.tensor(dtype=values.dtype, shape=values.shape))
            self.inputs[blank] = np.repeat(values[None], fit.size, 0).astype(blank.dtype)
        self.carried = carried = carried.replaced({carried.data[v]: b for v, b in self.fed.items()})

        moved_by = set(ancestors(carried.steps.values()))
        self.drivers = [v for v in self.fed.values() if v in moved_by]
        parameters = fit.parameters.with_inputs({v: self.inputs[v][0] for v in self.drivers})
        likelihood = fit.likelihood
        self.simulators, paths = [], {rv: future.draws[rv] for rv in future.structure.latents}
        for layout, start, times in processes:
            estimator = likelihood.estimators[likelihood.layouts.index(layout)]
            simulate, state = estimator.continued(start, times, carried.steps, parameters)
            self.simulators.append((simulate, origin_states(fit, layout, state, start, paths)))
        self.samplers = {
            name: RowSampler(fit.parameters, rows, list(self.inputs))
            for name, rows in carried.rows.items()
        }
        read = moved_by | set(ancestors(rows.graph for rows in carried.rows.values()))
        self.feeds_back = bool(read.intersection(self.fed.values()))
        self.parts = [slice(None)]
        """The rows that are drawn at once: all of them, or one at a time if they feed back."""
        if self.feeds_back:
            longest = max(len(rows.positions) for rows in carried.rows.values())
            self.parts = [slice(row, row + 1) for row in range(longest)]

    def run(self, thetas: np.ndarray, seed: int) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """The predictions by name, and which draws were lost."""
        if self.feeds_back:
            self._check_order(thetas[:TRIAL_DRAWS], seed)
        inputs, derived = self.inputs, self.carried.deterministics
        rows: dict[str, list[np.ndarray]] = {name: [] for name in self.samplers}
        results, lost = self._states(thetas, inputs, seed, is_final=not self.drivers)
        for part in self.parts:
            for name, values in self._observations(thetas, inputs, part, seed).items():
                rows[name].append(values)
            if self.drivers:  # With the same seed, the states up to here stay as they were.
                results, lost = self._states(thetas, inputs, seed, part is self.parts[-1])
        results |= {k: np.concatenate(v, self.carried.rows[k].axis + 1) for k, v in rows.items()}
        if derived:
            graphs = [own.future_part for own in derived.values()]
            parts = Evaluator(self.fit.parameters, graphs, list(inputs))(thetas, inputs, seed)
            results |= dict(zip(derived, parts, strict=True))
        return results, lost

    def _check_order(self, thetas: np.ndarray, seed: int) -> None:
        """The first states and rows must not depend on what stands in for those yet to be drawn."""
        outcomes = []
        for extreme in (np.nanmin, np.nanmax):
            inputs = {v: values[: len(thetas)].copy() for v, values in self.inputs.items()}
            for name, (data, cells) in self.feeds.items():
                past = Values({})[self.future.structure.placeholders[self.fit.model[name]]]
                inputs[self.fed[data]].reshape(len(thetas), -1)[:, cells] = extreme(past)
            self._states(thetas, inputs, seed, is_final=False)
            rows = self._observations(thetas, inputs, self.parts[0], seed)
            # Only the first element is sure to have the same random numbers.
            outcomes.append({k: v.reshape(len(thetas), -1)[:, :1] for k, v in rows.items()})
        for name, values in outcomes[0].items():
            if not np.array_equal(values, outcomes[1][name], equal_nan=True):
                names = " or ".join(f"'{data.name}'" for data in self.fed)
                raise ValueError(
                    f"'{name}' depends on rows of {names} that a forecast has not drawn by then. "
                    "The model may read only earlier times, or else variables that were declared "
                    "earlier. Mend that, or give the future rows in `data`."
                )

    def _observations(
        self, thetas: np.ndarray, inputs: Draws, part: slice, seed: int
    ) -> dict[str, np.ndarray]:
        drawn = {}
        for name, sampler in self.samplers.items():
            rng = np.random.default_rng([seed, zlib.crc32(name.encode()), part.start or 0])
            axis, positions = sampler.rows.axis, sampler.rows.positions[part]
            drawn[name] = values = sampler(thetas, inputs, part, rng)
            if (whole := self.future.wholes.get((name, sampler.rows.shape))) in inputs:
                inputs[whole][along(axis, positions)] = values
            if name in self.feeds:
                data, cells = self.feeds[name]
                cells = cells[None][along(axis, part)][0]
                inputs[self.fed[data]].reshape(len(thetas), -1)[:, cells] = values
        return drawn

    def _states(
        self, thetas: np.ndarray, inputs: Draws, seed: int, is_final: bool
    ) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Continue the paths in `inputs`. A draw that is lost keeps the state of its origin."""
        count, rng = len(thetas), np.random.default_rng(seed)
        thetas = np.hstack([thetas, *(inputs[v].reshape(count, -1) for v in self.drivers)])
        paths, lost = {}, np.zeros(count, bool)
        for (layout, _, times), (simulate, first) in zip(
            self.processes, self.simulators, strict=True
        ):
            length, seeds = times.shape[1], rng.integers(2**63, size=(count, layout.units))
            origin = first[:count, :, None, :, None]
            states = origin.repeat(length + 1, axis=2)
            restarts = np.tile(np.arange(length + 1) == 0, (layout.units, 1))
            for draw in with_progress(range(count), "Forecasting", self.progressbar and is_final):
                states[draw] = simulate(thetas[draw], states[draw], restarts, seeds[draw])
            failed = np.isnan(states[:, :, 1:])
            states = np.where(failed, origin, states[:, :, 1:])[..., 0]
            lost |= (failed := failed.any(axis=(1, 2, 3, 4)))
            if is_final and failed.any():
                self._check_lost(layout, thetas[failed.argmax()], bool(failed.all()))
            for rv, axis in layout.time_axes.items():
                units, _, components = (cells.take([0], axis) for cells in layout.cells[rv])
                time = np.arange(length).reshape(-1, *[1] * (rv.ndim - axis - 1))
                paths[rv.name] = states[:, units, time, components].astype(rv.dtype)
                later = layout.cells[rv].time.shape[axis] - self.future.back + time.ravel()
                inputs[self.future.paths[rv]][along(axis, later)] = paths[rv.name]
        return paths, lost

    def _check_lost(self, layout: Layout, theta: np.ndarray, all_are_lost: bool) -> None:
        """A jump process may explode now and then. Any other invalid state is an error."""
        steps = (step for latent in layout.latents for step in latent.dynamics.step)
        may_explode = any(isinstance(own.owner.op, JumpsRV) for own in draws_in(steps))
        if all_are_lost or not may_explode:
            raise ValueError(
                f"The state of {layout.name} became NaN in the forecast, at "
                f"{self.fit.parameters.describe(theta)}. Check the future `data` and `do`"
                f"{', and the `max_events` of `gillespie`' * may_explode}."
            )
