"""All that the sampler, warm-up and the analyses know of an estimator."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, Protocol

import numpy as np
from pytensor.graph.basic import Variable

from pymc_pmmh.model.layout import Layout
from pymc_pmmh.model.parameters import Parameters
from pymc_pmmh.model.state import State

MAX_PARTICLES = 10**7


class Method(IntEnum):
    """The ways to integrate out latent variables. Fits store these numbers."""

    BOOTSTRAP = 0
    TWISTED = 1
    FORWARD = 2
    KALMAN = 3
    RAO_BLACKWELL = 4

    @property
    def is_exact(self) -> bool:
        return self in (Method.FORWARD, Method.KALMAN)

    @property
    def label(self) -> str:
        return (
            "bootstrap filter", "twisted filter", "forward algorithm", "Kalman filter",
            "Rao-Blackwellised filter",
        )[self]  # fmt: skip


class NotApplicableError(Exception):
    """A method cannot serve a system. A message, if there is one, says what little is amiss."""


@dataclass(frozen=True, eq=False)
class Reference:
    """The path around which a guide is fitted. It is a pure function of the θ it was learnt at."""

    theta: np.ndarray


class Settings(NamedTuple):
    """What warm-up tunes in an estimator."""

    particles: int
    method: Method = Method.BOOTSTRAP
    reference: Reference | None = None
    foresight: int | None = None
    """A guide may look ahead to the data of this many first times, or by default to all."""


class Factors(NamedTuple):
    """One estimator's share of an estimate."""

    log_z: np.ndarray
    """For each unit. NaN stands for an infinite density, which is an error in the model."""
    picks: np.ndarray
    """Each unit's final particle whose lineage is the path."""
    lineage: np.ndarray | None
    """The selected state after each step, if that was asked for and cheap to keep."""
    invalid: int = 0
    """How many particles lost their weight to an invalid draw or a NaN."""


class Filtered(NamedTuple):
    """By unit and time, what is known from the data so far."""

    log_z: np.ndarray
    ess: np.ndarray
    means: np.ndarray


class Particles(NamedTuple):
    """A whole run, by unit and time, with the particles along the last axis."""

    states: np.ndarray
    log_weights: np.ndarray
    ancestors: np.ndarray
    picks: np.ndarray


class Workspace(ABC):
    """The memory in which one caller runs an estimator under one choice of settings.

    Each result is a pure function of the arguments. Only an estimator with a layout is asked for
    a lineage, for what is filtered, or for its particles.
    """

    @abstractmethod
    def estimate(
        self, theta: np.ndarray, seeds: np.ndarray, units: range, with_path: bool = False
    ) -> Factors:
        """The factors of `units`. The entries of other units mean nothing."""

    @abstractmethod
    def explain(self, theta: np.ndarray, seeds: np.ndarray) -> str:
        """What first went wrong in a run that met something invalid, or else gave zero."""

    def lineage(self, theta: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def filtered(
        self, theta: np.ndarray, seeds: np.ndarray, with_means: bool = False,
        length: int | None = None,
    ) -> Filtered:  # fmt: skip
        """Of the first `length` times. Right from the last one of the settings' `foresight`."""
        raise NotImplementedError

    def draw_filtered(
        self, theta: np.ndarray, seeds: np.ndarray, count: int, times: range
    ) -> np.ndarray:
        """States given the data so far, by unit, time, component and draw. NaN if Ẑ is zero."""
        raise NotImplementedError

    def particles(self, theta: np.ndarray, seeds: np.ndarray) -> Particles:
        raise NotImplementedError


class Approximation(Protocol):
    """To the log likelihood of all an estimator's units. It has no noise, and serves proposals."""

    def evaluate(self, theta: np.ndarray) -> tuple[float, np.ndarray]:
        """The value, and the gradient in θ and then in the `tables`. Either may be NaN."""

    def anchor_here(self) -> None:
        """From now on, start from where the latest evaluation ended."""


class Derivatives(NamedTuple):
    tables: list[Variable]
    """Graphs of θ, which a gradient takes as further inputs."""
    cost: float
    """Rough nanoseconds for an evaluation."""
    anchored_at: Callable[[np.ndarray], Approximation]
    """A pure function of θ."""


class Estimator(Protocol):
    """A product of independent unbiased factors, one for each unit. It holds no state of a run."""

    name: str
    units: int
    layout: Layout | None
    """Of its latent variables and their data. A black box has none."""
    readers: tuple[np.ndarray, np.ndarray]
    """For each element of θ, the first and last unit whose factor depends on it."""
    is_smooth: bool
    """Whether an estimate is smooth in θ for a fixed seed, so that seeds are worth keeping."""

    @property
    def methods(self) -> Sequence[Method]:
        """Those from which warm-up may choose, in the order of `filter.GUIDES`."""

    @property
    def obstacles(self) -> Sequence[str]:
        """Why better methods do not apply, where a small change to the model would let them."""

    @property
    def derivatives(self) -> Derivatives | None:
        """If its likelihood has a smooth approximation."""

    def learn(self, method: Method, theta: np.ndarray, particles: int) -> Settings | None:
        """Settings for a method, as a pure function of θ, or None if it fails there."""

    def cost(self, method: Method) -> tuple[float, float]:
        """Rough nanoseconds for a run: a fixed part, and a part for each particle."""

    def workspace(self, settings: Settings) -> Workspace: ...

    @property
    def simulate(self) -> "Simulator":
        """Its process at the model's own times."""

    def continued(
        self, start: int, times: np.ndarray, data: Mapping[Variable, Variable],
        parameters: Parameters,
    ) -> tuple["Simulator", State]:  # fmt: skip
        """Its process after the position `start`, with other data, and the state that it needs."""


class Simulator(Protocol):
    def __call__(
        self, theta: np.ndarray, states: np.ndarray, restarts: np.ndarray, seeds: np.ndarray
    ) -> np.ndarray:
        """Draws by unit, time, component and particle, with no regard to data. Invalid is NaN.

        After each unit's times that are `restarts`, the draws go on from the given `states`.
        """
