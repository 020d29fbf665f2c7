"""Maximum likelihood, by warm-up's search, taken on from the bulk to the very top."""

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy.special import logsumexp

from pymc_pmmh.analysis.maximum.quasi_newton import QuasiNewton
from pymc_pmmh.analysis.output import with_progress
from pymc_pmmh.estimators.likelihood import SHARED, Likelihood
from pymc_pmmh.mcmc.moves import FEW, Block, State, Target
from pymc_pmmh.process.graphs import rebuild
from pymc_pmmh.warmup.constants import COUNTS
from pymc_pmmh.warmup.importance import standard_error
from pymc_pmmh.warmup.peaks import climb, find_peaks
from pymc_pmmh.warmup.tuning_chain import Options, TuningChain, Work

SEARCH_ROUNDS, NEWTON_STEPS, MEASUREMENTS, RUNS = 60, 16, 6, 20
CALM = 0.02
"""A step of so few standard errors, twice in a row, shows that the top is reached."""
NEAR = 0.1
"""Within so many of the top, the curvature is as it is there."""
STRICTNESS = 60
"""How much more noise matters here than to a chain. It brings the sd of log Ẑ to about 0.2."""


class Maximum(NamedTuple):
    """`point` and `standard_errors` are on the natural scale. `se` is a Monte Carlo error."""

    point: dict[str, Any]
    standard_errors: dict[str, Any]
    log_likelihood: float
    se: float


class _Objective(Target):
    """The posterior with some values held. Without `is_posterior` it has no Jacobian."""

    def __init__(self, likelihood: Likelihood, held: np.ndarray, prior: bool) -> None:
        super().__init__(likelihood)
        self.held, self.prior, self.is_posterior = held, prior, True
        self.is_free = np.zeros(len(self.parameters.discrete), bool)
        for rv, span, own in zip(
            self.parameters.rvs,
            self.parameters.value_spans,
            self.parameters.spans.values(),
            strict=True,
        ):
            self.is_free[span] = np.isnan(held[own]).all()
            if (self.is_free & self.parameters.discrete)[span].any():
                raise ValueError(
                    f"'{rv.name}' is an integer, which has no slope to follow. Give each of its "
                    "values in turn in `fixed`, and compare the results."
                )
        self.blocks = [Block(np.flatnonzero(self.is_free), SHARED)]
        terms = rebuild(self.parameters.potentials, self.parameters.placeholders)
        self._potentials = terms and self.parameters.compile([pt.add(0.0, *map(pt.sum, terms))])

    def potentials(self, theta: np.ndarray) -> float:
        """Those that read no latent value. A chain has them in its prior, but they may be data."""
        return float(self._potentials(theta)[0]) if self._potentials else 0.0

    def natural(self, position: np.ndarray) -> np.ndarray:
        return np.where(np.isnan(self.held), self.parameters.constrain(position)[2], self.held)

    def visit(
        self, state: State, position: np.ndarray, owner: int, keeps_seeds: bool,
        rng: np.random.Generator, theta: np.ndarray | None = None,
    ) -> State | None:  # fmt: skip
        new = super().visit(state, position, owner, keeps_seeds, rng, self.natural(position))
        if new is None or self.is_posterior:
            return new
        if self.prior:
            return new._replace(log_prior=new.log_prior - new.log_jacobian)
        return new._replace(log_prior=self.potentials(new.estimate.theta))


def find_maximum(
    model: pm.Model | None = None, *, prior: bool = False, fixed: Mapping[str, Any] | None = None,
    latent: Any = None, guide: Any = "auto", estimator: Callable[..., Any] | None = None,
    random_seed: Any = None, progressbar: bool = True,
) -> Maximum:  # fmt: skip
    """The parameters of greatest likelihood or, with `prior`, of greatest posterior density.

    Those in `fixed` are held at the given values, which gives a point of a profile. Without
    `prior`, the priors serve only to bound the parameters and to start the search. Every Potential
    counts as likelihood, as in PyMC's `datalogp`. The standard errors come from the curvature at
    the maximum, and `log_likelihood` from fresh runs there.
    """
    likelihood = Likelihood(pm.modelcontext(model), latent, guide, estimator)
    parameters, rng = likelihood.parameters, np.random.default_rng(random_seed)
    held, start = _held(likelihood, {getattr(k, "name", k): v for k, v in (fixed or {}).items()})
    objective = _Objective(likelihood, held, prior)
    chain = TuningChain(objective, start, Options(None, None, False), rng)
    chain.move_to(np.where(objective.is_free, [chain.state.position, start], start), np.r_[99, 0])
    if not np.array_equal(chain.state.estimate.theta, objective.natural(chain.state.position)):
        raise ValueError("The likelihood is zero at the start, with the values in `fixed`.")
    search = QuasiNewton(
        objective.blocks[0], lambda *at: chain.visit(objective.blocks[0], *at), rng
    )
    deque(with_progress(_ascend(chain, objective, search), "Maximum", progressbar), 0)

    position, theta = chain.state.position, objective.natural(chain.state.position)
    steps = np.zeros((search.size, len(position)))
    steps[:, objective.is_free] = 1e-4 * search.axes.T
    slopes = [objective.natural(position + step) - theta for step in steps]
    errors = np.linalg.norm(np.reshape(slopes, (search.size, len(theta))), axis=0) / 1e-4
    tuning = chain.state.estimate.tuning
    runs = np.array(
        [likelihood.estimate(theta, likelihood.new_seeds(rng), tuning).log_z for _ in range(RUNS)]
    )
    return Maximum(
        parameters.to_point(theta), parameters.to_point(errors),
        float(logsumexp(runs) - np.log(RUNS)) + objective.potentials(theta), standard_error(runs),
    )  # fmt: skip


