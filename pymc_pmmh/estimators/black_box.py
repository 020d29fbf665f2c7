"""The user's own estimator."""

from collections.abc import Callable
from typing import Any, NoReturn, Self

import numpy as np
from numba.extending import is_jitted

from pymc_pmmh.estimators.protocol import Factors, Method, Settings, Workspace
from pymc_pmmh.model.layout import Layout
from pymc_pmmh.model.parameters import Parameters


class BlackBox(Workspace):
    """Calls `estimator(point, rng)` with a generator that the seed determines.

    It needs no memory, so it is its own workspace.
    """

    name = "`estimator`"
    units = 1
    layout: Layout | None = None
    is_smooth = False
    methods = (Method.BOOTSTRAP,)
    obstacles = ()
    derivatives = None

    def __init__(self, function: Callable[..., Any], parameters: Parameters) -> None:
        if not callable(function):
            raise TypeError(
                "`estimator` must be a function `estimator(point, rng)` that returns log Ẑ."
            )
        self.function, self.parameters = function, parameters
        self.readers = np.zeros(parameters.size, int), np.zeros(parameters.size, int)

    def learn(self, method: Method, theta: np.ndarray, particles: int) -> Settings:
        return Settings(particles)

    def cost(self, method: Method) -> tuple[float, float]:
        return 0.0, 0.0

    def workspace(self, settings: Settings) -> Self:
        return self

    @property
    def simulate(self) -> NoReturn:
        raise NotImplementedError

    def continued(self, start: int, times: Any, data: Any, parameters: Any) -> NoReturn:
        raise NotImplementedError

    def estimate(
        self, theta: np.ndarray, seeds: np.ndarray, units: range, with_path: bool = False
    ) -> Factors:
        point: Any = self.parameters.to_point(theta)
        if is_jitted(self.function):
            point = _as_record(point)
        result = self.function(point, np.random.default_rng(int(seeds[0])))
        if np.size(result) != 1 or np.asarray(result).dtype.kind not in "fiu":
            raise TypeError(
                f"`estimator` must return log Ẑ as one number, but returned {result!r}."
            )
        log_z = np.array(result, float).reshape(1)
        invalid = not log_z[0] < np.inf
        return Factors(log_z if not invalid else np.full(1, -np.inf), seeds * 0, None, invalid)

    def explain(self, theta: np.ndarray, seeds: np.ndarray) -> str:
        return "`estimator` returned no finite log Ẑ"


def _as_record(point: dict[str, Any]) -> np.void:
    """Numba takes no Python dict, but reads `point["name"]` from a record in the same way."""
    fields = [(name, value.dtype, value.shape) for name, value in point.items()]
    return np.array([tuple(point.values())], fields)[0]
