"""Exact simulation of a jump process for a block of particles, which have their events in lockstep.

A kernel gives each particle its next event. Its frame has a row for each component of the state,
then the time left, then whatever else the events read. Particles that have no time left are taken
out now and then, so that the busiest does not hold up the rest.
"""

from typing import Any

import numpy as np

from pymc_pmmh.numerics.native import (
    LANES,
    VECTOR,
    call_c,
    call_python,
    inline,
    integers,
    padded,
    routine,
    shift,
    stack,
)
from pymc_pmmh.numerics.random import split

KERNEL, LISTENER, SIZE, ROWS, MAX_EVENTS, UNHEARD = range(6)
"""The entries of `env` that describe a process. The last counts events since Python listened."""
MOST_UNHEARD = 2.0**22


@inline
def _interrupted(own: Any, events: int) -> bool:
    """Let Python hear Ctrl-C. Its callback clears the count, unless an exception is waiting."""
    own[UNHEARD] += events
    if not own[UNHEARD] < MOST_UNHEARD:
        call_python(int(own[LISTENER]), (shift(own, UNHEARD), own, 1, 1, 0))
    return own[UNHEARD] != own[UNHEARD]


@routine
def _retire(
    out: Any, lanes: int, frame: Any, width: int, size: int, places: Any, done: Any, count: int
) -> None:
    """Write out the columns that are `done`. One that is NaN anywhere is so everywhere."""
    for k in range(count):
        i = done[k]
        is_valid = frame[size * width + i] < 0.0
        for row in range(size):
            is_valid &= frame[row * width + i] == frame[row * width + i]
        for row in range(size):
            out[row * lanes + places[i]] = frame[row * width + i] if is_valid else np.nan


@routine
def _narrow(frame: Any, width: int, rows: int, places: Any, kept: Any, count: int) -> int:
    """Keep only some columns, padded with copies of the first, and return the new width."""
    narrow = padded(count)
    for row in range(rows):
        old, new = shift(frame, row * width), shift(frame, row * narrow)
        for k in range(count):
            new[k] = old[kept[k]]
        for k in range(count, narrow):
            new[k] = new[0]
    for k in range(count):
        places[k] = places[kept[k]]
    return narrow


@routine
def jumps(out: Any, frame: Any, lanes: int, count: int, key: int, env: Any, start: int) -> None:
    """Fill `out` with the final states. It and `frame`, which is used up, have rows of `lanes`."""
    own = shift(env, start)
    size, rows, most = int(own[SIZE]), int(own[ROWS]), int(own[MAX_EVENTS])
    places, kept, done = integers(stack(LANES)), integers(stack(LANES)), integers(stack(LANES))
    for i in range(count):
        places[i] = i
    width = lanes
    for events in range(most + 2):  # So many has each particle had that still has time left.
        left, running = shift(frame, size * width), 0
        for i in range(count):
            running += left[i] >= 0.0
        goes_on = events <= most and not _interrupted(own, width)
        if not goes_on or width - count >= VECTOR or 4 * running <= 3 * (width - VECTOR):
            running = finished = 0
            for i in range(count):
                kept[running] = done[finished] = i
                running += goes_on & (left[i] >= 0.0)
                finished = i + 1 - running
            _retire(out, lanes, frame, width, size, places, done, finished)
            if not running:
                return
            width, count = _narrow(frame, width, rows, places, kept, running), running
        call_c(int(own[KERNEL]), (env, env, frame, width, split(key, events)))
