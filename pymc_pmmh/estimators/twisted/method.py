"""The twisted filter (Guarniero, Johansen and Lee, 2017), compiled for one system."""

from functools import cached_property, partial

import numpy as np

from pymc_pmmh.compiler.expressions import Expr
from pymc_pmmh.compiler.program import Program
from pymc_pmmh.compiler.system import System
from pymc_pmmh.estimators.loop import LOOK_AHEAD, PROPAGATE, WEIGH, Plan
from pymc_pmmh.estimators.plan import at_data, at_transitions, make_plan, weighted
from pymc_pmmh.estimators.protocol import Derivatives, Method, NotApplicableError, Settings
from pymc_pmmh.estimators.twisted import coordinates
from pymc_pmmh.estimators.twisted.approximation import approximation_at, compile_adjoints
from pymc_pmmh.estimators.twisted.reference import learn_reference
from pymc_pmmh.estimators.twisted.transitions import count_sites, noise_free, tilted
from pymc_pmmh.estimators.twisted.workspace import Parts, TwistedFilter

MAX_COORDINATES, MAX_PAIRS = 400, 1000
MAX_COEFFICIENTS = 2**27


class Twisted:
    def __init__(self, system: System) -> None:
        layout = system.layout
        if layout.size > MAX_COORDINATES:
            raise NotApplicableError(f"a guide takes at most {MAX_COORDINATES} states")
        frame, transitions, densities = coordinates.with_signals(system)
        read, pairs = coordinates.read_by_data(frame, densities)
        if not frame.noises or not len(read):
            raise NotApplicableError
        size = frame.coordinates + frame.noises
        if (
            size > 2 * MAX_COORDINATES
            or layout.timeline.steps * frame.coordinates**2 > MAX_COEFFICIENTS
        ):
            raise NotApplicableError("a guide for so many states and steps would take over 1 GiB")
        if len(pairs) > MAX_PAIRS:
            raise NotApplicableError("its data read too many states at once for a guide")

        moves: list[dict[int, Expr]] = []
        predicted = [noise_free(own, frame.noise + own.noises) for own in transitions]
        for own in (tilted(own, frame.noise + own.noises) for own in transitions):
            outputs = dict(zip(frame.coordinate_rows.tolist(), own.state, strict=True))
            moves.append(outputs | weighted(own.log_weight, frame.size))
        data = [weighted(density, frame.size) for density in densities]
        guesses = [dict(enumerate(own, frame.predicted)) for own in predicted]
        program = Program(system.environment, [*data, *moves, *guesses], layout.name)
        kernels, terms, kinds = program.kernels, len(data), len(moves)
        self.parts = Parts(
            layout, program, frame, read, pairs,
            gaussians=[own.noises for own in transitions],
            noises=[own.noises + len(count_sites(own)) for own in transitions],
            slopes=list(map(coordinates.nonzero_slopes, predicted)),
            predictions=at_transitions(LOOK_AHEAD, layout, kernels[-kinds:]),
            moves=at_transitions(PROPAGATE, layout, kernels[terms:-kinds]),
            data=at_data(WEIGH, layout, kernels[:terms]),
            is_normal=not any(own.other_draws for own in transitions),
        )  # fmt: skip
        self._logged = coordinates.multiplicative(system, frame, transitions[-1])
        self._expressions = predicted, densities

    @cached_property
    def _stencil_plan(self) -> Plan:
        return make_plan(self.parts.layout, [*self.parts.predictions, *self.parts.data])

    def learn(self, theta: np.ndarray, particles: int) -> Settings | None:
        reference = learn_reference(self.parts, self._stencil_plan, self._logged, theta)
        return Settings(particles, Method.TWISTED, reference) if reference else None

    def derivatives(self) -> Derivatives:
        """For a system whose draws are normal, or are counts, which it takes as normal."""
        adjoints = compile_adjoints(self.parts, *self._expressions)
        at = partial(approximation_at, self.parts, self._stencil_plan, adjoints, self._logged)
        tables = list(self.parts.program.environment.tables)
        return Derivatives(tables, float(np.dot(self.cost, [2, 16])), at)

    @cached_property
    def cost(self) -> tuple[float, float]:
        parts, steps = self.parts, self.parts.layout.timeline.steps
        size, noises, slopes = parts.frame.coordinates, parts.noises[-1], len(parts.slopes[-1])
        moves, data = (sum(own.cost for own in calls) for calls in (parts.moves, parts.data))
        stencil = moves * (1 + 2 * (size + noises)) + data * 2 * (
            1 + len(parts.read) + len(parts.pairs)
        )
        algebra = size * (slopes + size * (1 + noises / 2)) / 2 + 30 * (size + noises)
        fixed = steps * (200 + algebra) + stencil + 37 * sum(len(own.steps) for own in parts.data)
        if parts.takes_lattice:
            return fixed, (moves + data) / 2 + steps * (1 + 1.5 * noises)
        each = 2.7 + 2.4 * noises + 2 * size + 0.06 * (size + noises) ** 2
        return fixed, 2 * moves + data + steps * each

    def workspace(self, settings: Settings) -> TwistedFilter:
        return TwistedFilter(self.parts, self._stencil_plan, settings)
