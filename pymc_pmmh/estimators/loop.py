"""The particle filter's loop (Gordon, Salmond and Smith, 1993), written once for every model.

Each step resamples, propagates and weighs. The model and the guide enter as lists of kernels, which
change the frame of particles in place. A guide may also look ahead before the resampling, as in the
auxiliary filter of Pitt and Shephard (1999).
"""

import math
from typing import NamedTuple, cast

import numpy as np

from pymc_pmmh.numerics.crew import divide
from pymc_pmmh.numerics.elementary import log
from pymc_pmmh.numerics.native import call, entry, inline, reduction, routine
from pymc_pmmh.numerics.random import fill_normal, split, uniform
from pymc_pmmh.numerics.resampling import exponentiate, gather, spread, systematic

LOOK_AHEAD, PROPAGATE, WEIGH = cast("list[int]", np.arange(STAGES := 3))
"""Numba would compile a function once for each Python integer that it is called with."""
UNCHANGED = -1
"""The first of a step's parents, if there was no resampling."""


class Plan(NamedTuple):
    """What to run at each step of each unit."""

    first_step: np.ndarray  # Of each unit, and one past the last.
    first_call: np.ndarray  # Of each stage of each step, and one past the last.
    calls: np.ndarray  # The address of a kernel, that of its constants, and its divisible cost.
    noises: np.ndarray  # How many rows of normal noise each step draws.
    inherited: np.ndarray  # The rows of the frame that a particle takes from its parent.
    size: int  # Of the state, and so the row of the log weights.
    resample_below: float = 0.5  # The share of the particle count under which an ESS calls for it.


class Memory(NamedTuple):
    """All that a run writes."""

    particles: int  # Further columns are padding of weight zero.
    env: np.ndarray
    frame: np.ndarray
    weights: np.ndarray
    history: np.ndarray  # Some rows of the frame after step s, in slot s modulo its depth.
    parents: np.ndarray  # In the same slots. The final pick has one more.
    invalid: np.ndarray  # One number: how many particles were lost to NaN.
    mailboxes: np.ndarray  # Of the threads that help, if any.


@inline
def copy(values: np.ndarray, out: np.ndarray) -> None:
    for i in range(out.size):
        out[i] = values[i]


@inline
def fill(out: np.ndarray, value: float) -> None:
    for i in range(out.size):
        out[i] = value


@inline
def run_stage(
    plan: Plan, env: np.ndarray, step: int, stage: int, frame: np.ndarray, key: int
) -> None:
    at = STAGES * step + stage
    for i in range(plan.first_call[at], plan.first_call[at + 1]):
        call(plan.calls[i, 0], env, plan.calls[i, 1], frame, key)


@inline
def _share_stage(plan: Plan, memory: Memory, step: int, stage: int, key: int) -> None:
    """Like `run_stage`, with the help of other threads."""
    at, env, frame = STAGES * step + stage, memory.env, memory.frame
    for i in range(plan.first_call[at], plan.first_call[at + 1]):
        if len(memory.mailboxes) and plan.calls[i, 2]:
            addresses = np.int64(env.ctypes.data), np.int64(frame.ctypes.data)
            divide(memory.mailboxes, plan.calls[i], addresses[0], addresses[1], frame.shape[1], key)
        else:
            call(plan.calls[i, 0], env, plan.calls[i, 1], frame, key)


@reduction
def _has_live_nan(values: np.ndarray, log_weights: np.ndarray) -> bool:
    found = np.int64(0)
    for i in range(values.size):
        found |= np.int64((values[i] != values[i]) & (log_weights[i] != -np.inf))
    return found != 0


@routine
def _discard_invalid(values: np.ndarray, log_weights: np.ndarray, invalid: np.ndarray) -> None:
    """A particle with a NaN loses its own weight only, so the target does not depend on N."""
    for i in range(values.size):
        if values[i] != values[i] and log_weights[i] != -np.inf:
            log_weights[i] = -np.inf
            invalid[0] += 1


@inline
def _normalise(memory: Memory, log_weights: np.ndarray) -> tuple[float, float, float]:
    """Fill the weights, and return the log of their scale, their sum and their ESS."""
    top, total, ess = exponentiate(log_weights, memory.weights)
    if total != total:
        _discard_invalid(log_weights, log_weights, memory.invalid)
        top, total, ess = exponentiate(log_weights, memory.weights)
    return top, total, ess


