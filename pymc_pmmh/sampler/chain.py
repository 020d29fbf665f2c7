"""One chain: its warm-up, and then a fixed kernel."""

from functools import partial
from typing import Any, Self

import numpy as np
from pymc.stats.convergence import SamplerWarning, WarningType

from pymc_pmmh.sampler import stats
from pymc_pmmh.sampler.moves import Kernel, Outcome, State, Target
from pymc_pmmh.sampler.points import Points
from pymc_pmmh.sampler.start import first_state
from pymc_pmmh.sampler.warmup import Options, WarmUp
from pymc_pmmh.sampler.watch import Watch, is_invalid


class Chain:
    def __init__(
        self, target: Target, points: Points, state: State, kernel: Kernel, warm_up: WarmUp | None
    ) -> None:
        self.target, self.points, self.state, self.kernel, self.warm_up = (
            target,
            points,
            state,
            kernel,
            warm_up,
        )
        self.watch = Watch(target.likelihood, len(target.blocks))
        self.acceptance_rate = 0.0
        """A moving average, for the progress bar."""
        self._recorded: tuple[Any, ...] = (None, None, None)
        self._kernel_stats: tuple[Any, ...] = (None, None)

    @classmethod
    def start(
        cls, target: Target, points: Points, position: np.ndarray, options: Options, tune: int,
        rng: np.random.Generator,
    ) -> Self:  # fmt: skip
        new_start = partial(first_state, target.likelihood, position, options.particles, rng)
        warm_up = WarmUp(target, new_start, options, tune, rng)
        return cls(target, points, warm_up.state, warm_up.kernel, warm_up)

    def _moves(self, tuning: bool, rng: np.random.Generator) -> list[Outcome]:
        outcomes: list[Outcome] = []
        if warm_up := self.warm_up:
            warm_up.advance() if tuning else warm_up.finish()
            self.state, self.kernel = warm_up.state, warm_up.kernel
            if tuning:
                outcomes, warm_up.outcomes = warm_up.outcomes, []
                return outcomes
            self.warm_up = None
        for sweep in range(self.kernel.moves):
            for outcome in self.target.sweep(self.state, self.kernel, sweep, rng):
                self.state = outcome.state
                outcomes.append(outcome)
        return outcomes

    def draw(
        self, tuning: bool, rng: np.random.Generator
    ) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        """Make one draw's moves, and return its point and stats."""
        outcomes = self._moves(tuning, rng)
        if self._recorded[0] is not self.state:
            self._recorded = (
                self.state,
                self.points.of(self.state),
                stats.of_state(self.target.likelihood, self.state),
            )
        if self._kernel_stats[0] is not self.kernel:
            self._kernel_stats = self.kernel, stats.of_kernel(self.target, self.kernel)
        accepted = sum(outcome.accepted for outcome in outcomes) / max(len(outcomes), 1)
        self.acceptance_rate += 0.02 * (accepted - self.acceptance_rate) * bool(outcomes)
        message = self.watch.message(outcomes, tuning)
        return self._recorded[1], self._recorded[2] | self._kernel_stats[1] | {
            "accepted": accepted,
            "acceptance_rate": self.acceptance_rate,
            "invalid": sum(map(is_invalid, outcomes)),
            "warning": SamplerWarning(WarningType.BAD_PARAMS, message, "warn") if message else None,
        }
