"""The gradient of a likelihood that is exact, at the price of one run for each parameter."""

import numpy as np

from pymc_pmmh.estimators.protocol import Derivatives, Estimator, Settings


class Differences:
    def __init__(self, estimator: Estimator) -> None:
        self.workspace = estimator.workspace(Settings(1, estimator.methods[0]))
        self.seeds, self.readers = np.zeros(estimator.units, np.int64), estimator.readers

    def _log_z(self, theta: np.ndarray, units: range) -> np.ndarray:
        return self.workspace.estimate(theta, self.seeds, units).log_z

    def evaluate(self, theta: np.ndarray) -> tuple[float, np.ndarray]:
        here, gradient = self._log_z(theta, range(len(self.seeds))), np.zeros(len(theta))
        first, last = self.readers
        for i in np.flatnonzero((last >= 0) & np.isfinite(here.sum())):
            moved, units = theta.copy(), range(first[i], last[i] + 1)
            moved[i] -= (step := 1e-7 * theta[i] or 1e-10)  # Towards zero, as 1 is often a bound.
            gradient[i] = (here[units] - self._log_z(moved, units)[units]).sum() / step
        return float(here.sum()), gradient

    def anchor_here(self) -> None:
        """It starts afresh every time."""


def by_differences(estimator: Estimator) -> Derivatives | None:
    if not (method := estimator.methods[0]).is_exact:
        return None
    first, last = estimator.readers
    runs = 1 + (last + 1 - first).clip(0).sum() / estimator.units
    cost = runs * estimator.cost(method)[0] + 20_000 * len(first)
    return Derivatives([], cost, lambda _: Differences(estimator))
