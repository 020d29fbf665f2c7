"""The state of each draw's stored paths at the origin, from which a forecast goes on."""

from collections.abc import Mapping

import numpy as np
from pytensor.graph.basic import Variable

from pymc_pmmh.analysis.evaluator import Evaluator
from pymc_pmmh.analysis.fits.fit import Fit
from pymc_pmmh.model.layout import Layout
from pymc_pmmh.model.state import State


def origin_states(
    fit: Fit, process: Layout, state: State, start: int, paths: Mapping[Variable, np.ndarray]
) -> np.ndarray:
    """By draw and unit, the rows of `state` at a position: values, lags, and any hidden ones."""
    placeholders, timeline = fit.parameters.placeholders, process.timeline
    if process.size > process.state.given and np.isnan(timeline.times).any():
        raise ValueError(
            f"The series of {process.name} differ in length, so a forecast would read their "
            "padding as lags or sum it. Give all the same `times`, and NaN for the data they lack."
        )
    values = {placeholders[rv]: draws for rv, draws in paths.items()}
    formulas = {v: graph for own in process.latents for v, graph in own.formulas.items()}
    if formulas and len(state.holds) > state.given:
        evaluate = Evaluator(fit.parameters, [*formulas.values()], [*values])
        values |= dict(zip(formulas, evaluate(fit.thetas_as_they_stand(), values, 0), strict=True))

    last, found = np.zeros((fit.size, process.units, len(state.holds))), set()
    for variable, number, cells in process.readable(placeholders):
        latent = process.latents[number]
        # The starting values of an autoregression wait at the back of its state.
        lags = (start - cells.time) * bool(latent.time_axes)
        lags = np.where(cells.time < latent.lags, lags + latent.lags * (lags < 0), lags)
        if variable in values:
            found.update(cells.component.ravel().tolist())
            recent = (lags >= 0) & (lags <= max(lag for _, lag in state.holds))
            units, lags, components = cells.unit[recent], lags[recent], cells.component[recent]
            own = values[variable][:, recent]
            for row, (component, lag) in enumerate(state.holds):
                at = (components == component) & (lags == lag)
                last[:, units[at], row] = own[:, at]
    if not found.issuperset(component for component, _ in state.holds):
        raise ValueError(
            f"The fit lacks values that {process.name} needs to go on: a CustomDist draws them, "
            "but does not return them. Return every state of its `scan` as it is, give its other "
            "draws names in the model, or write it as a MarkovProcess."
        )
    return last
