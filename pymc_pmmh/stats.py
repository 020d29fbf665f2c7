"""The stored format: the stats from which a draw's estimate is rebuilt, or its chain resumed.

A change to their meaning needs a new `FORMAT`, and a step in `analysis/fits/migration.py`.
"""

import json
from collections.abc import Mapping
from functools import cache
from importlib.metadata import version
from typing import Any

import numpy as np
import pymc as pm
from pymc.stats.convergence import SamplerWarning

from pymc_pmmh import stored_proposals
from pymc_pmmh.estimators.likelihood import Estimate, Likelihood, Tuning
from pymc_pmmh.estimators.protocol import Method, Settings
from pymc_pmmh.mcmc.moves import Sampler, State, Target
from pymc_pmmh.model.digests import data_checksum, model_digest
from pymc_pmmh.model.names import variable_names
from pymc_pmmh.model.parameters import Parameters
from pymc_pmmh.numerics.native import CPU

type Stats = Mapping[str, Any]

FORMAT = 2


def _padded(values: np.ndarray) -> np.ndarray:
    """Trace backends take no array of length zero."""
    return values if len(values) else np.zeros(1, values.dtype)


def _is_one_series(likelihood: Likelihood) -> bool:
    return likelihood.units == 1 and bool(likelihood.layouts)


def declare(target: Target) -> dict[str, tuple[Any, list[int]]]:
    """The type and shape of each stat."""
    likelihood, size = target.likelihood, target.parameters.size
    return {
        "log_z_hat": (np.float64, []),
        "lp": (np.float64, []),
        "u_seed": (np.int64, [likelihood.units] * (likelihood.units > 1)),
        **({"u_index": (np.int64, [])} if _is_one_series(likelihood) else {}),
        "u_theta": (np.float64, [size or 1]),
        "u_tuning": (np.float64, [len(likelihood.layouts) * (2 + size) or 1]),
        "num_particles": (np.int64, []),
        "accepted": (np.float64, []),
        "acceptance_rate": (np.float64, []),
        "invalid": (np.int64, []),
        "moves": (np.int64, []),
        "position": (np.float64, [len(target.parameters.discrete) or 1]),
        "proposal_tuning": (np.float64, [stored_proposals.width(len(target.parameters.discrete))]),
        "has_proposal": (np.bool_, []),
        "has_guide": (np.bool_, []),
        "latent": (np.dtypes.StringDType(), []),
        "made_by": (np.dtypes.StringDType(), []),
        "data_checksum": (np.int64, []),
        "model_digest": (np.int64, []),
        "format": (np.int64, []),
        "warning": (SamplerWarning, []),
    }


@cache
def made_by() -> str:
    """The versions and the kind of CPU, which together fix the arithmetic."""
    names = "pymc_pmmh", "pymc", "pytensor", "numba", "numpy"
    return f"{', '.join(f'{name} {version(name)}' for name in names)} on {CPU}"


def of_origin(model: pm.Model, latent: Any) -> dict[str, Any]:
    """What is the same for every draw. A step has nowhere else to store it."""
    return {
        "latent": json.dumps(None if latent is None else variable_names(latent)),
        "made_by": made_by(),
        "data_checksum": data_checksum(model),
        "model_digest": model_digest(model),
        "format": FORMAT,
    }


def of_state(likelihood: Likelihood, state: State) -> dict[str, Any]:
    """The stats that change when a move is accepted."""
    estimate = state.estimate
    tuning = estimate.tuning[: len(likelihood.layouts)]
    blank = np.zeros(len(estimate.theta))
    # For each filter: its particle count, its method, and the θ at which its guide was learnt.
    packed = [[n, method, *(guide.theta if guide else blank)] for n, method, guide, _ in tuning]
    return {
        "log_z_hat": estimate.log_z,
        "lp": state.lp,
        "u_seed": estimate.seeds if likelihood.units > 1 else _padded(estimate.seeds)[0],
        **({"u_index": estimate.factors[0].picks[0]} if _is_one_series(likelihood) else {}),
        "u_theta": _padded(estimate.theta),
        "u_tuning": _padded(np.array(packed, float).ravel()),
        "num_particles": max((settings.particles for settings in tuning), default=0),
        "position": _padded(state.position),
    }


def of_sampler(target: Target, sampler: Sampler) -> dict[str, Any]:
    """The stats that only warm-up changes."""
    return {
        "has_proposal": target.user_proposal is not None,
        "has_guide": target.likelihood.has_guide,
        "moves": sampler.moves,
    }


def read_keeps_seeds(stats: Stats) -> bool:
    return bool(stats["proposal_tuning"][stored_proposals.KEEPS_SEEDS])


def has_learnt_guide(likelihood: Likelihood, stats: Stats) -> bool:
    return Method.TWISTED in stats["u_tuning"][1 :: 2 + likelihood.parameters.size]


def read_tuning(likelihood: Likelihood, stats: Stats) -> Tuning:
    if not likelihood.layouts:
        return likelihood.plain(1)
    rows = np.reshape(stats["u_tuning"], (len(likelihood.layouts), -1))
    return tuple(
        estimator.learn(Method(int(row[1])), row[2:].copy(), int(row[0])) or Settings(int(row[0]))
        for estimator, row in zip(likelihood.estimators, rows, strict=True)
    )


def read_theta_and_position(parameters: Parameters, stats: Stats) -> tuple[np.ndarray, np.ndarray]:
    """Of one draw or of many, without the padding."""
    theta, position = (np.array(stats[name], float) for name in ("u_theta", "position"))
    return theta[..., : parameters.size], position[..., : len(parameters.discrete)]


def read_estimate(likelihood: Likelihood, stats: Stats, tuning: Tuning) -> Estimate:
    """Run the estimators again, from a draw's θ and seeds."""
    theta, _ = read_theta_and_position(likelihood.parameters, stats)
    seeds = np.array(stats["u_seed"], np.int64).ravel()[: likelihood.units]
    return likelihood.estimate(theta, seeds, tuning, with_path=True)


def read_chain(target: Target, stats: Stats) -> tuple[State, Sampler]:
    """From a draw's stats and its chain's `packed_proposals`, without which there are none."""
    _, position = read_theta_and_position(target.parameters, stats)
    estimate = read_estimate(target.likelihood, stats, read_tuning(target.likelihood, stats))
    # The stored log Ẑ stands, since a black box need not repeat itself.
    estimate = estimate._replace(log_z=float(stats["log_z_hat"]))
    state = State(position, *target.parameters.constrain(position)[:2], estimate)
    proposals = stored_proposals.unpack(stats["packed_proposals"], target)
    return state, Sampler(proposals, int(stats["moves"]), read_keeps_seeds(stats))
