"""`PMMH`, the step that PyMC calls."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import pymc as pm
import xarray as xr
from pymc.step_methods.compound import BlockedStep, StepMethodState
from pymc.step_methods.state import dataclass_state
from rich.progress import TextColumn
from rich.table import Column

from pymc_pmmh import stats
from pymc_pmmh.chain import Chain
from pymc_pmmh.estimators.likelihood import check_count
from pymc_pmmh.estimators.source import LikelihoodSource
from pymc_pmmh.mcmc.moves import Target
from pymc_pmmh.mcmc.points import Points
from pymc_pmmh.model.names import variable_names
from pymc_pmmh.process.pymc_internals import needs_no_logp
from pymc_pmmh.warmup.earlier import earlier_draws, earlier_positions
from pymc_pmmh.warmup.schedule import WarmUp
from pymc_pmmh.warmup.tuning_chain import Options, TuningChain

ALONE = (
    "PMMH must move every parameter, with no other step beside it: the estimate of the likelihood "
    "that it holds is void once another step changes a parameter or the path."
)


@dataclass_state
class PMMHState(StepMethodState):
    checkpoint: dict[str, Any] | None


@needs_no_logp
class PMMH(BlockedStep):
    """Particle marginal Metropolis–Hastings, for `pm.sample(step=PMMH())`.

    Parameters
    ----------
    vars
        PMMH moves every parameter, so this must name all of them or be left out.
    latent
        Variables to integrate out, beside every `MarkovProcess`: independent effects, or PyMC's
        random walks, `AR` and `EulerMaruyama`.
    num_particles
        For each series or group. "auto" chooses the count in warm-up.
    guide
        Where particles come from. "auto" learns a guide and keeps it if it pays; None is the model
        itself. A dict maps independent effects to a `.dist()`, and a process to a function like its
        transition.
    moves_per_draw
        Moves between stored draws. "auto" makes draws nearly independent, with at most 100.
    proposal
        `proposal(point, rng)` returns a new point and log r(θ | θ′) − log r(θ′ | θ). Points are
        dicts of natural-scale values.
    estimator
        `estimator(point, rng)` returns the log of an unbiased estimate of the likelihood, to which
        the model's own observed variables add.
    warm_start
        An earlier fit of a like model, from which warm-up begins. The data and the priors may
        differ, and parameters match by name and label.
    threads
        The most that each chain may use. They do not change the draws.
    model
        By default, that of the enclosing `with` block.
    """

    name = "pmmh"
    default_tune_steps = 500
    _state_class = PMMHState

    def __new__(cls, *args: Any, **kwargs: Any) -> "PMMH":
        return object.__new__(cls)  # PyMC's would look for `vars` and split the step among them.

    def __getnewargs_ex__(self) -> tuple[tuple[()], dict[str, Any]]:
        return (), {}

    def __init__(
        self,
        vars: Any = None,
        *,
        latent: Any = None,
        num_particles: int | Literal["auto"] = "auto",
        guide: Literal["auto"] | Mapping[Any, Any] | None = "auto",
        moves_per_draw: int | Literal["auto"] = "auto",
        proposal: Callable[..., Any] | None = None,
        estimator: Callable[..., Any] | None = None,
        warm_start: xr.DataTree | None = None,
        threads: int = 1,
        model: pm.Model | None = None,
    ) -> None:
        self.model = pm.modelcontext(model)
        particles = None if num_particles == "auto" else check_count(num_particles, "num_particles")
        moves = None
        if moves_per_draw != "auto":
            moves = check_count(moves_per_draw, "moves_per_draw", 10**5)
        threads = check_count(threads, "threads", 1024)
        if proposal is not None and not callable(proposal):
            raise TypeError("`proposal` must be a function `proposal(point, rng)`.")
        textbook = particles is not None and guide is None and moves == 1
        self.options = Options(particles, moves, textbook)
        self.latent, self.proposal = latent, proposal
        self.source = LikelihoodSource(self.model, latent, guide, estimator, threads)
        self.vars = self.model.value_vars
        if vars is not None:
            named, parameters = set(variable_names(vars)), self.source.current().parameters
            pairs = zip(parameters.rvs, parameters.value_vars, strict=True)
            if left_out := [rv.name for rv, value in pairs if not named & {rv.name, value.name}]:
                raise ValueError(f"`vars` leaves out {left_out}. {ALONE}")
        self._earlier, self._number = None, 0
        if warm_start is not None:
            self._earlier = earlier_draws(warm_start, self.source.current().parameters)
        self.rng = np.random.default_rng()
        self.tune = True
        self.resume_from: Sequence[dict[str, Any]] = ()
        """For each chain, the stats of a draw from which to go on."""
        self._returned: dict[str, bytes] = {}
        self._prepared: tuple[Target, Points, dict[str, Any]] | None = None
        self._tune_draws = self.default_tune_steps
        self.checkpoint = None

    def _prepare(self) -> tuple[Target, Points, dict[str, Any]]:
        likelihood = self.source.current()
        if self._prepared is None or self._prepared[0].likelihood is not likelihood:
            target = Target(likelihood, self.proposal)
            if not self.options.random_walk_only:
                _ = target.force  # Compiled once, before PyMC forks its chains.
            self._prepared = target, Points(likelihood), stats.of_origin(self.model, self.latent)
        return self._prepared

    @property
    def target(self) -> Target:
        return self._prepare()[0]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_prepared": None, "_chain": None}

    # These follow the data, which may change between two fits.
    @property
    def stats_dtypes_shapes(self) -> dict[str, tuple[Any, list[int]]]:
        return stats.declare(self.target)

    @property
    def stats_dtypes(self) -> list[dict[str, Any]]:
        """PyMC's default backend ignores declared shapes, but takes them as part of a dtype."""
        declared = self.stats_dtypes_shapes.items()
        return [
            {
                name: np.dtype((kind, tuple(shape))) if shape else kind
                for name, (kind, shape) in declared
            }
        ]

    @property
    def checkpoint(self) -> dict[str, Any] | None:
        """The stats of the latest draw after warm-up. Setting it takes the chain back there."""
        return self._checkpoint

    @checkpoint.setter
    def checkpoint(self, value: dict[str, Any] | None) -> None:
        self._checkpoint = value
        self._chain: Chain | None = None

    def setup_chain(self, rng: np.random.Generator, tune: int, draws: int) -> None:
        super().setup_chain(rng, tune, draws)
        self._tune_draws, self.tune = tune, tune > 0
        # PyMC does not say which chain this is, but it spawns their generators in order.
        seed: Any = self.rng.bit_generator.seed_seq
        self._number = seed.spawn_key[-1] if seed.spawn_key else 0
        self.checkpoint = self.resume_from[self._number] if self.resume_from else None

    def _new_chain(self, point: dict[str, np.ndarray]) -> Chain:
        target, points, self._origin = self._prepare()
        if self._checkpoint is None:
            start, options = target.parameters.from_values(point), self.options
        else:
            state, sampler = stats.read_chain(target, self._checkpoint)
            if sampler.proposals:
                return Chain(target, points, state, sampler, None)
            start = state.position
            options = Options(int(self._checkpoint["num_particles"]) or None, None, False)
        earlier = None
        if self._earlier is not None:
            own = self._earlier.isel(chain=self._number % self._earlier.sizes["chain"])
            earlier = earlier_positions(own, target.parameters, self.rng)
        hint = None if earlier is None else earlier[-1]
        chain = TuningChain(target, start, options, self.rng, hint)
        warm_up = WarmUp(chain, self._tune_draws * self.tune, earlier)
        return Chain(target, points, chain.state, warm_up.sampler, warm_up)

    def step(
        self, point: dict[str, np.ndarray]
    ) -> tuple[dict[str, np.ndarray], list[dict[str, Any]]]:
        if self._chain is None:
            self._chain = self._new_chain(point)
        elif any(point[name].tobytes() != value for name, value in self._returned.items()):
            raise ValueError(f"Another step has changed the point. {ALONE}")
        values, draw_stats = self._chain.draw(self.tune, self.rng)
        draw_stats |= self._origin
        packed = {"packed_proposals": self._chain.packed_proposals}
        self._checkpoint = None if self.tune else draw_stats | packed
        # PyMC reads the point by position, so its order is kept.
        new = {name: np.asarray(values[name], old.dtype) for name, old in point.items()}
        self._returned = {name: value.tobytes() for name, value in new.items()}
        return new, [draw_stats]

    @staticmethod
    def _progressbar_config(n_chains: int = 1) -> tuple[list[Any], dict[str, list[float]]]:
        shown = {
            "log_z_hat": ("log Ẑ", ".1f", 8),
            "num_particles": ("Particles", "d", 9),
            "accepted": ("Accepted", ".2f", 8),
        }
        columns = [
            TextColumn(
                f"{{task.fields[{name}]:{form}}}", table_column=Column(title, min_width=width)
            )
            for name, (title, form, width) in shown.items()
        ]
        return columns, {name: [0] * n_chains for name in shown}

    @staticmethod
    def _make_progressbar_update_functions() -> tuple[Callable[..., Any]]:
        def update(draw: dict[str, Any]) -> dict[str, Any]:
            shown = {name: draw[name] for name in ("log_z_hat", "num_particles")}
            return shown | {"accepted": draw["acceptance_rate"]}

        return (update,)
