"""The whole likelihood: the product of every estimator's factors and the exact terms."""

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pymc as pm

from pymc_pmmh.estimators.black_box import BlackBox
from pymc_pmmh.estimators.choice import choose_estimator
from pymc_pmmh.estimators.exact_terms import ExactTerms
from pymc_pmmh.estimators.noise import best_at
from pymc_pmmh.estimators.protocol import MAX_PARTICLES, Factors, Settings, Workspace
from pymc_pmmh.model.parameters import end_to_end
from pymc_pmmh.model.structure import Structure

type Tuning = tuple[Settings, ...]
"""The settings of each estimator."""

SHARED, UNREAD = -1, -2
"""The owner of an element of θ that several units read, or none."""


class Estimate(NamedTuple):
    """Ẑ at one θ, with what determines it."""

    theta: np.ndarray
    seeds: np.ndarray
    """One for each unit of each estimator."""
    tuning: Tuning
    exact: float
    factors: tuple[Factors, ...]
    log_z: float
    """NaN stands for an infinite density."""

    @property
    def by_unit(self) -> np.ndarray:
        return np.concatenate([[], *(factors.log_z for factors in self.factors)])

    @property
    def invalid(self) -> bool:
        """Whether a NaN cost some particle its weight, or all of them."""
        return math.isnan(self.exact) or any(factors.invalid for factors in self.factors)


def check_count(value: Any, argument: str, limit: int = MAX_PARTICLES) -> int:
    is_whole = isinstance(value, int | np.integer) and not isinstance(value, bool)
    if not (is_whole and 1 <= value <= limit):
        raise ValueError(
            f"`{argument}` must be a whole number from 1 to the limit of {limit:,}, not {value!r}."
        )
    return int(value)