@entry
def advance(
    plan: Plan, memory: Memory, unit: int, seed: int, start: int, stop: int, log_z: float,
    report: np.ndarray,
) -> float:  # fmt: skip
    """Run a unit's steps from `start` to `stop`, and return the running log Ẑ.

    It is -inf if every weight became zero, and NaN if one became infinite. After a unit's last
    step, `memory.parents[-1, 0]` is the particle whose lineage is the path. A `report` with a row
    for each step gets log Ẑ of the data so far, the ESS, and in further columns the mean state.
    """
    count, size, frame, weights = memory.particles, plan.size, memory.frame, memory.weights
    log_weights, depth = frame[size], len(memory.history)
    first, slot = plan.first_step[unit], start % depth
    # Log weights this close together cannot have so low an ESS, by Kantorovich's inequality.
    even = 2 * math.sqrt(1 - plan.resample_below)
    for offset in range(start, stop):
        step, key, parents = first + offset, split(seed, offset), memory.parents[slot]
        if offset == 0:
            fill(log_weights, -np.inf)
            fill(log_weights[:count], 0.0)

        _share_stage(plan, memory, step, LOOK_AHEAD, split(key, 0))
        parents[0] = UNCHANGED
        at = STAGES * step + PROPAGATE
        reweighted = offset > 0 and plan.first_call[at] > plan.first_call[at - 2]
        if reweighted and not spread(log_weights[:count]) < even:
            top, total, ess = _normalise(memory, log_weights)
            if not total > 0.0:
                return top + log(total)
            if ess < plan.resample_below * count:
                log_z += top + log(total / count)
                systematic(weights, total, uniform(key, 1), count, parents)
                for row in plan.inherited:
                    gather(frame[row], parents, weights)
                    copy(weights, frame[row])
                fill(log_weights[:count], 0.0)

        for noise in range(plan.noises[step]):
            fill_normal(frame[size + 1 + noise], split(key, 4 + noise))
        _share_stage(plan, memory, step, PROPAGATE, split(key, 3))
        for component in range(size):
            if _has_live_nan(frame[component], log_weights):
                _discard_invalid(frame[component], log_weights, memory.invalid)

        _share_stage(plan, memory, step, WEIGH, np.int64(0))

        for row in range(memory.history.shape[1]):
            copy(frame[row], memory.history[slot, row])
        slot = slot + 1 if slot + 1 < depth else 0
        if report.size:
            top, total, report[offset, 1] = _normalise(memory, log_weights)
            report[offset, 0] = log_z + (top + log(total / count))
            for component in range(report.shape[1] - 2):
                report[offset, 2 + component] = weighted_sum(frame[component], weights) / total

    if stop == plan.first_step[unit + 1] - first:
        top, total, _ = _normalise(memory, log_weights)
        log_z += top + log(total / count)
        if total > 0.0:  # One point of a systematic sample is a draw by the weights.
            systematic(weights, total, uniform(seed, -2), np.int64(1), memory.parents[depth])
    return log_z


@routine
def weighted_sum(values: np.ndarray, weights: np.ndarray) -> float:
    """A particle of weight zero may hold anything, NaN included."""
    total = 0.0
    for i in range(values.size):
        total += values[i] * weights[i] if weights[i] > 0.0 else 0.0
    return total


@entry
def backtrack(memory: Memory, particle: int, lineage: np.ndarray) -> int:
    """Write a particle's ancestry from the first slots of the history; return its ancestor."""
    for slot in range(len(lineage) - 1, -1, -1):
        for row in range(lineage.shape[1]):
            lineage[slot, row] = memory.history[slot, row, particle]
        if memory.parents[slot, 0] != UNCHANGED:
            particle = memory.parents[slot, particle]
    return particle


@entry
def run_units(
    plan: Plan, memory: Memory, start: int, stop: int, seeds: np.ndarray, log_z: np.ndarray,
    picks: np.ndarray, lineage: np.ndarray, no_report: np.ndarray,
) -> None:  # fmt: skip
    """Run whole units, and trace their selected paths if `lineage` has room for them."""
    for unit in range(start, stop):
        first, last = plan.first_step[unit], plan.first_step[unit + 1]
        log_z[unit] = advance(plan, memory, unit, seeds[unit], 0, last - first, 0.0, no_report)
        picks[unit] = memory.parents[-1, 0]
        if lineage.size and log_z[unit] > -np.inf:
            backtrack(memory, picks[unit], lineage[first:last])


@entry
def draw_filtered(
    plan: Plan, memory: Memory, unit: int, seed: int, start: int, kept: np.ndarray,
    draws: np.ndarray, picks: np.ndarray, no_report: np.ndarray,
) -> bool:  # fmt: skip
    """Run a unit from `start`, and after each of the `kept` steps copy some particles by weight.

    `draws` is by kept step, row of the frame and draw. It returns whether any particle is left.
    """
    count = draws.shape[2]
    for time in range(len(kept)):
        log_z = advance(plan, memory, unit, seed, start, kept[time] + 1, 0.0, no_report)
        start, total = kept[time] + 1, _normalise(memory, memory.frame[plan.size])[1]
        if not (log_z > -np.inf and total > 0.0):
            return False
        systematic(memory.weights, total, uniform(split(seed, -3), start), count, picks)
        for row in range(draws.shape[1]):
            gather(memory.frame[row], picks, draws[time, row])
    return True


@entry
def simulate(
    plan: Plan, memory: Memory, seeds: np.ndarray, kept: np.ndarray, restarts: np.ndarray,
    states: np.ndarray, no_report: np.ndarray,
) -> None:  # fmt: skip
    """Run a plan that has no data, and write `states` by unit, time, component and particle.

    At the `restarts`, the particles go on from what `states` held. An invalid state is NaN.
    """
    frame, log_weights = memory.frame, memory.frame[plan.size]
    for unit in range(len(kept)):
        for time in range(kept.shape[1]):
            start, own = kept[unit, time - 1] + 1 if time else 0, states[unit, time]
            advance(plan, memory, unit, seeds[unit], start, kept[unit, time] + 1, 0.0, no_report)
            for i in range(memory.particles):
                for row in range(plan.size):
                    given, own[row, i] = own[row, i], frame[row, i] + 0.0 * log_weights[i]
                    if restarts[unit, time]:
                        frame[row, i] = given
                if restarts[unit, time]:
                    log_weights[i] = 0.0 if frame[0, i] == frame[0, i] else -np.inf
