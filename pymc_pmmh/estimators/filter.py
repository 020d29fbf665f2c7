"""The estimator of one part of a model: a filter, or for effects an importance sampler."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Protocol

import numpy as np
from pytensor.graph.basic import Variable

from pymc_pmmh.compiler.system import System, system_of
from pymc_pmmh.estimators.bootstrap import Bootstrap
from pymc_pmmh.estimators.finite.method import Forward
from pymc_pmmh.estimators.gaussian.method import kalman, rao_blackwell
from pymc_pmmh.estimators.protocol import (
    Derivatives,
    Method,
    NotApplicableError,
    Settings,
    Simulator,
    Workspace,
)
from pymc_pmmh.estimators.shares import shared
from pymc_pmmh.estimators.twisted.method import Twisted
from pymc_pmmh.estimators.twisted.transitions import count_sites
from pymc_pmmh.model.layout import Layout
from pymc_pmmh.model.parameters import Parameters
from pymc_pmmh.model.state import State


class Algorithm(Protocol):
    """One method, compiled for one system. Its members are as in `Estimator`."""

    @property
    def cost(self) -> tuple[float, float]: ...

    def learn(self, theta: np.ndarray, particles: int) -> Settings | None: ...

    def workspace(self, settings: Settings) -> Workspace: ...


GUIDES: dict[Method, Callable[[System], Algorithm]] = {
    Method.FORWARD: Forward,
    Method.KALMAN: kalman,
    Method.RAO_BLACKWELL: rao_blackwell,
    Method.TWISTED: Twisted,
}
"""What `guide="auto"` may use, the best first. Each may raise `NotApplicableError`."""


class Filter:
    def __init__(self, system: System, may_guide: bool, threads: int = 1) -> None:
        layout = system.layout
        self.layout: Layout | None = layout
        self.name, self.units, self.readers = layout.name, layout.units, system.readers
        self.is_smooth = not layout.is_process
        self.obstacles: list[str] = []
        self._system, self._threads = system, threads
        self._may_guide = may_guide and not any(own.has_user_guide for own in layout.latents)
        self._bootstrap = Bootstrap(system)
        self._algorithms: dict[Method, Algorithm | None] = {Method.BOOTSTRAP: self._bootstrap}

    def _built(self, method: Method) -> Algorithm | None:
        if method not in self._algorithms:
            try:
                self._algorithms[method] = GUIDES[method](self._system)
            except NotApplicableError as error:
                self._algorithms[method] = None
                self.obstacles += [f"no {method.label}, as {reason}" for reason in error.args]
        return self._algorithms[method]

    def _algorithm(self, method: Method) -> Algorithm:
        algorithm = self._built(method)
        assert algorithm is not None
        return algorithm

    @cached_property
    def methods(self) -> list[Method]:
        found = []
        for method in filter(self._built, GUIDES if self._may_guide else ()):
            if method.is_exact:
                return [method]
            found.append(method)
        return [*found, Method.BOOTSTRAP]

    @cached_property
    def derivatives(self) -> Derivatives | None:
        system, layout = self._system, self._system.layout
        if any(own.has_user_guide for own in layout.latents):
            return None
        for own in system.steerable:
            # The counts of a group, or of a chain with few states, are too few to be near normal.
            if own.other_draws and (
                own.other_draws > len(count_sites(own))
                or not layout.is_process
                or self.methods[0].is_exact
            ):
                return None
        try:
            twisted = self._algorithms.get(Method.TWISTED)
            return (twisted if isinstance(twisted, Twisted) else Twisted(system)).derivatives()
        except NotApplicableError:
            return None

    def learn(self, method: Method, theta: np.ndarray, particles: int) -> Settings | None:
        return self._algorithm(method).learn(theta, particles) if self._built(method) else None

    def cost(self, method: Method) -> tuple[float, float]:
        return self._algorithm(method).cost

    def workspace(self, settings: Settings) -> Workspace:
        algorithm = self._algorithm(settings.method)
        return shared(algorithm.workspace, settings, self._system, algorithm.cost, self._threads)

    @property
    def simulate(self) -> Simulator:
        return self._bootstrap.simulate

    def continued(
        self, start: int, times: np.ndarray, data: Mapping[Variable, Variable],
        parameters: Parameters,
    ) -> tuple[Simulator, State]:  # fmt: skip
        layout = self._system.layout
        past = layout.timeline
        grid = np.column_stack([np.nanmax(past.times[:, : start + 1], axis=1), times])
        latents = [own.continued(grid, data, parameters.placeholders) for own in layout.latents]
        for path in (path for latent in latents for path in latent.hidden):
            parameters.trial.known[path] = np.zeros(path.type.shape, path.dtype)
        state = State(latents, past.length + times.shape[1])
        return Bootstrap(system_of(latents, [], parameters, state, start)).simulate, state
