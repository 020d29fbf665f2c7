"""A particle filter that fits its guide at each θ."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pymc_pmmh.compiler.codegen import Kernel
from pymc_pmmh.compiler.program import Program
from pymc_pmmh.estimators.loop import LOOK_AHEAD, PROPAGATE, Plan
from pymc_pmmh.estimators.particle_filter import ParticleFilter
from pymc_pmmh.estimators.plan import Calls, make_plan, without_data_after
from pymc_pmmh.estimators.protocol import Filtered, Reference, Settings
from pymc_pmmh.estimators.twisted import groups, kernels
from pymc_pmmh.estimators.twisted.centring import DEFENCE, NEAR, Centring, fitter
from pymc_pmmh.estimators.twisted.coordinates import Frame, columns
from pymc_pmmh.estimators.twisted.stencils import Fitting, Kind, new_stencils
from pymc_pmmh.model.layout import Layout
from pymc_pmmh.numerics.native import VECTOR

RESAMPLE_BELOW = 0.9
"""Weights that look ahead lose little by it, and only even ones let opposite noises cancel."""
UNROLLED_FIT = 2
"""The most coordinates, and noises, for which the fit is compiled apart."""


class Parts(NamedTuple):
    """All that is known of a twisted filter before θ. Lists have an entry for each kind of step."""

    layout: Layout
    program: Program
    frame: Frame
    read: np.ndarray
    pairs: np.ndarray
    gaussians: list[int]
    noises: list[int]
    slopes: list[np.ndarray]
    predictions: list[Calls]
    moves: list[Calls]
    data: list[Calls]
    is_normal: bool  # Whether all its draws are.

    @property
    def unrolled(self) -> tuple[int, int]:
        """The coordinates and noises for which the passes are compiled. Zero stands for any."""
        if max(self.frame.coordinates, self.frame.noises) > UNROLLED_FIT:
            return 0, 0
        return self.frame.coordinates, self.frame.noises * (len(set(self.noises)) == 1)

    @property
    def takes_lattice(self) -> bool:
        is_small = self.frame.noises <= groups.MOST_NOISES
        return self.is_normal and is_small and not self.layout.is_process


@dataclass(frozen=True, eq=False)
class Anchor(Reference):
    """The path from which the guide at every θ starts. `Centring` describes the arrays."""

    moments: np.ndarray
    logged: np.ndarray
    varies: np.ndarray
    floors: np.ndarray
    rounds: int
    """The most times that the reference may be moved at one θ."""
    defence: float = DEFENCE


class TwistedFilter(ParticleFilter):
    """With `traces_all`, a lineage also has the log weight, the noise and the signals."""

    def __init__(
        self, parts: Parts, stencil_plan: Plan, settings: Settings, traces_all: bool = False
    ) -> None:
        anchor = settings.reference
        assert isinstance(anchor, Anchor)
        layout, frame, timeline = parts.layout, parts.frame, parts.layout.timeline
        self._parts, self._anchor = parts, anchor
        self.kinds = [self._kind(i, own) for i, own in enumerate(timeline.steps_by_kind)]
        traced = frame.log_twist if traces_all else frame.size
        on_lattice = parts.takes_lattice and settings.particles >= groups.FEWEST_PARTICLES
        plan = self._lattice_plan() if on_lattice else self._plan()
        super().__init__(layout, parts.program, plan, settings.particles, frame.rows, traced)
        if on_lattice:
            groups.lay_out(frame, self.memory.frame, settings.particles)

        size = max(frame.coordinates, frame.noises)
        self.fitting = Fitting(
            stencil_plan, self.memory.env, anchor.moments.copy(), anchor.logged,
            frame.coordinate_rows, parts.read, parts.pairs,
            new_stencils(frame.rows, len(parts.read) + len(parts.pairs)), np.zeros((3, size)),
            np.zeros((2, size * size)), np.zeros(1, bool),
        )  # fmt: skip
        last_seen = -1 if settings.foresight is None else max(settings.foresight - 1, 0)
        self._centring = Centring(
            anchor.moments, anchor.varies, anchor.floors, timeline.kept[:, last_seen].copy(),
            np.zeros((self.longest, anchor.moments.shape[1], VECTOR)),
            np.zeros((frame.rows, VECTOR)), np.zeros(layout.units, bool),
            0.0 if on_lattice else anchor.defence,
        )  # fmt: skip
        self._fit = fitter(*parts.unrolled)

    def _kind(self, number: int, steps: np.ndarray) -> Kind:
        parts, frame = self._parts, self._parts.frame
        noises, slopes = parts.noises[number], parts.slopes[number]
        at, state_slopes = (
            columns(frame.coordinates, noises, len(slopes)),
            slopes[:, 1] < frame.size,
        )
        return Kind(
            noises, parts.gaussians[number], slopes, int(state_slopes.sum()), at,
            np.zeros((len(steps), at.end)), np.array(steps, np.int64),
            new_stencils(frame.rows, noises + frame.size * bool(state_slopes.any())),
        )  # fmt: skip

    def _lattice_plan(self) -> Plan:
        parts, [move] = self._parts, self._parts.moves
        kernel = Kernel(groups.scatter(parts.frame), self.kinds[0].coefficients, 0.0)
        return make_plan(parts.layout, [move._replace(kernel=kernel), move, *parts.data])

    def _plan(self) -> Plan:
        parts, frame, logged = self._parts, self._parts.frame, tuple(self._anchor.logged.tolist())
        calls, softened = [], parts.noises != parts.gaussians
        for number, (kind, move) in enumerate(zip(self.kinds, parts.moves, strict=True)):
            reference, look, steer = (
                Calls(stage, move.steps, Kernel(function, kind.coefficients, 0.0))
                for stage, function in [
                    (LOOK_AHEAD, kernels.reference_noise(frame, kind.noises)),
                    (LOOK_AHEAD, kernels.look_ahead(frame, kind.noises, logged, softened)),
                    (PROPAGATE, kernels.steer(frame, kind.noises, kind.gaussians)),
                ]
            )
            calls += [reference, parts.predictions[number], look, steer, move]
        inherited = range(frame.log_twist, frame.centre + parts.noises[-1])
        plan = make_plan(parts.layout, [*calls, *parts.data], parts.gaussians, inherited)
        return plan._replace(resample_below=RESAMPLE_BELOW)

    def fit(self, units: range, rounds: int, near: float = 0.0, far: bool = False) -> float:
        """Fit the guide at the θ in the memory, and return what moving its reference gained."""
        kinds = self.kinds[0], self.kinds[-1]
        gain = self._fit(
            self.fitting, self._centring, kinds, units.start, units.stop, rounds, near, far
        )
        self.program.raise_callback_errors()
        return gain

    def fit_from(self, moments: np.ndarray, rounds: int, near: float = 0.0) -> None:
        """Fit every unit, with another reference than the anchor to start from."""
        self.fitting.reference[:], self._centring.moved[:] = moments, False
        self.fit(range(self.layout.units), rounds, near)

    def filtered(
        self, theta: np.ndarray, seeds: np.ndarray, with_means: bool = False,
        length: int | None = None,
    ) -> Filtered:  # fmt: skip
        """Later data must not pull on the reference: this θ may suit only the earlier ones."""
        whole, steps = self.fitting, self._parts.layout.timeline.kept[:, :length][:, -1]
        self.fitting, self._ready = whole._replace(plan=without_data_after(whole.plan, steps)), None
        try:
            found = super().filtered(theta, seeds, with_means, length)
        finally:
            self.fitting, self._ready = whole, None
        # Across a gap the guide steers for the next data, which would add noise but no news.
        log_z = np.c_[np.zeros(len(found.log_z)), found.log_z]
        latest = self.layout.latest_data[:, : found.log_z.shape[1]]
        return found._replace(log_z=np.take_along_axis(log_z, latest, axis=1))

    def prepare(self, theta: np.ndarray, units: range) -> None:
        super().prepare(theta, units)
        self.fit(units, self._anchor.rounds, NEAR)