def _held(likelihood: Likelihood, fixed: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    """θ with NaN for what is free, and a start. A value on a bound has no position of its own."""
    parameters = likelihood.parameters
    point = parameters.to_point(parameters.constrain(parameters.default_position)[2])
    if unknown := sorted(set(fixed) - set(point)):
        raise KeyError(f"`fixed` has {unknown}, but the parameters are {list(point)}.")
    theta = parameters.from_point(point | fixed)
    is_fixed = np.repeat([name in fixed for name in point], [np.size(v) for v in point.values()])
    start = parameters.unconstrain(theta)
    if np.isnan(start).any():
        raise ValueError(f"`fixed` has a value outside its parameter's range: {fixed}.")
    return np.where(is_fixed, theta, np.nan), np.nan_to_num(start, posinf=30, neginf=-30)


def _ascend(chain: TuningChain, objective: _Objective, search: QuasiNewton) -> Work[None]:
    """The prior first leads the search to the bulk, and keeps it from running off on the way."""
    peaks = (yield from find_peaks(chain, SEARCH_ROUNDS, kind=QuasiNewton)) if search.size else []
    objective.is_posterior, tops = False, []
    for peak in peaks:
        chain.state = peak.state
        chain.move_to(peak.state.position[None], np.zeros(1))
        tops.append((yield from climb(chain, SEARCH_ROUNDS, peak.axes, QuasiNewton)))
    chain.tuner.strictness = STRICTNESS
    if tops:
        chain.state, [search.axes], *_ = max(tops, key=lambda top: top.state.lp)
        search.widest = 3 * max(abs(peak.axes[0]).max() for peak in peaks)
    chain.retune(COUNTS[-1])
    if tops:
        yield from (_by_newton if search.size <= FEW else _by_quasi_newton)(chain, search)


def _step(chain: TuningChain, search: QuasiNewton, careful: bool) -> Work[float]:
    """One step to the top, and its root mean square in standard errors."""
    before = chain.state.position
    chain.state = yield from search.to_top(chain.state, careful)
    moved = np.linalg.solve(search.axes, (chain.state.position - before)[search.block.coordinates])
    return float(np.sqrt((moved**2).mean()))


def _by_newton(chain: TuningChain, search: QuasiNewton) -> Work[None]:
    """The last two steps are the most careful: they give the standard errors."""
    calm = 0
    for step in range(NEWTON_STEPS - 2):
        if step % 6 == 5:
            chain.retune(COUNTS[-1])
        moved = yield from _step(chain, search, careful=False)
        if (calm := calm + 1 if search.settled and moved < CALM else 0) == 2:
            break
    for _ in range(2):
        yield from _step(chain, search, careful=True)


def _by_quasi_newton(chain: TuningChain, search: QuasiNewton) -> Work[None]:
    """Cheap steps until they stall, and then careful ones until one finds little left to do."""
    calm = 0
    for _ in range(2 * search.size):
        moved = yield from _step(chain, search, careful=False)
        if (calm := calm + 1 if moved < CALM / search.size**0.5 + search.noise else 0) == 2:
            break
    search.measures = True
    for _ in range(MEASUREMENTS):
        chain.retune(COUNTS[-1])
        axes = search.axes.copy()
        moved = yield from _step(chain, search, careful=True)
        # Noise spoils the curvature along an axis that was too short.
        stretch = np.linalg.norm(np.linalg.solve(axes, search.axes), 2)
        if moved < NEAR and stretch < (1.5 if search.noise > 1e-4 else 4):
            return
