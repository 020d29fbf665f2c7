"""The particle filter as an estimator. With one step to a unit, it is the importance sampler."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np

from pymc_pmmh.estimators.failure import explain_failure
from pymc_pmmh.estimators.protocol import Factors, Settings
from pymc_pmmh.estimators.run import UNTWISTED, Run
from pymc_pmmh.graph.parameters import Parameters
from pymc_pmmh.graph.structure import Part
from pymc_pmmh.graph.system import System, build_system
from pymc_pmmh.graph.twist import look_kernel, steer_kernel
from pymc_pmmh.kernels import twist as twisting
from pymc_pmmh.kernels.filter import Twist

MAX_TWISTED_SIZE = 40


class Filter:
    """Estimates the likelihood of the data that read one part of a model's latent variables."""

    def __init__(self, part: Part, parameters: Parameters) -> None:
        self.part, self.parameters = part, parameters
        self.system = build_system(part, parameters)
        self.name, self.units, self.is_iid = self.system.name, self.system.units, self.system.is_iid
        self._run: tuple[Settings, Run] | None = None
        self._ready: tuple[Run, bytes, range] | None = None

    def readers(self) -> tuple[np.ndarray, np.ndarray]:
        return self.system.lowest_reader, self.system.highest_reader

    @cached_property
    def guided_system(self) -> System | None:
        """The system that a twist can act on, if there is one."""
        system = self.system
        if any(
            latent.init_weight is not None or latent.step_weight is not None
            for latent in system.latents
        ):
            return None
        if system.has_other_draws:
            open_at = partial(System, system.latents, self.part.terms, self.parameters)
            # Draws by quantile add Gaussian noises, whose number only a first build shows.
            system = open_at(system.size + open_at(0).gaussians)
        fits = 0 < system.noises <= MAX_TWISTED_SIZE and system.size <= MAX_TWISTED_SIZE
        return system if fits and system.rows else None

    def start(self, theta: np.ndarray, settings: Settings, units: range | None = None) -> Run:
        """Make ready to run at θ. The result holds until the next call."""
        if self._run is None or self._run[0] != settings:
            self._run = settings, self._new_run(settings)
        run = self._run[1]
        if (ready := (run, theta.tobytes(), units or range(self.units))) == self._ready:
            return run
        self._ready = None  # In case of an interrupt.
        run.system.env.fill(run.plan.env, theta)
        if settings.reference is not None:
            (fit, arguments), units = self._fit, units or range(self.units)
            fit(
                run.plan,
                units.start,
                units.stop,
                settings.reference.moments,
                settings.look_ahead,
                self._defence,
                *arguments,
                run.twist.coefficients,
            )
        self._ready = ready
        return run

    def _new_run(self, settings: Settings) -> Run:
        if settings.reference is None or (system := self.guided_system) is None:
            return Run(self.system, UNTWISTED, settings.particles)
        look = look_kernel(system.logged, system.noises, system.noises > system.gaussians)
        steer = steer_kernel(system.size, system.noises, system.gaussians, self._defence > 0)
        width = sum(map(math.prod, twisting.layout(system.size, system.noises).values()))
        coefficients = np.zeros((len(system.plan.moves), width))
        return Run(system, Twist(look.address, steer.address, coefficients), settings.particles)

    @cached_property
    def _defence(self) -> float:
        steps = int(np.diff(self.system.timeline.first_step).max())
        return (
            twisting.defence(steps) if self.guided_system and self.guided_system.gaussians else 0.0
        )

    @cached_property
    def _fit(self) -> tuple[Callable[..., None], tuple[np.ndarray, ...]]:
        system = self.guided_system
        assert system is not None
        system.compile_quiet_moves()
        points = twisting.stencils(system.size, system.noises)
        frames = [
            np.zeros((system.size + system.noises + 1, points[i].shape[1])) for i in (0, 0, 1)
        ]
        return twisting.fitter(system.size, system.noises), (
            np.array(system.logged),
            *points,
            *frames,
        )

    def estimate(
        self,
        theta: np.ndarray,
        seeds: np.ndarray,
        settings: Settings,
        units: range,
        with_path: bool,
    ) -> Factors:
        return self.start(theta, settings, units).estimate(seeds, units, with_path)

    def merge(self, old: Factors, new: Factors, taken: np.ndarray) -> Factors:
        """The units `taken` from `new`, and the others from `old`."""
        lineage = None
        if old.lineage is not None and new.lineage is not None:
            steps = np.repeat(taken, np.diff(self.system.timeline.first_step))
            lineage = np.where(steps[:, None], new.lineage, old.lineage)
        return Factors(
            np.where(taken, new.log_z, old.log_z), np.where(taken, new.picks, old.picks), lineage
        )

    def paths(self, lineage: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        """The values of the model's variables along a lineage."""
        for rv, index in self._path_index.items():
            yield rv.name, lineage.take(index).astype(rv.dtype, copy=False)

    @cached_property
    def _path_index(self) -> dict[Any, np.ndarray]:
        kept, size = self.system.timeline.kept, self.system.size
        return {
            rv: kept[c.unit, c.time] * size + c.component for rv, c in self.system.cells.items()
        }

    def dims(self, rv: Any) -> tuple[str, ...]:
        """A latent variable's dims, as they are named in a fit."""
        given = self.parameters.model.named_vars_to_dims.get(rv.name) or [None] * rv.ndim
        return tuple(dim or f"{rv.name}_dim_{axis}" for axis, dim in enumerate(given))

    @property
    def axes(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The dims that index the units, and the dim of time if there is one."""
        latent = self.system.latents[0]
        dims = self.dims(next(iter(latent.cells)))
        return tuple(dims[a] for a in latent.unit_axes), tuple(dims[a] for a in latent.time_axes)

    def explain(self, theta: np.ndarray, seeds: np.ndarray, settings: Settings, unit: int) -> str:
        return explain_failure(self.start(theta, settings), unit, seeds[unit])