class Likelihood:
    """A model's estimators. Their units are numbered in one sequence, which `spans` divides."""

    def __init__(
        self, model: pm.Model, latent: Any = None, guide: Any = None,
        estimator: Callable[..., Any] | None = None, threads: int = 1,
    ) -> None:  # fmt: skip
        self.has_guide = isinstance(guide, Mapping) and bool(guide)
        """Of the user's own."""
        may_guide = self.has_guide or (isinstance(guide, str) and guide == "auto")
        if not (guide is None or may_guide or isinstance(guide, Mapping)):
            raise ValueError(
                f'`guide` must be "auto", None or a dict of latent variables, not {guide!r}.'
            )
        self.structure = Structure(model, latent, guide if isinstance(guide, Mapping) else {})
        self.model, self.parameters = model, self.structure.parameters
        parts = self.structure.parts
        self.estimators = [
            choose_estimator(part, self.parameters, may_guide, threads) for part in parts
        ]
        self.layouts = [own.layout for own in self.estimators if own.layout]
        """One for each estimator, or none beside a black box."""
        if estimator is not None:
            if parts:
                raise ValueError(
                    f"`estimator` takes the place of the filter, but the model has "
                    f"{self.layouts[0].name} to integrate out. Leave it and its data out."
                )
            self.estimators = [BlackBox(estimator, self.parameters)]
        elif latent is None and not parts:
            raise ValueError(
                "The model has no MarkovProcess. Name the variables to integrate out in `latent`, "
                "or give an `estimator`. If there is nothing to integrate out, pass `latent=[]`."
            )
        self.processes = [layout for layout in self.layouts if layout.is_process]
        self.exact_terms = ExactTerms(self.structure, self.layouts)
        self.spans = end_to_end(e.units for e in self.estimators)
        self.units = sum(e.units for e in self.estimators)
        smooth = [e.is_smooth for e in self.estimators for _ in range(e.units)]
        self.is_smooth = np.array(smooth, bool)
        self._thread = threading.local()
        self._guided: tuple[Any, Tuning] = None, ()

    def workspace(self, number: int, settings: Settings) -> Workspace:
        """This thread's workspace for an estimator. It is kept until the settings change."""
        latest = vars(self._thread)
        if (name := str(number)) not in latest or latest[name][0] != settings:
            latest[name] = settings, self.estimators[number].workspace(settings)
        return latest[name][1]

    def plain(self, particles: int) -> Tuning:
        """Settings for the bootstrap filter."""
        return (Settings(particles),) * len(self.estimators)

    def guided_at(self, theta: np.ndarray, particles: int) -> Tuning:
        """Settings for each estimator's best method at θ. All chains ask for the same."""
        if (found := self._guided)[0] != (key := (theta.tobytes(), particles)):
            found = key, tuple(best_at(own, theta, particles) for own in self.estimators)
            self._guided = found
        return found[1]

    def new_seeds(self, rng: np.random.Generator) -> np.ndarray:
        # Several times faster than `rng.integers`, which shows in a move that takes 100 µs.
        return (rng.random(self.units) * 2.0**63).astype(np.int64)

    def estimate(
        self, theta: np.ndarray, seeds: np.ndarray, tuning: Tuning, with_path: bool = False
    ) -> Estimate:
        factors = [
            self.workspace(i, settings).estimate(theta, seeds[span], range(e.units), with_path)
            for i, (e, span, settings) in enumerate(
                zip(self.estimators, self.spans, tuning, strict=True)
            )
        ]
        return _combined(theta, seeds, tuning, self.exact_terms.total(theta), factors)

    def update(self, old: Estimate, theta: np.ndarray, unit: int | None, seed: int = 0) -> Estimate:
        """The estimate at a θ that differs only in what one unit, or no unit, reads."""
        seeds = old.seeds.copy()
        factors = [own._replace(invalid=0) for own in old.factors]
        for i, span in enumerate(self.spans):
            if unit is not None and span.start <= unit < span.stop:
                seeds[unit] = seed
                only = range(unit - span.start, unit - span.start + 1)
                new = self.workspace(i, old.tuning[i]).estimate(theta, seeds[span], only, True)
                factors[i] = self._merged(i, factors[i], new, np.arange(len(new.log_z)) == only[0])
        return _combined(theta, seeds, old.tuning, self.exact_terms.total(theta), factors)

    def refresh_groups(self, old: Estimate, rng: np.random.Generator) -> Estimate:
        """Propose a new seed to each independent group, and accept or reject each on its own."""
        seeds = self.new_seeds(rng)
        factors = list(old.factors)
        taken = np.zeros(self.units, bool)
        for i, (estimator, span) in enumerate(zip(self.estimators, self.spans, strict=True)):
            if estimator.is_smooth:
                groups = range(estimator.units)
                new = self.workspace(i, old.tuning[i]).estimate(
                    old.theta, seeds[span], groups, True
                )
                log_uniform = -rng.standard_exponential(estimator.units)
                taken[span] = log_uniform < new.log_z - factors[i].log_z
                factors[i] = self._merged(i, factors[i], new, taken[span])
        seeds = np.where(taken, seeds, old.seeds)
        return _combined(old.theta, seeds, old.tuning, old.exact, factors)

    def _merged(self, number: int, old: Factors, new: Factors, taken: np.ndarray) -> Factors:
        """The units `taken` from `new`, and the others from `old`."""
        lineage = None
        if old.lineage is not None and new.lineage is not None:
            steps = np.repeat(taken, self.layouts[number].timeline.steps_in_unit)
            lineage = np.where(steps[:, None], new.lineage, old.lineage)
        log_z = np.where(taken, new.log_z, old.log_z)
        return Factors(log_z, np.where(taken, new.picks, old.picks), lineage, new.invalid)

    def paths(self, estimate: Estimate) -> dict[str, np.ndarray]:
        """The selected value of each latent variable. A lineage that was not kept is replayed."""
        paths: dict[str, np.ndarray] = {}
        for i, layout in enumerate(self.layouts):
            if (lineage := estimate.factors[i].lineage) is None:
                workspace = self.workspace(i, estimate.tuning[i])
                lineage = workspace.lineage(estimate.theta, estimate.seeds[self.spans[i]])
            paths.update(layout.paths(lineage))
        return paths

    def explain(self, estimate: Estimate) -> str:
        """Why an estimate is zero or infinite, or else what was invalid in it."""
        theta = estimate.theta
        if np.isfinite(estimate.exact):
            ranks = [
                (np.isnan(own.log_z).any(), np.isneginf(own.log_z).any(), own.invalid)
                for own in estimate.factors
            ]
            i = ranks.index(max(ranks))
            workspace = self.workspace(i, estimate.tuning[i])
            cause = workspace.explain(theta, estimate.seeds[self.spans[i]])
        else:
            cause = self.exact_terms.explain(theta)
        return f"At {self.parameters.describe(theta)}, {cause}."

    def infinite(self, estimate: Estimate) -> ValueError:
        """The error for an estimate that met an infinite density."""
        return ValueError(f"The likelihood is infinite. {self.explain(estimate)}")

    def owners(self) -> np.ndarray:
        """For each element of θ: the one unit that reads it, `SHARED` or `UNREAD`."""
        owners = np.full(self.parameters.size, UNREAD)
        for estimator, span in zip(self.estimators, self.spans, strict=True):
            first, last = estimator.readers
            own = np.where((first == last) & (owners == UNREAD), span.start + first, SHARED)
            owners = np.where(last >= 0, own, owners)
        return owners


def _combined(
    theta: np.ndarray, seeds: np.ndarray, tuning: Tuning, exact: float, factors: Sequence[Factors]
) -> Estimate:
    log_z = exact if exact < np.inf else np.nan if exact == np.inf else -np.inf
    log_z += sum(float(f.log_z[0] if len(f.log_z) == 1 else f.log_z.sum()) for f in factors)
    return Estimate(theta, seeds, tuning, exact, tuple(factors), log_z)
