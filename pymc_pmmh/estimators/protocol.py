"""What the sampler asks of an estimator."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

MAX_PARTICLES = 10**7


@dataclass(frozen=True, eq=False)
class Reference:
    """The path around which a guide is fitted. It is a pure function of the θ it was learnt at."""

    theta: np.ndarray
    moments: np.ndarray
    """For each step and row of the frame: the mean, the spread, and its reciprocal or zero."""


class Settings(NamedTuple):
    """What warm-up tunes in an estimator."""

    particles: int
    reference: Reference | None = None
    look_ahead: bool = True


class Factors(NamedTuple):
    """One estimator's share of an estimate."""

    log_z: np.ndarray
    """For each unit."""
    picks: np.ndarray
    """The terminal index K of each unit."""
    lineage: np.ndarray | None
    """The selected particle at each step, if that was cheap to keep."""


class Estimator(Protocol):
    """A product of independent unbiased factors, one for each unit."""

    name: str
    units: int
    is_iid: bool
    """Whether the estimate is smooth in θ for a fixed seed, so that seeds are worth holding."""

    def readers(self) -> tuple[np.ndarray, np.ndarray]:
        """For each element of θ, the first and last unit whose factor depends on it."""

    def estimate(
        self,
        theta: np.ndarray,
        seeds: np.ndarray,
        settings: Settings,
        units: range,
        with_path: bool,
    ) -> Factors:
        """The factors of `units`. Other units' entries mean nothing."""

    def explain(self, theta: np.ndarray, seeds: np.ndarray, settings: Settings, unit: int) -> str:
        """Why a unit's factor is zero or NaN."""
