"""Drawing future observations, so that two scenarios with one seed share their randomness."""

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.tensor.random.op import RandomVariable
from scipy import stats

from pymc_pmmh.analysis.evaluator import Draws, Evaluator, along
from pymc_pmmh.analysis.forecasting.carried import FutureRows
from pymc_pmmh.model.parameters import Parameters

QUANTILES = {
    "poisson": stats.poisson.ppf,
    "binomial": stats.binom.ppf,
    "negative_binomial": stats.nbinom.ppf,
    "gamma": lambda level, shape, scale: stats.gamma.ppf(level, shape, 0, scale),
    "beta": stats.beta.ppf,
    "t": stats.t.ppf,
}
"""NumPy draws these by rejection, so one changed parameter would shift all later random numbers."""


class RowSampler:
    """Draws the future rows of an observed variable."""

    def __init__(self, parameters: Parameters, rows: FutureRows, inputs: list[Variable]) -> None:
        self.rows, node = rows, rows.graph.owner
        self.by_quantile = isinstance(node.op, RandomVariable) and node.op.name in QUANTILES
        graphs = [rows.graph]
        if self.by_quantile:
            graphs = [pt.broadcast_to(v, rows.shape) for v in node.op.dist_params(node)]
        graphs = [graph.take(rows.positions, rows.axis) for graph in graphs]
        self.evaluate = Evaluator(parameters, graphs, inputs)

    def __call__(
        self, thetas: np.ndarray, inputs: Draws, part: slice, rng: np.random.Generator
    ) -> np.ndarray:
        results = self.evaluate(thetas, inputs, int(rng.integers(2**63)))
        results = [values[along(self.rows.axis, part)] for values in results]
        if not self.by_quantile:
            return results[0]
        op = self.rows.graph.owner.op
        draws = QUANTILES[op.name](1 - rng.random(results[0].shape), *results)
        if (failed := ~np.isfinite(draws)).any():  # NumPy copes with a huge mean, or else says why.
            draws[failed] = op.rng_fn(rng, *(values[failed] for values in results), None)
        return draws.astype(self.rows.graph.dtype)
